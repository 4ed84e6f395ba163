"""Uploads a run's config, logs, media and checkpoints, and removes the uploads that are out of date."""

import hashlib
import json
import logging
import math
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag
from mlflow.entities import Run as MlflowRun
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from onward.checkpoint import layout
from onward.config import secrets
from onward.run import changes, disk
from onward.run.checkpoints import FROZEN_FOLDER, WEIGHTS_TREE, Checkpoint, frozen_origin
from onward.run.directory import Run
from onward.tracking import bookkeeping
from onward.tracking.bookkeeping import digest
from onward.tracking.mlflow import names, uris
from onward.tracking.mlflow.store import Store
from onward.tracking.tracker import TrackedRun, files_below

log = logging.getLogger(__name__)

WEIGHTS_LIMIT_BYTES = 500_000_000
_COPIES = 5  # in a whole checkpoint: the weights, their average, two moments, and room for the rest
_TREE = layout.tree_file(0)
_MAY_HOLD_SECRETS = re.compile(r"config\.yaml|state\.rank\d+\.json")
_DATA = names.hidden("data")
_TEXTS = (".log", ".txt", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".md", ".csv", ".html", ".py", ".sh")
_CONTEXTS = {"train": "training", "val": "validation"}
_LOG_SECONDS = 10.0
_LOG_BYTES_PER_SECOND = 50_000
_THUMBNAIL = 256  # pixels, as MLflow's own


@dataclass(frozen=True)
class Source:
    """A file to upload."""

    path: Path
    stamp: str  # changes when the content does
    make: Callable[[Path], object] | None = None  # writes what is uploaded, if that is not the file as it is


