"""Gauss-Newton for small problems, by SciPy's `least_squares`.

With the whole Jacobian each step is exact. For a few controls the trust region takes its shape from
the columns, so their units do not matter. For a field it is that of the inner product.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numpy as np
from numpy.linalg import norm
from scipy.optimize import OptimizeResult, least_squares

from tapekit.inverse.objective import Objective
from tapekit.inverse.problem import FEW, Problem
from tapekit.inverse.remainder import inverse_root
from tapekit.ir.types import Value

_MOST_CONTROLS, _MOST_SWEEPS, _MOST_ENTRIES = 500, 200, 10**7


def is_small(rows: int, columns: int) -> bool:
    """Whether a Jacobian and its SVD cost little more than the conjugate gradients of a step."""
    has_room = columns <= _MOST_CONTROLS and rows * columns <= _MOST_ENTRIES
    return has_room and min(rows, columns) <= _MOST_SWEEPS


def fit(
    problem: Problem,
    start: Value,
    evaluate: Callable[[Value], Any],
    iterated: Callable[[Value], None],
    maxiter: int = 1000,
    **options: Any,
) -> OptimizeResult:
    """`evaluate` notes why a trial point fails, and raises if that is no failed solve."""
    objective, is_free = cast(Objective, problem.objective), problem.lower < problem.upper
    prior, root, rows = objective.prior, np.zeros((start.size, 0)), np.zeros((0, start.size))
    if prior is not None:  # It adds residuals, which its gradient gives.
        precision = np.array([problem.hessian(prior, start, unit) for unit in np.eye(start.size)])
        rows = (root := inverse_root(precision)).T @ precision

    def residuals_at(y: Value) -> Value:
        problem.value(objective, y)
        more = problem.gradient(prior, y) @ root if prior else []
        return np.append(np.sqrt(objective.scale) * objective.outputs, more)

    def jacobian_at(y: Value) -> Value:
        own = np.sqrt(objective.scale) * problem.jacobian(objective, y)
        return np.vstack([own, rows])[:, is_free]

    # SciPy's margins at the bounds are absolute. Powers of two keep a point on its bound.
    first, slopes, last = residuals_at(start), norm(jacobian_at(start), axis=0), start
    unit = float(norm(first)) or 1.0
    if is_field := start.size > FEW and not problem.bounded:
        slopes = np.full(start.size, unit)
    lengths = np.ldexp(1.0, np.frexp(unit / np.where(slopes > 0, slopes, unit))[1])

    def whole(z: Value) -> Value:
        y = start.copy()
        y[is_free] = lengths * z
        return y

    def residuals(z: Value) -> Value:
        with suppress(Exception), np.errstate(all="ignore"):
            if np.isfinite(found := residuals_at(whole(z))).all():
                return found / unit
        evaluate(whole(z))
        return np.full(first.shape, np.nan)

    def jacobian(z: Value) -> Value:
        if not np.isfinite(found := jacobian_at(whole(z))).all():
            evaluate(whole(z))
            raise FloatingPointError
        return found * (lengths / unit)

    def callback(intermediate_result: OptimizeResult) -> None:
        nonlocal last
        iterated(last := whole(intermediate_result.x))
        if intermediate_result.nit >= maxiter:
            raise StopIteration

    try:
        result = least_squares(
            residuals,
            start[is_free] / lengths,
            jacobian,
            (problem.lower[is_free] / lengths, problem.upper[is_free] / lengths),
            "dogbox" if problem.bounded else "trf",  # The second never reaches a bound.
            x_scale=1.0 if is_field else "jac",
            callback=callback,
            **{"ftol": None, "gtol": None, "xtol": None, "max_nfev": 10 * maxiter, **options},
        )
    except FloatingPointError:
        return OptimizeResult(x=last, success=False, status=-1, message="a Jacobian is not finite")
    result.x = whole(result.x)
    return result
