"""A sparse matrix as a value that never changes: a pattern, and its data."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from pyadjoint import annotate_tape

from tapekit.arrays import origins
from tapekit.arrays.array import Array, wrap
from tapekit.arrays.lifting import working_type
from tapekit.arrays.recording import record
from tapekit.ops.sparse_entries import Assemble, Pairs, Terms
from tapekit.ops.sparse_pattern import Pattern, Size, split
from tapekit.ops.sparse_sharing import frozen, shared
from tapekit.tape.recorder import Recorder
from tapekit.tape.working import recorder_of, working_tape

T = TypeVar("T")


class Entries:
    """`data` is a taped `Array` that nobody writes into, or the ndarray of a constant."""

    def __init__(self, pattern: Pattern, data: Any) -> None:
        self.pattern, self.data = pattern, data
        self.is_constant = not isinstance(data, Array)
        self._derived: dict[Hashable, tuple[Any, Any]] = {}

    @property
    def shape(self) -> Size:
        return self.pattern.shape

    @property
    def key(self) -> Hashable:
        """What an operation on it may be cached by: the pattern, and a constant's values too."""
        return self if self.is_constant else self.pattern

    def terms(self) -> Terms:
        pattern = self.pattern
        return Terms(pattern.rows, pattern.indices, np.arange(pattern.nnz), pattern.nnz)

    def with_data(self, data: Any) -> Entries:
        return Entries(self.pattern, data)

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, recorded only once on the working tape.

        It is not for constants: the keys of `shared` hold those, and would keep that tape alive.
        """
        now = recording_of(self.data)
        key = key, now is None
        if key not in self._derived or self._derived[key][0] is not now:
            self._derived[key] = now, build()
        result: T = self._derived[key][1]
        return result

    def transposed(self) -> Entries:
        def build() -> Assemble:
            rows, columns, *rest = self.terms()
            return Assemble("transpose", self.shape[::-1], [Terms(columns, rows, *rest)])

        if self.is_constant:
            return of_scipy(self.pattern.matrix(self.data, True))
        return self.derived("T", lambda: assembled(("T", self.pattern), build, self.data))


def recorder_for(data: Any) -> Recorder:
    """Where an operation on `data` alone goes. See `arrays.capture`."""
    tape = working_tape()
    return recorder_of(tape.tape_for([data]) if hasattr(tape, "tape_for") else tape)


def recording_of(data: Any) -> Any:
    """A token for the recording that reads `data` now. A cached result holds only there."""
    return recorder_for(data).home if annotate_tape() else None


def assembled(key: Hashable, build: Callable[[], Assemble | Pairs], *operands: Any) -> Entries:
    """The result of the operation that `build` makes, and that `key` determines."""
    op = shared(key, build)
    return entries_from(op.pattern, record(op, *operands))


def entries_from(pattern: Pattern, data: Any) -> Entries:
    """From data that was just computed, and that is constant unless it is taped."""
    is_plain = isinstance(data := origins.as_taped(data), Array) and not data._taped
    return Entries(pattern, data._current() if is_plain else data)


def of_triplets(shape: Size, rows: Any, columns: Any, values: Any) -> Entries:
    """Entries that repeat are summed."""

    def build() -> Assemble:
        terms = Terms(rows, columns, np.arange(len(rows)), len(rows))
        return Assemble("sparse", shape, [terms])

    return assembled(("triplets", shape, frozen(rows), frozen(columns)), build, values)


def of_scipy(matrix: Any) -> Entries:
    """The entries that a SciPy matrix has now. An unchanged one gives the same object again."""
    if (parents := origins.of(matrix)) and origins.is_tracking():
        found = (matrix.reshape((1, -1)) if matrix.ndim == 1 else matrix).tocoo()
        data = origins.marked(wrap(found.data.astype(working_type(found.dtype))), parents)
        return of_triplets(found.shape, found.row, found.col, data)
    if matrix.ndim == 1:
        matrix = matrix.reshape((1, -1))
    if matrix.format in ("lil", "dok"):
        matrix = matrix.tocsr()
    if isinstance(matrix.data, Array):
        return _with_replaced_data(matrix)
    if matrix.format == "coo":
        indices = matrix.coords
    else:
        indices = (matrix.offsets,) if matrix.format == "dia" else (matrix.indptr, matrix.indices)
    key = matrix.format, matrix.shape, *map(frozen, (matrix.data, *indices))
    return shared(key, lambda: _constant(matrix))


def _constant(matrix: Any) -> Entries:
    pattern, data = split(matrix)
    if not data.all():
        # A constant's zeros are zero at every point.
        pruned = pattern.matrix(data).copy()
        pruned.eliminate_zeros()
        pattern, data = split(pruned)
    content = frozen(data)
    return shared((pattern, content), lambda: Entries(pattern, content.array))


def _with_replaced_data(matrix: Any) -> Entries:
    """After `matrix.data = x`, which SciPy lets pass."""
    numbered = object.__new__(type(matrix))
    numbers = np.arange(1.0, matrix.data.size + 1).reshape(matrix.data.shape)
    vars(numbered).update(vars(matrix), data=numbers)
    found = numbered.tocoo()
    values = matrix.data.ravel()[found.data.astype(int) - 1]
    return of_triplets(matrix.shape, found.row, found.col, values)
