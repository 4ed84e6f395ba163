"""`onward resume`, and the commands that read a run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from support import assert_same, curves, record, saved_steps, weights
from support.project import mine

PAUSE = "hooks.trouble.at.step6=TERM"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_train_refuses_a_changed_config_and_resume_applies_it(project):
    words = [PAUSE, "scheduler=constant", "checkpoint.keep_last=null"]
    project.train("run", *words, code=143)
    before = contents(project / "run")
    refusal = project.train("run", *words, "optimizer.betas=[0.9,0.5]", code=2)
    assert "- optimizer.betas[1]: 0.999" in refusal.out and "+ optimizer.betas[1]: 0.5" in refusal.out
    assert "onward resume" in refusal.err and contents(project / "run") == before
    assert "Did you mean lr" in project.onward("resume", "run", "lrr=1", code=2).err
    assert "does not fit" in project.onward("resume", "run", "model.width=4", code=2).err
    assert (project / "run/config.yaml").read_bytes() == before[project / "run/config.yaml"]
    assert record(project / "run")["status"] == "paused"
    project.onward("resume", "run", "lr=0", "batch_size=2")
    assert list(curves(project / "run")["lr/default"].values()) == [0.01] * 3 + [0] * 3
    assert record(project / "run")["config_history"][0]["changes"] == {"lr": [0.01, 0], "batch_size": [6, 2]}
    torch.testing.assert_close(weights(project / "run"), weights(project / "run", 6), rtol=0, atol=0)
    assert "already finished" in project.onward("resume", "run").out


def test_a_new_duration_reshapes_the_rest_of_a_schedule_and_references_follow(project):
    words = ["scheduler._target_=torch.optim.lr_scheduler.OneCycleLR", "scheduler.max_lr=${lr}"]
    project.train("run", *words, "duration=6")
    project.onward("resume", "run", "duration=20", "lr=0.1")
    project.train("long", *words, "duration=20", "lr=0.1")
    ours, theirs = (curves(project / run)["lr/default"] for run in ("run", "long"))
    assert [ours[step] == theirs[step] for step in ours] == [False] * 3 + [True] * 7


def test_a_group_chosen_on_resume_takes_effect(project):
    project.train("run", PAUSE, code=143)
    result = project.onward("resume", "run", "optimizer=sgd", "scheduler=constant", "hooks=[ema]")
    assert "now SGD" in result.err and "hooks.ema" in result.err
    assert curves(project / "run")["lr/default"][12] == 0.01


def test_an_override_that_changes_journalled_steps_is_noted_for_the_mirror(project):
    project.train("run", "hooks.trouble.at={step7:raise,step11:raise}", "checkpoint.keep_best=0", code=1)
    project.onward("resume", "run", "checkpoint.keep_last=5", code=1)
    assert record(project / "run")["rewrites"] == []
    project.onward("resume", "run", "lr=0.5")
    assert record(project / "run")["rewrites"] == [8]


def test_changed_data_is_refused_unless_it_is_named(project):
    (project / "seed.txt").write_text("1")
    project.train("run", PAUSE, "data.path=seed.txt", code=143)
    (project / "seed.txt").write_text("2")
    assert "data has changed" in project.onward("resume", "run", code=2).err
    (project / "seed.txt").rename(project / "new.txt")
    project.onward("resume", "run", "data.path=new.txt")


def test_a_fork_branches_and_leaves_the_original_alone(project):
    project.train("run", "checkpoint.keep_last=null")
    before = contents(project / "run")
    project.onward("resume", "run", "--fork", "same", "--checkpoint", "4")
    project.onward("resume", "run", "lr=0.5", "--fork", "other", "--checkpoint", "8")
    assert "4, 5, 8" in project.onward("resume", "run", "--fork", "none", "--checkpoint", "3", code=2).err
    project.onward("resume", "run", "--fork", "none", "model.width=3", code=2)
    project.onward("resume", "run", "--fork", "same", code=2)
    assert contents(project / "run") == before and not (project / "none").exists()
    assert_same(project / "same", project / "run")
    ours, theirs = (curves(project / run)["train/loss"] for run in ("other", "run"))
    assert [ours[step] == theirs[step] for step in ours] == [True] * 4 + [False] * 2
    assert len({record(project / run)["id"] for run in ("run", "same", "other")}) == 3


def test_export_and_eval_give_what_training_saw(project):
    project.train("run", "hooks=[ema]", "checkpoint.keep_last=null", "data.val=7")
    before, logged = contents(project / "run"), curves(project / "run")["val/loss"]
    for choice, step in [
        ([], 12),
        (["--checkpoint", "best"], min(logged, key=logged.get)),
        (["--checkpoint", "5"], 5),
    ]:
        found = json.loads(project.onward("eval", "run", "--json", *choice).out)
        assert (found["step"], found["val/loss"]) == (step, logged[step])
    assert json.loads(project.onward("eval", "run", "data.val=3", "--json").out)["val/index"] == 1
    project.onward("export", "run", "plain.safetensors", "--no-ema")
    project.onward("export", "run", "out/ema.safetensors", "--ema")
    torch.testing.assert_close(
        load_file(project / "plain.safetensors"), weights(project / "run"), rtol=0, atol=0
    )
    model, points = mine.Net().eval(), mine.Points(7, 1)
    model.load_state_dict(load_file(project / "out/ema.safetensors"))
    assert (model(points.x) - points.y)[points.mask].square().mean().item() == pytest.approx(logged[12])
    assert "no tokenizer" in project.onward("sample", "run", code=2).err
    assert contents(project / "run") == before


@pytest.mark.parametrize(
    "words", [["resume"], ["eval"], ["sample"], ["logs"], ["stop"], ["export", "x.safetensors"]]
)
def test_a_path_that_is_not_a_run_is_refused(project, words):
    result = project.onward(words[0], "conf", *words[1:], code=2)
    assert len(result.err.splitlines()) == 1 and "conf" in result.err


def test_a_run_of_format_version_1_opens_and_resumes(project):
    """It was paused on two ranks under FSDP, and lies beside an unbroken run's results. Never regenerate it."""
    fixture = Path(__file__).parent / "format_1"
    shutil.copytree(fixture, project.path, symlinks=True, dirs_exist_ok=True)
    assert json.loads(project.onward("status", "run", "--json").out)[0]["step"] == 5
    project.onward("resume", "run")
    project.onward("export", "run", "resumed.safetensors", "--checkpoint", "latest")
    torch.testing.assert_close(
        load_file(project / "resumed.safetensors"), load_file(fixture / "ema.safetensors"), rtol=0, atol=1e-5
    )
    expected = yaml.safe_load((fixture / "losses.yaml").read_text())
    assert curves(project / "run")["train/loss"] == pytest.approx(expected, abs=1e-5)
    assert saved_steps(project / "run")[-1] == 12


