"""One run of an optimiser on a problem: its restarts, its best point, and the verdict on that."""

from __future__ import annotations

from contextlib import suppress
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult

from tapekit.errors import BranchError
from tapekit.inverse.descent import DEFAULT_TOL, EXHAUSTED, Descent, Iterate, Merit, Outcome
from tapekit.inverse.feasibility import Violation, beyond, described, is_any_near, violations
from tapekit.inverse.lagrangian import Lagrangian, descend_with_constraints
from tapekit.inverse.methods import Method
from tapekit.inverse.monitor import Monitor
from tapekit.inverse.probe import lower_nearby
from tapekit.inverse.problem import Problem
from tapekit.inverse.units import needed_factors
from tapekit.ir.types import Value

_RESTARTS, _RESCALINGS = 20, 3
_FEASIBLE = 1e-6
"""So far, relatively, a converged point may lie from a constraint at any `tol`."""


def _tolerances(options: dict[str, Any]) -> list[float]:
    return [value for name, value in options.items() if name.endswith("tol")]


def is_exact(tol: float, options: dict[str, Any]) -> bool:
    """Whether the user has asked for the minimum itself, and not for an early stop."""
    return tol <= DEFAULT_TOL and not _tolerances(options)


class _Point(NamedTuple):
    y: Value
    value: float
    violations: list[Violation]


class _Feasible(Merit):
    """The objective, where no constraint fails."""

    def __call__(self, y: Value) -> tuple[float, Value]:
        return (np.inf, y) if violations(self.problem, y) else super().__call__(y)


