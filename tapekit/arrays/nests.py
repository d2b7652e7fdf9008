"""Looks through nests of lists, tuples and dictionaries, such as the arguments of a call."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from pyadjoint import OverloadedType, annotate_tape

from tapekit.arrays.array import Array, is_live, is_taped

_LEAVES = OverloadedType, np.matrix
_SEQUENCES = list, tuple
_NUMBERS = {int, float, np.float64, np.int64}


def leaves(nest: Any) -> Iterator[Any]:
    """The items that may be taped: values of pyadjoint's types, and `np.matrix` objects."""
    items = nest.values() if type(nest) is dict else nest
    if len(items) > 16 and set(map(type, items)) <= _NUMBERS:
        return
    for item in items:
        if type(item) in _NUMBERS:
            continue
        if isinstance(item, _LEAVES):
            yield item
        elif isinstance(item, _SEQUENCES) or (type(item) is dict and item):
            yield from leaves(item)
        elif type(item) is np.ndarray and item.dtype.hasobject:
            yield from leaves(item.ravel())


def is_taped_value(leaf: Any) -> bool:
    """`is_taped`, for a value of any of pyadjoint's types."""
    return is_taped(leaf) if isinstance(leaf, Array) else isinstance(leaf, OverloadedType)


def is_recording(leaf: Any) -> bool:
    """`is_live`, for a value of any of pyadjoint's types."""
    return is_live(leaf) if isinstance(leaf, Array) else is_taped_value(leaf) and annotate_tape()


def is_scipy_sparse(value: Any) -> bool:
    """Whether it is a plain sparse matrix. This does not import SciPy, which is heavy."""
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and issubclass(type(value), sparse.sparray | sparse.spmatrix)


def holds_taped(nest: Any) -> bool:
    return any(map(is_taped_value, leaves(nest)))


def mapped(convert: Callable[[Any], Any], nest: Any) -> Any:
    """The same nest, with `convert` applied to all that it holds."""
    if type(nest) in (list, tuple):
        return type(nest)([mapped(convert, item) for item in nest])
    if type(nest) is dict:
        return {key: mapped(convert, item) for key, item in nest.items()}
    return convert(nest)


def rebuilt(results: Any, parts: list[Any]) -> Any:
    """`parts`, in the type of the list, tuple or named tuple `results`."""
    return getattr(results, "_make", type(results))(parts)
