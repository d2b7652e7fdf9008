"""Triangular factors as results in their own right. Solves do not differentiate through them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.op import OUTPUT, Op
from tapekit.ir.types import Mask, Value
from tapekit.ops.determinants import inverted
from tapekit.ops.discrete import Query
from tapekit.ops.matrices import OfMatrices, dagger
from tapekit.ops.symbolic import Symbol, formula


def cholesky(a: Value) -> Value:
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        raise SolveError("Matrix is not positive definite") from None


class Cholesky(OfMatrices):
    """The lower factor of a Hermitian matrix."""

    name = "cholesky"

    def apply(self, *xs: Value) -> Value:
        return cholesky(xs[0])

    def reads(self, active: Mask) -> Iterable[int]:
        return (OUTPUT,)

    @formula
    def jvp(self, ts: list[Symbol], y: Symbol, xs: list[Symbol]) -> Any:
        undo, n = inverted(y), y.shape[-1]
        return y @ ((undo @ ts[0] @ dagger(undo)) * (np.tri(n) - np.eye(n) / 2))


def row_order(pivots: Value) -> Value:
    """The order of the rows after LAPACK's swaps."""
    order = list(range(len(pivots)))
    for row, other in enumerate(pivots.real.astype(int).tolist()):
        order[row], order[other] = order[other], order[row]
    return np.array(order, int)


def _swaps(factor: Value) -> Value:
    return np.eye(factor.shape[-1])[row_order(factor[-1])]


_SWAPS = Query(_swaps)


class LU(Op):
    """Both triangles in one matrix, from a matrix and its factor of `dense_systems.General`."""

    name = "lu_factor"

    def apply(self, *xs: Value) -> Value:
        return np.array(xs[1][:-1].T)

    def reads(self, active: Mask) -> Iterable[int]:
        return 1, OUTPUT

    @formula
    def jvp(self, ts: list[Symbol], y: Symbol, xs: list[Symbol]) -> Any:
        below = np.tri(y.shape[-1], k=-1)
        lower, upper = y * below + np.eye(len(below)), y * (1 - below)
        swaps = xs[1].through(_SWAPS, y.shape, float)
        change = inverted(lower) @ swaps @ ts[0] @ inverted(upper)
        return lower @ (change * below) + (change * (1 - below)) @ upper
