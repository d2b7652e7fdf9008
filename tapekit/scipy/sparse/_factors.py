"""SciPy's factorisations. Those of a plain matrix are SciPy's own, and also take taped loads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from pyadjoint import annotate_tape, stop_annotating
from scipy import sparse
from scipy.sparse import linalg

from tapekit.arrays.array import Array
from tapekit.arrays.lifting import lift
from tapekit.arrays.origins import inherit, is_tracking
from tapekit.arrays.recording import data_of, record, wrap_result
from tapekit.arrays.sparse import SparseMatrix, solving
from tapekit.arrays.sparse.entries import Entries
from tapekit.arrays.sparse.operands import as_stored, part_of, sort_as_solvers_do
from tapekit.errors import InputError, SolveError, UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.base import Discrete
from tapekit.ops.linear import Linear
from tapekit.ops.sparse_pattern import Pattern
from tapekit.ops.sparse_products import on_columns
from tapekit.scipy._plain import has_taped, untaped
from tapekit.solvers.factor import SingularFactor
from tapekit.solvers.protocol import Solver

_PARTS = "L", "U", "perm_r", "perm_c"


def system_of(A: Any, solver: Solver | None) -> tuple[Entries, bool]:
    """Its entries, and whether they are transposed. Only the direct solver shares a factor with the
    transpose."""
    return as_stored(A) if solver is None else (part_of(A).entries, False)


class _Factors(ABC):
    """What all factorisations share: SciPy's own answers wherever nothing is taped."""

    _superlu: Any
    _is_taped: bool
    _is_complex: bool
    _source: list[Any]
    """What results are computed from, where that happens off the tape."""

    @abstractmethod
    def _solve(self, rhs: Any, transposed: bool) -> Any: ...

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        """The `x` of `A @ x == rhs`. With "T" it is `A.T`, and with "H" its conjugate."""
        if trans not in ("N", "T", "H"):
            raise InputError("trans must be N, T, or H")
        if self._is_scipys(rhs):
            x = self._superlu.solve(untaped(rhs), trans)
            x = wrap_result(x, False) if isinstance(rhs, Array) else x
            return inherit(x, [rhs, *self._source])
        rhs = lift(rhs)
        if trans == "H" and self._is_complex:
            return np.conj(self._solve(np.conj(rhs), True))
        return self._solve(rhs, trans != "N")

    def _is_scipys(self, rhs: Any) -> bool:
        return not (self._is_taped or has_taped(rhs))

    def __getattr__(self, name: str) -> Any:
        if name not in (*_PARTS, "nnz"):
            raise AttributeError(f"A factorisation has no attribute {name!r}.")
        if name in _PARTS and self._is_taped and annotate_tape():
            raise UnsupportedError(
                f"The {name} of a taped matrix cannot be recorded. Use solve(), or leave the tape "
                f"by factorising A.value."
            )
        return inherit(getattr(self._superlu, name), self._source)


class _AcceptedBySuperLU(Discrete):
    """Raises where SciPy's `splu` would, since the program may catch that."""

    name = "splu"

    def __init__(self, pattern: Pattern, transposed: bool, options: dict[str, Any]) -> None:
        self.pattern, self.is_transposed, self.options = pattern, transposed, options

    def apply(self, *xs: Value) -> Value:
        try:
            linalg.splu(self.pattern.matrix(xs[0], self.is_transposed).tocsc(True), **self.options)
        except RuntimeError:
            raise SolveError(
                "The matrix is exactly singular, which splu does not take. Check its boundary "
                "conditions, or use spsolve if the load is balanced."
            ) from None
        return np.True_


class Factorisation(_Factors):
    """What `splu` gives: the factors of a matrix as it was then."""

    def __init__(self, A: Any, solver: Solver | None, options: dict[str, Any]) -> None:
        if not is_tracking() and isinstance(A, SparseMatrix):
            A = A.value
        self._entries, self._transposed = system_of(A, solver)
        self._solver, self._options = solver, options
        self._is_taped, self._source = has_taped(self._entries.data), [self._entries.data]
        self.shape, self._is_complex = self._entries.shape, self._entries.data.dtype.kind == "c"
        self._plain = None if self._is_taped else _as_csc(A)
        self._factor: Any = None
        """Held, because the factor of a constant is shared only as long as it lives."""
        # Bad input raises here. Of two factorisations, the one is made that is likely to be used.
        is_scipys = not self._is_taped and solver is None
        if not is_scipys:
            self._hold()
        elif annotate_tape() and not options:
            with suppress(SolveError):
                self._hold()
        if self._factor is None or (is_scipys and isinstance(self._factor, SingularFactor)):
            self.nnz = self._superlu.nnz  # SciPy decides whether it is too singular.
        elif solver is None and isinstance(data_of(self._factor), SingularFactor):
            pattern = self._entries.pattern
            record(_AcceptedBySuperLU(pattern, self._transposed, options), self._entries.data)

    def _hold(self) -> None:
        if self._factor is None:
            self._factor = solving.factor_of(self._entries, self._solver)

    @cached_property
    def _superlu(self) -> Any:
        matrix, entries = self._plain, self._entries
        if matrix is None:
            matrix = entries.pattern.matrix(data_of(entries.data), self._transposed).tocsc(True)
        self._plain = None
        return linalg.splu(matrix, **self._options)

    def _is_scipys(self, rhs: Any) -> bool:
        return self._solver is None and super()._is_scipys(rhs)

    def _solve(self, rhs: Any, transposed: bool) -> Any:
        self._hold()
        return solving.solve(self._entries, rhs, self._solver, self._transposed != transposed)


