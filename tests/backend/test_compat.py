"""Each private part of torch still does what Onward counts on, and what an older torch cannot do is refused.

`make test-oldest` runs the latter where they bite.
"""

import importlib
import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from onward import Data, InputError, Loss
from onward.backend import compat
from onward.backend.tensors import plain_key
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


def test_the_leaves_of_a_nested_batch_are_found_and_replaced():
    batch = {"a": ["x", "y"], "b": (1, {"c": 2})}
    assert compat.leaves(batch) == ["x", "y", 1, 2]
    doubled = compat.map_leaves(lambda each: each * 2, batch, is_leaf=lambda each: isinstance(each, list))
    assert doubled == {"a": ["x", "y", "x", "y"], "b": (2, {"c": 4})}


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


def test_the_base_classes_cover_every_convolution_and_running_norm():
    assert all(issubclass(each, compat.Convolution) for each in (nn.Conv1d, nn.Conv3d, nn.ConvTranspose2d))
    assert all(issubclass(each, compat.RunningNorm) for each in (nn.SyncBatchNorm, nn.InstanceNorm2d))
    assert not issubclass(nn.LayerNorm, compat.RunningNorm)


def test_a_hook_that_is_taken_from_its_table_is_not_called():
    weight = torch.ones((), requires_grad=True)
    assert not compat.gradient_hooks(weight)
    weight.register_hook(lambda gradient: gradient * 2)
    compat.gradient_hooks(weight).clear()
    weight.backward()
    assert weight.grad == 1


def test_a_layer_computes_with_what_is_in_its_table_of_parameters():
    layer = nn.Linear(1, 1, bias=False)
    compat.parameter_table(layer)["weight"] = torch.tensor([[3.0]])
    assert layer(torch.ones(1)) == 3


def test_an_empty_buffer_has_a_name():
    module = nn.Module()
    module.register_buffer("cache", None)
    assert compat.buffer_names(module) == {"cache"}


def test_lists_of_tensors_are_multiplied_and_measured():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor(1.0)]
    compat.multiply_each(tensors, 2)
    assert [each.item() for each in compat.norm_of_each(tensors)] == [10, 2]


def test_a_change_in_place_raises_the_version():
    tensor = torch.zeros(1)
    before = compat.version(tensor)
    assert compat.version(tensor.add_(1)) > before


def test_a_sparse_tensor_gives_its_repeated_entries_apart():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [each.tolist() for each in compat.sparse_parts(tensor)] == [[[1, 1]], [2, 3]]


def test_a_wrapper_is_made_with_no_memory():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    made = compat.make_wrapper(Wrapper, [2, 3], strides=[1, 2], dtype=torch.float64)
    assert (type(made), made.stride(), made.dtype, made.data_ptr()) == (Wrapper, (1, 2), torch.float64, 0)


def test_a_backward_pass_tells_its_node():
    seen = []
    loss = torch.ones((), requires_grad=True).exp()
    loss.grad_fn.register_prehook(lambda _: seen.append(compat.running_backward_node().name()))
    loss.backward()
    assert seen == ["ExpBackward0"] and compat.running_backward_node() is None


