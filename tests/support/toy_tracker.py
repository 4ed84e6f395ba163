"""A tracker as a user would write it, which keeps each run in a folder, and how the tests read that folder."""

import json
import os
import shutil
import threading
from pathlib import Path

from onward.tracking.tracker import Copy


class Folder:
    """It stores whatever it is given, so a point that came twice would be there twice."""

    def __init__(self, folder="toy", fault=None):
        self.root, self.fault = Path(folder), fault

    def open(self, run):
        self.folder = self.root / run.id
        self.folder.mkdir(parents=True, exist_ok=True)
        cursor = self.folder / "cursor"
        newest = {name: step for name, step, _, _ in points_in(self.folder)}
        return Copy(newest, cursor.read_text() if cursor.exists() else "")

    def log(self, points, cursor):
        if points and self.fault:
            FAULTS[self.fault]()
        with (self.folder / "points.jsonl").open("a") as file:
            file.write(as_lines(points))
        replace(self.folder / "cursor", cursor)

    def rewind(self, run, step):
        replace(self.folder / "points.jsonl", as_lines(p for p in points_in(self.folder) if p[1] <= step))
        return self.open(run)

    def describe(self, run):
        sweep = run.sweep and run.sweep.rpartition("/")[2]
        about = {"status": run.status, "lr": run.settings["lr"], "sweep": sweep}
        replace(self.folder / "about.json", json.dumps(about))

    def upload(self, run):
        for pattern in ("media/*", "logs/rank_*.log", "checkpoints/step_*/model.safetensors"):
            for path in run.path.glob(pattern):
                target = self.folder / "files" / path.relative_to(run.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)


def be_away():
    raise ConnectionError("The toy is away.")


FAULTS = {
    "print": lambda: print("Logging.", flush=True),
    "raise": be_away,
    "exit": lambda: os._exit(3),
    "hang": threading.Event().wait,
}


def as_lines(points):
    return "".join(json.dumps(point) + "\n" for point in points)


def replace(path, text):
    path.with_name("draft").write_text(text)
    path.with_name("draft").replace(path)


def points_in(folder):
    file = folder / "points.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def curve(root, run, key="train/loss"):
    return sorted((step, value) for name, step, _, value in points_in(root / run.read().id) if name == key)


def shown(root, run):
    return json.loads((root / run.read().id / "about.json").read_text())


def files(root, run):
    folder = root / run.read().id / "files"
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def count(root, run):
    return int((root / run.read().id).exists())
