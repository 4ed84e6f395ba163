"""How the runs of a backlog stand. A packed job is many runs', so its state is not that of any one."""

from functools import cached_property

from onward.run.directory import Run
from onward.run.pipeline import Pipeline
from onward.run.record import read_if_sound
from onward.run.status import State, has_ended
from onward_launchers import scontrol
from onward_launchers.backlog import Backlog


class Outlook:
    """One look at a backlog, and at its jobs in the queue of whoever owns `run`."""

    def __init__(self, backlog: Backlog, listing: scontrol.Listing, run: Run) -> None:
        self._backlog = backlog
        self._contents = contents = backlog.read()
        self._claims = {name: job for each in contents.claims.values() for name, job in each.items()}
        self._jobs = {
            number: state
            for number, job in contents.jobs.items()
            if not has_ended(state := listing.state(number, job.cluster, run.path, job.time))
        }

    @cached_property
    def _is_idle(self) -> bool:
        names = (*self._claims, *(name for each in self._contents.waiting.values() for name in each))
        return not any(self._is_wanted(self._backlog.run(name)) for name in names)

    def _is_wanted(self, run: Run) -> bool:
        """Else it has been stopped, deleted or launched anew since it was listed."""
        record = None if run.stop_request.exists() else read_if_sound(run.path / "run.json")
        return bool(record and record.ticket and record.ticket.backlog == self._backlog.path.name)

    @cached_property
    def needless(self) -> dict[str, str | None]:
        """The packed jobs that wait in the queue for stopped runs alone, with their clusters."""
        queued = {name: self._contents.jobs[name] for name in self._jobs if self._jobs[name] == "queued"}
        return {name: job.cluster for name, job in queued.items() if job.packed and self._is_idle}

    def of_waiting(self, run: Run) -> State:
        return "queued" if (self.needless if run.stop_request.exists() else self._jobs) else "cancelled"

    def of_packed(self, run: Run, job: str, state: State | None) -> State | None:
        """`job` was the last to claim the run, and is in `state`."""
        record = run.read()
        is_claimed = self._claims.get(run.path.name) == job
        is_stopped = run.stop_request.exists()
        goes_on = not is_stopped and (
            is_claimed or record.status in ("queued", "running") or record.waits_at_rung()
        )
        is_at_work = state in (None, "running", "ending")
        if is_at_work and (is_claimed or goes_on):
            return state
        if (goes_on and self._jobs) or (is_stopped and self.needless):
            return "queued"
        if has_ended(state):
            return state
        # The job is about to end too, and whoever waits may need its place. In a pipeline it may go on as another.
        is_ending = job in self._jobs or not Pipeline(run.path.parent.parent).exists()
        return state if is_at_work and is_ending and self._is_idle else "cancelled"
