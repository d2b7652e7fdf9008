"""Runs one of SciPy's optimisers, with a test of convergence that no scale or mesh changes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import norm

from tapekit.errors import InputError, TapeError
from tapekit.inverse import remainder
from tapekit.inverse.methods import Method, Units, run_method
from tapekit.inverse.problem import FEW, Problem
from tapekit.ir.types import Value

DEFAULT_TOL = 1e-8
"""A looser tolerance asks for an early stop, and not for the minimum itself."""

_TINY = 1e-300
_ATTEMPTS = 40
_PATIENCE = 15
"""Trust regions count a rejected step as an iteration, and may reject them for ever."""


class Iterate(NamedTuple):
    y: Value
    value: float
    gradient: Value


class Outcome(NamedTuple):
    converged: bool
    reason: str = ""


EXHAUSTED = Outcome(False, "it used up its iterations (see options={'maxiter': ...})")
_ENDLESS = Outcome(False, "it kept going downhill, as where there is no minimum")


def is_failed_solve(error: Exception) -> bool:
    """Firedrake's `ConvergenceError` has no base of its own."""
    known = np.linalg.LinAlgError, ArithmeticError
    return isinstance(error, known) or type(error).__name__ == "ConvergenceError"


class Merit:
    """What is minimised: here the objective itself."""

    def __init__(self, problem: Problem, scale: float) -> None:
        self.problem, self.scale = problem, scale

    def __call__(self, y: Value) -> tuple[float, Value]:
        problem = self.problem
        value = self.scale * float(problem.value(problem.objective, y)[0])
        if not np.isfinite(value):
            return value, np.full(y.shape, np.nan)
        return value, self.scale * problem.gradient(problem.objective, y)

    def hessian(self, y: Value, direction: Value) -> Value:
        return self.scale * self.problem.hessian(self.problem.objective, y, direction)


