"""Builds a run's data and model before it is queued, to find mistakes at little cost in memory.

The meta device costs nothing, but a user's code never agreed to run on it: there it may fail, build something
else, or cache empty tensors. So it runs in a process that is thrown away, and a real build has the last word.
"""

import logging
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import psutil
import torch

from onward.backend import compat
from onward.config import trees
from onward.config.schema import Settings
from onward.data import dataset
from onward.errors import InputError
from onward.optim.components import partition
from onward.recipes import huggingface
from onward.recipes.lm.cache import NOT_PREPARED, check_only
from onward.run.directory import Run
from onward.train import from_config

log = logging.getLogger(__name__)

MEMORY_LIMIT = 2 << 30  # bytes that a build may add: login nodes are shared


class DataFacts(NamedTuple):
    """What building the data has shown."""

    info: Mapping[str, Any]
    length: int | None  # of an epoch, in samples
    validated: bool


def build_data(config: Mapping[str, Any], settings: Settings, run: Run | None) -> DataFacts:
    """A recipe only makes sure that its sources can be read, and leaves the work on them to the job."""
    origin = from_config.training_origin(run, settings, config)
    token = check_only.set(True)
    try:
        data = from_config.build_data(config, origin)
    finally:
        check_only.reset(token)
    info = {**origin.model_info, **data.info}
    if data.train is NOT_PREPARED:
        return DataFacts(info, None, True)
    counted = (
        data.order is None and not dataset.is_stream(data.train) and config.get("batch_size") is not None
    )
    return DataFacts(info, len(data.train) if counted else None, bool(dataset.validation_sets(data)))


class _Outcome(NamedTuple):
    """How a build ended. `mismatch`: the model was built, and the components do not fit it."""

    kind: Literal["passed", "refused", "mismatch", "raised", "unfinished"]
    message: str = ""


def check_model(config: Mapping[str, Any], settings: Settings, info: Mapping[str, Any]) -> None:
    attempt = partial(_build, config, settings, info)
    if settings.memory.meta_init or trees.target_modules([{"model": config["model"]}]) == ["onward"]:
        outcome = attempt(meta=True)
    else:
        outcome = _in_child(partial(attempt, meta=True), may_write=False)
        if outcome.kind != "passed":
            real = _in_child(partial(attempt, meta=False), may_write=True)
            # Of a model too large to build here, the names that it had on the meta device are all we know.
            if real.kind != "unfinished" or outcome.kind != "mismatch":
                outcome = real
    if outcome.kind in ("refused", "mismatch"):
        raise InputError(outcome.message)
    if outcome.kind == "raised":
        warn(outcome.message)
    if outcome.kind == "unfinished":
        log.info("The model is too large to try out here. The run will check it when it starts.")


def warn(error: str) -> None:
    """This machine may be at fault, as when it lacks the nodes' GPUs, so the launch goes on."""
    log.warning(f"The build before the launch raised {error}. The run itself will tell if that matters.")


def _build(config: Mapping[str, Any], settings: Settings, info: Mapping[str, Any], *, meta: bool) -> _Outcome:
    model = None
    at_random = settings.memory.meta_init and not config["model"].get("pretrained", True)  # which it refuses
    token = huggingface.shapes_only.set(meta and not at_random)
    try:
        model = from_config.build_model(config, settings.seed, info, meta=meta)
        partition(model, settings)
    except InputError as error:
        return _Outcome("refused" if model is None else "mismatch", str(error))
    except Exception as error:
        return _Outcome("raised", f"{type(error).__name__}: {error}")
    finally:
        huggingface.shapes_only.reset(token)
    return _Outcome("passed")


def _in_child(build: Callable[[], _Outcome], *, may_write: bool) -> _Outcome:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    limit = psutil.Process().memory_info().rss + MEMORY_LIMIT
    child = context.Process(target=_child_main, args=(build, sender, may_write))
    child.start()
    sender.close()
    try:
        while not receiver.poll(0.02):
            if psutil.Process(child.pid).memory_info().rss > limit:
                return _Outcome("unfinished")
        outcome: _Outcome = receiver.recv()
        return outcome
    except EOFError:
        child.join()
        return _Outcome("raised", f"no error, but its process ended with code {child.exitcode}")
    finally:
        child.kill()
        child.join()
        receiver.close()


def _child_main(build: Callable[[], _Outcome], sender: Connection, may_write: bool) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    if not may_write:
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)
        _exit_before_writing()
    sender.send(build())


def _exit_before_writing() -> None:
    """A cache on disk that was filled on the meta device would be read by the real run.

    RLIMIT_FSIZE will not do: it leaves an empty file, which the real build then takes for the cache.
    """

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[0] != os.devnull
        if writes or (event == "os.mkdir" and not os.path.isdir(arguments[0])):
            os._exit(1)

    # Neither Python's own cache nor the compiler's is a reason to give up.
    sys.dont_write_bytecode = True
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.gettempdir()
    sys.addaudithook(audit)
    # torch.save opens its file in C++, where no audit sees it.
    compat.replace_file_writer(lambda *arguments: os._exit(1))
