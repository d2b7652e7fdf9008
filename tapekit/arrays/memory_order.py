"""Gives the result of a taped function the memory order that NumPy's own would have.

That order decides whether a later `ravel` or `reshape` is a view, and so what a write reaches. For
the same reason a result without axes must be a scalar or a zero-dimensional array as NumPy's is.
NumPy is asked once for each kind of call, on a small corner of the arguments.
"""

from __future__ import annotations

import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from pyadjoint import AdjFloat

from tapekit.arrays import aliases, nests
from tapekit.arrays.array import Array, is_live, is_taped, root_of, wrap
from tapekit.ops.indexing import slicing

Order = tuple[int, ...]
"""The axes of an array, from the one with the longest stride on."""

_CORNER = 6
_MOST_KINDS = 4096
_ORDERS: dict[Any, list[Order | None]] = {}
"""By the kind of call: for each result its order, or None if it is no array."""

_RESHAPING = {np.reshape, np.ravel, np.squeeze, np.expand_dims}
_RAISING_RANK = {np.atleast_1d, np.atleast_2d, np.atleast_3d}
_BROADCASTING = {np.broadcast_to, np.broadcast_arrays}
VIEWING = _RESHAPING | _RAISING_RANK | _BROADCASTING


def has_one_entry(args: Any) -> bool:
    return any(isinstance(a, Array) and a.size == 1 for a in args)


def viewed(function: Any, args: Any, kwargs: Any, taped: Any) -> Any:
    """`taped(*args, **kwargs)` for one of `VIEWING`, where an argument has one entry. A result is a
    view wherever NumPy's is, also if it or the argument has no axes."""
    if function in _RAISING_RANK and len(args) > 1:
        return tuple(viewed(function, (a,), {}, taped) for a in args)
    if function in _BROADCASTING:
        for a in args:
            if _is_zero_dimensional(a) and (is_live(a) or not is_taped(a)):
                aliases.make_view(a)
    elif args and isinstance(a := args[0], Array) and a.size == 1 and not kwargs.get("copy"):
        shape = function(np.zeros(a.shape), *args[1:], **kwargs).shape
        if a._is_zero_dimensional:
            return aliases.reshaped(a, shape)
        if a.shape and not shape:
            return aliases.entry(a, slicing(a.shape, (0,) * a.ndim))
    return taped(*args, **kwargs)


def _is_zero_dimensional(value: Any) -> bool:
    return isinstance(value, Array) and value._is_zero_dimensional


def may_differ(result: Any, args: Any) -> bool:
    """Whether `conformed` may have to change it. A plain result, a vector or a view is right."""
    if not isinstance(result, Array):
        return isinstance(result, tuple | list) and any(may_differ(r, args) for r in result)
    if not result._shape:
        return True
    root = result._root
    if root is None:
        is_open = len(result._shape) > 1 and not (args and result is args[0])
    else:
        is_open = not (args and isinstance(args[0], Array) and root is root_of(args[0]))
    return is_open and is_live(result)


def conformed(result: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """`result`, in the memory order that `function(*args, **kwargs)` has for plain arguments."""
    kind = function, _outline(args), _outline(tuple(kwargs.items())) if kwargs else None
    if (orders := _ORDERS.get(kind)) is None:
        if len(_ORDERS) > _MOST_KINDS:
            _ORDERS.clear()
        orders = _ORDERS[kind] = _asked(function, args, kwargs)
    if isinstance(result, Array):
        return _in_order(result, orders[0], args, kwargs) if len(orders) == 1 else result
    if len(orders) != len(result):
        return result
    return nests.rebuilt(result, [_in_order(*pair, args, kwargs) for pair in zip(result, orders)])


def _outline(values: Any) -> tuple[Any, ...]:
    """All of the arguments that can bear on the form of a result."""
    outline: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is Array or kind is np.ndarray:
            shape = value.shape
            if len(shape) < 2:
                outline.append((kind, len(shape), kind is Array and value._is_zero_dimensional))
            else:
                data = value._current() if kind is Array else value
                outline.append((_order(data), data.flags.fnc, 1 in shape and shape))
        elif kind is tuple or kind is list:
            outline.append(_outline(value))
        else:
            is_setting = kind is str or kind is bool or (kind is int and -8 < value < 8)
            outline.append(value if is_setting else kind)
    return tuple(outline)


def _order(data: Any) -> Order:
    if data.flags.c_contiguous:
        return tuple(range(data.ndim))
    return tuple(sorted(range(data.ndim), key=lambda axis: -abs(data.strides[axis])))


def _asked(function: Any, args: Any, kwargs: Any) -> list[Order | None]:
    """The orders of NumPy's own results, or an empty list if it fails."""
    for length in (_CORNER, None):  # A corner may be singular, or too short for an index.
        with suppress(Exception), warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            few, named = nests.mapped(partial(_corner, length), (tuple(args), kwargs))
            found = function(*few, **named)
            parts = found if isinstance(found, tuple | list) else [found]
            return [_order(part) if isinstance(part, np.ndarray) else None for part in parts]
    return []


def _corner(length: int | None, value: Any) -> Any:
    if callable(value) and not isinstance(value, type):
        raise TypeError("A function of the user's must not run again.")
    if isinstance(value, Array):
        value = np.asarray(value._current()) if value._is_zero_dimensional else value._current()
    if not isinstance(value, np.ndarray):
        return float(value) if isinstance(value, AdjFloat) else value
    corner = value[(*[slice(length)] * value.ndim, ...)]
    if value.flags.forc:
        return corner.copy("K")
    corner.flags.writeable = False
    return corner


def _in_order(part: Any, order: Order | None, args: Any, kwargs: Any) -> Any:
    if not isinstance(part, Array):
        return part
    if not part._shape:
        is_array = order == ()
        return part if is_array == part._is_zero_dimensional else aliases.as_kind(part, is_array)
    root = root_of(part)
    if order is None or len(order) != part.ndim or not is_live(part):
        return part
    data = part._current()
    if data.transpose(order).flags.c_contiguous:
        return part
    if any(isinstance(a, Array) and root_of(a) is root for a in nests.leaves((args, kwargs))):
        return part
    if part is not root and (part._variable is None or part._version != root._version):
        part = np.copy(part)
    # No node is needed: the order matters only to what the program does next.
    layout = np.empty([data.shape[axis] for axis in order], data.dtype).transpose(np.argsort(order))
    ordered = wrap(np.empty_like(layout))
    ordered._held[...] = data
    ordered._variable, ordered._tape = part._variable, part._tape
    return ordered