class Descent:
    """`report(iterate)` is called after each iteration. `current` is the last of them."""

    def __init__(self, merit: Merit, start: Value, report: Callable[[Iterate], None]) -> None:
        self.merit, self.problem, self.report = merit, merit.problem, report
        self.current = self._last = Iterate(start, *merit(start))
        if not np.isfinite([self.current.value, *self.current.gradient]).all():
            raise InputError(
                "The functional or its gradient is not finite at the first point. Start elsewhere; "
                "its check() says where the first NaN arises."
            )
        self.iterations = 0
        self.failure: str | None = None
        """Why the last trial point that failed did so."""

    def steepness(self) -> float:
        return float(np.linalg.norm(self.problem.projected(self.current.y, self.current.gradient)))

    def evaluate(self, y: Value) -> Iterate:
        if not np.array_equal(y, self._last.y):
            try:
                with np.errstate(all="ignore"):
                    value, gradient = self.merit(y)
                if not (np.isfinite(value) and np.isfinite(gradient).all()):
                    raise FloatingPointError("The functional or its gradient is not finite.")
            except Exception as error:
                if not is_failed_solve(error):
                    raise
                self.failure = str(error)
                value, gradient = self._wall(y)
            self._last = Iterate(y.copy(), value, gradient)
        return self._last

    def _wall(self, y: Value) -> tuple[float, Value]:
        """A parabola with its minimum a quarter of the way there. Infinity breaks line searches."""
        base, step = self.current, y - self.current.y
        rise = abs(base.gradient @ step) + 1e-12 * abs(base.value) + _TINY
        return base.value + rise, base.gradient + 4 * rise * step / (step @ step)

    def run_by_scipys_tests(self, method: Method, options: dict[str, Any]) -> Outcome:
        result = self._attempt(method, Units(), -1.0, options)
        return Outcome(bool(result.success), str(result.message))

    def run(self, method: Method, goal: float, tol: float, options: dict[str, Any]) -> Outcome:
        """Go on until the steepness is at most `goal`, and the minimum is near by `tol`.

        SciPy starts afresh, in the units of the new point, whenever it has stopped too early.
        """
        first, aim, length = self.current, goal, first_length(self.current.y)
        for _ in range(_ATTEMPTS):
            before, exhausted = self.current, False
            if self.steepness() > aim:
                gradient = self.problem.projected(before.y, before.gradient)
                units = Units.of(method, length, gradient)
                result = self._attempt(method, units, aim, {**method.tolerances, **options})
                exhausted = result.status == method.exhausted
                if self.current.value > before.value:
                    self.current = before
            if tol > DEFAULT_TOL and self.steepness() <= goal:
                return Outcome(True)
            exhausted |= self.iterations >= options.get("maxiter", np.inf)
            if exhausted and self.steepness() > goal:
                return EXHAUSTED
            y, value, gradient = self.current
            left = remainder.estimate(self.problem, y, gradient, lambda y: self.evaluate(y)[2])
            distance, steepness = float(norm(left.step)), self.steepness()
            near = distance <= _nearness(y, first.y, tol)
            if steepness <= goal and (near or left.decrease <= tol * abs(value)):
                return Outcome(True)
            if exhausted:
                return EXHAUSTED
            if self._is_rounding(left):
                return Outcome(True)
            downhill = -self.problem.projected(y, gradient) * (first_length(y) / steepness)
            has_stepped = self._search(left.step) or self._search(downhill)
            if not (has_stepped or self._is_below(self.current, before)):
                return Outcome(True) if near and steepness <= 1e3 * goal else self._stuck()
            aim = min(aim, np.sqrt(tol) * self.steepness())
            length = float(norm(self.current.y - y)) or first_length(y)
        return _ENDLESS

    def confirm(self, method: Method, tol: float) -> Outcome:
        """Where whole Newton steps are cheap, take them while they are long and lead downhill.

        At a condition of 1e8 and more, a few conjugate gradients see only the steep directions.
        """
        for _ in range(_ATTEMPTS):
            y, value, gradient = self.current
            near = _nearness(y, self.problem.start, tol)
            # Under a prior, a short step may still lower the value by much.
            slight = np.sqrt(tol) * abs(value) if self.problem.whitens_prior else np.inf
            try:
                step = self._newton_step(method, min(near, np.sqrt(slight)))
                decrease = -gradient @ step / 2
                is_small = decrease <= (slight if norm(step) <= near else tol * abs(value))
                if is_small or not self._search(step):
                    return Outcome(True)
            except (TapeError, NotImplementedError):  # There may be no Hessian, or a kink.
                return Outcome(True)
        return Outcome(False, "the minimum is still far off along a direction that is nearly flat")

    def _newton_step(self, method: Method, accuracy: float) -> Value:
        (y, _, gradient), problem = self.current, self.problem
        if problem.whitens_prior:
            return remainder.under_prior(gradient, partial(self.merit.hessian, y), accuracy)
        step, free = np.zeros(y.size), self.free_entries()
        if 0 < free.size <= FEW and gradient[free].any():
            root = remainder.inverse_root(self.hessian_of(free, method.hessian))
            if root.shape[1] < free.size and not method.hessian:  # Differences blur flat ones.
                with suppress(TapeError, NotImplementedError):
                    root = remainder.inverse_root(self.hessian_of(free, True))
            step[free] = -root @ (gradient[free] @ root)
        return step

    def free_entries(self) -> Value:
        y, problem = self.current.y, self.problem
        return np.flatnonzero(problem.varies & (problem.lower < y) & (y < problem.upper))

    def hessian_of(self, entries: Value, by_rule: bool) -> Value:
        """By the merit's own rule, or else from differences of its gradient."""
        y = self.current.y
        product = partial(self.merit.hessian, y) if by_rule else self._difference
        return np.array([product(np.eye(1, y.size, k)[0])[entries] for k in entries.tolist()])

    def _difference(self, unit: Value) -> Value:
        (y, _, gradient), problem = self.current, self.problem
        size = max(abs(y @ unit), 1e-3 * norm(y)) or 1.0
        there = problem.clipped(y + problem.precision**0.4 * size * unit)
        return (self.evaluate(there).gradient - gradient) / norm(there - y)

    def run_with_constraints(self, method: Method, tol: float, options: dict[str, Any]) -> Outcome:
        """SciPy's tests are absolute, so they count only in units that fit the last point."""
        accepted, options = None, {**method.tolerances, **options}
        if method.relative:
            options[method.relative] = tol
        for _ in range(_ATTEMPTS):
            before = self.current
            length = first_length(before.y)
            force = self._typical_gradient(length)
            units = Units.of(method, length, force)
            result = self._attempt(method, units, -1.0, options)
            y = self.current.y
            has_moved = norm(y - before.y) > np.sqrt(tol) * norm(y)
            if not result.success and accepted is not None and not has_moved:
                self.current = accepted
                return Outcome(True)
            if result.status == method.exhausted:
                return EXHAUSTED
            if not result.success:
                return Outcome(False, str(result.message))
            # SLSQP also reports success when its estimate of the Hessian has broken down.
            is_doubted = method.name == "SLSQP" and tol <= DEFAULT_TOL
            has_fitted = 1e-2 * norm(force) <= norm(self._typical_gradient(length))
            if not has_moved or (has_fitted and not is_doubted):
                return Outcome(True)
            accepted = self.current
        return _ENDLESS

    def _typical_gradient(self, length: float) -> Value:
        """At the objective's own minimum, that of a point nearby."""
        y, _, gradient = self.current
        step = np.random.default_rng(0).standard_normal(y.size) * (1e-4 * length / np.sqrt(y.size))
        change = self.evaluate(self.problem.clipped(y + step)).gradient - gradient
        return max(gradient, 1e3 * change, key=lambda vector: float(norm(vector)))

    def _attempt(self, method: Method, units: Units, aim: float, options: dict[str, Any]) -> Any:
        idle = 0

        def iterated(y: Value) -> None:
            nonlocal idle
            idle = idle + 1 if np.array_equal(y, self.current.y) else 0
            self.accept(self.evaluate(y) if not idle else self.current)
            if aim >= 0 and (self.steepness() <= aim or idle >= _PATIENCE):
                raise StopIteration

        if "maxiter" in options:
            options = {**options, "maxiter": max(options["maxiter"] - self.iterations, 1)}
        start, hessian = self.current.y, self.merit.hessian
        result = run_method(
            method, self.problem, start, self.evaluate, hessian, iterated, units, options
        )
        if method.constraints and result.success:
            self.current = self.evaluate(result.x)
        return result

    def accept(self, iterate: Iterate) -> None:
        self.current = iterate
        self.iterations += 1
        self.report(iterate)

    def _is_rounding(self, left: remainder.Remainder) -> bool:
        """Near a minimum the value changes with the square of the step, so rounding stops a line
        search while the step is still the square root of the precision."""
        (y, value, _), precision = self.current, self.problem.precision
        distance, size = float(norm(left.step)), float(norm(y))
        return distance <= min(0.05 * left.probe, np.sqrt(precision) * 20 * size) or (
            left.decrease <= precision**0.6 * abs(value)
            and distance <= precision**0.2 * (size or 1.0)
        )

    def _is_below(self, new: Iterate, old: Iterate) -> bool:
        return new.value < old.value - 100 * self.problem.precision * abs(old.value)

    def _search(self, step: Value) -> bool:
        """Take the longest of some fractions of `step` that leads downhill, if one does."""
        for power in range(12):
            trial = self.evaluate(self.problem.clipped(self.current.y + step / 8**power))
            if self._is_below(trial, self.current):
                self.accept(trial)
                return True
        return False

    def _stuck(self) -> Outcome:
        if self.failure is not None:
            return Outcome(False, f"it found no step past trial points that fail: {self.failure}")
        return Outcome(
            False, "it found no step downhill, as with a kink, a noisy value or a wrong gradient"
        )


def _nearness(y: Value, start: Value, tol: float) -> float:
    """How far the minimum may be from `y`. The start gives a scale to one at the origin."""
    return float(np.sqrt(tol) * (norm(y) + np.sqrt(tol) * norm(start)))


def first_length(y: Value) -> float:
    """One, unless the controls are of quite another size."""
    size = float(norm(y))
    return float(np.clip(1.0, 0.01 * size, 10 * size)) or 1.0
