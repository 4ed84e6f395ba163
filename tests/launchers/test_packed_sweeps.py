"""Living with a packed sweep on a real SLURM. The right answer is the same run, trained alone and unbroken."""

import json
import os
import signal
from contextlib import suppress

import psutil
import pytest
import yaml

from onward.run.pipeline import Pipeline

pytestmark = [
    pytest.mark.slow,
    pytest.mark.slurm,
    pytest.mark.xdist_group("scenarios"),
    pytest.mark.timeout(900),
]

# The runs differ in their gates alone, so each must end as `unbroken` does.
JOB = ("experiment=gated", "launcher=slurm", "launcher.check_data=false", "hooks.gate.steps=[7]")
TWO_SLOTS = ("launcher.gpus=1", "launcher.runs_per_gpu=2", "device=cpu")
ONE_JOB_AT_MOST = """
last=$(grep -oP '(?<=--array=0-)[0-9]+' "${@: -1}")
if [[ $1 != --test-only ]] && (( $(squeue --noheader --array | wc -l) + last > 0 )); then
  echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
  exit 1
fi
exec "$real" "$@"
"""


def tags(runs):
    return f"hooks.gate.tag={','.join(map(str, range(runs)))}"


def submit(gated, runs, *words):
    return gated.onward("train", "-m", *JOB, tags(runs), "run.dir=out", *words)


def queue(slurm):
    return slurm.call("squeue", "--noheader", "--array", "--format=%i").split()


def states(gated):
    return [state for _, state in sorted(gated.statuses("out").items())]


def starts(gated, number):
    return [each.start_step for each in gated.run(f"out/run_{number}").read().attempts]


def job_at_gate(gated, number):
    """Once the run's checkpoint of step 4, which is written in the background, is complete."""
    gated.at_gate(7, seed=number)
    run = gated.run(f"out/run_{number}")
    gated.until((run.path / "checkpoints/latest").exists)
    return run.read().ticket.slurm_job


def let_through(gated, *numbers):
    """Whether they stand at their gates already or not."""
    for number in numbers:
        (gated.path / f"gates/{number}_7_0.json").touch()
        gated.open_gate(7, seed=number)


def assert_all_end_unbroken(gated, slurm, unbroken, runs):
    gated.until(lambda: not queue(slurm))
    assert states(gated) == ["finished"] * runs
    assert all(gated.result(f"out/run_{number}") == unbroken() for number in range(runs))


def freeze(gated, job):
    """So that none of its processes hears of another's end, as when a node fails."""
    found = []
    for process in gated.processes():
        with suppress(psutil.NoSuchProcess):
            if process.environ().get("SLURM_JOB_ID") == job:
                process.suspend()
                found.append(process)
    return found


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_a_stop_and_a_kill_of_one_run_leave_its_job_and_its_neighbours_alone(gated, slurm, unbroken):
    submit(gated, 4, *TWO_SLOTS, "launcher.jobs=1")
    (job,) = {job_at_gate(gated, 0), job_at_gate(gated, 1)}
    assert states(gated) == ["running", "running", "queued", "queued"]
    gated.onward("stop", "out/run_3")
    assert "out/run_0: paused at step 7." in gated.onward("stop", "out/run_0")
    assert job_at_gate(gated, 2) == job
    os.kill(gated.at_gate(7, seed=2)["pid"], signal.SIGKILL)
    assert "step 24" in gated.onward("logs", "out/run_2", "--follow")  # which must not wait for the job
    gated.onward("logs", "out/run_0", "--follow")
    assert states(gated) == ["paused", "running", "finished", "paused"] and queue(slurm) == [job]

    let_through(gated, 3)
    gated.onward("resume", "out", "launcher.wait=true")
    gated.open_gate(7, seed=1)
    assert_all_end_unbroken(gated, slurm, unbroken, 4)
    assert [starts(gated, number) for number in range(4)] == [[0, 7], [0], [0, 4], [0]]
    assert (slurm.field(job, "JobState"), slurm.field(job, "Restarts")) == ("COMPLETED", "0")
    shown = gated.onward("logs", "out")
    assert all(f"==> out/run_{number} <==" in shown for number in range(4)) and f"job {job} starts" in shown


