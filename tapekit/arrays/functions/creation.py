"""Copies, conversions, and new arrays."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tapekit.arrays.array import Array, is_live, wrap
from tapekit.arrays.dispatch import call_plain
from tapekit.arrays.functions.support import along_one_axis, cast
from tapekit.arrays.lifting import lift, working_type
from tapekit.arrays.recording import apply_rule, data_of, record
from tapekit.arrays.registry import implements
from tapekit.arrays.writing import without_imaginary_part
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops import moves
from tapekit.ops.discrete import Query
from tapekit.ops.indexing import putting
from tapekit.ops.ufuncs import ROUNDINGS


@implements(np.copy)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    a = lift(a)
    return record(moves.copy(a.shape, a.dtype, order), a)


def _converted(value: Any, dtype: Any) -> Any:
    return value.astype(dtype)


@implements(np.astype, aliasing=True)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    """Narrow floats are rounded, and held as doubles. Integers are computed on each replay."""
    dtype = np.dtype(dtype)
    if dtype == x.dtype and not copy:
        return x
    if not is_live(x):
        return call_plain(_converted, (x, dtype), {})
    if dtype.kind in "biu":
        return record(Query(_converted, "astype", dtype=dtype), x)
    if dtype.kind not in "fc":
        raise UnsupportedError(f"A taped value cannot have the type {dtype}. Convert x.value.")
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = without_imaginary_part(x)
    if dtype in ROUNDINGS:
        return apply_rule(ROUNDINGS[dtype], x)
    return record(moves.copy(x.shape, working_type(dtype)), x)


def _like(function: Any) -> None:
    @implements(function, aliasing=True)
    def like(a: Array, *arguments: Any, **options: Any) -> Any:
        # An empty array's leftovers would make each one a constant of its own.
        make = np.zeros_like if function is np.empty_like else function
        made = make(np.asarray(data_of(a)), *arguments, **options)
        return wrap(made, taped=False) if made.dtype.kind in "fc" or is_live(a) else made


for _function in (np.zeros_like, np.ones_like, np.empty_like):
    _like(_function)


@implements(np.full_like, aliasing=True)
def full_like(a: Array, fill_value: Any, *arguments: Any, **options: Any) -> Any:
    result = np.zeros_like(a, *arguments, **options)
    if not result.shape:
        return result + cast(fill_value, result.dtype)
    result[...] = fill_value
    return result


@implements(np.diag, aliasing=True)
def diag(v: Any, k: int = 0) -> Any:
    if (v := lift(v)).ndim not in (1, 2):
        raise InputError("Input must be 1- or 2-d.")
    return np.diagonal(v, k) if v.ndim == 2 else np.diagflat(v, k)


@implements(np.diagflat)
def diagflat(v: Any, k: int = 0) -> Any:
    v, _ = along_one_axis(v, None)
    n = v.size + abs(k)
    positions = np.arange(v.size) * (n + 1) + (k if k > 0 else -k * n)
    zeros = np.broadcast_to(np.zeros((), v.dtype), (n, n))
    return record(putting((n, n), v.shape, v.shape, True), zeros, v, positions)


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    start, stop, num = lift(start), lift(stop), operator.index(num)
    if num < 0:
        raise InputError(f"Number of samples, {num}, must be non-negative.")
    intervals = num - bool(endpoint)
    step = (stop - start) / max(intervals, 1)
    counts = np.arange(float(num)).reshape(num, *[1] * step.ndim)
    points = counts * step + start
    if endpoint and num > 1:
        points = np.where(counts == intervals, stop, points)
    if dtype is not None and np.dtype(dtype).kind in "iu":
        points = np.floor(points)
    points = cast(np.moveaxis(points, 0, axis), dtype)
    return (points, step if intervals > 0 else np.nan) if retstep else points


@implements(np.logspace)
def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop, _ = np.broadcast_arrays(lift(start), lift(stop), lift(base))
    points = lift(base) ** linspace(start, stop, num, endpoint)
    return cast(np.moveaxis(points, 0, axis), dtype)


@implements(np.geomspace)
def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Any:
    start, stop = lift(start), lift(stop)
    if np.any(start == 0) or np.any(stop == 0):
        raise InputError("Geometric sequence cannot include zero")
    ratio = stop / start if dtype is None or np.dtype(dtype).kind != "c" else stop / start + 0j
    fractions = np.linspace(0, 1, num, endpoint).reshape(num, *[1] * ratio.ndim)
    points = np.where(fractions == 1, stop, start * ratio**fractions)
    return cast(np.moveaxis(points, 0, axis), dtype)
