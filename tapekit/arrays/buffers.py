"""Makes *buffers*: constant `Array`s, into which a program may later write taped values.

`tapekit.numpy` wraps NumPy's functions with these, so that `np.zeros(n)` gives a buffer.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from inspect import signature
from typing import Any

import numpy as np
from pyadjoint import AdjFloat, annotate_tape

from tapekit.arrays import aliases, callers, dispatch, nests
from tapekit.arrays.array import Array, wrap
from tapekit.arrays.lifting import holds_overloaded, lift
from tapekit.arrays.registry import FUNCTIONS

_OF_ONE_ARRAY = {np.diag, np.diagflat, np.pad, np.repeat, np.resize, np.tile, np.tril, np.triu}
IN_COMPILED_CODE = ContextVar("IN_COMPILED_CODE", default=False)
"""Set while compiled code runs. Arrays that it has Python make stay plain, so it can read them."""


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
    """What a method or an operator of ours returns for the new ndarray `array`.

    The user's code gets a buffer. A library gets the ndarray, which its compiled code needs.
    """
    caller = sys._getframe(2)
    if caller.f_globals is globals() and caller.f_code.co_name == "operate":
        caller = sys._getframe(3)
    return array if callers.is_library(caller) else as_buffer(array, indices=True)


def as_buffer(result: Any, sources: Any = (), indices: bool = False) -> Any:
    """NumPy's `result`, with each array of floats in it as a buffer.

    `sources` are the arguments that it may be a view of. With `indices`, an array of integers or
    booleans becomes an `IndexArray`.
    """
    if type(result) in (tuple, list):
        return type(result)(as_buffer(part, sources, indices) for part in result)
    if type(result) not in (np.ndarray, IndexArray) or IN_COMPILED_CODE.get():
        return result
    if result.dtype.kind not in "fc":
        return result.view(IndexArray) if indices and result.dtype.kind in "biu" else result
    is_shared = any(isinstance(s, np.ndarray) and np.may_share_memory(s, result) for s in sources)
    if not result.ndim:
        return aliases.constant(np.asarray(result), is_shared)
    buffer = wrap(np.asarray(result), taped=False)
    if is_shared or result.base is not None:  # As that of `frombuffer`, it may be anyone's.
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


class MetTapedValue(BaseException):
    """Stops a library's own loop when the user's function gives it a taped value, so that the call
    can start again and be recorded. No handler of the library's or the user's catches it."""


def watched(callback: Any) -> Any:
    """`callback`, which raises `MetTapedValue` if it gives a taped value while recording."""
    if not callable(callback):
        return callback

    @wraps(callback)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = callback(*args, **kwargs)
        if annotate_tape() and nests.holds_taped([result]):
            raise MetTapedValue
        return result

    return call


def calling_back(function: Any, parameter: str) -> Callable[..., Any]:
    """`function`, whose `parameter` holds callbacks. NumPy's own version runs, until a callback
    gives a taped value. Then the taped version starts again."""
    first, position = buffering(function), list(signature(function).parameters).index(parameter)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if nests.holds_taped((args, kwargs)):
            return first(*args, **kwargs)
        given = [nests.mapped(watched, a) if i == position else a for i, a in enumerate(args)]
        named = {k: nests.mapped(watched, a) if k == parameter else a for k, a in kwargs.items()}
        with suppress(MetTapedValue):
            return first(*given, **named)
        return FUNCTIONS[function](*args, **kwargs)

    return call


def taking_lists(function: Any) -> Callable[..., Any]:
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


def call_with_lists(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call any of NumPy's functions, after joining each list of taped values into an `Array`."""
    for arg in args:
        if type(arg) is list or type(arg) is tuple:
            return function(*map(_joined, args), **kwargs)
    return function(*args, **kwargs)


def _joined(value: Any) -> Any:
    if type(value) not in (list, tuple) or not holds_overloaded(value):
        return value
    taped = filter(nests.is_taped_value, nests.leaves(value))
    if any(not isinstance(leaf, Array) or leaf.dtype.kind in "fc" for leaf in taped):
        with suppress(ValueError):  # Arrays of several shapes are meant as a sequence.
            return lift(value)
    return value
