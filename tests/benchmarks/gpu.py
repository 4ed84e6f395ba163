"""`make bench-gpu`: a GPT of 124M parameters beside a hand-written loop. Without a GPU, a toy on the CPU."""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from players import HERE, ONWARD, Player, table

CUDA = torch.cuda.is_available()
LARGE = {"vocab_size": 50304, "context": 1024, "layers": 12, "heads": 12, "width": 768, "rotary": False}
TOY = {"vocab_size": 64, "context": 8, "layers": 1, "heads": 2, "width": 16, "rotary": False}
SHAPE = LARGE if CUDA else TOY
TURN = 20
SAVES = 3


def folder_with_tokens(scratch, batch_size):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for name in ("gpu_loop.py", "workloads.py"):
        shutil.copy(HERE / name, folder)
    size = 500 * batch_size * SHAPE["context"]
    np.random.default_rng(0).integers(SHAPE["vocab_size"], size=size, dtype=np.uint16).tofile(
        folder / "tokens.bin"
    )
    return folder


def onward(batch_size, saves, *words):
    return [
        *(*ONWARD, "train", "run.dir=run", "duration=1e6", "lr=6e-4", f"batch_size={batch_size}"),
        *(f"model.{key}={value}" for key, value in SHAPE.items()),
        *("data=tokens", "data.path=tokens.bin", "data.val_fraction=0"),
        *(f"data.{key}={SHAPE[key]}" for key in ("vocab_size", "context")),
        *("precision=bf16", "compile=true", "+hooks.clock._target_=gpu_loop.Clock"),
        *(f"checkpoint.every=[{','.join(map(str, saves))}]", "mlflow.checkpoints=none", *words),
    ]


def logged(player, name):
    lines = (player.folder / "run/metrics.jsonl").read_text().splitlines()
    return [metrics[name] for line in lines if name in (metrics := json.loads(line)["metrics"])]


def flops_per_token():
    layers, width = SHAPE["layers"], SHAPE["width"]
    weights = 12 * layers * width**2 + SHAPE["vocab_size"] * width
    return 6 * weights + 12 * layers * width * SHAPE["context"]


def measure(scratch, batch_size, rounds):
    timed = TURN * (rounds + 1) + 1
    saves = [timed + 3 * TURN * number + TURN for number in range(SAVES)]
    commands = {
        "hand-written loop": [sys.executable, "gpu_loop.py", json.dumps(SHAPE), str(batch_size)],
        "Onward": onward(batch_size, saves),
        "Onward, deterministic=false": onward(batch_size, saves, "deterministic=false"),
    }
    with ThreadPoolExecutor() as pool:  # they compile side by side
        started = pool.map(
            lambda each: Player(each, folder_with_tokens(scratch, batch_size)), commands.values()
        )
        players = dict(zip(commands, started, strict=True))
    try:
        for player in players.values():
            player.play(TURN)
        times = [[player.play(TURN) for player in players.values()] for _ in range(rounds)]
        samples = dict(zip(players, zip(*times, strict=True), strict=True))
        table(f"Time per update of {batch_size} x {SHAPE['context']} tokens", samples)
        results = {}
        for label, seconds in samples.items():
            tokens = batch_size * SHAPE["context"] / statistics.median(seconds)
            ratios = np.divide(samples["hand-written loop"], seconds)
            results[label] = {
                "tokens_per_second": round(tokens),
                "against_the_loop": round(float(np.median(ratios)), 3),
                "tflops": round(tokens * flops_per_token() / 1e12, 1),
                "seconds_to_first_update": round(players[label].start_up, 1),
            }
            if label.startswith("Onward") and (shares := logged(players[label], "speed/mfu")):
                results[label]["highest_logged_mfu"] = round(max(shares), 3)
        players["Onward"].play(saves[-1] + 4 * TURN - timed)
        for name in ("speed/save_wait", "speed/save_time"):
            results["Onward"][name] = [round(each, 3) for each in logged(players["Onward"], name)]
        return results
    finally:
        for player in players.values():
            player.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=32 if CUDA else 4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    chosen = parser.parse_args()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for variable in ("MLFLOW_TRACKING_URI", "ONWARD_RUNS"):
        os.environ.pop(variable, None)
    report = {
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name() if CUDA else "cpu",
        "model": SHAPE,
        "batch_size": chosen.batch_size,
    }
    with tempfile.TemporaryDirectory(prefix="onward-bench-") as directory:
        report.update(measure(directory, chosen.batch_size, chosen.rounds))
    chosen.out.parent.mkdir(parents=True, exist_ok=True)
    chosen.out.write_text(json.dumps(report, indent=2) + "\n")
    print(chosen.out.read_text())
