"""Runs whose language data an earlier release read otherwise."""

import json
import re
from dataclasses import replace

from onward.run.checkpoints import Checkpoints, file_entry

SAID = "read correctly from here on"
JOB = [
    *["train", "run.dir=run", "data.path=a.txt", "data.context=8"],
    *["duration=12", "batch_size=4", "eval.every=4"],
    *["model.layers=1", "model.width=8", "model.heads=1", "mlflow.live=false"],
]


def as_of_an_earlier_release(run, path="a.txt"):
    config = re.sub(r"(?m)^data_seed:.*\n", "", (run / "config.yaml").read_text()).replace("a.txt", path)
    (run / "config.yaml").write_text(config)
    for checkpoint in Checkpoints(run / "checkpoints").all():
        file = checkpoint.path / "state.rank0.json"
        tree = json.loads(file.read_text())
        del tree["loop"]["verbatim_text"]
        file.write_text(json.dumps(tree))
        file.with_name("config.yaml").write_text(config)
        changed = {name: file_entry(checkpoint.path / name) for name in (file.name, "config.yaml")}
        earlier = replace(checkpoint, files={**checkpoint.files, **changed})
        (checkpoint.path / "manifest.json").write_text(earlier.manifest())


def test_other_tokens_are_said_once_to_an_earlier_run_and_refused_to_a_new_one(project):
    (project / "a.txt").write_text("abc cab\n" * 100)
    project.onward(*JOB)
    as_of_an_earlier_release(project / "run")
    assert SAID not in project.onward("eval", "run").text

    (project / "a.txt").write_text("cab abc\n" * 20)  # it ends before the run's place in it
    assert project.onward("eval", "run").text.count(SAID) == 1
    resumed = project.onward("resume", "run", "duration=16").text
    assert resumed.count(SAID) == 1 and "Finished at step 16" in resumed
    assert SAID not in project.onward("resume", "run", "duration=20").text

    (project / "a.txt").write_text("bca abc\n" * 20)
    assert "data has changed" in project.onward("resume", "run", "duration=24", code=2).err


def test_a_csv_that_has_no_column_of_text_stays_prose_for_an_earlier_run_alone(project):
    for name in ("a.txt", "a.csv"):
        (project / name).write_text("abc,cab\n" * 100)
    project.onward(*JOB)
    as_of_an_earlier_release(project / "run", "a.csv")
    for duration in (16, 20):
        resumed = project.onward("resume", "run", f"duration={duration}").text
        assert (
            "as plain text" in resumed and SAID not in resumed and f"Finished at step {duration}" in resumed
        )
    assert "as plain text" in project.onward("eval", "run").text
    assert "no field 'text'" in project.onward(*JOB, "data.path=a.csv", "run.dir=new", code=2).err
