"""What a taped matrix is, and how it refuses to leave the tape."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from pyadjoint import annotate_tape

from tapekit.arrays import callers
from tapekit.arrays.recording import data_of
from tapekit.arrays.sparse.entries import entries_from
from tapekit.arrays.sparse.moving import Kind, Part
from tapekit.arrays.sparse.storage import Storage
from tapekit.errors import UnsupportedError
from tapekit.ops.base import Value


class MatrixBase:
    """A storage, seen as one of SciPy's kinds, and perhaps transposed."""

    __array_priority__ = 101.0
    _takes_operators = True

    def __init__(self, storage: Storage, kind: Kind, is_transposed: bool = False) -> None:
        self._storage, self._kind, self._is_transposed = storage, kind, is_transposed

    @abstractmethod
    def _like(self, storage: Storage, kind: Kind, is_transposed: bool = False) -> Any:
        """Another matrix."""

    def _part(self) -> Part:
        entries = self._storage.entries()
        return Part(entries.transposed() if self._is_transposed else entries, self._kind)

    def _as_stored(self, rows: Any, columns: Any) -> tuple[Any, Any]:
        return (columns, rows) if self._is_transposed else (rows, columns)

    def _mapped(self, function: Callable[[Any], Any]) -> Any:
        entries = self._storage.entries()
        entries = entries_from(entries.pattern, function(entries.data))
        return self._like(Storage(entries, self._storage.layout), self._kind, self._is_transposed)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._as_stored(*self._storage.shape)[-self.ndim :]

    ndim = property(lambda self: self._kind.ndim)
    format = property(lambda self: self._kind.format)
    dtype = property(lambda self: self._storage.dtype)
    nnz = size = property(lambda self: self._storage.count())

    def get_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def value(self) -> Any:
        """A SciPy matrix of the values at recording time."""
        entries = self._storage.entries()
        plain = entries.pattern.matrix(data_of(entries.data), self._is_transposed)
        return self._kind.plain(plain.copy())

    def __repr__(self) -> str:
        return f"<taped {self._kind.name} of shape {self.shape} with {self.nnz} stored entries>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Value:
        caller = sys._getframe(1)
        if callers.is_sparse_operator(caller):
            return np.empty((), object)
        if callers.is_sparse_dot(caller):
            return np.empty(0)
        if annotate_tape() and not callers.is_display(caller):
            name = callers.called_function(caller)
            is_scipy = name is not None and name.startswith(("scipy.sparse", "skfem"))
            remedy = (name and is_scipy and callers.replacement(name)) or (
                "Take SciPy's functions from tapekit.scipy.sparse, call methods on the taped "
                "matrix and not on the plain one, and get a dense array with A.toarray()."
            )
            raise UnsupportedError(
                f"{name or 'This call'} would take a taped sparse matrix off the tape. "
                f"{remedy} To leave the tape on purpose, use A.value."
            )
        return np.asarray(self.value.toarray(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "block_variable":
            raise _Untaped("A sparse matrix cannot be a control. Use A.data, or what A is made of.")
        if name == "matvec":  # SciPy's test for a LinearOperator, which it would pass over.
            raise UnsupportedError(
                "This function of SciPy has no taped version. Solve with spsolve, cg, bicgstab or "
                "gmres of tapekit.scipy.sparse.linalg, or leave the tape with A.value."
            )
        if self.format in ("lil", "dia") and name in ("rows", "data", "offsets"):
            raise _Untaped(
                f"A taped {self._kind.name} has no {name!r}. Read it with tocsr() or diagonal(k), "
                f"and change it with A[i, :] = 0, A[i, j] = x or setdiag."
            )
        raise _Untaped(
            f"A taped {self._kind.name} has no {name!r}. Convert it with tocsr(), tocoo() or "
            f"toarray(), or leave the tape with A.value."
        )


class _Untaped(UnsupportedError, AttributeError):
    pass
