"""An adaptive Gauss rule for a vector-valued function, which also finds its jumps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from numpy.polynomial import legendre

from tapekit.ir.types import Value

_NODES, _WEIGHTS = legendre.leggauss(21)
_TO_SERIES = np.linalg.inv(legendre.legvander(_NODES, 20))
_TO_ENDS = legendre.legvander([-1.0, 1.0], 20) @ _TO_SERIES
_TOLERANCE = 1e-8
"""For the last terms of a series. The rule itself is of twice their degree."""
_MOST_INTERVALS = 1500


class Gauss:
    """The `integral` from `start` to `stop`. Each entry's `error` is held to its own `size`.

    It samples in a variable that is flat at both ends, where an inverse root is then smooth.
    """

    def __init__(self, function: Callable[[float], Value], start: float, stop: float) -> None:
        self.function, self.start, self.stop = function, start, stop
        breaks = np.array([0.0, 1.0])
        known: dict[tuple[float, float], Value] = {}
        while True:
            spans, widths = list(pairwise(breaks)), np.diff(breaks)[:, None]
            known = {span: known[span] if span in known else self._on(*span) for span in spans}
            self._values = np.stack(list(known.values()))
            shares = self._estimate(widths)
            is_split = (shares >= shares.max() / 4) & (widths[:, 0] > 1e-13 * breaks[1:])
            if not shares.sum() > _TOLERANCE or not is_split.any() or len(spans) > _MOST_INTERVALS:
                break
            breaks = np.sort([*breaks, *(breaks[:-1] + widths[:, 0] / 2)[is_split]])
        self._places = (breaks[:-1, None] + widths * (1 + _NODES) / 2).ravel()

    def _estimate(self, widths: Value) -> Value:
        """Sets the results so far, and gives each interval's largest relative error."""
        values = self._values
        self.integral = (widths / 2 * (_WEIGHTS @ values)).sum(0)
        size = (widths / 2 * (_WEIGHTS @ abs(values))).sum(0)
        self.size = np.maximum(size, 1e-6 * size.max()) + 1e-290  # An entry may be all rounding.
        errors = widths * abs(_TO_SERIES[-2:] @ values).sum(1)
        # A jump may hide between one interval's last node and the next one's first.
        ends = _TO_ENDS @ values
        gaps = abs(ends[1:, 0] - ends[:-1, 1]) * (1 - _NODES[-1])
        errors[1:] += widths[1:] * gaps
        errors[:-1] += widths[:-1] * gaps
        self.error = errors.sum(0)
        return (errors / self.size).max(1)

    def _mapped(self, s: Value) -> tuple[Value, Value]:
        """The function's variable for one from 0 to 1, and its slope."""
        u, slope = s * s * (3 - 2 * s), 6 * s * (1 - s)
        if np.isfinite(self.stop):
            return self.start + (self.stop - self.start) * u, (self.stop - self.start) * slope
        rest = (1 - s) ** 2 * (1 + 2 * s)  # 1 - u, with its digits.
        if np.isfinite(self.start):
            return self.start + u / rest, slope / rest**2
        return 1 / rest - 1 / u, slope / rest**2 + slope / u**2

    def _on(self, left: float, right: float) -> Value:
        places, slopes = self._mapped(left + (right - left) * (1 + _NODES) / 2)
        return np.stack([self.function(t) * slope for t, slope in zip(places, slopes)])

    def jumps(self, count: int) -> Iterator[tuple[float, float, int]]:
        """For each jump in the first `count` entries: a place on each side, and the entry."""
        values = self._values.reshape(len(self._places), -1)[:, :count]
        steps = abs(np.diff(values, axis=0)) / self.size[:count]
        slopes = steps / np.diff(self._places)[:, None]
        # A sample right on a jump may lie halfway up it.
        is_steep = slopes[2:-2] > 10 * np.maximum(slopes[:-4], slopes[4:])
        for k, entry in zip(*np.nonzero(is_steep & (steps[2:-2] > 1e-6))):
            ends = list(self._mapped(self._places[k + 2 : k + 4])[0])
            sides = [self.function(t)[entry] for t in ends]
            height = abs(sides[1] - sides[0])
            while ends[1] - ends[0] > 1e-12 * max(abs(ends[1]), 1e-3):
                middle = self.function(t := (ends[0] + ends[1]) / 2)[entry]
                side = int(abs(middle - sides[0]) > abs(middle - sides[1]))
                ends[side], sides[side] = t, middle
            if abs(sides[1] - sides[0]) > height / 4:
                yield ends[0], ends[1], int(entry)
