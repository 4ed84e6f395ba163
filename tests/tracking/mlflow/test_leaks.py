"""A secret is refused, or stays in the run that an earlier release stored it in. No copy is more readable."""

import shutil
from pathlib import Path

import pytest
import torch

import onward
import support
from onward.config import yaml_files
from onward.run import checkpoints, disk
from onward.run.directory import Run, find_runs
from support.commands import Project
from support.project import mine
from support.training import Calls, fit

SECRET = "made_up-secret-1"


@pytest.fixture
def home(project, tmp_path_factory):
    shutil.copytree(support.PROJECT, project, dirs_exist_ok=True)
    opened = Project(project, tmp_path_factory.mktemp("output"))
    yield opened
    opened.close()


def uploads():
    return [path for path in Path("mlruns").rglob("*") if path.is_file()]


def plant(run, secret):
    """As an earlier release would have stored them."""
    for folder in [run.path, *(each.path for each in run.checkpoints.all())]:
        config = {**disk.read_yaml(folder / "config.yaml"), "vars": {"password": secret}}
        (folder / "config.yaml").write_text(yaml_files.dump(config))
    for each in run.checkpoints.all():
        each.files["config.yaml"] = checkpoints.file_entry(each.path / "config.yaml")
        (each.path / "manifest.json").write_text(each.manifest())
    with run.editing() as record:
        record.command += f" vars.password={secret}"
    with run.log_file().open("a") as log:
        log.write(f"{secret} was denied\n")


@pytest.mark.parametrize(
    "words", [[f"vars.password={SECRET}"], ["-m", f"launcher.setup=['export HF_TOKEN={SECRET}']"]]
)
def test_a_typed_secret_is_refused_with_the_cure(home, words):
    result = home.train("run", *words, code=2)
    assert "${oc.env:NAME}" in result.err and SECRET not in result.text
    assert not Path("run").exists()


def test_so_is_one_in_a_scripts_settings(project):
    data = onward.Data(torch.zeros(4, 1))
    settings = {"duration": 1, "launcher": {"setup": [f"export HF_TOKEN={SECRET}"]}}
    with pytest.raises(onward.InputError, match=r"launcher\.setup.* holds a password"):
        onward.Trainer(torch.nn.Linear(1, 1), data, lambda model, batch: model(batch).sum(), **settings).fit()
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_stored_secret_resumes_and_reaches_nothing_in_mlflow(home, store):
    home.train(
        "sweep",
        "-m",
        "vars.password=${oc.env:A,null},${oc.env:B,null}",
        "duration=2",
        "mlflow.checkpoints=full",
    )
    for number, run in enumerate(find_runs("sweep")):
        plant(run, SECRET + "2" * number)
    home.onward("resume", "sweep/run_0", "vars.api_key=another-one", "duration=4", code=2)
    home.onward("resume", "sweep/run_0", "duration=4")
    home.onward("sync", "sweep")
    run = Run("sweep/run_0")
    assert store.of(run).data.params["vars.password"] == "***"
    assert store.of(run).data.tags["onward.model"].startswith("models:")
    assert [
        path for path in [*Path().glob("mlflow.db*"), *uploads()] if b"up-secret" in path.read_bytes()
    ] == []
    manifests = [path for path in uploads() if path.name == "manifest.json"]
    assert manifests and all(checkpoints.Checkpoint.open(path.parent) for path in manifests)


@pytest.mark.slow
def test_a_private_runs_fork_and_uploads_are_private(home, store):
    home.train("private/run", "duration=2")
    Path("private").chmod(0o700)
    home.onward("sync", "private/run")
    assert "MLmodel" in {path.name for path in uploads()}
    assert [path for path in uploads() if path.stat().st_mode & 0o077] == []
    home.onward("resume", "private/run", "--fork", "fork", "duration=3")
    assert not Path("fork").stat().st_mode & 0o077


def test_a_private_runs_export_and_predictions_are_private(home):
    home.train("private/run", "duration=2")
    for mode in (0o755, 0o700):
        Path("private").chmod(mode)
        for command, out in (("export", f"{mode}.safetensors"), ("predict", f"{mode}.jsonl")):
            home.onward(command, "private/run", out)
            assert bool(Path(out).stat().st_mode & 0o077) == (mode == 0o755)


@pytest.mark.parametrize("upload", ["weights", "full"])
def test_a_secret_that_the_data_or_a_hook_keeps_is_in_no_uploaded_checkpoint(store, sync, upload):
    data = mine.data()
    data.train.fingerprint = data.info["source"] = f"db://me:{SECRET}@host/rows"
    hook = Calls(state_dict=lambda: {"api_key": SECRET, "secret": torch.ones(2)}, load_state_dict=print)
    fit("run", data=data, hooks=[hook], duration=1, mlflow={"live": False, "checkpoints": upload})
    assert sync(Run("run"))
    assert uploads() and [path for path in uploads() if SECRET.encode() in path.read_bytes()] == []
    if upload == "full":
        (manifest,) = Path("mlruns").rglob("manifest.json")
        checkpoints.Checkpoint.open(manifest.parent).verify()
        assert '/secret"' in manifest.with_name("state.rank0.json").read_text()
