"""Functions that choose entries. Each replay chooses again, unless the choice sets a shape."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy._core.umath import clip as clip_ufunc  # type: ignore[attr-defined]
from numpy.lib.array_utils import normalize_axis_index

from tapekit.arrays.array import is_live
from tapekit.arrays.functions.support import (
    along_one_axis,
    cast,
    fixed,
    mask_of,
    part,
    pick,
    rearranged,
    reshaped,
)
from tapekit.arrays.functions.ties import clipped
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import apply_rule, record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.discrete import Query
from tapekit.ops.elementwise import WHERE


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return np.nonzero(condition)
    if x is None or y is None:
        raise InputError("either both or neither of x and y should be given")
    return apply_rule(WHERE, mask_of(condition), lift(x), lift(y))


@implements(np.clip, clip_ufunc)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    dtype: Any = None,
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is None and high is None:
        return cast(np.copy(a), dtype)
    return cast(clipped(a, low, high), dtype)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise InputError("select takes as many choices as conditions, and at least one.")
    for condition, choice in reversed(list(zip(condlist, choicelist))):
        default = where(condition, choice, default)
    return default


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    """A function sees only its own entries, as in NumPy, so its condition sets a shape."""
    x = lift(x)
    is_nested = _is_nested(condlist, x.ndim)
    masks = [mask_of(condition) for condition in (condlist if is_nested else [condlist])]
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(np.stack(masks), axis=0))
    if len(funclist) != len(masks):
        raise InputError("piecewise takes one function for each condition, and at most one more.")
    result = np.zeros(x.shape, x.dtype)[()]
    for mask, function in zip(masks, funclist):
        if mask.shape != x.shape[: mask.ndim]:
            raise InputError(f"A condition of shape {mask.shape} does not index x of {x.shape}.")
        if callable(function) or np.ndim(function):
            if not (chosen := fixed(mask)).any():
                continue
            entries = pick(x, chosen) if chosen.ndim else np.expand_dims(x, 0)
            values = lift(function(entries, *args, **kw) if callable(function) else function)
            turns = np.maximum(chosen.cumsum() - 1, 0).reshape(chosen.shape)
            mask, function = chosen, pick(np.broadcast_to(values, entries.shape), turns)
        mask = reshaped(mask, mask.shape + (1,) * (x.ndim - mask.ndim))
        result = where(mask, _stored_as(lift(function), x.dtype), result)
    return result


def _is_nested(conditions: Any, ndim: int) -> bool:
    """A flat sequence is one condition, unless `x` is a scalar."""
    if not (isinstance(conditions, list | tuple) or np.ndim(conditions)):
        return False
    first = conditions[0]
    return not ndim or isinstance(first, list) or (type(first) is not tuple and np.ndim(first) > 0)


def _stored_as(values: Any, dtype: np.dtype[Any]) -> Any:
    if is_live(values) and values.dtype.kind in "fc" and dtype.kind not in "fc":
        raise UnsupportedError(f"piecewise would truncate its values to {dtype}. Make x float.")
    return cast(values, dtype)


@implements(np.nan_to_num)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    def finite(values: Any) -> Any:
        largest = np.finfo(float).max
        result = where(np.isnan(values), nan, values)
        result = where(values == np.inf, largest if posinf is None else posinf, result)
        return where(values == -np.inf, -largest if neginf is None else neginf, result)

    if x.dtype.kind not in "fc":
        return np.copy(x) if copy else x
    result = finite(x.real) + 1j * finite(x.imag) if x.dtype.kind == "c" else finite(x)
    if copy or not x.shape:
        return result
    x[...] = result
    return x


def _triangle(m: Any, k: int, inside: bool) -> Any:
    mask = np.tri(*m.shape[-2:], k=k, dtype=bool)  # type: ignore[call-overload]
    return where(mask == inside, m, np.zeros((), m.dtype))


@implements(np.tril)
def tril(m: Any, k: int = 0) -> Any:
    return _triangle(lift(m), k, True)


@implements(np.triu)
def triu(m: Any, k: int = 0) -> Any:
    return _triangle(lift(m), k - 1, False)


def within(indices: Any, length: int, mode: str) -> Any:
    """Indices, after NumPy's `mode` for those out of bounds."""
    indices = lift(indices)
    indices = np.astype(indices, np.intp) if indices.dtype == bool or not indices.size else indices
    if indices.dtype.kind not in "iu":
        raise UnsupportedError(f"Indices must be integers, and these are of type {indices.dtype}.")
    if mode not in ("raise", "wrap", "clip"):
        raise InputError(f"mode must be 'raise', 'wrap' or 'clip', and is {mode!r}.")
    if mode == "raise":
        return indices
    return indices % length if mode == "wrap" else np.clip(indices, 0, length - 1)


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    a, axis = along_one_axis(a, axis)
    return pick(a, *[slice(None)] * axis, within(indices, a.shape[axis], mode))


