"""Notices a stream that gives several ranks or workers the same samples."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations

from onward.data.digests import Digests
from onward.errors import Objections

log = logging.getLogger(__name__)

WATCHED = 512  # samples of each reader
WATCHED_READERS = 3  # of the ranks, and of each one's workers: the first few show it
_TOLD_AT_ONCE = 64  # a reader's first samples, which other ranks hear of as they come
_NO_CHANCE = 16  # samples in common

Reader = tuple[int, int]  # a rank and its worker
Sample = frozenset[tuple[str, str]]  # its fields' names and digests


class Repeats:
    """Owns the digests of the first samples that each reader has given."""

    def __init__(self, name: str, objections: Objections) -> None:
        self._name = name
        self._objections = objections
        self._seen: dict[Reader, list[Sample]] = defaultdict(list)
        self._warned: set[tuple[str, bool]] = set()
        self._untold: dict[Reader, list[Digests]] = {}

    def has_begun(self) -> bool:
        return bool(self._seen)

    def news(
        self, reader: Reader, samples: list[Digests], *, wait: bool
    ) -> list[tuple[Reader, list[Digests]]]:
        """What to tell all ranks now. That costs an exchange, so a reader's later samples `wait` for its last."""
        if samples:
            self._untold.setdefault(reader, []).extend(samples)
        news = []
        for each, untold in list(self._untold.items()):
            told = len(self._seen.get(each, ()))
            if not wait or told < _TOLD_AT_ONCE or told + len(untold) >= WATCHED:
                news.append((each, self._untold.pop(each)))
        return news

    def add(self, news: Iterable[tuple[Reader, list[Digests]]], *, ended: bool) -> None:
        for reader, samples in news:
            self._seen[reader] += [
                frozenset((key, str(value)) for key, value in each.items()) for each in samples
            ]
        for one, other in combinations(sorted(self._seen), 2):
            among = "workers" if one[0] == other[0] else "ranks"
            if one[0] != other[0] and one[1] != other[1]:
                continue
            shared = list(_shared_fields(self._seen[one], self._seen[other]))
            # In one order, such a field may only count the lines of each shard.
            shuffled = any(ours != theirs for ours, theirs in shared)
            certain = shuffled or _repeats(self._seen[one], self._seen[other], ended)
            if (among, certain) in self._warned or not (certain or shared):
                continue
            self._warned |= {(among, certain), (among, False)}
            self._object(among, certain)

    def _object(self, among: str, certain: bool) -> None:
        source = (
            "get_worker_info(), or set workers=0" if among == "workers" else "torch.distributed.get_rank()"
        )
        cure = f"Split it over the {among} in its __iter__, by {source}."
        if certain:
            text = f"The {self._name} stream repeats: several {among} read the same samples. {cure}"
            self._objections.refuse(text, "data", "workers")
        else:
            text = (
                f"The {self._name} stream may repeat: the samples of several {among} agree in a field. {cure}"
            )
            log.warning(text, extra={"kept": True})


def _repeats(one: list[Sample], other: list[Sample], ended: bool) -> bool:
    """Whether whole samples agree more often than those of two parts of one source would."""
    count = min(len(one), len(other))
    kinds = len(set(one[:count]))
    if one[:count] == other[:count] and (kinds >= 4 or (kinds >= 2 and (ended or count >= _NO_CHANCE))):
        return True
    # Each in an order of its own. A source that has duplicates has them within a part too.
    ours = set(one)
    theirs = set(other)
    duplicates = len(one) - len(ours) + len(other) - len(theirs)
    return len(ours & theirs) >= _NO_CHANCE + 8 * duplicates or (
        ended and len(one) == len(ours) >= 4 and ours == theirs
    )


def _shared_fields(one: list[Sample], other: list[Sample]) -> Iterator[tuple[list[object], list[object]]]:
    """Each reader's values of the fields that tell samples apart, and yet agree: augmented rows may have an index."""
    count = min(len(one), len(other), 4 * _NO_CHANCE)
    for name, _ in one[0] if count >= _NO_CHANCE else ():
        ours: list[object] = [dict(sample).get(name) for sample in one[:count]]
        theirs: list[object] = [dict(sample).get(name) for sample in other[:count]]
        if len(set(ours)) == len(set(theirs)) == count < 2 * len(set(ours) & set(theirs)):
            yield ours, theirs
