"""Which failures are worth another attempt, and which of those are the node's fault."""

import errno
import os

import pytest
import torch
import torch.distributed as dist

from onward import Data
from onward.errors import RunError
from support import record
from support.project import mine
from support.training import Calls, fit

ADVICE = "\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
NCCL = "NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.27.3\nncclSystemError: System call"
NCCL_CUDA = "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error, NCCL version 2.27.3\nLast error:\n"
GLOO = "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:534]"


def disk(number):
    return OSError(number, os.strerror(number), "shard.bin")


def chained(error, **links):
    for name, value in links.items():
        setattr(error, name, value)
    return error


@pytest.mark.parametrize(
    ("error", "transient", "bad_host"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error encountered" + ADVICE), True, "node7"),
        (
            RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable" + ADVICE),
            True,
            "node7",
        ),
        (dist.DistBackendError(NCCL), True, "node7"),
        (torch.AcceleratorError("CUDA error: unspecified launch failure" + ADVICE), True, None),
        (torch.AcceleratorError("CUDA error: the launch timed out and was terminated" + ADVICE), True, None),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), False, None),
        (dist.DistBackendError("Cuda failure 214 'uncorrectable ECC error encountered'"), True, "node7"),
        (disk(errno.EIO), True, None),
        (disk(errno.ESTALE), True, None),
        (OSError(errno.ESTALE, "in a library's own words"), True, None),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. "), True, None),
        (RuntimeError("DataLoader worker (pid 7) exited unexpectedly with exit code 3."), False, None),
        (RuntimeError(f"{GLOO} Read error [192.0.2.2]:5: No route to host"), True, None),
        (RuntimeError(f"{GLOO} op.preamble.length <= op.nbytes. 8 vs 4"), False, None),
        (RuntimeError("The label server: Connection timed out"), False, None),
        (chained(KeyError("shard 3"), __cause__=disk(errno.EIO)), True, None),
        (chained(KeyError("a bug in a handler"), __context__=disk(errno.EIO)), False, None),
        (RuntimeError("CUDA error: device-side assert triggered" + ADVICE), False, None),
        (dist.DistBackendError(NCCL + "\nCuda failure 'device-side assert triggered'"), False, None),
        (disk(errno.ENOENT), False, None),
        (ValueError("no label for 'ECC error'"), False, None),
        (SystemExit(3), False, None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_only_the_machines_faults_are_transient(monkeypatch, error, transient, bad_host):
    def fail(trainer):
        raise error

    monkeypatch.setenv("SLURMD_NODENAME", "node7")
    with pytest.raises(type(error)):
        fit("run", hooks=[Calls(after_step=fail)])
    attempt = record("run")["attempts"][0]
    assert (attempt["status"], attempt["transient"], attempt["bad_host"]) == ("failed", transient, bad_host)
    if bad_host:
        assert attempt["error"].splitlines()[-1] == f"Rank 0 on node7 failed: {str(error).splitlines()[0]}"


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: out of memory" + ADVICE),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        dist.DistBackendError(NCCL_CUDA + "Cuda failure 2 'out of memory'"),
        dist.DistBackendError(NCCL_CUDA + "Failed to CUDA calloc 10485760 bytes"),
    ],
    ids=lambda error: str(error)[-30:],
)
def test_a_librarys_want_of_memory_halves_the_micro_batches_or_names_the_cure(error):
    def task(model, batch):
        if len(batch["x"]) > 2:
            raise error
        return mine.task(model, batch)

    fit("auto", task=task, batch_size=8, micro_batch_size="auto")
    assert [each["size"] for each in record("auto")["shrinks"] if each["phase"] == "training"] == [4, 2]
    with pytest.raises(RunError, match=r"Out of memory.*Lower micro_batch_size"):
        fit("fixed", task=task, batch_size=8, micro_batch_size=8)


class Stale(mine.Points):
    error = None

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            raise self.error
        return super().__getitem__(index)


@pytest.mark.parametrize("error", [disk(errno.ESTALE), OSError(errno.EIO, "Stale, in other words")])
def test_a_loader_workers_disk_error_is_transient(monkeypatch, error):
    monkeypatch.setattr(Stale, "error", error)
    with pytest.raises(OSError, match="Stale"):
        fit("run", data=Data(Stale(8)), workers=1)
    assert record("run")["attempts"][0]["transient"]
