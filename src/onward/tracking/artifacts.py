"""Uploads a run's config, logs, media and checkpoints, and removes the uploads that are out of date."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow.entities import Run as MlflowRun
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from onward.runs import stores
from onward.runs.checkpoints import FROZEN_FOLDER, frozen_origin
from onward.runs.directory import Run
from onward.tracking import bookkeeping, names
from onward.tracking.store import Store

log = logging.getLogger(__name__)

WEIGHTS_LIMIT_BYTES = 500_000_000


@dataclass(frozen=True)
class Source:
    """A file to upload."""

    path: Path
    stamp: str  # changes when the content does


class Artifacts:
    """Owns an MLflow run's uploads, and a ledger of them, since a store tells only names and sizes."""

    def __init__(self, run: Run, store: Store, target: MlflowRun) -> None:
        self._run = run
        self._store = store
        self.target = target
        self._repository = get_artifact_repository(target.info.artifact_uri, tracking_uri=store.uri)
        self._ledger = run.path / ".mlflow" / f"{names.digest(target.info.run_id)}.json"
        self._uploaded = bookkeeping.read_ledger(self._ledger)
        self._tags = dict(target.data.tags)

    def update(self, *, logs: bool) -> None:
        config = self._run.config()
        checkpoints, tags = self._checkpoints(stores.setting(config, "checkpoints") or "weights")
        wanted = dict(self._config_media_and_logs(logs)) | checkpoints
        before = dict(self._uploaded)
        failure: Exception | None = None
        try:
            for name, source in wanted.items():
                try:
                    self._upload(name, source, config)
                except Exception as error:
                    if not source.path.exists():  # pruned meanwhile; the next pass finds what replaced it
                        return self.update(logs=logs)
                    if failure:  # one file may be refused for its size, but two mean that the store is down
                        raise
                    failure = error
            if failure:
                raise failure
            if checkpoints:
                self._prune(wanted)
        finally:
            if self._uploaded != before:
                self._save_ledger()
        changed = {key: tag for key, tag in tags.items() if self._tags.get(key) != tag}
        self._store.set_tags(self.target.info.run_id, changed)
        self._tags.update(changed)

    def _config_media_and_logs(self, logs: bool) -> Iterator[tuple[str, Source]]:
        paths = [self._run.path / "config.yaml", self._run.events, *_walk(self._run.media)]
        if logs:
            paths += [path for path in _walk(self._run.logs) if path.match("logs/rank_*.log")]
        for path in paths:
            with suppress(FileNotFoundError):  # media of steps that a resume has just cut off
                stat = path.stat()
                relative = path.relative_to(self._run.path).as_posix()
                name = names.key(relative, 200)
                if name != relative and path.suffix[1:].isalnum():  # the UI shows a file by its ending
                    name += path.suffix
                yield name, Source(path, f"{stat.st_size} {stat.st_mtime_ns}")

    def _checkpoints(self, mode: str) -> tuple[dict[str, Source], dict[str, str]]:
        """The files of the best and the last checkpoint, and the tags that say which is which."""
        sources: dict[str, Source] = {}
        tags: dict[str, str] = {}
        if mode == "none":
            return sources, tags
        roles = {"last": self._run.checkpoints.all()[-1:], "best": self._run.checkpoints.ranked()[:1]}
        for role, checkpoint in ((role, found[0]) for role, found in roles.items() if found):
            folder = f"checkpoints/{checkpoint.path.name}"
            stamps = {name: str(entry["sha256"]) for name, entry in checkpoint.files.items()}
            weights = checkpoint.weight_files()
            if mode == "full":
                stamps["manifest.json"] = names.digest(repr((checkpoint.score, checkpoint.keep, stamps)))
            elif (size := sum(checkpoint.files[name]["bytes"] for name in weights)) <= WEIGHTS_LIMIT_BYTES:
                stamps = {n: stamps[n] for n in (*weights, "tokenizer.json", "config.yaml") if n in stamps}
            else:
                self._warn_of_size(size)
                return {}, {"onward.checkpoints": "too large to upload"}
            if all(checkpoint.file(name).is_file() for name in stamps):  # else pruned or damaged
                for name, stamp in stamps.items():
                    home = f"checkpoints/{FROZEN_FOLDER}" if frozen_origin(name) else folder  # sent once
                    sources[f"{home}/{name}"] = Source(checkpoint.file(name), stamp)
                tags[f"onward.{role}_checkpoint"] = folder
        return sources, tags

    def _warn_of_size(self, size: int) -> None:
        if "onward.checkpoints" not in self._tags:
            log.warning(
                f"The weights of {self._run} ({size / 1e6:,.0f} MB) are over the limit of "
                f"{WEIGHTS_LIMIT_BYTES / 1e6:,.0f} MB for MLflow, so they stay in the run directory alone. "
                "mlflow.checkpoints=full uploads checkpoints of any size."
            )

    def _upload(self, name: str, source: Source, config: dict[str, Any]) -> None:
        if self._uploaded.get(name) == source.stamp:
            return
        if name.startswith("checkpoints/"):
            self._uploaded[name] = ""  # it may arrive although this process dies, and must then be pruned
            self._save_ledger()
        folder, _, leaf = name.rpartition("/")
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, leaf)  # MLflow names an artifact after its file
            if folder == "logs":
                text = source.path.read_text(encoding="utf-8", errors="replace")
                copy.write_text(stores.conceal(text, config), encoding="utf-8")
            else:
                copy.symlink_to(source.path)
            self._store.write(self._repository.log_artifact, str(copy), folder or None)
        self._uploaded[name] = source.stamp

    def _save_ledger(self) -> None:
        bookkeeping.write_ledger(self._ledger, self._uploaded)

    def _prune(self, wanted: dict[str, Source]) -> None:
        needed = {name.rpartition("/")[0] for name in wanted}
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
                    self._store.progress.made()
            del self._uploaded[name]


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


def _walk(folder: Path) -> Iterator[Path]:
    def on_error(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
            raise error  # `os.walk` would take a folder that failed to be read for an empty one

    for parent, subfolders, leaves in os.walk(folder, onerror=on_error):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(leaves) if not name.startswith("."))
