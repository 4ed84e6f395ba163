"""Runs whose language data an earlier release read otherwise."""

import json
from dataclasses import replace

from onward.runs.checkpoints import Checkpoints, file_entry

SAID = "read correctly from here on"
JOB = [
    *[
        "train",
        "run.dir=run",
        "data.path=a.txt",
        "data.context=8",
        "duration=12",
        "batch_size=4",
        "eval.every=4",
    ],
    *["model.layers=1", "model.width=8", "model.heads=1", "mlflow.live=false"],
]


def as_of_an_earlier_release(run):
    for checkpoint in Checkpoints(run / "checkpoints").all():
        file = checkpoint.path / "state.rank0.json"
        tree = json.loads(file.read_text())
        del tree["loop"]["verbatim_text"]
        file.write_text(json.dumps(tree))
        earlier = replace(checkpoint, files={**checkpoint.files, file.name: file_entry(file)})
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
