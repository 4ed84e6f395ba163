"""What the ranks tell each other after a backward pass: in one collective at most, for one wait on the device."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from onward.backend.device import Device
from onward.loss import Sums, Term, add_sums, add_term, sum_terms
from onward.parallel.carrier import ROOM, Carrier
from onward.parallel.ranks import Ranks

_BITS = 48  # of a set of indices, in one float64
_TERM = 4  # numbers for each term: its name's index, total, count and factor


class Report(NamedTuple):
    """One rank's."""

    norm: Any  # of its gradients. Until it is sent, it may be on the device
    seconds: float
    skipped: float  # its task returned None
    fed: float  # its task returned a metric object
    news: float  # it has a signal, a reason to stop or a complete save


class Exchange:
    """Owns the layout of the message, which grows when a rank has a new metric or more terms.

    Between CPUs a collective takes as long as a small model's update, so there the message goes with the gradients.
    That leaves out the norm, which like replicas compute alike, and the unused parameters, of which there are none
    if no gradient is zero.
    """

    def __init__(self, device: Device, ranks: Ranks, parameters: int, carrier: Carrier | None) -> None:
        self._device = device
        self._ranks = ranks
        self._carrier = carrier
        kernels = ranks.gather((torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()))
        self.early = carrier is not None and len(set(kernels)) == 1  # whether to call `send_early`
        self._words = -(-parameters // _BITS)
        self._names: dict[str, int] = {}
        self._room = 0  # in terms

    def send_early(self, report: Report, terms: list[Term]) -> None:
        message = self._pack(report, terms, ())
        if self._carrier is not None and len(message) <= ROOM:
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
            rows = self._device.gather_floats(self._pack(report, terms, unused), self._ranks)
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
                add_term(own, names[int(name)], total * factor, count)
            add_sums(sums, [own])
        return reports, sums, [index for index in range(common.bit_length()) if common >> index & 1]