def test_other_settings_change_without_losing_the_plateau_the_split_or_the_threads(project):
    (project / "drawn.py").write_text(
        "import torch, mine, onward\n"
        "def data():\n"
        "    points = mine.Points(22, seed=int(torch.randint(99, ())) + torch.get_num_threads())\n"
        "    return onward.Data(points, points)\n"
    )
    words = [
        "data._target_=drawn.data",
        "scheduler=plateau",
        "scheduler.patience=0",
        "eval.every=1",
        "eval.mode=max",
    ]
    project.train("run", *words, PAUSE, code=143)
    result = project.onward("resume", "run", "seed=5", "optimizer.amsgrad=true", env={"OMP_NUM_THREADS": "2"})
    rates = curves(project / "run")["lr/default"]
    assert "AdamW with amsgrad" in result.err and rates[8] < rates[6] < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["AdamW", "Adafactor"])
def test_optimizer_state_follows_the_weights_to_another_precision(project, optimizer):
    (project / "conf/optimizer").mkdir(exist_ok=True)
    (project / "conf/optimizer/own.yaml").write_text(f"_target_: torch.optim.{optimizer}\n")
    words = ["optimizer=own", "model.dropout=0"]
    project.train("unbroken", *words)
    project.train("run", *words, PAUSE, code=143)
    project.onward("resume", "run", "precision=fp64")
    expected = curves(project / "unbroken")["train/loss"]
    assert curves(project / "run")["train/loss"] == pytest.approx(expected, abs=1e-5)


