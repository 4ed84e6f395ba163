"""Any state comes back from a checkpoint's files as it went in."""

import tempfile
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from onward.checkpoint import tensor_files, writer
from onward.checkpoint.reader import CheckpointReader
from onward.parallel import ranks
from onward.parallel.mesh import Mesh
from onward.run.checkpoints import Checkpoint

Pair = namedtuple("Pair", "first second")
DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16, torch.float32]
DTYPES += [torch.float64, torch.complex64, torch.complex128]
VIEWS = [
    lambda tensor: tensor,
    lambda tensor: tensor.permute(list(reversed(range(tensor.dim())))),
    lambda tensor: tensor[1::2] if tensor.dim() else tensor,
    lambda tensor: tensor.expand(2, *tensor.shape),
    lambda tensor: tensor.conj(),
    lambda tensor: tensor.to_sparse() if tensor.dim() else tensor,
    lambda tensor: tensor.to_sparse_csr() if tensor.dim() == 2 else tensor,
]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    dtype = draw(st.sampled_from(DTYPES))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    values = torch.randn(shape, generator=generator, dtype=dtype if dtype.is_complex else None) * 9
    return draw(st.sampled_from(VIEWS))(values.to(dtype))


keys = st.sampled_from(["$", "key", "a/b", "a", "0", ""]) | st.text(max_size=3) | st.integers() | st.none()
keys |= st.tuples(keys, keys)
numpy = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
leaves = st.one_of(
    keys,
    st.booleans(),
    st.floats(),
    st.binary(max_size=4),
    st.sampled_from([*DTYPES, Path("a/b"), np.float32(0.1), np.float64(0.1), np.int8(-3)]),
    st.sets(keys, max_size=3),
    st.frozensets(keys, max_size=3),
    numpy,
    tensors(),
)


def containers(inner):
    items = st.lists(inner, max_size=3)
    mappings = st.dictionaries(keys, inner, max_size=3)
    return st.one_of(
        items,
        items.map(tuple),
        st.builds(deque, items, st.none() | st.integers(3, 5)),
        st.builds(Pair, inner, inner),
        mappings,
        mappings.map(OrderedDict),
        mappings.map(Counter),
        mappings.map(lambda values: defaultdict(list, values)),
    )


def described(value):
    """Plain data that is equal only for values of the same type, order and bits."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        dense = value.to_dense().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        return value.layout, value.dtype, value.shape, repr(dense.tolist())
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return kind, getattr(value, "default_factory", None), [described(item) for item in value.items()]
    if isinstance(value, list | tuple | deque):
        return kind, getattr(value, "maxlen", None), [described(item) for item in value]
    return kind, value if isinstance(value, set | frozenset) else repr(value)


def through_files(state):
    contents = writer.encode({"hooks.a": lambda: state}, Mesh(ranks.join()))
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for name, table in contents.tensors.items():
            tensor_files.write(Path(folder, name), {key: each.contiguous() for key, each in table.items()})
        for name, text in contents.texts.items():
            Path(folder, name).write_text(text)
        files = {name: {} for name in contents.texts}
        with CheckpointReader(
            Checkpoint(Path(folder), 0, 1, 0, "val/loss", "min", None, False, files)
        ) as reader:
            return reader.state("hooks.a")


@settings(
    max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(st.recursive(leaves, containers, max_leaves=8))
def test_state_comes_back_with_its_types_order_and_bits(state):
    assert described(through_files(state)) == described(state)


def test_a_permuted_tensor_keeps_its_layout():
    tensor = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert through_files(tensor).stride() == tensor.stride()
