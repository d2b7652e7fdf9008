"""`type` and `hasattr` in a hooked package, which answer as they do in the plain program.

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
    """The classes that a value may have in the plain program."""


def _is_taped_sparse(value: Any) -> bool:
    module = str(type(value).__module__)  # The class itself would load SciPy's sparse matrices.
    return module.startswith("tapekit.arrays.sparse.") and hasattr(value, "_kind")


def _types_of(value: Any) -> _Types:
    kind: Any = type(value)
    if issubclass(kind, Array) and is_scalar(value):
        kind = value.dtype.type
        return _Types((_OF_PYTHON.get(kind, kind), kind))
    if issubclass(kind, Array):
        kind = np.ndarray
    elif _is_taped_sparse(value):
        kind = getattr(import_module("tapekit.scipy.sparse"), value._kind.name)
    return _Types((_PLAIN.get(kind, kind),))


def _own(kind: Any) -> Any:
    """The library's class, for tapekit's of the same name."""
    if not isinstance(kind, type) or not str(kind.__module__).startswith(("tapekit.", "scipy.")):
        return kind
    return [base for base in kind.__mro__ if base.__name__ == kind.__name__][-1]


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


def _lacks(value: Any, name: str) -> bool:
    """Whether the plain value would lack an attribute. `x.value` would leave the tape unseen."""
    if isinstance(value, Array | Matrix):
        return not hasattr(_types_of(value)[0], name)
    return name == "value" and _is_taped_sparse(value)


def _hasattr(value: Any, name: str) -> bool:
    return not _lacks(value, name) and hasattr(value, name)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    return default[0] if default and _lacks(value, name) else getattr(value, name, *default)


def asking(function: Any) -> Any:
    """What to call in place of the name `hasattr` or `getattr`."""
    return _hasattr if function is hasattr else _getattr if function is getattr else function


def tried(owner: Any) -> Any:
    """`owner`, whose `.value` is read inside a `try`. An `Array` raises, like an ndarray."""
    if _lacks(owner, "value"):
        raise AttributeError(f"{_types_of(owner)[0].__name__!r} object has no attribute 'value'")
    return owner
