"""One attempt's dealings with its run directory, from taking it over to leaving it with a true status."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from torch import nn

from onward.backend import compat
from onward.checkpoint import verifying
from onward.checkpoint.compile_cache import CompileCache
from onward.config import trees, yaml_files
from onward.config.schema import Settings
from onward.config.spans import Span
from onward.errors import InputError
from onward.metrics import console
from onward.metrics.progress import State
from onward.metrics.timing import Stopwatch
from onward.parallel import allocation, strategy
from onward.parallel.ranks import Ranks
from onward.run import disk, environment, files, redone, upgrade, writer
from onward.run import record as records
from onward.run.checkpoints import Checkpoint, Verifier
from onward.run.directory import Run
from onward.run.journal import Journal
from onward.tracking.mirror import Mirror
from onward.train.watchdog import watching

log = logging.getLogger(__name__)


def reuse_threads(run: Run, ranks: int) -> None:
    if (threads := run.read().threads_for(ranks)) and threads != torch.get_num_threads():
        log.info(f"Using {threads} thread(s), as at the run's launch: the count changes the rounding.")
        torch.set_num_threads(threads)


class Attempt:
    """Owns the watchdog and the stopwatch, and on rank 0 the run's lock, record, journal and mirror."""

    def __init__(
        self,
        run: Run,
        settings: Settings,
        ranks: Ranks,
        cleanup: ExitStack,
        model: nn.Module,
        packager: Sequence[str],
    ) -> None:
        """`model` is as it was built, and may mend a damaged file of frozen weights."""
        self.run = run
        self.settings = settings
        self.ranks = ranks
        self._cleanup = cleanup
        self._entered = time.time()
        self._writer: writer.Writer | None = None
        self._packager = packager
        self._mirror: Mirror | None = None
        self.journal: Journal | None = None
        self._redone: redone.Redone | None = None
        self._warned_short_grace_period = False
        self._collect_save: Callable[[], None] | None = None
        self.warning: str | None = None  # of the finished run
        self.tested: dict[str, float] = {}
        self.stopwatch = Stopwatch()
        self.watchdog = cleanup.enter_context(watching(run, settings.watchdog))
        self.checkpoint, self.config_text = verifying.together(ranks, self._take_over, model, settings.init)
        self._start_step = self.checkpoint.step if self.checkpoint else None
        self.trial = ranks.on_first(lambda: run.read().trial)
        self._is_elastic = strategy.make(settings.strategy).elastic
        # What a resume changes, against the config that the checkpoint was made with.
        self.changes: trees.Diff = {}
        if self.checkpoint:
            now = upgrade.translate(yaml_files.parse(self.config_text, run.path), run.path)
            before = self.checkpoint.config()
            unexplained = trees.diff(trees.relocated(before, settings.run.dir), now)  # by a new run.dir
            self.changes = {key: pair for key, pair in trees.diff(before, now).items() if key in unexplained}
            rounds_otherwise = self.checkpoint.ranks != ranks.size and not self._is_elastic
            if settings.launcher.ranks == "auto" and rounds_otherwise and not ranks.rank:
                log.warning(
                    f"The run has trained on {self.checkpoint.ranks} rank(s), and launcher.ranks=auto now gives "
                    f"{ranks.size}, which changes the rounding. For the same bits, give it as many as before.",
                    extra={"kept": True},
                )
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        reuse_threads(run, ranks.size)
        self.watchdog.progressed()
        earlier = ranks.on_first(lambda: run.read().attempts if self.checkpoint else [])
        self.device = allocation.claim_device(settings, ranks, earlier)
        # The user's code may compile a network itself. A GPU's kernels are renamed into place.
        if self.device.kind == "cpu" and (settings.compile or "torch._inductor.compile_fx" in sys.modules):
            compat.delete_half_linked_libraries()
        self.compile_cache = CompileCache(run.compile_cache, self.device.name, ranks, cleanup)
        self.compile_cache.restore()

    def next_rung(self) -> Span | None:
        """Where a search makes this attempt stop."""
        ahead = self.trial.rungs[self.trial.passed :] if self.trial else []
        return Span(*ahead[0]) if ahead else None

    def logged_at_rung(self) -> dict[str, Any]:
        """If the attempt starts at a rung that it has passed, what was logged there after the checkpoint."""
        passed = self.trial.arrivals[: self.trial.passed] if self.trial else []
        return next((each.metrics for each in passed if each.step == self._start_step and each.metrics), {})

    def inherited_scores(self) -> list[tuple[float, int]] | None:
        """With their steps, best first. None unless this is a fork that has not saved yet."""

        def read() -> list[tuple[float, int]] | None:
            origin = self.run.read().forked_from
            if origin is None or origin["step"] != self._start_step:
                return None
            return [(each.score or 0.0, each.step) for each in self.run.checkpoints.ranked()]

        return self.ranks.on_first(read)

    def _take_over(self, verify: Verifier) -> tuple[Checkpoint | None, str]:
        self._writer = writer.Writer(self.run)
        self._cleanup.callback(self._release, self._writer)
        config = self.run.path / "config.yaml"
        checkpoint = self._writer.starting_point(verify)
        return checkpoint, disk.reading(config, lambda: yaml_files.read_text(config))

    def _release(self, held: writer.Writer) -> None:
        self.watchdog.stop_heartbeat()
        if self.journal is not None:
            self.journal.close()
        held.release()
        self.watchdog.disarm()
        if self._mirror is not None:
            self._mirror.finish()

    def begin(
        self,
        counters: State,
        note_progress: Callable[[records.Record], None],
        collect_save: Callable[[], None],
        rounds_weights: bool,
    ) -> None:
        """Nothing is left to refuse: cut the run back to its checkpoint, and say that it is running.

        `note_progress` fills in what training changes of the record. `collect_save` is called after a failure,
        to keep the save in flight. `rounds_weights`: the strategy gathers some in half precision.
        """
        self._counters = counters
        self._note_progress = note_progress
        self._time_before = counters.time
        hardware = self._hardware()
        self.id = self.ranks.on_first(lambda: self._begin_writing(rounds_weights, hardware))
        self.watchdog.began(self.id)
        self._collect_save = collect_save
        self.stopwatch.restart()

    def _hardware(self) -> dict[str, Any]:
        """Where the ranks differ, it names what each kind of them has."""
        own = {"device": self.device.name, "instructions": torch.backends.cpu.get_cpu_capability()}
        machines = self.ranks.gather({**own, **environment.machine()})
        kinds = {
            key: " and ".join(sorted({each.get(key, "none") for each in machines})) for key in machines[0]
        }
        return {**kinds, "ranks": self.ranks.size, "threads": torch.get_num_threads()}

    def _basis(self, record: records.Record) -> str | None:
        if self.device.is_async and not self.settings.deterministic:
            return None
        ranks = None if self._is_elastic else self.ranks.size
        return redone.basis(self.run.config(), record, ranks, self.device.kind, self.device.precision)

    def _begin_writing(self, rounds_weights: bool, hardware: dict[str, Any]) -> str:
        assert self._writer is not None
        before = self.run.read()
        rounded = self.checkpoint if rounds_weights and "precision" not in self.changes else None
        if change := rounded and upgrade.describe_rounded_weights(rounded, before):
            log.warning(change, extra={"kept": True})
        ticket = before.ticket
        born = psutil.Process().create_time()
        if sys.platform == "linux":  # whose boot time is cut to a second, which is longer than a warm start
            born += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
        # A script may have been busy with other things since its process began.
        born = max(born, ticket.time if ticket else self._entered)
        details = {"ranks": self.ranks.size, "device": self.device.name, "precision": self.device.precision}
        self._redone = redone.Redone(self.run, self.checkpoint, self._basis(before))
        attempt = self._writer.begin(
            self.checkpoint, trained=self._time_before, starting=time.time() - born, **details
        )
        self.journal = Journal(self.run.journal, self._redone.compare)
        with self._writer.editing() as (record, own):
            record.threads = torch.get_num_threads()
            if change:
                own.note = change
                record.rewrites.append(own.start_step)
            self._note(record, own)
        loaded = {"torch": str(torch.__version__)}
        if changed := environment.add(self.run, len(record.attempts) - 1, hardware, loaded):
            log.info("\n  ".join(["The environment has changed since the last attempt:", *changed]))
        self._redone.begin(environment_changed=any("hardware.ranks" not in each for each in changed))
        self.watchdog.heartbeat = self._keep_alive
        if len(record.attempts) > 1:
            self.start_mirror()
        return attempt

    def journal_bytes(self) -> int:
        return self.journal.size if self.journal else 0

    def cut_journal(self, size: int) -> None:
        """Take back what was logged at this step since the journal had that size, from the mirror too."""
        if self._writer is not None and self.journal is not None and size < self.journal.size:
            with self._writer.editing() as (record, _):
                self.journal.cut(size)
                record.rewrites.append(self._counters.step - 1)

    def start_mirror(self) -> None:
        """Start the mirror, once. A new run waits for an update, since until then it may be refused."""
        if self._mirror is None and self.journal is not None:
            self._mirror = Mirror(self.run, self._packager)

    def _note(self, record: records.Record, attempt: records.Attempt) -> None:
        self._note_progress(record)
        record.warning = self.warning
        record.tested = dict(self.tested)
        record.step = attempt.step = self._counters.step
        attempt.seconds.update(self.stopwatch.aside, training=self._counters.time - self._time_before)

    def heartbeat(self) -> None:
        if self._writer is not None and self.journal is not None:
            with self._writer.editing() as (record, attempt):
                self._note(record, attempt)

    def _keep_alive(self) -> None:
        self.heartbeat()
        if self._mirror is not None:
            self._mirror.revive()

    @contextmanager
    def recording_save(self, step: int) -> Iterator[None]:
        assert self._writer is not None
        files.sync(self.run.journal)
        with self._writer.editing() as (record, attempt):
            yield
            record.checkpoint_step = step
            self._note(record, attempt)

    def waited_for_save(self, seconds: float | None) -> None:
        self.watchdog.progressed()
        if seconds is not None:
            self.check_grace_period(seconds)

    def check_grace_period(self, save_seconds: float) -> None:
        launcher = self.settings.launcher
        needed = save_seconds + self._counters.time / max(1, self._counters.step)
        if (
            not launcher.is_default
            and "SLURM_JOB_ID" in os.environ
            and launcher.warning_seconds < needed
            and not self._warned_short_grace_period
        ):
            self._warned_short_grace_period = True
            log.warning(
                f"launcher.warning leaves {launcher.warning_seconds}s, but a step and a save take at least "
                f"{console.seconds(needed)}. Raise it, or the time limit may cost the work since the last checkpoint."
            )

    def end(self, outcome: records.Status, signal: int | None = None) -> None:
        if self._redone and outcome == "finished":
            self._redone.close()
        self._end(lambda held: held.end(outcome, signal))

    def end_at_rung(
        self, score: float | None, metrics: dict[str, float], best: dict[str, Any] | None
    ) -> None:
        def arrive(held: writer.Writer) -> None:
            files.sync(self.run.journal)
            held.arrive(self._counters.step, score, metrics, best)

        self._end(arrive)

    def _end(self, record_end: Callable[[writer.Writer], None]) -> None:
        def write() -> None:
            assert self._writer is not None
            self.start_mirror()
            self.heartbeat()
            record_end(self._writer)

        self.watchdog.progressed()
        self.watchdog.stop_heartbeat()
        self.ranks.on_first(write)
        self.watchdog.disarm()

    def abort(self, error: BaseException) -> None:
        """After a failure, keep what can be kept: the save in flight, and the account of the time."""
        if self._collect_save is None or isinstance(error, writer.DisownedError):
            return
        try:
            if not isinstance(error, InputError):
                self.start_mirror()
            self._collect_save()
            self.heartbeat()
        except Exception as other:  # the first failure is the one to raise
            if str(other) not in str(error):
                log.warning(f"After the failure: {other}")
