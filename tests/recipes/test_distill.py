import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from onward import InputError
from onward.recipes.distill import Distill
from onward.recipes.huggingface import causal_lm
from onward.recipes.lm.chat import chat
from support import assert_same, curves, saved_steps, wait_for, weights
from support.chats import TEMPLATE, byte_tokenizer, save_chat_model, tiny_model, turns, write_chats
from support.layers import Largest
from support.training import fit, pause_at, paused

pytest.importorskip("peft", reason="needs the hf extra")

CHATS = [turns(f"q{n}", "yes" + "!" * (n % 3)) for n in range(12)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def teacher():
    return save_chat_model(Path("teacher").absolute(), hidden_size=32, attention_dropout=0.5)


def train(run, tiny, teacher, *hooks, duration=2, model=None, **options):
    data = chat(write_chats(Path("chats.jsonl"), CHATS), tiny, context=32, val_fraction=0)
    task = Distill(teacher, sample_tokens=0, **options)
    settings = {"optimizer": {"_target_": "torch.optim.SGD"}, "scheduler": "constant", "clip_norm": None}
    return fit(
        run,
        model or causal_lm(tiny),
        data,
        task,
        hooks,
        duration=duration,
        batch_size=len(data.train),
        **settings,
    )


@pytest.mark.parametrize("kind", ["llama", "mamba", "spare rows"])
def test_the_loss_and_update_are_those_of_whole_logits_and_one_chat_at_a_time(tiny, kind):
    other = tiny_model("mamba") if kind == "mamba" else tiny_model(vocab_size=264 if kind == "llama" else 272)
    other.save_pretrained("teacher")
    byte_tokenizer().save_pretrained("teacher")
    trainer = train("run", tiny, "teacher", duration=1, softening=2, chunk=5)
    student, total, entropy, count = causal_lm(tiny), 0, 0, 0
    for inputs, targets, _ in trainer.data.train.unpacked():
        ours, theirs = (each(inputs[None]).logits[0, targets >= 0, :264] for each in (student, other.eval()))
        wanted = (theirs.detach() / 2).softmax(-1)
        total += 4 * (wanted * (wanted / (ours / 2).softmax(-1)).log()).sum()
        entropy += F.cross_entropy(ours, targets[targets >= 0], reduction="sum").item()
        count += len(ours)
    (total / count).backward()
    assert curves("run")["train/loss"][1] == pytest.approx(total.item() / count, rel=1e-5)
    assert curves("run")["train/cross_entropy"][1] == pytest.approx(entropy / count, rel=1e-5)
    for name, each in student.named_parameters():
        torch.testing.assert_close(trainer.model.get_parameter(name), each - 1e-2 * each.grad)


def test_no_whole_set_of_logits_exists(tiny):
    save_chat_model("teacher", initializer_range=0.5)
    model, task = causal_lm(tiny), Distill("teacher", chunk=5)
    batch = torch.randint(264, (2, 3, 12)).unbind()
    task(model, batch)
    with Largest() as largest:
        task(model, batch).total.backward()
    assert largest.rows == 5


def test_a_teacher_that_does_not_fit_is_refused(tiny, teacher):
    byte_tokenizer(TEMPLATE + "<|more|>").save_pretrained(teacher)
    tiny_model(vocab_size=300).save_pretrained("bare")
    for name, message in (
        (teacher, "another vocabulary"),
        ("bare", "another vocabulary"),
        ("./a/b", "cannot be"),
    ):
        with pytest.raises(InputError, match=f"task.teacher={name} (has )?{message}"):
            train(f"run_{len(name)}", tiny, name)


def test_a_resume_needs_the_same_teacher(tiny, teacher):
    train("unbroken", tiny, teacher, pause_at())
    with paused():
        train("paused", tiny, teacher, pause_at(1))
    shutil.move(teacher, "kept")
    save_chat_model(teacher)
    with pytest.raises(InputError, match="has other weights"):
        train("paused", tiny, teacher, pause_at(1))
    shutil.copytree("kept", teacher, dirs_exist_ok=True)
    train("paused", tiny, teacher, pause_at(1))
    assert_same("paused", "unbroken")


QUIET = ["task.sample_tokens=0", "log.every=1", "mlflow.live=false", "device=cpu"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_sweep_of_gpts_learns_from_a_sweep_s_winner(project):
    (project / "a.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 40)
    (project / "b.txt").write_text("THE QUICK BROWN FOX JUMPS OVER THE LAZY DOG\n" * 40)
    small = ["data.path=a.txt", "data.context=16", "model.layers=1", "model.width=32", "duration=60", *QUIET]
    project.onward("train", "-m", *small, "lr=1e-6,1e-2", "run.name=big")
    taught = [*small, "task=distill", "task.teacher=runs/big/sweep_0", "lr=1e-2", "seed=1"]
    project.onward("train", "-m", *taught, "task.softening=1,2", "run.name=small")
    for run in sorted(project.path.glob("runs/small/sweep_0/run_*")):
        logged = curves(run)
        assert logged["val/cross_entropy"][60] < logged["train/cross_entropy"][1] / 2
    assert "another vocabulary" in project.onward("train", *taught, "data.path=b.txt", code=2).text
    scores = json.loads(project.onward("eval", run, "--split", "val", "--json").out)
    assert scores["val/loss"] == min(logged["val/loss"].values())
    shutil.rmtree(project / "runs/big")
    project.onward("predict", run, "rows.jsonl", "task.predict_tokens=2")
    assert "text" in (project / "rows.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (2, "strategy=ddp"),
        (2, "strategy=fsdp memory.blocks=[*.layers.?] model.lora_rank=2"),
        (1, "compile=true"),
    ],
)
def test_it_trains_as_on_one_plain_rank_and_through_a_kill(project, tiny, teacher, ranks, words):
    path = write_chats(Path("chats.jsonl").absolute(), CHATS * 3)
    job = [
        "train",
        "experiment=finetune_chat",
        "task=distill",
        f"task.teacher={teacher}",
        f"model.name={tiny}",
    ]
    job += [f"data.path={path}", "data.context=32", "lr=1e-2", "duration=8", "checkpoint.every=2", *QUIET]
    project.onward(*job, *[word for word in words.split() if word.startswith("model.")], "run.dir=one")

    def start(run):
        given = [*job, *words.split(), f"run.dir={run}"]
        return project.start_ranks(ranks, *given) if ranks > 1 else [project.start(*given)]

    for each in start("ours"):
        each.wait()
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert curves(project / "ours")[name] == pytest.approx(curves(project / "one")[name], rel=1e-3)
    started = start("killed")
    wait_for(lambda: saved_steps(project / "killed"))
    for each in started:
        each.process.kill()
    assert started[0].wait(None).code == -signal.SIGKILL
    for each in start("killed"):
        each.wait()
    torch.testing.assert_close(weights(project / "killed"), weights(project / "ours"), rtol=0, atol=0)
    assert curves(project / "killed") == curves(project / "ours")
