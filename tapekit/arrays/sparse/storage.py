"""What a taped matrix holds. Users may change it: through `.data`, and by assignment."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from pyadjoint import annotate_tape, continue_annotation, set_working_tape, stop_annotating

from tapekit.arrays.array import Array, root_of, wrap
from tapekit.arrays.sparse.edits import Edits
from tapekit.arrays.sparse.entries import Entries, of_triplets, recording_of
from tapekit.arrays.variable import Flaw
from tapekit.ops.base import Value
from tapekit.ops.sparse_sharing import frozen
from tapekit.tape.working import working_tape

_ALWAYS = object()
_TAKEN_LATE = Flaw(
    "is the .data of a matrix that had already been used, and those uses do not read it. Take "
    "A.data before A is used, or make a control of what A is built from."
)


class Triplets(NamedTuple):
    """Entries in the order that the user sees. They may repeat, and `data` may be written into."""

    rows: Value
    columns: Value
    data: Array


class Storage:
    """A matrix shares its storage with its transpose, as in SciPy."""

    def __init__(self, entries: Entries, triplets: Triplets | None = None) -> None:
        self.shape = entries.shape
        self._entries, self._triplets = entries, triplets
        self._version = 0 if triplets is None else root_of(triplets.data)._version
        self._valid_in: Any = _ALWAYS
        self._is_used = False
        self._edits: Edits | None = None
        self._editing_tape: Any = None

    @staticmethod
    def sharing(shape: tuple[int, int], rows: Value, columns: Value, data: Array) -> Storage:
        """It follows later writes into `data`."""
        rows, columns = frozen(rows).array, frozen(columns).array
        return Storage(of_triplets(shape, rows, columns, data), Triplets(rows, columns, data))

    def entries(self) -> Entries:
        """The matrix as it is now."""
        entries, self._is_used = self._current(), True
        return entries

    def _current(self) -> Entries:
        if self._edits is not None:
            with _recording_on(self._editing_tape):
                edits, self._edits = self._edits, None
                self.replace(edits.applied())
        if self._triplets is not None:
            version, now = root_of(self._triplets.data)._version, recording_of(self._triplets.data)
            if version != self._version or self._valid_in not in (_ALWAYS, now):
                self._entries = of_triplets(self.shape, *self._triplets)
                self._version, self._valid_in = version, now
        return self._entries

    def triplets(self, by_columns: bool | None) -> Triplets:
        """Sorted by columns, by rows, or with None in any order."""
        entries = self._current()
        if self._triplets is not None:
            major = self._triplets[bool(by_columns)]
            if by_columns is None or (major[1:] >= major[:-1]).all():
                return self._triplets
        pattern = entries.pattern
        order = np.argsort(pattern.indices, kind="stable") if by_columns else np.arange(pattern.nnz)
        # Looking at the data while recording is off must not cut the matrix from its tape.
        with _recording_on(working_tape() if annotate_tape() else _tape_of(entries)):
            data = wrap(entries.data[order]) if entries.is_constant else entries.data[order]
        self._triplets = Triplets(pattern.rows[order], pattern.columns[order], data)
        self._version = -1  # From now on the matrix reads `data`, which may become a control.
        if self._is_used and data._variable is not None:
            data._variable.flaw = _TAKEN_LATE
        return self._triplets

    def replace(self, entries: Entries) -> None:
        """While the pattern stays, a `.data` that the user holds follows the matrix."""
        old = self._triplets
        self._triplets, self._edits = None, None
        is_alike = entries.pattern is self._entries.pattern and entries.data.dtype == self.dtype
        if old is not None and is_alike and len(old.rows) == entries.pattern.nnz:
            old.data[:] = entries.data[entries.pattern.find(old.rows, old.columns)]
            self._triplets, self._version = old, -1
        self._entries, self._valid_in = entries, _ALWAYS

    def copy(self, keep_order: bool = True) -> Storage:
        """With `keep_order`, its `.data` is laid out as this one's."""
        entries = self.entries()
        if keep_order and self._triplets is not None:
            rows, columns, data = self._triplets
            return Storage.sharing(self.shape, rows, columns, data.copy())
        if not (annotate_tape() or entries.is_constant):
            entries = entries.with_data(np.copy(entries.data))
        return Storage(entries)

    def make_canonical(self) -> None:
        """Sort `.data`, and sum its repeated entries."""
        entries, triplets = self._current(), self._triplets
        if triplets is not None:
            positions = entries.pattern.find(triplets.rows, triplets.columns)
            if not np.array_equal(positions, np.arange(entries.pattern.nnz)):
                self._triplets = None

    def count(self) -> int:
        pattern = self._current().pattern
        return pattern.nnz if self._triplets is None else len(self._triplets.rows)

    @property
    def dtype(self) -> Any:
        return self._entries.data.dtype

    @property
    def pending(self) -> Edits | None:
        """The assignments that wait, if what is going on now may read them."""
        return self._edits if self._editing_tape is _tape_now() else None

    @contextmanager
    def editing(self) -> Iterator[Edits]:
        edits = self.pending or Edits(self.entries())
        self._edits, self._editing_tape = edits, _tape_now()
        yield edits
        if self._triplets is not None:
            self.entries()


def _tape_now() -> Any:
    return working_tape() if annotate_tape() else None


def _tape_of(entries: Entries) -> Any:
    return None if entries.is_constant else entries.data._tape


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