def test_what_an_optimizer_keeps_in_its_groups_outlives_a_change_of_settings(project):
    (project / "counting.py").write_text(
        "import torch\n"
        "class Counting(torch.optim.Optimizer):\n"
        "    def __init__(self, params, lr, by=1):\n"
        "        super().__init__(params, {'lr': lr, 'count': 0, 'stride': by})\n"
        "    def step(self):\n"
        "        self.param_groups[0]['count'] += self.param_groups[0]['stride']\n"
        "        print('count', self.param_groups[0]['count'])\n"
    )
    (project / "conf/optimizer").mkdir(exist_ok=True)
    (project / "conf/optimizer/own.yaml").write_text("_target_: counting.Counting\n")
    project.train("run", "optimizer=own", "duration=4")
    assert "count 104\n" in project.onward("resume", "run", "duration=5", "lr=0.1", "optimizer.by=100").out


def test_a_component_added_on_resume_joins_its_schedule_where_the_run_stands(project):
    component = "components.head={match:head.*,scheduler:linear,start_after:2}"
    project.train("from_the_start", component)
    project.train("run", PAUSE, code=143)
    project.onward("resume", "run", component)
    assert curves(project / "run")["lr/head"][10] == curves(project / "from_the_start")["lr/head"][10]


def test_only_a_changed_hook_prepares_the_model_again(project):
    (project / "preparing.py").write_text(
        "import onward\n"
        "class Head(onward.Hook):\n"
        "    def __init__(self, value):\n"
        "        self.value = value\n"
        "    def before_fit(self, trainer):\n"
        "        trainer.model.head.bias.data.fill_(self.value)\n"
    )
    project.train("run", "hooks=[ema]", "hooks.head={_target_:preparing.Head,value:0}")
    trained = weights(project / "run")["head.bias"]
    project.onward("resume", "run", "hooks.ema.decay=0.5")
    assert weights(project / "run")["head.bias"].equal(trained) and trained.any()
    project.onward("resume", "run", "hooks.head.value=50", "duration=13")
    assert weights(project / "run")["head.bias"].tolist() == pytest.approx([50] * 3, abs=0.1)


def test_eval_obeys_a_setting_that_the_model_keeps_in_a_buffer(project):
    (project / "scaled.py").write_text(
        "import mine, torch\n"
        "def net(scale):\n"
        "    model = mine.Net()\n"
        "    model.register_buffer('scale', torch.tensor(scale), persistent=False)\n"
        "    model.register_forward_hook(lambda model, _, output: output * model.scale)\n"
        "    return model\n"
    )
    (project / "conf/model/scaled.yaml").write_text("_target_: scaled.net\nscale: 1\n")
    project.train("run", "model=scaled")
    losses = [
        json.loads(project.onward("eval", "run", "--json", "--checkpoint=12", f"model.scale={n}").out)[
            "val/loss"
        ]
        for n in (1, 100)
    ]
    assert losses[0] == curves(project / "run")["val/loss"][12] < losses[1] / 100


def test_a_stream_that_is_replayed_keeps_its_batch_size(project):
    project.train("run", "data.kind=stream", PAUSE, code=143)
    assert "Keep batch_size=6" in project.onward("resume", "run", "batch_size=3", code=2).err
