"""Finds the loops that nobody declared: stretches of a sequence that repeat."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

_FEWEST_PASSES = 3
_CANDIDATES = 12
"""How often one line may run within a pass, for that pass to be found."""


class Repeat(NamedTuple):
    start: int
    period: int
    passes: int


def repeats(items: Sequence[Hashable]) -> list[Repeat]:
    """From left to right, each as long as can be. They do not overlap."""
    size = len(items)
    if size - len(set(items)) < _FEWEST_PASSES - 1:
        return []
    following: list[int] = [size] * size
    seen: dict[Hashable, int] = {}
    for position in reversed(range(size)):
        following[position] = seen.get(items[position], size)
        seen[items[position]] = position
    found, start = [], 0
    while start < size:
        best, again = Repeat(start, 1, 1), following[start]
        for _ in range(_CANDIDATES):
            period = again - start
            if start + _FEWEST_PASSES * period > size:
                break
            end = again
            while end < size and items[end] == items[end - period]:
                end += 1
            passes = (end - start) // period
            if passes >= _FEWEST_PASSES and passes * period > best.passes * best.period:
                best = Repeat(start, period, passes)
            again = following[again]
            while again < start + best.passes * best.period:  # It may be an inner loop.
                again = following[again]
        if best.passes > 1:
            found.append(best)
        start += best.passes * best.period
    return found
