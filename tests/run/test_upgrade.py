"""Runs as an earlier release stored them."""

import json
import re
from dataclasses import replace
from datetime import datetime

import pytest
import yaml

from onward.config import options, yaml_files
from onward.run import upgrade
from onward.run.checkpoints import Checkpoints, file_entry
from onward.run.directory import Run
from support import curves
from support.pretrained import TEXTS, WORDS, save_tiny_gpt2

SAID = "read correctly from here on"
JOB = [
    *["train", "run.dir=run", "data.path=a.txt", "data.context=8"],
    *["duration=12", "batch_size=4", "eval.every=4"],
    *["model.layers=1", "model.width=8", "model.heads=1", "mlflow.live=false"],
]
UNCHECKED = """
from onward.recipes import probes
from onward.recipes.next_token import NextToken

probes.require_causal = lambda *_: None
"""


def as_of_an_earlier_release(run, path="a.txt"):
    config = re.sub(r"(?m)^ *(data_seed|decoder_only):.*\n", "", (run / "config.yaml").read_text())
    config = config.replace("a.txt", path).replace("unchecked.", "onward.recipes.next_token.")
    (run / "config.yaml").write_text(config)
    for checkpoint in Checkpoints(run / "checkpoints").all():
        file = checkpoint.path / "state.rank0.json"
        tree = json.loads(file.read_text())
        del tree["loop"]["data_seed"]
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


def test_an_earlier_run_resumes_with_a_function_of_the_users_in_place_of_its_recipe(project):
    (project / "a.txt").write_text("abc cab\n" * 100)
    (project / "own.py").write_text(
        "from onward.recipes.text import text\ndef data(**given):\n    assert 'as_before' not in given\n"
        "    return text(**given)\n"
    )
    project.onward(*JOB)
    as_of_an_earlier_release(project / "run")
    project.onward("resume", "run", "duration=13", "data._target_=own.data")
    assert 13 in curves(project / "run")["val/loss"]


def test_a_date_that_was_left_open_stays_that_of_the_launch(project):
    (project / "a.txt").write_text("0")
    project.train("run", "duration=2", "data.path=a.txt")
    (project / "a.txt").rename(project / "2020")
    as_of_an_earlier_release(project / "run", "${oc.env:UNSET,.}/${date:%Y}")
    with Run("run").editing() as record:
        record.created = datetime(2020, 6, 1).timestamp()
    project.onward("eval", "run")
    project.onward("resume", "run", "duration=3")
    assert Run("run").read().step == 3


def test_the_first_seed_goes_on_building_the_data(project):
    project.train("run", "duration=2", "seed=3", "data_seed=3")
    as_of_an_earlier_release(project / "run")
    run = Run("run")
    assert run.config()["data_seed"] == run.checkpoints.latest().config()["data_seed"] == 3
    assert run.change_config({**run.config(), "duration": 4}) == {"duration": (2, 4)}
    assert "data_seed" not in run.stored_config()
    assert "already finished" in project.train("run", "duration=4", "seed=3").out
    assert run.change_config({**run.config(), "seed": 5}) == {"seed": (3, 5)}
    assert run.config()["data_seed"] == run.checkpoints.latest().config()["data_seed"] == 3
    assert "already finished" in project.train("run", "duration=4", "seed=5").out


@pytest.mark.parametrize(
    ("group", "option", "released"),
    [
        ("model", "causal_lm", "name"),
        ("task", "next_token", ""),
        ("data", "text", ""),
        ("data", "chat", "path tokenizer"),
        ("data", "corpus", "sources tokenizer"),
        ("data", "documents", "path tokenizer bucket"),
    ],
)
def test_a_key_that_an_option_has_gained_is_no_change_to_a_run_that_lacks_it(
    tmp_path, group, option, released
):
    today = yaml_files.load(options.files(group)[option])
    stored = {"data_seed": 0, group: {key: today[key] for key in ["_target_", *released.split()]}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    (tmp_path / "metrics.jsonl").touch()
    assert upgrade.repeated({"data_seed": 0, group: today}, tmp_path) == stored


@pytest.mark.parametrize("family", ["bert", "bart"])
@pytest.mark.slow
def test_a_run_that_trained_an_encoder_resumes_and_exports(project, family):
    transformers = pytest.importorskip("transformers", reason="needs the hf extra")
    save_tiny_gpt2("base")  # for its tokenizer
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    if family == "bart":
        sizes.update(decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(WORDS), **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    transformers.AutoConfig.for_model(family, vocab_size=len(WORDS), **sizes).save_pretrained("base")
    (project / "a.txt").write_text("\n\n".join(TEXTS))
    job = ["train", "model=causal_lm", "model.name=base", "data=documents", "data.tokenizer=base"]
    job += ["data.path=a.txt", "data.context=8", "batch_size=2", "mlflow.live=false"]
    job += ["scheduler=constant", "scheduler.warmup=0", "eval.every=2"]
    assert "needs a decoder-only" in project.onward(*job, "run.dir=new", code=2).err
    (project / "unchecked.py").write_text(UNCHECKED)
    unchecked = [*job, "model.decoder_only=false", "task._target_=unchecked.NextToken"]
    project.onward(*unchecked, "run.dir=unbroken", "duration=4")
    project.onward(*unchecked, "run.dir=run", "duration=2")
    as_of_an_earlier_release(project / "run")

    project.onward("export", "run", "folder")
    assert (project / "folder/model.safetensors").is_file()
    assert f"{curves('run')['val/loss'][2]:.4f}" in project.onward("eval", "run").out
    assert "already finished" in project.onward(*job, "run.dir=run", "duration=2").out
    project.onward("resume", "run", "duration=4")
    assert curves("run")["val/loss"] == curves("unbroken")["val/loss"]
