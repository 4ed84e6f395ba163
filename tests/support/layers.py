"""Layers of width 4, one for each kind of tensor that torch trains. Each is called as `layer(x, ids)`."""

import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._python_dispatch import TorchDispatchMode

WIDTH = 4
IDS = 5


class Layer(nn.Module):
    """`function(self, x, ids)` over the modules and parameters given."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x, ids):
        return self.function(self, x, ids)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def around(module):
    return Layer(lambda self, x, ids: self.inner(x), inner=module)


def matrix(weight):
    return Layer(lambda self, x, ids: x @ self.weight, weight=weight)


def tied(dtype):
    first, second = linear(), linear()
    second.weight = first.weight
    return around(nn.Sequential(first, nn.Tanh(), second))


def spectral(self, x, ids):
    product = x.to(self.weight.real.dtype).to(self.weight.dtype) @ self.weight
    return (product.real + product.imag.sin()).to(x.dtype)


def graph(self, x, ids):
    with torch.autocast(x.device.type, enabled=False):
        return x + torch.sparse.mm(self.weight, x.T.to(self.weight.dtype)).T


def two_views(self, x, ids):
    """Autograd gives both parameters views of one gradient."""
    return x @ (self.a.view(WIDTH, WIDTH) + self.b.view(WIDTH, WIDTH))


def randn(*shape, dtype=None):
    return torch.randn(shape, dtype=dtype) / 2


# Each takes the type that the model will have, since a cast would close the gaps of a slice.
KINDS = {
    "linear": lambda dtype: around(linear()),
    "sliced": lambda dtype: matrix(randn(WIDTH, 7, dtype=dtype)[:, 1 : 1 + WIDTH]),
    "strided": lambda dtype: matrix(randn(2 * WIDTH, WIDTH, dtype=dtype)[::2].T),
    "transposed": lambda dtype: matrix(randn(WIDTH, WIDTH, dtype=dtype).T),
    "tied": tied,
    "scalar": lambda dtype: Layer(lambda self, x, ids: x * self.gain.exp(), gain=randn()),
    "empty": lambda dtype: Layer(lambda self, x, ids: x + self.nothing.sum(), nothing=randn(0)),
    "complex": lambda dtype: Layer(
        spectral, weight=randn(WIDTH, WIDTH, dtype=torch.cdouble if dtype == torch.float64 else torch.cfloat)
    ),
    "sparse gradient": lambda dtype: Layer(
        lambda self, x, ids: x + self.table(ids), table=nn.Embedding(IDS, WIDTH, sparse=True)
    ),
    "sparse": lambda dtype: Layer(graph, weight=randn(WIDTH, WIDTH).triu().to_sparse()),
    "two views": lambda dtype: Layer(two_views, a=randn(WIDTH * WIDTH), b=randn(WIDTH * WIDTH)),
    "weight norm": lambda dtype: around(parametrizations.weight_norm(linear())),
    "spectral norm": lambda dtype: around(parametrizations.spectral_norm(linear())),
    "batch norm": lambda dtype: around(nn.BatchNorm1d(WIDTH, eps=0.1)),
    "layer norm": lambda dtype: around(nn.LayerNorm(WIDTH)),
    "frozen": lambda dtype: around(linear().requires_grad_(False)),
    "unused": lambda dtype: Layer(lambda self, x, ids: x, spare=linear()),
    "rarely used": lambda dtype: Layer(lambda self, x, ids: self.rare(x) if 0 in ids else x, rare=linear()),
}


class Stack(nn.Module):
    """The same weights each time that it is built."""

    def __init__(self, kinds, dtype=torch.float32):
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.layers = nn.ModuleList(KINDS[kind](dtype) for kind in kinds)
        self.head = nn.Linear(WIDTH, 2)
        {torch.float64: self.double, torch.float32: self.float, torch.bfloat16: self.bfloat16}[dtype]()

    def forward(self, x, ids):
        for layer in self.layers:
            x = layer(x, ids).tanh()
        return self.head(x)


def samples(count, dtype=torch.float32, seed=0):
    """Inputs, ids and targets."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, WIDTH, generator=generator)
    ids = torch.randint(IDS, (count,), generator=generator)
    return x.to(dtype), ids, (x[:, :2] - x[:, 2:]).to(dtype)


def mean_error(model, batch):
    x, ids, y = batch
    return (model(x, ids) - y).square().mean()


class Largest(TorchDispatchMode):
    """The most rows of logits that any operation returns."""

    rows = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if torch.is_tensor(result) and result.shape[-1:] == (264,) and result.shape[-2:] != (16, 264):
            self.rows = max(self.rows, result.numel() // 264)
        return result
