"""Which entries SciPy would store for a taped matrix, and in what order.

A pattern holds every entry that may ever be other than zero. SciPy drops zeros in some operations,
keeps them in others, and leaves some rows unsorted. A program sees that in `.data`, `.indices` and
`.nnz`, so there SciPy itself is asked: a `Layout` holds the calls that would have made the matrix.
Most matrices are never looked into, and their calls are never made.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from tapekit.arrays.array import Array, is_live, is_taped
from tapekit.arrays.recording import data_of, record
from tapekit.arrays.sparse.entries import Entries, recording_of
from tapekit.arrays.sparse.rearranging import Kind
from tapekit.errors import BranchError, UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.discrete import Guard, Query
from tapekit.ops.sparse_pattern import Pattern

_DEEPEST = 64
"""A longer chain of calls is made at once, so that a loop does not keep all of its matrices."""
_INDICES = {"indices", "indptr", "offsets"}
_STORED = Guard(
    "which entries of a sparse matrix are zero, after its .data or indices were read,",
    "SciPy drops the zeros of this matrix from both. Make it from triplets, which keeps them, or "
    "write A[i, :] = 0, A.multiply(w) or bmat, which list nothing. tapekit.trace records again at "
    "another point.",
)


class Layout:
    """`function(*operands)` gives a SciPy matrix. Only its structure counts, and not its values.

    An operand that is a `Layout` arrives as its matrix, in a copy that the function may change.
    """

    may_repeat = False
    """Whether an entry may be stored more than once."""
    is_canonical = False
    """Whether it is known to be sorted and without repeats."""
    is_unknown = False
    """Whether it follows from the parts of a repeated entry, of which only the sum is known."""
    _guarded_in: Any = None
    _depth = 0

    def __init__(self, function: Callable[..., Any], *operands: Any) -> None:
        self._call: Any = function, operands
        self.deciders: dict[int, Array] = {}
        """The taped vectors whose zeros were dropped. While those stay zero, and no others become
        so, the same entries are stored."""
        for parent in operands:
            if type(parent) is Layout:
                self.deciders |= parent.deciders
                self.may_repeat |= parent.may_repeat
                self.is_unknown |= parent.is_unknown
                self._depth = max(self._depth, parent._depth + 1)
        if self._depth > _DEEPEST:
            self.plain()

    def plain(self) -> Any:
        """The matrix, which is not to be changed."""
        if self._call is not None:
            function, operands = self._call
            given = [copied(x.plain()) if type(x) is Layout else x for x in operands]
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                self._plain = function(*given)
            self._call, self._depth = None, 0
        return self._plain

    def decided_by(self, values: Any) -> Layout:
        """Note that the zeros of `values` decide what is stored."""
        if is_taped(values):
            self.deciders[id(values)] = values
        return self

    def without_zeros(self, values: Any) -> Layout:
        """`decided_by`, for a sum or a product. The zeros of its operands decide only its order."""
        if len(self.deciders) > _DEEPEST:
            self.deciders = {}
        self.may_repeat = False
        return self.decided_by(values)

    def canonical(self) -> Layout:
        self.is_canonical, self.may_repeat, self.is_unknown = True, False, False
        return self

    def is_settled(self) -> bool:
        """Whether a replay is sure to store the same entries, or else to raise."""
        if self.is_unknown:
            raise unknown_parts()
        live = next(filter(is_live, self.deciders.values()), None)
        return live is None or self._guarded_in is recording_of(live)

    def settled(self) -> Any:
        """The matrix, with guards that the same entries are zero in every replay."""
        if not self.is_settled():
            for values in self.deciders.values():
                guard_zeros(values)
                self._guarded_in = recording_of(values)
        return self.plain()

    def counted(self, count: Callable[[Any], Any]) -> Any:
        """`count(matrix)`. Only a replay that uses the count checks it, so a print is free."""
        found = count(self.plain())
        if self.is_settled():
            return found
        masks = [values != 0 for values in self.deciders.values()]
        recorded = [np.array(data_of(mask)) for mask in masks]
        return record(Query(partial(_checked_count, found, recorded), "nnz"), *masks)


def _checked_count(count: Any, recorded: list[Value], *masks: Value) -> Any:
    if not all(map(np.array_equal, recorded, masks)):
        raise BranchError(
            "At this point other entries of a sparse matrix are zero than when its nnz was read, "
            "and SciPy would drop them. Use tapekit.trace, which records again, or make the matrix "
            "from triplets, which keeps its zeros."
        )
    return count


def unknown_parts() -> UnsupportedError:
    return UnsupportedError(
        "SciPy would store some entries of this matrix more than once, and the tape has only their "
        "sums. Call A.sum_duplicates() first, or use A.tocsr()."
    )


def guard_zeros(values: Any) -> None:
    if is_live(values):
        mask = values != 0
        record(_STORED, mask, data_of(mask))


def copied(matrix: Any) -> Any:
    """A copy without the checks of SciPy's constructors, which cost more than a small product."""
    if isinstance(matrix, np.ndarray) or matrix.format in ("lil", "dok"):
        return matrix.copy()
    copy, parts = object.__new__(type(matrix)), vars(matrix)
    vars(copy).update(parts, data=np.array(data_of(parts["data"])))
    if "coords" in parts:
        copy.coords = tuple([indices.copy() for indices in parts["coords"]])
    for name in parts.keys() & _INDICES:
        setattr(copy, name, parts[name].copy())
    return copy


