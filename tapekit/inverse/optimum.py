"""Finds the controls that minimise a functional."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from pyadjoint import stop_annotating
from scipy.optimize import OptimizeResult

from tapekit.errors import BranchError, InputError
from tapekit.inverse import by_name
from tapekit.inverse.descent import DEFAULT_TOL, Descent, Iterate, Merit, Outcome
from tapekit.inverse.feasibility import Violation, beyond, described, violations
from tapekit.inverse.lagrangian import Lagrangian, descend_with_constraints
from tapekit.inverse.methods import Method, method_named
from tapekit.inverse.monitor import Monitor
from tapekit.inverse.probe import lower_nearby
from tapekit.inverse.problem import Problem
from tapekit.ir.types import Value
from tapekit.named import unnamed
from tapekit.tape import results

_RESTARTS = 20
_FEASIBLE = 1e-6
"""So far, relatively, a converged point may lie from a constraint at any `tol`."""


def minimize(
    rf: Any,
    method: str = "L-BFGS-B",
    scale: float = 1.0,
    *,
    bounds: Any = None,
    constraints: Any = None,
    inner_product: Any = None,
    tol: float | None = None,
    options: Mapping[str, Any] | None = None,
    callback: Callable[[Any], Any] | None = None,
    logdir: str | os.PathLike[str] | None = None,
) -> Any:
    """The controls that minimise `scale * rf`, starting from the point. The tape is left there.

    If it does not converge, it warns and returns the best feasible point. After an error or Ctrl-C
    the tape is at that point. However it stops, if its last point is infeasible it keeps that one,
    and says which constraint fails.

    Args:
        rf: A functional with one scalar output.
        method: The name of one of SciPy's methods.
        scale: A factor on the functional. A negative one maximises.
        bounds: `[lower, upper]`: numbers, values or None, or lists with one for each control. For
            named parameters each side may have their structure, or that may hold pairs.
        constraints: Functionals of the same controls, in SciPy's forms: `NonlinearConstraint(g,
            lower, upper)`, or `{"type": "eq" or "ineq", "fun": g}`. `LinearConstraint` and
            pyadjoint's constraint classes work too.
        inner_product: A matrix such as the mass matrix, a diagonal, or one for each control.
        tol: It stops when the gradient has fallen by this factor, or as far as rounding allows. At
            the default of 1e-8 and below, the curvature must also show the minimum to be near.
        options: For SciPy. Tolerances among them replace `tol`; `disp=False` hides the progress.
        callback: It gets the controls, as one flat vector, after each iteration. As in SciPy,
            `callback(intermediate_result)` gets them as `.x`, and the value as `.fun`.
        logdir: Where the graph and the convergence curves go, for TensorBoard.

    Returns:
        The values of the controls, in the form that `rf` takes.

    >>> import tapekit as tk
    >>> f = tk.trace(lambda x: (x - 3) ** 2, 0.0)
    >>> tk.minimize(f, bounds=[0, 2], options={"disp": False})
    2.0
    """
    chosen, settings = (
        method_named(method),
        {k: v for k, v in (options or {}).items() if v is not None},
    )
    tol = DEFAULT_TOL if tol is None else tol
    if not (0 < tol < 1 and np.isfinite(scale) and scale):
        raise InputError("tol must lie between 0 and 1, and scale must be a number other than 0.")
    rf, structure = unnamed(rf)
    if structure is not None:
        bounds = by_name.bounds(bounds, structure)
        inner_product = by_name.matrix(inner_product, structure, "inner_product")
    with stop_annotating():
        problem = Problem(rf, bounds, constraints, inner_product, structure)
        if problem.bounded and not chosen.bounds:
            raise InputError(f"{chosen.name} takes no bounds. Use L-BFGS-B, trust-constr or SLSQP.")
        with closing(Monitor(rf, chosen.name, settings.pop("disp", True), logdir)) as monitor:
            run = _Run(problem, float(scale), monitor, callback)
            try:
                outcome = run.descend(chosen, tol, settings)
                complaint = run.complaint(outcome, max([tol, *_tolerances(settings)]))
            except BaseException as error:
                run.leave_after(error)
                raise
        problem.value(problem.objective, run.result.y)
    if complaint is not None:
        warnings.warn(f"{chosen.name} {complaint}", RuntimeWarning, stacklevel=2)
    best = problem.objective.controls.results(problem.controls(run.result.y))
    functionals = [rf, *(getattr(c.function, "functional", None) for c in problem.constraints)]
    point = [origin for functional in functionals for origin in results.of_point(functional)]
    best = results.handed_out(best, "minimize()", point, [scale, bounds, inner_product])
    return best if structure is None else structure.rebuild(best)


def _tolerances(options: dict[str, Any]) -> list[float]:
    return [value for name, value in options.items() if name.endswith("tol")]


class _Point(NamedTuple):
    y: Value
    value: float
    violations: list[Violation]


class _Run:
    def __init__(self, problem: Problem, scale: float, monitor: Monitor, callback: Any) -> None:
        self.problem, self.scale, self.monitor, self.callback = problem, scale, monitor, callback
        self.result = self._last = self._lowest = _Point(problem.start, np.inf, [])
        """The lowest feasible iterate, or the last one while that is infeasible."""
        self._reach = 0.0
        """The norm of the largest iterate."""
        self._wants_result = False
        with suppress(TypeError, ValueError):  # None, and some built-ins, have no signature.
            self._wants_result = list(signature(callback).parameters) == ["intermediate_result"]

    def descend(self, method: Method, tol: float, options: dict[str, Any]) -> Outcome:
        """Run the method, and again from each lower point that is found beside its start."""
        problem, start, before = self.problem, self.problem.start, None
        descent = Descent(Merit(problem, self.scale), start, self._iterated)
        self._note(descent.current)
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

    def complaint(self, outcome: Outcome, tol: float) -> str | None:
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

    def leave_after(self, error: BaseException) -> None:
        self.problem.objective.move(self.problem.controls(self.result.y))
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
