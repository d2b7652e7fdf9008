"""Makes the arrays that a program may later write taped values into. Until then, constants."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from pyadjoint import AdjFloat

from tapekit.arrays import callers, dispatch, nests, recording
from tapekit.arrays.array import Array, is_taped, wrap
from tapekit.arrays.lifting import holds_overloaded, lift, working_type
from tapekit.arrays.matrices import Matrix
from tapekit.arrays.registry import FUNCTIONS
from tapekit.errors import InputError, UnsupportedError

_OF_ONE_ARRAY = {np.diag, np.diagflat, np.pad, np.repeat, np.resize, np.tile, np.tril, np.triu}
_CONVERSION = "dtype", "order", "ndmin", "copy"


def _keeping_adjfloats(name: str) -> tuple[Any, Any]:
    """An operator and its reflection. NumPy's own would read an `AdjFloat` as a plain number."""

    def method(name: str) -> Any:
        own = getattr(np.ndarray, name)

        def operate(self: Any, other: Any) -> Any:
            if isinstance(other, AdjFloat) or (type(other) is list and holds_overloaded(other)):
                return getattr(wrap(np.array(self, float), taped=False), name)(other)
            return own(self, other)

        return operate

    return method(f"__{name}__"), method(f"__r{name}__")


class IndexArray(np.ndarray[Any, Any]):
    """An ndarray of integers or booleans. The floats that a program makes of it are buffers.

    Grids start as `np.arange(n) * dx`, and initial states as `1.0 * (x < 0.5)`.
    """

    __add__, __radd__ = _keeping_adjfloats("add")
    __sub__, __rsub__ = _keeping_adjfloats("sub")
    __mul__, __rmul__ = _keeping_adjfloats("mul")
    __truediv__, __rtruediv__ = _keeping_adjfloats("truediv")
    __pow__, __rpow__ = _keeping_adjfloats("pow")

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array is self:  # `a += b`
            return self
        return array[()] if return_scalar else offspring(np.asarray(array))

    def dot(self, other: Any, out: Any = None) -> Any:
        if holds_overloaded([other]):
            return np.dot(np.asarray(self), lift(other), out)
        return super().dot(other, out)

    def astype(self, *arguments: Any, **options: Any) -> Any:
        converted = np.asarray(self).astype(*arguments, **options)
        return self if np.may_share_memory(converted, self) else offspring(converted)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def offspring(array: Any) -> Any:
    """What a method returns for `array`. Libraries get plain arrays, which their C code needs."""
    caller = sys._getframe(2)
    if caller.f_globals is globals() and caller.f_code.co_name == "operate":
        caller = sys._getframe(3)
    return array if callers.is_library(caller) else as_buffer(array, indices=True)


def as_buffer(result: Any, sources: Any = (), indices: bool = False) -> Any:
    """NumPy's `result`, with its float arrays as constants. It may be a view of `sources`."""
    if type(result) in (tuple, list):
        return type(result)(as_buffer(part, sources, indices) for part in result)
    if type(result) not in (np.ndarray, IndexArray):
        return result
    if result.dtype.kind not in "fc":
        return result.view(IndexArray) if indices and result.dtype.kind in "biu" else result
    buffer = wrap(np.asarray(result), taped=False)
    if any(isinstance(s, np.ndarray) and np.may_share_memory(s, result) for s in sources):
        buffer._lent = True
    return buffer


def buffering(function: Any, indices: bool = False) -> Callable[..., Any]:
    """`function`, with buffers for results. It also finds taped values inside lists."""

    @wraps(function)
    def make(*args: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get("like"), Array):
            del kwargs["like"]
        if holds_overloaded([args, list(kwargs.values())]):
            if function in _OF_ONE_ARRAY and args and isinstance(args[0], list | tuple):
                args = lift(args[0]), *args[1:]
            return dispatch.array_function(function, args, kwargs)
        result = function(*args, **kwargs)
        return result if result is kwargs.get("out") else as_buffer(result, args, indices)

    return make


def met_taped_value(error: BaseException) -> bool:
    """Whether NumPy failed to store what a program's function gave it."""
    return isinstance(error, UnsupportedError) or isinstance(error.__cause__, UnsupportedError)


