"""The hand-over between a pipeline's stages, with a launcher that only lists what it is given."""

import itertools
import json
import multiprocessing
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from onward.config import fields
from onward.config.launcher import LauncherSettings
from onward.errors import InputError, NoRoomError
from onward.launch import handover, outcomes, pipelines, ranks, supervisor
from onward.launch.supervisor import Job
from onward.run import creation, files, lifecycle, writer
from onward.run.pipeline import Pipeline, Stage
from onward_launchers import local
from support import wait_for

FORK = multiprocessing.get_context("fork")
CONFIG = {"launcher": {"_target_": f"{__name__}.Listing"}, "run": {"name": "study"}}


class Listing:
    """Its jobs stay queued until a test starts them. A file in a job's folder makes it refuse that one."""

    def check(self, settings):
        pass

    def submit(self, jobs):
        for job in jobs:
            for name, error in (("full", NoRoomError), ("refuse", InputError)):
                if (job.directory / name).exists():
                    raise error("The site says no.")
            with open("submitted", "a") as file:
                file.write(json.dumps([str(job.directory), job.describe()]) + "\n")
            yield str(job.owner.time)

    def state(self, handle, directory):
        return "ended" if (directory / "exit_code").exists() else "queued"

    def cancel(self, handles):
        pass


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(handover.mirror, "close_sweep", lambda path: None)


def make(parents, sweeps=(), path="study"):
    """`parents` has each stage's, as letters. All are programs but the `sweeps`, which have two runs."""
    pipeline = Pipeline(path)
    pipeline.path.mkdir()
    with pipeline.editing() as contents:
        for name in parents:
            stage = Stage(name, "train" if name in sweeps else "run", [], list(parents[name]))
            contents.stages[name] = stage
            (pipeline.path / name).mkdir()
            if stage.is_program:
                stage.arguments, stage.config, stage.workdir = ["true"], CONFIG, os.getcwd()
                continue
            sweep = creation.open_sweep(pipeline.path / name, name)
            runs = [
                creation.create_run(pipeline.path / name / f"run_{n}", CONFIG, sweep=sweep) for n in (0, 1)
            ]
            outcomes.withdraw(runs)
    return pipeline


def submitted():
    lines = Path("submitted").read_text().splitlines() if Path("submitted").exists() else []
    settings = fields.fill(LauncherSettings, {})
    return [Job.from_description(folder, settings, plain) for folder, plain in map(json.loads, lines)]


def names(pipeline, jobs=None):
    jobs = [job for job in jobs or submitted() if job.directory.is_relative_to(pipeline.path)]
    return [str(job.directory.relative_to(pipeline.path)) for job in jobs]


def states(pipeline):
    return {name: pipeline.state(stage) for name, stage in pipeline.read().stages.items()}


def end(pipeline, name, code=0):
    (pipeline.path / name / "exit_code").write_text(str(code))
    handover.hand_over(pipeline.path / name)


def end_run(run, event):
    with run.editing() as record:
        record.attempts.append(writer.new_attempt(0, pid=0, slurm_job=None, ranks=1))
        lifecycle.apply(record, event)
    handover.hand_over(run.path)


def test_a_stage_waits_for_all_its_parents_and_a_failure_holds_up_only_what_follows():
    pipeline = make({"a": "", "b": "", "c": "ab", "d": "a", "e": "d"})
    assert pipelines.start(pipeline) == 0
    assert names(pipeline) == ["a", "b"]
    end(pipeline, "b", code=3)
    end(pipeline, "a")
    end(pipeline, "a")
    assert states(pipeline) == {"a": "finished", "b": "failed", "c": "waiting", "d": "queued", "e": "waiting"}
    pipelines.start(pipeline)
    assert names(pipeline) == ["a", "b", "d", "b"]
    end(pipeline, "b")
    assert names(pipeline) == ["a", "b", "d", "b", "c"]


def test_a_sweep_with_a_failed_run_holds_up_what_follows_until_that_run_is_resumed():
    pipeline = make({"a": "", "b": "a"}, sweeps="a")
    pipelines.start(pipeline)
    first, second = pipeline.runs(pipeline.read().stages["a"])
    end_run(first, "finish")
    end_run(second, "fail")
    assert states(pipeline) == {"a": "failed", "b": "waiting"}
    pipelines.start(pipeline)
    end_run(second, "finish")
    assert names(pipeline) == ["a/run_0", "a/run_1", "a/run_1", "b"]


