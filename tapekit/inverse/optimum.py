"""Finds the controls that minimise a functional."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from inspect import signature
from typing import Any

import numpy as np
from pyadjoint import stop_annotating
from scipy.optimize import OptimizeResult

from tapekit.errors import InputError
from tapekit.inverse.descent import DEFAULT_TOL, Descent, Iterate, Merit, Outcome
from tapekit.inverse.lagrangian import Lagrangian, descend_with_constraints
from tapekit.inverse.methods import Method, method_named
from tapekit.inverse.monitor import Monitor
from tapekit.inverse.problem import Problem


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

    - `bounds` is `[lower, upper]`: numbers, values or None, or lists with one for each control.
    - `constraints` are functionals of the same controls, in SciPy's forms:
      `NonlinearConstraint(g, lower, upper)`, or `{"type": "eq" or "ineq", "fun": g}`.
      `LinearConstraint` and pyadjoint's constraint classes work too.
    - `inner_product` is a matrix such as the mass matrix, a diagonal, or one for each control.
    - It stops when the gradient has fallen by the factor `tol`, or as far as rounding allows.
      At the default of 1e-8 and below, the curvature must also show the minimum to be near.
    - `options` go to SciPy. Tolerances among them replace `tol`; `disp=False` hides the progress.
    - `callback` gets the controls, as one flat vector, after each iteration. As in SciPy,
      `callback(intermediate_result)` gets them as `.x`, and the value as `.fun`.
    - `logdir` gets the graph and the convergence curves, for TensorBoard.

    If it does not converge, it warns and returns the best point. After an error or Ctrl-C the
    tape is at the best point.
    """
    chosen, settings = (
        method_named(method),
        {k: v for k, v in (options or {}).items() if v is not None},
    )
    tol = DEFAULT_TOL if tol is None else tol
    if not (0 < tol < 1 and np.isfinite(scale) and scale):
        raise InputError("tol must lie between 0 and 1, and scale must be a number other than 0.")
    with stop_annotating():
        problem = Problem(rf, bounds, constraints, inner_product)
        if problem.bounded and not chosen.bounds:
            raise InputError(f"{chosen.name} takes no bounds. Use L-BFGS-B, trust-constr or SLSQP.")
        with closing(Monitor(rf, chosen.name, settings.pop("disp", True), logdir)) as monitor:
            run = _Run(problem, monitor, callback)
            try:
                outcome = run.descend(chosen, float(scale), tol, settings)
            except BaseException as error:
                run.leave_after(error)
                raise
        problem.value(problem.objective, run.best)
    if not outcome.converged:
        warnings.warn(
            f"{chosen.name} did not converge in {monitor.iterations} iterations: {outcome.reason}. "
            f"The result is the best point found.",
            RuntimeWarning,
            stacklevel=2,
        )
    return problem.objective.controls.results(problem.controls(run.best))


class _Run:
    def __init__(self, problem: Problem, monitor: Monitor, callback: Any) -> None:
        self.problem, self.monitor, self.callback = problem, monitor, callback
        self.best, self.lowest = problem.start, np.inf
        self._wants_result = False
        with suppress(TypeError, ValueError):  # None, and some built-ins, have no signature.
            self._wants_result = list(signature(callback).parameters) == ["intermediate_result"]

    def descend(self, method: Method, scale: float, tol: float, options: dict[str, Any]) -> Outcome:
        problem = self.problem
        descent = Descent(Merit(problem, scale), problem.start, self._iterated)
        self.lowest = descent.current.value
        self._show(descent.current)
        try:
            if problem.constraints and not method.constraints:
                merit = Lagrangian(problem, scale)
                return descend_with_constraints(merit, method, tol, options, self._iterated)
            if any(name.endswith("tol") for name in options):
                outcome = descent.run_by_scipys_tests(method, options)
            elif problem.constraints:
                outcome = descent.run_with_constraints(method, tol, options)
            else:
                outcome = descent.run(method, tol * descent.steepness(), tol, options)
        except _Stop:
            return Outcome(True)
        if outcome.converged:
            self.best = descent.current.y
        return outcome

    def _iterated(self, iterate: Iterate) -> None:
        # Not every method goes downhill all the time. With constraints, the last is the best.
        if self.problem.constraints or iterate.value <= self.lowest:
            self.best, self.lowest = iterate.y, iterate.value
        self._show(iterate)
        if self.callback is not None:
            try:
                self._call_back(iterate.y)
            except StopIteration:
                raise _Stop from None

    def _call_back(self, y: Any) -> None:
        problem, x = self.problem, self.problem.controls(y)
        if self._wants_result:
            value = float(problem.value(problem.objective, y)[0])
            self.callback(intermediate_result=OptimizeResult(x=x, fun=value))
        else:
            self.callback(x)

    def _show(self, iterate: Iterate) -> None:
        problem, y = self.problem, iterate.y
        figures = {
            "value": float(problem.value(problem.objective, y)[0]),
            "gradient": float(np.linalg.norm(problem.projected(y, iterate.gradient))),
        }
        if problem.constraints:
            figures["violation"] = float(problem.violation(y))
        self.monitor.show(figures)

    def leave_after(self, error: BaseException) -> None:
        self.problem.objective.move(self.problem.controls(self.best))
        error.add_note(
            f"tapekit: minimize stopped after {max(self.monitor.iterations, 0)} iterations. The "
            f"tape is at the best point: read it with control.tape_value(), or minimize again."
        )


class _Stop(Exception):
    """The user's callback has asked to stop, in SciPy's way."""
