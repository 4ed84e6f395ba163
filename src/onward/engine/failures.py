"""What becomes of an exception on any rank."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from onward.engine.core.device import is_out_of_memory
from onward.engine.core.ranks import lost_a_peer
from onward.errors import InputError, RunError
from onward.runs import writer
from onward.runs.directory import Run

log = logging.getLogger(__name__)


class PeerLostError(RunError):
    """The failure is another rank's."""


def describe(error: BaseException) -> str:
    if isinstance(error, InputError | RunError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()


def came_first(error: BaseException) -> bool:
    """False if another rank had already recorded a failure, which this one repeats or follows from."""
    return getattr(error, "onward_first", True)


def _explain(error: BaseException) -> BaseException:
    if is_out_of_memory(error):
        return RunError(
            f"Out of memory ({str(error).splitlines()[0] if str(error) else 'on the host'}). Lower micro_batch_size, "
            "or set memory.recompute=true, precision=bf16, or strategy=fsdp with more ranks."
        )
    if "mixed torch.Tensor and DTensor" in str(error):
        return RunError(
            "Under FSDP, a part of a sharded block was called on its own. Call the block, or name the parts "
            f"in memory.blocks, or use strategy=ddp.\n{describe(error)}"
        )
    if str(error).startswith("Expected more than 1 value per channel when training"):
        return InputError(
            f"BatchNorm cannot train on a micro-batch of one sample ({error}). Set "
            "drop_last=true, and a batch_size and micro_batch_size that leave no sample on its own."
        )
    if lost_a_peer(error):
        return PeerLostError("Another rank has died, so this one stops. The run's logs have the cause.")
    return error


@contextmanager
def recorded(run: Run, rank: int) -> Iterator[None]:
    """Mark the run failed on an exception, once, and keep the traceback in this rank's log."""
    try:
        yield
    except Exception as raw:
        error = _explain(raw)
        ours = not isinstance(error, writer.BusyError | writer.DisownedError | PeerLostError)
        if ours and not hasattr(error, "onward_first"):
            log.error(f"Rank {rank} failed: {describe(error)}", extra={"file_only": True})
            try:
                vars(error)["onward_first"] = writer.record_failure(run, describe(error))
            except OSError as other:
                log.warning(f"The failure could not be recorded in {run}: {other}")
        if error is raw:
            raise
        raise error from raw
