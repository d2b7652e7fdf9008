"""Sums over axes."""

from functools import lru_cache
from math import prod

import numpy as np

from tapekit.ir.ownership import LARGE
from tapekit.ir.types import Shape, Value, Values
from tapekit.ops.base import Matrix, batch_of, numbered, sparse_map
from tapekit.ops.linear import Linear

_REDUCE: Value = np.add.reduce


class Sum(Linear):
    name = "sum"
    is_light = True

    def __init__(self, operand_shape: Shape, axes: tuple[int, ...], keepdims: bool) -> None:
        self.operand_shape, self.keepdims = operand_shape, keepdims
        self.axes = tuple(axis - len(operand_shape) for axis in axes)
        self.kept_shape = tuple(1 if i in axes else n for i, n in enumerate(operand_shape))
        reduced = tuple(n for i, n in enumerate(operand_shape) if i not in axes)
        self.shape = self.kept_shape if keepdims else reduced
        self._is_small = bool(operand_shape) and prod(operand_shape) < LARGE

    def forward(self, x: Value) -> Value:
        return _REDUCE(x, self.axes, keepdims=self.keepdims)

    def transpose(self, g: Value) -> Value:
        batch = batch_of(g, self.shape)
        g = g.reshape(batch + self.kept_shape) if g.ndim else g
        if batch or not self._is_small:
            return np.broadcast_to(g, batch + self.operand_shape)[()]
        spread = np.empty(self.operand_shape, g.dtype)  # Far quicker to make than a broadcast.
        spread[...] = g
        return spread

    def jacobian(self, position: int, xs: Values) -> Matrix:
        rows, columns = numbered(self.kept_shape), numbered(self.operand_shape)
        return sparse_map(rows, columns, 1.0, (rows.size, columns.size))


summing = lru_cache(maxsize=1024)(Sum)


class CumulativeSum(Linear):
    name = "cumsum"
    is_light = True

    def __init__(self, shape: Shape, axis: int) -> None:
        self.shape, self.axis = shape, axis - len(shape)

    def forward(self, x: Value) -> Value:
        return x.cumsum(self.axis)

    def transpose(self, g: Value) -> Value:
        return np.flip(np.flip(g, self.axis).cumsum(self.axis), self.axis)

    def jacobian(self, position: int, xs: Values) -> Matrix | None:
        if len(self.shape) == 1:
            return None
        lines = np.moveaxis(numbered(self.shape), self.axis, -1)
        later, earlier = np.tril_indices(self.shape[self.axis])
        return sparse_map(lines[..., later], lines[..., earlier], 1.0, (lines.size, lines.size))


cumulative_sum = lru_cache(maxsize=1024)(CumulativeSum)
