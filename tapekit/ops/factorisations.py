"""Triangular factors as results in their own right. Solves do not differentiate through them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tapekit.errors import SolveError
from tapekit.ops.base import OUTPUT, Active, Op, Value, Values
from tapekit.ops.matrices import OfMatrices, dagger, inverse


def _lower_half(a: Value) -> Value:
    """The lower triangle, with half of the diagonal."""
    n = a.shape[-1]
    return a * (np.tri(n) - np.eye(n) / 2)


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

    def reads(self, active: Active) -> Iterable[int]:
        return (OUTPUT,)

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        undo = inverse(y)
        return y @ _lower_half(undo @ ts[0] @ dagger(undo))

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        undo = inverse(y)
        return (undo.mT @ _lower_half(y.mT @ np.tril(g)) @ undo.conj(),)

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        undo, weights = inverse(y), y.mT @ np.tril(g)
        change, half = _lower_half(undo @ ts[0] @ dagger(undo)), _lower_half(weights)
        bend = _lower_half(change.mT @ weights) - change.mT @ half - half @ change.conj()
        return (undo.mT @ bend @ undo.conj(),)


def row_order(pivots: Value) -> Value:
    """The order of the rows after LAPACK's swaps."""
    order = list(range(len(pivots)))
    for row, other in enumerate(pivots.real.astype(int).tolist()):
        order[row], order[other] = order[other], order[row]
    return np.array(order, int)


class LU(Op):
    """Both triangles in one matrix, from a matrix and its factor of `dense_systems.General`."""

    name = "lu_factor"

    def apply(self, *xs: Value) -> Value:
        return np.array(xs[1][:-1].T)

    def reads(self, active: Active) -> Iterable[int]:
        return (1,)

    def _parts(self, packed: Value) -> tuple[Value, Value, Value, Value]:
        """L, U, and what takes the matrix to U from the left and to L from the right."""
        both = packed[:-1].T
        lower, upper = np.tril(both, -1) + np.eye(len(both)), np.triu(both)
        return lower, upper, inverse(lower)[:, np.argsort(row_order(packed[-1]))], inverse(upper)

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        lower, upper, left, right = self._parts(xs[1])
        change = left @ ts[0] @ right
        return lower @ np.tril(change, -1) + np.triu(change) @ upper

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        lower, upper, left, right = self._parts(xs[1])
        return left.T @ (np.tril(lower.T @ g, -1) + np.triu(g @ upper.T)) @ right.T, None

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        lower, upper, left, right = self._parts(xs[1])
        change = left @ ts[0] @ right
        below, above = np.tril(change, -1).mT, np.triu(change).mT
        of_lower, of_upper = np.tril(lower.T @ g, -1), np.triu(g @ upper.T)
        both = of_lower + of_upper
        bend = np.tril(below @ of_lower, -1) + np.triu(of_upper @ above)
        return left.T @ (bend - below @ both - both @ above) @ right.T, None
