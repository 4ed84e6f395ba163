"""Notices a stream that gives several ranks or workers the same samples."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations

from onward.engine.data.digests import Digests

log = logging.getLogger(__name__)

WATCHED = 64  # samples of each reader

Reader = tuple[int, int]  # a rank and its worker


class Repeats:
    """Owns the digests of the first samples that each reader has given, and warns once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._seen: dict[Reader, list[dict[str, str]]] = defaultdict(list)
        self._warned: set[str] = set()

    def add(self, news: Iterable[tuple[Reader, list[Digests]]]) -> None:
        for reader, samples in news:
            self._seen[reader] += [{name: str(each) for name, each in sample.items()} for sample in samples]
        # The first few show it, and there may be thousands.
        readers = sorted(self._seen, key=sum)[:6]
        for one, other in combinations(readers, 2):
            among = "workers" if one[0] == other[0] else "ranks"
            if among not in self._warned and _alike(self._seen[one], self._seen[other]):
                self._warned.add(among)
                source = "get_worker_info()" if among == "workers" else "torch.distributed.get_rank()"
                log.warning(
                    f"The {self._name} stream repeats: several {among} read the same samples. "
                    f"Split it over the {among} in its __iter__, by {source}."
                )


def _alike(one: list[dict[str, str]], other: list[dict[str, str]]) -> bool:
    count = min(len(one), len(other))
    if count >= 2 and one[:count] == other[:count] and any(sample != one[0] for sample in one[:count]):
        return True
    # Shuffled or augmented, they may still share a field that tells samples apart.
    for name in one[0] if count >= 16 else ():
        ours = {sample.get(name) for sample in one}
        theirs = {sample.get(name) for sample in other}
        if len(ours) == len(one) and len(theirs) == len(other) and 2 * len(ours & theirs) > count:
            return True
    return False
