"""Runs one of SciPy's optimisers, with a test of convergence that no scale or mesh changes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize
from scipy.sparse.linalg import LinearOperator

from tapekit.errors import InputError
from tapekit.inverse.problem import Problem
from tapekit.ops.base import Value

_TINY = 1e-300


class Method(NamedTuple):
    name: str
    tolerances: dict[str, float]
    """SciPy's own tests are absolute. These settings leave the decision to ours."""
    bounds: bool = False
    hessian: bool = False
    constraints: bool = False


_METHODS = [
    Method("L-BFGS-B", {"gtol": 0.0, "ftol": 0.0}, bounds=True),
    Method("BFGS", {"gtol": 0.0}),
    Method("CG", {"gtol": 0.0}),
    Method("Newton-CG", {"xtol": 0.0}, hessian=True),
    Method("trust-ncg", {"gtol": _TINY, "max_trust_radius": 1e100}, hessian=True),
    Method("trust-krylov", {"gtol": _TINY, "max_trust_radius": 1e100}, hessian=True),
    Method("trust-constr", {"xtol": 1e-14}, bounds=True, hessian=True, constraints=True),
    Method("SLSQP", {"ftol": 1e-10}, bounds=True, constraints=True),
]


def method_named(name: Any) -> Method:
    for method in _METHODS:
        if method.name.lower() == str(name).lower():
            return method
    raise InputError(f"No method {name!r}. Choose from {', '.join(m.name for m in _METHODS)}.")


class Iterate(NamedTuple):
    y: Value
    value: float
    gradient: Value


class Outcome(NamedTuple):
    converged: bool
    reason: str = ""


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

    def run(self, method: Method, goal: float | None, options: dict[str, Any]) -> Outcome:
        """Go on until the steepness is at most `goal`. With None, SciPy's own tests decide."""
        problem, unit = self.problem, 1.0
        if goal is not None:
            if self.steepness() <= goal and not (method.constraints and problem.constraints):
                return Outcome(True)
            # SciPy's first steps and inner tolerances take a gradient of size one for granted.
            norm = 1 if method.name == "Newton-CG" else 2
            unit = float(np.linalg.norm(self.current.gradient, norm)) or 1.0
            own = {"gtol": goal / unit} if method.name == "trust-constr" else {}
            options = {**method.tolerances, **own, **options}

        def function(y: Value) -> tuple[float, Value]:
            _, value, gradient = self.evaluate(y)
            return value / unit, gradient / unit

        def iterated(intermediate_result: Any) -> None:
            self.current = self.evaluate(intermediate_result.x)
            self.iterations += 1
            self.report(self.current)
            if goal is not None and not method.constraints and self.steepness() <= goal:
                raise StopIteration

        extra: dict[str, Any] = {}
        if method.hessian:
            extra["hessp"] = lambda y, direction: self.merit.hessian(y, direction) / unit
        if problem.bounded:
            extra["bounds"] = optimize.Bounds(problem.lower, problem.upper)
        if method.constraints:
            extra["constraints"] = _for_scipy(problem, method)
        start = self.current.y.copy()
        result = optimize.minimize(
            function,
            start,
            jac=True,
            method=method.name,
            callback=iterated,
            options=options,
            **extra,
        )
        if method.constraints and result.success:
            self.current = self.evaluate(result.x)
        if goal is None or method.constraints:
            return Outcome(bool(result.success), str(result.message))
        return self._judged(goal, result)

    def _judged(self, goal: float, result: Any) -> Outcome:
        steepness, (y, value, _) = self.steepness(), self.current
        # Near a minimum the value changes with the square of the step, so rounding stops a line
        # search while the gradient is still the square root of the precision.
        at_rounding = steepness * np.linalg.norm(y) <= 1e-5 * abs(value) or steepness <= 1e3 * goal
        ran_out = result.status == 1
        if steepness <= goal or (at_rounding and not ran_out):
            return Outcome(True)
        if ran_out:
            return Outcome(False, "it used up its iterations (see options={'maxiter': ...})")
        if self.failure is not None:
            return Outcome(False, f"it found no step past trial points that fail: {self.failure}")
        return Outcome(False, "it found no step downhill, as with a kink or a wrong gradient")


def _for_scipy(problem: Problem, method: Method) -> list[Any]:
    def convert(function: Any, lower: Value, upper: Value) -> Any:
        def jacobian(y: Value) -> Value:
            return np.array([problem.gradient(function, y, row) for row in np.eye(len(lower))])

        def hessian(y: Value, weights: Value) -> Any:
            return LinearOperator(
                (y.size, y.size), lambda v: problem.hessian(function, y, v, weights), dtype=float
            )

        second = {"hess": hessian} if method.hessian else {}
        return optimize.NonlinearConstraint(
            lambda y: problem.value(function, y), lower, upper, jacobian, **second
        )

    return [convert(*constraint) for constraint in problem.constraints]
