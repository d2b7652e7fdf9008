"""Products of a sparse matrix with a dense vector, or with the columns of a dense matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod

import numpy as np
from scipy.sparse import csr_array

from tapekit.ir.types import Shape, Value, Values
from tapekit.ops.base import Matrix, numbered, sparse_map, total
from tapekit.ops.linear import Linear
from tapekit.ops.multilinear import PRODUCT, Bilinear, Product
from tapekit.ops.sparse_pattern import Pattern, Size

_MANY = 2**20
"""From so many entries on, the row and the column of each are not worth their memory."""
_WORTH_ROWS, _MOST_COPIED = 100, 2**17
"""A product by rows is a third faster than by columns. So many repay a copy of so many entries."""


def on_columns(apply: Callable[[Value], Value], x: Value, ndim: int) -> Value:
    """`apply`, which takes a vector or columns, of `x`: one of rank `ndim`, or a batch of them."""
    if x.ndim == ndim:
        return apply(x)
    columns = np.moveaxis(x, 0, -1)
    result = apply(columns.reshape(len(columns), prod(columns.shape[1:])))
    return np.moveaxis(result.reshape(len(result), *columns.shape[1:]), -1, 0)


class Action:
    """The bilinear map from a pattern's data and a dense `x` to `A @ x`, or to `A.T @ x`.

    `trailing` is the shape of `x` after its first axis. One argument may have a batch axis.
    """

    def __init__(self, pattern: Pattern, trailing: Shape, transposed: bool) -> None:
        self.pattern, self.trailing, self.transposed = pattern, trailing, transposed
        self.ndim = 1 + len(trailing)
        self.height, self.width = pattern.shape[::-1] if transposed else pattern.shape

    @property
    def _ends(self) -> tuple[Value, Value]:
        """For each entry, the row of the result that it adds to, and the row of `x` it reads."""
        pattern = self.pattern
        return (
            (pattern.columns, pattern.rows) if self.transposed else (pattern.rows, pattern.columns)
        )

    def times(self, data: Value, x: Value) -> Value:
        if data.ndim == 1:
            return on_columns(self.pattern.matrix(data, self.transposed).__matmul__, x, self.ndim)
        return (self.by_data(x) @ data.T).T.reshape(len(data), self.height, *self.trailing)

    @cached_property
    def reverse(self) -> Action:
        return Action(self.pattern, self.trailing, not self.transposed)

    def outer(self, g: Value, x: Value) -> Value:
        """The entries of `g @ x.T` that the pattern has: the adjoint of the data."""
        if not self.trailing and self.pattern.nnz > _MANY:
            by_row, by_column = (x, g) if self.transposed else (g, x)
            left = by_column.take(self.pattern.indices, axis=-1)
            return left * np.repeat(by_row, np.diff(self.pattern.indptr), axis=-1)
        written, read = self._ends
        if not self.trailing:
            return g.take(written, axis=-1) * x.take(read, axis=-1)
        result = total(
            g[..., k].take(written, axis=-1) * x[..., k].take(read, axis=-1)
            for k in range(x.shape[-1])
        )
        return np.zeros((*g.shape[:-2], *x.shape[:-2], len(read))) if result is None else result

    def by_data(self, x: Value) -> Matrix:
        """The Jacobian of the product by the data."""
        if not (self.trailing or self.transposed):
            pattern = self.pattern
            places = np.arange(pattern.nnz, dtype=pattern.indices.dtype)
            entries = 1.0 * x.take(pattern.columns), places, pattern.indptr
            return csr_array(entries, shape=(self.height, pattern.nnz))
        (entries, read, written), count = self.terms(), prod(self.trailing)
        return sparse_map(written, entries, 1.0 * x.take(read), (self.height * count, len(read)))

    def by_dense(self, data: Value) -> Matrix:
        """The Jacobian of the product by `x`."""
        if not (self.trailing or self.transposed):
            return self.pattern.matrix(data)
        (_, read, written), count = self.terms(), prod(self.trailing)
        return sparse_map(written, read, data[:, None], (self.height * count, self.width * count))

    def terms(self) -> Sequence[Value]:
        """As in `Product`."""
        (written, read), count = self._ends, prod(self.trailing)
        rows, columns = numbered((self.height, count)), numbered((self.width, count))
        return np.arange(len(read))[:, None], columns[read], rows[written]


class SparseAction(Product):
    """`A @ x`, from the data of `A` and from `x`."""

    def __init__(self, action: Action) -> None:
        self.action = action

    def product(self, xs: Values) -> Value:
        return self.action.times(xs[0], xs[1])

    def transpose(self, position: int, g: Value, xs: Values) -> Value:
        return self.action.reverse.times(xs[0], g) if position else self.action.outer(g, xs[1])

    def terms(self) -> Sequence[Value]:
        return self.action.terms()

    def jacobian(self, rows: int, columns: int, fixed: Value, size: Size) -> Matrix | None:
        if rows != PRODUCT:
            return super().jacobian(rows, columns, fixed, size)
        return self.action.by_dense(fixed) if columns else self.action.by_data(fixed)


class SparseProduct(Bilinear, SparseAction):
    name = "sparse_matmul"


class ConstantProduct(Linear):
    """`matrix @ x`, for a CSR or CSC array that is the same at every point."""

    name = "sparse_matmul"
    _uses = 0

    def __init__(self, action: Action, data: Value) -> None:
        self.action, self.data = action, data
        self.matrix = action.pattern.matrix(data, action.transposed)
        self._transposed = action.pattern.matrix(data, not action.transposed)

    def forward(self, x: Value) -> Value:
        return on_columns(self.matrix.__matmul__, x, self.action.ndim)

    def transpose(self, g: Value) -> Value:
        self._uses += 1
        if self._uses == _WORTH_ROWS and self.data.size <= _MOST_COPIED:
            self._transposed = self._transposed.tocsr()
        return on_columns(self._transposed.__matmul__, g, self.action.ndim)

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return self.action.by_dense(self.data)
