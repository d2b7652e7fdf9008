"""`scipy.linalg` for taped values. Nothing is overwritten, and NaN passes through unchecked."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import scipy.linalg as _scipy

from tapekit.arrays.array import Array, wrap
from tapekit.arrays.functions.linalg import factors, operands, solves, spectra
from tapekit.arrays.functions.linalg.operands import conjugated, flipped, floating, square
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.variable import Flaw
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops import dense_systems as systems
from tapekit.ops.discrete import Query
from tapekit.ops.factorisations import LU, row_order
from tapekit.ops.matrix_functions import MatrixFunction
from tapekit.scipy._mirror import Mirror
from tapekit.scipy._structured import block_diag, circulant, hankel, toeplitz  # noqa: F401

_taped = Mirror(_scipy, globals()).taped

_BYPASSED = Flaw("is a factor, which solves do not differentiate. Make its matrix the control.")
_TRANSPOSES = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}
_DEFINITE = "pos", "positive definite"
_DIAGONALS = {
    "diagonal": (0, 0),
    "tridiagonal": (1, 1),
    "upper triangular": (0, np.inf),
    "lower triangular": (np.inf, 0),
}


def _one(a: Any, name: str) -> Any:
    if a.ndim != 2:
        raise UnsupportedError(
            f"{name} records one matrix at a time. Loop, or use np.linalg.solve."
        )
    return a


def _as_assumed(a: Any, assume_a: str | None, lower: bool) -> Any:
    """The matrix that SciPy reads from `a`."""
    if assume_a in (None, "general", "gen", "banded"):
        return a
    if assume_a in (*_DEFINITE, "hermitian", "her"):
        return operands.hermitian(a, lower)
    shift = np.subtract.outer(*[np.arange(a.shape[-1])] * 2)
    if assume_a in ("symmetric", "sym"):
        return np.where(shift >= 0 if lower else shift <= 0, a, flipped(a))
    if assume_a not in _DIAGONALS:
        raise InputError(f"{assume_a} is not a recognized matrix structure")
    below, above = _DIAGONALS[assume_a]
    return np.where((shift <= below) & (-shift <= above), a, 0.0)


def _transposing(solver: Any, b: Any, trans: Any) -> Any:
    if trans not in _TRANSPOSES:
        raise InputError(f"trans is 0, 1 or 2, not {trans!r}.")
    if _TRANSPOSES[trans] == 2:
        return conjugated(solver(conjugated(floating(b)), True))
    return solver(b, _TRANSPOSES[trans] == 1)


# fmt: off
@_taped
def solve(a: Any, b: Any, lower: bool = False, overwrite_a: bool = False, overwrite_b: bool = False,
          check_finite: bool = True, assume_a: Any = None, transposed: bool = False) -> Any:
    a, b = lift(a), np.atleast_1d(lift(b))
    a = square(a if a.ndim > 1 else np.atleast_2d(a))
    if assume_a not in (None, "general", "gen", "banded"):
        a = operands.once(a, (assume_a, lower), partial(_as_assumed, a, assume_a, lower))
    if a.shape == (1, 1):
        return b / a[0, 0]
    if a.ndim > 2:
        return solves.solve(flipped(a) if transposed else a, b)
    system = systems.DEFINITE if assume_a in _DEFINITE else systems.GENERAL
    return solves.solved(system, a, b, bool(transposed))


@_taped
def solve_triangular(a: Any, b: Any, trans: Any = 0, lower: bool = False,
                     unit_diagonal: bool = False, overwrite_b: bool = False,
                     check_finite: bool = True) -> Any:
    a, system = square(a), systems.triangular(bool(lower), bool(unit_diagonal))
    if a.ndim == 2:
        return _transposing(partial(solves.solved, system, a), b, trans)
    a = system.read(a) + unit_diagonal * np.eye(a.shape[-1])
    return _transposing(lambda b, back: solves.solve(flipped(a) if back else a, b), b, trans)


@_taped
def solve_banded(l_and_u: Any, ab: Any, b: Any, overwrite_ab: bool = False,
                 overwrite_b: bool = False, check_finite: bool = True) -> Any:
    ab, (below, above) = _one(operands.matrices(ab), "solve_banded"), map(int, l_and_u)
    if min(below, above) < 0 or below + above + 1 != len(ab):
        raise InputError(f"l + u + 1 is {below + above + 1}, and ab has {len(ab)} rows.")
    return solves.solved(systems.banded(below, above, ab.shape[1]), ab, b)


@_taped
def solveh_banded(ab: Any, b: Any, overwrite_ab: bool = False, overwrite_b: bool = False,
                  lower: bool = False, check_finite: bool = True) -> Any:
    ab = _one(operands.matrices(ab), "solveh_banded")
    bands = operands.once(ab, ("bands", lower), partial(_all_bands, ab, lower))
    return solve_banded((len(ab) - 1,) * 2, bands, b)
# fmt: on


def _all_bands(half: Any, lower: bool) -> Any:
    diagonal, *given = half if lower else half[::-1]
    mirrored = [np.roll(conjugated(band), k if lower else -k) for k, band in enumerate(given, 1)]
    above, below = (mirrored, given) if lower else (given, mirrored)
    return np.stack([*above[::-1], np.real(diagonal), *below])


def _standing_for(result: Any, key: Any, matrix: Any, factor: Any) -> Any:
    """Solves with this factor differentiate its matrix, and not the factorisation."""
    operands.remember(result, key, (matrix, factor))
    result._variable.flaw = _BYPASSED
    return result


@_taped
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    a = np.copy(_one(square(a), "lu_factor"))
    if not a.size:
        return operands.of_empty(_scipy.lu_factor, a)
    factor = solves.factor_of(systems.GENERAL, a)
    pivots = record(Query(lambda packed: packed[-1].real.astype(np.int32), "pivots"), factor)
    operands.remember(pivots, "pivots", factor)
    return _standing_for(record(LU(), a, factor), "lu", a, factor), pivots


@_taped
def lu_solve(
    lu_and_piv: Any, b: Any, trans: Any = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    lu, pivots = _one(square(lu_and_piv[0]), "lu_solve"), lift(lu_and_piv[1])
    a, factor = operands.recall(lu, "lu") or (None, None)
    if factor is not None and operands.recall(pivots, "pivots") is factor:
        return _transposing(partial(solves.solved, systems.GENERAL, a, factor=factor), b, trans)
    order = operands.once(pivots, "order", lambda: record(Query(row_order), pivots))
    by_lower = partial(solves.solved, systems.triangular(True, True), lu)
    by_upper = partial(solves.solved, systems.triangular(False, False), lu)

    def substitute(b: Any, transposed: bool) -> Any:
        b = floating(b)
        b, axis = b if isinstance(b, Array) else wrap(b, taped=False), -min(2, b.ndim)
        if not b.ndim or b.shape[axis] != len(lu):
            raise InputError(f"Shapes of lu {lu.shape} and b {b.shape} are incompatible")
        if transposed:
            return np.take(by_lower(by_upper(b, True), True), np.argsort(order), axis)
        return by_upper(by_lower(np.take(b, order, axis)))

    return _transposing(substitute, b, trans)


@_taped
def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    return factors.cholesky(np.atleast_2d(lift(a)), upper=not lower)


@_taped
def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    a = _one(square(np.atleast_2d(lift(a))), "cho_factor")
    full, triangle = operands.hermitian(a, lower), np.tri(len(a), dtype=bool)
    c = factors.lower_factor(full)
    c = np.where(triangle, c, a) if lower else np.where(triangle.T, operands.adjoint(c), a)
    return _standing_for(c, ("cho", lower), full, solves.factor_of(systems.DEFINITE, full)), lower


@_taped
def cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    c, lower = _one(square(c_and_lower[0]), "cho_solve"), bool(c_and_lower[1])
    if found := operands.recall(c, ("cho", lower)):
        return solves.solved(systems.DEFINITE, found[0], b, factor=found[1])
    half = solve_triangular(c, b, "N" if lower else "C", lower)
    return solve_triangular(c, half, "C" if lower else "N", lower)


# fmt: off
@_taped
def inv(a: Any, overwrite_a: bool = False, check_finite: bool = True, *, assume_a: Any = None,
        lower: bool = False) -> Any:
    return solves.inv(_as_assumed(square(a), assume_a, lower))


@_taped
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return solves.det(np.atleast_2d(lift(a)))


@_taped
def eigh(a: Any, b: Any = None, *, lower: bool = True, eigvals_only: bool = False,
         overwrite_a: bool = False, overwrite_b: bool = False, type: int = 1,
         check_finite: bool = True, subset_by_index: Any = None, subset_by_value: Any = None,
         driver: Any = None) -> Any:
    if type != 1 and b is not None:
        raise UnsupportedError("eigh records type=1 only. For type=2, pass b @ a @ b and b.")
    if subset_by_index is not None and subset_by_value is not None:
        raise InputError("Either index or value subset can be requested.")
    solver = partial(_scipy.eigh, lower=lower, check_finite=check_finite, driver=driver)
    found = spectra.dense_eigenpairs(solver, [a] if b is None else [a, b], lower, not eigvals_only)
    values = found if eigvals_only else found[0]
    chosen: Any = slice(None)
    if subset_by_index is not None:
        first, last = map(int, subset_by_index)
        if not 0 <= first <= last < values.shape[-1]:
            raise InputError(f"There are no eigenvalues {first} to {last} of {values.shape[-1]}.")
        chosen = slice(first, last + 1)
    if subset_by_value is not None:
        _one(square(a), "eigh with subset_by_value")
        chosen = (values > subset_by_value[0]) & (values <= subset_by_value[1])
    return values[..., chosen] if eigvals_only else (values[..., chosen], found[1][..., chosen])


@_taped
def eigvalsh(a: Any, b: Any = None, *, lower: bool = True, overwrite_a: bool = False,
             overwrite_b: bool = False, type: int = 1, check_finite: bool = True,
             subset_by_index: Any = None, subset_by_value: Any = None, driver: Any = None) -> Any:
    return eigh(a, b, lower=lower, eigvals_only=True, type=type, check_finite=check_finite,
                subset_by_index=subset_by_index, subset_by_value=subset_by_value, driver=driver)


@_taped
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, overwrite_a: bool = False,
        check_finite: bool = True, lapack_driver: str = "gesdd") -> Any:
    return spectra.svd(a, full_matrices, compute_uv)


@_taped
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return spectra.svdvals(a)


@_taped
def qr(a: Any, overwrite_a: bool = False, lwork: Any = None, mode: str = "full",
       pivoting: bool = False, check_finite: bool = True) -> Any:
    if pivoting:
        raise UnsupportedError("qr cannot be recorded with pivoting. Leave it out.")
    modes = {"economic": "reduced", "full": "complete", "r": "complete"}
    found = factors.qr(a, modes.get(mode, mode))
    return found[1:] if mode == "r" else tuple(found)


@_taped
def lstsq(a: Any, b: Any, cond: Any = None, overwrite_a: bool = False, overwrite_b: bool = False,
          check_finite: bool = True, lapack_driver: Any = None) -> Any:
    x, residues, rank, s = factors.lstsq(a, b, -1 if cond is None else cond)
    return x, residues[0] if x.ndim == 1 and residues.size else residues, rank, s


@_taped
def pinv(a: Any, *, rtol: Any = None, return_rank: bool = False, check_finite: bool = True) -> Any:
    inverse = factors.pinv(a, rtol=rtol)
    return (inverse, min(inverse.shape[-2:])) if return_rank else inverse


@_taped
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False,
         check_finite: bool = True) -> Any:
    return np.linalg.norm(lift(a), ord, axis, keepdims)
# fmt: on


def _register_matrix_function(name: str) -> None:
    def of_matrix(A: Any) -> Any:
        a = square(np.atleast_2d(lift(A)))
        op = MatrixFunction(getattr(_scipy, name), a.shape, operands.is_complex(a))
        return record(op, a) if a.size else np.copy(a)

    _taped(of_matrix, name)


for _name in ("expm", "logm", "sqrtm"):
    _register_matrix_function(_name)
