"""What takes the place of scikit-fem's classes and functions, and of the objects that it makes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from copy import copy
from functools import update_wrapper
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

import tapekit.numpy
from tapekit.arrays import callers
from tapekit.arrays.buffers import as_buffer
from tapekit.fem.skfem_helpers import HELPERS_NUMPY
from tapekit.scipy import sparse
from tapekit.scipy._plain import call_scipy
from tapekit.scipy.sparse._buffers import as_sparse_buffer

T = TypeVar("T")

OURS: dict[int, Any] = {id(np): tapekit.numpy, id(HELPERS_NUMPY): tapekit.numpy}
"""By the id of what it stands for, which lives in one of the library's modules."""


class StandIn(type):
    """The metaclass of a subclass that replaces its last base, whose objects count as its own."""

    def __instancecheck__(cls, value: Any) -> bool:
        return cls.__subclasscheck__(value.__class__)

    def __subclasscheck__(cls, other: type) -> bool:
        own = cls.__bases__[-1]
        return issubclass(other, own) if OURS.get(id(own)) is cls else cls in other.__mro__


def subclass(own: type, *mixins: type, **methods: Any) -> Any:
    """Make and register the subclass that replaces `own`."""
    names = {"__module__": f"tapekit.{own.__module__}", "__doc__": own.__doc__, **methods}
    OURS[id(own)] = kind = StandIn(own.__name__, (*mixins, own), names)
    return kind


def replacing(own: Any) -> Callable[[T], T]:
    """The decorated function stands for `own`."""

    def register(function: Any) -> Any:
        OURS[id(own)] = update_wrapper(function, own)
        function.__module__ = f"tapekit.{own.__module__}"
        return function

    return register


def adopted(value: Any) -> Any:
    """One of scikit-fem's meshes, bases or forms, as an object of the subclass."""
    if type(value) in (tuple, list):
        return type(value)(map(adopted, value))
    kind = OURS.get(id(type(value)))
    if not isinstance(kind, StandIn):
        return value
    value = copy(value)
    value.__class__ = kind
    return value


def rebound(own: Any, **names: Any) -> Any:
    """scikit-fem's function `own`, run with tapekit's stand-ins and `names` as its globals.

    That is enough for a function that only needs arrays and matrices that can take in taped values.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        used = set(own.__code__.co_names) | own.__globals__.keys() & {"np"}
        scope = {name: OURS.get(id(v), v) for name, v in own.__globals__.items() if name in used}
        scope = own.__globals__ | scope | {"sp": sparse} | names
        function = FunctionType(own.__code__, scope, None, own.__defaults__, own.__closure__)
        return function(*args, **kwargs)

    return update_wrapper(call, own)


def buffered(result: Any) -> Any:
    """`result`, with arrays and matrices that can later take in taped values."""
    if type(result) is tuple:
        return tuple(map(buffered, result))
    return as_sparse_buffer(as_buffer(result))


def coordinates(name: str) -> property:
    """A property for points, which a program gets as a buffer, since it makes vectors from them."""

    def get(self: Any) -> Any:
        if (points := vars(self).get(name)) is None:
            raise AttributeError(f"This {type(self).__name__} has no {name}.")
        return points if callers.is_library(sys._getframe(1)) else as_buffer(points, [points])

    return property(get, lambda self, points: vars(self).update({name: points}))


def plainly(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """scikit-fem's own result, `buffered`."""
    return buffered(call_scipy(own, args, kwargs))
