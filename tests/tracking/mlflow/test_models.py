"""Logged models, and checkpoints that are downloaded from a store."""

import json
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import onward
import support
from onward.launch.ranks import reserved_port
from onward.run.directory import Run
from onward.tracking.mlflow import store as stores
from support import curves, record, wait_for
from support.commands import Project
from support.pretrained import TEXTS, save_tiny_gpt2

pytestmark = pytest.mark.slow

KEY = "hf_" + "a1" * 17
INPUTS = np.linspace(-1, 1, 12).reshape(2, 6)


@pytest.fixture
def home(project, store, tmp_path_factory):
    """The tiny user project, beside its store."""
    shutil.copytree(
        support.PROJECT, project, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__")
    )
    opened = Project(project, tmp_path_factory.mktemp("output"))
    yield opened
    opened.close()
    sys.modules.pop("mine", None)


def models(store):
    return store.client.search_logged_models(
        [each.experiment_id for each in store.client.search_experiments()]
    )


def elsewhere(store, code, folder):
    start = f"import json, mlflow, numpy as np; mlflow.set_tracking_uri({store.uri!r}); "
    done = subprocess.run([sys.executable, "-c", start + code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def served(store, uri, request, folder):
    with reserved_port() as port:
        command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", uri, "--env-manager", "local"]
        variables = {"MLFLOW_TRACKING_URI": store.uri, "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        variables["MLFLOW_DISABLE_TELEMETRY"] = "true"
        server = psutil.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)], cwd=folder, env=variables
        )

        def answer():
            assert server.poll() is None
            headers = {"Content-Type": "application/json"}
            asked = urllib.request.Request(
                f"http://127.0.0.1:{port}/invocations", json.dumps(request).encode(), headers
            )
            try:
                with urllib.request.urlopen(asked) as reply:
                    return json.load(reply)["predictions"]
            except urllib.error.HTTPError as error:
                pytest.fail(error.read().decode())
            except OSError:
                return None

        try:
            return wait_for(answer)
        finally:
            for process in [*server.children(recursive=True), server]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            server.wait()


def test_the_best_average_is_loaded_registered_and_served_without_the_project(home, store, tmp_path_factory):
    with (home / "mine.py").open("a") as source:
        source.write(f"\nimport helper\nHUB = {KEY!r}\nDB_PASSWORD = 'hunter2-secret'\n")
    for name in ("helper.py", "unrelated.py", "rows.csv", "credentials.json"):
        (home / name).write_text("1\n")
    output = home.train("run", "hooks=[ema]", "model.batch_norm=true", "mlflow.live=true").text
    assert "secret in mine.py" in output
    expected = onward.Run("run").model()(torch.tensor(INPUTS).float()).detach().numpy()
    (model,) = models(store)
    best = record("run")["best"]
    assert [(each.step, each.value) for each in model.metrics if each.key == "val/loss"] == [
        (best["step"], best["value"])
    ]
    assert store.curve(Run("run"), "val/loss") == list(curves("run")["val/loss"].items())
    found = store.of(Run("run"))
    assert [each.model_id for each in found.outputs.model_outputs] == [model.model_id]
    assert sorted(json.loads(each.dataset.profile)["num_rows"] for each in found.inputs.dataset_inputs) == [
        5,
        22,
    ]

    folder = Path(model.artifact_location.removeprefix("file://"))
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert {path.name for path in files if "project" in path.parts} == {"mine.py", "helper.py"}
    assert not [path for path in files if path.suffix in (".pkl", ".pt", ".pth")]
    assert not [
        path for path in files if KEY.encode() in path.read_bytes() or b"hunter2" in path.read_bytes()
    ]
    assert f"torch=={torch.__version__.partition('+')[0]}" in (folder / "requirements.txt").read_text()
    assert json.loads(home.onward("eval", folder, "--json").out)["val/loss"] == pytest.approx(best["value"])

    for path in home.path.glob("*.py"):
        path.unlink()
    shutil.rmtree("run")
    away = tmp_path_factory.mktemp("away")
    code = (
        f"mlflow.register_model('{found.data.tags['onward.model']}', 'net'); "
        f"print(mlflow.pyfunc.load_model('models:/net/1').predict(np.array({INPUTS.tolist()})).tolist())"
    )
    assert np.array(elsewhere(store, code, away)) == pytest.approx(expected)
    assert np.array(served(store, "models:/net/1", {"inputs": INPUTS.tolist()}, away)) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("step", ["upload", "set_tags"])
