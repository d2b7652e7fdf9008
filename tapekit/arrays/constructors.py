"""`array`, `asarray`, `full`, `arange` and the other constructors of `tapekit.numpy`, whose
arguments may be taped. Simpler ones, such as `zeros`, are wrapped by `buffers.buffering`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from tapekit.arrays import aliases, buffers, nests, origins, recording
from tapekit.arrays.array import Array, is_taped, wrap
from tapekit.arrays.lifting import array_behind, holds_overloaded, lift, working_type
from tapekit.arrays.matrices import MATRICES, Matrix
from tapekit.arrays.plain_types import is_scalar
from tapekit.arrays.registry import CONSTRUCTORS
from tapekit.errors import InputError

_CONVERSION = "dtype", "order", "ndmin", "copy"


def _converting(function: Any, copies: bool, order: str | None = None, ndmin: int = 0) -> Any:
    """The version of `np.array`, `np.asarray` or the like, which differ in these defaults."""
    defaults = {"order": order, "ndmin": ndmin, "copy": True if copies else None}

    @wraps(function)
    def convert(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("like", None)
        given = {**defaults, **dict(zip(("a", "dtype", "order"), args)), **kwargs}
        source = given.get("a", given.get("object"))
        if isinstance(source, deque):
            source = list(source)
        elif (behind := array_behind(source)) is not source:
            named = {k: v for k, v in kwargs.items() if k not in ("a", "object")}
            return convert(behind, *args[1:], **named)
        if not nests.holds_taped([source]) and not _stays_array(source, given):
            return made_of(source, function(*args, **kwargs))
        if isinstance(source, Matrix) and given.get("subok", function is np.asanyarray):
            return Matrix(_converted(source, *map(given.get, _CONVERSION)))
        return _converted(source, *map(given.get, _CONVERSION))

    return convert


def made_of(source: Any, result: Any, indices: bool = False) -> Any:
    """NumPy's `result` as a buffer, with the origins of the constants in `source`."""
    return origins.inherit(buffers.as_buffer(result, [source], indices), nests.leaves([source]))


def _stays_array(source: Any, given: dict[str, Any]) -> bool:
    """A constant that NumPy would not copy has to remain the same `Array`, or a view of it."""
    dtype = given.get("dtype")
    return isinstance(source, Array) and (dtype is None or np.dtype(dtype) == source.dtype)


def _converted(source: Any, dtype: Any, order: Any, ndmin: Any, copy: Any) -> Any:
    array = lift(source)
    if not isinstance(array, Array):
        return buffers.as_buffer(np.array(array, dtype, order=order or "K", ndmin=ndmin))
    wanted = array.dtype if dtype is None or np.dtype(dtype).kind == "O" else np.dtype(dtype)
    if is_taped(array) and wanted.kind in "fc":
        wanted = working_type(wanted)
    flags = np.asarray(recording.data_of(array)).flags
    fits = {"C": flags.c_contiguous, "F": flags.f_contiguous}.get(order, True)
    is_new = isinstance(source, list | tuple)
    if copy is False and (is_new or wanted != array.dtype or not fits):
        raise InputError("Unable to avoid copy while creating an array as requested.")
    if wanted != array.dtype:
        array, is_new = np.astype(array, wanted), True
    if not fits or (copy and not is_new):
        array = np.copy(array, order or "K")
    if not isinstance(array, Array):
        array = buffers.as_buffer(np.asarray(array))
    if isinstance(array, Array) and is_scalar(array):
        array = aliases.as_kind(array, True)
    if array.ndim < ndmin:
        array = array[(None,) * (ndmin - array.ndim)]
    return array


