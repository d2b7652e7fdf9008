"""The product of two arrays, summed over labelled axes: `einsum` and `tensordot` are made of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from tapekit.ir.types import Shape, Value, Values
from tapekit.ops.base import numbered
from tapekit.ops.multilinear import Bilinear

Labels = tuple[int, ...]
"""A number for each axis. Axes with the same number run together."""

_BATCH = -1
_WORTH_MATMUL = 48
"""Multiplications in one matrix product of a stack, from which matmul beats einsum's loops."""


class Contraction(Bilinear):
    """No label repeats within an array, and each is on at least two of the three arrays."""

    name = "einsum"
    is_light = True

    def __init__(self, shapes: tuple[Shape, Shape], labels: tuple[Labels, Labels], output: Labels):
        self.shapes, self.labels, self.output = shapes, labels, output
        self.lengths = dict(zip(labels[0] + labels[1], shapes[0] + shapes[1]))
        self.shape = tuple(self.lengths[label] for label in output)

    def apply(self, *xs: Value) -> Value:
        # Contiguous like NumPy's products, so that a later reshape is a view.
        return np.asarray(self.product(xs), order="C") if self.shape else self.product(xs)

    def product(self, xs: Values) -> Value:
        return _contracted(xs[0], self.labels[0], xs[1], self.labels[1], self.output)

    def transpose(self, position: int, g: Value, xs: Values) -> Value:
        other = 1 - position
        return _contracted(g, self.output, xs[other], self.labels[other], self.labels[position])

    def _spread(self, x: Value, labels: Labels) -> Value:
        """`x` with one axis for every label, to broadcast."""
        order = [labels.index(label) for label in self.lengths if label in labels]
        shape = [n if label in labels else 1 for label, n in self.lengths.items()]
        return np.transpose(x, order).reshape(shape)

    def terms(self) -> Sequence[Value]:
        places = zip((*self.shapes, self.shape), (*self.labels, self.output))
        return [self._spread(numbered(shape), labels) for shape, labels in places]


contraction = lru_cache(maxsize=1024)(Contraction)


def _contracted(a: Value, left: Labels, b: Value, right: Labels, output: Labels) -> Value:
    if a.ndim > len(left):
        left, output = (_BATCH, *left), (_BATCH, *output)
    elif b.ndim > len(right):
        right, output = (_BATCH, *right), (_BATCH, *output)
    return _kernel(a.shape, left, b.shape, right, output)(a, b)


@lru_cache(maxsize=4096)
def _kernel(
    a_shape: Shape, left: Labels, b_shape: Shape, right: Labels, output: Labels
) -> Callable[[Value, Value], Value]:
    lengths = dict(zip(left + right, a_shape + b_shape))
    stack = [label for label in output if label in left and label in right]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]
    summed = [label for label in left if label not in output]
    s, m, n, k = (prod(lengths[i] for i in group) for group in (stack, rows, columns, summed))
    # einsum's loops are fast where they run along a long stack, and slow along short axes.
    is_stack_last = s > 1 and bool(output) and left[-1] == right[-1] == output[-1]
    is_small = m * n * k < _WORTH_MATMUL and (is_stack_last or min(m, n) == 1)
    if k == 1 or is_small or (m * n == 1 and s > 1):
        letters = dict(zip(lengths, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"))
        first, second, last = ("".join(letters[i] for i in side) for side in (left, right, output))
        subscripts = f"{first},{second}->{last}"
        return lambda a, b: np.einsum(subscripts, a, b)

    a_axes = [left.index(label) for label in stack + rows + summed]
    b_axes = [right.index(label) for label in stack + summed + columns]
    found = stack + rows + columns
    shape, axes = [lengths[label] for label in found], [found.index(label) for label in output]

    def by_matmul(a: Value, b: Value) -> Value:
        result = a.transpose(a_axes).reshape(s, m, k) @ b.transpose(b_axes).reshape(s, k, n)
        return result.reshape(shape).transpose(axes)[()]

    return by_matmul
