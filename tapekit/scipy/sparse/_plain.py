"""Tells the calls that SciPy can answer by itself from those that have to be recorded."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np
from pyadjoint import OverloadedType, annotate_tape
from scipy import sparse

from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.recording import note_constants
from tapekit.arrays.sparse import SparseMatrix, matrix_of
from tapekit.arrays.sparse.entries import of_scipy
from tapekit.arrays.sparse.moving import Kind

_WRITES = "__setitem__", "setdiag", "__iadd__", "__isub__", "__imul__", "__itruediv__"
_BUILDERS = sparse.lil_array, sparse.lil_matrix, sparse.dok_array, sparse.dok_matrix
_HOLDERS = OverloadedType, SparseMatrix, list, tuple, np.ndarray, sparse.sparray, sparse.spmatrix


def _items(nest: Any) -> Any:
    """The items of a sequence that may hold taped values, or else None."""
    if isinstance(nest, np.ndarray) and nest.dtype == object:
        return nest.tolist() if nest.ndim else None
    is_sequence = isinstance(nest, list | tuple)
    return (
        nest if is_sequence and any(issubclass(t, _HOLDERS) for t in set(map(type, nest))) else None
    )


def has_taped(nest: Any) -> bool:
    if isinstance(nest, Array):
        return is_taped(nest)
    if sparse.issparse(nest):
        return is_taped(getattr(nest, "data", None))
    return isinstance(nest, OverloadedType | SparseMatrix) or any(
        map(has_taped, _items(nest) or ())
    )


def is_recorded(*arguments: Any) -> bool:
    return annotate_tape() and has_taped(arguments)


def untaped(nest: Any) -> Any:
    if isinstance(nest, SparseMatrix):
        return nest.value
    if isinstance(nest, Array):
        note_constants([nest])
        return np.array(nest)[()] if is_taped(nest) else np.asarray(nest)[()]
    items = _items(nest)
    if items is None:
        return nest
    return tuple(map(untaped, items)) if isinstance(nest, tuple) else list(map(untaped, items))


def call_scipy(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*map(untaped, args), **{name: untaped(v) for name, v in kwargs.items()})


def standing_for(
    original: Callable[..., Any],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The decorated function is called only while recording, and with a taped argument."""

    def decorate(taped: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original, assigned=("__name__", "__qualname__", "__doc__"))
        def either(*args: Any, **kwargs: Any) -> Any:
            if is_recorded(*args, *kwargs.values()):
                return taped(*args, **kwargs)
            return as_buffer(call_scipy(original, args, kwargs))

        return either

    return decorate


def as_buffer(result: Any) -> Any:
    """While recording, a matrix in a format for building is made ready for taped entries."""
    kind: Any = type(result)
    return _buffer_class(kind)(result) if kind in _BUILDERS and annotate_tape() else result


class _Buffer:
    """As the first base, it gives a class the layout of a taped matrix."""


@cache
def _buffer_class(original: Any) -> type:
    """A SciPy class for building matrices, whose objects turn into taped matrices when a taped
    value is written into them."""
    # Python lets an object change only to a class with the same layout, and dok's are dicts.
    bases = (SparseMatrix, dict) if issubclass(original, dict) else (SparseMatrix,)
    taped_class = type(SparseMatrix.__name__, bases, {})

    def writing(name: str) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_recorded(*args, *kwargs.values()):
                return call_scipy(getattr(original, name), (self, *args), kwargs)
            taped = matrix_of(of_scipy(self), Kind.of(self))
            vars(self).clear()
            vars(self).update(vars(taped))
            self.__class__ = taped_class
            return getattr(self, name)(*args, **kwargs)

        return method

    def reading(name: str) -> Any:
        def method(self: Any, *args: Any) -> Any:
            part = call_scipy(getattr(original, name), (self, *args), {})
            return type(self)(part) if type(part) is original else part  # For `A[block] += x`.

        return method

    namespace = {name: writing(name) for name in _WRITES}
    namespace.update({name: reading(name) for name in ("__getitem__", "copy")})
    namespace["__reduce_ex__"] = lambda self, protocol: (original, (self.tocoo(),))
    return type(original.__name__, (_Buffer, original), namespace)