def constant(value: Any) -> Layout:
    """The layout that a SciPy matrix has now."""
    matrix = copied(value)
    if matrix.dtype.kind not in "fc" and matrix.format in ("lil", "dok"):
        matrix = matrix.astype(float)
    elif matrix.dtype.kind not in "fc":
        matrix.data = 1.0 * matrix.data
    layout = Layout(lambda: matrix)
    layout.is_canonical = getattr(value, "has_canonical_format", value.format != "dok")
    layout.may_repeat = not layout.is_canonical
    return layout


def nonzeros(entries: Entries, kind: Kind, **options: Any) -> Layout:
    """The layout of a matrix that is made from a dense array, and so stores no zeros."""

    def build(pattern: Pattern, values: Value) -> Any:
        matrix = pattern.matrix(values).copy()
        matrix.eliminate_zeros()
        return kind.plain(matrix, **options)

    return (
        Layout(build, entries.pattern, data_of(entries.data)).decided_by(entries.data).canonical()
    )


def seen_as(matrix: Any, kind: Kind, is_transposed: bool) -> Any:
    """A storage's SciPy matrix, as one of its holders sees it: transposed, and of that class."""
    matrix = matrix.T if is_transposed else matrix
    if matrix.ndim != kind.ndim:
        shape = (1, *matrix.shape)[-kind.ndim :]
        matrix = sparse.coo_array(matrix).reshape(shape).asformat(matrix.format)
    if isinstance(matrix, sparse.sparray) != kind.is_array:
        matrix = getattr(sparse, kind._replace(format=matrix.format).name)(matrix)
    return matrix


def places_of(matrix: Any) -> tuple[Value, Value]:
    """The row and the column of each stored entry."""
    found = matrix.tocoo(copy=False)
    return found.row, found.col


def first_mentions(pattern: Pattern, rows: Value, columns: Value) -> Value:
    """Where each of these entries is in the data: -1 for a repeat, or outside the pattern."""
    positions = pattern.find(rows, columns)
    if np.bincount(positions[positions >= 0]).max(initial=0) > 1:
        is_first = np.zeros(len(positions), bool)
        is_first[np.unique(positions, return_index=True)[1]] = True
        positions[~is_first] = -1
    return positions


def filled(matrix: Any, pattern: Pattern, values: Value) -> Any:
    """`matrix`, changed to hold these values."""
    values = np.append(values, 0)
    if matrix.format == "lil":
        return filled(matrix.tocsr(), pattern, values[:-1]).tolil()
    if matrix.format == "dok":
        matrix = matrix.astype(values.dtype)
        found = values[pattern.find(*places_of(matrix))]
        matrix._dict = dict(zip(matrix.keys(), found))  # An assignment would drop the zeros.
        return matrix
    matrix.data = np.arange(1, matrix.data.size + 1).reshape(matrix.data.shape)
    numbered, data = matrix.tocoo(copy=False), np.zeros(matrix.data.shape, values.dtype)
    data.flat[numbered.data - 1] = values[first_mentions(pattern, numbered.row, numbered.col)]
    matrix.data = data
    return matrix


def changed(base: Layout, changes: Iterable[tuple[Any, ...]]) -> Layout:
    """After each `change(matrix, *operands)` in turn, which gives the matrix."""
    calls = list(changes)

    def build(matrix: Any, *sources: Any) -> Any:
        given = iter(sources)
        for change, *operands in calls:
            matrix = change(matrix, *(next(given) if type(x) is Layout else x for x in operands))
        return matrix

    layout = Layout(build, base, *(x for call in calls for x in call if type(x) is Layout))
    layout.is_canonical = base.is_canonical
    return layout
