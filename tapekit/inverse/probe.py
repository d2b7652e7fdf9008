"""Looks around a start that the optimiser has not left, before that is called a minimum.

At a flat first guess the gradient often vanishes for other reasons: a comparison sits at its tie,
as in `where(x > 0, x, 0)`, or the point is a saddle, as zero is for a product of controls.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.linalg import norm

from tapekit.errors import BranchError
from tapekit.inverse.descent import Descent, Iterate, first_length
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
