"""Packs sequences into rows of one size, wasting little and cutting none."""

from bisect import bisect_left, insort
from collections.abc import Sequence


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Packs of indices into `lengths`, each within `capacity`. The longest goes first, into the fullest that fits."""
    if len(lengths) and max(lengths) > capacity:
        raise ValueError(f"A length of {max(lengths)} does not fit a capacity of {capacity}.")
    packs: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # the keys of `by_room`, in order
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index]
        place = bisect_left(rooms, length)
        if place == len(rooms):
            room = capacity
            pack: list[int] = []
            packs.append(pack)
        else:
            room = rooms[place]
            pack = by_room[room].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
        pack.append(index)
        room -= length
        if room not in by_room:
            by_room[room] = []
            insort(rooms, room)
        by_room[room].append(pack)
    return packs
