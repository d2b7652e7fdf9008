"""What the families of operations share: batch axes, broadcasting and sparse maps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tapekit.ir.op import Op
from tapekit.ir.types import Shape, Value, Values

Matrix: TypeAlias = Any
"""A SciPy CSR array."""


class Discrete(Op):
    """Replayed, but not differentiated."""

    differentiable = False


def total(terms: Iterable[Value]) -> Value:
    """The sum of `terms`, where None is zero."""
    result = None
    for term in terms:
        if term is not None:
            result = term if result is None else result + term
    return result


def replaced(xs: Values, position: int, value: Value) -> Values:
    return [*xs[:position], value, *xs[position + 1 :]]


def batch_of(t: Value, shape: Shape) -> Shape:
    """The batch axes of `t`, a derivative of a value of `shape`: `()` or `(n,)`."""
    batch: Shape = t.shape[: t.ndim - len(shape)]
    return batch


def flattened(t: Value, shape: Shape) -> Value:
    """`t` with one axis for all of `shape`, after its batch axis."""
    return t.reshape((*batch_of(t, shape), prod(shape)))


def along(axis: int, index: Value) -> tuple[Value, ...]:
    """The index that applies `index` to `axis`, which counts from the end."""
    return (..., index, *[slice(None)] * (-axis - 1))


def aligned(t: Value, shape: Shape, ndim: int) -> Value:
    """`t` with axes inserted after its batch axis, to broadcast against a rank of `ndim`."""
    if len(shape) == ndim or t.ndim == len(shape):
        return t
    return t.reshape(t.shape[:1] + (1,) * (ndim - len(shape)) + shape)


def broadcast_batch(t: Value, shape: Shape, wide: Shape) -> Value:
    """`t` from `shape` to `wide`, after its batch axis."""
    return np.broadcast_to(aligned(t, shape, len(wide)), batch_of(t, shape) + wide)[()]


def unbroadcast(g: Value, wide: Shape, shape: Shape) -> Value:
    """Sum `g` over the axes along which `shape` was broadcast to `wide`."""
    if wide == shape:
        return g
    padded = (1,) * (len(wide) - len(shape)) + shape
    axes = tuple(axis for axis in range(-len(wide), 0) if padded[axis] != wide[axis])
    return g.sum(axis=axes).reshape(batch_of(g, wide) + shape)[()]


def sparse_map(rows: Value, columns: Value, weights: Value, shape: tuple[int, int]) -> Matrix:
    """A CSR array in double precision, from triplets that broadcast. Zeros stay stored."""
    from scipy.sparse import csr_array

    rows, columns, weights = (a.ravel() for a in np.broadcast_arrays(rows, columns, weights))
    return csr_array((weights, (rows, columns)), shape, np.result_type(weights, float))


def gathering(positions: Value, operand_shape: Shape) -> Matrix:
    """The Jacobian of `x.flat[positions]`."""
    rows = numbered(np.shape(positions))
    return sparse_map(rows, positions, 1.0, (rows.size, prod(operand_shape)))


def numbered(shape: Shape) -> Value:
    """An array of `shape` that holds each entry's own flat position."""
    return np.arange(prod(shape)).reshape(shape)


def packed(mask: Value) -> Callable[[], Value]:
    """Keeps a mask at a bit for each entry, so that all steps of a long run have room."""
    bits, shape, size = np.packbits(mask), np.shape(mask), np.size(mask)
    return lambda: np.unpackbits(bits, count=size).view(bool).reshape(shape)
