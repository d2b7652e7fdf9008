"""Chooses what a hooked package calls, and makes buffers of the arrays that it keeps."""

from __future__ import annotations

import builtins
import json
import sys
from functools import cache, partial, reduce, wraps
from importlib import import_module
from itertools import starmap
from types import FunctionType, MethodType
from typing import Any

import numpy as np

import tapekit.numpy
from tapekit.arrays import buffers, compiled, methods, nests
from tapekit.arrays.array import Array
from tapekit.arrays.plain_types import is_scalar
from tapekit.hook import scalars
from tapekit.hook.rewriting import redirected
from tapekit.ir.ownership import is_unshared

_CACHED, _DISPATCHING = type(cache(len)), type(np.sum)


def adapted(function: Any) -> Any:
    """What to call in place of `function`. The program makes the call, so that `super`, `locals`
    and warnings see its own frame."""
    if (version := _VERSIONS.get(id(function))) is not None:
        return version
    kind = type(function)
    if kind is FunctionType or (kind is MethodType and type(function.__func__) is FunctionType):
        return function
    if kind is np.ufunc or kind is _DISPATCHING:
        return partial(buffers.call_with_lists, function)
    if kind is partial:  # As an Array's methods are.
        inner = function.func
        if (version := _PARTIAL.get(id(inner))) is None and compiled.is_compiled(inner):
            version = partial(compiled.call, inner)
        return partial(version, *function.args, **function.keywords) if version else function
    if kind is _CACHED:
        return partial(_call_cached, function)
    if kind is MethodType and type(function.__func__) is _CACHED:
        return partial(_call_cached, function.__func__, function.__self__)
    return partial(compiled.call, function) if compiled.is_compiled(function) else function


def _call_cached(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call an `lru_cache`, but bypass it for taped arguments: a result that it has remembered by
    value would hold the derivative of another variable."""
    is_taped = any(map(scalars.must_stay_taped, nests.leaves((args, kwargs))))
    return (adapted(function.__wrapped__) if is_taped else function)(*args, **kwargs)


def array_protocol(method: Any) -> Any:
    """Decorates a class's `__array__`, from which NumPy takes only an ndarray. tapekit calls the
    original, which may give an `Array`."""

    @wraps(method)
    def converted(*args: Any, **kwargs: Any) -> Any:
        array = method(*args, **kwargs)
        return np.asarray(array) if isinstance(array, Array) else array

    vars(converted)["giving_any_array"] = method
    return converted


def kept(value: Any) -> Any:
    """`value`, as it is assigned. A new array of floats becomes a buffer, whatever has made it."""
    kind = type(value)
    if kind is np.ndarray:
        holder = [value]
        del value
        return _as_buffer(holder, 0)
    if kind is tuple and np.ndarray in map(type, value) and sys.getrefcount(value) <= 2:
        holder = list(value)
        del value
        return tuple([_as_buffer(holder, i) for i in range(len(holder))])
    return value


def _as_buffer(holder: list[Any], i: int) -> Any:
    # What anything else refers to has to stay the object that it is.
    if is_unshared(holder, i) and holder[i].ndim and holder[i].flags.writeable:
        return buffers.as_buffer(holder[i])
    return holder[i]


def _import_module(name: str, package: str | None = None) -> Any:
    return import_module(redirected(name), package)


def _calling_its_first(own: Any) -> Any:
    """`map` or the like, whose first argument may be `float` or `math.sin`."""
    return lambda *args, **options: own(*map(adapted, args[:1]), *args[1:], **options)


def _writing_json(own: Any) -> Any:
    """`json.dump` or `dumps`, which also takes the taped scalars that `float` and `tolist` give."""

    def plain(value: Any) -> Any:
        return value.value.item() if isinstance(value, Array) and is_scalar(value) else value

    def write(obj: Any, *args: Any, **options: Any) -> Any:
        return own(nests.mapped(plain, obj), *args, **options)

    return write


# NumPy's own functions can still reach a package through another, as `from pylab import *` does.
_OF_NUMPY: dict[Any, Any] = {
    own: ours
    for name, ours in vars(tapekit.numpy).copy().items()
    if type(ours) is FunctionType and (own := vars(np).get(name, ours)) is not ours
    if not name.startswith("_")
}
_OF_PYTHON: dict[Any, Any] = {
    **{own: own for own in vars(builtins).values() if isinstance(own, type | type(len))},
    **{own: _calling_its_first(own) for own in (map, reduce, starmap, tapekit.numpy.vectorize)},
    **{own: _writing_json(own) for own in (json.dump, json.dumps)},
    **scalars.VERSIONS,
    import_module: _import_module,
    memoryview: partial(compiled.call, memoryview),
}
_VERSIONS = {id(own): ours for own, ours in (_OF_NUMPY | _OF_PYTHON).items()}
_PARTIAL = {
    **{id(own): ours for own, ours in scalars.VERSIONS.items()},
    id(methods.METHODS["item"]): scalars.item,
    id(methods.METHODS["tolist"]): scalars.listed,
}
