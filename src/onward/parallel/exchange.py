"""What the ranks tell each other after a backward pass: in one collective at most, for one wait on the device."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from onward.backend.device import Device
from onward.loss import Sums, Term, add_sums, add_term, sum_terms
from onward.parallel.ranks import Ranks

_ROOM = 128  # numbers from each rank, in a carrier
_BITS = 48  # of a set of indices, in one float64
_TERM = 4  # numbers for each term: its name's index, total, count and factor


class Report(NamedTuple):
    """One rank's."""

    norm: Any  # of its gradients. Until it is sent, it may be on the device
    seconds: float
    skipped: float  # its task returned None
    fed: float  # its task returned a metric object
    news: float  # it has a signal, a reason to stop or a complete save


class Carrier:
    """Owns a parameter with a row for each rank, whose gradient is the message. It goes in DDP's last bucket.

    Between CPUs a collective of its own is dear: with one, an update of a small MLP on two ranks took 7.4 ms, and
    with this 5.3. Between GPUs it is queued behind the gradients, so they need no carrier.

    A float64 goes as four 16-bit digits, which survive being averaged with the other ranks' zeros.
    """

    def __init__(self, ranks: Ranks, like: torch.Tensor) -> None:
        """It shares a bucket with `like`, if that is wide enough."""
        self._ranks = ranks
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        self.parameter = nn.Parameter(torch.zeros(ranks.size, 4 * _ROOM, dtype=dtype, device="cpu"))
        self._length = 0

    def load(self, numbers: Sequence[float]) -> None:
        """Before the backward pass."""
        digits = np.array(numbers, np.float64).view(np.uint16)
        self._length = len(digits)
        self.parameter.grad = rows = torch.zeros_like(self.parameter)
        rows.numpy()[self._ranks.rank, : self._length] = digits

    def unload(self) -> list[list[float]]:
        """Every rank's numbers, or nothing if none were loaded."""
        averaged = self.parameter.grad
        length = self._length
        self.parameter.grad = None
        self._length = 0
        if averaged is None or not length:
            return []
        digits = np.rint(averaged.numpy()[:, :length] * self._ranks.size).astype(np.uint16)
        rows: list[list[float]] = digits.view(np.float64).tolist()
        return rows


class Exchange:
    """Owns the layout of the message, which grows when a rank has a new metric or more terms.

    With a carrier the message goes early. That leaves out the norm, which like replicas compute alike, and the
    unused parameters, of which there are none if no gradient is zero.
    """

    def __init__(
        self, device: Device, ranks: Ranks, parameters: int, carrier: Carrier | None, *, elastic: bool = False
    ) -> None:
        """`elastic`: the terms are added one by one, as on one rank, and not first within each rank."""
        self._elastic = elastic
        self._device = device
        self._ranks = ranks
        self._carrier = carrier
        kernels = ranks.gather((torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()))
        self.early = carrier is not None and len(set(kernels)) == 1  # whether to call `send_early`
        self._words = -(-parameters // _BITS)
        self._names: dict[str, int] = {}
        self._room = 0  # in terms

    def gather(self, values: Sequence[Any]) -> list[list[float]]:
        """Every rank's scalars and one-element tensors, as floats."""
        if self._device.is_discrete and self._ranks.size > 1:
            return gather_on_device(values, self._ranks, self._device.torch)
        return self._ranks.gather_numbers(self._device.floats(values))

    def send_early(self, report: Report, terms: list[Term]) -> None:
        message = self._pack(report, terms, ())
        if self._carrier is not None and len(message) <= _ROOM:
            self._carrier.load(self._device.floats(message))

    def __call__(
        self, report: Report, terms: list[Term], unused: Collection[int], *, none_is_zero: bool
    ) -> tuple[list[Report], Sums, Collection[int]]:
        """Every rank's report, the sums of all their terms, and the indices that all have in `unused`."""
        if self._ranks.size == 1:
            sums, (norm,) = sum_terms(self._device, terms, report.norm)
            return [Report(norm, *report[1:])], sums, unused
        rows = self._carrier.unload() if self._carrier else []
        if rows and none_is_zero:
            for row in rows:
                row[1] = report.norm
        else:
            rows = self.gather(self._pack(report, terms, unused))
        if all(row[0] >= 0 for row in rows):
            return self._unpack(rows)
        for names in self._ranks.gather([term.name for term in terms]):
            self._room = max(self._room, len(names))
            for name in names:
                self._names.setdefault(name, len(self._names))
        return self(report, terms, unused, none_is_zero=none_is_zero)

    def _pack(self, report: Report, terms: list[Term], unused: Collection[int]) -> list[Any]:
        """The number of terms, or -1 if they do not fit; the report; the unused; the terms."""
        fits = len(terms) <= self._room and all(term.name in self._names for term in terms)
        sent = terms if fits else []
        words = [0] * self._words
        for index in unused:
            words[index // _BITS] |= 1 << index % _BITS
        message = [len(terms) if fits else -1, *report, *words]
        for term in sent:
            message += self._names[term.name], *term[1:]
        return message + [0] * (_TERM * (self._room - len(sent)))

    def _unpack(self, rows: list[list[float]]) -> tuple[list[Report], Sums, list[int]]:
        names = list(self._names)
        first_word = 1 + len(Report._fields)
        first_term = first_word + self._words
        reports = []
        sums: Sums = {}
        common = -1
        for row in rows:
            reports.append(Report(*row[1:first_word]))
            common &= sum(int(word) << _BITS * place for place, word in enumerate(row[first_word:first_term]))
            own: Sums = {}
            for start in range(first_term, first_term + _TERM * int(row[0]), _TERM):
                name, total, count, factor = row[start : start + _TERM]
                add_term(sums if self._elastic else own, names[int(name)], total * factor, count)
            add_sums(sums, [own])
        return reports, sums, [index for index in range(common.bit_length()) if common >> index & 1]


def gather_on_device(values: Sequence[Any], ranks: Ranks, device: torch.device) -> list[list[float]]:
    """The collective is queued behind the work that computes the values, so the host waits only once."""
    there = [getattr(value, "device", None) == device for value in values]
    on_host = [0.0 if is_there else float(value) for value, is_there in zip(values, there, strict=True)]
    rows = torch.zeros((ranks.size, len(values)), dtype=torch.float64, device=device)
    own = rows[ranks.rank]
    staged = torch.tensor(on_host, dtype=torch.float64, device="cpu")
    own.copy_(staged if rows.is_cpu else staged.pin_memory(), non_blocking=True)
    for index, value in enumerate(values):
        if there[index]:
            own[index] = value.reshape(())
    dist.all_reduce(rows)
    return rows.tolist()
