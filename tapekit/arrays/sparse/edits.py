"""Assignments to a matrix. They wait until it is used, so a loop of them is one operation."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from tapekit.arrays.array import is_taped
from tapekit.arrays.origins import as_taped
from tapekit.arrays.recording import data_of, note_constants
from tapekit.arrays.sparse.algebra import picked
from tapekit.arrays.sparse.entries import Entries, assembled
from tapekit.ir.types import Value
from tapekit.ops.sparse_entries import Assemble, Terms
from tapekit.ops.sparse_sharing import frozen

_ZERO = 0, 0


class Edits:
    def __init__(self, base: Entries) -> None:
        self.base = base
        self._sources: list[Any] = [np.zeros(1)]
        """The vectors that were assigned, and taped scalars."""
        self._written: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
        """By row and column: which source, and which entry of it."""

    def write(self, rows: Value, columns: Value, values: Any) -> None:
        """`A[rows, columns] = values`, for vectors. `values` may have one entry, for all."""
        places = np.arange(len(rows)) % max(values.size, 1)
        if is_taped(values := as_taped(values)):
            if values.ndim or values._parent is not None:  # A later write could reach it.
                values = np.reshape(values, -1, copy=True)
            needed = np.ones(len(rows), bool)
        else:
            note_constants([values])
            values = 1.0 * np.array(data_of(values), ndmin=1)
            needed = (values[places] != 0) | (self.base.pattern.find(rows, columns) >= 0)
        source = len(self._sources)
        self._sources.append(values)
        for row, column, place, is_needed in zip(
            rows.tolist(), columns.tolist(), places.tolist(), needed.tolist()
        ):
            if is_needed or column in self._written.get(row, ()):
                self._written[row][column] = source, place

    def clear(self, rows: Value, columns: Value) -> None:
        """Set the block of these rows and columns to zero, at a cost that follows its entries."""
        pattern = self.base.pattern
        chosen = np.zeros(pattern.shape[1], bool)
        chosen[columns] = True
        found = pattern.in_block(rows, columns)
        edited = np.fromiter(self._written, np.intp) if len(rows) > len(self._written) else rows
        for row in (edited if edited is rows else edited[np.isin(edited, rows)]).tolist():
            for column in self._written.get(row, ()):
                if chosen[column]:
                    self._written[row][column] = _ZERO
        for row, column in zip(pattern.rows[found].tolist(), pattern.indices[found].tolist()):
            self._written[row][column] = _ZERO

    def read(self, row: int, column: int) -> Any:
        if column not in self._written.get(row, ()):
            return picked(self.base, np.intp(row), np.intp(column))
        source, place = self._written[row][column]
        values = self._sources[source]
        return values[place] if values.ndim else values

    def read_many(self, rows: Value, columns: Value) -> tuple[Value, Any]:
        """Which of these places have entries, and their values in that order."""
        stored = self.base.pattern.find(rows, columns).tolist()
        groups: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for i, (row, column) in enumerate(zip(rows.tolist(), columns.tolist())):
            source, place = self._written.get(row, {}).get(column, (-1, stored[i]))
            if place >= 0:
                groups[source].append((i, place))
        found, values = [np.empty(0, np.intp)], [np.empty(0, self.base.data.dtype)]
        for source, pairs in groups.items():
            chosen, places = np.array(pairs).T
            found.append(chosen)
            given = self.base.data if source < 0 else self._sources[source]
            values.append(given[places] if given.ndim else np.broadcast_to(given, places.shape))
        return np.concatenate(found), np.concatenate(values)

    def applied(self) -> Entries:
        base, pattern = self.base, self.base.pattern
        written = [
            (row, column, *origin)
            for row, origins in self._written.items()
            for column, origin in origins.items()
        ]
        table = np.array(written, np.intp).reshape(-1, 4)
        rows, columns, sources, places = table.T
        values, starts = self._joined()
        places = starts[sources] + places

        def build() -> Assemble:
            replaced = pattern.find(rows, columns)
            kept = np.delete(np.arange(pattern.nnz), replaced[replaced >= 0])
            old = Terms(pattern.rows[kept], pattern.indices[kept], kept, pattern.nnz)
            return Assemble("assign", base.shape, [old, Terms(rows, columns, places, len(values))])

        key = "assign", pattern, frozen(table[:, :2]), frozen(places), len(values)
        return assembled(key, build, base.data, values)

    def _joined(self) -> tuple[Any, Value]:
        """All sources as one vector, and where in it each source starts."""
        constants, vectors, scalars = groups = list[int](), list[int](), list[int]()
        for i, source in enumerate(self._sources):
            (constants if not is_taped(source) else vectors if source.ndim else scalars).append(i)
        order = [i for group in groups for i in group]
        lengths = np.array([self._sources[i].size for i in order])
        starts = np.zeros(len(self._sources), np.intp)
        starts[order] = np.cumsum(lengths) - lengths
        parts = [np.concatenate([self._sources[i] for i in constants])]
        parts += [self._sources[i] for i in vectors]
        parts += [np.stack([self._sources[i] for i in scalars])] if scalars else []
        return np.concatenate(parts), starts