class Artifacts:
    """Owns an MLflow run's uploads, and a ledger of them, since a store tells only names and sizes."""

    def __init__(self, run: Run, store: Store, target: MlflowRun) -> None:
        self._run = run
        self._store = store
        self.target = target
        self._repository = get_artifact_repository(target.info.artifact_uri, tracking_uri=store.uri)
        self._ledger = run.path / ".mlflow" / f"{digest(target.info.run_id)}.json"
        self._uploaded = bookkeeping.read_ledger(self._ledger)
        self._tags = dict(target.data.tags)
        self._log_sent = -math.inf

    def forget_what_is_gone(self) -> None:
        """Someone may have deleted uploads from the store."""
        for folder in {name.rpartition("/")[0] for name in self._uploaded}:
            present = {
                each.path for each in self._store.write(self._repository.list_artifacts, folder or None)
            }
            for name in [name for name in self._uploaded if name.rpartition("/")[0] == folder]:
                if name not in present:
                    del self._uploaded[name]

    def update(self, run: TrackedRun) -> None:
        checkpoints, tags = self._checkpoints(uris.setting(run.config, "checkpoints") or "weights")
        wanted = dict(self._config_media_and_logs(run)) | checkpoints
        before = dict(self._uploaded)
        failure: Exception | None = None
        try:
            for name, source in wanted.items():
                try:
                    self._upload(name, source, run)
                except Exception as error:
                    if not source.path.exists():  # pruned meanwhile; the next pass finds what replaced it
                        self._log_sent = -math.inf
                        return self.update(run)
                    if failure:  # one file may be refused for its size, but two mean that the store is down
                        raise
                    failure = error
            if failure:
                raise failure
            if checkpoints and not self._run.checkpoints.are_cleaned():  # else the store has the only copies
                self._prune(wanted)
        finally:
            if self._uploaded != before:
                self._save_ledger()
        if any(name.startswith("images/") for name in wanted):
            tags["mlflow.loggedImages"] = "True"
        if fingerprint := self._fingerprint():
            tags[_DATA] = digest(repr(fingerprint))
            if tags[_DATA] != self._tags.get(_DATA):
                self._log_datasets(fingerprint, run)
        changed = {key: tag for key, tag in tags.items() if self._tags.get(key) != tag}
        self._store.set_tags(self.target.info.run_id, changed)
        self._tags.update(changed)

    def _fingerprint(self) -> dict[str, str]:
        for checkpoint in self._run.checkpoints.all()[-1:]:
            return layout.fingerprint_in(_tree(checkpoint))
        return {}

    def _log_datasets(self, fingerprint: dict[str, str], run: TrackedRun) -> None:
        """MLflow keeps one of each name and digest, so this can be repeated."""
        data: dict[str, Any] = run.config.get("data") or {}
        kind = str(data.get("_target_", "data")).rpartition(".")[2]
        source = names.value(run.conceal(json.dumps({"tags": secrets.blank_tree(data)}, default=str)), 4000)
        inputs = []
        for split, context in _CONTEXTS.items():
            own = {key: value for key, value in fingerprint.items() if re.match(rf"(\w+ of )?{split}\b", key)}
            if own:
                rows = [int(value) for key, value in own.items() if re.fullmatch(r"length of [^.]+", key)]
                stamp = digest(json.dumps(own, sort_keys=True))
                profile = json.dumps({"num_rows": sum(rows)}) if rows else None
                dataset = Dataset(names.value(f"{kind} {split}", 200), stamp, "code", source, None, profile)
                inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", context)]))
        if inputs:
            self._store.write(self._store.client.log_inputs, self.target.info.run_id, inputs)

    def _log_is_due(self) -> bool:
        """A log is sent whole, so a long one is sent less often."""
        size = self._run.log_file().stat().st_size if self._run.log_file().exists() else 0
        if time.monotonic() - self._log_sent < max(_LOG_SECONDS, size / _LOG_BYTES_PER_SECOND):
            return False
        self._log_sent = time.monotonic()
        return True

    def _config_media_and_logs(self, run: TrackedRun) -> Iterator[tuple[str, Source]]:
        paths = [self._run.events, *files_below(self._run.media)]
        if "config.yaml" not in self._uploaded or not replace(run, record=self._run.read()).untried_changes():
            paths.insert(0, self._run.path / "config.yaml")
        if run.status != "running" or self._log_is_due():
            paths += [path for path in files_below(self._run.logs) if path.match("logs/rank_*.log")]
        for path in paths:
            with suppress(FileNotFoundError):  # media of steps that a resume has just cut off
                stat = path.stat()
                relative = path.relative_to(self._run.path).as_posix()
                name = names.key(relative, 200)
                if name != relative and path.suffix[1:].isalnum():  # the UI shows a file by its ending
                    name += path.suffix
                yield name, (source := Source(path, f"{stat.st_size} {stat.st_mtime_ns}"))
                if image := re.fullmatch(r"media/(.+)/step_(\d+)\.png", relative):
                    yield from _for_the_slider(source, image[1], int(image[2]))

    def _checkpoints(self, mode: str) -> tuple[dict[str, Source], dict[str, str]]:
        """The files of the best and the last checkpoint, and the tags that say which is which."""
        sources: dict[str, Source] = {}
        tags: dict[str, str] = {}
        if mode == "none":
            return sources, tags
        roles = {"last": self._run.checkpoints.all()[-1:], "best": self._run.checkpoints.ranked()[:1]}
        cleaned = self._run.checkpoints.are_cleaned()
        if cleaned and [each.step for each in roles["last"]] != [self._run.read().checkpoint_step]:
            del roles["last"]
        for role, checkpoint in ((role, found[0]) for role, found in roles.items() if found):
            folder = f"checkpoints/{checkpoint.path.name}"
            stamps = {name: str(entry["sha256"]) for name, entry in checkpoint.files.items()}
            weights = checkpoint.weight_files()
            tree = _tree(checkpoint)
            # Without the average or the task's state, the weights would not give the score, so all goes.
            is_whole = mode == "full" or not layout.scores_by_weights_alone(tree)
            size = (
                sum(each["bytes"] for each in checkpoint.files.values())
                if is_whole
                else checkpoint.weight_bytes()
            )
            limit = WEIGHTS_LIMIT_BYTES * (_COPIES if is_whole else 1)
            if mode != "full" and size > limit:
                self._warn_of_size(size, limit)
                return {}, {"onward.checkpoints": "too large to upload"}
            if cleaned and self._uploaded.get(f"{folder}/manifest.json"):
                stamps = {}  # the store's copy may still have the optimizers' state
            elif is_whole:
                stamps["manifest.json"] = digest(repr((checkpoint.score, checkpoint.keep, stamps)))
            else:
                texts = (layout.TOKENIZER, layout.HUGGINGFACE, layout.CONFIG)
                stamps = {name: stamps[name] for name in (*weights, *texts) if name in stamps}
            if all(checkpoint.file(name).is_file() for name in stamps):  # else pruned or damaged
                for name, stamp in stamps.items():
                    home = f"checkpoints/{FROZEN_FOLDER}" if frozen_origin(name) else folder  # sent once
                    make = partial(_write_manifest, checkpoint) if name == "manifest.json" else None
                    sources[f"{home}/{name}"] = Source(checkpoint.file(name), stamp, make)
                if tree and stamps and not is_whole:
                    write = partial(_write_weights_tree, checkpoint, tree)
                    stamp = checkpoint.files[_TREE]["sha256"]
                    sources[f"{folder}/{WEIGHTS_TREE}"] = Source(checkpoint.path / _TREE, stamp, write)
                if tree:
                    mark = partial(Path.write_text, data=f"The {role} checkpoint is {folder}.\n")
                    sources[f"checkpoints/{role} is {checkpoint.path.name}.txt"] = Source(
                        checkpoint.path, role, mark
                    )
                tags[f"onward.{role}_checkpoint"] = folder
        return sources, tags

    def _warn_of_size(self, size: int, limit: int) -> None:
        if "onward.checkpoints" not in self._tags:
            log.warning(
                f"The checkpoint of {self._run} ({size / 1e6:,.0f} MB) is over the limit of "
                f"{limit / 1e6:,.0f} MB for MLflow, so it stays in the run directory alone. "
                "mlflow.checkpoints=full uploads checkpoints of any size."
            )

    def _upload(self, name: str, source: Source, run: TrackedRun) -> None:
        if self._uploaded.get(name) == source.stamp:
            return
        if name.startswith("checkpoints/"):
            self._uploaded[name] = ""  # it may arrive although this process dies, and must then be pruned
            self._save_ledger()
        folder, _, leaf = name.rpartition("/")
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, leaf)  # MLflow names an artifact after its file
            if source.make is not None:
                source.make(copy)
            elif _MAY_HOLD_SECRETS.fullmatch(leaf) and not name.startswith("media/"):
                copy.write_bytes(changes.shareable(source.path))
            elif copy.suffix in _TEXTS and not name.startswith("checkpoints/"):
                text = source.path.read_bytes().decode(errors="surrogateescape")
                copy.write_bytes(run.conceal(text).encode(errors="surrogateescape"))
            else:
                copy.symlink_to(source.path)
            self._store.upload(self.target.info.artifact_uri, copy, folder, source.path)
        self._uploaded[name] = source.stamp

    def _save_ledger(self) -> None:
        bookkeeping.write_ledger(self._ledger, self._uploaded)

    def _prune(self, wanted: dict[str, Source]) -> None:
        needed = {"checkpoints", *(name.rpartition("/")[0] for name in wanted)}
        for name in [n for n in self._uploaded if n.startswith("checkpoints/") and n not in wanted]:
            folder = name.rpartition("/")[0]
            # A folder goes as a whole, with the last of its files.
            alone = not any(n != name and n.startswith(f"{folder}/") for n in self._uploaded)
            if folder in needed or alone:
                try:
                    self._store.write(self._repository.delete_artifacts, name if folder in needed else folder)
                except Exception as error:
                    if not _is_refusal(error):
                        raise
                    log.info(f"This store does not let {name} be deleted, so it stays.")
                    self._store.activity.stored()
            del self._uploaded[name]


