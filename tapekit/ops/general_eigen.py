"""Simple eigenvalues of any square matrix or pencil, with their vectors, to any order.

Each pair is the root of `(A - λ B) x = 0` with one entry of `x`, its anchor, held at 1. So a pair
fits in one column, with `λ` in the anchor's place. Its derivatives are solves that involve no other
pair, and repeated, defective or infinite eigenvalues do no harm until they are used.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.builder import Tangents, Var, emit
from tapekit.ir.op import OUTPUT, Op
from tapekit.ir.types import Mask, Value
from tapekit.ops import kinks
from tapekit.ops.arithmetic import Derived
from tapekit.ops.base import total
from tapekit.ops.symbolic import Symbol, formula

_APART = 1e3
"""A simple eigenvalue is this many times further from the next than rounding may have moved it."""


def anchors_of(spectrum: Value) -> Value:
    """Ones at the largest entry of each vector. A `spectrum` has a row of values above them."""
    vectors = spectrum[1:]
    sizes = np.nan_to_num(abs(vectors)) * (1 + 1e-6 * (vectors.imag == 0))  # LAPACK's choice.
    return 1.0 * (np.arange(len(vectors))[:, None] == sizes.argmax(0))


class GeneralEigenpairs(Op):
    """The pairs, from the spectrum and the anchors. `A`, and `B` if there is one, follow."""

    name = "eig"

    def apply(self, *xs: Value) -> Value:
        values, vectors, anchors = xs[0][0], xs[0][1:], xs[1]
        with np.errstate(all="ignore"):
            pairs = np.where(anchors, values, vectors / (vectors * anchors).sum(0))
        return np.where(np.isfinite(pairs), pairs, 0.0)

    def reads(self, active: Mask) -> Iterable[int]:
        return *range(len(active)), OUTPUT

    @formula
    def jvp(self, ts: list[Any], y: Symbol, xs: list[Symbol]) -> Any:
        change, value = _parted(y, xs[1])
        if (load := _residual(ts[2:], change + xs[1], value)) is None:
            return None
        return (-load).through(_Resolve(False), y.shape, y.dtype, *xs, y)


def _parted(columns: Symbol, anchors: Symbol) -> tuple[Symbol, Symbol]:
    """The entries beside the anchors, and a row of those on them."""
    on_anchors = columns * anchors
    return columns - on_anchors, on_anchors.sum(-2)


def _residual(matrices: Sequence[Any], columns: Symbol, values: Symbol) -> Any:
    """`(A - λ B) x` for the tangents of the matrices. None is zero."""
    a, b = [*matrices, None][:2]
    return total([a and a @ columns, b and -(b @ columns * values)])


class _Resolve(Derived):
    """Solves each column with `A - λ B`, in which `-B x` stands for the column of the anchor.

    After the loads come the operands of `GeneralEigenpairs`, and its output.
    """

    name, passes_marks, can_fail = "eig", False, True

    def __init__(self, back: bool) -> None:
        self.back = back

    def apply(self, *xs: Value) -> Value:
        loads, values, anchors, a, pairs = xs[0], xs[1][0], xs[2], xs[3], xs[-1]
        b = xs[4] if len(xs) == 6 else np.eye(len(a))
        solved = np.zeros(loads.shape, complex)
        for j in np.flatnonzero(loads.reshape(-1, len(a)).any(0)).tolist():
            x = np.where(anchors[:, j], 1.0, pairs[:, j])
            found = self._solved(a, b, values, j, x, anchors[:, j], loads[..., j].T)
            if found is not None:
                solved[..., j] = found.T
            elif not self.back:
                kinks.report(self)
            else:
                raise SolveError(
                    f"The eigenvalue {values[j]:.6g} is repeated or infinite, to rounding, so it "
                    f"has no derivative. Leave it out of the result. For a Hermitian matrix use "
                    f"eigh, and for a function of a matrix use expm, logm or sqrtm."
                )
        return solved

    def _solved(
        self, a: Value, b: Value, values: Value, j: int, x: Value, anchor: Value, load: Value
    ) -> Value:
        """None unless the eigenvalue is simple."""
        from scipy.linalg import get_lapack_funcs, lu_solve

        if not np.isfinite(value := values[j]):
            return None
        matrix = a - value * b
        rounding = abs(matrix @ x) + 2**-52 * ((abs(a) + abs(value) * abs(b)) @ abs(x))
        matrix[:, anchor.argmax()] = -(b @ x)
        *factor, is_singular = get_lapack_funcs("getrf", [matrix])(matrix)
        if is_singular:
            return None
        left = lu_solve(factor, anchor, trans=1, check_finite=False)
        others = np.delete(values, j)
        gap = abs(others[np.isfinite(others)] - value).min(initial=np.inf)
        if not _APART * (abs(left) @ rounding) < gap:
            return None
        return lu_solve(factor, load, trans=int(self.back), check_finite=False)

    @formula
    def jvp(self, ts: list[Any], y: Symbol, xs: list[Symbol]) -> Any:
        load = ts[0]
        if ts[-1] is not None:
            load = total([load, -self._drift(ts[3:-1], ts[-1], y, xs)])
        return load and load.through(self, y.shape, y.dtype, *xs[1:])

    def _drift(self, changes: list[Any], turning: Symbol, y: Symbol, xs: list[Symbol]) -> Any:
        """The tangent of the solve's matrix, times `y`."""
        anchors, has_b = xs[2], len(changes) == 2
        (x, value), (dx, rate) = _parted(xs[-1], anchors), _parted(turning, anchors)
        swelling = changes[1] @ (x + anchors) if has_b and changes[1] else None
        column = total([xs[4] @ dx if has_b else dx, swelling])
        if self.back:
            flipped = [change and change.mT for change in changes]
            rest = total([_residual(flipped, y, value), -((xs[4].mT @ y if has_b else y) * rate)])
            return _parted(rest, anchors)[0] - (column * y).sum(-2) * anchors
        u, shift = _parted(y, anchors)
        rest = total([_residual(changes, u, value), -((xs[4] @ u if has_b else u) * rate)])
        return rest - column * shift

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        return [emit(_Resolve(not self.back), g.spec, g, *xs[1:]), *[None] * (len(xs) - 1)]
