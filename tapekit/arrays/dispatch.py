"""Sends a function to its taped version, or to the library's own if nothing has to be recorded."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from inspect import signature
from typing import Any

import numpy as np
from pyadjoint import AdjFloat

from tapekit.arrays import (
    callers,
    escapes,
    files,
    matrices,
    memory_order,
    nests,
    origins,
    recording,
    untaped,
    writing,
)
from tapekit.arrays.array import Array, is_taped, root_of
from tapekit.arrays.registry import ALIASING, CONSTRUCTORS, FUNCTIONS, with_out_as_keyword
from tapekit.errors import UnsupportedError

_READERS = {np.array2string, np.array_repr, np.array_str, *files.WRITERS}
"""They give a text or a file, so they may read taped values."""
_SETTINGS = {bool, int, str, type(None)}
_INTAKES = {np.atleast_1d, np.atleast_2d}
"""With these, SciPy's optimisers turn an objective's results into ndarrays for compiled code."""


def array_function(function: Any, args: Any, kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, recorded if an argument is live."""
    args, kwargs = with_out_as_keyword(function, args, kwargs)
    if (
        function in memory_order.VIEWING
        and memory_order.has_one_entry(args)
        and callers.is_user(sys._getframe(1))
    ):
        return memory_order.viewed(function, args, kwargs, FUNCTIONS[function])
    if function in _INTAKES and _is_looked_at_by_an_optimiser(args, sys._getframe(2)):
        return function(*map(np.asarray, args))
    is_new = kwargs.get("out") is None
    result = _dispatched(function, args, kwargs)
    if function is np.transpose and args and result is args[0]:
        result._has_views = True  # NumPy's is another object, which keeps its own shape.
    if is_new and memory_order.may_differ(result, args) and callers.is_user(sys._getframe(1)):
        return memory_order.conformed(result, function, args, kwargs)
    return result


def _is_looked_at_by_an_optimiser(args: Any, caller: Any) -> bool:
    """Whether one of SciPy's optimisers is converting the results of a functional."""
    return callers.is_in(caller, "scipy.optimize.") and not any(map(escapes.is_bound, args))


def _dispatched(function: Any, args: Any, kwargs: Any) -> Any:
    if kwargs.get("out", 0) is None:
        kwargs = {name: value for name, value in kwargs.items() if name != "out"}
    taped = FUNCTIONS.get(function)
    if function in ALIASING:
        return FUNCTIONS[function](*args, **kwargs)
    if taped is None and function in CONSTRUCTORS:  # It came here by `like=`.
        return CONSTRUCTORS[function](*args, **kwargs)
    if _SETTINGS.issuperset(map(type, kwargs.values())) and (plain := untaped.all_data(args)):
        result = function(*plain, **kwargs)
        if type(result) is np.ndarray and result.base is None and id(result) not in map(id, plain):
            return recording.wrap_result(result, False)
        return _wrapped(result, [arg for arg in args if type(arg) is Array], False)
    leaves = list(nests.leaves((args, kwargs)))
    has_taped = any(map(nests.is_taped_value, leaves))
    if has_taped and any(issubclass(type(leaf), matrices.MATRICES) for leaf in leaves):
        return matrices.call_with_matrices(function, *args, **kwargs)
    if not (has_taped and any(map(nests.is_recording, leaves))):
        return call_plain(function, args, kwargs)
    if taped is None:
        return call_without_rule(function, args, kwargs)
    out = kwargs.pop("out", None)
    try:
        _check_arguments(taped, len(args), *kwargs)
    except TypeError as error:
        raise UnsupportedError(
            f"{callers.public_name(function)} cannot be recorded with these arguments: {error}. "
            f"It takes {_signature(taped)}, and out= as a keyword."
        ) from None
    if out is not None and not nests.holds_taped((args, kwargs)):
        return writing.store_result(out, call_plain(function, args, kwargs), function)
    result = taped(*args, **kwargs)
    if out is None:
        return result
    # A result may be an argument itself, which has to keep its own data.
    return writing.store_result(out, np.copy(result), function)