def test_waiting_jobs_are_cancelled_with_the_last_of_their_runs(gated, slurm):
    submit(gated, 3, "launcher.jobs=2", "+launcher.sbatch.hold=true")
    gated.onward("stop", "out/run_0")
    assert states(gated) == ["paused", "queued", "queued"] and len(queue(slurm)) == 2
    gated.onward("stop", "out")
    assert states(gated) == ["paused"] * 3 and not queue(slurm)


@pytest.mark.exhaustive
def test_a_preemption_saves_every_run_and_requeues_their_job_once(gated, slurm, unbroken):
    submit(gated, 3, *TWO_SLOTS, "launcher.jobs=1", "launcher.partition=grace", "hooks.gate.linger=1")
    (job,) = {job_at_gate(gated, 0), job_at_gate(gated, 1)}
    let_through(gated, 2)
    slurm.preempt(gated.at_gate(7)["env"]["SLURMD_NODENAME"])
    assert_all_end_unbroken(gated, slurm, unbroken, 3)
    assert [starts(gated, number) for number in range(3)] == [[0, 7], [0, 7], [0]]
    assert (slurm.field(job, "JobState"), slurm.field(job, "Restarts")) == ("COMPLETED", "1")


@pytest.mark.exhaustive
def test_the_runs_of_a_killed_job_are_queued_until_another_takes_them(gated, slurm, unbroken):
    waiting = gated.start(
        "train", "-m", *JOB, tags(2), "run.dir=out", "launcher.jobs=2", "launcher.wait=true"
    )
    killed, other = (job_at_gate(gated, number) for number in range(2))
    kill(freeze(gated, gated.at_gate(7)["env"]["SLURM_JOB_ID"]))
    assert slurm.ends(killed) == "FAILED"
    assert states(gated) == ["queued", "running"]
    gated.open_gate(7, seed=1)
    gated.finish(waiting)
    assert_all_end_unbroken(gated, slurm, unbroken, 2)
    attempts = gated.run("out/run_0").read().attempts
    assert [(each.slurm_job, each.start_step) for each in attempts] == [(killed, 0), (other, 4)]


