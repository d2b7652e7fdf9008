"""Any result or argument of a functional as one vector, which MPI can sum, and back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyadjoint

from tapekit.arrays.array import Array
from tapekit.errors import InputError
from tapekit.ir.types import Value
from tapekit.ops.foreign_values import entries_of, with_entries


def _arrays(values: Any) -> Iterator[Value]:
    if isinstance(values, list | tuple):
        for value in values:
            yield from _arrays(value)
    elif isinstance(values, Array):
        yield values.value
    elif isinstance(values, np.ndarray | np.generic | int | float):
        yield np.asarray(values, float)
    elif values is not None:
        value = pyadjoint.create_overloaded_object(values)
        try:
            yield entries_of(value, value)
        except (AttributeError, NotImplementedError) as error:
            raise InputError(
                f"A {type(value).__name__} cannot be summed over ranks. Give that type "
                f"_ad_to_list, _ad_assign_numpy and _ad_copy."
            ) from error


def shapes_of(values: Any) -> list[tuple[int, ...]]:
    return [array.shape for array in _arrays(values)]


def as_vector(values: Any) -> Value:
    return np.concatenate([np.empty(0), *map(np.ravel, _arrays(values))])


def rebuilt(like: Any, vector: Value, start: int) -> tuple[Any, int]:
    """A value of the type of `like` from the entries at `start`, and where they end."""
    if isinstance(like, list | tuple):
        parts = []
        for item in like:
            part, start = rebuilt(item, vector, start)
            parts.append(part)
        return parts, start
    (array,) = _arrays(like)
    entries = vector[start : start + array.size]
    if isinstance(like, np.ndarray):
        result = entries.reshape(like.shape)
    elif isinstance(like, np.generic | int) or type(like) is float:
        result = float(entries[0])
    else:
        like = pyadjoint.create_overloaded_object(like)
        result = with_entries(like._ad_copy(), entries)
    return result, start + array.size
