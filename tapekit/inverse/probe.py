"""Looks around a start that the optimiser has not left, before that is called a minimum.

At a flat first guess the gradient often vanishes for other reasons: a comparison sits at its tie,
as in `where(x > 0, x, 0)`, or the point is a saddle, as zero is for a product of controls.
Controls that start equal may also stay so by symmetry, and end on a saddle.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.linalg import norm

from tapekit.errors import BranchError
from tapekit.inverse.descent import Descent, Iterate, first_length
from tapekit.inverse.problem import FEW
from tapekit.ir.types import Value

_DISTANCES = 1e-3, 1e-6, 1e-9
_UNMOVED = 1e-10


def lower_nearby(descent: Descent, start: Value) -> Iterate | None:
    """A point near `descent.current` that is lower than the gradient there can explain.

    Only entries that are still as in `start` move. It raises `BranchError` if the recorded path
    ends right beside the point.
    """
    problem, (y, value, gradient) = descent.problem, descent.current
    is_held = (gradient != 0) & (problem.projected(y, gradient) == 0)
    idle = (np.abs(y - start) <= _UNMOVED * np.abs(start)) & ~is_held & problem.varies
    length, margin = float(norm(y[idle])) or first_length(y), problem.precision**0.6 * abs(value)
    for distance in _DISTANCES:
        is_flat = True
        try:
            for trial in _trials(descent, idle, distance * length):
                step, change = trial.y - y, trial.gradient - gradient
                is_lower = trial.value < value + min(0.0, 2 * gradient @ step) - margin
                if is_lower and change @ step < 0:  # Noise in the value does not bend the gradient.
                    return trial
                is_flat &= not change[idle].any()
        except BranchError:
            if distance == _DISTANCES[-1]:
                raise
        else:
            if is_flat:
                break
    return _off_a_saddle(descent, margin)


def _off_a_saddle(descent: Descent, margin: float) -> Iterate | None:
    """If two of a few controls are equal, a lower point along the most negative curvature."""
    problem, (y, value, _), free = descent.problem, descent.current, descent.free_entries()
    if free.size > FEW:
        return None
    x = np.sort(problem.controls(y)[free])
    if not (np.diff(x) < 1e-6 * np.abs(x[1:])).any():
        return None
    with suppress(BranchError):
        sizes = np.maximum(np.abs(y[free]), 1e-3 * norm(y))
        hessian = descent.hessian_of(free, False) * np.outer(sizes, sizes)
        curvatures, directions = np.linalg.eigh(hessian + hessian.T)
        step = np.zeros(y.size)
        step[free] = sizes * directions[:, 0]
        for share in (1e-2, -1e-2, 1e-3, -1e-3) if curvatures[0] < 0 else ():
            trial = descent.evaluate(problem.clipped(y + share * step))
            if trial.value < value - margin:
                return trial
    return None


def _trials(descent: Descent, idle: Value, length: float) -> Iterator[Iterate]:
    """A step away sees the gradient on that side, and a second step follows what it saw."""
    y, _, gradient = descent.current
    mixed = np.random.default_rng(0).standard_normal(y.size)
    for direction in (1.0, -1.0, mixed, -mixed):
        for _ in range(2):
            if (step := idle * direction).any():
                trial = descent.evaluate(descent.problem.clipped(y + step * (length / norm(step))))
                yield trial
                direction = gradient - trial.gradient
