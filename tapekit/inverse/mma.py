"""NLopt's method of moving asymptotes, as a custom method of `scipy.optimize.minimize`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from tapekit.errors import InputError
from tapekit.ir.types import Value

_ACCURACY = 1e-7
"""Of each step, which comes from a dual problem. It meets a constraint from either side."""


def mma(
    fun: Callable[[Value], float],
    x0: Value,
    *,
    jac: Callable[[Value], Value],
    callback: Callable[..., None],
    bounds: Any,
    constraints: Sequence[Any],
    args: Any,
    hess: Any,
    hessp: Any,
    maxiter: int = 15_000,
    xtol: float = 0.0,
    ftol: float = 0.0,
    **parameters: float,
) -> OptimizeResult:
    """Each evaluation counts as an iteration. `parameters` are NLopt's own, such as `rho_init`."""
    try:
        import nlopt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "MMA needs NLopt: pip install 'tapekit[mma]'", name="nlopt"
        ) from error

    optimiser, reach = nlopt.opt(nlopt.LD_MMA, x0.size), np.ones(x0.size)
    if bounds is not None:
        optimiser.set_lower_bounds(bounds.lb)
        optimiser.set_upper_bounds(bounds.ub)
        reach = np.where(np.isfinite(bounds.ub - bounds.lb), (bounds.ub - bounds.lb) / 2, 1.0)
    last, errors = [x0], list[BaseException]()

    def unit_of(gradient: Value) -> Value:
        """NLopt damps each entry as if it changed the function by about one over its range."""
        unit = np.mean(np.abs(gradient) * reach, axis=-1)
        return np.where(unit > 0, unit, 1.0)

    def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
        """NLopt would turn an error of a callback into one of its own."""

        def call(*arguments: Any) -> Any:
            try:
                return 0.0 if errors else function(*arguments)
            except BaseException as error:
                errors.append(error)
                optimiser.force_stop()
                return 0.0

        return call

    first, unit = fun(x0), float(unit_of(jac(x0)))

    def objective(x: Value, gradient: Value) -> float:
        value = fun(x)
        if gradient.size:
            gradient[:] = jac(x) / unit
        if not np.array_equal(x, last[0]):
            last[0] = x.copy()
            callback(OptimizeResult(x=last[0]))
        return (value - first) / unit

    optimiser.set_min_objective(guarded(objective))
    for constraint in constraints:
        inequality, count = _inequality(constraint, x0, unit_of)
        optimiser.add_inequality_mconstraint(guarded(inequality), np.zeros(count))
    for name, value in parameters.items():
        if name not in _PARAMETERS:
            known = ", ".join(["maxiter", "xtol", "ftol", *_PARAMETERS])
            raise InputError(f"MMA has no option {name!r}. It takes {known}.")
        optimiser.set_param(name, value)
    optimiser.set_maxeval(int(maxiter) + 1)
    optimiser.set_xtol_rel(xtol and max(xtol, _ACCURACY))
    optimiser.set_ftol_abs(ftol * abs(first) / unit)
    x = None
    with suppress(nlopt.ForcedStop, nlopt.RoundoffLimited):
        x = optimiser.optimize(x0)
    if errors and not isinstance(errors[0], StopIteration):
        raise errors[0]
    is_exhausted = optimiser.last_optimize_result() == nlopt.MAXEVAL_REACHED
    if x is not None and not np.array_equal(x, last[0]):
        with suppress(StopIteration):
            callback(OptimizeResult(x=x))
    return OptimizeResult(
        x=last[0] if x is None else x,
        status=int(is_exhausted),
        success=not is_exhausted,
        message="it used up its iterations",
    )


_PARAMETERS = "rho_init", "inner_maxeval", "dual_ftol_rel", "dual_maxeval"


def _inequality(
    constraint: Any, x0: Value, unit_of: Callable[[Value], Value]
) -> tuple[Callable[..., None], int]:
    """A row that must not be positive for each finite limit, and how many those are."""
    if (constraint.lb == constraint.ub).any():
        raise InputError(
            "MMA takes no equality constraints. Give the one limit that the objective pushes "
            "against, as an upper limit on a volume is. Or use L-BFGS-B or SLSQP."
        )
    limits = np.concatenate([constraint.lb, constraint.ub])
    finite = np.flatnonzero(np.isfinite(limits))
    entries, signs = finite % len(constraint.lb), np.where(finite < len(constraint.lb), -1.0, 1.0)
    factors = signs / unit_of(constraint.jac(x0)[entries])

    def rows(result: Value, x: Value, gradient: Value) -> None:
        result[:] = factors * (constraint.fun(x)[entries] - limits[finite]) + _ACCURACY * x.size
        if gradient.size:
            gradient[:] = factors[:, None] * constraint.jac(x)[entries]

    return rows, len(finite)