def test_saving_goes_through_the_file_writer(monkeypatch):
    monkeypatch.setattr(torch._C, "PyTorchFileWriter", torch._C.PyTorchFileWriter)  # to put it back
    compat.replace_file_writer(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.save(1, "number.pt")


def test_a_destroyed_library_leaves_no_kernel():
    library = torch.library.Library("aten", "IMPL")
    library.impl("trace", lambda tensor: torch.tensor(-1.0), "BackendSelect")
    assert torch.ones(2, 2).trace() == -1
    compat.destroy_library(library)
    assert torch.ones(2, 2).trace() == 2


def test_a_compiled_modules_keys_are_made_plain():
    model = nn.Sequential(torch.compile(nn.Linear(1, 1), backend="eager"))
    assert list(map(plain_key, model.state_dict())) == ["0.weight", "0.bias"]


def test_the_compiler_tells_when_it_works_and_leaves_alone_what_is_only_for_inlining():
    seen = []

    def backend(graph, inputs):
        seen.append(compat.is_being_compiled())
        return graph

    def layer(x):
        return x + 1

    compat.compile_only_inline(layer)
    torch.compile(layer, backend=backend)(torch.ones(1))
    assert seen == []
    torch.compile(lambda x: layer(x), backend=backend)(torch.ones(1))
    assert seen == [True] and not compat.is_being_compiled()


@pytest.mark.slow
@pytest.mark.needs_torch("2.13")
def test_inductor_has_a_deterministic_mode():
    from torch._inductor import config

    for wanted in (True, False):
        with compat.compiling_deterministically(wanted):
            assert config.deterministic is wanted


@pytest.mark.slow
@pytest.mark.needs_torch("2.13")
def test_inductor_counts_a_new_graph_and_only_then_precompiles_headers(tmp_path, monkeypatch):
    from torch._inductor import codecache

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    assert compat.compiler_cache() == (tmp_path / "cache").resolve()
    monkeypatch.setattr(codecache, "_precompile_header", lambda: "header")
    traced, built = compat.compilations()
    with compat.headers_put_off():
        assert codecache._precompile_header() is None
        torch.compile(lambda x: x @ x)(torch.ones(16, 16))  # a product needs no C++
        assert compat.compilations() == (traced + 1, built + 1)
        assert codecache._precompile_header() == "header"


@pytest.fixture
def group():
    """The store of a group of one rank. Gloo's would leave threads in this process, which other tests fork."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")

    store = dist.HashStore()
    dist.init_process_group("fake", store=store, rank=0, world_size=1)
    yield store
    dist.destroy_process_group()


def test_the_default_store_is_the_groups(group):
    before = group.num_keys()
    compat.default_store().set("key", "")
    assert group.num_keys() == before + 1


@pytest.mark.needs_torch("2.13")
def test_gloo_keeps_flight_records(group):
    assert "version" in json.loads(compat.flight_records()["gloo"])


@pytest.fixture
def sharded(group):
    """A frozen block and a root, both gathered in bfloat16."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for unit in (model[0], model):
        fully_shard(unit, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    return model


def test_a_shards_local_tensor_is_plain_and_shares_its_memory(sharded):
    own = compat.local_tensor(sharded[0].weight)
    assert type(own) is torch.Tensor and own.data_ptr() == sharded[0].weight.to_local().data_ptr()


def test_a_root_stays_the_root_when_a_block_is_called_first(sharded):
    compat.make_root(sharded)
    with torch.no_grad():
        sharded[0](torch.ones(1, 2))
        assert sharded(torch.ones(1, 2)).shape == (1, 2)


def test_a_block_that_was_frozen_at_its_first_call_gets_float32_gradients(sharded):
    sharded(torch.ones(1, 2)).sum().backward()
    sharded[0].requires_grad_(True)
    compat.reduce_in_float32(sharded[0])
    sharded(torch.ones(1, 2)).sum().backward()
    assert sharded[0].weight.grad.dtype == torch.float32


@pytest.mark.slow
def test_a_recomputed_block_with_a_side_effect_is_compiled(monkeypatch):
    """As the layers of transformers do, through the `kernels` package."""

    class Block(nn.Linear):
        def forward(self, x):
            seen["block"] = True
            return super().forward(x).tanh()

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    seen = {}
    graphs = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    model = nn.Sequential(Block(2, 2), Block(2, 2))
    data = Data(list(torch.ones(4, 2)))
    settings = {"compile": True, "memory": {"recompute": True}, "duration": 1, "batch_size": 2}
    fit("run", model, data, lambda model, batch: Loss(model(batch).sum(), len(batch)), **settings)
    assert any(code.count("tag_activation_checkpoint(") == 2 for code in graphs)


def test_a_tensor_without_memory_has_a_layout_that_can_be_read_past_its_class():
    class Unread(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            raise LookupError

        __torch_dispatch__ = __torch_function__

    tensor = compat.without_memory(Unread, torch.empty(2**20, 2**21, dtype=torch.half, device="meta").T)
    with compat.subclasses_ignored():
        layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type
    assert layout == ((2**21, 2**20), (1, 2**21), torch.half, "cpu")
    with pytest.raises(LookupError):
        tensor.size()
