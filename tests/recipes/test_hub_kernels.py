"""transformers is told that a model is on a GPU once it has been moved, and the Hub's RMSNorm is a stand-in."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import onward
from onward.backend.device import Device
from onward.recipes.huggingface import causal_lm
from onward.results.loading import SavedJob
from onward.run.checkpoints import Checkpoint

transformers = pytest.importorskip("transformers", minversion="5.27", reason="has Hub kernels on by default")
kernels = pytest.importorskip("kernels")


class Hub(onward.Hook):
    """Notes for each update whether its kernel ran."""

    def __init__(self):
        self.calls = []
        self.used = []
        self.fetches = 0
        self.online = True

    def load(self, repository):
        self.fetches += 1
        if not self.online:
            raise ValueError("Offline mode is enabled.")
        if "RMSNorm" not in repository.layer_name:
            raise FileNotFoundError
        calls = self.calls

        class Norm(torch.nn.Module):
            def forward(self, hidden_states):
                calls.append(1)
                return torch.nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight)

        return Norm

    def before_step(self, trainer):
        self.calls.clear()

    def after_step(self, trainer):
        self.used.append(bool(self.calls))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from transformers.integrations import hub_kernels

    monkeypatch.chdir(tmp_path)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **shape)).save_pretrained("base")
    hub = Hub()
    moved = []
    move = torch.nn.Module.to

    def to(module, *given, **named):
        moved.append(given == (torch.device("cpu"),) and hasattr(module, "config"))
        return move(module, *given, **named)

    monkeypatch.setattr(torch.nn.Module, "to", to)
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda device: "cuda" if any(moved) else "cpu")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_, **__: (9, 0))
    monkeypatch.setattr(kernels.LayerRepository, "load", lambda repository: hub.load(repository))
    monkeypatch.setattr("kernels._internals.layer.layer._CACHED_LAYER", {})
    return hub


MODELS = {
    "opted in": lambda: causal_lm("base", use_kernels=True),
    "with LoRA": lambda: causal_lm("base", lora_rank=2, use_kernels=True),
    "own": lambda: transformers.AutoModelForCausalLM.from_pretrained("base").train(),
}


def task(model, batch):
    """Not `NextToken`, whose probes change the model's mode."""
    return model(batch[0]).logits.square().mean()


def fit(model, hub):
    ids = torch.randint(0, 64, (8, 9))
    rows = torch.utils.data.TensorDataset(ids[:, :-1], ids[:, 1:])
    settings = {"eval": {"every": 1, "check": False}, "mlflow": {"live": False}, "run": {"dir": "run"}}
    data = onward.Data(rows, rows)
    onward.Trainer(model, data, task, [hub], duration=2, batch_size=4, device="cpu", **settings).fit()


def test_a_pretrained_model_asks_the_hub_for_no_kernel(hub):
    fit(causal_lm("base"), hub)
    assert (hub.fetches, hub.used) == (0, [False, False])


@pytest.mark.parametrize("kind", MODELS)
def test_the_first_update_has_the_kernels_that_follow_an_evaluation(hub, kind):
    fit(MODELS[kind](), hub)
    assert hub.used == [True, True]


def test_kernels_that_cannot_be_fetched_are_refused_before_training(hub):
    hub.online = False
    with pytest.raises(onward.InputError, match=r"Offline mode.*use_kernels=False"):
        fit(MODELS["own"](), hub)
    assert hub.used == []


@pytest.mark.slow
def test_a_model_that_is_loaded_to_sample_has_the_kernels_of_its_run(hub, project):
    (project / "abc.txt").write_text("abcdefg " * 50)
    model = ["model=causal_lm", "model.name=base", "model.use_kernels=true", "task.sample_tokens=0"]
    job = ["data.path=abc.txt", "data.context=8", "duration=1", "batch_size=2", "mlflow.live=false"]
    project.onward("train", *model, *job, "eval.batches=1", "run.dir=run")
    saved = SavedJob(Checkpoint.open(Path("run/checkpoints/latest").resolve()))
    saved.load_for(Device(replace(saved.settings, device="cpu")))(torch.tensor([[1, 2]]))
    assert hub.calls
