"""What the language presets show the compiler."""

from pathlib import Path

import pytest
import torch

from onward.recipes.documents import documents
from onward.recipes.gpt import GPT
from onward.recipes.huggingface import causal_lm
from onward.recipes.lm.chat import chat
from onward.recipes.lm.corpus import corpus
from onward.recipes.next_token import NextToken
from support import curves, presets
from support.architectures import save_tiny
from support.training import fit

pytest.importorskip("peft", reason="needs the hf extra")

JOBS = {
    "chat": lambda: (causal_lm("base"), chat("chats.jsonl", "base", context=48, val_fraction=0.15)),
    "experts": lambda: (causal_lm(save_tiny("moe", "mixtral")), chat("chats.jsonl", "base", context=48)),
    "documents": lambda: (causal_lm("base"), documents("texts.jsonl", "base", context=48)),
    "corpus": lambda: (
        GPT(264, 48, layers=1, heads=2, width=16),
        corpus({"a": {"path": "texts.jsonl"}}, "base", 48, val_fraction=0.2, separate=True, cache="cache"),
    ),
}


def train(run, job, **settings):
    """An epoch, whose last batch is short, as is the last of the evaluation."""
    torch.manual_seed(0)
    model, data = JOBS[job]()
    plain = {"optimizer": "sgd", "duration": "1ep", "batch_size": 14, "micro_batch_size": 7}
    fit(run, model, data, NextToken(0), **plain, **settings)
    return {name: values for name, values in curves(run).items() if name.endswith(("loss", "grad_norm"))}


@pytest.mark.parametrize("job", JOBS)
def test_a_compiled_run_has_one_shape_and_the_curves_of_an_uncompiled_one(job, monkeypatch):
    shapes = set()

    def compile(function, **_):
        def call(batch, *more):
            shapes.update([] if more else [each.shape for each in batch])  # not of the loss's chunks
            return function(batch, *more)

        return call

    presets.write_files(Path())
    monkeypatch.setattr(torch, "compile", compile)
    expected = train("plain", job)
    found = train("compiled", job, compile=True)
    assert shapes == {(7, 48)} and len(expected) >= 3
    assert found == {name: pytest.approx(values, rel=1e-5) for name, values in expected.items()}


@pytest.mark.slow
@pytest.mark.parametrize("job", ["chat", "corpus"])
def test_the_model_is_traced_once_to_train_and_once_to_evaluate(job):
    traced = []

    def backend(graph, _):
        if any("scaled_dot_product" in str(node.target) for node in graph.graph.nodes):
            traced.append(graph)
        return graph

    presets.write_files(Path())
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        train("compiled", job, compile=True)
    assert len(traced) == 2
