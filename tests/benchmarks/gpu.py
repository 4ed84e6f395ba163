"""`make bench-gpu`: the language presets beside a hand-written loop and TRL. Without a GPU, toys on the CPU."""

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import gpu_inputs
import torch
from gpu_inputs import CONTEXT, CUDA, GPT, GPT_VOCABULARY
from players import HERE, ONWARD, Player, table

TURN = 10
CHAT_ROWS = 4  # the preset's


def folder_with(inputs):
    folder = Path(tempfile.mkdtemp(dir=inputs.parent))
    for name in ("gpu_inputs.py", "gpu_loop.py", "workloads.py"):
        shutil.copy(HERE / name, folder)
    return shutil.copytree(inputs, folder, copy_function=os.link, dirs_exist_ok=True)


def rival(kind, batch_size):
    return [sys.executable, "gpu_loop.py", kind, str(batch_size)]


def onward(*overrides):
    return [
        *(*ONWARD, "train", "run.dir=run", "duration=1e6", "precision=bf16", f"data.context={CONTEXT}"),
        *(
            "data.val_fraction=0",
            "+hooks.clock._target_=gpu_loop.Clock",
            "mlflow.checkpoints=none",
            *overrides,
        ),
    ]


def pretraining(batch_size, *overrides):
    return onward(
        *("experiment=pretrain", "data.tokenizer=tokenizer", "data.sources.web.path=corpus.jsonl"),
        *(
            "data.cache=cache",
            f"batch_size={batch_size}",
            *(f"model.{key}={GPT[key]}" for key in GPT),
            *overrides,
        ),
    )


@contextmanager
def started(inputs, commands):
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:  # they compile side by side
            players = list(pool.map(lambda each: Player(each, folder_with(inputs)), commands.values()))
        for player in players:
            stack.callback(player.kill)
        yield dict(zip(commands, players, strict=True))


def logged(player, name):
    """By step. A rival logs nothing."""
    journal = player.folder / "run/metrics.jsonl"
    records = map(json.loads, journal.read_text().splitlines() if journal.exists() else [])
    return {each["step"]: each["metrics"][name] for each in records if name in each["metrics"]}


def compare(title, players, rivals_tokens, rounds):
    """Each one's trained tokens a second, so padding earns nothing, and the ratio to the first one's."""
    for player in players.values():
        player.play(TURN)
    times = [[player.play(TURN) for player in players.values()] for _ in range(rounds)]
    samples = dict(zip(players, zip(*times, strict=True), strict=True))
    table(f"{title}: time per update", samples)
    results = {}
    for label, player in players.items():
        step, tokens = max(logged(player, "train/tokens").items(), default=(1, rivals_tokens))
        rates = [tokens / step / seconds for seconds in samples[label]]
        results[label] = {
            "tokens_per_second": round(statistics.median(rates)),
            "range": [round(min(rates)), round(max(rates))],
            "seconds_to_first_update": round(player.start_up, 1),
        }
        first = next(iter(results.values()))
        results[label]["ratio"] = round(statistics.median(rates) / first["tokens_per_second"], 3)
        for name in ("speed/mfu", "system/peak_memory_mb"):
            if values := logged(player, name).values():
                results[label][f"highest {name}"] = round(max(values), 3)
    return results


def with_tflops(results):
    weights = 12 * GPT["layers"] * GPT["width"] ** 2 + GPT_VOCABULARY * GPT["width"]
    per_token = 6 * weights + 12 * GPT["layers"] * GPT["width"] * CONTEXT
    for result in results.values():
        result["tflops"] = round(result["tokens_per_second"] * per_token / 1e12, 1)
    return results


def compiled(inputs, options):
    gpu_inputs.write_corpus(inputs)
    timed = TURN * (options.rounds + 1) + 1
    saves = [timed + TURN * turns for turns in (1, 6, 11)]
    every = f"checkpoint.every=[{','.join(map(str, saves))}]"
    commands = {
        "hand-written loop": rival("compiled", options.batch_size),
        "Onward": pretraining(options.batch_size, "compile=true", every),
        "Onward, deterministic=false": pretraining(options.batch_size, "compile=true", "deterministic=false"),
    }
    with started(inputs, commands) as players:
        results = compare("pretrain, compiled", players, options.batch_size * CONTEXT, options.rounds)
        players["Onward"].play(saves[-1] + 5 * TURN - timed)
        for name in ("speed/save_wait", "speed/save_time"):
            results["Onward"][name] = [round(each, 3) for each in logged(players["Onward"], name).values()]
    return with_tflops(results)


def pretrain(inputs, options):
    gpu_inputs.write_corpus(inputs)
    batch_size = options.batch_size // 2  # the preset's
    commands = {
        "hand-written loop": rival("eager", batch_size),
        "Onward": pretraining(batch_size),
        "Onward, deterministic=false": pretraining(batch_size, "deterministic=false"),
    }
    with started(inputs, commands) as players:
        return with_tflops(compare("pretrain", players, batch_size * CONTEXT, options.rounds))


def finetune_chat(inputs, options):
    length, trained = gpu_inputs.write_chats(inputs)
    conversations = round(CHAT_ROWS * CONTEXT / length)
    preset = ("experiment=finetune_chat", "model.name=base", "data.path=chats.jsonl")
    commands = {"TRL": rival("trl", conversations)} if importlib.util.find_spec("trl") else {}
    commands["Onward"] = onward(*preset)
    commands["Onward, deterministic=false"] = onward(*preset, "deterministic=false")
    with started(inputs, commands) as players:
        return compare("finetune_chat", players, conversations * trained, options.rounds)


SECTIONS = {each.__name__: each for each in (compiled, pretrain, finetune_chat)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=32 if CUDA else 4, help="of the compiled jobs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    chosen = parser.parse_args()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for variable in ("MLFLOW_TRACKING_URI", "ONWARD_RUNS"):
        os.environ.pop(variable, None)
    report = {"torch": torch.__version__, "device": torch.cuda.get_device_name() if CUDA else "cpu"}
    chosen.out.parent.mkdir(parents=True, exist_ok=True)
    for section in chosen.only:
        with tempfile.TemporaryDirectory(prefix="onward-bench-") as scratch:
            (inputs := Path(scratch, "inputs")).mkdir()
            report[section] = SECTIONS[section](inputs, chosen)
        chosen.out.write_text(json.dumps(report, indent=2) + "\n")
    print(chosen.out.read_text())
