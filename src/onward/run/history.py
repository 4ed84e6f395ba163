"""`history.json`: each way in which a run has been trained, and from where. That is enough to train it again."""

import json
from typing import Any, NamedTuple

from onward.config import trees, yaml_files
from onward.run import disk, files, upgrade
from onward.run.directory import Run
from onward.run.record import DAMAGE

FILE = "history.json"


class Stretch(NamedTuple):
    """A part of the run that was trained in one way. It ends where the next starts."""

    start: list[int]  # the step, the epoch, the offset in it, and how many actions were pending
    config: dict[str, Any]
    ranks: int
    threads: int | None
    code: str | None = None  # the frozen copy's name
    started_from: dict[str, Any] | None = None


def note(run: Run, start: list[int], config_text: str) -> None:
    """As an attempt begins. What was trained beyond its start is about to be done again, and so is forgotten."""
    record = run.read()
    code = record.code and record.code["path"].rpartition("/")[2]
    way = {"config": config_text, "ranks": record.attempts[-1].ranks, "threads": record.threads, "code": code}
    stored = _stored(run)
    kept = [each for each in stored if each["start"][:3] < start[:3]]
    if not kept or not way.items() <= kept[-1].items():
        kept.append({"start": start, **way, "started_from": record.started_from})
    if kept != stored:
        files.write_atomically(run.path / FILE, files.to_json({"stretches": kept}))


def _stored(run: Run) -> list[dict[str, Any]]:
    """A run can go on without its history, which then starts anew."""
    try:
        stretches = json.loads(disk.read_bytes(run.path / FILE))["stretches"]
        return [Stretch(**each)._asdict() for each in stretches]
    except (FileNotFoundError, *DAMAGE):
        return []


def read(run: Run) -> list[Stretch]:
    """Oldest first. Without the file, only the stretch since the last change is known."""
    if stored := _stored(run):
        configs = [upgrade.translate(yaml_files.parse(each["config"], run.path), run.path) for each in stored]
        return [Stretch(**each)._replace(config=config) for each, config in zip(stored, configs, strict=True)]
    record = run.read()
    trained = [each for each in record.attempts if "starting" in each.seconds]
    ranks = trained[-1].ranks if trained else 1
    steps = [each.step for each in trained if each.ranks != ranks]
    for entry in record.config_history:
        if trees.keys_affecting_training(entry["changes"]):
            steps.append(next((each.start_step for each in record.attempts[entry["attempt"] :]), record.step))
    since = max([*steps, trained[0].start_step if trained else record.step])
    return [Stretch([since, 0, 0, 0], run.config(), ranks, record.threads, None, record.started_from)]