def test_a_sync_that_dies_or_is_repeated_makes_one_model(home, store, sync, monkeypatch, step):
    home.train("run")
    real = getattr(stores.Store, step)

    def dying(self, *arguments):
        if models(store):
            raise ConnectionError("killed")
        return real(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(stores.Store, step, dying)
        assert not sync(Run("run"))
    assert sync(Run("run")) and sync(Run("run"))
    (model,) = models(store)
    assert model.status == "READY" and len(store.of(Run("run")).outputs.model_outputs) == 1
    shutil.rmtree(home / "mlruns")
    assert sync(Run("run"))
    assert "config.yaml" in store.artifacts(Run("run"))
    assert (
        Path(model.artifact_location.removeprefix("file://"), "MLmodel").exists() and len(models(store)) == 1
    )


def test_a_better_model_replaces_the_last_unless_that_is_registered(home, store, sync):
    home.train("run", "duration=2")
    assert sync(Run("run"))
    (first,) = models(store)
    store.client.create_registered_model("net")
    store.client.create_model_version("net", f"models:/{first.model_id}", model_id=first.model_id)
    for duration in (60, 120):
        home.onward("resume", "run", f"duration={duration}")
        assert sync(Run("run"))
    newest = store.of(Run("run")).data.tags["onward.model"].removeprefix("models:/")
    assert {each.model_id for each in models(store)} == {first.model_id, newest} != {newest}


def test_a_model_that_reads_a_file_costs_one_warning(home, store):
    (home / "width.txt").write_text("8")
    (home / "reading.py").write_text(
        "import mine\ndef net(width):\n    return mine.Net(6, int(open('width.txt').read()))"
    )
    result = home.train("run", "model={_target_:reading.net,width:8}", "mlflow.live=true")
    (warning,) = result.err.splitlines()
    assert "cannot be packaged" in warning and "width.txt" in warning
    assert not models(store) and store.of(Run("run")).info.status == "FINISHED"
    assert not home.onward("sync", "run").err


def test_a_fine_tune_writes_text_without_its_base(home, store, sync, tmp_path_factory):
    save_tiny_gpt2(home / "base")
    (home / "rows.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in TEXTS))
    job = ("experiment=finetune_lm", "model.name=base", "model.lora_rank=2", "data.path=rows.jsonl", "lr=0.1")
    home.onward("train", *job, "data.context=12", "duration=3", "mlflow.live=false", "run.dir=run")
    ids = torch.tensor([[2, 3]])
    model = onward.Run("run").model()
    drawn = model.generate(input_ids=ids, max_new_tokens=4, do_sample=False)[0, 2:].tolist()
    text = "".join(" " + support.pretrained.WORDS[each] for each in drawn if each)
    assert sync(Run("run"))
    shutil.rmtree("base")
    uri = store.of(Run("run")).data.tags["onward.model"]
    away = tmp_path_factory.mktemp("away")
    code = (
        f"model = mlflow.pyfunc.load_model({uri!r}); "
        "print(json.dumps([model.predict('red green', {'tokens': 4}), model.predict(np.array([[2, 3]])).tolist()]))"
    )
    texts, logits = elsewhere(store, code, away)
    assert texts == [text]
    torch.testing.assert_close(torch.tensor(logits), model(ids).logits.detach())
    assert served(store, uri, {"inputs": ["red green"], "params": {"tokens": 4}}, away) == [text]


@pytest.mark.parametrize("words", [["strategy=fsdp"], ["hooks=[ema]"]], ids=["shards", "average"])
def test_a_downloaded_checkpoint_serves_every_command(home, store, sync, words, monkeypatch):
    (home / "abc.txt").write_text("abcdefg " * 100)
    job = ("model.layers=1", "model.width=16", "model.heads=1", "data.context=8", "data.path=abc.txt")
    job += ("duration=4", "mlflow.live=false", "task.sample_tokens=0")
    for rank in home.start_ranks(2, "train", *job, *words, "run.dir=run"):
        rank.wait()
    best = Run("run").checkpoints.ranked()[0]
    monkeypatch.setattr("onward.tracking.mlflow.artifacts.WEIGHTS_LIMIT_BYTES", 2 * best.weight_bytes())
    assert sync(Run("run"))
    found = store.of(Run("run"))
    (model,) = store.client.search_logged_models([found.info.experiment_id])
    assert (model.name, model.tags["onward.step"]) == (f"run-step_{best.step}", str(best.step))
    (home / "got").mkdir()
    folder = store.client.download_artifacts(
        found.info.run_id, found.data.tags["onward.best_checkpoint"], "got"
    )
    score = json.loads(home.onward("eval", folder, "--json").out)["val/loss"]
    assert score == pytest.approx(record("run")["best"]["value"])
    assert home.onward("sample", folder).out == home.onward("sample", "run", "--checkpoint", "best").out
    home.onward("export", folder, "weights.safetensors")
    assert "Loaded" in home.onward("train", *job, f"init.path={folder}", "run.dir=next").out


def test_a_sweep_has_one_mirror_which_brings_each_runs_curve_and_model(home, store):
    sweep = home.start("train", "-m", "seed=0,1,2", "run.dir=sweep", "duration=4", "mlflow.live=true")
    mirrors = set()

    def has_ended():
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or []
            if words[2:4] == ["onward.tracking", "follow"] and str(home.path) in words[-1]:
                with suppress(psutil.Error):
                    if process.parent().cmdline() != words:  # else a fork that is about to be the packager
                        mirrors.add(process.pid)
        return sweep.process.exitcode is not None

    wait_for(has_ended, 600)
    assert "is behind" not in sweep.wait(0).text
    assert len(mirrors) == 1
    for run in map(Run, ("sweep/run_0", "sweep/run_1", "sweep/run_2")):
        assert store.curve(run) == sorted(curves(run.path)["train/loss"].items())
        assert store.of(run).info.status == "FINISHED"
        assert store.of(run).data.tags["onward.model"].startswith("models:")
        assert "onward.rank" in store.of(run).data.tags
    assert len(models(store)) == 3
