"""Training after fine-tuning, beside TRL: the same model, records, batches, rate and adapters, in float32.

As a script, it is TRL's side of the case that it is given: `post_training.py dpo RANK`.
"""

import json
import os
import random
import sys
from pathlib import Path

from chatting import CLOSING, FACTS, MODEL, ONWARD, OPENING, measured

UPDATES = int(os.environ.get("BENCH_POST_UPDATES", "6"))
RANKS = os.environ.get("BENCH_POST_LORA_RANKS", "8,0").split(",")  # 0: all weights train
BATCH = 4
PROMPTS, GROUP, TOKENS = 2, 4, 16  # of an update of GRPO
# It differs within nearly every group, so that Onward gains nothing by leaving out those of equal rewards.
JUDGE = "def terse(completion, record):\n    return -len(completion)\n"
RATES = {"0": 2e-6}  # and 1e-4 with adapters


def compare(scratch, case, rank, words, names):
    """Onward with `words`, and TRL's `case`. `names` are those of one metric in each, to show that it learns."""
    folder = f"{case}_{rank}"
    same = [f"model.name={MODEL}", f"model.lora_rank={rank}", f"duration={UPDATES}", "precision=fp32"]
    same += [f"lr={RATES.get(rank, 1e-4)}", "scheduler=constant", "scheduler.warmup=0", "clip_norm=1"]
    same += ["optimizer.weight_decay=0", "data.val_fraction=0", "task.sample_tokens=0", "log.every=1"]
    command = [
        *ONWARD,
        "train",
        f"experiment={case}",
        *same,
        *words,
        "mlflow.live=false",
        f"run.dir={folder}",
    ]
    _, *theirs = measured([sys.executable, __file__, case, rank], scratch)
    _, *ours = measured(command, scratch)
    lines = Path(scratch, folder, "metrics.jsonl").read_text().splitlines()
    logged = [json.loads(line)["metrics"] for line in lines]
    history = json.loads(Path(scratch, "trl.json").read_text())
    print(f"\n{MODEL}, {case}, {UPDATES} updates, LoRA rank {rank}, whole process")
    for title, records, name, (seconds, megabytes) in zip(
        ("Onward", "TRL"), (logged, history), names, (ours, theirs), strict=True
    ):
        values = [each[name] for each in records if name in each]
        print(f"  {title:8}{name} {values[0]:.4f} to {values[-1]:.4f}, {seconds:.1f} s, {megabytes:.0f} MB")


def trl_settings(rank):
    """For TRL's config. It saves once, at the end, as Onward does."""
    import torch

    return {
        "output_dir": "trl",
        "max_steps": UPDATES,
        "learning_rate": RATES.get(rank, 1e-4),
        "lr_scheduler_type": "constant",
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": torch.float32},
        "logging_steps": 1,
        "report_to": "none",
    }


def train_with_trl(kind, config, rank, path, **more):
    from datasets import Dataset
    from peft import LoraConfig

    size = int(rank)
    lora = LoraConfig(r=size, lora_alpha=2 * size, target_modules="all-linear", task_type="CAUSAL_LM")
    records = Dataset.from_list(list(map(json.loads, Path(path).read_text().splitlines())))
    trainer = kind(MODEL, args=config, train_dataset=records, peft_config=lora if size else None, **more)
    trainer.train()
    Path("trl.json").write_text(json.dumps(trainer.state.log_history))


def dpo_against_trl(scratch, options):
    chance = random.Random(0)
    with Path(scratch, "pairs.jsonl").open("w") as file:
        for question in chance.choices(list(FACTS), k=BATCH * UPDATES):
            replies = {"chosen": OPENING + FACTS[question] + CLOSING, "rejected": FACTS[question]}
            record = {side: [{"role": "assistant", "content": text}] for side, text in replies.items()}
            print(json.dumps({"prompt": [{"role": "user", "content": question}], **record}), file=file)
    for rank in RANKS:
        compare(
            scratch, "dpo", rank, ["data.path=pairs.jsonl", f"batch_size={BATCH}"], ["train/loss", "loss"]
        )


def dpo_with_trl(rank):
    from trl import DPOConfig, DPOTrainer

    config = DPOConfig(per_device_train_batch_size=BATCH, **trl_settings(rank))
    train_with_trl(DPOTrainer, config, rank, "pairs.jsonl")


def grpo_against_trl(scratch, options):
    Path(scratch, "judge.py").write_text(JUDGE)
    with Path(scratch, "questions.jsonl").open("w") as file:
        for question in random.Random(0).choices(list(FACTS), k=PROMPTS * UPDATES):
            print(json.dumps({"prompt": [{"role": "user", "content": question}]}), file=file)
    words = ["data.path=questions.jsonl", "task.reward=judge.terse", f"batch_size={PROMPTS}"]
    words += [f"task.group={GROUP}", f"task.tokens={TOKENS}"]
    for rank in RANKS:
        compare(scratch, "grpo", rank, words, ["train/reward", "reward"])


def grpo_with_trl(rank):
    from trl import GRPOConfig, GRPOTrainer

    def terse(completions, **_):
        return [-len(each[0]["content"]) for each in completions]

    sizes = {"per_device_train_batch_size": PROMPTS * GROUP, "num_generations": GROUP}
    config = GRPOConfig(**sizes, max_completion_length=TOKENS, **trl_settings(rank))
    train_with_trl(GRPOTrainer, config, rank, "questions.jsonl", reward_funcs=terse)


if __name__ == "__main__":
    globals()[f"{sys.argv[1]}_with_trl"](sys.argv[2])
