"""How a batch is cut into micro-batches and dealt out to the ranks."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from onward.config.schema import Settings
from onward.errors import Objections, abridge
from onward.parallel.mesh import Mesh

log = logging.getLogger(__name__)


class Batching:
    """Owns the micro-batch size, on which random draws depend. Training and evaluation share one."""

    def __init__(self, settings: Settings, mesh: Mesh, *, pin: bool) -> None:
        self.seed = settings.seed
        self.batch_size = settings.batch_size
        self.workers = settings.workers
        self.pin = pin
        self.objections = Objections()
        self.data_rank = mesh.data_rank
        self.data_size = mesh.data_size
        given = settings.micro_batch_size
        self._derived = not isinstance(given, int)
        self._even = math.ceil(self.batch_size / self.data_size)
        self.micro_batch_size = given if isinstance(given, int) else self._even

    def describe_uneven(self, sizes: Sequence[int], cure: str) -> str | None:
        """For `MicroBatch.uneven`, given the size of each rank's micro-batch. `cure` avoids a short batch."""
        if len(set(sizes)) == 1:
            return None
        if self.batch_size % (self.micro_batch_size * self.data_size):
            cure = f"Make batch_size a multiple of micro_batch_size times the {self.data_size} ranks"
        return f"they have {abridge(sizes)} samples here. {cure}, or pad the tensors to one size."

    def state_dict(self) -> dict[str, Any]:
        return {
            "micro_batch_size": self.micro_batch_size if self._derived else None,
            "batch_size": self.batch_size,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        kept = state["micro_batch_size"]
        if not self._derived or not kept or state["batch_size"] != self.batch_size:
            return
        if math.ceil(self.batch_size / kept) < self.data_size and self._even < kept:
            log.warning(
                f"Micro-batches of {kept} would leave some of the {self.data_size} ranks idle, so the batch is split "
                f"again, into {self._even}. Random draws now differ; set micro_batch_size={kept} to keep them.",
                extra={"kept": True},
            )
        else:
            self.micro_batch_size = kept
