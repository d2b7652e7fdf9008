"""A taped matrix's entries: its arrays of data and indices, indexing, and assignment."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from tapekit.arrays.array import Array, is_taped, read_only
from tapekit.arrays.lifting import array, lift
from tapekit.arrays.matrices import as_matrix
from tapekit.arrays.recording import data_of
from tapekit.arrays.sparse import indexing
from tapekit.arrays.sparse.base import MatrixBase
from tapekit.arrays.sparse.deferred import Indices, Reading, is_listed_by
from tapekit.arrays.sparse.layout import Layout, guard_zeros, nonzeros, seen_as, unknown_parts
from tapekit.arrays.sparse.operands import is_sparse, part_of, snapshot_of
from tapekit.arrays.sparse.rearranging import Kind
from tapekit.arrays.sparse.storage import Storage
from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.types import Value


def _fixed(read: Callable[[Any], Any]) -> Any:
    """A property for an index array. Only equal indices may be assigned, as in another type."""

    def write(self: Any, indices: Any) -> None:
        if not np.array_equal(np.asarray(indices), np.asarray(read(self))):
            raise UnsupportedError(
                "The indices of a taped matrix cannot be replaced. Make a new matrix of A.data and "
                "the new indices, or use A.reshape."
            )

    return property(read, write)


def _index_array(name: str, *formats: str) -> Any:
    return _fixed(lambda self: self._indices(name, *formats))


class Access(MatrixBase):
    @property
    def data(self) -> Array:
        if self.format in ("lil", "dok"):
            raise AttributeError  # `__getattr__` then gives the remedy.
        return self._storage.data()

    @data.setter
    def data(self, values: Any) -> None:
        if self.format in ("lil", "dok"):
            raise UnsupportedError(f"Convert a taped {self._kind.name} with tocsr() to set .data.")
        storage, values = self._storage, lift(values)
        if is_listed_by(values, storage.layout):
            if values._origin is not storage:
                self._storage = values._origin
            return
        old = storage.triplets().data
        if values.shape != old.shape:
            raise InputError(f"This matrix stores {old.size} entries, not {values.shape}.")
        if values is not old:
            values = values if is_taped(values) and values.dtype.kind in "fc" else array(values)
            self._storage = storage.with_data(values)

    def _indices(self, name: str, *formats: str) -> Any:
        if self.format not in formats:
            raise AttributeError
        layout = self._storage.layout
        read = partial(_read_indices, layout, name, self._kind, self._is_transposed)
        if layout.is_settled() and (self._storage.has_triplets or not layout.may_repeat):
            return read()
        is_of_rows = name == "row" or (name, self.format) in (("indptr", "csr"), ("indices", "csc"))
        axis = int(is_of_rows == self._is_transposed)
        on_pattern = None if name == "indptr" else attrgetter("columns" if axis else "rows")
        return Indices(Reading(layout, read, on_pattern, name, axis))

    row, col = _index_array("row", "coo"), _index_array("col", "coo")
    indices, indptr = _index_array("indices", "csr", "csc"), _index_array("indptr", "csr", "csc")
    coords = _fixed(lambda self: (self.row, self.col)[-self.ndim :])

    def nonzero(self) -> tuple[Value, ...]:
        if self._storage.has_unknown_parts():
            raise unknown_parts()
        self._storage.layout.settled()
        guard_zeros(self._storage.stored_values())
        places: tuple[Value, ...] = self.value.nonzero()
        return places

    def count_nonzero(self, axis: int | None = None) -> Any:
        entries = self._summed()._part().entries
        kind = self._kind._replace(format="csr")
        return nonzeros(entries, kind).counted(methodcaller("count_nonzero", axis))

    def getnnz(self, axis: int | None = None) -> Any:
        kind, turn = self._kind, self._is_transposed
        return self._storage.layout.counted(lambda a: seen_as(a, kind, turn)._getnnz(axis))

    def _as_row(self) -> Any:
        return self._like(self._storage, self._kind._replace(ndim=2))

    def __getitem__(self, index: Any) -> Any:
        if self.ndim == 1:
            return self._as_row()[0, index]
        found = indexing.get(self, index)
        if type(found) is tuple:
            (entries, kind), layout = found
            return self._like(Storage(entries, layout), kind)
        return found if self._kind.is_array or not found.ndim else as_matrix(found[None])

    def __setitem__(self, index: Any, source: Any) -> None:
        lifted = part_of(source) if is_sparse(source) else lift(source)

        def note(pair: Any, values: Any) -> None:
            if values is None and self.format in ("lil", "dok"):  # These take no zeros from it.
                values = nonzeros(lifted.entries, lifted.kind._replace(format="coo"))
            elif values is None:
                values = snapshot_of(source, lifted.entries)
            self._note(_assigned, pair, values)

        if self.ndim == 1:
            indexing.assign(self._as_row(), (0, index), lifted, note)
        else:
            indexing.assign(self, index, lifted, note)

    def _note(self, change: Any, *operands: Any) -> None:
        """Before an assignment, tell the layout that SciPy would do `change(matrix, *operands)`."""
        storage = self._storage
        for other in self._relatives():
            other._layout_when_shared = other._layout_when_shared or storage.layout
        view = self._kind._replace(ndim=2), self._is_transposed
        is_compressed = self.format in ("csr", "csc")
        storage.note((_changed_in, change, *view, *operands), drops_zeros=not is_compressed)
        if not is_compressed:
            storage.part_from_data()

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.shape[0]))

    def getrow(self, i: int) -> Any:
        return self[[i], :].asformat("lil" if self.format == "lil" else "csr")

    def getcol(self, j: int) -> Any:
        return self[:, [j]].asformat("csc" if self.format == "csc" else "csr")

    def setdiag(self, values: Any, k: int = 0) -> None:
        if not -self.shape[0] < k < self.shape[1]:
            raise InputError("k exceeds array dimensions")
        values, (rows, columns) = lift(values), indexing.diagonal_places(self.shape, k)
        if values.ndim:
            values = values[: len(rows)]
            rows, columns = rows[: len(values)], columns[: len(values)]
        plain = np.array(data_of(values))
        indexing.assign(
            self, (rows, columns), values, lambda *_: self._note(_with_diagonal, plain, k)
        )


def _read_indices(layout: Layout, name: str, kind: Kind, is_transposed: bool) -> Value:
    plain = layout.settled()
    if plain.format == "coo" == kind.format:
        return read_only(plain.col if (name == "col") != is_transposed else plain.row)
    if (plain.T if is_transposed else plain).format != kind.format:
        raise UnsupportedError(
            f"SciPy would hold this matrix in the format {plain.format}. To read its indices, pass "
            f"format={kind.format!r} where it is made, or convert it to another format."
        )
    return read_only(getattr(plain, name))


def _changed_in(stored: Any, change: Any, kind: Kind, is_transposed: bool, *operands: Any) -> Any:
    matrix = change(seen_as(stored, kind, is_transposed), *operands)
    return matrix.T if is_transposed else matrix


def _assigned(matrix: Any, pair: Any, values: Any) -> Any:
    target = matrix if Kind.of(matrix).is_indexed else matrix.tocsr()
    target[indexing.plain_index(pair)] = abs(values) if values.dtype.kind == "c" else values
    return target.asformat(matrix.format)


def _with_diagonal(matrix: Any, values: Value, k: int) -> Any:
    matrix.setdiag(abs(values), k)
    return matrix
