"""A pipeline that is submitted and left: no process of the test's waits for it, or resumes it."""

import json
import os
import signal

import psutil
import pytest
import yaml

from onward.run.pipeline import Pipeline

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.xdist_group("slurm"), pytest.mark.timeout(900)]

# Notes each of its starts, and stays while a file says so.
PROBE = """
import json, os, signal, sys, time

name = sys.argv[1]
if "graceful" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
with open(f"gates/{name}.starts", "a") as file:
    print(json.dumps({"pid": os.getpid(), "words": sys.argv[2:], **os.environ}), file=file)
while os.path.exists(f"gates/{name}.hold"):
    time.sleep(0.02)
sys.exit(3 if "fail" in sys.argv else 0)
"""
# A QOS does not count a job that is being ended. A site's own filter may. The preempting job is another user's.
QOS, FILTER = "PENDING,RUNNING", "PENDING,RUNNING,COMPLETING"
LIMIT = """
[[ $1 == --test-only ]] && exec "$real" "$@"
last=$(grep -oP '(?<=--array=0-)[0-9]+' "${@: -1}")
if (( $(squeue --noheader --array --partition=low,grace --states=$COUNTED | wc -l) + last + 1 > MOST )); then
  echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
  exit 1
fi
exec "$real" $OPTIONS "$@"
"""


def limit(gated, most, counted=FILTER, options=""):
    gated.wrap("sbatch", f"MOST={most} COUNTED={counted} OPTIONS={options}{LIMIT}")


def probe(name, *words, after=None, asks=()):
    return ["run", *asks, "python", "probe.py", name, *words, *([f"${{stage:{after}}}"] if after else [])]


def launch(gated, *words, held=(), code=0, **stages):
    (gated.path / "probe.py").write_text(PROBE)
    (gated.path / "conf/pipeline").mkdir(exist_ok=True)
    (gated.path / "conf/pipeline/study.yaml").write_text(yaml.safe_dump(stages, sort_keys=False))
    for name in held:
        (gated.path / f"gates/{name}.hold").touch()
    return gated.onward("pipeline", "study", "launcher=slurm", "run.dir=study", *words, code=code)


def starts(gated, name):
    path = gated.path / f"gates/{name}.starts"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def start(gated, name, number=1):
    gated.until(lambda: len(starts(gated, name)) >= number)
    return starts(gated, name)[number - 1]


def release(gated, name):
    (gated.path / f"gates/{name}.hold").unlink()


def final_states(gated, slurm):
    gated.until(lambda: not slurm.call("squeue", "--noheader"))
    pipeline = Pipeline(gated.path / "study")
    return {name: pipeline.state(stage) for name, stage in pipeline.read().stages.items()}


def test_a_search_and_what_follows_it_end_with_the_typed_commands_bits_through_preemptions(
    gated, slurm, unbroken
):
    words = [":", "it's $(here) 100%j", ""]
    launch(
        gated,
        held=["score"],
        pre="train -m experiment=gated lr=1e-5,0.01 search.rungs=[10] search.reduction=2 hooks.gate.steps=[14] "
        "\"launcher.setup=['export SETUPS=pre$SETUPS']\"",
        tune="train experiment=gated init.path=${stage:pre} seed=1",
        score=probe(
            "score",
            *words,
            after="tune",
            asks=["launcher.partition=grace", "launcher.cpus=2", "launcher.setup=['export SETUPS=x$SETUPS']"],
        ),
    )
    slurm.preempt(gated.at_gate(14)["env"]["SLURMD_NODENAME"])
    slurm.preempt(start(gated, "score")["SLURMD_NODENAME"])
    again = start(gated, "score", 2)
    release(gated, "score")
    gated.onward("train", "experiment=gated", "init.path=study/pre/run_1", "seed=1", "run.dir=typed")
    assert set(final_states(gated, slurm).values()) == {"finished"}
    assert gated.result("study/pre/run_1") == unbroken() and gated.result("study/tune") == gated.result(
        "typed"
    )
    assert [each.start_step for each in gated.run("study/pre/run_1").read().attempts] == [0, 10, 14]
    assert len(gated.run("study/tune").read().attempts) == 1 and len(starts(gated, "score")) == 2
    assert (again["SETUPS"], again["SLURM_CPUS_PER_TASK"], again["words"][:-1]) == ("x", "2", words)
    assert "RANK" not in again and "WORLD_SIZE" not in again


