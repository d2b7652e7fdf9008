"""The state of a taped matrix, the class that it passes for, and its refusals to leave the tape."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable
from operator import attrgetter
from typing import Any
from weakref import ref

import numpy as np
from pyadjoint import annotate_tape
from scipy import sparse

from tapekit.arrays import callers, remedies
from tapekit.arrays.methods import UntapedAttributeError
from tapekit.arrays.sparse.layout import Layout, seen_as
from tapekit.arrays.sparse.rearranging import Kind, Part
from tapekit.arrays.sparse.sharing import check_still_shared
from tapekit.arrays.sparse.storage import LISTED, Storage
from tapekit.errors import UnsupportedError
from tapekit.ir.types import Value

_ASKING_FOR_OTHERS = {
    "__instancecheck__",
    "issparse",
    *(n for n in sparse.__all__ if "isspmatrix" in n),
}


_OTHERS = "scipy.", "skfem.", "pyamg.", "matplotlib."
"""Outside a recording, these get what SciPy's own matrix has."""


class MatrixBase:
    """A storage, seen as one of SciPy's classes, and perhaps transposed."""

    __array_priority__ = 101.0
    _takes_operators = True

    _layout_when_shared: Layout | None = None
    """Set when another matrix that holds the storage has assigned into it."""

    def __init__(self, storage: Storage, kind: Kind, is_transposed: bool = False) -> None:
        self._storage, self._kind, self._is_transposed = storage, kind, is_transposed

    @property
    def _storage(self) -> Storage:
        if self._layout_when_shared is not None:
            check_still_shared(self._layout_when_shared, self._held.layout)
            self._layout_when_shared = None
        return self._held

    @_storage.setter
    def _storage(self, storage: Storage) -> None:
        self._held, self._layout_when_shared = storage, None
        storage.holders = [*(other for other in storage.holders if other() is not None), ref(self)]

    @abstractmethod
    def _like(self, storage: Storage, kind: Kind, is_transposed: bool = False) -> Any:
        """A new matrix of the full class, which this module cannot import."""

    def _part(self) -> Part:
        entries = self._storage.entries()
        return Part(entries.transposed() if self._is_transposed else entries, self._kind)

    def _as_stored(self, rows: Any, columns: Any) -> tuple[Any, Any]:
        return (columns, rows) if self._is_transposed else (rows, columns)

    def _snapshot(self) -> Layout:
        """The layout of SciPy's matrix in its place, with the values that it has now."""
        storage = self._storage
        snapshot = Layout(seen_as, storage.snapshot(), self._kind, self._is_transposed)
        snapshot.is_canonical = storage.layout.is_canonical
        # SciPy drops the zeros of these formats in most of what it does with them.
        is_dropping = self.format in ("dia", "dok", "lil")
        return snapshot.decided_by(storage.entries().data) if is_dropping else snapshot

    def _stored(self, function: Callable[[Any], Any]) -> Layout:
        """The layout of `function(self)`, transposed back if this matrix is its storage's
        transpose."""
        turn = self._is_transposed
        return Layout(lambda a: function(a).T if turn else function(a), self._snapshot())

    def _after(self, method: str) -> Layout:
        """Its layout after one of SciPy's methods that work in place."""
        return self._stored(lambda a: getattr(a, method)() or a)

    def _relatives(self) -> list[Any]:
        """The other matrices that hold its storage."""
        others = (holder() for holder in self._storage.holders)
        return [
            other
            for other in others
            if other is not None and other is not self
            if other._held is self._held and other.ndim == self.ndim
        ]

    def _rearrange(self, layout: Layout) -> None:
        storage = self._storage
        if self.format == "coo" and self._relatives():  # SciPy gives it arrays of its own.
            self._storage = storage.copy(layout)
            self._storage.shares_with(storage)
        else:
            storage.rearrange(layout)

    def _summed(self) -> Any:
        """Itself, sorted and without repeats, as many of SciPy's methods leave it."""
        if self.format in (*LISTED, "bsr") and not self._storage.layout.is_canonical:
            sort = self._rearrange if self.format == "coo" else self._storage.sort_in_place
            sort(self._after("sum_duplicates").canonical())
        return self

    def _mapped(self, function: Callable[[Any], Any], is_linear: bool = True) -> Any:
        self._storage.entries()
        return self._like(
            self._storage.mapped(function, is_linear), self._kind, self._is_transposed
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._as_stored(*self._held.shape)[-self.ndim :]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` and SciPy's `issparse` fall back on, so that a program takes the branch
        that it takes when plain. Libraries get the truth: they would go on to read the arrays."""
        frame: Any = sys._getframe(1)
        while frame.f_code.co_name in _ASKING_FOR_OTHERS and frame.f_back is not None:
            frame = frame.f_back
        is_solver = not annotate_tape() and callers.is_in(frame, "scipy.sparse.linalg")
        is_true = callers.is_library(frame) and not is_solver
        return type(self) if is_true else getattr(sparse, self._kind.name)

    ndim = property(lambda self: self._kind.ndim)
    format = property(lambda self: self._kind.format)
    dtype = property(lambda self: self._held.dtype)
    nnz = size = property(lambda self: self._storage.layout.counted(attrgetter("nnz")))

    def get_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def value(self) -> Any:
        """A SciPy matrix of the values at recording time."""
        plain = seen_as(self._storage.plain(), self._kind, self._is_transposed)
        return plain.asformat(self.format)

    def __repr__(self) -> str:
        count = self._held.layout.plain().nnz
        return f"<taped {self._kind.name} of shape {self.shape} with {count} stored entries>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if annotate_tape():
            raise UnsupportedError("Pickling would take a taped matrix off the tape. Use A.value.")
        return self.value.__reduce_ex__(protocol)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Value:
        caller = sys._getframe(1)
        if callers.is_sparse_operator(caller):
            return np.empty((), object)
        if callers.is_sparse_dot(caller):
            return np.empty(0)
        if annotate_tape() and not callers.is_display(caller):
            name = callers.called_function(caller)
            is_scipy = name is not None and name.startswith(("scipy.sparse", "skfem"))
            remedy = (name and is_scipy and remedies.replacement(name)) or (
                "Take SciPy's functions from tapekit.scipy.sparse, call methods on the taped "
                "matrix and not on the plain one, and get a dense array with A.toarray()."
            )
            raise UnsupportedError(
                f"{name or 'This call'} would take a taped sparse matrix off the tape. "
                f"{remedy} To leave the tape on purpose, use A.value."
            )
        return np.asarray(self.value.toarray(), dtype)

    def __getattr__(self, name: str) -> Any:
        if (
            not annotate_tape()
            and not name.startswith("__")
            and callers.is_in(sys._getframe(1), _OTHERS)
        ):
            return getattr(self.value, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "block_variable":
            raise UntapedAttributeError(
                "A sparse matrix cannot be a control. Use A.data, or what A is made of."
            )
        if name == "matvec":  # SciPy's test for a LinearOperator, which it would pass over.
            raise UnsupportedError(
                "This function of SciPy has no taped version. Solve with spsolve, cg, bicgstab or "
                "gmres of tapekit.scipy.sparse.linalg, or leave the tape with A.value."
            )
        if not hasattr(self._kind.plain(np.ones((1, 1))), name):
            raise AttributeError(f"{self._kind.name!r} object has no attribute {name!r}")
        if self.format in ("lil", "dia") and name in ("rows", "data", "offsets"):
            raise UntapedAttributeError(
                f"A taped {self._kind.name} has no {name!r}. Read it with tocsr() or diagonal(k), "
                f"and change it with A[i, :] = 0, A[i, j] = x or setdiag."
            )
        raise UntapedAttributeError(
            f"A taped {self._kind.name} has no {name!r}. Convert it with tocsr(), tocoo() or "
            f"toarray(), or leave the tape with A.value."
        )
