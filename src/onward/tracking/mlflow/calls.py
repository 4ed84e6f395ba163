"""Sends the user's `mlflow.log_*` calls to the run's own records. Imports no mlflow.

Left alone, the first such call would start a second MLflow run, and another at each resume.
"""

import functools
import inspect
import json
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from onward.errors import InputError
from onward.run import files

log = logging.getLogger(__name__)

_FLUENT = "mlflow.tracking.fluent"


class Recorder(Protocol):
    """What `trainer.log` writes to."""

    media: Path | None

    def log(self, values: Mapping[Any, Any]) -> None: ...


def _texts(prefix: str, values: Mapping[str, Any]) -> dict[str, str]:
    return {f"{prefix}/{key}": str(value) for key, value in values.items()}


def _stem(file: str) -> str:
    return os.path.splitext(file)[0]


# What each call gives `trainer.log`, from its arguments by name.
_VALUES: dict[str, Callable[[dict[str, Any]], Mapping[str, Any]]] = {
    "log_metric": lambda given: {given["key"]: given["value"]},
    "log_metrics": lambda given: given["metrics"],
    "log_param": lambda given: _texts("params", {given["key"]: given["value"]}),
    "log_params": lambda given: _texts("params", given["params"]),
    "set_tag": lambda given: _texts("tags", {given["key"]: given["value"]}),
    "set_tags": lambda given: _texts("tags", given["tags"]),
    "log_text": lambda given: {_stem(given["artifact_file"]): given["text"]},
    "log_dict": lambda given: {
        _stem(given["artifact_file"]): json.dumps(given["dictionary"], indent=2, default=str)
    },
    "log_figure": lambda given: {_stem(given["artifact_file"]): given["figure"]},
    "log_image": lambda given: {
        given.get("key") or _stem(given["artifact_file"]): getattr(given["image"], "image", given["image"])
    },
}
_COPYING = ("log_artifact", "log_artifacts")


class _Route:
    """Owns where the calls go for now, and which of them the user has been told about."""

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self._told: set[str] = set()

    def tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            log.warning(text)

    def take(self, name: str, given: dict[str, Any]) -> None:
        if self._recorder is None:
            self.tell(
                f"mlflow.{name} is left out, since the run has not begun. Call trainer.log in a hook's before_fit."
            )
        elif name in _COPYING:
            self.tell(
                f"mlflow.{name} copies to the run's media/, as trainer.log does, and from there to its MLflow run."
            )
            if self._recorder.media is not None:
                _copy(given, self._recorder.media)
        else:
            place = "at the run's own step" if "metric" in name else "as a file under media/"
            self.tell(
                f"mlflow.{name} goes to this run through trainer.log, {place}. Call trainer.log to skip this line."
            )
            self._recorder.log(_VALUES[name](given))


def _copy(given: dict[str, Any], media: Path) -> None:
    folder = (media / (given.get("artifact_path") or "")).resolve()
    if not folder.is_relative_to(media.resolve()):
        raise InputError(f"The artifact_path {given['artifact_path']} leaves the run. Give a relative one.")
    source = Path(given.get("local_path") or given["local_dir"]).resolve()
    target = folder / source.name if "local_path" in given else folder
    if source.is_dir() and target.is_relative_to(source) and target != source:
        raise InputError(
            f"{source} holds the run's media/, so it cannot be copied there. Log the files in it."
        )
    if source != target:
        folder.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, target, dirs_exist_ok=True)
        else:
            shutil.copyfile(source, target)
        files.keep_private(source, target)


_routes: list[_Route] = []


@contextmanager
def routed_to(recorder: Recorder | None) -> Iterator[None]:
    """Inside, calls that name no MLflow run go to `recorder`. With None, they are left out with a warning."""
    finder = _Finder()
    if _FLUENT in sys.modules:
        _wrap(sys.modules[_FLUENT])
    sys.meta_path.insert(0, finder)
    _routes.append(_Route(recorder))
    try:
        yield
    finally:
        _routes.pop()
        sys.meta_path.remove(finder)


class _Finder:
    """Wraps MLflow's functions as soon as the user's code imports them."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _FLUENT else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                _wrap(module)

            spec.loader.exec_module = execute_and_wrap
        return spec  # type: ignore[no-any-return]


@functools.cache
def _wrap(fluent: ModuleType) -> None:
    """For good, and in every module that has imported them by name. Outside a run they do as they did."""
    names = [
        name for name in (*_VALUES, *_COPYING, "start_run", "_get_or_start_run") if hasattr(fluent, name)
    ]
    wrappers = {name: _wrapper(fluent, name, getattr(fluent, name)) for name in names}
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):  # `isinstance` believes cffi's libraries, which pretend
            continue
        space = object.__getattribute__(module, "__dict__")  # any attribute of a lazy module would load it
        space.update({name: new for name, new in wrappers.items() if space.get(name) is new.__wrapped__})


def _wrapper(fluent: ModuleType, name: str, original: Callable[..., Any]) -> Any:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if not _routes or fluent.active_run() or os.environ.get("MLFLOW_RUN_ID"):
            return original(*arguments, **keywords)
        given = signature.bind(*arguments, **keywords).arguments
        if given.get("run_id"):
            return original(*arguments, **keywords)
        if name == "_get_or_start_run":  # every other call that needs a run comes this way
            raise InputError(
                "An MLflow call in your code would start a second run. Use trainer.log, "
                "or write a file to trainer.run_dir / 'media'."
            )
        if name == "start_run":
            _routes[-1].tell(
                "mlflow.start_run makes a run of its own, which no resume continues. For this run, use trainer.log."
            )
            return original(*arguments, **keywords)
        return _routes[-1].take(name, given)

    return wrapper