class _Incomplete(_Factors):
    """What `spilu` gives. Those of a taped matrix are from its recorded values."""

    def __init__(self, A: Any, args: Any, kwargs: Any) -> None:
        self._is_taped, matrix = has_taped(A) and is_tracking(), _as_csc(A)
        self._source = [] if annotate_tape() else [part_of(A).entries.data]
        self._superlu = linalg.spilu(matrix, *args, **kwargs)
        self.shape, self._is_complex = self._superlu.shape, matrix.dtype.kind == "c"
        self._dtype = np.result_type(matrix.dtype, np.float32)

    def _is_scipys(self, rhs: Any) -> bool:
        # A LinearOperator learns its dtype from a vector of zeros.
        if self._is_taped and annotate_tape() and (has_taped(rhs) or np.any(rhs)):
            raise UnsupportedError(
                "Incomplete factors of a taped matrix have no derivative. They serve only in the "
                "M of a Krylov method. To solve with the matrix, use splu."
            )
        return not has_taped(rhs)

    def _solve(self, rhs: Any, transposed: bool) -> Any:
        solving.check_load(self.shape, rhs)
        return record(_Substitute(self._superlu, self._dtype, rhs.ndim, transposed), rhs)


class _Substitute(Linear):
    """A solve with constant factors, whose product need not be any given matrix."""

    name = "substitute"

    def __init__(self, factors: Any, dtype: Any, ndim: int, transposed: bool) -> None:
        self.factors, self.dtype, self.ndim = factors, dtype, ndim
        self.ways = "TN" if transposed else "NT"

    def forward(self, x: Value) -> Value:
        return on_columns(partial(self._solve, self.ways[0]), x, self.ndim)

    def transpose(self, g: Value) -> Value:
        return on_columns(partial(self._solve, self.ways[1]), g, self.ndim)

    def _solve(self, trans: str, b: Value) -> Value:
        if b.dtype.kind == "c" and self.dtype.kind != "c":
            return self._solve(trans, b.real) + 1j * self._solve(trans, b.imag)
        x = self.factors.solve(b.astype(self.dtype), trans)
        return x.astype(np.result_type(x, float), copy=False)


def _sort(A: Any) -> None:
    """SciPy converts other formats, and so leaves them as they are."""
    if getattr(A, "format", None) == "csc":
        if isinstance(A, SparseMatrix):
            sort_as_solvers_do(A)
        else:
            A.sum_duplicates()


def _as_csc(A: Any) -> Any:
    """A plain copy, with the entries that `A` stores."""
    with stop_annotating():
        return sparse.csc_array(untaped(A), copy=True)


def splu(
    A: Any,
    permc_spec: Any = None,
    diag_pivot_thresh: Any = None,
    relax: Any = None,
    panel_size: Any = None,
    options: Any = None,
    *,
    solver: Solver | None = None,
) -> Factorisation:
    """The LU factors of `A`. Their `solve` takes taped values, also if `A` is plain.

    The arguments are SciPy's. They decide `L`, `U`, the permutations and the solves of plain
    values. Taped values are solved for by `solver`, or else by `tapekit.solvers.Direct`.

    >>> import numpy as np
    >>> from tapekit.scipy import sparse
    >>> sparse.linalg.splu(sparse.csc_array([[2.0]])).solve(np.ones(1))
    array([0.5])
    """
    given = {
        "permc_spec": permc_spec,
        "diag_pivot_thresh": diag_pivot_thresh,
        "relax": relax,
        "panel_size": panel_size,
        "options": options,
    }
    _sort(A)
    return Factorisation(A, solver, {k: v for k, v in given.items() if v is not None})


def factorized(A: Any, *, solver: Solver | None = None) -> Callable[..., Any]:
    """`splu(A, solver=solver).solve`: a function from a right-hand side to the solution."""
    return splu(A, solver=solver).solve


def spilu(A: Any, *args: Any, **kwargs: Any) -> _Incomplete:
    """SciPy's incomplete factors of `A`, with its arguments.

    If `A` is plain, their `solve` takes taped values. If it is taped, they serve only in the `M` of
    a Krylov method.
    """
    _sort(A)
    return _Incomplete(A, args, kwargs)
