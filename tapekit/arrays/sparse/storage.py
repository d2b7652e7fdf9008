"""What a taped matrix holds. Users may change it: through `.data`, and by assignment."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any
from weakref import ref

import numpy as np
from pyadjoint import annotate_tape, continue_annotation, set_working_tape, stop_annotating

from tapekit.arrays.array import Array, Flaw, root_of, wrap
from tapekit.arrays.recording import data_of
from tapekit.arrays.sparse.algebra import picked
from tapekit.arrays.sparse.deferred import Data
from tapekit.arrays.sparse.edits import Edits
from tapekit.arrays.sparse.entries import Entries, entries_from, of_triplets, recording_of
from tapekit.arrays.sparse.layout import Layout, changed, filled, places_of, unknown_parts
from tapekit.arrays.sparse.sharing import Member, Sharing
from tapekit.errors import UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.sparse_pattern import Pattern, with_data
from tapekit.ops.sparse_sharing import frozen
from tapekit.tape.working import working_tape

LISTED = "csr", "csc", "coo"
"""The formats whose `.data` is a vector of the stored entries."""
_ALWAYS = object()
_TAKEN_LATE = Flaw(
    "is the .data of a matrix that had already been used, and those uses do not read it. Make "
    "the control before A is used, or make a control of what A is built from."
)


class Triplets:
    """Entries in the order that the user sees. They may repeat, and `data` may be written into."""

    def __init__(self, shape: tuple[int, int], rows: Value, columns: Value, data: Array) -> None:
        self.shape, self.data = shape, data
        self._indices = frozen(rows), frozen(columns)
        self.rows, self.columns = (indices.array for indices in self._indices)

    @cached_property
    def places(self) -> tuple[Pattern, Value] | None:
        """The pattern, and where in `data` each of its entries is: None if any repeats."""
        pattern, positions = Pattern.of_triplets(self.shape, self.rows, self.columns)
        return (pattern, np.argsort(positions)) if pattern.nnz == len(positions) else None


class Storage:
    """A matrix shares its storage with its transpose, as in SciPy."""

    _sharing: Member | None = None
    _deferred: Any = None
    """A weak reference to its `.data`, while that is not settled."""

    def __init__(self, entries: Entries, layout: Layout, triplets: Triplets | None = None) -> None:
        self.shape = entries.shape
        self.holders: list[Any] = []
        """Weak references to its matrices."""
        self._entries, self._layout, self._triplets = entries, layout, triplets
        self._changes: list[tuple[Any, ...]] = []
        self._drops_zeros = False
        self._version = 0 if triplets is None else root_of(triplets.data)._version
        self._valid_in: Any = _ALWAYS
        self._is_used = False
        self._edits: Edits | None = None
        self._editing_tape: Any = None

    @staticmethod
    def of_triplets(given: Triplets, layout: Layout) -> Storage:
        """It follows later writes into their data."""
        entries = of_triplets(given.shape, given.rows, given.columns, given.data)
        layout.may_repeat = entries.pattern.nnz < len(given.rows)
        return Storage(entries, layout, given)

    # The matrix as it is now

    def entries(self) -> Entries:
        entries, self._is_used = self._current(), True
        return entries

    def _check_sharing(self) -> None:
        if self._sharing is not None:
            self._sharing.check()

    def _apply_edits(self) -> None:
        if self._edits is not None:
            with _recording_on(self._editing_tape):
                self._replace(self._edits.applied())

    def _current(self) -> Entries:
        self._check_sharing()
        self._apply_edits()
        if (given := self._triplets) is not None:
            version, now = root_of(given.data)._version, recording_of(given.data)
            if version != self._version or self._valid_in not in (_ALWAYS, now):
                self._entries = of_triplets(self.shape, given.rows, given.columns, given.data)
                self._version, self._valid_in = version, now
        return self._entries

    @property
    def pattern(self) -> Pattern:
        return self._current().pattern

    @property
    def values(self) -> Any:
        """One for each entry of the pattern."""
        return self._current().data

    @property
    def dtype(self) -> Any:
        return self._entries.data.dtype

    @property
    def pending(self) -> Edits | None:
        """The assignments that are not applied yet, if the working tape has made them."""
        self._check_sharing()
        return self._edits if self._editing_tape is _tape_now() else None

    # The matrix as SciPy would store it

    @property
    def layout(self) -> Layout:
        if self._changes:
            self._layout, self._changes = changed(self._layout, self._changes), []
            if self._drops_zeros:
                self._layout.is_canonical = False
                self._layout.decided_by(self._current().data)
        return self._layout

    def layout_between_edits(self, select: Callable[[Any], Any], block: Entries) -> Layout:
        """The layout of a block of the matrix, at a cost that does not grow with the edits."""
        old, changes, count = self._entries, self._changes, len(self._changes)
        base = Layout(filled, self._layout, old.pattern, data_of(old.data))
        layout = Layout(lambda: select(changed(base, changes[:count]).plain()))
        layout.deciders |= base.deciders
        return layout.decided_by(block.data)

    def snapshot(self) -> Layout:
        """Its layout, with the values that it has now."""
        self._check_sharing()
        layout = self.layout
        if self._triplets is not None:
            return Layout(with_data, layout, np.array(data_of(self._triplets.data)))
        entries = self._current()
        return Layout(filled, layout, entries.pattern, data_of(entries.data))

    def plain(self) -> Any:
        return self.snapshot().plain()

    def stored_values(self) -> Any:
        """A vector that is zero where a stored entry is, and that no later write reaches."""
        if self._triplets is not None:
            return np.copy(self._triplets.data)
        return self.values

    def has_unknown_parts(self) -> bool:
        """Unless they are the user's own triplets, repeated entries are known only by their sum."""
        if self._triplets is not None or not self.layout.may_repeat:
            return False
        plain = self.layout.plain()
        return bool(Pattern.of_triplets(self.shape, *places_of(plain))[0].nnz < plain.nnz)

    @property
    def has_triplets(self) -> bool:
        return self._triplets is not None

    def data(self) -> Array:
        self._check_sharing()
        if self._triplets is not None:
            return self._triplets.data
        data: Array | None = self._deferred and self._deferred()
        if data is None:
            layout = self.layout
            if not (layout.deciders or layout.may_repeat) and layout.plain().format in LISTED:
                return self.triplets().data
            self._deferred = ref(data := Data(self))
        return data

    def triplets(self) -> Triplets:
        """Settle `.data`. From now on the matrix reads that array, which may become a control."""
        self._apply_edits()
        if self._triplets is not None:
            return self._triplets
        if (format := self.layout.plain().format) not in LISTED:
            raise UnsupportedError(
                f"The .data of a taped matrix in the format {format} can be scaled, and not read. "
                f"Convert the matrix with tocsr() or tocoo(), or read it with diagonal(k)."
            )
        if self.has_unknown_parts():
            raise unknown_parts()
        with self._staying_connected():
            places = places_of(self.layout.settled())
            data = picked(self._current(), *places)
            data = data if isinstance(data, Array) else wrap(data)
        if self._is_used and data._variable is not None:
            data._variable.flaw = _TAKEN_LATE
        if (deferred := self._deferred and self._deferred()) is not None:
            deferred._become(data)
            data = deferred
        self._deferred, self._triplets, self._version = (
            None,
            Triplets(self.shape, *places, data),
            -1,
        )
        if self._sharing is not None:
            self._sharing.sharing.watch(data, self._sharing)
        return self._triplets

    def _staying_connected(self) -> AbstractContextManager[None]:
        """Looking at a matrix while recording is off must not cut it from its tape."""
        data = (self._triplets or self._entries).data
        own = root_of(data)._tape if isinstance(data, Array) else None
        return _recording_on(working_tape() if annotate_tape() else own)

    # Other storages

    def mapped(self, function: Callable[[Any], Any], is_linear: bool = True) -> Storage:
        """With a function of each entry that leaves zeros so."""
        entries = self._current()
        if is_linear and (given := self._triplets) is not None and self.layout.may_repeat:
            return self.with_data(function(given.data))
        return Storage(entries_from(entries.pattern, function(entries.data)), self.layout)

    def with_data(self, data: Array) -> Storage:
        given = self.triplets()
        return Storage.of_triplets(
            Triplets(self.shape, given.rows, given.columns, data), self.layout
        )

    def copy(self, layout: Layout | None = None) -> Storage:
        entries = self.entries()
        if layout is None and self._triplets is not None:
            return self.with_data(self._triplets.data.copy())
        if not (annotate_tape() or entries.is_constant):
            entries = entries.with_data(np.copy(entries.data))
        return Storage(entries, layout or self.layout)

    def as_coo(self, layout: Layout) -> Storage:
        """A copy of a compressed matrix, whose `.data` has the same order."""
        storage = self.copy()
        storage._layout = layout
        return storage

    def shares_with(self, other: Storage | Array) -> None:
        """In SciPy this new storage would see the writes into `other`, and `other` its writes."""
        if isinstance(other, Array):
            self._join(Sharing()).watch(other)
        else:
            self._join(other._sharing.sharing if other._sharing else other._join(Sharing()))

    def _join(self, sharing: Sharing) -> Sharing:
        self._sharing = Member(sharing)
        if self._triplets is not None:
            sharing.watch(self._triplets.data, self._sharing)
        return sharing

    # Changes

    def _settle_held_data(self) -> None:
        """A `.data` that the user holds lists the entries from before a change."""
        if self._deferred is not None and self._deferred() is not None:
            self.triplets()

    def note(self, change: tuple[Any, ...], drops_zeros: bool) -> None:
        """Before an assignment: how SciPy would make it. See `layout.changed`."""
        self._settle_held_data()
        self._changes.append(change)
        self._drops_zeros = drops_zeros

    def rearrange(self, layout: Layout) -> None:
        """The same matrix, stored otherwise. A `.data` that the user holds no longer follows."""
        self._settle_held_data()
        with self._staying_connected():
            self._current()
        self._layout, self._triplets = layout, None

    def sort_in_place(self, layout: Layout) -> None:
        """As `rearrange`, but a `.data` follows, unless entries that repeat are summed."""
        self._settle_held_data()
        old = self._triplets
        if old is None or old.places is None:
            self.rearrange(layout)
            return
        rows, columns = places_of(layout.plain())
        order = old.places[1][old.places[0].find(rows, columns)]
        if (order != np.arange(len(order))).any():
            with self._staying_connected():
                old.data[:] = old.data[order]
            self._triplets = Triplets(self.shape, rows, columns, old.data)
        self._layout = layout

    def map_in_place(self, function: Callable[[Any], Any]) -> None:
        self._wrote()
        if self._triplets is None:
            entries = self._current()
            self._layout = self.layout  # The zeros that were assigned are those from before.
            self._replace(entries_from(entries.pattern, function(entries.data)))
        else:
            self._triplets.data[:] = function(self._triplets.data)

    def _wrote(self) -> None:
        if self._sharing is not None:
            self._sharing.sharing.note_write(self._sharing)

    def _replace(self, entries: Entries) -> None:
        self._entries, self._valid_in, self._triplets, self._edits = entries, _ALWAYS, None, None

    def write(self, rows: Value, columns: Value, values: Any) -> None:
        """`A[rows, columns] = values`. Once `.data` is out, stored entries are written there."""
        if (given := self._triplets) is not None and given.places is not None:
            pattern, places = given.places
            is_stored = (found := pattern.find(rows, columns)) >= 0
            if is_stored.all():
                given.data[places[found]] = values
                return
            if is_stored.any():
                given.data[places[found[is_stored]]] = values[is_stored] if values.ndim else values
        with self.editing() as edits:
            edits.write(rows, columns, values)

    def clear_stored(self, rows: Value, columns: Value) -> int:
        """Set the block of these rows and columns to zero. Gives how many entries of it `.data`
        lists."""
        if (given := self._triplets) is not None and given.places is not None:
            pattern, places = given.places
            given.data[found := places[pattern.in_block(rows, columns)]] = 0.0
            return len(found)
        with self.editing() as edits:
            edits.clear(rows, columns)
        return 0

    def clear(self, rows: Value, columns: Value) -> None:
        """`A[block] = 0`, for which SciPy stores all of the block."""
        if self.clear_stored(rows, columns) < len(rows) * len(columns):
            self.part_from_data()

    def part_from_data(self) -> None:
        """Stop following the `.data` that the user holds, as SciPy does when it gets new arrays."""
        if self._triplets is not None:
            self._replace(self._current())

    @contextmanager
    def editing(self) -> Iterator[Edits]:
        edits = self.pending or Edits(self.entries())
        self._edits, self._editing_tape, self._triplets = edits, _tape_now(), None
        self._wrote()
        yield edits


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
