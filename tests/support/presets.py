"""Every preset at a tiny size, with files to train on, and what an update of one waits for."""

import json
import struct

import numpy as np
import torch

from support import chats

_GPT = "model.layers=1 model.heads=2 model.width=16 model.dropout=0.1"
_TEXT = f"{_GPT} data.path=fox.txt data.context=8 task.sample_tokens=3 task.predict_tokens=3"
_SHORT = "task.sample_tokens=3 task.predict_tokens=3"
_CHAT = f"experiment=finetune_chat model.name=base data.path=chats.jsonl data.context=48 {_SHORT}"
_GROUPS = "task.group=2 task.tokens=3 task.beta=0.1"
_CORPUS = "data.sources.a.path=texts.jsonl data.context=32 data.val_fraction=0.1 data.cache=cache"
_JOBS = {
    "default": _TEXT,
    "shakespeare": f"experiment=shakespeare {_TEXT} scheduler.warmup=2",
    "shakespeare_fast": f"experiment=shakespeare_fast {_TEXT} scheduler.warmup=1",
    "shakespeare_gpu": f"experiment=shakespeare_gpu {_TEXT} scheduler.warmup=2",
    "fashion_mnist": "experiment=fashion_mnist data.path=images model.channels=[2,4] model.dropout=0.1",
    "pretrain": f"experiment=pretrain {_GPT} {_CORPUS} data.tokenizer=base {_SHORT}",
    "finetune_lm": f"experiment=finetune_lm model.name=base data.path=texts.jsonl data.context=32 {_SHORT}",
    "finetune_chat": _CHAT,
    "lora": f"{_CHAT} model.lora_rank=2 model.lora_dropout=0.1",
    "dpo": f"experiment=dpo model.name=base data.path=pairs.jsonl data.context=48 {_SHORT}",
    "grpo": f"experiment=grpo model.name=base data.path=pairs.jsonl task.reward=judge.length {_GROUPS} {_SHORT}",
    "classify_text": "experiment=classify_text model.name=encoder data.path=labelled.csv",
}
JOBS = {name: f"{line} duration=5 batch_size=4 mlflow.live=false".split() for name, line in _JOBS.items()}
# A job, its ranks, and the micro-batches of each.
WAITS_COUNTED = [
    *((name, 1, 2) for name in JOBS if name not in ("classify_text", "grpo")),  # they wait more
    *((name, *sizes) for name in ("pretrain", "finetune_chat") for sizes in ((1, 1), (1, 4), (2, 2))),
]


def write_files(folder):
    from support import hf_jobs  # it imports transformers

    words = ["the", "quick", "brown", "fox", "jumps", "over", "the", "lazy", "dog"]
    texts = [" ".join(words[n % 7 : n % 7 + 1 + n % 3]) + str(n) for n in range(80)]
    (folder / "fox.txt").write_text(" ".join(words * 8))
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    chats.write_chats(folder / "chats.jsonl", [chats.turns(str(n), text) for n, text in enumerate(texts)])
    pairs = [{"prompt": str(n), "chosen": text, "rejected": "no"} for n, text in enumerate(texts)]
    chats.write_chats(folder / "pairs.jsonl", pairs)
    (folder / "judge.py").write_text("def length(completion, record):\n    return len(completion)\n")
    rows = [f"{text},{words[n % 3]}\n" for n, text in enumerate(texts)]
    (folder / "labelled.csv").write_text("".join(["text,label\n", *rows]))
    hf_jobs.model("random_masks").save_pretrained(folder / "encoder")
    hf_jobs.tokenizer().save_pretrained(folder / "encoder")
    chats.save_chat_model(folder / "base")
    chats.save_chat_model(
        folder / "experts", family="mixtral", num_local_experts=4, output_router_logits=True
    )
    (folder / "images").mkdir()
    chance = np.random.default_rng(0)
    for part, count in (("train", 24), ("t10k", 6)):
        for kind, shape, values in (("images", (count, 8, 8), 256), ("labels", (count,), 3)):
            header = struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)
            content = chance.integers(values, size=shape, dtype=np.uint8).tobytes()
            (folder / f"images/{part}-{kind}-idx{len(shape)}-ubyte").write_bytes(header + content)


def sharing_gpus(ranks):
    """Each rank's environment. NCCL lets ranks share a GPU if it takes them for different hosts."""
    if not 0 < torch.cuda.device_count() < ranks:
        return lambda rank: {}
    return lambda rank: {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def waits(project, job, ranks, micro_batches, env=None):
    """Trains. For each line that waits for the device on rank 0, how often it does so in an update."""
    counting = ["+hooks.waits._target_=waits.Waits", "log.every=1", "eval.every=100", "checkpoint.every=100"]
    sizes = [f"batch_size={4 * ranks}", f"micro_batch_size={4 // micro_batches}"]
    command = ["train", "run.dir=out", *job, *sizes, *counting]
    for each in project.start_ranks(ranks, *command, env=env, env_of=sharing_gpus(ranks)):
        each.wait()
    return json.loads((project / "out/waits_0.json").read_text())