@pytest.mark.parametrize("counted", [FILTER, pytest.param(QOS, marks=pytest.mark.exhaustive)])
def test_with_room_for_one_job_each_stage_gets_its_own_resources(gated, slurm, unbroken, counted):
    limit(gated, 1, counted)
    launch(
        gated,
        first=probe("first", asks=["launcher.partition=grace"]),
        wide="train experiment=gated launcher.ranks=2 launcher.cpus=2 launcher.gpus=2 launcher.memory=2G "
        "launcher.time=20 hooks.gate.steps=[3] device=cpu",
        last=probe("last", after="wide"),
        beside=probe("beside", after="wide", asks=["launcher.setup=['export SETUPS=x$SETUPS']"]),
    )
    job = gated.at_gate(3)["env"]["SLURM_JOB_ID"]
    names = ("Partition", "NumCPUs", "MinMemoryNode", "TimeLimit", "TresPerNode")
    assert [slurm.field(job, name) for name in names] == ["low", "4", "2G", "00:20:00", "gres:gpu:2"]
    assert gated.at_gate(3, rank=1)["env"]["SLURM_CPUS_PER_TASK"] == "2"
    gated.open_gate(3)
    assert set(final_states(gated, slurm).values()) == {"finished"}
    assert gated.result("study/wide") == unbroken(2)
    ((last,), (beside,)) = starts(gated, "last"), starts(gated, "beside")
    assert (last["SLURM_JOB_CPUS_PER_NODE"], last.get("SLURM_JOB_GPUS")) == ("1", None)
    assert (beside["SETUPS"], beside["SLURM_JOB_ID"]) == ("x", last["SLURM_JOB_ID"])
    assert slurm.field(last["SLURM_JOB_ID"], "TimeLimit") == "UNLIMITED"
    assert not list((gated.path / "study").glob(".backlog/job_*"))


def test_kills_are_outlasted_and_a_failed_stage_holds_up_only_what_follows(gated, slurm):
    limit(gated, 1)
    launch(
        gated,
        held=["killed"],
        unready=probe("unready", asks=["launcher.setup=['module load nothing']"]),
        broken=probe("broken", "fail"),
        never=probe("never", after="broken"),
        killed=probe("killed"),
        last=probe("last", after="killed"),
    )
    os.kill(start(gated, "killed")["pid"], signal.SIGKILL)
    start(gated, "killed", 2)
    (supervisor,) = (
        process.parent()
        for process in gated.processes()
        if process.name() == "srun" and process.parent().name() != "srun"
    )
    supervisor.kill()
    start(gated, "killed", 3)
    release(gated, "killed")
    states = {"unready": "failed", "broken": "failed", "never": "waiting", "killed": "finished"}
    assert final_states(gated, slurm) == {**states, "last": "finished"}
    assert [len(starts(gated, name)) for name in (*states, "last")] == [0, 1, 0, 3, 1]


def test_stop_leaves_nothing_in_the_queue_and_resume_completes_the_study(gated, slurm):
    limit(gated, 2)
    launch(
        gated,
        held=["running"],
        running=probe("running", asks=["launcher.cpus=4"]),
        pending=probe("pending", asks=["+launcher.sbatch.hold=true"]),
        crowded=probe("crowded"),
        last=probe("last", after="running"),
    )
    pid = start(gated, "running")["pid"]
    gated.onward("stop", "study")
    assert "finished" not in final_states(gated, slurm).values() and not psutil.pid_exists(pid)
    release(gated, "running")
    gated.onward("resume", "study")
    slurm.call("scontrol", "release", Pipeline(gated.path / "study").read().stages["pending"].ticket.job)
    assert set(final_states(gated, slurm).values()) == {"finished"}
    assert [len(starts(gated, name)) for name in ("running", "pending", "crowded", "last")] == [2, 1, 1, 1]


