"""The data's fingerprint, as the datasets of an MLflow run."""

import json
import re
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag
from mlflow.entities import Run as MlflowRun

from onward.config import trees
from onward.run.directory import Run
from onward.tracking import names, stores
from onward.tracking.store import Store

_CONTEXTS = {"train": "training", "val": "validation"}


def log(run: Run, store: Store, target: MlflowRun, fingerprint: dict[str, str]) -> None:
    """MLflow keeps one of each name and digest, so this can be repeated."""
    config = run.config()
    data: dict[str, Any] = config.get("data") or {}
    kind = str(data.get("_target_", "data")).rpartition(".")[2]
    source = names.value(
        stores.conceal(json.dumps({"tags": trees.without_secrets(data)}, default=str), config), 4000
    )
    inputs = []
    for split, context in _CONTEXTS.items():
        own = {key: value for key, value in fingerprint.items() if re.match(rf"(\w+ of )?{split}\b", key)}
        if own:
            rows = [int(value) for key, value in own.items() if re.fullmatch(r"length of [^.]+", key)]
            digest = names.digest(json.dumps(own, sort_keys=True))
            profile = json.dumps({"num_rows": sum(rows)}) if rows else None
            dataset = Dataset(names.value(f"{kind} {split}", 200), digest, "code", source, None, profile)
            inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", context)]))
    if inputs:
        store.write(store.client.log_inputs, target.info.run_id, inputs)
