"""A job for `strategy=elastic`, in which everything that could follow the rank count does something."""

import mine
import torch
import torch.distributed as dist
from torch import nn

from onward import Data, Hook, Loss


class Net(nn.Module):
    """With a layer that few micro-batches use, a weight that is not contiguous, and buffers that change."""

    def __init__(self, width=8, batch_norm=False):
        super().__init__()
        self.body = mine.Net(width=width)
        self.norm = nn.BatchNorm1d(2) if batch_norm else nn.Identity()
        self.rare = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        self.turned = nn.Parameter(torch.randn(3, 3).T)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int16))

    def forward(self, x, rare):
        self.calls += 1
        y = self.body(self.norm(x.view(-1, 2, 3)).flatten(1)) @ self.turned * (1 + self.calls / 64)
        with torch.autocast(y.device.type, enabled=False):
            return self.rare(y.float()) if rare else y


class Trace:
    """A metric object whose value depends on the order of its updates."""

    def reset(self):
        self.value = 0.0

    def update(self, loss):
        self.value = self.value / 2 + float(loss)

    def compute(self):
        return self.value


class Task:
    """Sample `spoilt` has no finite gradient, and for sample `skipped` there is no loss."""

    def __init__(self, spoilt=-1, skipped=-1, plain=False, exchanges=None):
        self.spoilt, self.skipped, self.plain, self.exchanges = spoilt, skipped, plain, exchanges
        self.trace = Trace()

    def __call__(self, model, batch):
        indices = batch["index"].tolist()
        errors = (model(batch["x"], 3 in indices) - batch["y"]) * batch["mask"]
        total = errors.float().square().sum()
        if self.exchanges:
            getattr(dist, self.exchanges)(torch.ones(1), *([0] if self.exchanges == "broadcast" else []))
        if model.training and self.skipped in indices:
            return None
        if model.training and self.spoilt in indices:
            total = total * float("nan")
        if self.plain:
            return total / len(indices)
        # Sums of float32 numbers are often exact in float64, in any order.
        metrics = {"sine": errors.double().sin().sum(), "trace": (self.trace, total.detach())}
        return Loss(total, batch["mask"].sum() / 3, metrics)


def data(size=22):
    return Data(mine.Points(size, 0, 0.1), mine.Points(11, 1), test=mine.Points(7, 2), info={"features": 6})


class Witness(Hook):
    """Logs what a hook can see of the ranks. With `own`, its state or a weight follows its rank.

    It also moves a buffer by its rank's batch, as a call of the model would.
    """

    def __init__(self, own=None):
        self.own, self.total = own, 0

    def after_step(self, trainer):
        trainer.log({"threads": torch.get_num_threads(), "seen": trainer.batch["index"].sum()})
        self.total += trainer.rank if self.own == "state" else 1
        trainer.model.calls += int(trainer.batch["index"][0]) % 3
        if self.own == "weight" or (self.own == "later" and trainer.state.step > 1):
            trainer.model.turned.data += trainer.rank

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
