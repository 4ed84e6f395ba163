"""Models as users bring them, each trained with a pause. Every rank of a test runs this, and so does one process."""

import json
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

sys.path.append(str(Path(__file__).parents[1]))
from onward import Data, InputError
from onward.hooks.ema import EMA
from onward.hooks.grad_norms import GradNorms
from support.training import Calls, fit, pause_at

WIDTH = 16
VOCABULARY = 12


class Block(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.norm = norm(WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class Rotary(Block):
    """Neither its frequencies nor the positions survive rounding to half precision."""

    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(torch.linspace(100, 900, WIDTH) + 0.37, requires_grad=False)
        self.register_buffer("phases", torch.linspace(500, 900, WIDTH) + 0.37)
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, position):
        return super().forward(x) * (self.frequencies * position + self.phases).cos() * self.gain


class LoRA(Block):
    def __init__(self):
        super().__init__()
        self.bfloat16().requires_grad_(False)
        self.down = nn.Linear(WIDTH, 2, bias=False)
        self.up = nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return super().forward(x) + self.up(self.down(x))


class Router(Block):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float())


class Bypass(Block):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return x + F.linear(x.float(), self.linear.weight)


class Normed(Block):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.linear)


class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x[None])[0][0]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0, batch_first=True)

    def forward(self, x):
        return self.layer(x[:, None])[:, 0]


class Scaled(Block):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.idle = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return super().forward(x) * self.scale


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.head.weight, std=0.3)

    def forward(self, tokens, *more):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, *more)
        return self.head(x)


def predict(model, batch):
    tokens, labels = batch
    assert labels.element_size() >= 4
    return F.cross_entropy(model(tokens), labels)


def gently(model, batch):
    """Far from overflowing fp16 at its first scale, which one rank may do where another does not."""
    return predict(model, batch) / 16


def with_positions(model, batch):
    return F.cross_entropy(model(batch[0], torch.tensor([257.3])), batch[1])


def by_parts(model, batch):
    x = model.blocks[1](model.embedding(batch[0]))
    return F.cross_entropy(x @ model.head.weight.T, batch[1]) + model.head.weight.square().mean()


def leaving_early(model, batch):
    return None if (batch[0] % 5 == 0).all() else predict(model, batch)


def by_rank(model, batch):
    x = model.blocks[int(os.environ["RANK"])](model.embedding(batch[0]))
    return F.cross_entropy(model.head(x), batch[1])


def choosing(model, batch, others=None):
    """Every rank calls both blocks, as it might the heads of two tasks."""
    outputs = [block(model.embedding(batch[0])) for block in model.blocks]
    loss = F.cross_entropy(model.head(outputs[batch[0][0] % 2]), batch[1])
    return loss if others is None else loss + others * sum(each.sum() for each in outputs)


def detaching(model, batch):
    x = model.embedding(batch[0])
    return F.cross_entropy(model.head(model.blocks[0](x.detach() if batch[0][0] % 2 else x)), batch[1])


def penalising(model, batch):
    x = model.embedding(batch[0])
    loss = F.cross_entropy(model.head(model.blocks[0](x)), batch[1])
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes))


def next_token(model, batch):
    tokens = (batch[0][:, None] + torch.arange(6)) % VOCABULARY
    return model(tokens, labels=tokens, use_cache=False).loss


def probe(trainer):
    with trainer.evaluating():
        trainer.log({"probe": trainer.model(torch.arange(4)).float().abs().mean()})


def clamp(trainer):
    trainer.model.blocks[0].scale.data.clamp_(min=1.49)


def job(block=Block, task=predict, **more):
    return {"model": partial(Net, block), "task": task, **more}


