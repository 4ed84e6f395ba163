"""`init.path` on files laid out as Lightning's. tests/recipes/lightning has one that Lightning itself wrote."""

import argparse
import collections
import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from onward import InputError
from onward.checkpoint.init_weights import open_source
from support import assert_equal


class Attributes(dict):
    pass


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def save(weights, version="pytorch-lightning_version"):
    hyper_parameters = Attributes(
        config=OmegaConf.create({"sizes": [1, {"a": "${b}"}]}),
        optimizer=functools.partial(torch.optim.Adam, lr=0.1),
        net=torch.nn.Linear(2, 2),
        others=[argparse.Namespace(a=1), np.ones(3), {Path("a")}, collections.deque([1]), MakesFolder()],
    )
    torch.save({version: "2.6.0", "state_dict": weights, "hyper_parameters": hyper_parameters}, "last.ckpt")


def read():
    with open_source("last.ckpt") as source:
        return source.weights


def test_weights_are_read_beside_any_objects_and_nothing_is_run():
    grid = torch.arange(12.0).view(3, 4)
    kinds = [torch.float64, torch.half, torch.bfloat16, torch.long, torch.uint8, torch.bool, torch.cfloat]
    weights = torch.nn.BatchNorm1d(2).state_dict()
    weights.update({str(kind): grid.to(kind) for kind in kinds})
    weights.update(view=grid.T[1:], empty=torch.ones(0, 2), parameter=torch.nn.Parameter(grid))
    weights.update(_extra_state={"sizes": [1, grid]})
    save(weights)
    assert_equal(read(), weights)
    assert not Path("made").exists()


@pytest.mark.parametrize("fault", ["object", "conjugate", "cut", "flipped", "not Lightning's"])
def test_what_cannot_be_read_so_is_refused(fault):
    odd = {"object": MakesFolder(), "conjugate": torch.tensor([1j]).conj()}
    weight = torch.full((64,), 65, dtype=torch.uint8)
    save({"a": odd.get(fault, weight)}, "v" if fault == "not Lightning's" else "pytorch-lightning_version")
    stored = Path("last.ckpt").read_bytes()
    damaged = {"cut": stored[:-500], "flipped": stored.replace(b"A" * 64, b"A" * 63 + b"B")}
    Path("last.ckpt").write_bytes(damaged.get(fault, stored))
    with pytest.raises(InputError, match="runs no pickled code"):
        read()
    assert not Path("made").exists()
