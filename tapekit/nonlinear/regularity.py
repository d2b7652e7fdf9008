"""Tells a simple root, which has derivatives, from a multiple one or a fold.

Iterations end beside a double root, where the Jacobian is not singular, and no condition number
tells that from bad scaling. But around a simple root there is a distance over which the residual
is linear: above the root's own error, and below the reach of its curvature. Around a multiple root
there is none. Residuals are measured by the steps that they cause, and each unknown may have its
own distance, so the units of equations and unknowns do not matter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from tapekit.errors import TapeError
from tapekit.ir.types import Value
from tapekit.nonlinear.newton import Trial, largest
from tapekit.sweeps.closure import Evaluation

_DISTANCES = 10.0 ** -np.array([6, 8, 4, 10, 2, 1, *range(12, 40, 2)])
"""Relative to the unknowns, the likeliest first."""
_STRICT, _LOOSE = 3e-4, 0.05
"""The share of a step by which the residual may miss its linear model: in one try, or in four."""
_EXACT, _SHORTER = 1e-8, 0.4
_PATTERN = np.random.default_rng(0).uniform(0.5, 1.0, 1009)


def is_simple(root: Trial, at: Callable[[Value], Evaluation], solve: Callable[..., Value]) -> bool:
    """`at` evaluates the residual, and `solve` solves with the Jacobian at `root`."""
    probe = _Probe(root, at, solve)
    with np.errstate(all="ignore"):
        step = probe.step(_DISTANCES[0] * (largest(root.u) or 1.0), 0)
        is_open = ~(np.abs(probe.response(step) - step) < _STRICT * step)
        steps = probe.steps()
        while is_open.any():
            if (step := next(steps, None)) is None:
                return False
            is_open &= ~probe.is_straight(step, is_open)
    return True


class _Probe:
    def __init__(
        self, root: Trial, at: Callable[[Value], Evaluation], solve: Callable[..., Value]
    ) -> None:
        self.root, self.u, self.at, self.solve = root, root.u, at, solve

    def step(self, lengths: Value, number: int) -> Value:
        return (self.u + lengths * np.resize(_PATTERN[number:], self.u.shape)) - self.u

    def steps(self) -> Iterator[Value]:
        sizes, size, slopes = np.abs(self.u), largest(self.u), abs(self.root.jacobian())
        terms = slopes @ (sizes if size else sizes + 1)
        # An unknown may be zero. Its unit is what would match the other terms of its equations.
        units = np.fmax(sizes, np.nan_to_num(1 / (slopes.T @ (1 / terms)), posinf=0.0))
        # All may be zero but for rounding, which says nothing of their size.
        absolute, scales = [1.0, units / largest(units)], list[Value]()
        for scale in [size, units, *absolute] if size else absolute:
            if not any(np.all((scale < 10 * other) & (other < 10 * scale)) for other in scales):
                scales.append(scale)
        for number, distance in enumerate(_DISTANCES):
            for scale in scales:
                yield self.step(distance * scale, number)

    @cached_property
    def _error(self) -> Value:
        return np.abs(self.solve(self.root.residual))

    def response(self, step: Value, less_slope: bool = False) -> Value:
        """The step that the residual at `u + step` stands for, or what its slope there misses.

        It is NaN outside the residual's domain.
        """
        try:
            there = self.at(self.u + step)
            if not less_slope:
                return self.solve(there.value)
            slope = there.tangent([step, *[None] * (len(there.function.inputs) - 1)])
            return self.solve(there.value - self.root.residual - slope)
        except (TapeError, ArithmeticError, ValueError):
            return np.full(step.shape, np.nan)

    def is_straight(self, step: Value, among: Value) -> Value:
        """Each side has its own slope, since a root may lie on a kink or end the domain."""
        # Over less than the root's own error, any residual is straight.
        straight, direction = among & (step > self._error), step
        if straight.any():  # Beside a pole, the Jacobian dwarfs all that the residual does.
            responses = np.abs([self.response(step), self.response(-step)])
            straight &= np.fmax(*responses) > _LOOSE * step
        for _ in range(2):
            if not straight.any():
                break
            sides = np.array([self.response(side, True) for side in (direction, -direction)])
            shares = np.fmax(*np.abs(sides)) / step
            straight &= shares < _LOOSE
            if (worst := largest(shares[straight])) < _EXACT:
                break
            # At a fold, what was missed lies in the direction where the residual is flat.
            # Another length makes it unlikely that rounding errors pass for a line again.
            missed = max(np.nan_to_num(sides), key=lambda side: largest((side / step)[straight]))
            step, direction = _SHORTER * step, _SHORTER * missed / worst
        return straight
