"""Finds the loops in a straight run of nodes, and cuts the run into their iterations, or turns.

A node's *site* numbers the place in the program that recorded it. Nothing here affects a result: a
poor cut only costs fusion, or kernels that could have been shared.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any

import numpy as np

_SHORT = 48
"""A piece of at most this many nodes is not searched for loops. They fuse better unrolled."""

_SHORT_TURN, _FEW_TURNS = 128, 9
_LONGEST = 400
_WORTHWHILE = 0.7
"""A cut has to shrink the code to this fraction."""


class TurnFinder:
    """Cuts where little data is alive. `crossing[k]` is the amount just before node `k`.

    `variant(start, stop)` tells apart pieces with equal sites that would each get their own code.
    """

    def __init__(
        self, sites: Any, crossing: Any, variant: Callable[[int, int], Hashable] | None = None
    ) -> None:
        self.sites, self.crossing, self._variant = sites, crossing, variant
        self._cuts: dict[bytes, list[int]] = {}
        self._heads: set[int] = set()

    def cuts(self, start: int, stop: int) -> list[int]:
        """Where new segments begin, between `start` and `stop`."""
        if stop - start <= _SHORT:
            return []
        key = self.sites[start:stop].tobytes()
        if key not in self._cuts:
            found = self._turns(start, stop) or self._halves(start, stop)
            for a, b in pairwise([start, *found, stop]) if found else ():
                found += self.cuts(a, b)
            self._cuts[key] = sorted(cut - start for cut in found)
        return [start + cut for cut in self._cuts[key]]

    def _turns(self, start: int, stop: int) -> list[int]:
        """The cuts of the outermost loop whose iterations are much alike."""
        sites = self.sites[start:stop]
        kinds, which, counts = np.unique(sites, return_inverse=True, return_counts=True)
        crossing = np.bincount(which, self.crossing[start:stop]) / counts
        last = np.zeros_like(kinds)
        np.maximum.at(last, which, np.arange(len(sites)))
        untried = counts > 1
        while untried.any():
            # The first turns may lack some sites, so counts that are close belong to one loop.
            loop = untried & (counts <= 1.3 * counts[untried].min() + 1)
            untried &= ~loop
            narrow = np.flatnonzero(loop & (crossing <= 1.1 * crossing[loop].min()))
            head = min(narrow, key=lambda k: (kinds[k] not in self._heads, last[k]))
            cuts = self._narrowed(start, [start + int(k) for k in np.flatnonzero(which == head)])
            pieces = Counter(self.sites[a:b].tobytes() for a, b in pairwise([start, *cuts, stop]))
            usual = max(pieces, key=pieces.__getitem__)
            code = sum(map(len, pieces))
            # What follows the loop is no part of its last turn.
            tail = self.sites[cuts[-1] : stop].tobytes()
            if tail != usual and tail.startswith(usual):
                cuts.append(cuts[-1] + len(usual) // sites.itemsize)
                code -= len(usual)
            if code <= _WORTHWHILE * sites.nbytes and not self._is_best_unrolled(start, cuts, stop):
                self._heads.add(kinds[head])
                return cuts
        return []

    def _is_best_unrolled(self, start: int, cuts: list[int], stop: int) -> bool:
        """Whether this is a short inner loop, or one whose few iterations would share no code."""
        sites, length = self.sites[start:stop], stop - start
        if (
            not self._variant
            or length > _LONGEST
            or self.sites.tobytes().count(sites.tobytes()) < 2
        ):
            return False
        if length <= _SHORT_TURN and 1 in Counter(sites.tolist()).values():
            return True
        spans = pairwise([start, *cuts, stop])
        code = {(self.sites[a:b].tobytes(), self._variant(a, b)): b - a for a, b in spans}
        return len(cuts) <= _FEW_TURNS + 1 and sum(code.values()) > _WORTHWHILE * length

    def _narrowed(self, start: int, cuts: list[int]) -> list[int]:
        """Moves the cuts back to where less is alive, as an iteration may begin with a call."""
        sites, middle = self.sites, len(cuts) // 2
        before, at = cuts[middle - 1], cuts[middle]
        back = int(np.argmin(self.crossing[at:before:-1]))
        if self.crossing[at - back] < 0.9 * self.crossing[at]:
            lead = sites[at - back : at]
            cuts = [
                cut - back if np.array_equal(sites[max(start, cut - back) : cut], lead) else cut
                for cut in cuts
            ]
        return sorted(set(cuts) - {start})

    def _halves(self, start: int, stop: int) -> list[int]:
        if stop - start <= _LONGEST:
            return []
        quarter = (stop - start) // 4
        return [start + quarter + int(np.argmin(self.crossing[start + quarter : stop - quarter]))]
