"""What becomes of an exception on any rank."""

import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from onward import signals
from onward.backend.device import crowded, is_out_of_memory
from onward.errors import InputError, RunError
from onward.parallel.allocation import NodeError
from onward.parallel.ranks import lost_a_peer
from onward.parallel.rendezvous import AbsentError
from onward.run import disk, placement, writer
from onward.run.directory import Run
from onward.run.record import Memory
from onward.train.steps.memory import OTHER_CURES, ShrunkError

log = logging.getLogger(__name__)

# CUDA and NCCL give no codes to Python, so their faults are known by their words.
_NODE_FAULTS = (
    r"\becc error",
    "uncorrectable nvlink error",
    "over nvlink or a hardware error",
    "busy or unavailable",
    "fallen off the bus",
    "gpu is lost",
    "system not yet initialized",
    "cuda driver initialization failed",
    "cuda unknown error",
    "cuda error: unknown error",
    "ncclsystemerror",
    "unhandled system error",
)
# Another attempt may get past these, and they are no one node's fault.
_PASSING_FAULTS = (
    *(os.strerror(number) for number in disk.PASSING),
    *(rf"\[errno {number}\]" for number in disk.PASSING),
    r"gloo/transport/.*(timed out|no route to host|unreachable|connection refused)",
    r"dataloader worker .* is killed by signal: (killed|bus error)",  # for memory, or a mapped file
    "unspecified launch failure",
    "the launch timed out",
)


class PeerLostError(RunError):
    """The failure is another rank's."""


class CrowdedError(RunError):
    """The memory that the run lacks may be a neighbour's."""

    memory: Memory


def describe(error: BaseException) -> str:
    if isinstance(error, InputError | RunError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()


def came_first(error: BaseException) -> bool:
    """False if another rank had already recorded a failure, which this one repeats or follows from."""
    return getattr(error, "onward_first", True)


def _causes(error: BaseException) -> list[BaseException]:
    """The error and those that it was made from. A bug in a handler was not made from what it handled."""
    chain = [error]
    while cause := error.__cause__ or (error.__context__ if error.__suppress_context__ else None):
        if cause in chain:
            break
        chain.append(error := cause)
    return chain


def _line_with(phrases: tuple[str, ...], error: BaseException) -> str | None:
    """The line in which the system reports one of `phrases`, as the error or one of its causes."""
    lines = []
    for cause in _causes(error):
        if (
            isinstance(cause, OSError | RuntimeError | InputError)
            or type(cause).__name__ == "SafetensorError"
        ):
            # A loader worker's error quotes its traceback, whose lines of source are indented.
            lines += [line for line in str(cause).splitlines() if not line.startswith("  ")]
    if any("device-side assert" in line for line in lines):  # a bug, whatever else it has broken
        return None
    return next((line for line in lines if re.search("|".join(phrases), line, re.IGNORECASE)), None)


def _record(run: Run, rank: int, error: BaseException) -> bool:
    text = describe(error)
    if isinstance(error, CrowdedError):
        return writer.record_failure(run, text, crowded=error.memory)
    host = placement.host()
    node_fault = text if isinstance(error, NodeError) else _line_with(_NODE_FAULTS, error)
    fault = node_fault or _line_with(_PASSING_FAULTS, error)
    if fault and "\n" in text:  # the last line is shown as the reason, and CUDA's is advice on debugging
        text += f"\nRank {rank} on {host} failed: {fault}"
    transient = bool(fault) or isinstance(error, AbsentError | ShrunkError)
    return writer.record_failure(run, text, transient=transient, bad_host=host if node_fault else None)


def _explain(error: BaseException) -> BaseException:
    if memory := next(filter(None, map(crowded, _causes(error))), None):
        explained = CrowdedError(
            f"Out of memory on a {'GPU' if memory == 'gpu' else 'host'} that other runs share. A queue starts the "
            "run again with that to itself. One in the foreground must be resumed once the GPU is free."
        )
        explained.memory = memory
        return explained
    if is_out_of_memory(error):
        return RunError(
            f"Out of memory ({str(error).splitlines()[0] if str(error) else 'on the host'}). Lower micro_batch_size "
            f"or set it to auto, or try {OTHER_CURES}."
        )
    if "mixed torch.Tensor and DTensor" in str(error) and not isinstance(error, InputError | RunError):
        return RunError(
            "Under FSDP, a part of a sharded block was called on its own. Call the block, or name the parts "
            f"in memory.blocks, or use strategy=ddp.\n{describe(error)}"
        )
    if "Expected to mark a variable ready only once" in str(error) and not isinstance(error, RunError):
        return RunError(
            "Under DDP a weight got its gradient twice in one pass. If the model calls torch.utils.checkpoint, "
            f"give it use_reentrant=False.\n{describe(error)}"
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
    pid = os.getpid()
    try:
        yield
    except (Exception, SystemExit) as raw:
        paused = isinstance(raw, SystemExit) and raw.code in [128 + number for number in signals.PAUSING]
        if paused or os.getpid() != pid:  # by a signal handler of the user's, or in a fork of theirs
            raise
        error = _explain(raw)
        ours = not isinstance(error, writer.BusyError | writer.DisownedError | PeerLostError)
        if ours and not hasattr(error, "onward_first"):
            log.error(f"Rank {rank} failed: {describe(error)}", extra={"file_only": True})
            try:
                vars(error)["onward_first"] = _record(run, rank, error)
            except OSError as other:
                already_said = (other.strerror or str(other)) in str(error) or not os.path.exists(run.path)
                if not already_said:
                    log.warning(f"The failure could not be recorded in {run}: {other}")
        if error is raw:
            raise
        raise error from raw
