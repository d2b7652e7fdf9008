"""A step of an explicit method, with SciPy's choice of the next one."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.ir.types import Value
from tapekit.ode.methods import Method
from tapekit.ode.stepping import MOST_GROWTH, MOST_SHRINKING, SAFETY, STIFF, Stepper

_STIFF = {"DOP853": 3.5, "RK45": 2.3}
"""The step size times the spectral radius, where stability holds a method back."""
_EVIDENCE, _WORTH_SWITCHING = 6, 30
"""Steps that were held back so, and steps that remain."""


def _change(run: Stepper, weights: Value, slopes: Value, h: Any) -> Value:
    """`h` times a weighted sum of slopes.

    For the solution it rounds as SciPy does, and so takes the same steps. For a derivative it saves
    a pass.
    """
    if run.follows:
        return (weights * h) @ slopes
    return weights @ slopes * h


class Explicit:
    """With `watches_stiffness`, it stops where an implicit method would be faster."""

    varying = ("held_back",)

    def __init__(self, method: Method, size: int, watches_stiffness: bool) -> None:
        self.method, self.watches_stiffness, self.held_back = method, watches_stiffness, 0
        self.count = count = len(method.weights)
        self.inner, self.extra = method.stages[: count - 1], method.stages[count:]
        self.exponent, self.has_two_estimates = -1 / method.order, len(method.errors) == 2
        self.slopes = np.empty((len(method.stages) + 1, size))

    def attempt(self, run: Stepper, end: Any, h: Any) -> Any:
        """Tries the step to the time `end`, and returns its scaled error.

        `h` is its signed length.
        """
        slopes, count, tolerance = self.slopes, self.count, run.tolerance
        slopes[0] = run.slope
        self._fill(run, self.inner, end - run.t, h)
        np.add(run.x, _change(run, self.method.weights, slopes[:count], h), out=run.new)
        run.evaluate(end, run.new[: run.read], slopes[count])
        tolerance.rescale(run.x, run.new)
        error = tolerance.norm(_change(run, self.method.errors[0], slopes[: count + 1], h))
        if self.has_two_estimates:
            rough = tolerance.norm(_change(run, self.method.errors[1], slopes[: count + 1], h))
            error = error * error / ((error * error + 0.01 * rough * rough) ** 0.5 + 1e-150)
        return error

    def _fill(self, run: Stepper, stages: Any, width: Any, h: Any) -> None:
        read, slopes, t = run.read, self.slopes, run.t
        x = run.x[:read]
        for k, fraction, weights in stages:
            run.evaluate(
                t + fraction * width, x + _change(run, weights, slopes[:k, :read], h), slopes[k]
            )

    def factor(self, run: Stepper, h: Any, error: Any) -> Any:
        if not error < np.inf:
            return MOST_SHRINKING
        if error == 0:
            return MOST_GROWTH
        return min(max(SAFETY * error**self.exponent, MOST_SHRINKING), MOST_GROWTH)

    def complete(self, run: Stepper, end: Any, h: Any) -> None:
        """Stores the polynomial of an accepted step."""
        if run.keeps:
            self._fill(run, self.extra, end - run.t, h)
            run.rows[run.count, 0] = run.x
            np.matmul(self.method.dense * h, self.slopes, out=run.rows[run.count, 1:])

    def new_slope(self) -> Value:
        return self.slopes[self.count]

    def accept(self, run: Stepper, h: Any, factor: Any) -> Any:
        """The factor by which the next step is longer."""
        if self.watches_stiffness:
            self._watch_stiffness(run, h)
        if run.was_rejected:
            return min(factor, 1.0)
        return factor

    def _watch_stiffness(self, run: Stepper, h: Any) -> None:
        """The last two stages are at one time, and differ most in the fastest modes."""
        slopes, count = self.slopes[:, : run.read], self.count
        rise, move = slopes[count] - slopes[count - 1], self.method.weights @ slopes[:count]
        move -= self.inner[-1][2] @ slopes[: count - 1]
        self.held_back = max(0, self.held_back - 1)
        if rise @ rise > _STIFF[self.method.name] ** 2 * (move @ move):
            self.held_back += 3
            remaining = abs(run.stops[run.last_stop] - run.t)
            if self.held_back > 2 * _EVIDENCE and remaining > _WORTH_SWITCHING * h:
                run.status = STIFF

    def forget(self) -> Any:
        """Called when the state has jumped. It returns the longest next step."""
        return np.inf
