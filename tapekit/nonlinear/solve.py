"""Records a nonlinear solve."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from numbers import Integral, Real
from typing import Any

import numpy as np
from pyadjoint import annotate_tape

from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.lifting import lift
from tapekit.arrays.origins import inherit
from tapekit.arrays.recording import data_of, note_constants, wrap_result
from tapekit.errors import BranchError, InputError, locate
from tapekit.ir.types import Value, Values
from tapekit.nonlinear.branches import Branches
from tapekit.nonlinear.equations import Equations, Unknown
from tapekit.nonlinear.newton import Newton, NotConvergedError
from tapekit.nonlinear.ops import (
    Iterate,
    WarmIterate,
    guard_failure,
    record_root,
    refuse_checkpointing,
)
from tapekit.nonlinear.system import Point, Solution, System
from tapekit.solvers.protocol import Solver, check_solver
from tapekit.sweeps.closure import Closure
from tapekit.tape.tape_block import record_tape_block
from tapekit.tape.working import push_tape, recorder_of, working_tape

_NAME = "newton"
_BRANCHES = 20
"""How many branches are tried, when each solution lies on another."""


class OtherBranchError(BranchError): ...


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
    """The `u` with `residual(u) == 0`, by Newton's method.

    Derivatives come from the implicit function theorem.

    Args:
        residual: Taped code, which may close over taped values. It is recorded, and replays do not
            call it.
        u0: The first guess.
        jacobian: `jacobian(u)` may give the exact Jacobian.
        solver: What solves the linear systems. See `tapekit.solvers`.
        rtol, atol: The iteration ends when its next step is below `atol + rtol * max(abs(u))`, or
            at rounding level.
        max_iterations: After so many it raises `SolveError`.
        warm_start: Whether a replay starts from the last solution, and not from `u0`.

    Returns:
        The root, in the shape of `u0`.

    >>> import tapekit as tk
    >>> f = tk.trace(lambda a: tk.solve_nonlinear(lambda u: u**2 - a, 1.0), 4.0)
    >>> round(f(4.0), 8), round(f.derivative(), 8)
    (2.0, 0.25)
    """
    if not callable(residual) or not (jacobian is None or callable(jacobian)):
        raise InputError("The residual and jacobian= must be functions of the unknown.")
    check_solver(solver)
    newton = _checked_options(rtol, atol, max_iterations)
    guess = lift(u0)
    equations = Equations(residual, jacobian, Unknown.like(guess), solver)
    if not annotate_tape():
        parameters = equations.parameters
        parameters.add([equations.unknown.packed(data_of(guess))])
        with push_tape():
            found = _Search(equations, newton)(parameters.values)
        u = equations.unknown.unpacked(found.u.copy())
        closed_over = parameters.arrays[1:]
        return inherit(wrap_result(u, True), closed_over) if closed_over or is_taped(guess) else u
    with record_tape_block("solve_nonlinear"):
        u = _recorded(equations, newton, guess, warm_start)
    # A constant `Array` stays one, since taped values may yet be written into it.
    return wrap_result(u, False) if isinstance(guess, Array) else u


def _checked_options(rtol: Any, atol: Any, max_iterations: Any) -> Newton:
    if not all(isinstance(tol, Real) and 0 <= float(tol) < np.inf for tol in (rtol, atol)):
        raise InputError(f"rtol and atol must be numbers from 0, and are {rtol!r} and {atol!r}.")
    if not isinstance(max_iterations, Integral) or max_iterations < 1:
        raise InputError(f"max_iterations must be an integer from 1, and is {max_iterations!r}.")
    return Newton(float(rtol), float(atol), int(max_iterations))


def _recorded(equations: Equations, newton: Newton, guess: Any, warm_start: bool) -> Any:
    recorder = recorder_of(working_tape())
    if warm_start:
        for home in recorder.homes:
            refuse_checkpointing(home.recorder().store)  # type: ignore[union-attr]
    if not is_taped(guess):
        note_constants([guess])
        guess = data_of(guess)
    unknown, parameters = equations.unknown, equations.parameters
    search = _Search(equations, newton)
    parameters.add([unknown.packed(guess)])
    start, operands = parameters.values[0], parameters.arrays
    try:
        found = search(parameters.values)
    except (NotConvergedError, OtherBranchError) as error:
        from tapekit.view.checks.residuals import inside

        for finding in inside(error):
            error.args = (f"{error.args[0]}\n{finding}",)
        locate(error, recorder.describe(_NAME))
        if isinstance(error, NotConvergedError) and any(map(is_taped, operands)):
            search.branches.close(error.last - start)
            guard_failure(_NAME, search, operands, error)
        raise
    if not any(map(is_taped, operands)):
        return unknown.unpacked(found.u.copy())
    search.branches.close(found.u - start)
    op = (WarmIterate if warm_start else Iterate)(_NAME, search, found)
    return unknown.unpacked(record_root(op, found, operands)[1])


class _Search:
    """Solves on the branch of the guess, and then on that of each solution until one stays.

    A replay takes the same way, so of several solutions it finds the one that the program would.
    """

    def __init__(self, equations: Equations, newton: Newton) -> None:
        self.branches, self.newton = Branches(equations.record), newton

    def compiled(self, compile: Callable[[Closure], Closure]) -> _Search:
        other = copy(self)
        other.branches = copy(self.branches)
        other.branches.systems = [
            System(compile(each.function), each.span, each.pattern, each.solver)
            for each in self.branches.systems
        ]
        return other

    def __call__(self, parameters: Values) -> Solution:
        guess = at = np.array(parameters[0])
        for _ in range(_BRANCHES):
            system = self.branches.at(at, parameters, exactly=at is not guess).system
            try:
                point = self._root_on(system, guess, at, parameters)
            except NotConvergedError as error:
                point = Point(system, error.last, parameters)
                if at is not guess or point.keeps_branches():
                    raise
            if point.keeps_branches():
                point.check_jacobian()
                return Solution(point)
            at = point.u
        raise OtherBranchError(
            f"Each of {_BRANCHES} solutions lay on another branch or mask of the residual than it "
            f"was found with. Write them with np.where, which chooses at each iterate."
        )

    def _root_on(self, system: System, guess: Value, at: Value, parameters: Values) -> Point:
        """From the guess, or else from `at`, which lies on this branch."""
        if at is not guess:
            with suppress(NotConvergedError):
                point = self._root_from(system, guess, parameters)
                if point.keeps_branches():
                    return point
        return self._root_from(system, at, parameters)

    def _root_from(self, system: System, start: Value, parameters: Values) -> Point:
        try:
            u = self.newton.solve(lambda u: Point(system, u, parameters), system.factor, start)
        except NotConvergedError as error:
            last = Point(system, error.last, parameters)
            error.evaluated = system.function, last.inputs
            if last.keeps_branches():
                last.check_jacobian()
            raise
        return Point(system, u, parameters)
