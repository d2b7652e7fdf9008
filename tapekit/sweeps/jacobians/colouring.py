"""Columns of a sparse Jacobian that share no row get one colour, and one tangent gives them all."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise

import numpy as np

from tapekit.ad.batches import width_in_cache
from tapekit.ir.types import Value
from tapekit.ops.sparse_pattern import Pattern
from tapekit.sweeps.jacobians.dense import jacobian_times
from tapekit.sweeps.point import Point


@lru_cache(maxsize=4)
def probe(size: int) -> Value:
    """A direction in which no column cancels another."""
    direction = np.random.default_rng(0).uniform(0.5, 1.5, size)
    direction.flags.writeable = False
    return direction


class Colouring:
    """Colours the columns of a pattern. With `skip_empty`, one without entries gets no colour."""

    def __init__(self, pattern: Pattern, skip_empty: bool = False) -> None:
        self.colours = _greedy_colours(pattern)
        if skip_empty:
            self.colours[np.bincount(pattern.indices, minlength=pattern.shape[1]) == 0] = -1
        self.count = int(self.colours.max(initial=-1)) + 1
        self.positions = self.colours[pattern.indices] * pattern.shape[0] + pattern.rows
        """Where each entry lies among the tangents."""
        self.probe = probe(pattern.shape[1])

    def tangents(self, point: Point) -> Value:
        """A row for each colour, and a last one for the probe."""
        count, width = self.count + 1, width_in_cache(point.function)
        batches = (
            self._seeds(start, min(start + width, count)) for start in range(0, count, width)
        )
        return np.concatenate([jacobian_times(point, seeds) for seeds in batches])

    def _seeds(self, start: int, stop: int) -> Value:
        seeds = (self.colours == np.arange(start, stop)[:, None]).astype(float)
        if stop > self.count:
            seeds[-1] = self.probe
        return seeds


def _greedy_colours(pattern: Pattern) -> Value:
    columns = pattern.matrix(np.ones(pattern.nnz, bool)).tocsc()
    rows, colours = columns.indices.tolist(), []
    taken = [0] * pattern.shape[0]  # For each row, its colours so far as bits.
    for start, stop in pairwise(columns.indptr.tolist()):
        forbidden, own = 0, rows[start:stop]
        for row in own:
            forbidden |= taken[row]
        lowest_free = ~forbidden & (forbidden + 1)
        for row in own:
            taken[row] |= lowest_free
        colours.append(lowest_free.bit_length() - 1)
    return np.array(colours, np.intp)