def test_parents_that_end_at_once_launch_their_children_once():
    for attempt in range(5):
        pipeline = make(
            {"a": "", "b": "", "c": "", "d": "abc", "e": "abc"}, sweeps="e", path=f"study_{attempt}"
        )
        pipelines.start(pipeline)
        together = FORK.Barrier(3)

        def finish(name, pipeline=pipeline, together=together):
            (pipeline.path / name / "exit_code").write_text("0")
            together.wait()
            handover.hand_over(pipeline.path / name)

        processes = [FORK.Process(target=finish, args=name) for name in "abc"]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0, 0, 0]
        assert names(pipeline) == ["a", "b", "c", "d", "e/run_0", "e/run_1"]


class Counting:
    """A host whose ranks do nothing but note that they were started."""

    slurm_job = None

    def __init__(self, job, started):
        self.job, self.started = job, started

    def run_ranks(self, command, supervisor):
        self.started.append(self.job)
        if not self.job.program:
            end_run(self.job.run, "finish")
        return 0


@pytest.mark.parametrize("mend", [pipelines.start, lambda pipeline: handover.hand_over(pipeline.path / "a")])
@pytest.mark.parametrize("early", [False, True])
def test_a_hand_over_that_is_killed_at_any_write_is_mended_and_starts_nothing_twice(mend, early):
    """The jobs that it did submit start before the mending if they are `early`, and else after it."""

    def hand_over_until(pipeline, last):
        writes = itertools.count(1)
        write = files.write_atomically

        def write_or_die(*arguments, **options):
            if next(writes) == last:
                os.kill(os.getpid(), signal.SIGKILL)
            write(*arguments, **options)

        files.write_atomically = write_or_die
        end(pipeline, "a")

    def start_jobs(started):
        for job in submitted():
            supervisor.supervise(job, Counting(job, started))

    for last in itertools.count(1):
        pipeline = make({"a": "", "b": "a", "c": "a"}, sweeps="c", path=f"study_{last}")
        pipelines.start(pipeline)
        Path("submitted").unlink()
        process = FORK.Process(target=hand_over_until, args=(pipeline, last))
        process.start()
        process.join()
        started = []
        if early:
            start_jobs(started)
        mend(pipeline)
        start_jobs(started)
        assert sorted(names(pipeline, started)) == ["b", "c/run_0", "c/run_1"], last
        assert set(states(pipeline).values()) == {"finished"}
        if process.exitcode == 0:
            break
    assert last > 8


def test_a_hand_over_that_died_on_another_host_is_mended(monkeypatch):
    pipeline = make({"a": ""}, sweeps="a")
    elsewhere = replace(handover.status.this_owner(), host="another")
    with monkeypatch.context() as patch:
        patch.setattr(handover.status, "this_owner", lambda: elsewhere)
        patch.setattr(handover, "_submit", lambda *arguments: sys.exit())
        with pytest.raises(SystemExit):
            pipelines.start(pipeline)
    pipelines.start(pipeline)
    assert names(pipeline) == ["a/run_0", "a/run_1"]


def test_a_full_queue_is_waited_out_while_a_job_is_at_work_and_a_refusal_fails_one_stage():
    pipeline = make({"a": "", "b": "", "c": "", "d": ""})
    (pipeline.path / "b/full").touch()
    (pipeline.path / "c/refuse").touch()
    assert pipelines.start(pipeline) == 2
    assert states(pipeline) == {"a": "queued", "b": "waiting", "c": "failed", "d": "queued"}
    assert "The site says no." in pipeline.read().stages["c"].error
    (pipeline.path / "b/full").unlink()
    (pipeline.path / "c/refuse").unlink()
    end(pipeline, "a")
    assert names(pipeline) == ["a", "d", "b"]
    pipelines.start(pipeline)
    assert names(pipeline) == ["a", "d", "b", "c"]


