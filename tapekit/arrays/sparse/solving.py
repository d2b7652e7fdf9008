"""Records solves, so that each matrix is factorised once."""

from __future__ import annotations

from collections import deque
from typing import Any
from weakref import ref

import numpy as np

from tapekit.arrays import origins
from tapekit.arrays.array import Array, carrier, is_live
from tapekit.arrays.recording import Node, data_of, note_constants, record, wrap_result
from tapekit.arrays.sparse.entries import Entries, recorder_for
from tapekit.errors import InputError, TapeError, locate
from tapekit.ops.sparse_products import Action
from tapekit.ops.sparse_sharing import shared
from tapekit.ops.sparse_solve import Factorise, IterativeSolve, Solve
from tapekit.solvers.factor import Factor
from tapekit.solvers.krylov import Krylov
from tapekit.solvers.protocol import Solver

_RECENT = 3
"""How many factors of constants a recording holds on to, when its store does not."""


def factor_of(a: Entries, solver: Solver | None) -> Any:
    """A `Factor`. If the matrix is live, it is the value of a node, inside an `Array`."""
    key = Factor, _name_of(solver)

    def build() -> Any:
        if not is_live(a.data):
            return Factor(a.pattern, data_of(a.data), solver)
        op, node = _factorising(a, solver), Node([a.data])
        return node.result(op, node.apply(op))

    return shared((*key, a), build) if a.is_constant else a.derived(key, build)


def _name_of(solver: Any) -> Any:
    """Equal solvers share factors. A factor holds its solver, so an id stays taken."""
    try:
        hash(solver)
    except TypeError:
        return id(solver)
    return solver


def _factorising(a: Entries, solver: Solver | None) -> Factorise:
    return shared((Factorise, a.pattern, _name_of(solver)), lambda: Factorise(a.pattern, solver))


def _recorded_factor(a: Entries, solver: Solver | None) -> Array:
    """The factor of a constant, as a node that all steps share and that checkpointing may drop."""
    recorder = recorder_for(a.data)
    key, op = (Factor, _name_of(solver), a), _factorising(a, solver)
    variable, reference = recorder.notes.get(key, (None, None))
    factor = reference and reference()
    if factor is None:
        try:
            factor = factor_of(a, solver)
        except TapeError as error:
            locate(error, recorder.describe(op.name))
            raise
        variable = Node([a.data]).variable(op, factor)
        recorder.notes[key] = variable, ref(factor)
        recorder.notes.setdefault(Factor, deque(maxlen=_RECENT)).append(factor)
    return carrier(variable, factor)


def solve(a: Entries, b: Any, solver: Solver | None, transposed: bool = False) -> Any:
    """The `x` of `a @ x == b`, or of `a.T @ x == b`, for a lifted vector or columns."""
    check_load(a.shape, b)
    key = Solve, a.pattern, b.shape[1:], transposed
    op = shared(key, lambda: Solve(Action(a.pattern, b.shape[1:], transposed)))
    if is_live(a.data):
        return record(op, factor_of(a, solver), a.data, b)
    if is_live(b):
        return record(op, _recorded_factor(a, solver), a.data, b)
    note_constants([b])
    x = op.apply(factor_of(a, solver), None, data_of(b))
    is_plain = a.is_constant and isinstance(b, np.ndarray)
    return (
        x
        if is_plain
        else origins.inherit(wrap_result(x, not a.is_constant or b._taped), (a.data, b))
    )


def iterate(a: Entries, b: Any, guess: Any, krylov: Krylov) -> Any:
    """`solve` by a Krylov method, for a vector. `guess` is None, or has no derivative."""
    check_load(a.shape, b)
    op = shared((IterativeSolve, a.pattern, krylov), lambda: IterativeSolve(a.pattern, krylov))
    factor = factor_of(a, krylov) if is_live(a.data) else _recorded_factor(a, krylov)
    return record(op, factor, a.data, b, *(() if guess is None else (guess,)))


def check_load(shape: tuple[int, ...], b: Any) -> None:
    if b.ndim not in (1, 2) or b.shape[0] != shape[0]:
        raise InputError(
            f"A matrix of shape {shape} cannot be solved with a right-hand side of shape "
            f"{b.shape}. Give it one row for each row of the matrix."
        )
