"""The first page of `onward ui`: a saved view of an experiment, with its runs ranked and their losses on top."""

import json
from typing import Any

from mlflow.entities import Run as MlflowRun

from onward.tracking import names, points
from onward.tracking.store import Store

_KEY = "onward"


def save(store: Store, newest: MlflowRun, config: dict[str, Any]) -> str:
    """Returns the query that opens it. In any order but by date, the UI lists a sweep's runs unfolded."""
    metric, mode = points.rule(config)
    validated = "val/loss" in newest.data.metrics or not newest.data.metrics
    shown = dict.fromkeys([names.key(metric), "val/loss", "train/loss"] if validated else ["train/loss"])
    order = points.best_key(metric) if validated else "train/loss"
    chart = {"type": "LINE", "metricSectionId": _KEY, "isGenerated": False, "deleted": False}
    chart |= {"xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0, "range": {}}
    section = {"display": True, "isReordered": True, "columns": 1, "cardHeight": 300}
    state = {
        "orderByKey": f"metrics.`{order}`",
        "orderByAsc": mode == "min" or not validated,
        "selectedColumns": [f"metrics.`{order}`", "attributes.`Models`"],
        "isAccordionReordered": True,
        "compareRunSections": [{"uuid": _KEY, "name": "Losses", **section}],
        "compareRunCharts": [{**chart, "uuid": key, "metricKey": key, "displayName": key} for key in shown],
    }
    tag = f"mlflow.sharedViewState.{_KEY}"
    store.write(store.client.set_experiment_tag, newest.info.experiment_id, tag, json.dumps(state))
    return f"compareRunsMode=CHART&viewStateShareKey={_KEY}"