def call_without_rule(function: Any, args: Any, kwargs: Any) -> Any:
    """A function that has no taped version. It runs only if no derivative can be lost."""
    if function in files.WRITERS:
        files.note_saved(function, args, kwargs)
    if function in _READERS or callers.is_display(sys._getframe()):
        return call_plain(function, args, kwargs)
    leaves = list(filter(nests.is_taped_value, nests.leaves((args, kwargs))))
    if all(isinstance(leaf, Array) and not escapes.is_bound(leaf) for leaf in leaves):
        plain = _unwrapped(args, kwargs, _unwritable)
        return origins.inherit(function(*plain[0], **plain[1]), leaves)
    if not all(isinstance(leaf, Array) and leaf.dtype.kind in "biu" for leaf in leaves):
        raise escapes.unsupported(function)

    # Masks and indices have no derivative to lose. They only have to stay as they are.
    def fixed(array: Array) -> Any:
        return np.asarray(array)[()] if is_taped(array) else array

    return call_plain(function, *_unwrapped(args, kwargs, fixed))


@lru_cache(maxsize=1024)
def _check_arguments(function: Callable[..., Any], count: int, *names: str) -> None:
    _signature(function).bind(*range(count), **dict.fromkeys(names))


def _signature(function: Callable[..., Any]) -> Any:
    found = signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return found.replace(parameters=bare, return_annotation=found.empty)


def _unwritable(array: Array) -> Any:
    """Its data, which for a taped array are read-only."""
    return array.value if is_taped(array) and array.shape else array._current()


def _unwrapped(args: Any, kwargs: Any, read: Callable[[Array], Any]) -> tuple[Any, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Array):
            return read(value)
        return float(value) if isinstance(value, AdjFloat) else value

    return nests.mapped(plain, args), nests.mapped(plain, kwargs) if kwargs else {}


def call_for_plotter(function: Any, args: Any, kwargs: Any) -> Any:
    """A call from matplotlib, on plain copies. A live argument converts only to be drawn."""
    args, kwargs = _unwrapped(args, kwargs, np.array)
    return function(*args, **kwargs)


def call_plain(function: Any, args: Any, kwargs: Any) -> Any:
    """The library's own function, where nothing has to be recorded. Float results are wrapped."""
    out = kwargs.pop("out", None)
    arrays = [leaf for leaf in nests.leaves((args, kwargs)) if isinstance(leaf, Array)]
    recording.note_constants(arrays)
    plain_args, plain_kwargs = _unwrapped(args, kwargs, _unwritable)
    taped = any(map(is_taped, arrays))
    if out is None:
        return _wrapped(function(*plain_args, **plain_kwargs), arrays, taped)
    where = plain_kwargs.get("where") if isinstance(function, np.ufunc) else None
    targets = nests.mapped(lambda each: _plain_output(each, arrays, where), out)
    results = function(*plain_args, **plain_kwargs, out=targets)
    if type(out) is not tuple:
        return out
    if len(out) == 1:
        return out[0]
    return tuple(_wrapped(new, arrays, taped) if o is None else o for new, o in zip(results, out))


def _plain_output(out: Any, sources: list[Array], where: Any) -> Any:
    if not isinstance(out, Array):
        return out
    index = ... if where is None else np.broadcast_to(np.asarray(where, bool), out.shape)
    return writing.plain_data(out, *sources, index=index)


def _wrapped(result: Any, sources: list[Array], taped: bool) -> Any:
    if isinstance(result, list | tuple):
        return nests.rebuilt(result, [_wrapped(part, sources, taped) for part in result])
    wrapped = origins.inherit(recording.wrap_result(result, taped), sources)
    if isinstance(wrapped, Array) and wrapped.shape:
        for source in map(root_of, sources):
            may_alias = not source._taped and (result is source._held or result.base is not None)
            if may_alias and np.may_share_memory(result, source._held):
                if taped:
                    return origins.inherit(recording.wrap_result(result.copy(), taped), sources)
                source._lent = wrapped._lent = True
    return wrapped
