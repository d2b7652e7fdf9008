"""Records a nonlinear solve."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
from pyadjoint import annotate_tape

from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import Node, data_of, note_constants, record, wrap_result
from tapekit.errors import InputError, locate
from tapekit.graph.graph import describe
from tapekit.graph.place import current_source
from tapekit.nonlinear.equations import Equations, OtherBranchError
from tapekit.nonlinear.newton import Newton, NotConvergedError
from tapekit.nonlinear.ops import ROOT, Iterate, WarmIterate, refuse_checkpointing
from tapekit.solvers.protocol import Solver, check_solver
from tapekit.tape.tape_block import record_tape_block
from tapekit.tape.working import push_tape, recorder_of, working_tape


def solve_nonlinear(
    residual: Callable[[Any], Any],
    u0: Any,
    *,
    jacobian: Callable[[Any], Any] | None = None,
    solver: Solver | None = None,
    rtol: float = 1e-10,
    atol: float = 0.0,
    max_iterations: int = 50,
    warm_start: bool = False,
) -> Any:
    """The `u` with `residual(u) == 0`, by Newton's method from `u0`, in the shape of `u0`.

    `residual` is taped code, and may close over taped values. It is recorded, and replays do not
    call it. Derivatives come from the implicit function theorem. `jacobian(u)` may give the exact
    Jacobian, and `solver` solves the linear systems. The iteration ends when its next step is
    below `atol + rtol * max(abs(u))`, or at rounding level. With `warm_start`, a replay starts
    from the last solution and not from `u0`.
    """
    if not callable(residual) or not (jacobian is None or callable(jacobian)):
        raise InputError("The residual and jacobian= must be functions of the unknown.")
    check_solver(solver)
    newton = _checked_options(rtol, atol, max_iterations)
    guess = lift(u0)
    equations = Equations(residual, jacobian, guess.shape, guess.dtype.kind == "c", newton, solver)
    if not annotate_tape():
        start = equations.packed(data_of(guess))
        with push_tape():
            point, parameters = equations.solved(start)
        u = equations.unpacked(point.u.copy())
        return wrap_result(u, True) if parameters or is_taped(guess) else u
    with record_tape_block("solve_nonlinear"):
        u = _recorded(equations, guess, warm_start)
    # A constant `Array` stays one, since taped values may yet be written into it.
    return wrap_result(u, False) if isinstance(guess, Array) else u


def _checked_options(rtol: Any, atol: Any, max_iterations: Any) -> Newton:
    if not all(isinstance(tol, Real) and 0 <= float(tol) < np.inf for tol in (rtol, atol)):
        raise InputError(f"rtol and atol must be numbers from 0, and are {rtol!r} and {atol!r}.")
    if not isinstance(max_iterations, Integral) or max_iterations < 1:
        raise InputError(f"max_iterations must be an integer from 1, and is {max_iterations!r}.")
    return Newton(float(rtol), float(atol), int(max_iterations))


def _recorded(equations: Equations, guess: Any, warm_start: bool) -> Any:
    recorder = recorder_of(working_tape())
    if warm_start:
        for home in recorder.homes:
            refuse_checkpointing(home.recorder().store)  # type: ignore[union-attr]
    if not is_taped(guess):
        note_constants([guess])
        guess = data_of(guess)
    start = equations.packed(guess)
    try:
        point, parameters = equations.solved(np.array(data_of(start)))
    except (NotConvergedError, OtherBranchError) as error:
        locate(error, describe(Iterate.name, recorder.place, current_source()))
        raise
    if not (parameters or is_taped(start)):
        return equations.unpacked(point.u.copy())
    system = point.system
    op = WarmIterate(system, point.u) if warm_start else Iterate(system)
    solved = Node([start, *parameters]).result(op, point)
    return equations.unpacked(record(ROOT, solved, *parameters))
