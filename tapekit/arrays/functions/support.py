"""What the taped functions share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tapekit.arrays import indexing
from tapekit.arrays.lifting import lift, working_type
from tapekit.arrays.recording import guarded, record
from tapekit.ir.types import Shape, Value
from tapekit.ops import moves
from tapekit.ops.base import numbered
from tapekit.ops.discrete import INTEGER, MASK
from tapekit.ops.indexing import taking


def cast(a: Any, dtype: Any) -> Any:
    """`a`, lifted, and converted if a function's `dtype` was given."""
    a = lift(a)
    return a if dtype is None else np.astype(a, dtype, copy=False)


def in_doubles(a: Any) -> Any:
    """`a`, lifted. Integers would wrap around, and narrow floats round."""
    a = lift(a)
    return a if a.dtype.char in "dD" else np.astype(a, working_type(a.dtype))


def conjugated(x: Any) -> Any:
    """`np.conjugate`, without a copy of a real value, for one that is only read."""
    return np.conjugate(x) if x.dtype.kind == "c" else x


def mask_of(condition: Any) -> Any:
    condition = lift(condition)
    return condition if condition.dtype == bool else condition != 0


def fixed(value: Any) -> Value:
    """The plain value of integers or a mask that set a result's shape. A replay checks them."""
    value = lift(value)
    return guarded(value, MASK if value.dtype == bool else INTEGER)


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """The axes of a reduction. Like NumPy, it lets a scalar be reduced along 0 or -1."""
    if axis is None or (not ndim and axis in (0, -1)):
        return tuple(range(ndim))
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def along_one_axis(a: Any, axis: Any) -> tuple[Any, int]:
    """For the functions to which `axis=None` means the flattened array."""
    a = lift(a)
    if axis is None or not a.ndim:
        a, axis = a if a.ndim == 1 else np.ravel(a), axis or 0
    return a, normalize_axis_index(axis, a.ndim)


def reduced_shape(shape: Shape, axes: tuple[int, ...], keepdims: Any) -> Shape:
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def as_lines(a: Any, axes: tuple[int, ...]) -> Any:
    """`a` with `axes` merged into one, which comes last."""
    others = reduced_shape(a.shape, axes, False)
    moved = np.transpose(a, [i for i in range(a.ndim) if i not in axes] + list(axes))
    return reshaped(moved, (*others, int(np.prod([a.shape[i] for i in axes]))))


def reshaped(a: Any, shape: Shape) -> Any:
    """A reshape that is never a view, for a value that is only read, or for a new result."""
    return a if a.shape == shape else record(moves.reshape(a.shape, shape), a)


def part(a: Any, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Any:
    return a[(*[slice(None)] * (axis % a.ndim), slice(start, stop, step))]


def take_flat(a: Any, positions: Any) -> Any:
    """`a.flat[positions]`, for positions that are not negative."""
    return record(taking(a.shape, positions.shape), a, positions)


def pick(a: Any, *index: Any) -> Any:
    """A copy of `a[index]`. It also works where only the index is taped."""
    return take_flat(a, indexing.locate(a.shape, index))


def rearranged(function: Any, a: Any, *arguments: Any) -> Any:
    """`function(a, *arguments)`, for one that only moves entries: it runs on their positions."""
    a = lift(a)
    return take_flat(a, lift(function(numbered(a.shape), *arguments)))
