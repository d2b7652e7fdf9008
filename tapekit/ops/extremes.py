"""The largest or smallest entry along some axes. Entries that tie share its derivative evenly."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from tapekit.ir.builder import Tangents, Var
from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ops.base import Matrix, batch_of, flattened, sparse_map
from tapekit.ops.discrete import Query
from tapekit.ops.indexing import add_at
from tapekit.ops.linear import Gather

FIRST: Any = {np.maximum: np.argmax, np.minimum: np.argmin}


def _best(x: Value, ufunc: np.ufunc, axes: Shape) -> Value:
    if ufunc in FIRST and x.ndim > 1 and axes == (x.ndim - 1,):  # Far faster along short rows.
        return np.take_along_axis(x, FIRST[ufunc](x, -1, keepdims=True), -1)
    return ufunc.reduce(x, axes, keepdims=True)


def reaching(x: Value, ufunc: np.ufunc, axes: Shape) -> Value:
    """Which entries are equal to their extreme."""
    best = _best(x, ufunc, axes)
    is_nan = best != best
    return (x == best) | (is_nan & (x != x)) if np.count_nonzero(is_nan) else x == best


class Extreme(Gather):
    """`ufunc.reduce` of its first operand. The second is the mask that `search` gives."""

    is_light = True
    splits = True

    def __init__(self, ufunc: np.ufunc, operand_shape: Shape, axes: Shape) -> None:
        self.name = "max" if ufunc in (np.maximum, np.fmax) else "min"
        self.ufunc, self.operand_shape, self.axes = ufunc, operand_shape, axes
        self.shape = tuple(n for i, n in enumerate(operand_shape) if i not in axes)
        strides = [prod(operand_shape[i + 1 :]) for i in range(len(operand_shape))]
        self._others = [pair for i, pair in enumerate(zip(strides, operand_shape)) if i not in axes]
        self.search = Query(reaching, f"arg{self.name}", ufunc=ufunc, axes=axes)

    def apply(self, *xs: Value) -> Value:
        return _best(xs[0], self.ufunc, self.axes).reshape(self.shape)[()]

    def reads(self, active: Mask) -> Iterable[int]:
        return (1,)

    def is_tied(self, values: Values) -> bool:
        return bool(np.count_nonzero(values[0]) > prod(self.shape))

    def choice(self, ts: Values, values: Values, turns_nearby: Value) -> Value:
        rows, columns, _ = self._entries(values[0])
        rise = np.ravel(ts[0])[columns]
        order = np.lexsort((-rise if self.name == "max" else rise, rows))
        chosen = np.zeros(self.operand_shape, bool)
        chosen.flat[columns[order[np.unique(rows[order], return_index=True)[1]]]] = True
        return chosen

    def jvp_by(self, choice: Var, ts: Tangents, y: Var) -> Var | None:
        return self.jvp(ts, y, [choice, choice])

    def _entries(self, mask: Value) -> tuple[Value, Value, Value]:
        """Those of the Jacobian: rows, columns and weights."""
        columns = mask.ravel().nonzero()[0]
        rows = np.zeros(columns.size, np.intp)
        for stride, length in self._others:
            rows = rows * length + columns // stride % length
        has_ties = columns.size > prod(self.shape)
        return rows, columns, 1 / np.bincount(rows)[rows] if has_ties else 1.0

    def linear_map(self, ts: Values, xs: Values) -> Value:
        rows, columns, weights = self._entries(xs[1])
        batch = batch_of(ts[0], self.operand_shape)
        result = np.zeros((*batch, prod(self.shape)), ts[0].dtype)
        add_at(result, rows, flattened(ts[0], self.operand_shape).take(columns, -1) * weights)
        return result.reshape(batch + self.shape)[()]

    def add_transposed(self, total: Value, g: Value, xs: Values) -> None:
        rows, columns, weights = self._entries(xs[1])
        shares = flattened(g, self.shape).take(rows, -1) * weights
        add_at(flattened(total, self.operand_shape), columns, shares)

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return sparse_map(*self._entries(xs[1]), (prod(self.shape), prod(self.operand_shape)))


extreme = lru_cache(maxsize=1024)(Extreme)
