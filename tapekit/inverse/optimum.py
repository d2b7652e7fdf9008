"""Finds the controls that minimise a functional."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
from pyadjoint import annotate_tape, stop_annotating

from tapekit.errors import InputError
from tapekit.inverse import recording
from tapekit.inverse.descent import DEFAULT_TOL
from tapekit.inverse.methods import method_named
from tapekit.inverse.monitor import Monitor
from tapekit.inverse.run import Run
from tapekit.inverse.statement import Statement
from tapekit.ir.types import Shape, Value
from tapekit.tape import results
from tapekit.tape.tape_block import record_tape_block
from tapekit.transforms import methods as taping
from tapekit.transforms.functionals import can_be_cut


def minimize(
    rf: Any,
    method: str = "L-BFGS-B",
    scale: float = 1.0,
    *,
    bounds: Any = None,
    constraints: Any = None,
    prior_precision: Any = None,
    prior_mean: Any = None,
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

    While a tape is recording, the result is taped if the problem depends on taped values. Its
    derivatives follow from the optimality conditions.

    Args:
        rf: A functional with one scalar output. With a prior or for Gauss-Newton, it may give an
            array of residuals r, which stands for `0.5 * sum(r**2)`.
        method: L-BFGS-B, BFGS, CG, Newton-CG, trust-ncg, trust-krylov, trust-constr or SLSQP from
            SciPy; Gauss-Newton; or MMA, from the extra `mma`.
        scale: A factor on the functional. A negative one maximises.
        bounds: `[lower, upper]`: numbers, values or None, or lists with one for each control. For
            named parameters each side may have their structure, or that may hold pairs.
        constraints: Functionals of the same controls, in SciPy's forms: `NonlinearConstraint(g,
            lower, upper)`, or `{"type": "eq" or "ineq", "fun": g}`. `LinearConstraint` and
            pyadjoint's constraint classes work too.
        prior_precision: R, in a term `0.5 * (m - mean) @ R @ (m - mean)` that is added to the
            objective. A number, diagonal, matrix or `LinearOperator`, or one for each control.
            A control whose precision is 0 has no prior.
        prior_mean: That mean: a number, or values like the controls. The default is zero.
        inner_product: A preconditioner such as the mass matrix, in the same forms. The default is
            the prior's precision, or else the identity.
        tol: It stops when the gradient has fallen by this factor, or as far as rounding allows. At
            the default of 1e-8 and below, the curvature must also show the minimum to be near.
        options: For the method. Tolerances among them replace `tol`. `disp=False` hides progress.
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
    chosen, tol = method_named(method), DEFAULT_TOL if tol is None else tol
    options = {name: value for name, value in (options or {}).items() if value is not None}
    is_shown = options.pop("disp", True)
    with stop_annotating():
        if not (0 < tol < 1 and np.isfinite(factor := float(scale)) and factor):
            raise InputError(
                "tol must lie between 0 and 1, and scale must be a number other than 0."
            )
    statement = Statement(
        rf,
        chosen,
        factor,
        bounds=bounds,
        constraints=constraints,
        inner_product=inner_product,
        prior_precision=prior_precision,
        prior_mean=prior_mean,
    )
    misfit, problem = statement.misfit, statement.problem
    settings = recording.Settings(statement.method, tol, options)
    # Without a prior, the scale does not move the optimum.
    weights = results.Origins.of(scale) if statement.precision else []
    is_recordable = annotate_tape() and not weights and recording.is_recordable(statement)
    start = taping.taped_point(misfit.functional) if is_recordable else []
    # The run sets all controls from plain values, so those that it holds would lose their origins.
    held = (
        results.of_point(misfit.functional) if annotate_tape() and not misfit.varies.all() else []
    )
    with (
        stop_annotating(),
        closing(Monitor(misfit.functional, chosen.name, is_shown, logdir)) as monitor,
    ):
        run = Run(problem, statement.scale, monitor, callback)
        try:
            complaint = run.finish(*settings)
        except BaseException as error:
            misfit.move(run.x)
            run.explain(error)
            raise
        run.problem.value(problem.objective, run.result.y)
    if complaint is not None:
        warnings.warn(complaint, RuntimeWarning, stacklevel=2)
    x, has_converged = run.x, complaint is None and not run.was_cut_short
    given = [*results.Origins.of(start), *weights, *held]
    origins = [*statement.origins(), *given] if annotate_tape() else []
    best = None
    if origins and is_recordable and not run.was_cut_short:
        best = _taped(statement, settings, start, x, not has_converged)
    if best is None:
        name = "minimize()" if has_converged else "a minimize() that did not converge"
        best = results.handed_out(misfit.controls.results(x), name, origins)
    if origins and can_be_cut(misfit.functional):
        taping.note_taken(misfit.functional, best if misfit.controls.listed else [best])
    return best if statement.structure is None else statement.structure.rebuild(best)


def _taped(
    statement: Statement, settings: recording.Settings, start: Any, x: Value, doubted: bool
) -> Any:
    """The controls at the optimum, on the tape. The functional moves to where they are."""
    functional, layout = statement.misfit.functional, statement.misfit.controls
    with record_tape_block("minimize"):
        if (flat := recording.recorded(statement, settings, start, x, doubted)) is None:
            return None
        parts = [_part(flat, *pair) for pair in zip(layout.ranges, layout.shapes)]
        best = taping.like_controls(functional, parts)
    with stop_annotating():
        statement.misfit(flat.value[: x.size])
    return best


def _part(flat: Any, span: slice, shape: Shape) -> Any:
    if not shape:
        return flat[span.start]
    return (flat[span] if len(shape) == 1 else np.reshape(flat[span], shape)).copy()
