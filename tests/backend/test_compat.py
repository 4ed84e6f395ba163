"""What an older torch cannot do is refused in a line. `make test-oldest` runs these where they bite."""

from functools import partial

import pytest
import torch

from onward import InputError
from support import weights
from support.training import Calls, fit, net

TASKS = """
import os, mine
from onward import Loss

def skipping(model, batch):
    loss = mine.task(model, batch)
    return None if model.training and 3 in batch["index"] else loss

def uneven(model, batch):
    loss = mine.task(model, batch)
    extra = model.spare(batch["x"][:, :2]).sum() if os.environ["RANK"] == "1" else 0
    return Loss(loss.total + extra, loss.count)
"""


def test_muon_trains_or_names_the_torch_that_has_it():
    if torch.__version__ >= "2.9":
        assert fit("run", optimizer="muon", duration=1).state.step == 1
    else:
        with pytest.raises(InputError, match=r"needs torch 2\.9"):
            fit("run", optimizer="muon")


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="this torch can; see test_ranks.py")
@pytest.mark.parametrize(
    ("task", "words"), [("skipping", "cannot skip a batch"), ("uneven", "same parameters")]
)
def test_older_fsdp_refuses_what_it_would_get_wrong(project, task, words):
    (project / "more.py").write_text(TASKS)
    job = ["strategy=fsdp", "memory.blocks=blocks.*", f"task._target_=more.{task}"]
    text = "".join(each.text for each in project.ranks(2, "run", *job, code=2))
    assert words in text and "install torch 2.13" in text and "Traceback" not in text


@pytest.mark.slow
def test_a_compiled_run_trains_a_layer_once_it_is_unfrozen(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    for run, compiled in {"plain": False, "compiled": True}.items():
        model = net(dropout=0)
        model.stem.requires_grad_(False)
        hook = Calls(after_step=lambda trainer: trainer.model.stem.requires_grad_(trainer.state.step > 2))
        fit(run, model, hooks=[hook], compile=compiled, duration=5, batch_size=2)
    torch.testing.assert_close(weights("compiled"), weights("plain"))