def _tree(checkpoint: Checkpoint) -> dict[str, Any]:
    """Rank 0's state, less its tensors. Empty if the checkpoint has just been pruned, or is damaged."""
    with suppress(FileNotFoundError, ValueError):
        if _TREE in checkpoint.files:
            return _parsed(checkpoint.path / _TREE, checkpoint.files[_TREE]["sha256"])
    return {}


@lru_cache(maxsize=2)
def _parsed(path: Path, version: str) -> dict[str, Any]:
    return dict(json.loads(disk.read_bytes(path)))


def _write_manifest(checkpoint: Checkpoint, path: Path) -> None:
    """It vouches for the files as they are uploaded."""
    listed = dict(checkpoint.files)
    for name in filter(_MAY_HOLD_SECRETS.fullmatch, checkpoint.files):
        content = changes.shareable(checkpoint.path / name)
        listed[name] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    path.write_text(replace(checkpoint, files=listed).manifest())


def _write_weights_tree(checkpoint: Checkpoint, tree: dict[str, Any], path: Path) -> None:
    path.write_text(layout.weights_tree(tree, checkpoint.step, checkpoint.weight_files()))


def _for_the_slider(image: Source, name: str, step: int) -> Iterator[tuple[str, Source]]:
    """The two files that `mlflow.log_image` would make, under names that are the same at each sync."""
    key = names.key(name, 150).replace("/", "~")
    stem = f"images/{key}+step+{step}+timestamp+0+{digest(name)}"
    yield f"{stem}.png", image
    yield f"{stem}+compressed.webp", Source(image.path, image.stamp, partial(_write_thumbnail, image.path))


def _write_thumbnail(image: Path, path: Path) -> None:
    from PIL import Image

    with Image.open(image) as opened:
        opened.thumbnail((_THUMBNAIL, _THUMBNAIL))
        opened.save(path)


def _is_refusal(error: Exception) -> bool:
    """Whether the store answered, as opposed to being down."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        code = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        code = getattr(response, "status_code", None)
    if isinstance(code, int):
        return (code < 500 and code not in (408, 429)) or code == 501
    return isinstance(error, PermissionError | NotImplementedError) or any(
        words in str(error).lower() for words in ("not implemented", "denied", "forbidden")
    )
