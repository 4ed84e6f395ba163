"""Builds the parts of the loop from the user's objects."""

import logging
import math
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from onward.engine import modules, weights
from onward.engine.api import is_stream
from onward.engine.batches import Loading, MapBatches
from onward.engine.components import Components
from onward.engine.console import Console
from onward.engine.devices import Device
from onward.engine.evaluation import Evaluation
from onward.engine.events import Events
from onward.engine.fingerprints import Fingerprint
from onward.engine.order import Order
from onward.engine.parallel import Parallel
from onward.engine.progress import Progress
from onward.engine.ranks import Ranks
from onward.engine.recorder import Recorder
from onward.engine.reports import Reports, Scores
from onward.engine.stored import Stored
from onward.engine.streams import StreamBatches
from onward.engine.update import Update
from onward.errors import InputError, abridge
from onward.settings.schema import Settings

if TYPE_CHECKING:
    from onward.engine.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass
class Agenda:
    """Where the loop stands between two updates, so that a pause may fall anywhere among these."""

    owed: list[str] = field(default_factory=list)  # of `eval`, `epoch` and `save`, in order
    epoch_open: bool = False
    drops: int = 0  # in a row
    stop_reason: str | None = None


class Parts:
    def __init__(self, trainer: "Trainer", device: Device, ranks: Ranks, stored: Stored | None) -> None:
        model, data, task, settings = trainer.model, trainer.data, trainer.task, trainer.settings
        self.model, self.data, self._init, self.device, self.ranks = model, data, settings.init, device, ranks
        saved = stored.decode(stored.tree()["loop"]) if stored else None
        micro = _micro_batch_size(settings, ranks.size, saved)
        self.derived_micro_batch_size = micro if settings.micro_batch_size is None else None
        loading = Loading(
            "train",
            settings.seed,
            settings.batch_size,
            micro,
            ranks.rank,
            ranks.size,
            settings.workers,
            device.kind == "cuda",
            settings.drop_last,
            data.collate,
        )
        self.batches: MapBatches | StreamBatches
        if is_stream(data.train):
            self.batches = StreamBatches(data.train, loading, ranks)
        else:
            epoch = saved["progress"]["state"]["epoch"] if saved else 0
            order = Order(len(data.train), settings.seed, arrange=data.order, epoch=epoch)
            self.batches = MapBatches(data.train, loading, order)
        self.progress = Progress(
            trainer.state, settings.duration, settings.batch_size, self.batches.epoch_length
        )
        if saved:  # the components count their updates by it
            self.progress.load_state_dict(saved["progress"])
        self.parallel = Parallel(model, task, settings, device, ranks)
        if isinstance(task, nn.Module):
            _place_task(task, model, device)
        self.components = Components(model, settings, self.progress)
        self.update = Update(self.parallel, self.components, self.progress, settings, device, ranks)
        self.events = Events(trainer, trainer.hooks, task, settings.seed, device)
        self.evaluation = Evaluation(
            model, data, self.parallel, self.events, loading, settings.eval.batches, device, ranks
        )
        self.recorder = Recorder(trainer.state, self.events)
        self.console = Console(
            show_perplexity=getattr(task, "perplexity", False) is True, attended=ranks.rank == 0
        )
        self.reports = Reports(self.progress, self.components, self.recorder, self.console, device)
        self.scores = Scores(settings.eval, settings.checkpoint.keep_best)
        self.agenda = Agenda(["eval"] if settings.eval.at_start and self.evaluation.sets else [])
        tokenizer: Any = data.info.get("tokenizer")
        self.tokenizer: str | None = tokenizer.to_json() if hasattr(tokenizer, "to_json") else None
        self.fingerprint = Fingerprint(
            {"train": data.train, **self.evaluation.sets} if ranks.rank == 0 else {}
        )

    def start_afresh(self) -> None:
        init, model = self._init, self.model
        if init.path is not None:
            weights.initialise(model, init.path, init.strict, self.tokenizer)
        self.check_filled()

    def check_filled(self) -> None:
        model = self.model
        tensors = [*model.named_parameters(), *model.named_buffers()] if self.parallel.was_meta else []
        if empty := [name for name, tensor in tensors if modules.local(tensor).isnan().any()]:
            raise InputError(
                f"The model was built on the meta device, and nothing filled {abridge(empty)}. "
                "Give their modules a reset_parameters method, or set init.path."
            )

    def position(self) -> dict[str, Any]:
        """Where the data stands, to come back to with `seek`."""
        return {"progress": self.progress.state_dict(), "agenda": asdict(self.agenda)}

    def seek(self, position: dict[str, Any]) -> None:
        self.batches.close()
        self.progress.load_state_dict(position["progress"])
        self.agenda = Agenda(**position["agenda"])
        if isinstance(self.batches, StreamBatches):
            self.batches.load_state_dict(position["stream"])


def _micro_batch_size(settings: Settings, ranks: int, saved: dict[str, Any] | None) -> int:
    if settings.micro_batch_size is not None:
        return settings.micro_batch_size
    even = math.ceil(settings.batch_size / ranks)
    if not saved or not saved["micro_batch_size"] or saved["progress"]["batch_size"] != settings.batch_size:
        return even
    kept: int = saved["micro_batch_size"]
    if math.ceil(settings.batch_size / kept) < ranks and even < kept:
        log.warning(
            f"Micro-batches of {kept} would leave some of the {ranks} ranks idle, so the batch is split again, "
            f"into {even}. Random draws differ from here on; set micro_batch_size={kept} to keep them."
        )
        return even
    return kept


def _place_task(task: nn.Module, model: nn.Module, device: Device) -> None:
    shared = {id(each) for each in model.parameters()}
    if idle := [
        name for name, each in task.named_parameters() if each.requires_grad and id(each) not in shared
    ]:
        log.warning(
            f"The task's own parameters are not trained: {abridge(idle)}. Move them into the model to be."
        )
    task.to(device.torch)
    if device.precision == "fp64":
        task.double()
