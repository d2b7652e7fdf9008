"""The direct solver: LAPACK, SuperLU or a supernodal library. A pattern is analysed once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csc_array, eye_array
from scipy.sparse.csgraph import reverse_cuthill_mckee, structural_rank
from scipy.sparse.linalg import spilu, splu

from tapekit.errors import SolveError
from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.ops.sparse_pattern import Pattern, split, with_data
from tapekit.solvers.banded import Band, BandedLU, BandOrdering
from tapekit.solvers.protocol import Prepared
from tapekit.solvers.substitution import Substitution, substitution_of
from tapekit.solvers.supernodal import Supernodal, library_for
from tapekit.solvers.trial import Trial

_PIVOT_THRESHOLD = 0.01
_UNEVEN_COLUMNS = 1e-4
_BALANCED, _BALANCING_PASSES = 0.8, 500
_FRONT_OF_A_COLUMN, _WIDEST_PANEL = 245, 16
"""Panels pay once a front outgrows the cache. Their best width grows as its square."""
_SYMMETRIC = {"SymmetricMode": True}


@dataclass(frozen=True)
class Direct:
    """A sparse factorisation. It is the default, and uses the extra `sparse` where that pays.

    >>> import tapekit as tk
    >>> from tapekit.scipy import sparse
    >>> A = sparse.diags_array([2.0, 4.0], format="csr")
    >>> sparse.linalg.spsolve(A, tk.array([1.0, 1.0]), solver=tk.solvers.Direct())
    Array([0.5 , 0.25])
    """

    def setup(self, matrix: Matrix) -> Prepared:
        return factorise(*split(matrix))


class _LU:
    """SuperLU's factors of `A[order][:, order].T`: the rows of `A` serve as its columns."""

    def __init__(self, lu: Any, itemsize: int, ordering: _Ordering | None = None) -> None:
        self._lu, self._ordering = lu, ordering
        self.nbytes = lu.nnz * (itemsize + 4)

    def solve(self, b: Value) -> Value:
        return self._solve(b, "T")

    def solve_transposed(self, b: Value) -> Value:
        return self._solve(b, "N")

    def _solve(self, b: Value, trans: str) -> Value:
        if self._ordering is None:
            return self._lu.solve(b, trans)
        x = self._lu.solve(b.take(self._ordering.order, axis=0), trans)
        return x.take(self._ordering.places, axis=0)

    def as_substitution(self) -> Substitution:
        lu = self._lu
        own = Substitution.of_transpose(lu.L, lu.U, np.argsort(lu.perm_c), np.argsort(lu.perm_r))
        return own if self._ordering is None else own.reordered(self._ordering.order)


class _Ordering:
    """A minimum-degree ordering of rows and columns alike, and the pattern in that order."""

    def __init__(self, pattern: Pattern, front: int) -> None:
        size, panel = pattern.shape[0], max(int((front / _FRONT_OF_A_COLUMN) ** 2), 1)
        self._panels = {"relax": 1, "panel_size": panel} if panel < _WIDEST_PANEL else {}
        # SciPy gives orderings only with factors. These are incomplete, and cost next to nothing.
        dominant = pattern.matrix(np.ones(pattern.nnz), True) + 1e3 * size * eye_array(size)
        self.places = spilu(
            csc_array(dominant),
            1.0,
            1,
            permc_spec="MMD_AT_PLUS_A",
            options=_SYMMETRIC,
            panel_size=1,
            relax=1,
        ).perm_c.astype(np.intp)
        self.order = np.argsort(self.places)
        permuted = pattern.matrix(np.arange(pattern.nnz))[self.order][:, self.order]
        permuted.sort_indices()
        self._template, self._sources = permuted.T, permuted.data

    def factorise(self, data: Value) -> _LU:
        matrix = with_data(self._template, data.take(self._sources))
        lu = _superlu(matrix, "NATURAL", _PIVOT_THRESHOLD, options=_SYMMETRIC, **self._panels)
        return _LU(lu, data.itemsize, self)


class _Analysis:
    """What all matrices on one pattern share."""

    def __init__(self, pattern: Pattern) -> None:
        size = pattern.shape[0]
        self.diagonal = np.flatnonzero(pattern.rows == pattern.indices)
        self.band = Band.of(pattern)
        self.ordering: BandOrdering | _Ordering | None = None
        self.supernodal: Supernodal | None = None
        self.probe = np.random.default_rng(0).uniform(0.5, 1.5, size)
        self.is_symmetric, self.rank, self.front = False, size, 0
        if self.band is None and size:
            marks = pattern.matrix(np.ones(pattern.nnz, bool))
            mirrored = marks.multiply(marks.T).nnz - len(self.diagonal)
            self.is_symmetric = 2 * mirrored >= pattern.nnz - len(self.diagonal)
            if len(self.diagonal) < size:
                self.rank = structural_rank(marks.copy())
        if self.is_symmetric:
            self.ordering = BandOrdering.of(pattern)
        if self.is_symmetric and self.ordering is None:
            self.front = _front_of(pattern)
            library = library_for(pattern, self.front)
            self.supernodal = library and Supernodal(library)


