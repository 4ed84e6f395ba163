"""A config on its way into a run directory: how it differs from the stored one, and what may not enter."""

import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from onward.errors import InputError
from onward.runs import stores
from onward.settings import resolvers, trees

log = logging.getLogger(__name__)

_RED = 31
_GREEN = 32


def show(differences: trees.Diff) -> None:
    if differences:
        log.info("The config differs from the run's:")
    for key, (old, new) in differences.items():
        for sign, value, colour in (("-", old, _RED), ("+", new, _GREEN)):
            if value != trees.ABSENT:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                log.info(f"  {sign} {key}: {text}", extra={"colour": colour})


def check_store(config: Mapping[str, Any]) -> None:
    if trees.has_password(str(config["mlflow"]["uri"])):
        raise InputError(
            "mlflow.uri holds a password, which would be written to the run's files. Use MLFLOW_TRACKING_USERNAME "
            "and MLFLOW_TRACKING_PASSWORD, or write ${oc.env:NAME} in its place."
        )
    if uri := resolvers.resolve(config, "mlflow")["uri"] or os.environ.get("MLFLOW_TRACKING_URI"):
        stores.check_uri(uri)
