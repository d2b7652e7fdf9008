"""The optimisers: what each takes, and a run of one in units that suit it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize
from scipy.sparse.linalg import LinearOperator

from tapekit.errors import InputError
from tapekit.inverse.fitting import fit
from tapekit.inverse.mma import mma
from tapekit.inverse.problem import Constraint, Problem
from tapekit.ir.types import Value

GAUSS_NEWTON = "Gauss-Newton"
_TINY = 1e-300


class Method(NamedTuple):
    name: str
    tolerances: dict[str, float]
    """SciPy's own tests are absolute. These settings leave the decision to ours."""
    bounds: bool = False
    hessian: bool = False
    constraints: bool = False
    exhausted: int = 1
    """The status of a result that has used up its iterations."""
    relative: str = ""
    """With constraints, the option that takes `tol`."""

    @property
    def scipy_name(self) -> str:
        return "trust-ncg" if self.name == GAUSS_NEWTON else self.name


_METHODS = [
    Method("L-BFGS-B", {"gtol": 0.0, "ftol": 0.0}, bounds=True),
    Method("BFGS", {"gtol": 0.0}),
    Method("CG", {"gtol": 0.0}),
    Method("Newton-CG", {"xtol": 0.0}, hessian=True),
    Method("trust-ncg", {"gtol": _TINY, "max_trust_radius": 1e100}, hessian=True),
    Method("trust-krylov", {"gtol": _TINY, "max_trust_radius": 1e100}, hessian=True),
    Method(
        "trust-constr",
        {"xtol": 1e-10, "gtol": 0.0},  # Its test of the gradient forgets the barrier.
        bounds=True,
        hessian=True,
        constraints=True,
        exhausted=0,
    ),
    Method("SLSQP", {"ftol": 1e-11, "maxiter": 1000}, bounds=True, constraints=True, exhausted=9),
    Method(GAUSS_NEWTON, {"gtol": _TINY, "max_trust_radius": 1e100}, hessian=True),
    Method("MMA", {}, bounds=True, constraints=True, relative="xtol"),
]

LEAST_SQUARES = Method(GAUSS_NEWTON, {"xtol": 1e-14}, bounds=True, hessian=True, exhausted=0)
"""Gauss-Newton where the whole Jacobian is cheap, without constraints."""


def method_named(name: Any) -> Method:
    for method in _METHODS:
        if method.name.lower() == str(name).lower().replace("gauss-newton-cg", "gauss-newton"):
            return method
    raise InputError(f"No method {name!r}. Choose from {', '.join(m.name for m in _METHODS)}.")


class Units(NamedTuple):
    """SciPy's first steps and inner tolerances take lengths and gradients of one for granted."""

    length: float = 1.0
    value: float = 1.0

    @staticmethod
    def of(method: Method, length: float, gradient: Value) -> Units:
        length = 2.0 ** round(np.log2(length))  # Exact, so a point on a bound stays on it.
        slope = float(np.linalg.norm(gradient, 1 if method.name == "Newton-CG" else 2))
        return Units(length, length * slope or 1.0)


def run_method(
    method: Method,
    problem: Problem,
    start: Value,
    evaluate: Callable[[Value], tuple[Value, float, Value]],
    hessian: Callable[[Value, Value], Value],
    iterated: Callable[[Value], None],
    units: Units,
    options: dict[str, Any],
) -> Any:
    if method == LEAST_SQUARES:
        return fit(problem, start, evaluate, iterated, **options)
    length, unit = units

    def inside(z: Value) -> Value:
        y = problem.clipped(length * z)
        if method.constraints:  # These land a rounding error beside a bound.
            for bound in (problem.lower, problem.upper):
                y = np.where(np.abs(y - bound) <= 1e-14 * np.abs(y).max(), bound, y)
        return y

    def function(z: Value) -> tuple[float, Value]:
        y, value, gradient = evaluate(inside(z))
        # trust-constr steps over the bounds, where the model is continued as a plane.
        return (value + gradient @ (length * z - y)) / unit, gradient * (length / unit)

    def callback(intermediate_result: Any) -> None:
        iterated(inside(intermediate_result.x))

    extra: dict[str, Any] = {}
    if method.hessian:
        extra["hessp"] = lambda z, v: hessian(length * z, v) * (length / unit * length)
    if problem.bounded:
        extra["bounds"] = optimize.Bounds(problem.lower / length, problem.upper / length)
    if method.constraints:
        extra["constraints"] = [
            _for_scipy(problem, constraint, method, start, length)
            for constraint in problem.constraints
        ]
    result = optimize.minimize(
        function,
        start / length,
        jac=True,
        method=mma if method.name == "MMA" else method.scipy_name,
        callback=callback,
        options=options,
        **extra,
    )
    result.x = inside(result.x)
    if method.name == "trust-constr" and result.status == 4:  # The run judges feasibility itself.
        result.success = True
    return result


def _for_scipy(
    problem: Problem, constraint: Constraint, method: Method, start: Value, length: float
) -> Any:
    function, lower, upper = constraint
    slope = problem.slopes(constraint, start)
    unit = slope * length

    def jacobian(z: Value) -> Value:
        return problem.jacobian(function, length * z) / slope[:, None]

    def hessian(z: Value, weights: Value) -> Any:
        y, weights = length * z, weights * (length / slope)
        return LinearOperator(
            (y.size, y.size), lambda v: problem.hessian(function, y, v, weights), dtype=float
        )

    return optimize.NonlinearConstraint(
        lambda z: problem.value(function, length * z) / unit,
        lower / unit,
        upper / unit,
        jacobian,
        **({"hess": hessian} if method.hessian else {}),
    )
