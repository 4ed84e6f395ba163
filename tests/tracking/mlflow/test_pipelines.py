"""A pipeline in MLflow: one place with its stages in order, and each run's link to the one that it started from."""

import html
import json
import shutil

from onward.run.directory import Run, find_runs
from onward.tracking import syncing
from onward.tracking.mlflow import ui
from support.pipelines import replace_stage, study


def first_page(store, run):
    ui.first_page(run, store.uri)
    experiment = store.client.get_experiment_by_name("study")
    view = json.loads(experiment.tags["mlflow.sharedViewState.onward"])
    order = f"{view['orderByKey']} {'ASC' if view['orderByAsc'] else 'DESC'}"
    return store.client.search_runs([experiment.experiment_id], view["searchFilter"], order_by=[order])


def test_a_pipeline_is_one_place_with_its_stages_in_order(project, store, sync):
    pipeline = study(project / "runs/pipeline_0")
    assert sync(*reversed(find_runs(pipeline.path)))
    listed = first_page(store, Run(pipeline.path / "warm"))
    names = {each.info.run_id: each.info.run_name for each in listed}
    assert [(each.info.run_name, names.get(each.data.tags.get("mlflow.parentRunId"))) for each in listed] == [
        ("pipeline_0", None),
        ("warm", "pipeline_0"),
        ("tune", "pipeline_0"),
        ("lr=0.2 (tune/run_1)", "tune"),
        ("lr=0.1 (tune/run_0)", "tune"),
        ("prepare", "pipeline_0"),
        ("score", "pipeline_0"),
    ]
    assert len(store.runs()) == len(listed)
    whole, warm, _, tuned, *_ = listed
    assert [each.info.status for each in (whole, *listed[-2:])] == ["FAILED", "FAILED", "FINISHED"]
    table = [line.split("|")[1:-1] for line in whole.data.tags["mlflow.note.content"].splitlines()[2:]]
    cells = [[html.unescape(cell).strip() for cell in row] for row in table]
    assert cells[2][1:] == ["failed", "", "run sh -c a | [b](c)"]
    assert cells[4] == ["final", "waiting", "tune, prepare", "train"]
    link = f"[warm](#/experiments/{warm.info.experiment_id}/runs/{warm.info.run_id})"
    assert cells[0][0] == link
    assert f"Started from step 10 of {link}." in tuned.data.tags["mlflow.note.content"]
    assert tuned.data.tags["onward.started_from"] == warm.info.run_id


def test_a_replaced_stage_leaves_the_pipeline_and_is_marked(project, store, sync):
    pipeline = study(project / "runs/pipeline_0")
    assert sync(*find_runs(pipeline.path))
    before = store.of(Run(pipeline.path / "warm")).info.run_id
    replace_stage(pipeline, "tune")
    replace_stage(pipeline, "warm")
    shutil.copytree(pipeline.path / "score", pipeline.path / "score.old_1")
    for runs in (find_runs(pipeline.path), find_runs(pipeline.path, replaced=True)):
        assert sync(*runs)
        listed = first_page(store, runs[0])
        assert [each.info.run_name for each in listed] == ["pipeline_0", "warm", "tune", "prepare", "score"]
        old = store.runs("tags.`onward.replaced` = 'true'")
        assert len(old) == 5 and all(each.info.run_name.startswith("[replaced] ") for each in old)
    assert "mlflow.parentRunId" not in store.client.get_run(before).data.tags
    assert store.of(Run(pipeline.path / "tune.old_0/run_0")).data.tags["onward.started_from"] == before
    (pipeline.path / "prepare/exit_code").write_text("0")
    assert sync(*syncing.left_behind(pipeline.path))
    assert first_page(store, runs[0])[3].info.status == "FINISHED"


def test_a_run_links_to_its_source_in_another_experiment(trainee, store, sync):
    source = trainee("pre").start().train(1, 2).end().run
    origin = {"id": source.read().id, "step": 2, "dir": str(source.path)}
    run = trainee("chat", {"run": {"name": "chat"}}, started_from=origin).start().train(1, 2).end().run
    assert sync(run, source)
    assert store.of(run).info.experiment_id != store.of(source).info.experiment_id
    assert store.of(run).data.tags["onward.started_from"] == store.of(source).info.run_id
