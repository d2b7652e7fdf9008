"""What an `Array` answers when asked what it is. A program must branch as it does when plain.

Compiled code tests the true type before it reads an ndarray's memory, and is not misled.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

from tapekit.arrays import callers, frameworks
from tapekit.errors import UnsupportedError

_OF_COLLECTIONS = "__len__", "__iter__", "__contains__"
set_type = vars(object)["__class__"].__set__
"""Changes the true class of an `Array`, whose own `__class__` cannot be set."""


def is_scalar(array: Any) -> bool:
    return not (array._shape or array._is_zero_dimensional)


def plain_class(array: Any) -> type:
    """`__class__`, which `isinstance`, `match` and `functools.singledispatch` go by."""
    caller = sys._getframe(1)
    if callers.needs_true_class(caller):
        return type(array)
    if not is_scalar(array):
        if len(array._shape) > 1 and callers.is_shuffling(caller):
            raise UnsupportedError(
                "NumPy's own shuffle would repeat the rows of an Array. Write "
                "x[:] = x[rng.permutation(len(x))], or use tapekit.numpy.random for a constant."
            )
        return np.ndarray
    if callers.asks_for_collection(caller) and not isinstance(type(array), _NoCollection):
        true: Any = type(array)
        set_type(array, _no_collection(true))  # `collections.abc` asks the true type next.
    kind: type = array.dtype.type
    return kind


class _NoCollection(type):
    """Its classes list the methods of a collection as None, which tells `collections.abc` no."""

    __dict__ = property(lambda cls: dict.fromkeys(_OF_COLLECTIONS))  # type: ignore[misc]


@cache
def _no_collection(kind: Any) -> type:
    return _NoCollection(kind.__name__, (kind,), {"__module__": kind.__module__})


class _NotOfScalarsError(TypeError, AttributeError): ...


class NotOfScalars:
    """A method that a scalar lacks: programs ask `hasattr(x, "__len__")` to tell the two apart."""

    def __init__(self, method: Any) -> None:
        self.method = method

    def __get__(self, array: Any, owner: Any = None) -> Any:
        if array is not None and not array._shape and is_scalar(array):
            # Where `iter` finds no `__iter__`, it goes on with `__getitem__` and does not raise.
            name = self.method.__name__
            if name != "__iter__" or callers.asks_by_name(sys._getframe(1), name):
                # `torch.tensor` takes all that can be indexed for a sequence.
                is_torch = frameworks.of_caller(sys._getframe(1)) == "torch"
                raise _NotOfScalarsError(
                    frameworks.refusal("torch")
                    if is_torch
                    else "A scalar has no len() and cannot be iterated."
                )
        return self.method.__get__(array, owner)
