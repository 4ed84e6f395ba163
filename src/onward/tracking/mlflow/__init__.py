"""MLflow as a tracker. The only importer of mlflow, which happens once a store is opened.

MLflow reads its environment as it is imported, so this module prepares the process for it.
"""

import os
import sys
from pathlib import Path


def shadows_mlflow(folder: str) -> bool:
    """Whether a search of `folder` for mlflow would find a user's own file of that name."""
    package = Path(folder, "mlflow")
    found = package.with_suffix(".py").is_file() or (package / "__init__.py").is_file()
    return found and not (package / "tracking" / "client.py").is_file()


sys.path[:] = [folder for folder in sys.path if not shadows_mlflow(folder)]

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
os.environ.setdefault("PGCONNECT_TIMEOUT", "15")
os.environ.update(
    # MLflow's own retries take minutes, and would make a second run when a reply is lost.
    MLFLOW_HTTP_REQUEST_MAX_RETRIES="0",
    # A pooled connection would go on using a database file that has been deleted.
    MLFLOW_SQLALCHEMYSTORE_POOLCLASS="NullPool",
    MLFLOW_LOGGING_LEVEL="CRITICAL",  # whatever it would log, it also raises
    MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true",
    MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false",
    MLFLOW_DISABLE_AGENT_HINT="true",
)
for _name in ("MLFLOW_ACTIVE_MODEL_ID", "_MLFLOW_ACTIVE_MODEL_ID"):
    os.environ.pop(_name, None)
for _name in ("POOL_SIZE", "MAX_OVERFLOW"):  # NullPool refuses them
    os.environ.pop(f"MLFLOW_SQLALCHEMYSTORE_{_name}", None)
