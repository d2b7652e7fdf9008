"""Sums and means."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapekit.arrays.functions.arithmetic import check_dtype
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.registry import implements
from tapekit.ops.sums import summing


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, ndim)))


@implements(np.sum)
def total(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = lift(a)
    check_dtype(a, dtype)
    return record(summing(a.shape, axes_of(axis, a.ndim), bool(keepdims)), a)


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    a = lift(a)
    count = prod(a.shape[i] for i in axes_of(axis, a.ndim))
    return total(a, axis, dtype, keepdims=keepdims) / count
