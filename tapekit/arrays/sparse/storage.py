"""What a taped matrix holds. Users may change it: through `.data`, and by assignment."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
from pyadjoint import annotate_tape, continue_annotation, set_working_tape, stop_annotating

from tapekit.arrays.array import Array, root_of, wrap
from tapekit.arrays.sparse.algebra import picked, with_dense
from tapekit.arrays.sparse.edits import Edits
from tapekit.arrays.sparse.entries import Entries, of_triplets, recording_of
from tapekit.arrays.sparse.layout import Layout, places_of
from tapekit.arrays.variable import Flaw, read_only
from tapekit.ops.base import Value
from tapekit.ops.sparse_pattern import Pattern
from tapekit.ops.sparse_sharing import frozen
from tapekit.tape.working import working_tape

_ALWAYS = object()
_TAKEN_LATE = Flaw(
    "is the .data of a matrix that had already been used, and those uses do not read it. Take "
    "A.data before A is used, or make a control of what A is built from."
)


class Triplets:
    """Entries in the order that the user sees. They may repeat, and `data` may be written into."""

    def __init__(self, shape: tuple[int, int], rows: Value, columns: Value, data: Array) -> None:
        self.shape, self.data = shape, data
        self._indices = frozen(rows), frozen(columns)
        self.rows, self.columns = (indices.array for indices in self._indices)

    @cached_property
    def starts(self) -> list[Value]:
        """Where each row starts, and each column: None unless the entries are sorted so."""
        return [
            read_only(np.searchsorted(indices, np.arange(length + 1)))
            if (indices[1:] >= indices[:-1]).all()
            else None
            for indices, length in zip((self.rows, self.columns), self.shape)
        ]

    @cached_property
    def places(self) -> tuple[Pattern, Value] | None:
        """The pattern, and where in `data` each of its entries is: None if any repeats."""
        pattern, positions = Pattern.of_triplets(self.shape, self.rows, self.columns)
        return (pattern, np.argsort(positions)) if pattern.nnz == len(positions) else None


class Storage:
    """A matrix shares its storage with its transpose, as in SciPy."""

    def __init__(
        self, entries: Entries, layout: Layout | None = None, triplets: Triplets | None = None
    ) -> None:
        self.shape = entries.shape
        self._entries, self._layout, self._triplets = entries, layout, triplets
        self._version = 0 if triplets is None else root_of(triplets.data)._version
        self._valid_in: Any = _ALWAYS
        self._is_used = False
        self._edits: Edits | None = None
        self._editing_tape: Any = None

    @staticmethod
    def sharing(shape: tuple[int, int], rows: Value, columns: Value, data: Array) -> Storage:
        """It follows later writes into `data`."""
        entries = of_triplets(shape, rows, columns, data)
        return Storage(entries, triplets=Triplets(shape, rows, columns, data))

    @property
    def layout(self) -> Layout | None:
        """For a matrix that is to list its entries as this one does."""
        if self._triplets is None:
            return self._layout
        places = self._triplets.rows, self._triplets.columns
        return lambda: places

    def entries(self) -> Entries:
        """The matrix as it is now."""
        entries, self._is_used = self._current(), True
        return entries

    def _apply_edits(self) -> None:
        if self._edits is not None:
            with _recording_on(self._editing_tape):
                self._replace(self._edits.applied())

    def _current(self) -> Entries:
        self._apply_edits()
        if (given := self._triplets) is not None:
            version, now = root_of(given.data)._version, recording_of(given.data)
            if version != self._version or self._valid_in not in (_ALWAYS, now):
                self._entries = of_triplets(self.shape, given.rows, given.columns, given.data)
                self._version, self._valid_in = version, now
        return self._entries

    def triplets(self, by_columns: bool | None) -> Triplets:
        """Sorted by columns, by rows, or with None in any order."""
        self._apply_edits()
        old = self._triplets
        if old is not None and (by_columns is None or old.starts[by_columns] is not None):
            return old
        with self._staying_connected():
            entries = self._current()
            places = places_of(entries.pattern, self._layout, bool(by_columns))
            data = picked(entries, *places)
            data = data if isinstance(data, Array) else wrap(data)
        self._layout, self._triplets = None, Triplets(self.shape, *places, data)
        self._version = -1  # From now on the matrix reads `data`, which may become a control.
        if self._is_used and data._variable is not None:
            data._variable.flaw = _TAKEN_LATE
        return self._triplets

    def _staying_connected(self) -> AbstractContextManager[None]:
        """Looking at a matrix while recording is off must not cut it from its tape."""
        data = (self._triplets or self._entries).data
        own = root_of(data)._tape if isinstance(data, Array) else None
        return _recording_on(working_tape() if annotate_tape() else own)

    def scale(self, function: np.ufunc, scalar: Any) -> None:
        self._apply_edits()
        if self._triplets is None:
            self._replace(with_dense(self._entries, function, scalar))
        else:
            function(self._triplets.data, scalar, out=self._triplets.data)

    def _replace(self, entries: Entries) -> None:
        """While the pattern stays, a `.data` that the user holds follows the matrix."""
        old = self._triplets
        self._triplets, self._edits = None, None
        is_alike = entries.pattern is self._entries.pattern and entries.data.dtype == self.dtype
        if old is not None and is_alike and len(old.rows) == entries.pattern.nnz:
            old.data[:] = entries.data[entries.pattern.find(old.rows, old.columns)]
            self._triplets, self._version = old, -1
        self._entries, self._valid_in = entries, _ALWAYS

    def copy(self, keep_order: bool = True, by_columns: bool = False) -> Storage:
        """With `keep_order`, its `.data` is laid out as this one's is, or would be."""
        entries = self.entries()
        if keep_order and self._triplets is not None:
            given = self._triplets
            return Storage.sharing(self.shape, given.rows, given.columns, given.data.copy())
        if not (annotate_tape() or entries.is_constant):
            entries = entries.with_data(np.copy(entries.data))
        layout = self._layout if keep_order else None
        if by_columns and layout is None:
            layout = partial(places_of, entries.pattern, None, True)
        return Storage(entries, layout)

    def make_canonical(self) -> None:
        """Sort `.data`, and sum its repeated entries."""
        with self._staying_connected():
            entries, triplets = self._current(), self._triplets
        self._layout = None
        if triplets is not None:
            positions = entries.pattern.find(triplets.rows, triplets.columns)
            if not np.array_equal(positions, np.arange(entries.pattern.nnz)):
                self._triplets = None

    def count(self) -> int:
        self._apply_edits()
        if self._triplets is not None:
            return len(self._triplets.rows)
        if self._layout is None:
            return self._entries.pattern.nnz
        return len(places_of(self._entries.pattern, self._layout, False)[0])

    @property
    def dtype(self) -> Any:
        return self._entries.data.dtype

    @property
    def pending(self) -> Edits | None:
        """The assignments that wait, if what is going on now may read them."""
        return self._edits if self._editing_tape is _tape_now() else None

    def write(self, rows: Value, columns: Value, values: Any) -> None:
        """`A[rows, columns] = values`. Once `.data` is out, stored entries are written there."""
        if (given := self._triplets) is not None and given.places is not None:
            pattern, places = given.places
            if ((found := pattern.find(rows, columns)) >= 0).all():
                given.data[places[found]] = values
                return
        with self.editing() as edits:
            edits.write(rows, columns, values)

    def clear(self, rows: Value, columns: Value) -> None:
        """Set the block of these rows and columns to zero."""
        if (given := self._triplets) is not None and given.places is not None:
            pattern, places = given.places
            given.data[places[pattern.in_block(rows, columns)]] = 0.0
            return
        with self.editing() as edits:
            edits.clear(rows, columns)

    @contextmanager
    def editing(self) -> Iterator[Edits]:
        edits = self.pending or Edits(self.entries())
        self._edits, self._editing_tape = edits, _tape_now()
        yield edits
        if self._triplets is not None:
            self.entries()


def _tape_now() -> Any:
    return working_tape() if annotate_tape() else None


@contextmanager
def _recording_on(tape: Any) -> Iterator[None]:
    """Record on `tape`, or with None not at all."""
    with stop_annotating():
        if tape is None:
            yield
        else:
            with set_working_tape(tape):
                continue_annotation()
                yield
