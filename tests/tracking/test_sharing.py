"""One mirror for all the runs of a queue."""

import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from onward import signals
from onward.run import creation
from onward.run.directory import Run
from onward.tracking import bookkeeping, mirror
from support import toy_tracker, wait_for

QUEUE = """
import sys
from onward.run.directory import Run
from onward.tracking import mirror

shared = mirror.Mirror()
for line in sys.stdin:
    shared.add(Run(line.strip()), [])
    print(flush=True)
"""


def sides(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with suppress(psutil.Error):
            found += [child] if "onward.tracking" in child.cmdline() else []
    return found


def wait_until_gone(process):
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE)


def line(last, scale=1):
    return [(step, scale * step) for step in range(1, last + 1)]


class Runs:
    """The runs of a sweep that goes to the toy tracker."""

    def __init__(self, project, trainee, toy):
        self.path = project / "runs/sweep_0"
        self.path.mkdir(parents=True)
        self._sweep = creation.open_sweep(self.path, "toy")
        self._trainee, self._toy, self.root = trainee, toy, project / "toy"

    def make(self, number, **options):
        config = {"mlflow": {"live": False}, "mirrors": [{**self._toy, **options}]}
        return self._trainee(f"sweep_0/run_{number}", config, sweep=self._sweep)

    def start(self, job, shared, step=0):
        """As a queue starts a job, and its trainer an attempt."""
        with pytest.MonkeyPatch.context() as patch:
            for name, value in shared.add(job.run, []).items():
                patch.setenv(name, value)
            job.start(step)
            mirror.Mirror(job.run).finish()
        return job

    def curve(self, job):
        return toy_tracker.curve(self.root, job.run)

    def status(self, job):
        with suppress(FileNotFoundError):
            return toy_tracker.shown(self.root, job.run)["status"]


@pytest.fixture
def runs(project, trainee, toy):
    return Runs(project, trainee, toy)


def test_one_process_follows_every_run_through_its_own_kill_and_theirs(runs, said):
    with mirror.sharing():
        shared = mirror.shared()
        long = runs.start(runs.make(0, fault="print"), shared).train(1, 3, 2)
        killed = runs.start(runs.make(1), shared).train(1, 4)
        refused = runs.make(2)
        shared.add(refused.run, [])
        wait_for(lambda: (runs.curve(long), runs.curve(killed)) == (line(3, 2), line(4)))
        (first,) = sides()
        first.kill()
        wait_until_gone(first)
        shared.end(killed.end("lost").run)
        shared.end(refused.run)
        wait_for(lambda: shared.revive() or runs.status(killed) == "lost")
        shared.end(runs.start(killed, shared, step=2).train(3, 6).save(6).end().run)
        wait_for(lambda: runs.status(killed) == "finished" and not bookkeeping.behind(killed.run))
        assert (runs.status(long), len(sides())) == ("running", 1)
        shared.end(long.train(4, 5, 2).end("paused").run)
    assert (runs.curve(long), runs.curve(killed)) == (line(5, 2), line(6))
    assert (runs.status(long), runs.status(refused)) == ("paused", None)
    assert toy_tracker.files(runs.root, killed.run) == ["checkpoints/step_00000006/model.safetensors"]
    assert "Logging." in mirror.log_file(long.run).read_text()
    mirror.advise([long.run, killed.run, refused.run], Run(runs.path))
    assert said == ["The toy.Folder mirror was killed by signal 9. Starting another."]


def test_a_run_that_the_tracker_refuses_costs_no_other_its_copy(runs, said):
    with mirror.sharing():
        shared = mirror.shared()
        jobs = [runs.make(0, fault="raise"), runs.make(1)]
        for job in jobs:
            shared.end(runs.start(job, shared).train(1, 3).end().run)
    assert (runs.curve(jobs[1]), runs.status(jobs[1]), said) == (line(3), "finished", [])
    assert ["is away" in mirror.log_file(job.run).read_text() for job in jobs] == [True, False]
    mirror.advise([job.run for job in jobs], Run(runs.path))
    (advice,) = said
    assert advice.startswith("toy.Folder is behind 1 of these runs") and advice.endswith("The toy is away.")


def test_a_run_moves_between_the_mirrors_of_two_jobs(runs, said):
    one, other = mirror.Mirror(), mirror.Mirror()
    try:
        job = runs.start(runs.make(0), one).train(1, 4)
        wait_for(lambda: runs.curve(job) == line(4))
        one.end(job.end("paused").run)
        runs.start(job, other, step=3).train(4, 6)
        wait_for(lambda: runs.curve(job) == line(6))
        other.end(job.train(7, 8).end().run)
    finally:
        one.finish()
        other.finish()
    assert (runs.curve(job), runs.status(job), bookkeeping.behind(job.run), said) == (
        line(8),
        "finished",
        [],
        [],
    )


