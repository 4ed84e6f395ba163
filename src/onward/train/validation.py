"""The evaluations of a run in training: a short one at once, so that a mistake shows early, and those that count."""

import copy
import fcntl
import io
import logging
import multiprocessing
import os
import re
import signal
import stat
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches

import torch
from torch import nn

from onward import signals
from onward.backend.stateful import Stateful, is_stateful
from onward.errors import InputError, suggest
from onward.metrics.best import BestScores
from onward.metrics.console import Console
from onward.metrics.metric_objects import MetricObjects
from onward.metrics.progress import Progress
from onward.metrics.recorder import Recorder
from onward.optim.components import Components
from onward.train.attempt import Attempt
from onward.train.hook_runner import HookRunner
from onward.train.saver import Saver
from onward.train.steps.evaluate import EvalStep

log = logging.getLogger(__name__)

_BATCHES = 2
_LONGEST_WAIT = 30  # seconds


@dataclass(kw_only=True)
class Validator:
    """Owns when the run is evaluated, and hands the scores to the journal, the hooks and the schedules."""

    step: EvalStep
    progress: Progress
    best: BestScores
    components: Components
    hooks: HookRunner
    console: Console
    saver: Saver
    attempt: Attempt
    settings_changed: bool  # since the checkpoint, in a way that affects training

    def __post_init__(self) -> None:
        self._metric = self.attempt.settings.eval.metric
        self._every = self.attempt.settings.eval.every if self.step.splits else None

    def is_due(self) -> bool:
        return self._every is not None and self.progress.due(self._every)

    def is_behind(self) -> bool:
        """Whether there is a validation set, on which this step has no score."""
        return bool(self.step.splits) and self.best.evaluated_step != self.progress.state.step

    def try_early(self) -> None:
        """After an attempt's first update, unless an evaluation under these settings has already passed."""
        settings = self.attempt.settings
        tried = settings.eval.at_start or (self.best.evaluated_step is not None and not self.settings_changed)
        if tried or not (settings.eval.check and self.step.splits):
            return
        alone_on_cpu = self.step.runner.device.kind == "cpu" and self.attempt.ranks.size == 1
        check = SanityCheck(
            eval_step=self.step,
            metric=self._metric,
            may_fork=alone_on_cpu and not (settings.compile or self.step.sizes.auto),
            users_events=self.hooks.users_events(),
            recorder=self.hooks.recorder,
        )
        with self.attempt.stopwatch.setting_aside("evaluating"):
            check.run()

    def evaluate(self) -> dict[str, float] | None:
        """As `score`, but the first evaluation, which runs untried code, follows a save where it must."""
        # A rank cannot save alone after a failure, nor can any after a hook has stopped half-way.
        exposed = self.attempt.ranks.size > 1 or "after_eval" in self.hooks.users_events()
        is_first = self.best.evaluated_step is None and self.progress.state.step > 1
        if exposed and is_first and not self.saver.has_saved_this_step():
            self.saver.save(wait=True, announce=False)
        return self.score()

    def score(self) -> dict[str, float] | None:
        """Evaluate, and record the metrics. Returns all of this step's, or None if a signal came."""
        step = self.progress.state.step
        ranks = self.attempt.ranks
        start = time.perf_counter()
        try:
            with self.attempt.stopwatch.setting_aside("evaluating"):
                metrics = self.step.evaluate(self.on_batch)
        except Exception:
            if ranks.size == 1 and step:
                self.saver.save(wait=True)
            raise
        if metrics is None:
            return None
        self.step.sizes.announce("evaluation")
        self.console.evaluated(step, metrics, time.perf_counter() - start)
        self.hooks.recorder.add(metrics)
        self.hooks.call_and_record("after_eval", dict(metrics))
        known = ranks.gather(self.hooks.recorder.current())[0]
        for key, name in {"eval.metric": self._metric, **self.components.watched()}.items():
            if name not in known:
                self.saver.fail(
                    f"{key}={name} is not among the metrics at step {step}. {suggest(name, known)}"
                )
        return known

    def observe(self, metrics: dict[str, float]) -> bool:
        """Let the schedules and the best scores follow an evaluation. True if its step is one to keep."""
        self.components.observe(metrics)
        return self.best.add(self.progress.state.step, metrics[self._metric])

    def on_batch(self, name: str, done: int, total: int | None) -> None:
        self.attempt.watchdog.progressed()
        self.console.evaluating(name, done, total)


