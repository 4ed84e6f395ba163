"""Fine-tuning on chats: the whole job on a real model, beside TRL, and the memory of the loss.

As a script, it is TRL's side of the comparison, or one side of the loss's.
"""

import itertools
import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

MODEL = os.environ.get("BENCH_CHAT_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
RECORDS = int(os.environ.get("BENCH_CHAT_RECORDS", "24"))
ONWARD = [sys.executable, "-m", "onward"]
FACTS = {
    "What colour is the sky?": "the sky is blue",
    "What do bees make?": "bees make honey",
    "Where do fish live?": "fish live in water",
    "How many legs has a spider?": "a spider has eight legs",
    "What is ice made of?": "ice is frozen water",
    "Which planet do we live on?": "we live on Earth",
    "What do cows drink?": "cows drink water",
    "When does the sun rise?": "the sun rises in the morning",
}
OPENING, CLOSING = "Ahoy, ", ". Fair winds!"


def write_chats(folder):
    """Conversations of one to three questions, with replies in one style. Returns Onward's settings."""
    chance = random.Random(0)
    for name, count in (("train", RECORDS), ("val", min(8, RECORDS))):
        with Path(folder, f"{name}.jsonl").open("w") as file:
            for index in range(count):
                messages = [{"role": "system", "content": "Be brief."}] * (index % 4 > 0)
                for question in chance.sample(list(FACTS), chance.choice([1, 1, 2, 3])):
                    messages.append({"role": "user", "content": question})
                    messages.append({"role": "assistant", "content": OPENING + FACTS[question] + CLOSING})
                print(json.dumps({"messages": messages}), file=file)
    data = ["data.path=train.jsonl", "data.val_path=val.jsonl", "task.sample_tokens=0", "mlflow.live=false"]
    return ["experiment=finetune_chat", f"model.name={MODEL}", "model.lora_rank=8", "eval.every=null", *data]


def family(process):
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill(process):
    for each in (killed := family(process)):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    psutil.wait_procs(killed, timeout=5)


def measured(command, folder):
    """Its output, its seconds, and the peak of the resident megabytes of all its processes together."""
    log, peak, start = Path(folder, "output.txt"), 0, time.perf_counter()
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT)
    try:
        for tick in itertools.takewhile(lambda _: process.poll() is None, itertools.count()):
            if tick % 40 == 0:
                processes = family(process)
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in processes))
            time.sleep(0.025)
    finally:
        kill(process)
    assert process.returncode == 0, log.read_text()
    return log.read_text(), time.perf_counter() - start, peak / 1e6


def validation_losses(run):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    logged = [json.loads(line).get("metrics", {}) for line in lines]
    return [each["val/loss"] for each in logged if "val/loss" in each]


def chat(scratch, options):
    """From a file of messages, as a sweep, through a kill, to a folder that replies in the style and stops."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    start, sweep = time.perf_counter(), Path(scratch, "runs/chat/sweep_0")
    words = ["run.name=chat", "lr=1e-3,2e-3", "data.context=128", "batch_size=1", "checkpoint.every=4"]
    command = [*ONWARD, "train", "-m", *write_chats(scratch), *words, "duration=16"]
    process = psutil.Popen(command, cwd=scratch, stdout=subprocess.DEVNULL)
    try:
        while not list(sweep.glob("*/checkpoints/step_*")):
            assert process.poll() is None, "the sweep ended before its first checkpoint"
            time.sleep(0.05)
    finally:
        kill(process)
    measured([*ONWARD, "resume", str(sweep)], scratch)
    losses = {run: validation_losses(run)[-1] for run in sorted(sweep.glob("run_*"))}
    measured([*ONWARD, "export", str(min(losses, key=losses.get)), "tuned"], scratch)
    print(f"\n{MODEL}: a sweep of two rates, killed and resumed")
    print("  Validation losses:", ", ".join(f"{each:.4f}" for each in losses.values()))

    torch.set_num_threads(os.cpu_count())
    model = AutoModelForCausalLM.from_pretrained(f"{scratch}/tuned")
    tokenizer = AutoTokenizer.from_pretrained(f"{scratch}/tuned")
    for question in ("What do bees make?", "What colour is grass?"):  # the second is new
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].size(1) :]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        styled = text.startswith(OPENING) and text.endswith(CLOSING)
        print(f"  {question} {text!r}: in the style {styled}, stopped {len(ids) < 30}")
    print(f"  All of it: {time.perf_counter() - start:.0f} s")
    torch.set_num_threads(1)


def chat_against_trl(scratch, options):
    """The same records, batches of four, rate, schedule and adapters, in float32, with one save at the end."""
    words = ["lr=1e-3", "data.pack=false", "scheduler=constant", "scheduler.warmup=0", "precision=fp32"]
    words += ["optimizer.weight_decay=0", "eval.at_start=true", "run.dir=run"]
    command = [*ONWARD, "train", *write_chats(scratch), *words]
    _, *theirs = measured([sys.executable, __file__, "trl"], scratch)
    _, *ours = measured(command, scratch)
    rows = {
        "TRL's SFTTrainer": (json.loads(Path(scratch, "trl.json").read_text()), *theirs),
        "Onward": (validation_losses(f"{scratch}/run"), *ours),
    }
    print(f"\n{MODEL} with LoRA, one epoch of {RECORDS} conversations, whole process")
    for name, (losses, seconds, megabytes) in rows.items():
        print(
            f"  {name:18}validation loss {losses[0]:.5f} to {losses[-1]:.3f}, {seconds:.1f} s, {megabytes:.0f} MB"
        )


def train_with_trl():
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer
    from trl.chat_template_utils import get_training_chat_template

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # TRL also trains the line break after the end of a turn. It moves out of the mask, and the text stays.
    before, after = get_training_chat_template(tokenizer).rsplit("{%- endgeneration %}", 1)
    before, rest = before.rsplit("\\n", 1)
    tokenizer.chat_template = before + rest + "{%- endgeneration %}{{- '\\n' }}" + after
    train, val = (
        Dataset.from_list([json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()])
        for name in ("train", "val")
    )
    config = SFTConfig(
        "trl",
        assistant_only_loss=True,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=len(val),  # or it would average the batches' means
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": torch.float32},
        report_to="none",
    )
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(
        MODEL, config, train_dataset=train, eval_dataset=val, processing_class=tokenizer, peft_config=lora
    )
    first = trainer.evaluate()["eval_loss"]
    trainer.train()
    Path("trl.json").write_text(json.dumps([first, trainer.evaluate()["eval_loss"]]))


def chunked_loss(scratch, options):
    print("\nA forward and backward pass over 8 x 256 tokens, of a GPT with a vocabulary of 50,000")
    for name, chunk in (("whole logits", "0"), ("in chunks", "null")):
        text, _, megabytes = measured([sys.executable, __file__, chunk], scratch)
        print(f"  {name:18}{text.splitlines()[-1]}, whole process {megabytes:.0f} MB")


def one_pass(chunk):
    import torch

    from onward.recipes.gpt import GPT
    from onward.recipes.next_token import NextToken

    torch.manual_seed(0)
    model, task = GPT(50_000, 256, layers=2), NextToken(chunk=json.loads(chunk))
    batch = *torch.randint(50_000, (2, 8, 256)), torch.arange(256).expand(8, -1)
    task(model, [each[:1, :4] for each in batch]).total.backward()
    start = time.perf_counter()
    (loss := task(model, batch)).total.backward()
    print(f"loss {loss.total.item() / loss.count:.5f}, {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    train_with_trl() if sys.argv[1] == "trl" else one_pass(sys.argv[1])
