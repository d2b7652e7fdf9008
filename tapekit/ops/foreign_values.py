"""What derivatives need to do with values and derivatives of types that are not tapekit's."""

from __future__ import annotations

from contextlib import suppress
from copy import deepcopy
from numbers import Number
from typing import Any

import numpy as np

from tapekit.ir.types import Value
from tapekit.ops.clients import (
    add_firedrake_entries,
    copy_of_dolfinx_vector,
    is_dolfinx_vector,
    parts_of,
)


def detached(value: Value) -> Value:
    """A copy that later writes to `value` do not reach. Foreign blocks reuse their buffers."""
    if value is None or isinstance(value, Number):
        return value
    with suppress(AttributeError, NotImplementedError):
        return value._ad_copy()
    if type(value) in (list, tuple):
        return type(value)(map(detached, value))
    if is_dolfinx_vector(value):
        return copy_of_dolfinx_vector(value)
    if hasattr(value, "copy") and not isinstance(value, np.ndarray):
        return value.copy()
    # What cannot be added, such as a boundary condition, is no buffer.
    return _deep_copy(value) if hasattr(value, "__iadd__") or hasattr(value, "__add__") else value


def _deep_copy(value: Value) -> Value:
    # A block variable would drag the whole tape into the copy.
    variable = getattr(value, "_block_variable", None)
    return deepcopy(value, {} if variable is None else {id(variable): type(variable)()})


def summed(old: Value, term: Value) -> Value:
    """`old + term`, where None is zero. `old` belongs to the caller, and `term` does not."""
    if old is None or term is None:
        return detached(term) if old is None else old
    if not add_firedrake_entries(old, term):
        old += term
    return old


def zero_like(adjoint: Value, variable: Any) -> Value:
    """A zero of the type of `adjoint`, which need not be that of the variable's value."""
    try:
        return scaled(adjoint, 0.0)
    except TypeError:
        return variable.output._ad_init_zero(dual=True)


def zero_of(like: Any, dual: bool = False) -> Value:
    """A zero of an overloaded value's type, or of its dual."""
    try:
        return like._ad_init_zero(dual=dual)
    except NotImplementedError:
        return scaled(like, 0.0)


def scaled(value: Value, factor: float) -> Value:
    """A new value of a foreign type."""
    if factor == 1:
        return detached(value)
    with suppress(AttributeError, NotImplementedError):
        return value._ad_mul(factor)
    value = detached(value)
    if is_dolfinx_vector(value):
        value.array[:] *= factor
    else:
        value *= factor
    return value


def entries_of(like: Any, value: Value) -> Value:
    """The entries of `value`, from all ranks. The overloaded value `like` can read them."""
    return np.concatenate(
        [np.ravel(like._ad_to_list(part)) for part in parts_of(value)], dtype=float
    )


def with_entries(target: Any, vector: Value) -> Value:
    """`target` holding these entries, or a new value if its type is immutable."""
    parts, offset = parts_of(target), 0
    for part in parts:
        result, offset = target._ad_assign_numpy(part, vector, offset)
    return result if len(parts) == 1 else target
