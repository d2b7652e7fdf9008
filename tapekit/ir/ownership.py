"""Deciding when an array may be written in place.

An array is owned when one list entry is all that refers to it. Views refer to their base, so the
reference count sees every alias, also those that users and foreign blocks hold.
"""

from sys import getrefcount
from typing import Any

import numpy as np

from tapekit.ir.types import Value

LARGE = 2048
"""Below this size, allocating a result costs less than finding out whether it can be avoided."""


def _references(holder: Any, key: int | str) -> int:
    return getrefcount(holder[key])


_SOLE = _references([np.empty(0)], 0)


def owns(holder: Any, key: int | str) -> bool:
    """Whether nothing but `holder[key]` can see that array's memory."""
    if _references(holder, key) != _SOLE:
        return False
    value = holder[key]
    return type(value) is np.ndarray and value.base is None and value.flags.writeable


def is_unshared(holder: Any, key: int | str) -> bool:
    """`owns`, or else `holder[key]` is the only view of an array that nothing else refers to."""
    if owns(holder, key):
        return True
    if _references(holder, key) != _SOLE or type(holder[key]) is not np.ndarray:
        return False
    base = [holder[key].base]
    is_root = type(base[0]) is np.ndarray and base[0].base is None
    return is_root and _references(base, 0) == _SOLE + 1


def take(holder: Any, key: int) -> Value:
    """Remove `holder[key]`, and return it or a copy as a C-contiguous array to write into."""
    reusable = owns(holder, key)
    value, holder[key] = holder[key], None
    return value if reusable and value.flags.c_contiguous else np.array(value, order="C")


def compact(value: Value) -> Value:
    """`value`, or a copy if it is a small view, which would pin its base and stop writes to it."""
    base = getattr(value, "base", None)
    if type(base) is np.ndarray and 2 * value.nbytes < base.nbytes:
        return value.copy(order="K")
    return value
