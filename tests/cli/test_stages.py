"""What `status` and `logs` show of pipelines that are laid out by hand."""

import csv
import json

import pytest

from onward.run import status
from onward.run.directory import Run, find_runs
from support.pipelines import replace_stage, study


@pytest.fixture
def pipeline(project):
    return study(project / "runs/study/pipeline_0")


def listed(project, *words):
    return json.loads(project.onward("status", "--json", *words).out)


def test_status_lists_the_stages_in_order_with_what_each_waits_for(project, pipeline):
    text = project.onward("status").out
    title, _, *rest = text.split("\n\n")[-1].splitlines()
    assert title == "Stages of runs/study/pipeline_0: 3 finished, 1 failed, 2 waiting"
    assert [" ".join(line.split()) for line in rest] == [
        "warm train finished",
        "tune train finished",
        "prepare run failed",
        "score eval finished",
        "final train waiting prepare (failed)",
        "model export waiting final (waiting)",
        r"prepare: no such \x07file",
        "prepare: It ended with exit code 3. See `onward logs runs/study/pipeline_0/prepare`.",
        "score: val/loss 0.25",
        "`onward resume runs/study/pipeline_0` carries on.",
    ]
    assert "runs/study/pipeline_0/warm: 1 finished" in text and "paused" not in text


def test_each_run_has_its_stage_and_stages_are_not_ranked_against_each_other(project, pipeline):
    rows = listed(project, str(pipeline))
    assert [(row["stage"], row["status"], row["waits_for"], row["varying"]) for row in rows] == [
        ("warm", "finished", [], {}),
        ("tune", "finished", [], {"lr": 0.2}),
        ("tune", "finished", [], {"lr": 0.1}),
        ("final", "waiting", ["prepare"], {}),
    ]
    assert listed(project, f"{pipeline}/final") == rows[-1:]
    groups = listed(project, "--groups")
    assert [(each["stage"], each["mean"]) for each in groups] == [
        ("warm", 3),
        ("tune", 1),
        ("tune", 2),
        ("final", None),
    ]
    cells = csv.DictReader(project.onward("status", "--csv").out.splitlines())
    assert [(row["stage"], row["status"]) for row in cells] == [(row["stage"], row["status"]) for row in rows]
    (program,) = listed(project, f"{pipeline}/prepare", "--stages")
    assert (program["kind"], program["status"]) == ("run", "failed")


def test_a_replaced_stage_is_no_result_and_a_damaged_pipeline_hides_no_run(project, pipeline):
    old = replace_stage(pipeline, "warm")
    assert [run.path for run in find_runs(project / "runs", replaced=True)][-1] == old
    current = [row["dir"] for row in listed(project)]
    assert len(current) == 4 and str(old) not in current
    assert "no part of its pipeline" in project.onward("status", str(old)).err
    pipeline.file.write_text("{")
    done = project.onward("status", "--json")
    assert "pipeline.json is damaged" in done.err
    assert sorted(row["dir"] for row in json.loads(done.out)) == sorted(current)


def test_status_tells_a_refused_stage_from_one_that_is_stopped_or_was_not_handed_over(project, pipeline):
    def final():
        return " ".join(project.onward("status", f"{pipeline}/final").out.split("\n\n")[-1].split())

    (pipeline.path / "prepare/exit_code").write_text("0")
    assert "final train waiting its launch `onward resume" in final()
    (pipeline.path / "final/.stop").touch()
    assert "final train waiting a resume `onward resume" in final()
    with pipeline.editing() as contents:
        contents.stages["final"].error = "No such partition."
    assert "final train failed final: No such partition. `onward resume" in final()


def test_logs_gives_each_stages_in_order(project, pipeline):
    for run in find_runs(pipeline.path)[:3]:
        run.logs.mkdir()
        run.log_file().write_text(f"I am {run.path.name}\n")
    lines = project.onward("logs", str(pipeline), "--follow").out.replace(f"{pipeline}/", "").splitlines()
    assert lines[::2] == [
        f"==> {name} <==" for name in ("warm", "tune/run_0", "tune/run_1", "prepare", "score")
    ]
    assert lines[1:6:2] == ["I am warm", "I am run_0", "I am run_1"]
    assert project.onward("logs", f"{pipeline}/score").out == "val/loss  0.25\n"
    assert "It is waiting" in project.onward("logs", f"{pipeline}/final").out


@pytest.mark.parametrize("damaged", ["pipeline.json", "warm/run.json"])
@pytest.mark.parametrize("path", ["runs", "runs/study/pipeline_0"])
def test_stop_ends_all_that_it_can_read_and_then_fails_for_the_rest(project, pipeline, damaged, path):
    final = Run(pipeline.path / "final")
    status.enqueue(final)
    (pipeline.path / damaged).write_text("{")
    assert f"{damaged} is damaged" in project.onward("stop", path, code=2).err
    assert final.read().status == "paused" and final.stop_request.exists()


def test_stop_ends_a_run_of_a_damaged_pipeline(project, pipeline):
    final = Run(pipeline.path / "final")
    status.enqueue(final)
    pipeline.file.write_text("{")
    assert "pipeline.json is damaged" in project.onward("stop", final.path, code=2).err
    assert final.read().status == "paused"
