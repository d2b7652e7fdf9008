"""The adaptive loop, for a solution and for each of its derivatives.

This file, `explicit.py`, `radau.py` and `monitor.py` run as Python, and as machine code. So but
for their constructors they keep to the subset that `backends/native/staging` describes.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tapekit.ir.types import Value

RUNNING, DONE, FULL, CROSSED, STIFF, FAILED = range(6)
"""Why `advance` has returned. At `FULL` it has taken as many steps as it was allowed."""

SAFETY, MOST_GROWTH, MOST_SHRINKING = 0.9, 10.0, 0.2
EPSILON = float(np.finfo(float).eps)
_STRETCH = 0.05
"""By this much, steps that are spread evenly up to a stop may be longer than planned."""
_NOISE = 1e-13
"""A derivative this far below its natural size may be all rounding errors."""
_FEW = 1000
_FINEST = 1e-10
"""Relative to the time that has passed. No step is shortened further for a feature."""


def is_finite(x: Value) -> Any:
    return (x * 0.0).sum() == 0.0


def _shortest(t: Any) -> Any:
    return 10 * EPSILON * abs(t) + 1e-100


class Tolerance:
    """The first `count` entries are a solution, and have SciPy's tolerances.

    Blocks of derivatives follow, whose `units` are the natural sizes of their entries. The error of
    each is held to `accuracy` times its norm: both as it is and in those units, so that neither
    small entries nor small units hide one.
    """

    def __init__(
        self,
        count: int,
        rtol: Value,
        atol: Value,
        units: Sequence[Value] = (),
        accuracy: float = 0,
        is_complex: bool = False,
    ) -> None:
        units = [block for block in units if block.size]
        edges = list(accumulate([block.size for block in units], initial=count))
        self.count, self.size, self.blocks = count, edges[-1], tuple(enumerate(pairwise(edges)))
        self.root, self.accuracy = float(self.size**0.5), float(accuracy)
        self.is_complex = is_complex
        share = (count / self.size / (1 + is_complex)) ** 0.5
        self.rtol, self.atol = np.full(count, share * rtol), np.full(count, share * atol)
        self.units: Value = np.concatenate(units, axis=None) if units else None
        self.floors = np.array([_NOISE * block.max() for block in units])
        self.scale = np.empty(self.size)

    def rescale(self, old: Value, new: Value) -> None:
        n = self.count
        if self.is_complex:
            before = old[:n:2] * old[:n:2] + old[1:n:2] * old[1:n:2]
            after = new[:n:2] * new[:n:2] + new[1:n:2] * new[1:n:2]
            self.scale[:n:2] = self.atol[::2] + np.maximum(before, after) ** 0.5 * self.rtol[::2]
            self.scale[1:n:2] = self.scale[:n:2]
        elif n:
            sizes = np.maximum(abs(old[:n]), abs(new[:n]))
            np.add(self.atol, sizes * self.rtol, out=self.scale[:n])
        for k, (start, stop) in self.blocks:
            self._rescale_block(old[start:stop], new[start:stop], start, stop, k)

    def _rescale_block(self, old: Value, new: Value, start: int, stop: int, k: int) -> None:
        # Few entries may all pass zero at once.
        sizes = np.maximum(abs(old), abs(new)) if stop - start < _FEW else new
        units = self.units[start - self.count : stop - self.count]
        ratios = sizes / units
        plain = (self.accuracy * (sizes @ sizes) ** 0.5 + self.floors[k]) / self.root
        weighed = (self.accuracy * (ratios @ ratios) ** 0.5 + _NOISE) / self.root
        np.minimum(plain, weighed * units, out=self.scale[start:stop])

    def norm(self, error: Value) -> Any:
        ratios = error / self.scale
        return (ratios @ ratios) ** 0.5 / self.root


class Stepper:
    """Integrates `x` from the time `t` through the `stops`, and adds an impulse at each.

    The slope depends on the first `read` entries, and the rest are quadratures. `x` changes by
    `gain` times its slope in each unit of time that passes, whichever way time goes. With `keeps`,
    the polynomial of each step goes into `rows`. A run that `follows` an earlier one steps over at
    most `reach` nodes of its `mesh`, and so misses no feature that the earlier run resolved.
    """

    varying = (
        *("status", "count", "allowed", "stop", "last_stop", "node", "reach", "evaluations"),
        *("knows_slope", "was_rejected"),
    )

    def __init__(self, tolerance: Tolerance, read: int, keeps: bool, follows: bool) -> None:
        self.tolerance, self.read, self.keeps, self.follows = tolerance, read, keeps, follows
        self.x, self.new, self.slope = np.zeros((3, tolerance.size))
        self.equation: Any = None
        self.scheme: Any = None
        self.monitor: Any = None
        self.t = self.h = self.origin = self.error = 0.0
        self.least = 0.0
        """No step is tried shorter than this, at first."""
        self.direction = self.gain = 1.0
        self.max_step = np.inf
        self.stops: Value = None
        self.impulses: Value = None
        self.mesh: Value = None
        self.rows: Value = None
        self.nodes: Value = None
        """Where each step ends."""
        self.status = self.count = self.allowed = self.stop = self.last_stop = 0
        self.node = self.reach = self.evaluations = 0
        self.knows_slope = self.was_rejected = False

    def advance(self) -> None:
        self.status = RUNNING
        while self.status == RUNNING:
            if not self.knows_slope:
                self.evaluate(self.t, self.x[: self.read], self.slope)
                self.knows_slope = True
                if not is_finite(self.slope):
                    self.status = FAILED
            else:
                self._try_step()

    def evaluate(self, t: Any, x: Value, slope: Value) -> None:
        self.evaluations += 1
        self.equation.slope(t, x, slope)

    def _planned_end(self) -> Any:
        t, end = self.t, self.stops[self.stop]
        h = max(min(self.h, self.max_step), _shortest(t))
        if self.follows:
            h = abs(end - t) / max(1.0, np.ceil(abs(end - t) / h - _STRETCH))
            while self.direction * (self.mesh[self.node] - t) <= 0:
                self.node += 1
            if self.direction * (self.mesh[self.node + self.reach] - end) < 0:
                end = self.mesh[self.node + self.reach]
        if h < abs(end - t):
            end = t + self.direction * h
        return end

    def _try_step(self) -> None:
        t, end = self.t, self._planned_end()
        h, shortest = abs(end - t), _shortest(t)
        error = self.scheme.attempt(self, end, self.gain * h)
        # What a derivative has not resolved by then lies in an interval too short to matter.
        is_good = error < 1 or (self.follows and h < 8 * shortest and error < np.inf)
        factor = self.scheme.factor(self, h, error)
        if is_good:
            self.scheme.complete(self, end, self.gain * h)
            if self.monitor is not None:
                halfway = self.scheme.method.halves @ self.rows[self.count]
                fit = self.monitor.step_ratio(t, end, halfway, self.new)
                factor = min(factor, max(SAFETY / (fit + 1e-9), MOST_SHRINKING))
                if fit > 1:
                    is_good = h < _FINEST * abs(end - self.origin) + 8 * shortest
                    if is_good:
                        factor = 1.0
                        # At the start, a root or a quotient may well be singular.
                        if abs(t - self.origin) > 1e3 * h:
                            self.monitor.note_jump(t, self.slope, self.scheme.new_slope())
        if is_good:
            self.error = error
            self._accept(end, h, factor)
        else:
            self.h, self.was_rejected = h * factor, True
            if not (self.h > shortest and self.h < np.inf):
                self.status = FAILED

    def _accept(self, end: Any, h: Any, factor: Any) -> None:
        growth, least = self.scheme.accept(self, h, factor), self.least
        if self.error < 0.5 and h < 0.5 * min(self.h, self.max_step):
            least = max(least, self.h)  # A step that was cut short says little about the next.
        self.h = max(h * growth, least)
        self.t, self.was_rejected = end, False
        self.x[:] = self.new
        self.slope[:] = self.scheme.new_slope()
        if self.keeps:
            self.nodes[self.count] = end
        self.count += 1
        if self.count == self.allowed and self.status == RUNNING:
            self.status = FULL
        if end == self.stops[self.stop]:
            self._arrive()
        if self.monitor is not None and self.monitor.move_on():
            self.status = CROSSED

    def add_impulse(self, change: Value) -> None:
        self.x[: self.read] += change
        self.h, self.knows_slope = min(self.h, self.scheme.forget()), False

    def _arrive(self) -> None:
        if self.impulses is not None:
            self.add_impulse(self.impulses[self.stop])
        if self.stop == self.last_stop:
            self.status = DONE
        else:
            self.stop += 1
