"""Records solves, so that each matrix is factorised once."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Any
from weakref import ref

import numpy as np

from tapekit.arrays import origins
from tapekit.arrays.array import Array, carrier, is_live
from tapekit.arrays.recording import Node, data_of, note_constants, record, wrap_result
from tapekit.arrays.sparse.entries import Entries, recorder_for
from tapekit.errors import InputError, TapeError, locate
from tapekit.ops.sparse_products import Action
from tapekit.ops.sparse_sharing import frozen, shared
from tapekit.ops.sparse_solve import (
    CheckLoad,
    Factorise,
    FactoriseAny,
    IterativeSolve,
    SingularIterativeSolve,
    SingularSolve,
    Solve,
)
from tapekit.solvers.direct import Direct
from tapekit.solvers.factor import Factor, SingularFactor
from tapekit.solvers.krylov import Krylov
from tapekit.solvers.protocol import Solver
from tapekit.solvers.singular import Pins
from tapekit.tape.null_spaces import rounding_of

_RECENT = 3
"""How many factors of constants a recording holds on to, when its store does not."""


def factor_of(a: Entries, solver: Solver | None) -> Any:
    """A `Factor`. If the matrix is live, it is the value of a node, inside an `Array`."""
    key = Factor, _name_of(solver)

    def build() -> Any:
        is_direct = solver is None or type(solver) is Direct
        # The steps of a loop are likely to be singular in the same way.
        hint = a.pattern.notes.get(Pins, lambda: None)()
        first = FactoriseAny(a.pattern, hint) if is_direct else _factorising(a, solver, None)
        node = Node([a.data]) if is_live(a.data) else None
        factor = node.apply(first) if node else first.apply(data_of(a.data))
        if isinstance(factor, SingularFactor):
            a.pattern.notes[Pins] = ref(factor.pinned.pins)
        return node.result(_factorising(a, solver, factor), factor) if node else factor

    return shared((*key, a), build) if a.is_constant else a.derived(key, build)


def _name_of(solver: Any) -> Any:
    """The key of a solver's factors. Its id is safe for one, since a factor holds its solver."""
    try:
        hash(solver)
    except TypeError:
        return id(solver)
    return solver


def _factorising(a: Entries, solver: Solver | None, factor: Factor | None) -> Factorise:
    """A matrix may be singular in a replay only if it was so in the recording."""
    if isinstance(factor, SingularFactor):
        pins = factor.pinned.pins
        return shared((FactoriseAny, pins), lambda: FactoriseAny(a.pattern, pins))
    return shared((Factorise, a.pattern, _name_of(solver)), lambda: Factorise(a.pattern, solver))


def _recorded_factor(a: Entries, solver: Solver | None) -> Array:
    """The factor of a constant, as a node that all steps share and that checkpointing may drop."""
    recorder = recorder_for(a.data)
    key = Factor, _name_of(solver), a
    variable, reference = recorder.notes.get(key, (None, None))
    factor = reference and reference()
    if factor is None:
        try:
            factor = factor_of(a, solver)
        except TapeError as error:
            locate(error, recorder.describe(Factorise.name))
            raise
        variable = Node([a.data]).variable(_factorising(a, solver, factor), factor)
        recorder.notes[key] = variable, ref(factor)
        recorder.notes.setdefault(Factor, deque(maxlen=_RECENT)).append(factor)
    return carrier(variable, factor)


def solve(a: Entries, b: Any, solver: Solver | None, transposed: bool = False) -> Any:
    """The `x` of `a @ x == b`, or of `a.T @ x == b`, for a lifted vector or columns."""
    check_load(a.shape, b)
    is_recorded = is_live(a.data) or is_live(b)
    factor = (_recorded_factor if is_recorded and not is_live(a.data) else factor_of)(a, solver)
    null = _null_space(data_of(factor)) if is_recorded else None
    kind = SingularSolve if null else Solve
    if isinstance(data_of(factor), SingularFactor):
        _check_consistent(factor, b, transposed, is_recorded)
    key = kind, null, a.pattern, b.shape[1:], transposed
    op = shared(key, lambda: kind(Action(a.pattern, b.shape[1:], transposed)))
    if is_recorded:
        return record(op, factor, a.data, b)
    note_constants([b])
    x = op.apply(factor, None, data_of(b))
    is_plain = a.is_constant and isinstance(b, np.ndarray)
    return (
        x
        if is_plain
        else origins.inherit(wrap_result(x, not a.is_constant or b._taped), (a.data, b))
    )


def _null_space(factor: Factor) -> Hashable:
    """None if regular. Solves may share an operation, and its null vectors, only if it is equal."""
    if isinstance(factor, SingularFactor):
        return SingularFactor
    null = factor.null_vector(False, {})
    return null and frozen(null.vector.round(6) + 0.0)


def _check_consistent(factor: Any, b: Any, transposed: bool, is_recorded: bool) -> None:
    """Refuse a load that a singular matrix cannot balance, at the line of the solve."""
    op = CheckLoad(transposed)
    if not is_recorded:
        op.apply(factor, data_of(b))
        return
    node = Node([factor, b])
    recorder, pinned = node.recorder, node.values[0].pinned
    # Terms may have cancelled, as in `b - b.mean()` of a constant, and left only rounding errors.
    key = pinned.pins, b.shape
    if pinned.inconsistency(node.values[1], transposed, recorder.notes.get(key, 0.0)):
        recorder.notes[key] = rounding_of(recorder.store, node.slots[1])
        if pinned.inconsistency(node.values[1], transposed, recorder.notes[key]):
            node.apply(op)


def iterate(a: Entries, b: Any, guess: Any, krylov: Krylov) -> Any:
    """`solve` by a Krylov method, for a vector. `guess` is None, or has no derivative."""
    check_load(a.shape, b)
    factor = factor_of(a, krylov) if is_live(a.data) else _recorded_factor(a, krylov)
    null = _null_space(data_of(factor))
    kind = SingularIterativeSolve if null else IterativeSolve
    op = shared((kind, null, a.pattern, krylov), lambda: kind(a.pattern, krylov))
    return record(op, factor, a.data, b, *(() if guess is None else (guess,)))


def check_load(shape: tuple[int, ...], b: Any) -> None:
    if b.ndim not in (1, 2) or b.shape[0] != shape[0]:
        raise InputError(
            f"A matrix of shape {shape} cannot be solved with a right-hand side of shape "
            f"{b.shape}. Give it one row for each row of the matrix."
        )