def test_resources_that_the_cluster_lacks_are_refused_before_anything_is_queued(gated, slurm):
    last = probe("last", after="first", asks=["launcher.partition=nowhere"])
    output = launch(gated, code=2, first=probe("first"), last=last)
    assert "last" in output and "nowhere" in output
    assert not slurm.call("squeue", "--noheader") and not (gated.path / "study").exists()


def test_a_job_that_cancels_itself_makes_room_for_one_stage_only(gated, slurm):
    limit(gated, 1, QOS)
    wide = probe("wide", after="first", asks=["launcher.cpus=3"])
    launch(gated, held=["wide"], first=probe("first"), wide=wide, last=probe("last", after="first"))
    job = start(gated, "wide")["SLURM_JOB_ID"]
    assert slurm.ends(start(gated, "first")["SLURM_JOB_ID"]) == "CANCELLED" and not starts(gated, "last")
    assert slurm.field(job, "NumCPUs") == "3"
    release(gated, "wide")
    assert set(final_states(gated, slurm).values()) == {"finished"}


def test_a_stage_gets_the_shells_partition_after_one_that_named_its_own(gated, slurm):
    gated.env["SBATCH_PARTITION"] = "grace"
    launch(gated, first=probe("first", asks=["launcher.partition=low"]), last=probe("last", after="first"))
    assert [start(gated, name)["SLURM_JOB_PARTITION"] for name in ("first", "last")] == ["low", "grace"]


def test_a_job_that_goes_on_with_the_same_setup_does_not_repeat_it(gated, slurm):
    limit(gated, 1)
    setup = "launcher.setup=['mkdir gates/scratch_$SLURM_JOB_ID','export SETUPS=x$SETUPS']"
    launch(gated, setup, first=probe("first"), last=probe("last", after="first"))
    assert set(final_states(gated, slurm).values()) == {"finished"}
    last = start(gated, "last")
    assert (last["SETUPS"], last["SLURM_JOB_ID"]) == ("x", start(gated, "first")["SLURM_JOB_ID"])
    assert "starts on" in (gated.path / f"study/last/logs/slurm_{last['SLURM_JOB_ID']}.out").read_text()


def test_a_program_that_fails_after_the_time_warning_has_failed(gated, slurm):
    launch(gated, held=["first"], first=probe("first", "fail"))
    job = start(gated, "first")["SLURM_JOB_ID"]
    (srun,) = (each for each in gated.processes() if each.name() == "srun" != each.parent().name())
    srun.parent().send_signal(signal.SIGUSR2)
    release(gated, "first")
    assert final_states(gated, slurm) == {"first": "failed"} and slurm.field(job, "Restarts") == "0"


@pytest.mark.exhaustive
def test_a_program_that_exits_with_0_when_it_is_preempted_has_not_finished(gated, slurm):
    launch(gated, held=["first"], first=probe("first", "graceful", asks=["launcher.partition=grace"]))
    first = start(gated, "first")
    slurm.preempt(first["SLURMD_NODENAME"])
    gated.until(lambda: not psutil.pid_exists(first["pid"]))
    release(gated, "first")
    assert final_states(gated, slurm) == {"first": "finished"} and len(starts(gated, "first")) == 2


@pytest.mark.exhaustive
def test_a_program_that_outlasts_its_time_limit_fails(gated, slurm):
    launch(gated, "launcher.retries=0", "launcher.time=1", held=["first"], first=probe("first"))
    assert final_states(gated, slurm) == {"first": "failed"} and len(starts(gated, "first")) == 1
    assert "launcher.time" in gated.onward("status", "study")


@pytest.mark.exhaustive
def test_two_parents_that_end_at_once_in_a_full_queue_start_their_child_once(gated, slurm):
    limit(gated, 2)
    child = probe("child", "${stage:left}", after="right", asks=["launcher.cpus=3"])
    launch(gated, held=["left", "right"], left=probe("left"), right=probe("right"), child=child)
    for name in ("left", "right"):
        start(gated, name)
    for name in ("left", "right"):
        release(gated, name)
    assert set(final_states(gated, slurm).values()) == {"finished"}
    assert [each["SLURM_JOB_CPUS_PER_NODE"] for each in starts(gated, "child")] == ["3"]


