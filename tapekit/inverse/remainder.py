"""How far a point is from the minimum. A small gradient does not say, if scales are uneven."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from tapekit.inverse.conjugate import FLAT, ConjugateDirections
from tapekit.inverse.problem import Problem
from tapekit.inverse.spectrum import in_own_units
from tapekit.ir.types import Value

_DIRECTIONS = 5


class Remainder(NamedTuple):
    step: Value
    decrease: float
    probe: float
    """The length of the differences. Across a kink, `step` is about half of it."""


def estimate(
    problem: Problem, y: Value, gradient: Value, gradient_at: Callable[[Value], Value]
) -> Remainder:
    """A Newton step from a few conjugate gradients, on differences: it needs no Hessian rule."""
    probe = problem.precision ** (1 / 3) * (float(norm(y)) or 1.0)
    step, residual = np.zeros_like(y), -problem.projected(y, gradient)
    blocked = (residual == 0) & ((y <= problem.lower) | (y >= problem.upper))
    if not (steepness := norm(residual)):
        return Remainder(step, 0.0, probe)

    def change_along(direction: Value) -> Value:
        there = problem.clipped(y + probe * direction / norm(direction))
        return np.where(blocked, 0.0, gradient_at(there) - gradient)

    # At or near the origin, the point says nothing about the scale of the controls.
    faint, change = np.sqrt(problem.precision) * steepness, change_along(residual)
    for _ in range(8):
        if not (norm(change) < faint or (norm(change) > steepness and not y.any())):
            break
        probe *= 1e4 if norm(change) < faint else 1e-3
        change = change_along(residual)

    direction = residual = residual / steepness
    for left in reversed(range(min(_DIRECTIONS, y.size + 1))):
        action, squared = change * (norm(direction) / probe / steepness), residual @ residual
        curvature = direction @ action
        flattest = problem.precision * (direction @ direction) / probe
        length = squared / max(abs(curvature), flattest)
        step, residual = step + length * direction, residual - length * action
        if not left or curvature <= flattest or norm(residual) <= 1e3 * problem.precision:
            break
        direction = residual + (residual @ residual) / squared * direction
        change = change_along(direction)
    step = problem.clipped(y + step) - y
    return Remainder(step, abs(float(gradient @ step)) / 2, probe)


def under_prior(gradient: Value, hessian: Callable[[Value], Value], accuracy: float) -> Value:
    """The Newton step to within `accuracy`, in coordinates that whiten a prior.

    No curvature is below 1 there, so a step's error is at most its residual.
    """
    if norm(gradient) <= accuracy:
        return np.zeros(gradient.shape)
    solver = ConjugateDirections(hessian, gradient.size, flat=0.0)
    return solver.solve(-gradient, lambda vector: vector, accuracy / float(norm(gradient)))


def inverse_root(hessian: Value) -> Value:
    """A matrix B for which B Bᵀ inverts the curvatures that are above the Hessian's own errors."""
    values, vectors, units, asymmetry = in_own_units(hessian)
    is_clear = values > max(FLAT * values[-1], asymmetry)
    return vectors[:, is_clear] / np.outer(units, np.sqrt(values[is_clear]))
