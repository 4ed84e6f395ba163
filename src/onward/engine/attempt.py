"""One attempt's dealings with its run directory, from taking it over to leaving it with a true status."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch

from onward.engine import console, persistence
from onward.engine.parts import Parts
from onward.engine.ranks import Ranks
from onward.engine.saving import Saved, Saver
from onward.engine.speed import Stopwatch
from onward.engine.watch import Watch
from onward.errors import InputError
from onward.runs import files, writer
from onward.runs import record as records
from onward.runs.checkpoints import Checkpoint
from onward.runs.directory import Run
from onward.runs.journal import Journal
from onward.runs.mirror import Mirror
from onward.settings import trees, yaml_files
from onward.settings.schema import Settings

log = logging.getLogger(__name__)


def reuse_threads(run: Run, ranks: int) -> None:
    """The thread count changes the rounding, so it is kept for as long as the rank count is."""
    record = run.read()
    began = [attempt for attempt in record.attempts if "starting" in attempt.seconds]
    if record.threads not in (None, torch.get_num_threads()) and (not began or began[-1].ranks == ranks):
        log.info(
            f"Using {record.threads} thread(s), as the first attempt did: the count changes the rounding."
        )
        torch.set_num_threads(record.threads or 1)


class Attempt:
    """Only rank 0 has a writer, a journal and a mirror."""

    def __init__(self, run: Run, settings: Settings, ranks: Ranks, cleanup: ExitStack) -> None:
        self.run, self._settings, self._ranks, self._cleanup = run, settings, ranks, cleanup
        self._entered = time.time()
        self._writer: writer.Writer | None = None
        self._mirror: Mirror | None = None
        self._journal: Journal | None = None
        self._warned_of_haste = False
        self.stopwatch = Stopwatch()
        self.checkpoint, self._config = ranks.first(self._take_over)
        # What a resume changes, against the config that the checkpoint was made with.
        earlier = yaml_files.load(self.checkpoint.path / "config.yaml") if self.checkpoint else None
        self.changes = trees.diff(earlier, yaml_files.parse(self._config, run.path)) if earlier else {}
        reuse_threads(run, ranks.size)
        self.watch = Watch(run, ranks.rank, settings.watchdog)
        cleanup.callback(self.watch.close)

    def _take_over(self) -> tuple[Checkpoint | None, str]:
        self._writer = writer.Writer(self.run)
        self._cleanup.callback(self._let_go, self._writer)
        return self._writer.starting_point(), yaml_files.read_text(self.run.path / "config.yaml")

    def _let_go(self, held: writer.Writer) -> None:
        if self._journal is not None:
            self._journal.close()
        held.release()
        if self._mirror is not None:
            self._mirror.finish()

    def begin(self, parts: Parts) -> None:
        """Nothing is left to refuse: cut the run back to its checkpoint, and say that it is running."""
        self._parts, self._time_before = parts, parts.progress.state.time
        self._id = self._ranks.first(self._begin_writing)
        self._saver = Saver(parts.device, self._ranks, self._commit)
        self.stopwatch.restart()

    def _begin_writing(self) -> str:
        assert self._writer is not None
        ticket = self.run.read().ticket
        # A script may have been busy with other things since its process began.
        born = max(psutil.Process().create_time(), ticket.time if ticket else self._entered)
        details = {"ranks": self._ranks.size, "device": self._parts.device.name}
        attempt = self._writer.begin(
            self.checkpoint, trained=self._time_before, starting=time.time() - born, **details
        )
        self._journal = self._parts.recorder.journal = Journal(self.run.journal)
        with self._writer.editing() as (record, own):
            record.threads = torch.get_num_threads()
            self._note(record, own)
        self.watch.heartbeat = self._tend
        if len(record.attempts) > 1:
            self.mirror()
        return attempt

    def mirror(self) -> None:
        """Start the mirror, once. A new run waits for an update, since until then it may be refused."""
        if self._mirror is None and self._journal is not None:
            self._mirror = Mirror(self.run)

    def _note(self, record: records.Record, attempt: records.Attempt) -> None:
        progress = self._parts.progress
        total = progress.updates(progress.duration)
        record.step = attempt.step = progress.state.step
        record.total_steps = int(total) if total < float("inf") else None
        record.best, record.stop_reason = self._parts.scores.best(), self._parts.agenda.stop_reason
        attempt.seconds.update(self.stopwatch.aside, training=progress.state.time - self._time_before)

    def heartbeat(self) -> None:
        if self._writer is not None and self._journal is not None:
            with self._writer.editing() as (record, attempt):
                self._note(record, attempt)

    def _tend(self) -> None:
        self.heartbeat()
        if self._mirror is not None:
            self._mirror.revive()

    def save(self) -> None:
        """Start a checkpoint of the present state. The last one must have been collected."""
        parts, settings, since = self._parts, self._settings, time.perf_counter()
        step, contents = parts.progress.state.step, persistence.contents(parts)
        if complaint := parts.components.complaint(parts.model):
            log.warning(complaint)
        if self._ranks.rank == 0:
            contents.texts["config.yaml"] = self._config
            if parts.tokenizer is not None:
                contents.texts["tokenizer.json"] = parts.tokenizer
        checkpoint = Checkpoint(
            path=self.run.checkpoints.staging(step, self._id),
            step=step,
            ranks=self._ranks.size,
            journal_bytes=self._journal.size if self._journal else 0,
            metric=settings.eval.metric,
            mode=settings.eval.mode,
            score=parts.scores.at(step),
            keep=parts.progress.due(settings.checkpoint.keep_every),
            files={},
        )
        self._saver.start(contents, checkpoint, since)

    def _commit(self, checkpoint: Checkpoint) -> Path:
        assert self._writer is not None
        files.sync(self.run.journal)
        with self._writer.editing() as (record, attempt):
            path = self.run.checkpoints.commit(checkpoint)
            record.checkpoint_step = checkpoint.step
            self._note(record, attempt)
        self.run.checkpoints.prune(self._settings.checkpoint.keep_last, self._settings.checkpoint.keep_best)
        return path

    def save_is_ready(self) -> bool:
        return self._saver.ready()

    def collect_save(self, timeout: float | None = None) -> Saved | None:
        saved = self._saver.collect(timeout)
        if saved is not None:
            took, blocked = console.seconds(saved.seconds), console.seconds(saved.blocked)
            log.info(f"Saved checkpoint {saved.path.name} in {took}; training waited {blocked}.")
            self._parts.reports.timings.update(
                {"speed/save_time": saved.seconds, "speed/save_wait": saved.blocked}
            )
            self.check_warning_time(saved.seconds)
        return saved

    def check_warning_time(self, save_seconds: float) -> None:
        launcher, state = self._settings.launcher, self._parts.progress.state
        needed = save_seconds + state.time / max(1, state.step)
        if launcher.kind == "slurm" and launcher.warning_seconds < needed and not self._warned_of_haste:
            self._warned_of_haste = True
            log.warning(
                f"launcher.warning leaves {launcher.warning_seconds}s, but a step and a save take at least "
                f"{console.seconds(needed)}. Raise it, or the time limit may cost the work since the last checkpoint."
            )

    def end(self, outcome: records.Status, signal: int | None = None) -> None:
        self.watch.close()
        self._ranks.first(lambda: self._end_writing(outcome, signal))

    def _end_writing(self, outcome: records.Status, signal: int | None) -> None:
        assert self._writer is not None
        self.mirror()
        self.heartbeat()
        self._writer.end(outcome, signal)

    def abort(self, error: BaseException) -> None:
        """After a failure, keep what can be kept: the save in flight, and the account of the time."""
        if not hasattr(self, "_saver") or isinstance(error, writer.DisownedError):
            return
        try:
            if not isinstance(error, InputError):
                self.mirror()
            self.collect_save(None if self._ranks.size == 1 else 4)
            self.heartbeat()
        except Exception as other:  # the first failure is the one to raise
            log.warning(f"After the failure: {other}")