@pytest.mark.exhaustive
def test_with_room_for_one_job_and_no_requeueing_a_search_and_a_killed_program_finish(gated, slurm, unbroken):
    limit(gated, 1, QOS, "--no-requeue")
    launch(
        gated,
        held=["score"],
        pre="train -m experiment=gated lr=1e-5,0.01 search.rungs=[10] search.reduction=2",
        score=probe("score", after="pre", asks=["launcher.cpus=2"]),
        model="export ${stage:pre} ${stage:model}/model.safetensors",
        rows="predict ${stage:pre} ${stage:rows}/rows.jsonl launcher.nodes=2",
    )
    os.kill(start(gated, "score")["pid"], signal.SIGKILL)
    slurm.preempt(start(gated, "score", 2)["SLURMD_NODENAME"])  # which cancels a job that it may not requeue
    start(gated, "score", 3)
    release(gated, "score")
    assert set(final_states(gated, slurm).values()) == {"finished"}
    assert gated.result("study/pre/run_1") == unbroken()
    assert len((gated.path / "study/rows/rows.jsonl").read_text().splitlines()) == 8


@pytest.mark.exhaustive
def test_a_program_whose_node_is_lost_starts_again_on_another(gated, slurm):
    launch(gated, held=["first"], first=probe("first"), last=probe("last", after="first"))
    node = start(gated, "first")["SLURMD_NODENAME"]
    slurm.call("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    try:
        assert start(gated, "first", 2)["SLURMD_NODENAME"] != node
    finally:
        slurm.call("scontrol", "update", f"NodeName={node}", "State=RESUME")
    release(gated, "first")
    assert set(final_states(gated, slurm).values()) == {"finished"} and len(starts(gated, "last")) == 1


@pytest.mark.exhaustive
def test_a_program_that_is_killed_at_every_start_fails(gated, slurm):
    launch(gated, "launcher.retries=1", held=["first"], first=probe("first"))
    for number in (1, 2):
        os.kill(start(gated, "first", number)["pid"], signal.SIGKILL)
    assert final_states(gated, slurm) == {"first": "failed"} and len(starts(gated, "first")) == 2


@pytest.mark.exhaustive
def test_with_room_for_one_job_a_range_of_nodes_gives_and_takes_a_place(gated, slurm):
    limit(gated, 1)
    job = "train experiment=gated strategy=elastic micro_batch_size=2 launcher.nodes=1-2"
    launch(
        gated,
        wide=job,
        middle=probe("middle", after="wide"),
        again=job + " +vars.after=${stage:middle} launcher.ranks=2",
    )
    assert set(final_states(gated, slurm).values()) == {"finished"}
    assert len(starts(gated, "middle")) == 1 and starts(gated, "middle")[0]["SLURM_JOB_NUM_NODES"] == "1"
    assert [gated.run(f"study/{name}").read().attempts[0].ranks for name in ("wide", "again")] == [2, 2]
    assert gated.result("study/wide") == gated.result("study/again")


@pytest.mark.exhaustive
def test_nodes_that_a_restarted_controller_has_yet_to_hear_from_are_waited_for(gated, slurm):
    slurm.controller("away")
    slurm.controller("back")
    said = launch(gated, "launcher.gpus=1", first=probe("first"))
    assert "Correct the launcher" not in said and final_states(gated, slurm) == {"first": "finished"}


@pytest.mark.exhaustive
def test_nodes_that_are_drained_are_waited_for_and_those_that_do_not_exist_are_not(gated, slurm):
    gated.until(lambda: slurm.call("sinfo", "--noheader", "--partition=low", "--format=%t") == "idle\n")
    assert "Correct the launcher" in launch(gated, "launcher.gpus=9", code=2, first=probe("first"))
    slurm.call("scontrol", "update", "NodeName=ALL", "State=DRAIN", "Reason=test")
    try:
        assert "could not run one of the jobs just now" in launch(gated, first=probe("first"))
    finally:
        slurm.call("scontrol", "update", "NodeName=ALL", "State=RESUME")
    assert final_states(gated, slurm) == {"first": "finished"}