BLOCKS = {"blocks": ["blocks.*"]}
HALF = {
    "plain": job(hooks=[Calls(before_epoch=probe, after_step=probe)]),
    "fp16": job(task=gently, precision="fp16"),
    "batch_norm": job(partial(Block, nn.BatchNorm1d), batch_size=16, micro_batch_size=8),
    "rotary": job(Rotary, with_positions),
    "lora": job(LoRA),
    "lora_fp16": job(LoRA, gently, precision="fp16"),
    "router": job(Router),
    "spectral_norm": job(Normed, batch_size=16, micro_batch_size=8),
    "recurrent": job(Recurrent),
    "encoder": job(Encoder, memory={}),
    "scalars": job(Scaled),
    "by_parts": job(task=by_parts),
    "recompute": job(Rotary, with_positions, memory={**BLOCKS, "recompute": True}),
    "late": job(batch_size=8, components={"late": {"match": "blocks.0.*", "start_after": 1}}),
    "bypass": job(Bypass),
}
OTHERS = {
    "llama": {"model": llama, "task": next_token, "memory": {"blocks": ["model.layers.*"]}},
    "compiled": job(Rotary, with_positions, compile=True, eval={"every": None, "check": False}),
}
EXACT = {
    "scalars_adamw": job(Scaled, hooks=[Calls(after_step=clamp)], optimizer="adamw", lr=0.01),
    # As on a GPU, where torch steps lists of tensors by default.
    "scalars_foreach": job(Scaled, optimizer={"_target_": torch.optim.NAdam, "foreach": True}, lr=0.01),
    "leaving_early": job(task=leaving_early, micro_batch_size=1, batch_size=2, duration=8),
    "by_rank": job(task=by_rank),
    "penalising": job(task=penalising),
    "choosing": job(task=choosing, micro_batch_size=1),
    "choosing_all": job(task=partial(choosing, others=0), micro_batch_size=1),
    "detaching": job(task=detaching, micro_batch_size=1),
}
JOBS = {
    **{name: {"precision": "bf16", **each} for name, each in {**HALF, **OTHERS}.items()},
    **{name: {"precision": "fp64", **each} for name, each in EXACT.items()},
}


def data():
    tokens = torch.arange(32) * 7 % VOCABULARY
    labels = F.one_hot((tokens + 1) % VOCABULARY, VOCABULARY).float() * 0.9 + 0.1 / VOCABULARY
    return Data(TensorDataset(tokens, labels), TensorDataset(tokens[:8], labels[:8]))


def train(run, model, task, hooks=(), pause=0, **settings):
    torch.compiler.reset()
    torch.manual_seed(0)
    given = {
        "optimizer": {"_target_": torch.optim.SGD, "momentum": 0.9},
        "lr": 0.1,
        "strategy": "fsdp",
        "memory": BLOCKS,
        "duration": 4,
        "batch_size": 4,
        "micro_batch_size": 2,
        "clip_norm": 0.5,
        "eval": {"every": None},
        **settings,
    }
    fit(run, model(), data(), task, [EMA(), GradNorms(1), *hooks, pause_at(pause)], **given)


def try_jobs(jobs):
    for name, settings in jobs.items():
        if "RANK" not in os.environ:
            if name != "by_rank":
                train(f"{name}/alone", **settings)
            continue
        try:
            # Once for training and once for evaluation, however many blocks there are.
            with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
                train(f"{name}/unbroken", **settings)
            with suppress(SystemExit):
                train(f"{name}/paused", **settings, pause=2)
            train(f"{name}/paused", **settings)
        except InputError as error:
            Path(f"{name}.refused").write_text(str(error))


def measure():
    """The bytes that an update and an evaluation gather, and the most that the gathered weights ever take."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Traffic(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            if "allgather_base" in str(function):
                counts["gathered"] += arguments[0].nbytes
            if "reduce_scatter" in str(function):
                counts["reduced"] += arguments[1].nbytes
            return function(*arguments, **named or {})

    def task(model, batch):
        held = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: held.append(each) or each, lambda x: x):
            loss = predict(model, batch)
        matrices = [each for each in held if each.shape == (WIDTH, WIDTH)]
        counts["held"] += sum(each.untyped_storage().nbytes() for each in matrices)
        return loss

    found = {}
    for precision in ("fp32", "bf16"):
        counts = found[precision] = {"gathered": 0, "reduced": 0, "held": 0}
        settings = {
            "duration": 1,
            "batch_size": 8,
            "micro_batch_size": 4,
            "eval": {"every": None, "check": False},
        }
        with Traffic():
            train(f"traffic/{precision}", Net, task, precision=precision, **settings)
    Path("traffic.json").write_text(json.dumps(found))


if __name__ == "__main__":
    if sys.argv[1:] == ["traffic"]:
        measure()
    else:
        try_jobs({name: JOBS[name] for name in sys.argv[1:]})
