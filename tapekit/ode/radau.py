"""A step of the Radau IIA method of order five, as Hairer and Wanner describe it.

The changes `Z` of the state at its three stages solve `A⁻¹ Z / h = f(x + Z)`. `A⁻¹` has a real
eigenvalue and a complex pair, so each iteration solves one system of each kind.

A derivative's equation has the Jacobian of the solution in each block of its diagonal. What lies
below that is left to the iteration, which takes one more turn for each level.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from tapekit.ir.types import Value
from tapekit.ode.methods import Method, table
from tapekit.ode.stepping import MOST_GROWTH, MOST_SHRINKING, SAFETY, Stepper

_ITERATIONS, _LENIENCY = 6, 0.5
_AFTER_A_JUMP = 1.2
_POWERS = table([1, 2, 3])
_GOING, _CONVERGED, _DIVERGED = range(3)


@cache
def modes(method: Method) -> tuple[Value, Value, Value, tuple[float, float, float]]:
    """`A⁻¹`, the maps to its modes and back, and its eigenvalues. Each is in three real parts."""
    inverse = np.linalg.inv(method.weights)
    values, vectors = np.linalg.eig(inverse)
    order = np.argsort(values.imag)[[1, 2, 0]]
    values, out, into = values[order], vectors[:, order], np.linalg.inv(vectors[:, order])
    back = np.stack([out[:, 0].real, 2 * out[:, 1].real, -2 * out[:, 1].imag], 1)
    shifts = float(values[0].real), float(values[1].real), float(values[1].imag)
    return table(inverse), table([into[0].real, into[1].real, into[1].imag]), table(back), shifts


class Radau:
    """`lag` counts the levels below the diagonal. `solver` is from `stage_solvers.py`."""

    varying = "iterations", "knows_past", "is_current", "knows_jacobian", "jacobians"

    def __init__(
        self, method: Method, run: Stepper, solver: Any, lag: int, accuracy: float
    ) -> None:
        size = run.tolerance.size
        self.leniency = (
            1.0 if run.keeps else max(1.0, _LENIENCY * run.tolerance.accuracy ** (-1 / 3))
        )
        """The estimate is of the polynomial. The error at the step's end is two orders smaller."""
        self.method, self.solver, self.lag, self.accuracy = method, solver, lag, accuracy
        self.inverse, self.into, self.out, (self.shift, *_) = modes(method)
        self.z, self.slopes, self.change, self.past = np.zeros((4, 3, size))
        self.estimate = np.empty(size)
        self.rate = self.latest_error = self.last_h = self.last_error = self.factored_h = 0.0
        self.first_h = np.inf
        self.iterations = self.jacobians = 0
        self.knows_past = self.knows_jacobian = self.is_current = False
        """The last says that the Jacobian is of this step."""

    def attempt(self, run: Stepper, end: Any, h: Any) -> Any:
        """Tries the step to the time `end`, and returns its scaled error.

        `h` is its signed length.
        """
        outcome = _GOING
        while outcome == _GOING:
            self._factorise(run, h)
            outcome = self._iterate(run, end - run.t, h)
            if outcome == _DIVERGED and not self.is_current:
                outcome, self.knows_jacobian = _GOING, False
        if outcome == _DIVERGED:
            self.factored_h = 0.0
            return np.inf
        run.new[:] = run.x + self.z[2]
        return self._error(run, h)

    def _factorise(self, run: Stepper, h: Any) -> None:
        if not self.knows_jacobian:
            self.solver.linearise(run.t, run.equation.state(run.t, run.x))
            self.knows_jacobian, self.is_current, self.factored_h = True, True, 0.0
            self.jacobians += 1
        if abs(self.factored_h / h - 1) > self.solver.slack:
            self.factored_h = self.solver.factorise(h)

    def _iterate(self, run: Stepper, width: Any, h: Any) -> Any:
        z, read, tolerance = self.z, run.read, run.tolerance
        self._predict(abs(h))
        outcome, last, self.iterations, self.rate = _GOING, 0.0, 0, 0.0
        while outcome == _GOING:
            for k, fraction, _ in self.method.stages:
                run.evaluate(run.t + fraction * width, run.x[:read] + z[k, :read], self.slopes[k])
            self._correct(run, h)
            self.iterations += 1
            if self.iterations <= 1 + self.lag:
                tolerance.rescale(run.x, run.x + z[2])
            ratios = self.change / tolerance.scale
            size = ((ratios * ratios).sum() / 3) ** 0.5 / tolerance.root
            outcome = self._outcome(size, last)
            last = size
        return outcome

    def _predict(self, h: Any) -> None:
        if self.knows_past and h < 2 * MOST_GROWTH * self.last_h:
            for k, fraction, _ in self.method.stages:
                self.z[k] = ((1 + fraction * h / self.last_h) ** _POWERS - 1) @ self.past
        else:
            self.z[:] = 0.0

    def _correct(self, run: Stepper, h: Any) -> None:
        read = run.read
        loads = self.into @ (self.slopes[:, :read] - self.inverse @ self.z[:, :read] / h)
        self.solver.divide(loads[0])
        self.solver.divide_pair(loads[1], loads[2])
        self.change[:, :read] = self.out @ loads
        if read < run.tolerance.size:
            integrals = self.method.weights @ self.slopes[:, read:] * h
            self.change[:, read:] = integrals - self.z[:, read:]
        self.z[:] += self.change

    def _outcome(self, size: Any, last: Any) -> Any:
        """After a correction of this `size`."""
        if not size < np.inf:
            return _DIVERGED
        if size <= 1e-6 * self.accuracy:
            return _CONVERGED
        if self.iterations == 1:
            return _GOING
        self.rate = size / last
        if size * self.rate < self.accuracy * (1 - self.rate):
            return _CONVERGED
        if self.iterations <= 1 + self.lag:
            return _GOING
        if self.rate >= 1 and size < self.accuracy:  # It has reached rounding errors.
            return _CONVERGED
        left = 1.0 * (_ITERATIONS + self.lag - self.iterations)
        if size * self.rate ** (left + 1) < self.accuracy * (1 - self.rate):
            return _GOING
        return _DIVERGED

    def _error(self, run: Stepper, h: Any) -> Any:
        """The second estimate leaves out what the step damps, as the equation does. A polynomial
        does not follow such a transient, so a run that keeps them resolves it if it can."""
        run.tolerance.rescale(run.x, run.new)
        defect = self.method.errors @ self.z / h
        self.estimate[:] = run.slope + defect
        error = self._filtered(run, h)
        if error > 1 and (not run.keeps or abs(h) < 1e-11 * abs(run.t)):
            run.evaluate(run.t, run.x[: run.read] + self.estimate[: run.read], self.slopes[0])
            self.estimate[:] = self.slopes[0] + defect
            error = self._filtered(run, h)
        return error

    def _filtered(self, run: Stepper, h: Any) -> Any:
        self.solver.divide(self.estimate[: run.read])
        self.estimate[run.read :] *= h / self.shift
        return run.tolerance.norm(self.estimate) / self.leniency

    def factor(self, run: Stepper, h: Any, error: Any) -> Any:
        """Gustafsson's rule, which also looks at how the error has changed."""
        self.latest_error = error
        if not error < np.inf:
            return 0.5
        if error == 0:
            return MOST_GROWTH
        turns = max(1, self.iterations - self.lag)
        factor = SAFETY * (2 * _ITERATIONS + 1) / (2 * _ITERATIONS + turns) * error**-0.25
        if self.knows_past and self.last_error > 0:
            factor *= min(1.0, h / self.last_h * (self.last_error / error) ** 0.25)
        factor = min(max(factor, MOST_SHRINKING), MOST_GROWTH)
        if error < 1:
            return factor
        return min(self.solver.best_step(factor * h) / h, SAFETY)

    def complete(self, run: Stepper, end: Any, h: Any) -> None:
        """The slope at the end of a good step, and its polynomial."""
        run.evaluate(end, run.new[: run.read], self.slopes[2])
        self.change[:] = self.method.dense @ self.z
        if run.keeps:
            run.rows[run.count, 0] = run.x
            run.rows[run.count, 1:] = self.change

    def new_slope(self) -> Value:
        return self.slopes[2]

    def accept(self, run: Stepper, h: Any, factor: Any) -> Any:
        """The factor by which the next step is longer. It is 1 if that spares a factorisation."""
        self.past[:] = self.change
        if not self.knows_past:
            self.first_h = h * max(1.0, factor)
        self.knows_past, self.is_current = True, False
        self.last_h, self.last_error = h, self.latest_error
        if self.iterations > 2 + self.lag and self.rate > self.solver.stale_rate:
            self.knows_jacobian = False
        if self.knows_jacobian and factor > SAFETY and factor < self.solver.worth_growing:
            return max(1.0, min(abs(self.factored_h) / h, factor))
        return self.solver.best_step(factor * h) / h

    def forget(self) -> Any:
        """The state has jumped. The next step is best not much longer than after the last jump."""
        self.knows_past = False
        return self.solver.best_step(_AFTER_A_JUMP * self.first_h)
