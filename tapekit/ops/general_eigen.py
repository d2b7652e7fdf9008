"""Simple eigenvalues of any square matrix or pencil, with their vectors, to any order.

Each pair is the root of `(A - λ B) x = 0` with one entry of `x`, its anchor, held at 1. So a pair
fits in one column, with `λ` in the anchor's place. Its derivatives are solves that involve no other
pair, and repeated, defective or infinite eigenvalues do no harm until they are used.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.builder import Tangents, Var, emit
from tapekit.ir.op import OUTPUT, Op
from tapekit.ir.types import Mask, Value
from tapekit.ops import kinks
from tapekit.ops.arithmetic import Derived
from tapekit.ops.base import total
from tapekit.ops.multilinear import PRODUCT, form
from tapekit.ops.symbolic import Symbol, formula

if TYPE_CHECKING:
    from tapekit.ops.sparse_pattern import Pattern

_APART = 1e3
"""A simple eigenvalue is this many times further from the next than rounding may have moved it."""


def anchors_of(spectrum: Value) -> Value:
    """Ones at the largest entry of each vector. A `spectrum` has a row of values above them."""
    vectors = spectrum[1:]
    sizes = np.nan_to_num(abs(vectors)) * (1 + 1e-6 * (vectors.imag == 0))  # LAPACK's choice.
    return 1.0 * (np.arange(len(vectors))[:, None] == sizes.argmax(0))


class GeneralEigenpairs(Op):
    """The pairs, from the spectrum and the anchors. `A`, and `B` if there is one, follow.

    With `patterns` they are the data of sparse matrices, and the spectrum is only a part.
    """

    name = "eig"

    def __init__(self, patterns: Sequence[Pattern] = ()) -> None:
        self.patterns = patterns

    def apply(self, *xs: Value) -> Value:
        values, vectors, anchors = xs[0][0], xs[0][1:], xs[1]
        with np.errstate(all="ignore"):
            pairs = np.where(anchors, values, vectors / (vectors * anchors).sum(0))
        return np.where(np.isfinite(pairs), pairs, 0.0)

    def reads(self, active: Mask) -> Iterable[int]:
        return *range(len(active)), OUTPUT

    @formula
    def jvp(self, ts: list[Any], y: Symbol, xs: list[Symbol]) -> Any:
        rest, value = _parted(y, xs[1])
        if (load := _Matrices(self.patterns, ts[2:]).residual(rest + xs[1], value)) is None:
            return None
        return (-load).through(_Resolve(self.patterns, False), y.shape, y.dtype, *xs, y)


def _parted(columns: Symbol, anchors: Symbol) -> tuple[Symbol, Symbol]:
    """The entries beside the anchors, and a row of those on them."""
    on_anchors = columns * anchors
    return columns - on_anchors, on_anchors.sum(-2)


class _Matrices:
    """`A` and `B`, or their tangents, as symbols. None is zero."""

    def __init__(self, patterns: Sequence[Pattern], given: list[Any], back: bool = False) -> None:
        self.patterns, self.given, self.back = patterns, [*given, None], back

    def times(self, position: int, columns: Symbol) -> Any:
        if (matrix := self.given[position]) is None:
            return None
        if not self.patterns:
            return (matrix.mT if self.back else matrix) @ columns
        from tapekit.ops.sparse_products import Action, SparseAction  # It loads scipy.sparse.

        action = SparseAction(Action(self.patterns[position], columns.shape[1:], self.back))
        return Symbol(form(action, PRODUCT, columns.var.spec, matrix.var, columns.var))

    def weighted(self, columns: Symbol) -> Any:
        """`B` times them, where no `B` is the identity."""
        return self.times(1, columns) or columns

    def residual(self, columns: Symbol, values: Symbol) -> Any:
        mass = self.times(1, columns)
        return total([self.times(0, columns), mass and -(mass * values)])


class _Resolve(Derived):
    """Solves each column with `A - λ B`, in which `-B x` stands for the column of the anchor.

    After the loads come the operands of `GeneralEigenpairs`, and its output.
    """

    name, passes_marks, can_fail = "eig", False, True

    def __init__(self, patterns: Sequence[Pattern], back: bool) -> None:
        self.patterns, self.back = patterns, back

    def apply(self, *xs: Value) -> Value:
        from scipy.sparse import eye_array

        loads, values, anchors, matrices, pairs = xs[0], xs[1][0], xs[2], xs[3:-1], xs[-1]
        if self.patterns:
            matrices = tuple(p.matrix(data) for p, data in zip(self.patterns, matrices))
        a, b = [*matrices, (eye_array if self.patterns else np.eye)(len(pairs))][:2]
        solved = np.zeros(loads.shape, complex)
        for j in np.flatnonzero(loads.reshape(-1, len(values)).any(0)).tolist():
            x = np.where(anchors[:, j], 1.0, pairs[:, j])
            if (solve := _solver_if_simple(a, b, values, j, x, anchors[:, j])) is not None:
                solved[..., j] = solve(loads[..., j].T, self.back).T
            elif not self.back:
                kinks.report(self)
            else:
                raise SolveError(
                    f"The eigenvalue {values[j]:.6g} is repeated or infinite, to rounding, so it "
                    f"has no derivative. Leave it out of the result. For a Hermitian matrix use "
                    f"eigh or eigsh, and for a function of a matrix use expm, logm or sqrtm."
                )
        return solved

    @formula
    def jvp(self, ts: list[Any], y: Symbol, xs: list[Symbol]) -> Any:
        load = ts[0]
        if ts[-1] is not None:
            load = total([load, -self._drift(ts[3:-1], ts[-1], y, xs)])
        return load and load.through(self, y.shape, y.dtype, *xs[1:])

    def _drift(self, changes: list[Any], turning: Symbol, y: Symbol, xs: list[Symbol]) -> Any:
        """The tangent of the solve's matrix, times `y`."""
        patterns, anchors, matrices = self.patterns, xs[2], xs[3:-1]
        (x, value), (dx, rate) = _parted(xs[-1], anchors), _parted(turning, anchors)
        swelling = _Matrices(patterns, changes).times(1, x + anchors)
        column = total([_Matrices(patterns, matrices).weighted(dx), swelling])
        u, shift = (y, None) if self.back else _parted(y, anchors)
        slide = _Matrices(patterns, matrices, self.back).weighted(u) * rate
        rest = total([_Matrices(patterns, changes, self.back).residual(u, value), -slide])
        if self.back:
            return _parted(rest, anchors)[0] - (column * y).sum(-2) * anchors
        return rest - column * shift

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        op = _Resolve(self.patterns, not self.back)
        return [emit(op, g.spec, g, *xs[1:]), *[None] * (len(xs) - 1)]