@dataclass(kw_only=True)
class SanityCheck:
    """Owns the check of `eval.metric` and of the task in evaluation. It leaves no trace on the run."""

    eval_step: EvalStep
    metric: str
    may_fork: bool  # false with a GPU, other ranks or the compiler, which do not survive it, or with sizes to record
    users_events: set[str]  # at which a hook or task runs that is not self-contained
    recorder: Recorder

    def run(self) -> None:
        if self.may_fork:
            names = _in_a_fork(self._without_workers)
            if names is None:  # here, the exception keeps its type and traceback
                names = self._in_this_process()
        elif self.users_events & {"after_eval", "after_epoch"}:
            return  # a hook may read what the task gathers while evaluating, which cannot be undone
        else:
            names = self._in_this_process()
        if not names or self._may_be_among(names):
            return
        problem = f"eval.metric={self.metric} is not among the evaluation's metrics"
        advice = suggest(self.metric, names)
        if self._is_mistaken(names):
            cure = " If a hook logs it, set eval.check=false." if self.users_events else ""
            raise InputError(f"{problem}. {advice}{cure}")
        log.warning(f"{problem}, so the run fails unless a hook logs it. {advice}")

    def _may_be_among(self, names: list[str]) -> bool:
        logged = self.metric in self.recorder.current()
        return logged or self.metric in names or self.metric.startswith(("train/", "lr/", "grad_norm/"))

    def _is_mistaken(self, names: list[str]) -> bool:
        """Whether no hook is there to log the metric, or none that is likely to and it looks misspelt."""
        if self._may_be_among(names) or "after_eval" in self.users_events:
            return False
        # `val/accuracy_ema` is a metric of its own, and no misspelling of `val/accuracy`.
        others = [name for name in names if not re.match(rf"{re.escape(name)}[\W\d_]", self.metric)]
        return not self.users_events or bool(get_close_matches(self.metric, others, cutoff=0.85))

    def _metric_names(self) -> list[str]:
        """Empty after a signal."""
        short = replace(self.eval_step, max_batches=min(_BATCHES, self.eval_step.max_batches or _BATCHES))
        try:
            names = list(short.evaluate(lambda *_: None) or ())
        except Exception as error:
            # A metric object may need more samples, or both classes. All ranks have fed theirs the same.
            frames = traceback.walk_tb(error.__traceback__)
            if not any(frame.f_code is MetricObjects.compute.__code__ for frame, _ in frames):
                raise
        else:
            if not (names and self._is_mistaken(names)):  # else a later batch may give it
                return names
        return list(self.eval_step.evaluate(lambda *_: None) or ())

    def _without_workers(self) -> list[str]:
        self.eval_step.batching.workers = 0  # they could outlive a fork that is killed
        return self._metric_names()

    def _in_this_process(self) -> list[str]:
        task = self.eval_step.runner.task
        model = self.eval_step.runner.model
        owners = [*model.modules(), *(task.modules() if isinstance(task, nn.Module) else [task])]
        flags = [(each, each.requires_grad) for each in model.parameters()]
        with _undone([self.recorder, *filter(is_stateful, [task])], owners):
            try:
                return self._metric_names()
            except Exception:
                log.error("A trial evaluation failed. If it only came too early, set eval.check=false.")
                raise
            finally:
                for parameter, flag in flags:
                    parameter.requires_grad_(flag)


@contextmanager
def _undone(statefuls: list[Stateful], owners: list[object]) -> Iterator[None]:
    """Put back the state of `statefuls`, and what the attributes of `owners` name."""
    states = [copy.deepcopy(each.state_dict()) for each in statefuls]
    attributes = [(vars(each), dict(vars(each))) for each in owners if hasattr(each, "__dict__")]
    buffers = [
        (each, name, buffer, buffer.shape)
        for each in owners
        if isinstance(each, nn.Module)
        for name, buffer in each.named_buffers(recurse=False, remove_duplicate=False)
    ]
    yield
    for now, before in attributes:
        now.clear()
        now.update(before)
    for module, name, buffer, shape in buffers:  # a cache goes back with the attribute that has its size
        if buffer.shape == shape:
            setattr(module, name, buffer)
    for each, state in zip(statefuls, states, strict=True):
        each.load_state_dict(state)


def _detach_descriptors(keep: int) -> None:
    """A fork shares each open file's position with its parent, whose buffered reads would then go astray.

    So files are opened again. What is only written, and pipes and sockets, are cut off from the parent's.
    """
    for number in {int(name) for name in os.listdir("/proc/self/fd")} - {keep}:
        with suppress(FileNotFoundError):  # the listing's own, which is closed by now
            kind = os.stat(path := f"/proc/self/fd/{number}").st_mode
            flags = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if flags & os.O_WRONLY or stat.S_ISFIFO(kind) or stat.S_ISSOCK(kind):
                own = os.open(os.devnull, os.O_RDWR)
            elif stat.S_ISREG(kind):
                own = os.open(path, flags)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            else:
                continue
            os.dup2(own, number)
            os.close(own)


def _in_a_fork(function: Callable[[], list[str]]) -> list[str] | None:
    """What `function` returns, with none of its effects on memory. None if it fails; empty if it takes too long.

    `_undone` cannot reach what a closure or a dataset holds. Without the fork, a validation set with a generator
    of its own scored 4.55 at its first evaluation, and 4.76 unchecked or forked. The fork costs 25 ms of CPU more.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender:
        if (child := os.fork()) == 0:
            try:
                torch.set_num_threads(1)  # OpenMP's threads are not in the fork
                logging.disable()
                sys.stdout = sys.stderr = io.StringIO()
                _detach_descriptors(keep=sender.fileno())
                sender.send(function())
            finally:
                os._exit(0)
        sender.close()
        deadline = time.monotonic() + _LONGEST_WAIT
        try:
            while not receiver.poll(0.05):
                if signals.pending() or time.monotonic() > deadline:
                    return []
            return list(receiver.recv())
        except EOFError:
            return None
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
