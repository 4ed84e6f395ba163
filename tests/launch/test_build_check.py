"""The build before a launch: it refuses real mistakes, and nothing that would train in the foreground."""

import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from support import assert_same
from support.project import mine

MODELS = """
import functools, os, pickle, time
from pathlib import Path
import torch, mine, onward
from safetensors.torch import load_file

def on_meta():
    return torch.empty(0).is_meta

def loaded():
    model = mine.Net()
    model.load_state_dict(torch.load("start.pt"))
    model.load_state_dict(load_file("start.safetensors"))
    return model

def item(width=8):
    rate = torch.linspace(0, 0.2, 3)[1].item()
    if width < 1:
        raise onward.InputError("width must be positive.")
    return mine.Net(width=width, dropout=rate)

def refusing():
    if on_meta():
        raise onward.InputError("Not on the meta device.")
    return mine.Net()

def exiting():
    return os._exit(3) if on_meta() else mine.Net()

def different():
    return torch.nn.Linear(6, 3) if on_meta() else mine.Net()

remembered = functools.cache(mine.Net)

def cached():
    model = remembered()
    if model.head.weight.is_meta:
        raise onward.InputError("The weights are empty.")
    return model

def holding(weights):
    model = mine.Net()
    model.load_state_dict(weights, assign=True)
    return model

def saved():
    if not Path("cache").exists():
        torch.save(mine.Net().state_dict(), "cache")
    return holding(torch.load("cache"))

def pickled():
    if not Path("cache").exists():
        with open("cache", "wb") as file:
            pickle.dump(mine.Net().state_dict(), file)
    return holding(pickle.loads(Path("cache").read_bytes()))

def plain():
    if not on_meta():
        Path("built").touch()
    return mine.Net()

def huge(width=8):
    if width == 1:
        torch.ones(1).item()
    ballast = [torch.ones(2**24) for _ in range(4)]
    if not on_meta():
        time.sleep(100)
    return mine.Net()

def broken():
    raise RuntimeError("no GPU here")
"""
HEAD = "components.head.match=head.*"
# Every check of a launch is made, and nothing is queued.
DRY = ("launcher=slurm", "launcher.dry_run=true")


@pytest.fixture
def models(project):
    (project / "models.py").write_text(MODELS)
    torch.save(mine.Net().state_dict(), "start.pt")
    save_file(torch.load("start.pt"), "start.safetensors")
    return project


@pytest.mark.parametrize("name", ["loaded", "item", "refusing", "exiting", "different", "cached"])
def test_a_model_that_the_meta_device_does_not_suit_passes_in_silence(models, name):
    assert models.train("unused", f"model._target_=models.{name}", HEAD, *DRY).err == ""


@pytest.mark.parametrize("name", ["saved", "pickled"])
def test_a_model_s_cache_on_disk_is_filled_with_real_weights(models, name):
    assert models.train("unused", f"model._target_=models.{name}", HEAD, *DRY).err == ""
    with open("cache", "rb") as file:
        weights = torch.load(file) if name == "saved" else pickle.load(file)
    assert {weight.device.type for weight in weights.values()} == {"cpu"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["loaded", pytest.param("saved", marks=pytest.mark.slow)])
def test_such_a_model_trains_the_same_bits_in_a_sweep_as_in_the_foreground(models, name):
    words = [f"model._target_=models.{name}", HEAD]
    assert "warning" not in models.train("sweep", *words, "-m").text.lower()
    Path("cache").unlink(missing_ok=True)
    models.train("run", *words)
    assert_same(models / "sweep/run_0", models / "run")


@pytest.mark.parametrize(
    ("name", "mistake", "message"),
    [
        ("item", "+model.width=0", "width must be positive"),
        ("item", "components.a.match=tail.*", "matches no parameter"),
        ("plain", "components.a.match=tail.*", "matches no parameter"),
        ("loaded", "+model.depth=2", "depth"),
        ("loaded", "memory.meta_init=false,true", "memory.meta_init would replace"),
    ],
)
def test_a_real_mistake_is_refused_before_anything_is_made(models, name, mistake, message):
    refusal = models.train("sweep", f"model._target_=models.{name}", mistake, "-m", code=2)
    assert message in refusal.err
    assert not (models / "sweep").exists()


def test_a_model_that_passes_on_the_meta_device_is_never_given_memory(models):
    models.train("unused", "model._target_=models.plain", HEAD, *DRY)
    assert not (models / "built").exists()


def test_an_error_that_may_be_this_machine_s_is_a_warning(models):
    assert "RuntimeError: no GPU here" in models.train("unused", "model._target_=models.broken", *DRY).err


def test_a_build_is_given_up_once_it_takes_too_much_memory(models):
    (models / "models.py").write_text(
        MODELS + "import onward.launch.build_check\nonward.launch.build_check.MEMORY_LIMIT = 2**26"
    )
    huge = ["model._target_=models.huge", *DRY]
    assert "too large to try out" in models.train("unused", *huge, "+model.width=1").text
    assert "matches no parameter" in models.train("unused", *huge, "components.a.match=tail.*", code=2).err


def test_the_data_is_built_with_each_typed_data_seed_as_the_job_would_build_it(models):
    (models / "noted.py").write_text(
        "import torch, mine\n"
        "def data(**arguments):\n"
        "    print('drawn', torch.rand(1).item())\n"
        "    return mine.data(**arguments)"
    )

    def drawn(*overrides):
        lines = models.train(*overrides, "data._target_=noted.data", "duration=1").out.splitlines()
        return [line for line in lines if line.startswith("drawn")]

    assert drawn("sweep", "-m", "data_seed=0,7", *DRY) == [*drawn("first"), *drawn("other", "data_seed=7")]
