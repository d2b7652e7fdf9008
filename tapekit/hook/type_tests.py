"""`type(x)` in a hooked package: the type that `x` has in the plain program.

A taped scalar may stand for Python's number or for NumPy's. Its type is Python's, and a comparison
of it holds for both.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np
from pyadjoint import AdjFloat

from tapekit.arrays.array import Array
from tapekit.arrays.buffers import IndexArray
from tapekit.arrays.matrices import Matrix
from tapekit.arrays.plain_types import is_scalar

_OF_PYTHON = {np.float64: float, np.complex128: complex, np.int64: int, np.bool_: bool}
_PLAIN = {AdjFloat: float, IndexArray: np.ndarray, Matrix: np.matrix}


class _Types(tuple[Any, ...]):
    """All that a value or a class stands for."""


def _types_of(value: Any) -> _Types:
    kind: Any = type(value)
    if issubclass(kind, Array) and is_scalar(value):
        kind = value.dtype.type
        return _Types((_OF_PYTHON.get(kind, kind), kind))
    if issubclass(kind, Array):
        kind = np.ndarray
    elif str(kind.__module__).startswith("tapekit.arrays.sparse.") and hasattr(value, "_kind"):
        kind = getattr(import_module("tapekit.scipy.sparse"), value._kind.name)
    return _Types((_PLAIN.get(kind, kind),))


def _own(kind: Any) -> Any:
    """The library's class, for tapekit's of the same name."""
    while isinstance(kind, type) and kind.__base__ and kind.__base__.__name__ == kind.__name__:
        if not kind.__module__.startswith(("tapekit.", "scipy.")):
            break
        kind = kind.__base__
    return kind


def typing(function: Any) -> Any:
    """What to call in place of the name `type`, which the program may have given another value."""
    return (lambda value: _types_of(value)[0]) if function is type else function


def typing_to_compare(function: Any) -> Any:
    return _types_of if function is type else function


def _all(side: Any) -> list[Any]:
    return list(map(_own, side if type(side) is _Types else [side]))


def is_type(left: Any, right: Any) -> bool:
    return any(a == b for a in _all(left) for b in _all(right))


def is_type_in(left: Any, right: Any) -> bool:
    if isinstance(right, list | tuple | set | frozenset):
        return any(is_type(left, each) for each in right)
    return any(each in right for each in (left[:1] if type(left) is _Types else [left]))