def test_a_stage_that_is_held_is_not_launched_until_a_resume():
    pipeline = make({"a": "", "b": "a", "c": "a"}, sweeps="b")
    pipelines.start(pipeline)
    pipelines.hold(pipeline.path / "b", [])
    end(pipeline, "a")
    assert names(pipeline) == ["a", "c"]
    pipelines.start(pipeline, only="b")
    assert names(pipeline) == ["a", "c", "b/run_0", "b/run_1"]


def test_a_stage_is_not_resumed_before_its_parents_nor_changed_once_another_has_used_it():
    pipeline = make({"a": "", "b": "a"})
    pipelines.start(pipeline)
    with pytest.raises(InputError, match="b waits for a"):
        pipelines.admit(pipeline, "b")
    pipelines.admit(pipeline, "a", changing=True)
    end(pipeline, "a")
    with pytest.raises(InputError, match="a cannot change, since b started from it"):
        pipelines.admit(pipeline, "a", changing=True)


def test_a_resume_gives_other_resources_to_what_is_not_at_work_or_over():
    pipeline = make({"a": "", "b": "", "c": "", "d": "c"}, sweeps="d")
    pipelines.start(pipeline)
    end(pipeline, "a")
    end(pipeline, "b", code=1)
    with pytest.raises(InputError, match="launcher keys alone, and not lr=1"):
        pipelines.start(pipeline, overrides=["lr=1"])
    pipelines.start(pipeline, overrides=["d:launcher.memory=9G", "launcher.memory=8G"])
    configs = [pipeline.first(stage).config() for stage in pipeline.read().stages.values()]
    assert [config["launcher"].get("memory") for config in configs] == [None, "8G", None, "9G"]


def test_an_attached_program_of_another_host_runs_only_while_its_lock_is_held():
    pipeline = make({"a": ""})
    with pipeline.editing() as contents:
        stage = contents.stages["a"]
        stage.launched, stage.ticket = True, replace(handover.status.this_owner(), host="another")
    with pipeline.folder(stage).program_lock:
        assert states(pipeline) == {"a": "running"}
    assert states(pipeline) == {"a": "lost"}


def test_only_four_attached_stages_run_at_once(monkeypatch):
    monkeypatch.setattr(Listing, "detached", False, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pipeline = make(dict.fromkeys("abcdef", ""))
    busy = []
    handover.launch_ready(pipeline, lambda stage, jobs: busy.append(stage.name), busy)
    assert busy == list("abcd")
    busy.remove("b")
    handover.launch_ready(pipeline, lambda stage, jobs: busy.append(stage.name), busy)
    assert busy == list("acde")


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("holder", ["9", None])
def test_a_rank_s_silent_end_fails_a_run_unless_a_rung_has_queued_it_anew(code, holder):
    """Between a rank's last word and its exit, the packed job's queue may decide the rung."""
    pipeline = make({"a": ""}, sweeps="a")
    (job,) = handover.jobs_of(pipeline.runs(pipeline.read().stages["a"])[1:])
    job = replace(job, detached=True, pack=replace(job.owner, slurm_job="9"))
    job.run.logs.mkdir(exist_ok=True)
    with job.run.editing() as record:
        lifecycle.apply(record, "queue")
        record.ticket = replace(job.owner, slurm_job=holder)
    ranks.ThisMachine(job).run_ranks([sys.executable, "-c", f"exit({code})"], None)
    assert job.run.read().status == ("failed" if holder else "queued")


def test_the_last_run_of_a_resumed_stage_gets_the_threads_that_it_was_made_with(
    monkeypatch,
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(local.resolvers, "cpu_count", lambda: 8)
    pipeline = make({"a": ""}, sweeps="a")
    (job,) = handover.jobs_of(pipeline.runs(pipeline.read().stages["a"])[1:])
    with job.run.editing() as record:
        record.threads = 4
    tell = "import os; print(os.environ['OMP_NUM_THREADS'])"
    job = replace(job, command=[*job.command[:3], tell], detached=False)  # Python, as a warm start needs
    queue = local.LocalQueue()
    (handle,) = queue.submit([job])
    wait_for(lambda: queue.state(handle, job.directory) == 0)
    assert (job.run.logs / "rank_0.out").read_text() == "4\n"
