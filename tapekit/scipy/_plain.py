"""Tells the calls that SciPy can answer by itself from those that have to be recorded."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from pyadjoint import OverloadedType, annotate_tape
from scipy import sparse

from tapekit.arrays import origins
from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.recording import note_constants
from tapekit.arrays.sparse import SparseMatrix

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
    """Whether it is or holds a taped value, dense or sparse."""
    if isinstance(nest, Array):
        return is_taped(nest)
    if sparse.issparse(nest):
        return is_taped(getattr(nest, "data", None))
    return isinstance(nest, OverloadedType | SparseMatrix) or any(
        map(has_taped, _items(nest) or ())
    )


def depends_on_taped(*values: Any) -> bool:
    """Whether any holds a taped value, or was computed from one off the tape."""
    return has_taped(values) or origins.depends_on_taped(values)


def is_recorded(*arguments: Any) -> bool:
    """Whether a call with these arguments has to be recorded."""
    return annotate_tape() and has_taped(arguments)


def needs_taped_matrix(*arguments: Any) -> bool:
    """Whether a matrix that is made of these has to be a taped one.

    That holds before recording too, so that the matrix keeps its origins.
    """
    return has_taped(arguments) and origins.is_tracking()


def untaped(nest: Any) -> Any:
    """The same nest, with a plain value for each `Array` and taped matrix."""
    if isinstance(nest, SparseMatrix):
        note_constants([nest._storage.entries().data])
        return nest.value
    if isinstance(nest, Array):
        note_constants([nest])
        return np.array(nest)[()] if is_taped(nest) else np.asarray(nest)[()]
    items = _items(nest)
    if items is None:
        return nest
    return tuple(map(untaped, items)) if isinstance(nest, tuple) else list(map(untaped, items))


@origins.passing_on
def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*map(untaped, args), **{name: untaped(v) for name, v in kwargs.items()})


def call_scipy(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function` on plain arguments. Its result gets their origins."""
    return _call(function, *args, **kwargs)


def standing_for(
    original: Callable[..., Any], accepts: Callable[..., bool] = is_recorded
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates the taped version of `original`. That runs for arguments that `accepts` accepts,
    and `original` for all others."""

    def decorate(taped: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original, assigned=("__name__", "__qualname__", "__doc__"))
        def either(*args: Any, **kwargs: Any) -> Any:
            if accepts(*args, *kwargs.values()):
                return taped(*args, **kwargs)
            return call_scipy(original, args, kwargs)

        return either

    return decorate
