"""How a batch reaches the device, for which fp64 takes a GPU's path, and what `fit` leaves of torch's flags."""

import dataclasses
import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from onward import Data
from onward.backend.compat import tf32
from onward.backend.tensors import map_tensors
from support.training import Calls, fit

X = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
EDGES = torch.tensor([3, 0, 1])


def seen_by_the_task(batch, precision="fp64"):
    seen = []

    def task(model, given):
        seen.append(given)
        return model.weight.sum()

    data = Data(range(4), collate=lambda rows: batch)
    fit("run", nn.Linear(1, 1), data, task, precision=precision, duration=1)
    return seen[-1]


class Graph:
    """Its `to` would cast the edges too, if it were given a dtype."""

    def __init__(self, x, edges, device=None):
        self.x, self.edges, self.device = x, edges, device

    def to(self, *args, **kwargs):
        return Graph(self.x.to(*args, **kwargs), self.edges.to(*args, **kwargs), args[0])


class InPlace:
    __slots__ = ("device", "edges", "itself", "unset", "x")

    def __init__(self, x, edges):
        self.x, self.edges, self.itself = x, edges, self

    def to(self, device):
        self.device = device


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    edges: torch.Tensor
    device: torch.device | None = None

    def to(self, device):
        return dataclasses.replace(self, device=device)


@pytest.mark.parametrize(("precision", "dtype"), [("fp64", torch.float64), ("fp32", torch.float32)])
@pytest.mark.parametrize("kind", [Graph, InPlace, Record])
def test_an_object_moves_itself_and_only_its_floats_are_cast(kind, precision, dtype):
    original = kind(X, EDGES)
    (moved,) = seen_by_the_task({"graphs": [original]}, precision)["graphs"]
    assert moved.device == torch.device("cpu") and original.x is X
    torch.testing.assert_close((moved.x, moved.edges), (X.to(dtype), EDGES), rtol=0, atol=0)


def test_every_float_and_complex_number_of_a_batch_is_cast():
    packed = pack_sequence([X[:2], X], enforce_sorted=False)
    batch = [packed, pack_sequence([EDGES]), SimpleNamespace(z=X.cfloat(), to="someone"), X.to_sparse()]
    floats, tokens, named, sparse = seen_by_the_task(batch)
    torch.testing.assert_close(tuple(floats), tuple(packed.double()), rtol=0, atol=0)
    assert (tokens.data.dtype, named.z.dtype, sparse.dtype) == (torch.int64, torch.complex128, torch.float64)


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    packed = map_tensors(pack_sequence([X[:2], X], enforce_sorted=False), lambda tensor: tensor.to("meta"))
    assert [each.device.type for each in packed] == ["meta", "cpu", "meta", "meta"]


def test_a_batch_that_needs_no_change_is_not_rebuilt():
    batch = {"rows": [X, "text"]}
    assert seen_by_the_task(batch, "fp32") is batch


BY_BACKEND = torch.__version__ >= "2.9"


def flags():
    backends = torch.backends
    return (
        torch.get_deterministic_debug_mode(),
        torch.utils.deterministic.fill_uninitialized_memory,
        backends.cudnn.benchmark,
        backends.cuda.cudnn_sdp_enabled(),
        [each.matmul.fp32_precision for each in (backends.cuda, backends.mkldnn) if BY_BACKEND],
        torch.get_num_threads(),
        {name: value for name, value in os.environ.items() if not name.startswith("TORCHINDUCTOR")},
    )


@pytest.fixture
def _flags_put_back():
    yield
    if BY_BACKEND:
        torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.cudnn.benchmark = False


@pytest.mark.usefixtures("_flags_put_back")
@pytest.mark.parametrize(("deterministic", "matmul"), [(True, "none"), (False, "tf32")])
def test_fit_leaves_torchs_flags_as_it_found_them(deterministic, matmul):
    if BY_BACKEND:
        torch.backends.cuda.matmul.fp32_precision = matmul
    torch.backends.cudnn.benchmark = deterministic
    torch.utils.deterministic.fill_uninitialized_memory = True
    before = flags()
    fit("run", duration=1, deterministic=deterministic)
    assert flags() == before
    with pytest.raises(ZeroDivisionError):
        fit("failing", hooks=[Calls(after_step=lambda trainer: 1 / 0)], deterministic=deterministic)
    with tf32():
        assert torch.get_float32_matmul_precision() == "high"
    assert flags() == before
