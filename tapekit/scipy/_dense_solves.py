"""The solves of `scipy.linalg`, and the factorisations that serve them."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import scipy.linalg as _scipy

from tapekit.arrays.array import Array, Flaw, wrap
from tapekit.arrays.functions.linalg import factors, operands, solves
from tapekit.arrays.functions.linalg.operands import square
from tapekit.arrays.functions.support import conjugated, in_doubles
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops import dense_systems as systems
from tapekit.ops.discrete import Query
from tapekit.ops.factorisations import LU, row_order

_BYPASSED = Flaw("is a factor, which solves do not differentiate. Make its matrix the control.")
_TRANSPOSES = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}
_GENERAL = None, "general", "gen", "banded"
_DEFINITE = "pos", "positive definite"
_DIAGONALS = {
    "diagonal": (0, 0),
    "tridiagonal": (1, 1),
    "upper triangular": (0, np.inf),
    "lower triangular": (np.inf, 0),
}


def one_matrix(a: Any, name: str) -> Any:
    if a.ndim != 2:
        raise UnsupportedError(
            f"{name} records one matrix at a time. Loop, or use np.linalg.solve."
        )
    return a


def _as_assumed(a: Any, assume_a: str | None, lower: bool) -> Any:
    """The matrix that SciPy reads from `a`."""
    if assume_a in _GENERAL:
        return a
    if assume_a in (*_DEFINITE, "hermitian", "her"):
        return operands.hermitian(a, lower)
    shift = np.subtract.outer(*[np.arange(a.shape[-1])] * 2)
    if assume_a in ("symmetric", "sym"):
        return np.where(shift >= 0 if lower else shift <= 0, a, a.mT)
    if assume_a not in _DIAGONALS:
        raise InputError(f"{assume_a} is not a recognized matrix structure")
    below, above = _DIAGONALS[assume_a]
    return np.where((shift <= below) & (-shift <= above), a, 0.0)


def _transposing(solver: Any, b: Any, trans: Any) -> Any:
    if trans not in _TRANSPOSES:
        raise InputError(f"trans is 0, 1 or 2, not {trans!r}.")
    if _TRANSPOSES[trans] == 2:
        return conjugated(solver(conjugated(in_doubles(b)), True))
    return solver(b, _TRANSPOSES[trans] == 1)


# fmt: off
def solve(a: Any, b: Any, lower: bool = False, overwrite_a: bool = False, overwrite_b: bool = False,
          check_finite: bool = True, assume_a: Any = None, transposed: bool = False) -> Any:
    a, b = lift(a), np.atleast_1d(lift(b))
    a = square(a if a.ndim > 1 else np.atleast_2d(a))
    if assume_a not in _GENERAL:
        a = operands.once(a, (assume_a, lower), partial(_as_assumed, a, assume_a, lower))
    if a.shape == (1, 1) and len(b) != 1:  # SciPy takes it for a scalar.
        return np.reshape(solve(a, np.reshape(b, (1, -1))), b.shape)
    if a.ndim > 2:
        return solves.solve(a.mT if transposed else a, b)
    system = systems.DEFINITE if assume_a in _DEFINITE else systems.GENERAL
    return solves.solved(system, a, b, bool(transposed))


def solve_triangular(a: Any, b: Any, trans: Any = 0, lower: bool = False,
                     unit_diagonal: bool = False, overwrite_b: bool = False,
                     check_finite: bool = True) -> Any:
    a, system = square(a), systems.triangular(bool(lower), bool(unit_diagonal))
    if a.ndim == 2:
        return _transposing(partial(solves.solved, system, a), b, trans)
    a = system.read(a) + unit_diagonal * np.eye(a.shape[-1])
    return _transposing(lambda b, back: solves.solve(a.mT if back else a, b), b, trans)


def solve_banded(l_and_u: Any, ab: Any, b: Any, overwrite_ab: bool = False,
                 overwrite_b: bool = False, check_finite: bool = True) -> Any:
    ab, (below, above) = one_matrix(operands.matrices(ab), "solve_banded"), map(int, l_and_u)
    if min(below, above) < 0 or below + above + 1 != len(ab):
        raise InputError(f"l + u + 1 is {below + above + 1}, and ab has {len(ab)} rows.")
    return solves.solved(systems.banded(below, above, ab.shape[1]), ab, b)


def solveh_banded(ab: Any, b: Any, overwrite_ab: bool = False, overwrite_b: bool = False,
                  lower: bool = False, check_finite: bool = True) -> Any:
    ab = one_matrix(operands.matrices(ab), "solveh_banded")
    bands = operands.once(ab, ("bands", lower), partial(_all_bands, ab, lower))
    return solve_banded((len(ab) - 1,) * 2, bands, b)
# fmt: on


def _all_bands(half: Any, lower: bool) -> Any:
    diagonal, *given = half if lower else half[::-1]
    mirrored = [np.roll(conjugated(band), k if lower else -k) for k, band in enumerate(given, 1)]
    above, below = (mirrored, given) if lower else (given, mirrored)
    return np.stack([*above[::-1], np.real(diagonal), *below])


def _standing_for(result: Any, key: Any, matrix: Any, factor: Any) -> Any:
    """Remember which matrix `result` is the factor of. Solves then differentiate that matrix, and
    not the factorisation."""
    operands.remember(result, key, (matrix, factor))
    result._variable.flaw = _BYPASSED
    return result


def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    a = np.copy(one_matrix(square(a), "lu_factor"))
    if not a.size:
        return operands.of_empty(_scipy.lu_factor, a)
    factor = solves.factor_of(systems.GENERAL, a)
    pivots = record(Query(lambda packed: packed[-1].real.astype(np.int32), "pivots"), factor)
    operands.remember(pivots, "pivots", factor)
    return _standing_for(record(LU(), a, factor), "lu", a, factor), pivots


def lu_solve(
    lu_and_piv: Any, b: Any, trans: Any = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    lu, pivots = one_matrix(square(lu_and_piv[0]), "lu_solve"), lift(lu_and_piv[1])
    a, factor = operands.recall(lu, "lu") or (None, None)
    if factor is not None and operands.recall(pivots, "pivots") is factor:
        return _transposing(partial(solves.solved, systems.GENERAL, a, factor=factor), b, trans)
    order = operands.once(pivots, "order", lambda: record(Query(row_order), pivots))
    by_lower = partial(solves.solved, systems.triangular(True, True), lu)
    by_upper = partial(solves.solved, systems.triangular(False, False), lu)

    def substitute(b: Any, transposed: bool) -> Any:
        b = in_doubles(b)
        b, axis = b if isinstance(b, Array) else wrap(b, taped=False), -min(2, b.ndim)
        if not b.ndim or b.shape[axis] != len(lu):
            raise InputError(f"Shapes of lu {lu.shape} and b {b.shape} are incompatible")
        if transposed:
            return np.take(by_lower(by_upper(b, True), True), np.argsort(order), axis)
        return by_upper(by_lower(np.take(b, order, axis)))

    return _transposing(substitute, b, trans)


def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    a = one_matrix(square(np.atleast_2d(lift(a))), "cho_factor")
    full, triangle = operands.hermitian(a, lower), np.tri(len(a), dtype=bool)
    c = factors.lower_factor(full)
    c = np.where(triangle, c, a) if lower else np.where(triangle.T, operands.adjoint(c), a)
    return _standing_for(c, ("cho", lower), full, solves.factor_of(systems.DEFINITE, full)), lower


def cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    c, lower = one_matrix(square(c_and_lower[0]), "cho_solve"), bool(c_and_lower[1])
    if found := operands.recall(c, ("cho", lower)):
        return solves.solved(systems.DEFINITE, found[0], b, factor=found[1])
    half = solve_triangular(c, b, "N" if lower else "C", lower)
    return solve_triangular(c, half, "C" if lower else "N", lower)


# fmt: off
def inv(a: Any, overwrite_a: bool = False, check_finite: bool = True, *, assume_a: Any = None,
        lower: bool = False) -> Any:
    return solves.inv(_as_assumed(square(a), assume_a, lower))


# fmt: on