@pytest.mark.slow
def test_a_mirror_that_is_killed_while_the_queue_waits_for_it_is_started_again(runs, monkeypatch, said):
    jobs = [runs.make(0, fault="hang"), runs.make(1)]
    wait = mirror._wait

    def kill_first(sides, *arguments, **options):
        monkeypatch.setattr(mirror, "_wait", wait)
        jobs[0].run.change_config(jobs[1].run.stored_config())
        sides[0].process.kill()
        wait(sides, *arguments, **options)

    monkeypatch.setattr(mirror, "_wait", kill_first)
    with mirror.sharing():
        for job in jobs:
            mirror.shared().end(runs.start(job, mirror.shared()).train(1, 3).end().run)
        wait_for(lambda: toy_tracker.count(runs.root, jobs[0].run))
    assert [(runs.curve(job), runs.status(job)) for job in jobs] == [(line(3), "finished")] * 2
    assert said == ["The toy.Folder mirror was killed by signal 9. Starting another."]


@pytest.mark.slow
def test_a_run_that_finishes_as_its_node_dies_is_sent_when_the_sweep_is_closed(runs, said):
    shared = mirror.Mirror()
    jobs = [runs.start(runs.make(number), shared) for number in range(2)]
    for feed in shared._feeds.values():
        with feed.side.process as process:
            process.kill()
    for job in jobs:
        job.train(1, 3).end()
    mirror.close_sweep(runs.path)
    assert [(runs.curve(job), runs.status(job)) for job in jobs] == [(line(3), "finished")] * 2
    assert said == [] and not any(bookkeeping.behind(job.run) for job in jobs)


@pytest.mark.slow
def test_a_hung_tracker_holds_up_no_slot_nor_a_requeue_and_the_sweeps_end_mends_it(runs, monkeypatch, said):
    jobs = [runs.make(0, fault="hang"), runs.make(1), runs.make(2)]
    with monkeypatch.context() as patch, mirror.sharing():
        patch.setattr(mirror, "PATIENCE_SECONDS", 0.1)
        shared = mirror.shared()
        for job in jobs:
            shared.end(runs.start(job, shared).train(1, 3).end().run)
        wait_for(lambda: toy_tracker.count(runs.root, jobs[0].run))
        mirror.close_sweep(runs.path)
        patch.setenv("SLURM_JOB_ID", "1")
        patch.setattr(signals, "pending", lambda: 15)
    assert [runs.curve(job) for job in jobs] == [[]] * 3
    config = jobs[1].run.stored_config()
    jobs[0].run.change_config(config)
    mirror.close_sweep(runs.path)
    assert [(runs.curve(job), runs.status(job)) for job in jobs] == [(line(3), "finished")] * 3
    assert said == [] and not any(bookkeeping.behind(job.run) for job in jobs)


@pytest.mark.slow
def test_in_a_slurm_job_the_mirror_ends_with_a_killed_queue_and_leaves_its_runs_owed(runs, monkeypatch):
    job = runs.make(0).start().train(1, 3)  # it goes on, so an orphan would wait for it
    job.run.logs.mkdir(exist_ok=True)
    mirror.log_file(job.run).touch()
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with subprocess.Popen([sys.executable, "-c", QUEUE], stdin=subprocess.PIPE, text=True) as queue:
        print(job.run.path, file=queue.stdin, flush=True)
        wait_for(lambda: runs.curve(job) == line(3))
        (side,) = sides(queue.pid)
        queue.kill()
    wait_until_gone(side)
    assert bookkeeping.is_owed(job.end().run, "toy.Folder")


@pytest.mark.slow
def test_the_mirror_outlives_a_killed_queue_to_tell_of_its_runs(runs):
    jobs = [runs.make(number).start().train(1, 3) for number in range(2)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", QUEUE], **pipes) as queue:
        for job in jobs:
            job.run.logs.mkdir(exist_ok=True)
            mirror.log_file(job.run).touch()
            print(job.run.path, file=queue.stdin, flush=True)
            queue.stdout.readline()
        (side,) = sides(queue.pid)
        jobs[0].train(4, 4).end()
        jobs[1].end("lost")
        queue.kill()
    wait_until_gone(side)
    assert [(runs.curve(job), runs.status(job)) for job in jobs] == [(line(4), "finished"), (line(3), "lost")]