@wraps(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", **options: Any) -> Any:
    options.pop("like", None)
    if not nests.holds_taped([fill_value]):
        return made_of(fill_value, np.full(shape, fill_value, dtype, order, **options))
    filling = _converted(fill_value, dtype, None, 0, None)
    return _converted(np.broadcast_to(filling, shape), None, order, 0, True)


def _like(function: Any, filling: Any) -> Callable[..., Any]:
    @wraps(function)
    def make(a: Any, *arguments: Any, **options: Any) -> Any:
        if not holds_overloaded([a, arguments, list(options.values())]):
            return buffers.as_buffer(filling(a, *arguments, **options))
        like = lift(a)  # As an Array, it leads NumPy to the taped version.
        like = like if isinstance(like, Array) else wrap(like, taped=False)
        made = filling(like, *arguments, **options)
        if isinstance(made, Array) and is_scalar(made):
            made = aliases.as_kind(made, True)
        is_matrix = isinstance(a, MATRICES) and made.ndim == 2 and options.get("subok", True)
        return _matrix(made, copy=False) if is_matrix else made

    return make


@wraps(np.empty)
def _empty(*arguments: Any, **options: Any) -> Any:
    options.pop("like", None)
    made = np.empty(*arguments, **options)
    return buffers.as_buffer(np.zeros_like(made) if made.dtype.kind in "fc" else made)


@wraps(np.fromiter)
def _fromiter(iter: Any, dtype: Any, count: int = -1, *, like: Any = None) -> Any:
    items = [item for item, _ in zip(iter, range(count))] if count >= 0 else list(iter)
    if holds_overloaded(items):
        return _converted(items, dtype, None, 0, None)
    return buffers.as_buffer(np.fromiter(items, dtype, count))


@wraps(np.arange)
def _arange(*args: Any, **kwargs: Any) -> Any:
    kwargs.pop("like", None)
    if not nests.holds_taped((args, kwargs)):
        return made_of((args, kwargs), np.arange(*args, **kwargs), indices=True)
    given = dict(zip(("start", "stop", "step", "dtype"), args)) | kwargs
    given = {name: value for name, value in given.items() if value is not None}
    if "stop" not in given:
        given["stop"] = given.pop("start")
    start, stop, step = lift(given.get("start", 0)), lift(given["stop"]), lift(given.get("step", 1))
    count = int(np.ceil((stop - start) / step))  # A replay checks it.
    dtype = np.dtype(given.get("dtype", np.result_type(start.dtype, stop.dtype, step.dtype)))
    if dtype.kind in "iu":  # NumPy steps by the difference of its first two entries.
        start, second = np.astype(start, dtype), np.astype(start + step, dtype)
        step = second - start
    result = np.astype(start + step * np.arange(count), dtype, copy=False)
    return buffers.as_buffer(result, indices=True)


# Empty arrays are zeroed, so that a tape stores equal ones once.
_TAPED: dict[Any, Callable[..., Any]] = {
    np.array: _converting(np.array, copies=True),
    np.asarray: _converting(np.asarray, copies=False),
    np.asanyarray: _converting(np.asanyarray, copies=False),
    np.ascontiguousarray: _converting(np.ascontiguousarray, False, "C", ndmin=1),
    np.asfortranarray: _converting(np.asfortranarray, False, "F", ndmin=1),
    np.empty: _empty,
    np.fromiter: _fromiter,
    np.full: _full,
    np.arange: _arange,
    np.empty_like: _like(np.empty_like, np.zeros_like),
    **{
        function: _like(function, function)
        for function in (np.zeros_like, np.ones_like, np.full_like)
    },
}
CONSTRUCTORS.update(_TAPED)


class _StandIn(type):
    """Makes `matrix` accept NumPy's matrices and taped ones. Its subclasses are ordinary ones."""

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, MATRICES) if cls is matrix else super().__instancecheck__(value)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _matrix(*args, **kwargs) if cls is matrix else super().__call__(*args, **kwargs)


class matrix(np.matrix[Any, Any], metaclass=_StandIn):
    """NumPy's. One that is made of an `Array` can take in taped values."""


def _matrix(data: Any, dtype: Any = None, copy: bool = True) -> Any:
    if not (isinstance(data, Array) or nests.holds_taped([data])):
        return np.matrix(data, dtype, copy)
    array = CONSTRUCTORS[np.array if copy else np.asarray](data, dtype)
    if not isinstance(array, Array) or array.ndim > 2:
        return np.matrix(array)
    return Matrix(array if array.ndim == 2 else array.reshape(1, -1))