def index_along(shape: tuple[int, ...], indices: Any, axis: int) -> tuple[Any, ...]:
    if indices.ndim != len(shape):
        raise InputError("`indices` and `arr` must have the same number of dimensions")
    grid = np.indices(shape, sparse=True)
    return (*grid[:axis], indices, *grid[axis + 1 :])


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = along_one_axis(arr, axis)
    return pick(arr, *index_along(arr.shape, lift(indices), axis))


@implements(np.choose)
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    a, *options = np.broadcast_arrays(lift(a), *map(lift, choices))
    # On the numbers of the choices, NumPy applies `mode` and makes its own checks.
    query = Query(np.choose, choices=tuple(range(len(options))), mode=mode)
    return pick(np.stack(options), record(query, a), *np.indices(a.shape, sparse=True))


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    chosen = fixed(mask_of(condition))
    return rearranged(lambda positions: np.compress(chosen, positions, axis), a)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    return compress(np.ravel(lift(condition)), arr)


@implements(np.trim_zeros)
def trim_zeros(filt: Any, trim: str = "fb") -> Any:
    if filt.ndim != 1:
        raise InputError("trim_zeros is recorded for vectors only.")
    used = filt != 0
    start = int(np.sum(np.cumsum(used) == 0)) if "f" in trim.lower() else 0
    dropped = int(np.sum(np.cumsum(used[::-1]) == 0)) if "b" in trim.lower() else 0
    return filt[start : len(filt) - dropped]


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Any:
    """Equal entries keep their order, whatever the kind."""
    if axis is not None:
        normalize_axis_index(axis, a.ndim)
    a, axis = along_one_axis(a, axis)
    return take_along_axis(a, np.argsort(a, axis, order=order, stable=True), axis)


@implements(np.sort_complex)
def sort_complex(a: Any) -> Any:
    return cast(sort(a), complex)


@implements(np.partition)
def partition(
    a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None
) -> Any:
    a, axis = along_one_axis(a, axis)
    return take_along_axis(a, np.argpartition(a, kth, axis, kind, order), axis)


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """Which sorted entries are equal sets the shape. Their order may change."""
    order = np.argsort(np.ravel(ar), stable=True)
    entries = pick(np.ravel(ar), order)
    before, after = part(entries, 0, None, -1), part(entries, 0, 1, None)
    differs = (before != after) & ~(np.isnan(before) & equal_nan)
    is_new = np.concatenate([np.ones(min(ar.size, 1), bool), fixed(differs)])
    starts = np.flatnonzero(is_new)
    results = [pick(entries, starts)]
    if return_index:
        results.append(pick(order, starts))
    if return_inverse:
        results.append(pick(is_new.cumsum() - 1, np.reshape(np.argsort(order), ar.shape)))
    if return_counts:
        results.append(np.diff(starts, append=ar.size))
    return tuple(results) if len(results) > 1 else results[0]
