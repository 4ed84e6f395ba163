"""On several ranks a pretrained model stays in its files until it is placed, and has the bits of a plain load."""

import copy
import pickle

import pytest
import torch
from torch import nn

from onward import Data
from onward.deferred import Deferred
from onward.recipes.huggingface import causal_lm
from onward.train import identity
from support import weights
from support.architectures import MORE, USUAL, tiny_config

pytest.importorskip("peft", reason="needs the hf extra")
transformers = pytest.importorskip("transformers")


def save(folder, family, **options):
    """As models are published: in bfloat16, in several files, and under the keys that the library converts."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config(family, **options), dtype=torch.bfloat16
    )
    model.save_pretrained(folder, max_shard_size=model.num_parameters())
    return model.num_parameters()


@pytest.fixture
def both(tmp_path, monkeypatch):
    """The model as one process loads it, and as one of two ranks does."""

    def both(family, config=None, **options):
        save(tmp_path, family, **config or {})
        torch.manual_seed(1)
        plain = causal_lm(str(tmp_path), **options)
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "2")
        torch.manual_seed(1)
        return plain, causal_lm(str(tmp_path), **options)

    return both


def tensors(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


QUICK = ["llama", "gpt2", "gemma3", "mixtral"]
OTHERS = [
    pytest.param(each, marks=[pytest.mark.slow, pytest.mark.exhaustive])
    for each in USUAL + MORE
    if each not in QUICK
]


@pytest.mark.parametrize("family", QUICK + OTHERS)
def test_any_rows_are_those_of_a_plain_load(both, family):
    plain, model = both(family)
    for name, each in model.named_parameters():
        if each.ndim == 1 and not isinstance(each, Deferred):  # the library pads a head's bias
            continue
        for rows in (slice(0, 1), slice(len(each) // 2, len(each))):
            assert_equal(each.read(rows), plain.get_parameter(name)[rows])
    ids = torch.tensor([[5, 3, 8]])
    assert_equal(model(ids).logits, plain(ids).logits)
    assert_equal(tensors(model), tensors(plain))


@pytest.mark.parametrize("options", [{"dtype": "auto"}, {"dtype": "float16"}, {"vocab_size": 270}])
def test_adapters_begin_as_on_one_rank_and_leave_the_layers_unread(both, options):
    plain, model = both("llama", {"tie_word_embeddings": True}, lora_rank=2, **options)
    assert all(
        isinstance(each, Deferred) for name, each in tensors(model).items() if "proj.base_layer" in name
    )
    assert_equal(tensors(model), tensors(plain))
    assert [each.requires_grad for each in model.parameters()] == [
        each.requires_grad for each in plain.parameters()
    ]


def test_a_user_s_code_finds_ordinary_weights(both):
    def use(model):
        layer = model.model.layers[0]
        layer.mlp.up_proj.weight.data[0] = 1
        nn.init.zeros_(layer.mlp.down_proj.weight)
        layer.mlp.gate_proj.weight.detach().T[1].mul_(2)
        layer.self_attn.q_proj.half()
        layer.self_attn.k_proj.weight.data = torch.ones(3)
        layer.self_attn.v_proj = pickle.loads(pickle.dumps(layer.self_attn.v_proj))
        model.register_buffer(
            "extra", torch.zeros(32).index_put_((torch.arange(32),), model.model.norm.weight).detach()
        )
        model.twin = copy.deepcopy(model.model.layers[1])
        return model

    plain, model = map(use, both("llama"))
    assert_equal(model.state_dict(), plain.state_dict())
    assert {type(each) for each in model.parameters()} == {nn.Parameter}


def test_a_script_s_job_is_recognised_without_reading_its_weights(both):
    plain, model = both("llama")
    ours, theirs = (identity.of_job(each, Data(torch.zeros(4)), len, {}, {}) for each in (model, plain))
    assert ours == theirs
    assert all(isinstance(each, Deferred) for each in model.parameters())


def test_a_model_that_first_runs_in_inference_mode_still_trains(both):
    def gradients(model):
        ids = torch.tensor([[5, 3, 8]])
        with torch.inference_mode():
            model(ids)
        return torch.autograd.grad(model(ids).logits.sum(), list(model.parameters()))

    assert_equal(*map(gradients, both("llama")))


def test_a_parameter_made_of_a_weight_shares_its_memory(both):
    plain, model = both("llama")
    twin = nn.Parameter(model.lm_head.weight, requires_grad=False)
    twin.add_(1)
    assert_equal(model.lm_head.weight, plain.lm_head.weight + 1)
    assert model.lm_head.weight.requires_grad
    assert type(model.model.norm.weight.detach()) is torch.Tensor


@pytest.mark.slow
def test_a_model_that_nothing_has_placed_compiles(both):
    """Such as a teacher that a task holds."""
    plain, model = both("llama")
    ids = torch.tensor([[5, 3, 8]])
    assert_equal(torch.compile(model, backend="eager")(ids).logits, plain(ids).logits)


def test_meta_init_leaves_a_pretrained_model_its_weights(both, tmp_path):
    plain, _ = both("llama")
    with torch.device("meta"):
        model = causal_lm(str(tmp_path))
    assert_equal(tensors(model), tensors(plain))


JOB = """
import os, pathlib, torch, onward
import peft, torch.distributed.fsdp, torch.distributed.tensor
from transformers import AutoModelForCausalLM, AutoConfig
from onward.recipes import huggingface