class Run:
    """`monitor` shows each iterate, and `callback` is the user's."""

    problem: Problem
    result: _Point
    """The lowest feasible iterate, or the last one while that is infeasible."""
    _reach: float
    """The norm of the largest iterate."""

    def __init__(self, problem: Problem, scale: float, monitor: Monitor, callback: Any) -> None:
        self.scale, self.monitor, self.callback = scale, monitor, callback
        self._begin(problem)
        self.was_cut_short = False
        """By the callback, or by the limit on iterations."""
        self._wants_result = False
        with suppress(TypeError, ValueError):  # None, and some built-ins, have no signature.
            self._wants_result = list(signature(callback).parameters) == ["intermediate_result"]

    @property
    def x(self) -> Value:
        """The controls of `result`."""
        return self.problem.controls(self.result.y)

    def finish(self, method: Method, tol: float, options: dict[str, Any]) -> str | None:
        """Minimise, and say what is wrong with `result`, if anything is."""
        first, complaint = self.problem, self._attempt(method, tol, options)
        for _ in range(_RESCALINGS):
            factors = None if self.was_cut_short else needed_factors(self.problem, self.result.y)
            if factors is None:
                break
            problem, result = self.problem, self.result
            self._begin(problem.rescaled(factors, result.y))
            further = self._attempt(method, tol, options)
            if complaint is None and self.result.value >= result.value - tol * abs(result.value):
                self.problem, self.result, self.was_cut_short = problem, result, False
                break
            complaint = further
        if complaint is None and is_exact(tol, options) and not self.was_cut_short:
            complaint = self._confirm(first, method, tol)
        return complaint and f"{method.name} {complaint}"

    def _confirm(self, first: Problem, method: Method, tol: float) -> str | None:
        """A prior's own coordinates are those of the `first` problem."""
        if first.whitens_prior and self.problem is not first:
            self.result = self._lowest = self.result._replace(y=first.metric.whiten(self.x))
            self.problem = first
        if is_any_near(self.problem, self.result.y):
            return None
        descent = Descent(_Feasible(self.problem, self.scale), self.result.y, self._iterated)
        try:
            return self._complaint(descent.confirm(method, tol), tol)
        except _Stop:
            self.was_cut_short = True
            return None

    def _begin(self, problem: Problem) -> None:
        self.problem, self._reach = problem, 0.0
        self.result = self._last = self._lowest = _Point(problem.start, np.inf, [])

    def _attempt(self, method: Method, tol: float, options: dict[str, Any]) -> str | None:
        outcome = self._descend(method, tol, options)
        self.was_cut_short |= outcome == EXHAUSTED
        return self._complaint(outcome, max([tol, *_tolerances(options)]))

    def _descend(self, method: Method, tol: float, options: dict[str, Any]) -> Outcome:
        """Run the method, and again from each lower point that is found beside its start."""
        problem, start, before = self.problem, self.problem.start, None
        descent = Descent(Merit(problem, self.scale), start, self._iterated)
        self._note(descent.current)
        descent.iterations = self.monitor.iterations
        try:
            for _ in range(_RESTARTS):
                outcome = self._converge(descent, method, tol, options)
                if not outcome.converged:
                    return outcome
                if before is not None and self._last.value >= before.value:
                    self.result = before  # The constraints have led it back.
                    return outcome
                self.result = before = self._last
                descent.current = descent.evaluate(before.y)
                try:
                    lower = lower_nearby(descent, start)
                except BranchError as error:
                    return Outcome(False, f"it could not look beside its start. {error}")
                if lower is None:
                    return outcome
                problem.start, descent.iterations = lower.y, self.monitor.iterations
                descent.accept(lower)
        except _Stop:
            self.was_cut_short = True
            return Outcome(True)
        return Outcome(False, "it kept finding lower points where the gradient was zero")

    def _converge(
        self, descent: Descent, method: Method, tol: float, options: dict[str, Any]
    ) -> Outcome:
        if self.problem.constraints and not method.constraints:
            merit, done = Lagrangian(self.problem, self.scale), descent.iterations
            return descend_with_constraints(merit, method, tol, options, self._iterated, done)
        if _tolerances(options):
            outcome = descent.run_by_scipys_tests(method, options)
        elif self.problem.constraints:
            outcome = descent.run_with_constraints(method, tol, options)
        else:
            outcome = descent.run(method, tol * descent.steepness(), tol, options)
        self._keep(descent.current.y)
        return outcome

    def _complaint(self, outcome: Outcome, tol: float) -> str | None:
        """What is wrong with the result. A method's own verdict on constraints is not trusted."""
        iterations, failing = self.monitor.iterations, self.result.violations
        if not outcome.converged:
            verdict = f"did not converge in {iterations} iterations: {outcome.reason.rstrip('.')}"
            return f"{verdict}. The result is {_named(failing)}."
        allowed = max(2 * tol, _FEASIBLE)
        failing = beyond(allowed, self._reach, self.problem, self.result.y, failing)
        if failing:
            return f"stopped after {iterations} iterations. The result is {_named(failing)}."
        return None

    def _iterated(self, iterate: Iterate) -> None:
        self._note(iterate)
        if self.callback is not None:
            try:
                self._call_back(iterate.y)
            except StopIteration:
                raise _Stop from None

    def _keep(self, y: Value) -> None:
        problem = self.problem
        value = self.scale * float(problem.value(problem.objective, y)[0])
        self._last = last = _Point(y, value, violations(problem, y))
        self._reach = max(self._reach, float(np.linalg.norm(y)))
        # Not every method goes downhill all the time.
        if not last.violations and value <= self._lowest.value:
            self._lowest = last
        self.result = last if last.violations else self._lowest

    def _call_back(self, y: Any) -> None:
        problem, x = self.problem, self.problem.controls(y)
        if self._wants_result:
            value = float(problem.value(problem.objective, y)[0])
            self.callback(intermediate_result=OptimizeResult(x=x, fun=value))
        else:
            self.callback(x)

    def _note(self, iterate: Iterate) -> None:
        problem, y = self.problem, iterate.y
        self._keep(y)
        figures = {
            "value": self._last.value / self.scale,
            "gradient": float(np.linalg.norm(problem.projected(y, iterate.gradient))),
        }
        if problem.constraints:
            figures["violation"] = max((v.excess for v in self._last.violations), default=0.0)
        self.monitor.show(figures)

    def explain(self, error: BaseException) -> None:
        error.add_note(
            f"tapekit: minimize stopped after {max(self.monitor.iterations, 0)} iterations. The "
            f"tape is at {_named(self.result.violations)}. Read it with control.tape_value(), or "
            f"minimize again."
        )


def _named(failing: list[Violation]) -> str:
    if not failing:
        return "the best point found"
    return f"the last point, which is infeasible: {described(failing)}"


class _Stop(Exception):
    """The user's callback has asked to stop, in SciPy's way."""
