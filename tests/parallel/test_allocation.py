"""An attempt trains on what was asked for, in the precision that the run has had."""

import pytest
import torch

from onward import InputError
from onward.parallel.allocation import NodeError, RankDevice, agree, kept_precision
from onward.run.writer import new_attempt
from support import record
from support.training import fit

without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")


@without_cuda
@pytest.mark.parametrize(
    ("built", "error", "bad_host"), [(True, NodeError, "node7"), (False, InputError, None)]
)
def test_a_job_with_gpus_does_not_fall_back_to_the_cpu(monkeypatch, built, error, bad_host):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    monkeypatch.setenv("SLURMD_NODENAME", "node7")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    with pytest.raises(error, match="The job has GPUs"):
        fit("auto", device="auto")
    attempt = record("auto")["attempts"][0]
    assert (attempt["transient"], attempt["bad_host"]) == (built, bad_host)
    fit("cpu", device="cpu", duration=1)
    assert record("cpu")["attempts"][0]["precision"] == "fp32"


def test_auto_keeps_its_first_choice_among_gpus():
    def trained(precision):
        return [new_attempt(0, device="cuda (A)", precision=precision), new_attempt(4)]

    assert kept_precision("cuda", "bf16", []) == "bf16"
    assert kept_precision("cuda", "bf16", trained(None)) == "bf16"  # a run from before it was recorded
    assert kept_precision("cuda", "bf16", trained("fp16")) == "fp16"
    assert kept_precision("cpu", "fp32", trained("bf16")) == "fp32"
    with pytest.raises(NodeError, match="precision=fp16"):
        kept_precision("cuda", "fp16", trained("bf16"))


def test_ranks_need_a_gpu_each_and_share_one_precision():
    first = RankDevice("a", "GPU-1", "bf16")
    assert agree([first, RankDevice("b", "GPU-2", "fp16")], nccl=True) == "fp16"
    assert agree([first, first], nccl=False) == "bf16"
    assert agree([RankDevice("a", None, "fp32")] * 2, nccl=True) == "fp32"
    with pytest.raises(InputError, match="Ranks 0 and 2 would share a GPU on a"):
        agree([first, RankDevice("a", "GPU-2", "bf16"), first], nccl=True)
    with pytest.raises(InputError, match="rank 1 on b"):
        agree([first, RankDevice("b", None, "fp32")], nccl=True)
