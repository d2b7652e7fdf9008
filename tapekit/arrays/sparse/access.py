"""A taped matrix's entries: its arrays of data and indices, indexing, and assignment."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.lifting import array, lift
from tapekit.arrays.matrices import as_matrix
from tapekit.arrays.sparse import indexing
from tapekit.arrays.sparse.base import MatrixBase
from tapekit.arrays.sparse.moving import Part
from tapekit.arrays.sparse.operands import is_sparse, part_of
from tapekit.arrays.sparse.storage import Storage, Triplets
from tapekit.errors import InputError
from tapekit.ops.base import Value


class Access(MatrixBase):
    @property
    def _is_by_columns(self) -> bool:
        """Whether the storage's columns are the compressed axis."""
        return bool(self.format == "csc") != self._is_transposed

    def _triplets(self, *formats: str) -> Triplets:
        if self.format not in formats:
            raise AttributeError  # `__getattr__` then gives the remedy.
        return self._storage.triplets(None if self.format == "coo" else self._is_by_columns)

    def _coordinates(self, *formats: str) -> tuple[Value, Value]:
        triplets = self._triplets(*formats)
        return self._as_stored(triplets.rows, triplets.columns)

    @property
    def data(self) -> Array:
        return self._triplets("csr", "csc", "coo").data

    @data.setter
    def data(self, values: Any) -> None:
        old, values = self._triplets("csr", "csc", "coo"), lift(values)
        if values.shape != old.data.shape:
            raise InputError(f"This matrix stores {old.data.size} entries, not {values.shape}.")
        if values is not old.data:
            values = values if is_taped(values) and values.dtype.kind in "fc" else array(values)
            self._storage = Storage.sharing(old.shape, old.rows, old.columns, values)

    row = property(lambda self: self._coordinates("coo")[0])
    col = property(lambda self: self._coordinates("coo")[1])
    coords = property(lambda self: self._coordinates("coo")[-self.ndim :])
    indices = property(lambda self: self._coordinates("csr", "csc")[self.format == "csr"])
    indptr = property(lambda self: self._triplets("csr", "csc").starts[self._is_by_columns])

    def nonzero(self) -> tuple[Value, ...]:
        entries = self._part().entries
        stays = indexing.plain_indices(entries.data != 0)
        return (entries.pattern.rows[stays], entries.pattern.columns[stays])[-self.ndim :]

    def _count(self, places: tuple[Value, ...], axis: int | None) -> Any:
        if axis is None or self.ndim == 1:
            return len(places[0])
        return np.bincount(places[::-1][axis], minlength=self.shape[::-1][axis])

    def count_nonzero(self, axis: int | None = None) -> Any:
        return self._count(self.nonzero(), axis)

    def getnnz(self, axis: int | None = None) -> Any:
        if axis is None:
            return self._storage.count()
        pattern = self._part().entries.pattern
        return self._count((pattern.rows, pattern.columns), axis)

    def _as_row(self) -> Any:
        return self._like(self._storage, self._kind._replace(ndim=2))

    def __getitem__(self, index: Any) -> Any:
        if self.ndim == 1:
            return self._as_row()[0, index]
        found = indexing.get(self, index)
        if isinstance(found, Part):
            return self._like(Storage(found.entries), found.kind)
        return found if self._kind.is_array or not found.ndim else as_matrix(found[None])

    def __setitem__(self, index: Any, source: Any) -> None:
        if self.ndim == 1:
            self._as_row()[0, index] = source
        else:
            indexing.assign(self, index, part_of(source) if is_sparse(source) else lift(source))

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.shape[0]))

    def getrow(self, i: int) -> Any:
        return self[[i], :]

    def getcol(self, j: int) -> Any:
        return self[:, [j]]

    def setdiag(self, values: Any, k: int = 0) -> None:
        if not -self.shape[0] < k < self.shape[1]:
            raise InputError("k exceeds array dimensions")
        values, (rows, columns) = lift(values), indexing.diagonal_places(self.shape, k)
        if values.ndim:
            values = values[: len(rows)]
            rows, columns = rows[: len(values)], columns[: len(values)]
        self[rows, columns] = values
