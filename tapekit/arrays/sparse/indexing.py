"""`A[index]` and `A[index] = source`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapekit.arrays.functions.support import fixed
from tapekit.arrays.recording import data_of
from tapekit.arrays.sparse import algebra
from tapekit.arrays.sparse.entries import of_triplets
from tapekit.arrays.sparse.layout import Layout, seen_as
from tapekit.arrays.sparse.rearranging import Kind, Part, moved
from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.types import Value

_WHOLE = slice(None)
_INTEGERS = int, np.int32, np.int64
_SMALL_BLOCK = 1024
"""Up to this size, reading a block between assignments leaves them waiting."""


def _pair(index: Any, shape: tuple[int, int]) -> tuple[Any, Any]:
    """For each axis a slice, or an array of indices that are in range and not negative."""
    is_entry = type(index) is tuple and len(index) == 2  # As in a loop over entries.
    if is_entry and all(type(i) in _INTEGERS and -n <= i < n for i, n in zip(index, shape)):
        return np.intp(index[0] % shape[0]), np.intp(index[1] % shape[1])
    items = list(index) if isinstance(index, tuple) else [index]
    if any(hasattr(item, "tocsr") for item in items):
        if len(items) > 1 or items[0].dtype != bool or items[0].shape != shape:
            raise IndexError("A sparse index must be a mask of the matrix's shape.")
        items = list(items[0].nonzero())
    items = [i if i is ... or isinstance(i, slice) else fixed(i) for i in items]
    if len(items) == 1 and np.shape(items[0]) == shape and items[0].dtype == bool:
        items = list(items[0].nonzero())
    gap = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[gap : gap + 1] = [_WHOLE] * (2 - sum(item is not ... for item in items))
    if len(items) != 2:
        raise IndexError("A matrix takes two indices at most.")
    return _in_range(items[0], shape[0]), _in_range(items[1], shape[1])


def _in_range(item: Any, length: int) -> Any:
    if isinstance(item, slice):
        return slice(
            *(b if b is None else b.__index__() for b in (item.start, item.stop, item.step))
        )
    if item.dtype == bool:
        if item.shape != (length,):
            raise IndexError(f"A mask of shape {item.shape} cannot index an axis of {length}.")
        return np.flatnonzero(item)
    if item.size and not (-length <= item.min() and item.max() < length and (item % 1 == 0).all()):
        raise IndexError(f"Indices must be whole numbers that fit an axis of length {length}.")
    return np.asarray(item.astype(np.intp) % max(length, 1))


def _block(pair: tuple[Any, Any], shape: tuple[int, int]) -> tuple[Value, Value] | None:
    """The rows and the columns of an index that takes all their crossings."""
    rows, columns = pair
    if isinstance(rows, slice) or isinstance(columns, slice):
        rows, columns = (
            np.arange(*i.indices(n)) if isinstance(i, slice) else i.ravel()
            for i, n in zip(pair, shape)
        )
    else:
        is_line = rows.ndim + columns.ndim == 1
        if not (is_line or (rows.shape[1:] == (1,) and columns.shape[:-1] in ((), (1,)))):
            return None
    return rows.ravel(), columns.ravel()


def _is_single(item: Any) -> bool:
    return not isinstance(item, slice) and not item.ndim


def get(matrix: Any, index: Any) -> Any:
    """A `Part` with its layout, a scalar, or the dense array of entries that index arrays pick."""
    pair, kind = _pair(index, matrix.shape), matrix._kind
    block, pending = _block(pair, matrix.shape), matrix._storage.pending
    if all(map(_is_single, pair)) and pending is not None:
        return pending.read(*matrix._as_stored(*map(int, pair)))
    if block is None:
        rows, columns = np.broadcast_arrays(*pair)
        if not rows.ndim or (rows.ndim == 1 and kind.format in ("csr", "csc")):
            return algebra.picked(matrix._storage.entries(), *matrix._as_stored(rows, columns))
    else:
        rows, columns = block[0][:, None], block[1]
    axes = [1 if isinstance(item, slice) else item.ndim for item in pair]
    is_vector = kind.is_array and (sum(axes) == 1 or rows.ndim == 1)
    is_small = (
        block is not None and pending is not None and rows.size * columns.size <= _SMALL_BLOCK
    )
    if block is None or (is_small and rows.size * columns.size):
        entries = _entry_by_entry(matrix, *map(np.atleast_2d, np.broadcast_arrays(rows, columns)))
    else:
        entries = moved(
            "select", block, lambda a: a.tocsr()[block[0]][:, block[1]], matrix._part()
        )[0]
    if is_vector and entries.shape[0] != 1:
        entries = entries.transposed()
    kind = kind._replace(ndim=1 if is_vector else 2)
    if is_vector and kind.format != "dok":
        kind = kind._replace(format="coo")
    if is_small and matrix._storage.pending is not None:
        # Asking for the matrix's layout would end the waiting.
        return Part(entries, kind), matrix._storage.layout_between_edits(
            partial(_selected_in, matrix._kind, matrix._is_transposed, pair), entries
        )
    return Part(entries, kind), Layout(_selected, matrix._snapshot(), pair)


def _selected_in(kind: Kind, is_transposed: bool, pair: Any, stored: Any) -> Any:
    return _selected(seen_as(stored, kind, is_transposed), pair)


def _selected(matrix: Any, pair: Any) -> Any:
    if Kind.of(matrix).is_indexed:
        return matrix[plain_index(pair)]
    return matrix.tocsr()[plain_index(pair)].asformat(matrix.format)


def plain_index(pair: Any) -> tuple[Any, ...]:
    return tuple(i if isinstance(i, slice) or i.ndim else int(i) for i in pair)


def _entry_by_entry(matrix: Any, rows: Value, columns: Value) -> Any:
    stored, pending = matrix._as_stored(rows.ravel(), columns.ravel()), matrix._storage.pending
    if pending is None:
        entries = matrix._storage.entries()
        found = np.flatnonzero(entries.pattern.find(*stored) >= 0)
        values = algebra.picked(entries, stored[0][found], stored[1][found])
    else:
        found, values = pending.read_many(*stored)
    width = max(rows.shape[1], 1)
    return of_triplets(rows.shape, found // width, found % width, values)


def assign(matrix: Any, index: Any, source: Any, note: Callable[[Any, Any], None]) -> None:
    """`source` is a `Part`, or a lifted dense array. Once the two are known to fit, `note` gets the
    index and the values in a plain form, with None for a `Part`."""
    pair = _pair(index, matrix.shape)
    _check_type(matrix, source.entries.data if isinstance(source, Part) else source)
    storage = matrix._storage
    if all(map(_is_single, pair)) and not isinstance(source, Part) and not source.ndim:
        note(pair, data_of(source))
        storage.write(*matrix._as_stored(pair[0][None], pair[1][None]), source)
        return
    block = _block(pair, matrix.shape)
    rows, columns = pair if block is None else (block[0][:, None], block[1])
    shape = np.broadcast_shapes(rows.shape, columns.shape)
    if isinstance(source, Part) and block is not None and source.entries.shape == shape:
        pattern = source.entries.pattern
        note(pair, None)
        storage.clear_stored(*matrix._as_stored(*block))
        where = matrix._as_stored(block[0][pattern.rows], block[1][pattern.columns])
        storage.write(*where, source.entries.data)
        return
    is_sparse = isinstance(source, Part)
    source = algebra.to_dense(source.entries) if is_sparse else source
    values = _fitted(source, shape)
    note(pair, None if is_sparse else np.array(data_of(source))[()])
    if block is not None and isinstance(source, np.generic) and source == 0:
        storage.clear(*matrix._as_stored(*block))
    else:
        rows, columns = np.broadcast_arrays(rows, columns)
        storage.write(*matrix._as_stored(rows.ravel(), columns.ravel()), values)


def _fitted(source: Any, shape: tuple[int, ...]) -> Any:
    """A scalar, or a vector with one entry for each place."""
    if source.size == 1:
        return np.reshape(source, ()) if source.ndim else source
    if [n for n in source.shape if n != 1] == [n for n in shape if n != 1]:
        return np.ravel(source)
    try:
        return np.ravel(np.broadcast_to(source, shape))
    except ValueError:
        raise InputError(f"Values of shape {source.shape} do not fit a part of {shape}.") from None


def _check_type(matrix: Any, source: Any) -> None:
    if source.dtype.kind == "c" and matrix.dtype.kind != "c":
        raise UnsupportedError(
            "A real matrix cannot hold complex values. Convert it with A.astype(complex) first."
        )


def diagonal_places(shape: tuple[int, ...], k: int) -> tuple[Value, Value]:
    rows = np.arange(max(-k, 0), min(shape[0], shape[1] - k))
    return rows, rows + k
