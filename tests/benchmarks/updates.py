"""The sections of `make bench` that measure an update: on one rank, on two, and behind a slow loader."""

import os

from players import Player, peer, project, table, training
from workloads import BATCH, DELAY_FILE, SHORT_EPOCH


def peers(options):
    return () if options.no_peers else ("lightning", "accelerate")


def contenders(options, name, intervals, strategy=None):
    """Each one's command, by its label. Onward logs at each of `intervals`, and the peers at as many."""
    commands = {f"{kind} loop": peer(kind, name, strategy=strategy) for kind in ("plain", "tuned")}
    words = [f"strategy={strategy}"] if strategy else []
    for every in intervals:
        logging = [f"log.every={every}"] if every else []
        label = f"Onward, log every {every}" if every else "Onward, defaults"
        commands[label] = training(name, BATCH[name], *words, *logging)
    for kind in peers(options):
        for every in [1 if each == 1 else 50 for each in intervals]:
            commands[f"{kind.title()}, log every {every}"] = peer(kind, name, every, strategy)
    return commands


def race(title, commands, scratch, options, turn, ranks=1):
    """Print the time of an update under each of `commands`, which take turns of `turn` updates."""
    players = {label: Player(command, project(scratch), ranks) for label, command in commands.items()}
    for player in players.values():
        player.play(turn // 2)
    mirrors = {label: player.mirror_seconds() for label, player in players.items() if "Onward" in label}
    if ranks > 1:  # no core is spare, so a mirror that worked on would slow the next contender
        for player in players.values():
            player.suspend()
    rounds = [[player.play(turn) for player in players.values()] for _ in range(options.rounds)]
    table(title, dict(zip(players, zip(*rounds, strict=True), strict=True)))
    for label, before in mirrors.items():
        each = (players[label].mirror_seconds() - before) / (turn * options.rounds)
        print(
            f"  The mirror of {label}: {before:.1f} CPU s to start, then {each * 1000:.3f} CPU ms per update"
        )
    for player in players.values():
        player.kill()


def mlp(scratch, options):
    race("Time per update, MLP", contenders(options, "mlp", (1, 10)), scratch, options, 200)


def gpt(scratch, options):
    race("Time per update, GPT", contenders(options, "gpt", (1,)), scratch, options, 10)


def ddp_mlp(scratch, options):
    commands = contenders(options, "mlp", (None, 1), "ddp")
    commands["Onward, with EMA"] = training("mlp", BATCH["mlp"], "strategy=ddp", "hooks=[ema]")
    race("Time per update, MLP on two ranks under DDP", commands, scratch, options, 200, ranks=2)


def ddp_gpt(scratch, options):
    commands = contenders(options, "gpt", (None,), "ddp")
    race("Time per update, GPT on two ranks under DDP", commands, scratch, options, 10, ranks=2)


def elastic_gpt(scratch, options):
    for each in (1, 3):
        size = f"micro_batch_size={BATCH['gpt'] // (2 * each)}"
        commands = {
            f"Onward, {name}": training("gpt", BATCH["gpt"], f"strategy={name}", size)
            for name in ("ddp", "elastic")
        }
        title = f"Time per micro-batch, GPT on two ranks with {each} for each in an update"
        race(title, commands, scratch, options, 10 * each, ranks=2)


def fsdp_gpt(scratch, options):
    commands = contenders(options, "gpt", (None,), "fsdp")
    left_out = commands.pop("Accelerate, log every 50", None)
    race("Time per update, GPT on two ranks under FSDP", commands, scratch, options, 10, ranks=2)
    if left_out:
        print("  Accelerate is not measured: it does not shard on CPUs.")


def loader(scratch, options):
    for epoch in (1000, SHORT_EPOCH):
        os.environ["BENCH_EPOCH"] = str(epoch)
        print(f"\nIn epochs of {epoch} updates")
        behind_a_loader(scratch, options)


def behind_a_loader(scratch, options):
    names = ("gpt_alone", "gpt_slow")
    commands = {"Onward": [training(names[0], BATCH["gpt"]), training(names[1], BATCH["gpt"], "workers=1")]}
    commands["plain loop"] = [peer("plain", name) for name in names]
    for kind in peers(options):
        commands[kind.title()] = [peer(kind, name, 50) for name in names]
    # Two turns in three cross a short epoch's end, so the median is one that does.
    turn = SHORT_EPOCH * 2 // 3
    pairs = {}
    for label, pair in commands.items():
        pairs[label] = [Player(command, project(scratch)) for command in pair]
        for player in pairs[label]:
            player.play(turn * 3 // 4)
            if label == "Onward":
                player.mirror_seconds()
            player.suspend()
    samples = {label: {"the update alone": [], "with the loader": []} for label in pairs}
    for _ in range(options.rounds):
        for label, (alone, fed) in pairs.items():
            seconds = alone.play(turn)
            (fed.folder / DELAY_FILE).write_text(f"{seconds:.6f}")  # each round, since the machine drifts
            samples[label]["the update alone"].append(seconds)
            samples[label]["with the loader"].append(fed.play(turn))
    for label, pair in pairs.items():
        table(f"Time per update, GPT with one worker as slow as the update: {label}", samples[label])
        for player in pair:
            player.kill()


def counts(scratch, options):
    commands = contenders(options, "mlp", (None,), "ddp")
    del commands["tuned loop"]
    commands["Onward, log every 1"] = training("mlp", BATCH["mlp"], "log.every=1")
    commands["Onward, logging aside"] = training("mlp", BATCH["mlp"], "log.every=1e6")
    commands["Onward, with EMA"] = training("mlp", BATCH["mlp"], "hooks=[ema]")
    print("\nCollectives per update, MLP on two ranks under DDP")
    for label, command in commands.items():
        player = Player(command, project(scratch), ranks=2)
        player.play(10)  # DDP arranges its buckets in the first updates
        collectives, pickles = player.count(100)
        player.kill()
        print(f"  {label:34}{collectives:9.2f}, with {pickles:.2f} objects pickled", flush=True)
