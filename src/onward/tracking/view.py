"""The first page of `onward ui`: a saved view of an experiment, with its runs ranked and their losses on top."""

import json
from typing import Any

from mlflow.entities import Run as MlflowRun

from onward.run.directory import Run, find_runs
from onward.tracking import names, points, sweeps
from onward.tracking.store import Store

_KEY = "onward"
_MOST_IMAGES = 8


def save(store: Store, run: Run, newest: MlflowRun, config: dict[str, Any]) -> str:
    """Returns the query that opens it. In any order but by date, the UI lists a sweep's runs unfolded."""
    metric, mode = points.rule(config)
    validated = "val/loss" in newest.data.metrics or not newest.data.metrics
    shown = dict.fromkeys([names.key(metric), "val/loss", "train/loss"] if validated else ["train/loss"])
    order = points.best_key(metric) if validated else "train/loss"
    chart = {"type": "LINE", "metricSectionId": _KEY, "isGenerated": False, "deleted": False}
    chart |= {"xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0, "range": {}}
    section = {"display": True, "isReordered": True, "columns": 1, "cardHeight": 300}
    charts = [{**chart, "uuid": key, "metricKey": key, "displayName": key} for key in shown]
    sections = [{"uuid": _KEY, "name": "Losses", **section}]
    is_swept = "mlflow.parentRunId" in newest.data.tags and validated
    if images := _images(find_runs(run.path.parent) if is_swept else [run]):
        # MLflow's own card hides the picture behind every param, and opens at step 0, where there is none.
        card = {"type": "IMAGE", "metricSectionId": "images", "isGenerated": False, "showRunParams": False}
        charts += [{**card, "uuid": f"image {key}", "imageKeys": [key], "step": step} for key, step in images]
        sections.append({"uuid": "images", "name": "Images", **section, "cardHeight": 400})
    columns = [f"metrics.`{order}`", "attributes.`Models`"]
    state = {
        "orderByKey": f"tags.`{sweeps.RANK}`" if is_swept else columns[0],
        "orderByAsc": is_swept or mode == "min" or not validated,
        "selectedColumns": [f"tags.`{sweeps.MEAN}`", *columns] if is_swept else columns,
        "isAccordionReordered": True,
        "compareRunSections": sections,
        "compareRunCharts": charts,
    }
    tag = f"mlflow.sharedViewState.{_KEY}"
    store.write(store.client.set_experiment_tag, newest.info.experiment_id, tag, json.dumps(state))
    return f"compareRunsMode=CHART&viewStateShareKey={_KEY}"


def _images(runs: list[Run]) -> list[tuple[str, int]]:
    """Each one's key in MLflow, and the newest step that all runs with it have reached."""
    shared: dict[str, int] = {}
    for run in runs:
        paths = [path for path in run.media.glob("*/**/step_*.png") if path.stem[5:].isdecimal()]
        newest = {path.parent.relative_to(run.media).as_posix(): int(path.stem[5:]) for path in sorted(paths)}
        shared |= {name: min(step, shared.get(name, step)) for name, step in newest.items()}
    return [(names.key(name, 150), step) for name, step in shared.items()][:_MOST_IMAGES]