noted = {}


def memory(kind):
    return int(pathlib.Path("/proc/self/status").read_text().split(kind + ":")[1].split()[0]) * 1024


def model(lora_rank):
    with torch.device("meta"):  # for its imports
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("base"))
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    noted["empty"] = memory("VmRSS")
    built = huggingface.causal_lm("base", lora_rank)
    if os.environ["RANK"] == "0":
        [*built.parameters()][-1].data.mul_(2)
    return built


def data():
    return onward.Data(torch.randint(64, (16, 4)))


def task(model, ids):
    return model(ids).logits.square().mean()


class Peak(onward.Hook):
    def before_fit(self, trainer):
        pathlib.Path(f"peak{trainer.rank}").write_text(str(memory("VmHWM") - noted["empty"]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "rank", "words"),
    [
        ("llama", 0, ["precision=fp32"]),
        pytest.param("mixtral", 2, ["precision=bf16", "memory.meta_init=true"], marks=pytest.mark.exhaustive),
    ],
)
def test_one_of_four_ranks_needs_at_most_half_the_model_at_a_start_and_at_a_resume(
    project, family, rank, words
):
    sizes = {"hidden_size": 512, "intermediate_size": 2048 if rank else 8192, "num_hidden_layers": 3}
    whole = 4 * save("base", family, vocab_size=24001, tie_word_embeddings=True, **sizes)
    (project / "pretrained.py").write_text(JOB)
    job = [f"{key}._target_=pretrained.{key}" for key in ("model", "data", "task")]
    job += ["hooks.peak._target_=pretrained.Peak", f"+model.lora_rank={rank}", "strategy=fsdp", *words]
    job += ["batch_size=4", "optimizer={_target_:torch.optim.SGD}", "lr=0", "eval.every=null"]
    expected = causal_lm("base", lora_rank=rank)
    [*expected.parameters()][-1].data.mul_(2)
    expected = {key: each for key, each in expected.state_dict().items() if "lora_A" not in key}
    for code in (143, 0):
        project.ranks(4, "run", *job, "duration=2", "hooks.trouble.at={step1:TERM}", code=code)
        peaks = [int((project / f"peak{each}").read_text()) / whole for each in range(4)]
        assert 0.25 < min(peaks) <= max(peaks) <= 0.5
        assert_equal({key: each for key, each in weights("run").items() if key in expected}, expected)


@pytest.mark.slow
def test_nodes_that_hold_different_revisions_all_get_that_of_rank_0(project):
    save("base", "llama")
    other = causal_lm("base")
    other.lm_head.weight.data.add_(1)
    other.save_pretrained("other")
    job = JOB.replace('causal_lm("base"', 'causal_lm(["base", "other"][int(os.environ["RANK"])]')
    (project / "pretrained.py").write_text(job.replace("mul_(2)", "size()").replace(".data.", "."))
    words = [f"{key}._target_=pretrained.{key}" for key in ("model", "data", "task")]
    words += ["+model.lora_rank=0", "strategy=fsdp", "precision=fp32", "batch_size=4", "duration=1"]
    project.ranks(2, "run", *words, "optimizer={_target_:torch.optim.SGD}", "lr=0", "eval.every=null")
    assert_equal(weights("run"), dict(causal_lm("base").state_dict()))