def _front_of(pattern: Pattern) -> int:
    """Estimates the rows of the largest front, as the bandwidth in a breadth-first ordering."""
    marks = pattern.matrix(np.ones(pattern.nnz, bool)).copy()
    places = np.argsort(reverse_cuthill_mckee(marks, symmetric_mode=True))
    rows = np.flatnonzero(np.diff(pattern.indptr))
    nearest = np.minimum.reduceat(places[pattern.indices], pattern.indptr[rows])
    return int((places[rows] - nearest).max(initial=0))


def factorise(pattern: Pattern, data: Value, rescale: bool = True) -> Prepared:
    if _Analysis not in pattern.notes:
        pattern.notes[_Analysis] = _Analysis(pattern)
    analysis: _Analysis = pattern.notes[_Analysis]
    trial = Trial(pattern, data, analysis.probe)
    if not trial.load.all():
        raise singular_error(f"its row {np.argmin(trial.row_sums)} is zero")
    if analysis.rank < pattern.shape[0]:
        raise singular_error(f"its entries allow a rank of {analysis.rank} at most")
    is_strong = analysis.is_symmetric and trial.has_strong(analysis.diagonal)
    fast = None
    if analysis.supernodal is not None:
        fast = analysis.supernodal.factorise(pattern, trial, is_strong)
    if fast is None and is_strong:
        # Pivots stay on the diagonal where that proves accurate, since it halves the fill.
        analysis.ordering = analysis.ordering or _Ordering(pattern, analysis.front)
        fast = analysis.ordering.factorise(data)
    is_stable = fast is not None and trial.is_stable(fast)
    if fast is not None and is_stable and not trial.is_noise(fast):
        return fast
    if rescale and (scales := _column_scales(pattern, trial)) is not None:
        return _Scaled(factorise(pattern, data * scales[pattern.columns], False), scales)
    lu: Prepared
    if fast is not None and is_stable:
        lu = fast  # More pivoting would find it no less singular.
    elif analysis.band is None:
        lu = _LU(_superlu(pattern.matrix(np.ascontiguousarray(data), True)), data.itemsize)
    elif (lu := BandedLU(analysis.band, data)).has_zero_pivot:
        raise singular_error("a pivot is zero")
    if trial.is_noise(lu):
        raise singular_error("rounding errors decide its solutions")
    return lu


def _column_scales(pattern: Pattern, trial: Trial) -> Value:
    """Powers of two for unknowns in very different units, which would mislead the pivoting."""
    transposed = pattern.matrix(trial.magnitudes.data, True)
    sizes = transposed @ (1 / trial.row_sums)
    if sizes.min(initial=1) > _UNEVEN_COLUMNS * sizes.max(initial=0):
        return None
    if not sizes.all():
        raise singular_error(f"its column {np.argmin(sizes)} is zero")
    # Each pass evens out the rows, and then the columns. A row that one huge unknown dominates
    # shows its other entries only once that unknown has been scaled.
    for _ in range(_BALANCING_PASSES):
        before, sizes = sizes, transposed @ (1 / (trial.magnitudes @ (1 / sizes)))
        if (sizes > _BALANCED * before).all():
            break
    return np.ldexp(1.0, -np.frexp(sizes)[1])


class _Scaled:
    """Solves with `A`, from the factors of `A @ diag(scales)`."""

    def __init__(self, lu: Any, scales: Value) -> None:
        self._lu, self._scales, self.nbytes = lu, scales, lu.nbytes + scales.nbytes

    def solve(self, b: Value) -> Value:
        return (self._scales * self._lu.solve(b).T).T

    def solve_transposed(self, b: Value) -> Value:
        return self._lu.solve_transposed((self._scales * b.T).T)

    def as_substitution(self) -> Substitution | None:
        own = substitution_of(self._lu)
        return own and own.scaled(self._scales)


def _superlu(matrix: Matrix, *args: Any, **kwargs: Any) -> Any:
    try:
        return splu(matrix, *args, **kwargs)
    except RuntimeError as error:
        if "singular" in str(error) or "failed to factorize" in str(error):
            raise singular_error("a pivot is zero") from None
        raise


class SingularError(SolveError): ...


def singular_error(reason: str) -> SolveError:
    return SingularError(
        f"The matrix is singular: {reason}. Check its boundary conditions and coefficients, and "
        f"fix any free constant or rigid motion."
    )