def _solver_if_simple(a: Any, b: Any, values: Value, j: int, x: Value, anchor: Value) -> Any:
    if not np.isfinite(value := values[j]):
        return None
    matrix, is_dense = a - value * b, isinstance(a, np.ndarray)
    rounding = abs(matrix @ x) + 2**-52 * (abs(a) @ abs(x) + abs(value) * (abs(b) @ abs(x)))
    solve = (_dense_solver if is_dense else _sparse_solver)(matrix, anchor.argmax(), -(b @ x))
    if solve is None:
        return None
    others = np.delete(values, j)
    gap = abs(others[np.isfinite(others)] - value).min(initial=np.inf)
    if not is_dense:  # ARPACK may have missed the nearest, which inverse iteration finds.
        probe = np.random.default_rng(0).random(len(x))
        for _ in range(3):
            probe = (1 - anchor) * solve(b @ probe / np.linalg.norm(probe), False)
        gap = min(gap, 1 / np.linalg.norm(probe))
    return solve if _APART * (abs(solve(anchor, True)) @ rounding) < gap else None


def _dense_solver(matrix: Value, k: int, column: Value) -> Any:
    """It solves with `matrix`, or its transpose, once `column` is its k-th. None if singular."""
    from scipy.linalg import get_lapack_funcs, lu_solve

    matrix[:, k] = column
    *factor, is_singular = get_lapack_funcs("getrf", [matrix])(matrix)
    return None if is_singular else lambda b, back: lu_solve(factor, b, int(back), False, False)


def _sparse_solver(matrix: Any, k: int, column: Value) -> Any:
    from scipy.sparse import csc_array, hstack
    from scipy.sparse.linalg import splu

    matrix = matrix.tocsc()
    try:
        factor = splu(
            hstack([matrix[:, :k], csc_array(column[:, None]), matrix[:, k + 1 :]], "csc")
        )
    except RuntimeError:
        return None
    return lambda b, back: factor.solve(b.astype(complex), "T" if back else "N")
