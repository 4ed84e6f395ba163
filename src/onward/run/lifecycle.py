"""The one table of a run's status transitions. Nothing else assigns a status."""

from typing import Literal, NamedTuple, get_args

from onward.errors import RunError
from onward.run.record import Record, Status

Event = Literal["queue", "requeue", "withdraw", "start", "pause", "finish", "prune", "fail", "crash", "undo"]


class TransitionError(RunError):
    """An event came to a run whose status does not allow it."""


class Transition(NamedTuple):
    """The statuses in which an event may happen, and the one that it leads to."""

    sources: tuple[Status, ...]
    target: Status | None  # None: the status from before the launch
    ends_attempt: bool = False  # the newest attempt takes the same status


# `lost` is never stored: `status.read` works it out for a run that is stored as queued or running.
_ANY: tuple[Status, ...] = tuple(status for status in get_args(Status) if status != "lost")
OVER: tuple[Status, ...] = ("finished", "pruned")
# A trainer can find any of these. Meanwhile `onward stop` may have withdrawn the run, another rank may
# have failed it, or a host that missed its heartbeat may have queued it.
_UNFINISHED: tuple[Status, ...] = ("queued", "running", "paused", "failed")

TRANSITIONS: dict[Event, Transition] = {
    # A person launches the run again.
    "queue": Transition(_ANY, "queued"),
    # Its SLURM job starts, or goes back into the queue.
    "requeue": Transition(_UNFINISHED, "queued"),
    # Whoever queued it will not start it.
    "withdraw": Transition(("queued",), "paused"),
    "start": Transition(_UNFINISHED, "running"),
    "pause": Transition(_UNFINISHED, "paused", ends_attempt=True),
    "finish": Transition(_UNFINISHED, "finished", ends_attempt=True),
    # It waited at a rung of a search, and is not among those that go on.
    "prune": Transition(("paused",), "pruned"),
    # A rank reports an error, which may come after the last update. The first failure stands.
    "fail": Transition(("queued", "running", "paused", "finished"), "failed", ends_attempt=True),
    # A launcher finds that the job died without reporting anything.
    "crash": Transition(("queued", "running", "paused"), "failed", ends_attempt=True),
    # A launch is refused before it has trained.
    "undo": Transition(("queued", "paused", "failed"), None),
}


def allows(record: Record, event: Event) -> bool:
    return record.status in TRANSITIONS[event].sources


def apply(record: Record, event: Event) -> None:
    """Change the status of a record that is being edited."""
    transition = _transition(record, event)
    assert transition.target is not None, "`undo` takes the earlier record"
    record.status = transition.target
    if transition.ends_attempt:
        record.attempts[-1].status = transition.target


def undo(record: Record, before: Record) -> None:
    """Put the whole record back as it was `before` a launch, but for the code that the launch froze."""
    _transition(record, "undo")
    vars(record).update(vars(before), code=record.code)


def _transition(record: Record, event: Event) -> Transition:
    if not allows(record, event):
        raise TransitionError(
            f"The run {record.name} is {record.status}, so `{event}` cannot happen to it. "
            "Another process may have changed it: see `onward status`."
        )
    return TRANSITIONS[event]
