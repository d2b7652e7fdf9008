"""The taped sparse matrix and its conversions. One class stands for all of SciPy's: see `Kind`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from inspect import signature
from operator import methodcaller
from typing import Any

import numpy as np
from scipy import sparse

from tapekit.arrays.lifting import working_type
from tapekit.arrays.matrices import as_matrix
from tapekit.arrays.sparse import algebra
from tapekit.arrays.sparse.access import Access
from tapekit.arrays.sparse.arithmetic import Arithmetic
from tapekit.arrays.sparse.entries import Entries
from tapekit.arrays.sparse.layout import Layout, nonzeros
from tapekit.arrays.sparse.rearranging import Kind, moved
from tapekit.arrays.sparse.storage import LISTED, Storage
from tapekit.errors import InputError, UnsupportedError

FORMATS = "bsr", "coo", "csc", "csr", "dia", "dok", "lil"
_TRANSPOSED = {"csr": "csc", "csc": "csr"}


@cache
def _copies(class_name: str, method: str) -> Any:
    """What SciPy takes for `copy` if it is not given."""
    return signature(getattr(getattr(sparse, class_name), method)).parameters["copy"].default


def _conversion(format: str) -> Callable[..., SparseMatrix]:
    def convert(self: SparseMatrix, copy: bool | None = None, **options: Any) -> Any:
        copy = _copies(self._kind.name, f"to{format}") if copy is None else copy
        return self._converted(format, copy, **options)

    return convert


class SparseMatrix(Arithmetic, Access):
    """A sparse matrix with taped entries. Make one with `tapekit.scipy.sparse`."""

    def _like(self, storage: Storage, kind: Kind, is_transposed: bool = False) -> SparseMatrix:
        return SparseMatrix(storage, kind, is_transposed)

    def astype(self, dtype: Any, casting: str = "unsafe", copy: bool = True) -> Any:
        if np.dtype(dtype).kind not in "fc":
            raise UnsupportedError(f"Entries of {np.dtype(dtype)} have no derivative. Use A.value.")
        if np.dtype(dtype).kind == self.dtype.kind:
            return self.copy() if copy else self
        return self.copy()._summed()._mapped(methodcaller("astype", working_type(np.dtype(dtype))))

    def asfptype(self) -> SparseMatrix:
        return self

    def asformat(self, format: str | None, copy: bool = False) -> Any:
        if format in ("array", "dense"):
            return self.toarray() if format == "array" else self.todense()
        if format not in (None, *FORMATS):
            raise InputError(f"Format {format} is unknown.")
        return self._converted(format or self.format, copy)

    def _converted(self, format: str, copy: bool, blocksize: Any = None) -> Any:
        if format == self.format and blocksize is None:
            return self.copy() if copy else self
        if (self.format, format) in (("coo", "dia"), ("coo", "dok"), ("csr", "lil")):
            self._summed()
        options = {} if blocksize is None else {"blocksize": tuple(blocksize)}
        source, layout = self._storage, self._stored(methodcaller(f"to{format}", **options))
        is_kept = self.format in ("csr", "csc", "bsr")
        is_sorted = source.layout.is_canonical if is_kept else self.format != "dok"
        if format != "coo" and is_sorted:
            layout.canonical()
        is_listed = format == "coo" and self.format in LISTED
        storage = source.as_coo(layout) if is_listed else source.copy(layout)
        if not copy and is_kept and format in ("coo", "bsr"):
            storage.shares_with(source)
        return SparseMatrix(storage, self._kind._replace(format=format), self._is_transposed)

    tocoo, tocsc, tocsr, todia, todok, tolil = map(_conversion, FORMATS[1:])

    def tobsr(self, blocksize: Any = None, copy: bool | None = None) -> Any:
        return _conversion("bsr")(self, copy, blocksize=blocksize)

    def copy(self) -> SparseMatrix:
        return SparseMatrix(self._storage.copy(), self._kind, self._is_transposed)

    def _sharing(self, kind: Kind, is_transposed: bool) -> SparseMatrix:
        """A new matrix that in SciPy would share its arrays with this one."""
        if self.format in LISTED:
            return SparseMatrix(self._storage, kind, is_transposed)
        storage = self._storage.copy()
        storage.shares_with(self._storage)
        return SparseMatrix(storage, kind, is_transposed)

    def __copy__(self) -> SparseMatrix:
        return self._sharing(self._kind, self._is_transposed)

    def __deepcopy__(self, memo: Any) -> SparseMatrix:
        return self.copy()

    def transpose(self, axes: Any = None, copy: bool = False) -> SparseMatrix:
        if axes not in (None, (1, 0)):
            raise InputError("A sparse matrix can only swap its two axes.")
        if self.ndim == 1:
            return self.copy() if copy else self
        kind = self._kind._replace(format=_TRANSPOSED.get(self.format, self.format))
        if copy or self.format in ("dia", "dok", "lil"):
            return SparseMatrix(self._storage.copy(), kind, not self._is_transposed)
        return self._sharing(kind, not self._is_transposed)

    T = property(transpose)

    def getH(self) -> Any:
        return self.transpose().conjugate()

    def toarray(self, order: Any = None) -> Any:
        dense = algebra.to_dense(self._storage.entries())
        dense = dense[0] if self.ndim == 1 else dense.T if self._is_transposed else dense
        return algebra.in_order(dense, (order or self._kind.dense_order).upper())

    def todense(self, order: Any = None) -> Any:
        return self.toarray(order) if self._kind.is_array else as_matrix(self.toarray(order))

    def reshape(self, *shape: Any, order: str = "C", copy: bool = False) -> SparseMatrix:
        reshape = methodcaller("reshape", *shape, order=order)
        entries, kind = moved("reshape", (shape, order), reshape, self._part())
        if entries.shape[-kind.ndim :] == self.shape:
            return self.copy() if copy else self
        kind = kind._replace(format="lil") if self.format == "lil" and kind.ndim == 2 else kind
        matrix = matrix_of(entries, kind, Layout(reshape, self._snapshot()))
        if not copy and self.format in (*LISTED, "bsr"):
            matrix._storage.shares_with(self._storage)
        return matrix

    def sum_duplicates(self) -> None:
        self._summed()

    def sort_indices(self) -> None:
        if self._storage.layout.may_repeat:
            self._storage.sort_in_place(self._after("sort_indices"))
        else:
            self.sum_duplicates()

    def sorted_indices(self) -> SparseMatrix:
        matrix = self.copy()
        matrix.sort_indices()
        return matrix

    def eliminate_zeros(self) -> None:
        """Only what `.data` and the indices list changes: a zero may be none at another point."""
        if self.format in (*LISTED, "bsr"):
            storage, layout = self._storage, self._after("eliminate_zeros")
            layout.is_canonical = storage.layout.is_canonical
            layout.is_unknown |= storage.has_unknown_parts()
            self._rearrange(layout.decided_by(storage.stored_values()))

    def prune(self) -> None:
        """A taped matrix has no spare room to free."""


def matrix_of(entries: Entries, kind: Kind, layout: Layout | None = None) -> SparseMatrix:
    """A taped matrix of these entries. Without a layout, it lists those that are not zero."""
    return SparseMatrix(Storage(entries, layout or nonzeros(entries, kind)), kind)