def calling_back(function: Any) -> Callable[..., Any]:
    """`function`, which is handed functions. These may give taped values for plain arguments."""
    first = buffering(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return first(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if not met_taped_value(error):
                raise
        return FUNCTIONS[function](*args, **kwargs)

    return call


@wraps(np.arange)
def arange(*args: Any, **kwargs: Any) -> Any:
    kwargs.pop("like", None)
    if not nests.holds_taped((args, kwargs)):
        return as_buffer(np.arange(*args, **kwargs), indices=True)
    given = dict(zip(("start", "stop", "step", "dtype"), args)) | kwargs
    given = {name: value for name, value in given.items() if value is not None}
    if "stop" not in given:
        given["stop"] = given.pop("start")
    start, stop, step = lift(given.get("start", 0)), lift(given["stop"]), lift(given.get("step", 1))
    count = int(np.ceil((stop - start) / step))  # A replay checks it.
    result = start + step * np.arange(count)
    result = np.astype(result, given["dtype"]) if "dtype" in given else result
    return as_buffer(result, indices=True)


def joining(function: Any) -> Callable[..., Any]:
    """`function`, whose first arguments may also be lists of taped values."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays = [
            lift(arg) if isinstance(arg, list | tuple) and holds_overloaded(arg) else arg
            for arg in args[:2]
        ]
        result = function(*arrays, *args[2:], **kwargs)
        is_from_list = len(args) == 1 and isinstance(args[0], list | tuple) and "out" not in kwargs
        return as_buffer(result) if is_from_list and type(result) is np.ndarray else result

    return call


def _converting(function: Any, copies: bool, order: str | None = None, ndmin: int = 0) -> Any:
    """`np.array`, or one of its kin, which differ in these defaults."""
    defaults = {"order": order, "ndmin": ndmin, "copy": True if copies else None}

    @wraps(function)
    def convert(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("like", None)
        given = {**defaults, **dict(zip(("a", "dtype", "order"), args)), **kwargs}
        source = given.get("a", given.get("object"))
        if isinstance(source, deque):
            source = list(source)
        if not nests.holds_taped([source]) and not _stays_array(source, given):
            return as_buffer(function(*args, **kwargs), [source])
        if isinstance(source, Matrix) and given.get("subok", function is np.asanyarray):
            return Matrix(_converted(source, *map(given.get, _CONVERSION)))
        return _converted(source, *map(given.get, _CONVERSION))

    return convert


def _stays_array(source: Any, given: dict[str, Any]) -> bool:
    """A constant that NumPy would not copy has to remain the same `Array`, or a view of it."""
    dtype = given.get("dtype")
    return isinstance(source, Array) and (dtype is None or np.dtype(dtype) == source.dtype)


def _converted(source: Any, dtype: Any, order: Any, ndmin: Any, copy: Any) -> Any:
    array = lift(source)
    if not isinstance(array, Array):
        return as_buffer(np.array(array, dtype, order=order or "K", ndmin=ndmin))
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
    if array.ndim < ndmin:
        array = np.reshape(array, (1,) * (ndmin - array.ndim) + array.shape)
    return array


@wraps(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", **options: Any) -> Any:
    options.pop("like", None)
    if not nests.holds_taped([fill_value]):
        return as_buffer(np.full(shape, fill_value, dtype, order, **options))
    filling = _converted(fill_value, dtype, None, 0, None)
    return np.copy(np.broadcast_to(filling, shape), order)


@wraps(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *rest: Any, **options: Any) -> Any:
    made = CONSTRUCTORS[np.zeros_like](a, dtype, *rest, **options)
    if not made.shape:
        return made + np.astype(lift(fill_value), made.dtype)
    made[...] = fill_value
    return made


def _like(function: Any) -> Callable[..., Any]:
    @wraps(function)
    def make(a: Any, *arguments: Any, **options: Any) -> Any:
        # An empty array's leftovers would make each one a constant of its own.
        filled = np.zeros_like if function is np.empty_like else function
        return as_buffer(filled(lift(a) if nests.holds_taped([a]) else a, *arguments, **options))

    return make


@wraps(np.empty)
def _empty(*arguments: Any, **options: Any) -> Any:
    options.pop("like", None)
    made = np.empty(*arguments, **options)
    return as_buffer(np.zeros_like(made) if made.dtype.kind in "fc" else made)


@wraps(np.fromiter)
def _fromiter(iter: Any, dtype: Any, count: int = -1, *, like: Any = None) -> Any:
    items = [item for item, _ in zip(iter, range(count))] if count >= 0 else list(iter)
    if holds_overloaded(items):
        return _converted(items, dtype, None, 0, None)
    return as_buffer(np.fromiter(items, dtype, count))


CONSTRUCTORS: dict[Any, Callable[..., Any]] = {
    np.array: _converting(np.array, copies=True),
    np.asarray: _converting(np.asarray, copies=False),
    np.asanyarray: _converting(np.asanyarray, copies=False),
    np.ascontiguousarray: _converting(np.ascontiguousarray, False, "C", ndmin=1),
    np.asfortranarray: _converting(np.asfortranarray, False, "F", ndmin=1),
    np.empty: _empty,
    np.fromiter: _fromiter,
    np.full: _full,
    np.full_like: _full_like,
    **{function: _like(function) for function in (np.zeros_like, np.ones_like, np.empty_like)},
}
"""By NumPy's own function: those that need more than `buffering`."""
