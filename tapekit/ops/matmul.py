"""The dense matrix product."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tapekit.ir.types import Shape, Value, Values
from tapekit.ops.base import batch_of, numbered, unbroadcast
from tapekit.ops.multilinear import Bilinear


class MatMul(Bilinear):
    """`a @ b`. The rules see both operands as stacks of matrices of one rank."""

    name = "matmul"
    is_light = True

    def __init__(self, left: Shape, right: Shape) -> None:
        self.shapes = left, right
        rank = max(len(left), len(right), 2)
        as_matrices = left, right if len(right) > 1 else (*right, 1)
        self.stacked = tuple((1,) * (rank - len(shape)) + shape for shape in as_matrices)
        stack = np.broadcast_shapes(self.stacked[0][:-2], self.stacked[1][:-2])
        self.stacked_output = (*stack, self.stacked[0][-2], self.stacked[1][-1])
        self.shape = stack + left[-2:-1] + (right[-1:] if len(right) > 1 else ())

    def _stack(self, position: int, x: Value) -> Value:
        return x.reshape(batch_of(x, self.shapes[position]) + self.stacked[position])

    def apply(self, *xs: Value) -> Value:
        return xs[0] @ xs[1]

    def product(self, xs: Values) -> Value:
        a, b = xs
        if len(self.shapes[1]) == 1 and a.ndim == len(self.shapes[0]) <= 2:
            return b @ a.T  # A batch of vectors is then one matrix product.
        result = self._stack(0, a) @ self._stack(1, b)
        return result.reshape(batch_of(result, self.stacked_output) + self.shape)[()]

    def transpose(self, position: int, g: Value, xs: Values) -> Value:
        other = xs[1 - position]
        if position == 1 and len(self.shapes[1]) == 1 and other.ndim == len(self.shapes[0]) == 2:
            return g @ other
        if other.ndim == len(self.shapes[1 - position]) == 1 and (position == 0 or not self.shape):
            return g[..., None] * other
        g = g.reshape(batch_of(g, self.shape) + self.stacked_output)
        other = self._stack(1 - position, other).mT
        result = other @ g if position else g @ other
        stacked = self.stacked[position]
        result = unbroadcast(result, self.stacked_output[:-2] + stacked[-2:], stacked)
        return result.reshape(batch_of(result, stacked) + self.shapes[position])

    def terms(self) -> Sequence[Value]:
        # Entry (i, k) of the output reads (i, j) and (j, k): the last axes are i, j and k.
        left, right, output = map(numbered, (*self.stacked, self.stacked_output))
        return left[..., None], right[..., None, :, :], output[..., :, None, :]


matmul = lru_cache(maxsize=1024)(MatMul)
