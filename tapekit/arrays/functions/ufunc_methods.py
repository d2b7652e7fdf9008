"""`reduce`, `accumulate`, `reduceat` and `outer` of ufuncs. `at` is with the other scatters."""

from __future__ import annotations

from itertools import accumulate as running
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapekit.arrays.functions import reductions
from tapekit.arrays.functions.support import cast, fixed, mask_of, part, pick, reshaped
from tapekit.arrays.registry import implements
from tapekit.errors import InputError

_NAMED = {np.add: reductions.total, np.multiply: reductions.product}
_LOGICAL = np.logical_and, np.logical_or, np.logical_xor
ASSOCIATIVE = (
    *_NAMED, np.maximum, np.minimum, np.fmax, np.fmin, np.hypot, np.logaddexp, *_LOGICAL
)  # fmt: skip
ORDERED = np.subtract, np.divide
PAIRWISE = (
    *ASSOCIATIVE, *ORDERED, np.power, np.arctan2,
    np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal,
)  # fmt: skip


def _operand(ufunc: np.ufunc, array: Any, dtype: Any) -> Any:
    return mask_of(array) if ufunc in _LOGICAL else cast(array, dtype)


def _associative(ufunc: Any) -> None:
    @implements(ufunc.reduce)
    def reduce(
        array: Any,
        axis: Any = 0,
        dtype: Any = None,
        *,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        if ufunc in _NAMED:
            options = {"keepdims": keepdims, "initial": initial, "where": where}
            return _NAMED[ufunc](array, axis, dtype, **options)
        a = _operand(ufunc, array, dtype)
        if ufunc is np.hypot:
            a = np.abs(a)
        result = reductions.fold(ufunc, a, axis, keepdims, initial, where)
        return cast(result, bool) if ufunc in _LOGICAL else result

    @implements(ufunc.accumulate)
    def accumulate(array: Any, axis: int = 0, dtype: Any = None) -> Any:
        a = _operand(ufunc, array, dtype)
        axis = normalize_axis_index(axis, a.ndim)
        if ufunc in _NAMED:
            return (np.cumsum if ufunc is np.add else np.cumprod)(a, axis)
        return reductions.accumulated(ufunc, a, axis)


def _ordered(ufunc: Any) -> None:
    @implements(ufunc.accumulate)
    def accumulate(array: Any, axis: int = 0, dtype: Any = None) -> Any:
        a = cast(array, dtype)
        return np.stack(list(running(np.unstack(a, axis=axis), ufunc)), axis) if a.size else +a

    @implements(ufunc.reduce)
    def reduce(array: Any, axis: int = 0, dtype: Any = None, *, keepdims: Any = False) -> Any:
        a = cast(array, dtype)
        if not a.ndim:
            return +a
        if not a.shape[axis]:
            raise InputError(f"{ufunc.__name__} has no identity, so it cannot reduce nothing.")
        return np.take(accumulate(a, axis), [-1] if keepdims else -1, axis)


def _pairwise(ufunc: Any) -> None:
    @implements(ufunc.outer)
    def outer(a: Any, b: Any, /, *, dtype: Any = None) -> Any:
        a, b = cast(a, dtype), cast(b, dtype)
        return ufunc(reshaped(a, a.shape + (1,) * b.ndim), b)


def _by_ranges(ufunc: Any) -> None:
    @implements(ufunc.reduceat)
    def reduceat(array: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Any:
        a, starts = cast(array, dtype), fixed(indices).astype(np.intp)
        axis = normalize_axis_index(axis, a.ndim)
        if ((starts < 0) | (starts >= a.shape[axis])).any():
            raise IndexError(f"An index is out of bounds in {ufunc.__name__}.reduceat.")
        if not starts.size:
            return np.copy(part(a, axis, 0, 0))
        # Ranges of one length are reduced together.
        counts, before = np.maximum(np.diff(starts, append=a.shape[axis]), 1), [slice(None)] * axis
        ranges = [starts[counts == n, None] + np.arange(n) for n in np.unique(counts)]
        groups = [ufunc.reduce(pick(a, *before, entries), axis + 1) for entries in ranges]
        places = np.argsort(np.argsort(counts, kind="stable"))
        return pick(np.concatenate(groups, axis), *before, places)


for _register, _ufuncs in (
    (_associative, ASSOCIATIVE),
    (_ordered, ORDERED),
    (_pairwise, PAIRWISE),
    (_by_ranges, ASSOCIATIVE[:4]),
):
    for _ufunc in _ufuncs:
        _register(_ufunc)
