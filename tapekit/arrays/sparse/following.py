"""A SciPy matrix that was computed from taped values, and that passes its origin on."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, wraps
from inspect import isfunction
from typing import Any

from tapekit.arrays import callers, origins
from tapekit.arrays.array import is_live

_OPERATORS = "add", "sub", "mul", "matmul", "truediv", "pow"
_SPECIAL = {f"__{r}{name}__" for r in ("", "r") for name in _OPERATORS}
_SPECIAL |= {"__neg__", "__abs__", "__getitem__"}


def following(matrix: Any) -> Any:
    """`matrix` itself, whose class becomes one that follows."""
    if not hasattr(matrix, "_origin"):
        kind: Any = type(matrix)
        matrix.__class__ = _class_for(kind)
    return matrix


def _passing_on(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        is_ours = callers.is_in(sys._getframe(1), ("scipy.sparse._", "tapekit."))
        is_kept = result is self or is_live(result) or (is_ours and method.__name__ != "transpose")
        return result if is_kept else origins.inherit(result, (self, *args))

    return call


@cache
def _class_for(original: Any) -> type:
    namespace: dict[str, Any] = {
        name: _passing_on(method)
        for name in dir(original)
        if (name in _SPECIAL or not name.startswith("_"))
        and isfunction(method := getattr(original, name, None))
    }

    def reduce(self: Any, protocol: int) -> Any:
        state = {name: value for name, value in vars(self).items() if name != "_origin"}
        return object.__new__, (original,), state

    namespace.update(_origin=None, __module__=original.__module__, __slots__=())
    if not issubclass(original, dict):
        namespace["__reduce_ex__"] = reduce
    return type(original)(original.__name__, (original,), namespace)  # type: ignore[no-any-return]
