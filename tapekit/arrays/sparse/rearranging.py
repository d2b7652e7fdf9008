"""SciPy's functions that only rearrange entries, such as `bmat` or `reshape`, for taped matrices.

The function runs once, on operands whose entries are their own positions. Its result then says
where each entry goes, and the arguments, the checks and the class of the result are SciPy's.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tapekit.arrays.recording import record
from tapekit.arrays.sparse.entries import Entries, entries_from
from tapekit.errors import InputError, TapeError
from tapekit.ops.sparse_entries import Assemble, Select, Terms
from tapekit.ops.sparse_pattern import Pattern, index_type
from tapekit.ops.sparse_sharing import frozen, shared


class Kind(NamedTuple):
    """Which of SciPy's classes a matrix stands for."""

    format: str
    is_array: bool
    ndim: int = 2

    @staticmethod
    def of(matrix: Any) -> Kind:
        return Kind(matrix.format, isinstance(matrix, sparse.sparray), matrix.ndim)

    @property
    def name(self) -> str:
        return f"{self.format}_{'array' if self.is_array else 'matrix'}"

    @property
    def is_indexed(self) -> bool:
        """Whether SciPy's class can be indexed and assigned to."""
        return self.format not in ("bsr", "dia") and self.name != "coo_matrix"

    @property
    def dense_order(self) -> str:
        return "F" if self.format == "csc" else "C"

    def plain(self, matrix: Any, **options: Any) -> Any:
        """A SciPy matrix with two axes, converted to this kind."""
        matrix = matrix if self.ndim == 2 else sparse.coo_array(matrix).reshape(matrix.shape[1:])
        return getattr(sparse, self.name)(matrix, **options)


@cache
def result_format(function: Callable[..., Any], *operands: tuple[Any, tuple[int, ...]]) -> str:
    """The format of SciPy's result, or "csr" if it has none. Each operand is a `Kind`, or None for
    a dense array, with a shape whose lengths are 2 at most."""
    try:
        samples = [
            getattr(sparse, kind.name)(np.ones(shape)) if kind else np.ones(shape)[()]
            for kind, shape in operands
        ]
        return str(function(*samples).format)
    except (AttributeError, TypeError, ValueError, NotImplementedError):
        return "csr"


class Part(NamedTuple):
    """The entries of a matrix, and the class that it stands for."""

    entries: Entries
    kind: Kind


class _Selected(Select):
    kind: Kind


def _selection(name: str, numbered: Any, ends: Sequence[int]) -> _Selected | None:
    """None unless the result is in the order of a pattern, and repeats no entry of its operand."""
    is_ordered = numbered.format == "csr" and numbered.ndim == 2 and numbered.has_canonical_format
    if len(ends) != 2 or not is_ordered:
        return None
    sources, taken = numbered.data.astype(index_type(ends[1])), np.zeros(ends[1], bool)
    taken[sources] = True
    if np.count_nonzero(taken[1:]) != len(sources):
        return None
    sources -= 1
    pattern = Pattern.compressed(numbered.shape, numbered.indptr, numbered.indices)
    return _Selected(name, pattern, sources, ends[1] - 1)


class _Moved(Assemble):
    kind: Kind

    def __init__(self, name: str, numbered: Any, ends: Sequence[int]) -> None:
        found = numbered.tocoo().reshape((1, *numbered.shape)[-2:])
        numbers = found.data.astype(np.intp)
        terms = []
        for start, stop in pairwise(ends):
            own = (start <= numbers) & (numbers < stop)
            terms.append(Terms(found.row[own], found.col[own], numbers[own] - start, stop - start))
        super().__init__(name, found.shape, terms)


def moved(name: str, options: Any, function: Callable[..., Any], *operands: Any) -> Part:
    """`function(*operands)`, for `Part`s and lifted dense arrays. `options` holds all else that
    it depends on."""
    vectors = [o.entries.data if isinstance(o, Part) else _flat(o) for o in operands]
    forms = [(o.entries.pattern, o.kind) if isinstance(o, Part) else o.shape for o in operands]

    def build() -> _Selected | _Moved:
        ends = list(accumulate(map(len, vectors), initial=1))
        numbers = (np.arange(start, stop, dtype=float) for start, stop in pairwise(ends))
        try:
            numbered = function(*map(_numbered, operands, numbers))
            op = _selection(name, numbered, ends) or _Moved(name, numbered, ends)
        except ValueError as error:
            raise (
                error if isinstance(error, TapeError) else InputError(f"{name}: {error}")
            ) from None
        op.kind = Kind.of(numbered)
        return op

    op = shared((name, _hashable(options), *forms), build)
    return Part(entries_from(op.pattern, record(op, *vectors)), op.kind)


def _flat(dense: Any) -> Any:
    return dense if dense.ndim == 1 else np.ravel(dense)


def _numbered(operand: Any, numbers: Any) -> Any:
    if not isinstance(operand, Part):
        return numbers.reshape(operand.shape)
    kind = operand.kind
    kind = kind if kind.format in ("csr", "csc") else kind._replace(format="coo")
    return kind.plain(operand.entries.pattern.matrix(numbers).copy())


def _hashable(options: Any) -> Hashable:
    if isinstance(options, slice):
        return slice, options.start, options.stop, options.step
    if isinstance(options, tuple):
        return tuple(map(_hashable, options))
    return frozen(np.asarray(options)) if isinstance(options, list | np.ndarray) else options
