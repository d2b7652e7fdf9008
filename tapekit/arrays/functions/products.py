"""Products of dense arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapekit.arrays.functions.einsum import contract
from tapekit.arrays.functions.support import conjugated, reshaped
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError
from tapekit.ops import matmul as ops


@implements(np.matmul)
def matmul(a: Any, b: Any) -> Any:
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise InputError(f"matmul: shapes {a.shape} and {b.shape} are not aligned")
    if min(a.ndim, b.ndim) == 2 < max(a.ndim, b.ndim):
        # The adjoint of one matrix against a stack is then one product, and not a sum of many.
        return np.einsum("...ij,...jk->...ik", a, b)
    return record(ops.matmul(a.shape, b.shape), a, b)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = lift(a), lift(b)
    first, second = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    first, second = normalize_axis_tuple(first, a.ndim), normalize_axis_tuple(second, b.ndim)
    if [a.shape[i] for i in first] != [b.shape[i] for i in second]:
        raise InputError(f"shape-mismatch for sum: {a.shape} and {b.shape} along {axes}")
    left = tuple(range(a.ndim))
    right = tuple(first[second.index(i)] if i in second else a.ndim + i for i in range(b.ndim))
    return contract([(a, left), (b, right)], tuple(i for i in left + right if i not in first))


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    if not a.shape or not b.shape:
        return a * b
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    a, b = lift(a), lift(b)
    return tensordot(a, b, (-1, -1)) if a.shape and b.shape else a * b


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    return conjugated(np.ravel(lift(a))) @ np.ravel(lift(b))


def _over_last_axes(subscripts: str, a: Any, b: Any, axis: int = -1) -> Any:
    if not a.shape or b.ndim < -axis or a.shape[-1] != b.shape[axis]:
        raise InputError(f"shapes {a.shape} and {b.shape} are not aligned")
    return np.einsum(subscripts, a, b)


implements(np.vecdot)(lambda a, b: _over_last_axes("...i,...i", conjugated(a), b))
implements(np.matvec)(lambda a, b: _over_last_axes("...ij,...j", a, b))
implements(np.vecmat)(lambda a, b: _over_last_axes("...i,...ij", conjugated(a), b, -2))


@implements(np.outer)
def outer(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    return reshaped(a, (a.size, 1)) * reshaped(b, (b.size,))


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    left, right = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b))
    a = reshaped(a, tuple(m for n in left for m in (n, 1)))
    b = reshaped(b, tuple(m for n in right for m in (1, n)))
    return reshaped(a * b, tuple(m * n for m, n in zip(left, right)))


@implements(np.cross)
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    u: Any = np.unstack(lift(a), axis=axisa)
    v: Any = np.unstack(lift(b), axis=axisb)
    if not {len(u), len(v)} <= {2, 3}:
        raise InputError("incompatible dimensions for cross product (dimension must be 2 or 3)")
    z = u[0] * v[1] - u[1] * v[0]
    if len(u) == len(v) == 2:
        return z
    u, v = (*u, 0), (*v, 0)
    return np.stack([u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], z], axisc)


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


# The array API's names for the same products. They act on the last axes.
implements(np.linalg.matmul)(lambda x1, x2, /: matmul(lift(x1), lift(x2)))
implements(np.linalg.tensordot)(tensordot)
implements(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@implements(np.linalg.vecdot)
def vecdot_along(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    return np.vecdot(*(np.moveaxis(lift(x), axis, -1) for x in (x1, x2)))


@implements(np.linalg.outer)
def outer_of_vectors(x1: Any, x2: Any, /) -> Any:
    if lift(x1).ndim != 1 or lift(x2).ndim != 1:
        raise InputError("Input arrays must be one-dimensional.")
    return outer(x1, x2)


@implements(np.linalg.cross)
def cross_in_space(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    if lift(x1).shape[axis] != 3 or lift(x2).shape[axis] != 3:
        raise InputError("Both input arrays must be (arrays of) 3-dimensional vectors.")
    return cross(x1, x2, axis=axis)
