"""The taped sparse matrix, and its forms. One class stands for all of SciPy's: see `Kind`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tapekit.arrays.matrices import as_matrix
from tapekit.arrays.sparse import algebra
from tapekit.arrays.sparse.access import Access
from tapekit.arrays.sparse.arithmetic import Arithmetic
from tapekit.arrays.sparse.entries import Entries
from tapekit.arrays.sparse.layout import Layout
from tapekit.arrays.sparse.moving import Kind, moved
from tapekit.arrays.sparse.storage import Storage
from tapekit.errors import InputError, UnsupportedError

FORMATS = "bsr", "coo", "csc", "csr", "dia", "dok", "lil"
_TRANSPOSED = {"csr": "csc", "csc": "csr"}


def _conversion(format: str) -> Callable[..., SparseMatrix]:
    return lambda self, copy=False, blocksize=None: self.asformat(format, copy)


class SparseMatrix(Arithmetic, Access):
    """A sparse matrix with taped entries. Make one with `tapekit.scipy.sparse`."""

    def _like(self, storage: Storage, kind: Kind, is_transposed: bool = False) -> SparseMatrix:
        return SparseMatrix(storage, kind, is_transposed)

    def astype(self, dtype: Any, casting: str = "unsafe", copy: bool = True) -> Any:
        if np.dtype(dtype).kind not in "fc":
            raise UnsupportedError(f"Entries of {np.dtype(dtype)} have no derivative. Use A.value.")
        if np.dtype(dtype).kind == self.dtype.kind:
            return self.copy() if copy else self
        return self._mapped(lambda data: data.astype(complex if self.dtype.kind == "f" else float))

    def asfptype(self) -> SparseMatrix:
        return self

    def asformat(self, format: str | None, copy: bool = False) -> Any:
        if format in ("array", "dense"):
            return self.toarray() if format == "array" else self.todense()
        if format not in (None, *FORMATS):
            raise InputError(f"Format {format} is unknown.")
        if format in (None, self.format):
            return self.copy() if copy else self
        if format == "coo":
            storage = self._storage.copy(by_columns=self._is_by_columns)
        else:
            storage = self._storage.copy(keep_order=False)
        return SparseMatrix(storage, self._kind._replace(format=format), self._is_transposed)

    tobsr, tocoo, tocsc, tocsr, todia, todok, tolil = map(_conversion, FORMATS)

    def copy(self) -> SparseMatrix:
        return SparseMatrix(self._storage.copy(), self._kind, self._is_transposed)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> SparseMatrix:
        return self.copy()

    def transpose(self, axes: Any = None, copy: bool = False) -> SparseMatrix:
        if axes not in (None, (1, 0)):
            raise InputError("A sparse matrix can only swap its two axes.")
        is_shared = not copy and self.format in ("csr", "csc", "coo")
        storage = self._storage if is_shared else self._storage.copy()
        if self.ndim == 1:
            return SparseMatrix(storage, self._kind)
        kind = self._kind._replace(format=_TRANSPOSED.get(self.format, self.format))
        return SparseMatrix(storage, kind, not self._is_transposed)

    T = property(transpose)

    def getH(self) -> Any:
        return self.transpose().conjugate()

    def toarray(self, order: Any = None) -> Any:
        dense = algebra.to_dense(self._storage.entries())
        return dense[0] if self.ndim == 1 else dense.T if self._is_transposed else dense

    def todense(self, order: Any = None) -> Any:
        return self.toarray() if self._kind.is_array else as_matrix(self.toarray())

    def reshape(self, *shape: Any, order: str = "C", copy: bool = False) -> SparseMatrix:
        options = shape, order
        return matrix_of(
            *moved("reshape", options, lambda a: a.reshape(*shape, order=order), self._part())
        )

    def sum_duplicates(self) -> None:
        self._storage.make_canonical()

    sort_indices = sum_duplicates

    def sorted_indices(self) -> SparseMatrix:
        return SparseMatrix(self._storage.copy(keep_order=False), self._kind, self._is_transposed)

    def eliminate_zeros(self) -> None:
        """An entry that is zero here may not be at another point, so all stay."""

    prune = eliminate_zeros


def matrix_of(entries: Entries, kind: Kind, layout: Layout | None = None) -> SparseMatrix:
    return SparseMatrix(Storage(entries, layout), kind)
