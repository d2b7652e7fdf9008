"""Linear operations that move entries without changing them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ops.base import (
    Matrix,
    along,
    batch_of,
    broadcast_batch,
    gathering,
    numbered,
    sparse_map,
    unbroadcast,
)
from tapekit.ops.linear import Flat, Linear

_SHORT = 400
"""Up to this length, an index moves the entries of a vector faster than slices do."""


class Move(Linear):
    """Each entry of the output is one entry of the operand."""

    is_light = True

    def __init__(self, operand_shape: Shape) -> None:
        self.operand_shape = operand_shape

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return gathering(self.forward(numbered(self.operand_shape)), self.operand_shape)


class Copy(Move):
    """A copy, in another type or memory order."""

    def __init__(self, operand_shape: Shape, dtype: Value, order: Value = "K", name: str = "copy"):
        super().__init__(operand_shape)
        self.dtype, self.order, self.name = dtype, order, name

    def apply(self, *xs: Value) -> Value:
        copy = np.array(xs[0], self.dtype, order=self.order)
        return copy if copy.ndim else copy[()]

    def forward(self, x: Value) -> Value:
        return x

    def transpose(self, g: Value) -> Value:
        return g


class Reshape(Move):
    name = "reshape"

    def __init__(self, operand_shape: Shape, shape: Shape) -> None:
        super().__init__(operand_shape)
        self.shape = shape

    def forward(self, x: Value) -> Value:
        return x.reshape(batch_of(x, self.operand_shape) + self.shape)[()]

    def transpose(self, g: Value) -> Value:
        return g.reshape(batch_of(g, self.shape) + self.operand_shape)[()]


class Transpose(Move):
    name = "transpose"

    def __init__(self, operand_shape: Shape, axes: tuple[int, ...]) -> None:
        super().__init__(operand_shape)
        self.axes = axes
        self.inverse = tuple(axes.index(axis) for axis in range(len(axes)))

    def forward(self, x: Value) -> Value:
        return _permuted(x, self.axes)

    def transpose(self, g: Value) -> Value:
        return _permuted(g, self.inverse)


def _permuted(x: Value, axes: tuple[int, ...]) -> Value:
    return x.transpose(axes if x.ndim == len(axes) else (0, *(axis + 1 for axis in axes)))


class Broadcast(Move):
    name = "broadcast"

    def __init__(self, operand_shape: Shape, shape: Shape) -> None:
        super().__init__(operand_shape)
        self.shape = shape

    def forward(self, x: Value) -> Value:
        return broadcast_batch(x, self.operand_shape, self.shape)

    def transpose(self, g: Value) -> Value:
        return unbroadcast(g, self.shape, self.operand_shape)


class Diagonal(Move):
    """Of the last two axes, which have one length."""

    name = "diagonal"

    def forward(self, x: Value) -> Value:
        # Unlike np.diagonal's, this view can be written through.
        return np.einsum("...ii->...i", x)

    def transpose(self, g: Value) -> Value:
        full = np.zeros(g.shape + g.shape[-1:], g.dtype)
        self.forward(full)[...] = g
        return full


class Windows(Move):
    """Sliding windows along one axis. A new last axis runs through each."""

    name = "sliding_window_view"

    def __init__(self, operand_shape: Shape, width: int, axis: int) -> None:
        super().__init__(operand_shape)
        self.width, self.axis = width, axis - len(operand_shape)
        self.count = operand_shape[axis] - width + 1
        self.shape = (*operand_shape[:axis], self.count, *operand_shape[axis + 1 :], width)

    def forward(self, x: Value) -> Value:
        return np.lib.stride_tricks.sliding_window_view(x, self.width, self.axis)

    def transpose(self, g: Value) -> Value:
        full = np.zeros(batch_of(g, self.shape) + self.operand_shape, g.dtype)
        for offset in range(self.width):
            full[along(self.axis, slice(offset, offset + self.count))] += g[..., offset]
        return full


class Roll(Move):
    name = "roll"

    def __init__(self, operand_shape: Shape, shift: int, axis: int) -> None:
        super().__init__(operand_shape)
        self.axis = axis - len(operand_shape)
        length = operand_shape[axis]
        self.shift = shift % length if length else 0
        cut = length - self.shift
        self._ahead, self._back = (
            (along(self.axis, slice(at, None)), along(self.axis, slice(at)))
            for at in (cut, self.shift)
        )
        self._orders = None
        if len(operand_shape) == 1 and length <= _SHORT:
            self._orders = [np.roll(np.arange(length), n) for n in (self.shift, -self.shift)]

    def forward(self, x: Value) -> Value:
        if self._orders and x.ndim == 1:
            return x[self._orders[0]]
        return np.concatenate((x[self._ahead[0]], x[self._ahead[1]]), self.axis)

    def transpose(self, g: Value) -> Value:
        if self._orders and g.ndim == 1:
            return g[self._orders[1]]
        return np.concatenate((g[self._back[0]], g[self._back[1]]), self.axis)


class Concatenate(Flat):
    name = "concatenate"
    is_light = True

    def __init__(self, shapes: Sequence[Shape], axis: int) -> None:
        self.shapes = tuple(shapes)
        self.axis = axis - len(shapes[0])
        ends = list(accumulate((shape[axis] for shape in shapes), initial=0))
        self.parts = [along(self.axis, slice(*span)) for span in pairwise(ends)]
        self.shape = (*shapes[0][:axis], ends[-1], *shapes[0][axis + 1 :])

    def apply(self, *xs: Value) -> Value:
        return np.concatenate(xs, self.axis)

    def linear_map(self, ts: Values, xs: Values) -> Value:
        batch = next(batch_of(t, self.shape) for t in ts if t is not None)
        filled = [np.zeros(batch + shape) if t is None else t for t, shape in zip(ts, self.shapes)]
        return np.concatenate(filled, self.axis)

    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        return [g[part] if wanted else None for part, wanted in zip(self.parts, active)]

    def jacobian(self, position: int, xs: Values) -> Matrix:
        rows, columns = numbered(self.shape), numbered(self.shapes[position])
        return sparse_map(rows[self.parts[position]], columns, 1.0, (rows.size, columns.size))


class Stack(Flat):
    """Joins operands of one shape along a new axis."""

    name = "stack"
    is_light = True

    def __init__(self, operand_shape: Shape, count: int, axis: int) -> None:
        self.operand_shape = operand_shape
        self.shape = (*operand_shape[:axis], count, *operand_shape[axis:])
        self.axis = axis - len(self.shape)
        self._after = (slice(None),) * (-self.axis - 1)

    def apply(self, *xs: Value) -> Value:
        return np.stack(xs, self.axis) if self.operand_shape else np.array(xs)

    def linear_map(self, ts: Values, xs: Values) -> Value:
        like = next(t for t in ts if t is not None)
        zero = np.zeros(like.shape)
        filled = [zero if t is None else t for t in ts]
        return np.stack(filled, self.axis) if like.ndim else np.array(filled)

    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        if g.ndim == 1:
            return list(g)
        return [g[(..., i, *self._after)] if wanted else None for i, wanted in enumerate(active)]

    def jacobian(self, position: int, xs: Values) -> Matrix:
        rows, columns = numbered(self.shape), numbered(self.operand_shape)
        return sparse_map(rows.take(position, self.axis), columns, 1.0, (rows.size, columns.size))


# Nodes that share an operation also share their steps in each sweep.
broadcast = lru_cache(maxsize=1024)(Broadcast)
concatenate = lru_cache(maxsize=1024)(Concatenate)
copy = lru_cache(maxsize=1024)(Copy)
reshape = lru_cache(maxsize=1024)(Reshape)
roll = lru_cache(maxsize=1024)(Roll)
stack = lru_cache(maxsize=1024)(Stack)
transpose = lru_cache(maxsize=1024)(Transpose)