@pytest.mark.exhaustive
def test_after_a_lost_node_one_run_is_stopped_and_the_job_comes_back_for_the_other(gated, slurm, unbroken):
    node = "127.0.0.2"
    submit(gated, 2, *TWO_SLOTS, f"+launcher.sbatch.nodelist={node}")
    (job,) = {job_at_gate(gated, 0), job_at_gate(gated, 1)}
    ours = freeze(gated, job)
    slurm.call("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    try:
        gated.until(lambda: slurm.field(job, "Restarts") == "1")
        kill(ours)
        gated.until(lambda: slurm.field(job, "JobState") == "PENDING")
        assert states(gated) == ["queued", "queued"]
        gated.onward("stop", "out/run_1")
        assert states(gated) == ["queued", "lost"] and queue(slurm) == [job]
    finally:
        slurm.call("scontrol", "update", f"NodeName={node}", "State=RESUME")
    assert slurm.ends(job) == "COMPLETED" and states(gated) == ["finished", "paused"]
    gated.onward("resume", "out/run_1")
    assert_all_end_unbroken(gated, slurm, unbroken, 2)
    assert starts(gated, 0) == starts(gated, 1) == [0, 4]


@pytest.mark.exhaustive
def test_kills_of_a_job_whose_runs_save_progress_use_up_no_retries(gated, slurm, unbroken):
    submit(gated, 2, "launcher.jobs=1", "launcher.retries=1", "hooks.gate.steps=[7,11]")
    for step in (7, 11):
        queue_process = int(gated.at_gate(step)["env"]["SLURM_TASK_PID"])
        gated.until(lambda step=step: gated.run("out/run_0").read().checkpoint_step == step - 3)
        os.kill(queue_process, signal.SIGKILL)
    for step in (7, 11):
        (gated.path / f"gates/1_{step}_0.json").touch()
    assert_all_end_unbroken(gated, slurm, unbroken, 2)


@pytest.mark.exhaustive
def test_runs_that_fail_hang_or_are_deleted_cost_their_neighbour_nothing(gated, slurm, unbroken):
    mishaps = ("hooks.gate.failing=[0,0]", "watchdog=20s")
    submit(gated, 5, "launcher.gpus=1", "launcher.runs_per_gpu=3", "device=cpu", "launcher.jobs=1", *mishaps)
    job = job_at_gate(gated, 1)  # where it hangs
    job_at_gate(gated, 2)
    (gated.path / "out/run_2").rename(gated.path / "moved")
    let_through(gated, 2, 3, 4)
    assert slurm.ends(job) == "COMPLETED" and slurm.field(job, "Restarts") == "0"
    assert states(gated) == ["failed", "finished", "finished", "finished"]
    assert [starts(gated, number) for number in (1, 3, 4)] == [[0, 4], [0], [0]]
    assert all(gated.result(f"out/run_{number}") == unbroken() for number in (1, 3, 4))


@pytest.mark.exhaustive
def test_a_sweep_is_stopped_and_grown_where_there_is_room_for_one_job(gated, slurm, unbroken):
    gated.wrap("sbatch", ONE_JOB_AT_MOST)
    submit(gated, 3, *TWO_SLOTS, "launcher.jobs=2")
    assert job_at_gate(gated, 0) == job_at_gate(gated, 1)
    gated.onward("stop", "out")
    assert not queue(slurm) and states(gated) == ["paused"] * 3
    let_through(gated, 2, 3)
    gated.onward("resume", "out", tags(4))
    assert_all_end_unbroken(gated, slurm, unbroken, 4)
    assert [starts(gated, number) for number in range(4)] == [[0, 7], [0, 7], [0], [0]]


@pytest.mark.exhaustive
def test_a_packed_search_hands_over_to_the_next_stage_where_there_is_room_for_one_job(gated, slurm, unbroken):
    gated.wrap("sbatch", ONE_JOB_AT_MOST)
    stages = {
        "pre": "train -m experiment=gated lr=1e-5,0.01 search.rungs=[10] search.reduction=2 launcher.jobs=1",
        "same": "train -m experiment=gated hooks.gate.tag=${stage:pre},b",
    }
    stages["same"] += " launcher.jobs=1"
    (gated.path / "conf/pipeline").mkdir()
    (gated.path / "conf/pipeline/study.yaml").write_text(yaml.safe_dump(stages, sort_keys=False))
    gated.onward("pipeline", "study", "launcher=slurm", "run.dir=study", "launcher.check_data=false")
    pipeline = Pipeline(gated.path / "study")
    gated.until(lambda: pipeline.is_finished(pipeline.read().stages["same"]) or not queue(slurm))
    rows = json.loads(gated.onward("status", "study", "--json"))
    assert [row["status"] for row in rows] == ["finished", "pruned", "finished", "finished"]
    assert all(
        gated.result(f"study/{name}") == unbroken() for name in ("pre/run_1", "same/run_0", "same/run_1")
    )
    attempts = gated.run("study/pre/run_1").read().attempts
    assert [each.start_step for each in attempts] == [0, 10] and len(
        {each.slurm_job for each in attempts}
    ) == 1


@pytest.mark.exhaustive
def test_a_run_of_a_packed_stage_is_stopped_and_the_pipeline_resumed_while_its_job_works(
    gated, slurm, unbroken
):
    stages = {"pre": ["train", "-m", *JOB, tags(3), "launcher.jobs=1"], "last": "run touch ${stage:pre}/seen"}
    (gated.path / "conf/pipeline").mkdir()
    (gated.path / "conf/pipeline/study.yaml").write_text(yaml.safe_dump(stages, sort_keys=False))
    gated.onward("pipeline", "study", "launcher=slurm", "run.dir=study")
    gated.at_gate(7)
    gated.onward("stop", "study/pre/run_2")
    gated.onward("stop", "study/pre/run_0")
    gated.at_gate(7, seed=1)
    let_through(gated, 2)
    gated.onward("resume", "study")
    gated.reaches("study/pre/run_2", "finished")
    assert not (gated.path / "study/pre/seen").exists()
    gated.open_gate(7, seed=1)
    gated.until(lambda: not queue(slurm))
    assert (gated.path / "study/pre/seen").exists()
    assert all(gated.result(f"study/pre/run_{number}") == unbroken() for number in range(3))
