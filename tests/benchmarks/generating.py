"""Prompts a second in `predict`, beside batched `generate`. As a script, it runs on a GPU if there is one."""

import json
import random
import statistics
import time

import torch
from gpu_inputs import SMOLLM2_135M
from players import table

from onward.backend.device import Device
from onward.config import fields
from onward.config.schema import Settings
from onward.recipes.gpt import GPT
from onward.recipes.next_token import NextToken

END = 2


def pairs(layers):
    """Our model and `generate`'s, with random weights. They seldom stop, so both write every token."""
    import transformers

    torch.manual_seed(0)
    shape = {**SMOLLM2_135M, "num_hidden_layers": layers or 30}
    config = transformers.LlamaConfig(**shape, tie_word_embeddings=True)
    smol = transformers.LlamaForCausalLM(config)
    yield "SmolLM2-135M", smol, smol
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers or 12))
    yield "model=gpt, beside GPT-2", GPT(50257, 1024, layers or 12, 12, 768, bias=True), gpt2


def measure(prompts=32, tokens=64, rounds=3, layers=None):
    """One batch of prompts of 16 to 96 tokens, with the kernels of a default run and weights in float32."""
    device = Device(fields.fill(Settings, {}))
    chance = random.Random(0)
    rows = [[chance.randrange(3, 40000) for _ in range(chance.randint(16, 96))] for _ in range(prompts)]
    batch = device.put({"prompts": list(map(torch.tensor, rows)), "stops": [[END]] * prompts})
    padded = torch.nn.utils.rnn.pad_sequence(batch["prompts"], batch_first=True, padding_side="left")
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": END, "pad_token_id": 0}
    task = NextToken(predict_tokens=tokens)

    def seconds(function, model):
        start = time.perf_counter()
        function(model.to(device.torch).eval())
        return time.perf_counter() - start

    def generate(model):
        return model.generate(padded, attention_mask=(padded > 0).long(), **options).tolist()

    def predict(model):
        with device.autocast():
            return task.predict(model, batch)

    results = {}
    for name, ours, theirs in pairs(layers):
        with device.kernels():
            times = [(seconds(generate, theirs), seconds(predict, ours)) for _ in range(rounds + 1)][1:]
        samples = dict(zip(("generate", "Onward"), zip(*times, strict=True), strict=True))
        table(f"{name}: {tokens} tokens for each of {prompts} prompts", samples, "s")
        results[name] = {
            "prompts_per_second": round(prompts / statistics.median(samples["Onward"]), 2),
            "against_generate": round(statistics.median(first / second for first, second in times), 3),
        }
    return results


def generation(scratch, options):
    measure(rounds=min(3, options.rounds))


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
