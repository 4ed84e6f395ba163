"""One run's copy in Weights & Biases, which takes one row for each step, in order, and never changes it."""

import html
import os
import re
import shutil
import threading
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

import wandb

from onward.errors import InputError, RunError
from onward.run import journal
from onward.tracking import bookkeeping
from onward.tracking.mlflow.description import title
from onward.tracking.tracker import Copy, Media, Point, TrackedRun

_CURSOR = "_onward_cursor"  # the UI hides what starts with an underscore
_EXIT_CODES = {"finished": 0, "pruned": 0, "failed": 1}
_KILLED = 255  # the client's own code for an interrupt
_SETTINGS: dict[str, Any] = {
    "silent": True,
    "init_timeout": 30,
    "finish_timeout": 300,
    "finish_timeout_raises": True,
    "stop_on_fatal_error": True,
    # The rest would describe this process, which is not the one that trains.
    "console": "off",
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def check_access() -> None:
    """Refuse to start without a key, for which the client would prompt."""
    settings = wandb.setup().settings
    if settings.mode == "online" and not (settings.api_key or wandb.login(prompt=False, verify=False)):
        raise InputError("W&B has no API key. Run `wandb login`, or set WANDB_API_KEY.")


def _init(identity: str, **options: Any) -> wandb.Run:
    try:
        return wandb.init(id=identity, **options)
    except wandb.Error:
        # The client's service keeps the id of a session that failed to start, and would refuse each retry.
        wandb.setup().ensure_service().inform_finish(identity)
        raise


class WandbTracker:
    """Owns the client's session for one run, and the rows that it may not send yet.

    Online, the server says where to go on. Offline, each session writes the whole run anew.
    """

    def __init__(
        self, project: str | None = None, entity: str | None = None, tags: list[str] | None = None
    ) -> None:
        self._project = project
        self._entity = entity
        self._tags = [tags] if isinstance(tags, str) else tags
        self._session: wandb.Run | None = None
        self._status = ""  # the last that was described

    def open(self, run: TrackedRun) -> Copy | None:
        settings = wandb.setup().settings
        if settings.mode == "disabled" or not run.record.attempts:
            return None
        self._run = run
        self._is_offline = settings.mode in ("offline", "dryrun")
        name = (run.sweep or "").rpartition("/")[0] or run.record.name
        default = re.sub(r"[/\\#?%:]", "-", run.pipeline.read().name if run.pipeline else name)[:128]
        self._project = str(self._project or settings.project or default)
        self._home = Path(os.environ.get("WANDB_DIR") or run.path)
        self._ledger = run.path / ".wandb" / "id.json"
        return self._begin()

    def _begin(self) -> Copy:
        run = self._run
        group = run.pipeline.path.name if run.pipeline else None
        if sweep := run.record.sweep:
            group = f"{sweep['name']} ({sweep['id'][:6]})"
        self._scratch = self._home / ".wandb" / run.id
        shutil.rmtree(self._scratch, ignore_errors=True)  # a killed session's
        self._broken = threading.Event()
        self._settings = {} if run.record.rewrites else run.settings  # one that is superseded keeps its own
        self._session = _init(
            bookkeeping.read_ledger(self._ledger).get(run.id, run.id),
            resume=None if self._is_offline else "allow",
            reinit="create_new",
            project=self._project,
            entity=self._entity,
            tags=self._tags,
            name=title(run),
            group=group,
            config=self._settings,
            dir=self._scratch / uuid.uuid4().hex[:8],  # a killed session's service may still be writing
            settings=wandb.Settings(**_SETTINGS, stop_fn=self._broken.set),
        )
        self._next: int = self._session.summary.get("_step", -1) + 1  # its `step` is 0 until the first row
        self._cursor = str(self._session.summary.get(_CURSOR, ""))
        self._status = ""
        return self._forget_held()

    def _forget_held(self) -> Copy:
        self._rows: dict[int, dict[str, Any]] = defaultdict(dict)
        self._media: list[Media] = []
        self._media_before = 0  # that list is complete for the steps before this one
        return Copy({"": self._next - 1} if self._next else {}, self._cursor)

    def _live(self) -> wandb.Run:
        assert self._session
        if self._broken.is_set():
            raise RunError("W&B has stopped taking this run's points.")
        return self._session

    def log(self, points: list[Point], cursor: str) -> None:
        self._live().summary[_CURSOR] = self._cursor = cursor
        for name, step, moment, value in points:
            if step >= self._next:
                self._rows[step] |= {name: value, "_timestamp": moment}
        if points:
            self._send(before=points[-1].step)

    def _send(self, before: int) -> None:
        """The rows of the steps that are complete, each with its texts and images."""
        if before > self._media_before:
            self._media_before = journal.last(self._run.directory.journal)["step"]
            self._media = self._run.media()
        for name, step, path in self._media:
            if self._next <= step < before and path.exists():  # else a resume has cut it off
                self._rows[step][name] = self._load(path)
        for step in sorted(step for step in self._rows if step < before):
            self._live().log(self._rows.pop(step), step=step, commit=True)
            self._next = step + 1

    def _end(self) -> int:
        return max([self._run.record.step, *self._rows]) + 1

    def _load(self, path: Path) -> object:
        if path.suffix == ".png":
            return wandb.Image(str(path))
        return wandb.Html(f"<pre>{html.escape(self._run.conceal(path.read_text('utf-8')))}</pre>")

    def rewind(self, run: TrackedRun, step: int) -> Copy:
        """A server cannot delete rows, so the old run is marked and a new one is filled."""
        self._run = run
        if self._next <= step + 1:
            return self._forget_held()
        if not self._is_offline:
            old = self._live()
            successor = f"{run.id}-{len(run.record.rewrites)}"
            old.name = f"{str(old.name).removesuffix(' (superseded)')} (superseded)"
            old.summary.update({"onward/status": "superseded", "onward/successor": successor})
            self._finish()
            bookkeeping.write_ledger(self._ledger, {run.id: successor})
        self._finish()
        return self._begin()

    def describe(self, run: TrackedRun) -> None:
        self._run = run
        session = self._live()
        if (settings := run.settings) != self._settings:
            session.config.update(settings, allow_val_change=True)
            self._settings = settings
        if run.status != "running":
            # A resume may yet add to the step that the run stands at, such as an evaluation that was pending.
            self._send(self._end() if run.status in ("finished", "pruned") else run.record.step)
            for row in self._rows.values():
                session.summary.update(row)
        if run.status != self._status:
            error = run.conceal(run.record.cause())
            session.summary.update({"onward/status": run.status, "onward/error": error})
            self._status = run.status

    def upload(self, run: TrackedRun) -> None:
        """Texts and images have gone with their rows."""

    def close(self) -> None:
        """Wait until the server has everything, or put the offline folder in place."""
        if self._session is None:
            return
        folder = Path(self._session.dir).parent
        try:
            if self._is_offline and self._status:
                self._send(self._end())
        finally:
            self._finish()
        if self._is_offline and self._status:
            (self._home / "wandb").mkdir(exist_ok=True)
            for earlier in (self._home / "wandb").glob(f"offline-run-*-{self._run.id}*"):
                shutil.rmtree(earlier)
            shutil.move(folder, self._home / "wandb")
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _finish(self) -> None:
        session = self._session
        self._session = None
        if session:
            log_file = Path(session.settings.log_internal)
            session.finish(_EXIT_CODES.get(self._status, _KILLED))
            # The client tells of a refusal nowhere else.
            if log_file.exists() and b"filestream: fatal error" in log_file.read_bytes():
                raise RunError(f"W&B has refused this run's points. The cause is in {log_file}.")
