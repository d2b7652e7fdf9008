"""Functions that write into an array, or add entries up by index."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from tapekit.arrays import escapes, indexing, nests, paused, writing
from tapekit.arrays.array import Array, is_live
from tapekit.arrays.functions.selections import index_along, within
from tapekit.arrays.functions.support import cast, fixed, mask_of, pick
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of, note_constants, record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.discrete import Query
from tapekit.ops.indexing import adding_at

COMBINING = np.multiply, np.divide, np.maximum, np.minimum


def _writes(function: Any, first: str = "a") -> Callable[[Any], Any]:
    """Registers a function that changes its first argument. It runs only if that is recorded."""

    def register(taped: Any) -> Any:
        @wraps(taped)
        def write(*args: Any, **kwargs: Any) -> None:
            target, *rest = args or [kwargs.pop(first)]
            sources = [lift(x) for x in nests.leaves((rest, kwargs))]
            if is_live(target) or any(map(is_live, sources)):
                if not isinstance(target, Array):
                    raise escapes.into_plain_array()
                taped(target, *rest, **kwargs)
                return
            rest, kwargs = nests.mapped(data_of, (rest, kwargs))

            def write_plainly(data: Value) -> None:
                function(data, *rest, **kwargs)

            if isinstance(target, Array):
                index = paused.entries_written(target, write_plainly)
                write_plainly(writing.plain_data(target, *sources, index=index))
            else:
                note_constants(sources)
                write_plainly(target)

        return implements(function, aliasing=True)(write)

    return register


@_writes(np.add.at)
def add_at(a: Array, indices: Any, b: Any, /) -> None:
    indexing.write_at(a, indices, lift(b), adding_at)


@_writes(np.subtract.at)
def subtract_at(a: Array, indices: Any, b: Any, /) -> None:
    indexing.write_at(a, indices, -lift(b), adding_at)


def _combining(ufunc: np.ufunc) -> None:
    @_writes(ufunc.at)
    def at(a: Array, indices: Any, b: Any, /) -> None:
        """Positions that are mentioned equally often are reduced together."""
        positions = fixed(indexing.locate(a.shape, indices))
        entries = np.ravel(np.copy(np.broadcast_to(lift(b), positions.shape)))
        order = np.argsort(positions, axis=None, kind="stable")
        targets, counts = np.unique(positions, return_counts=True)
        starts = np.cumsum(counts) - counts
        for n in np.unique(counts):
            index = np.unravel_index(targets[counts == n], a.shape)
            mentions = entries[order[starts[counts == n, None] + np.arange(n)]]
            a[index] = ufunc.reduce(np.concatenate([a[index][:, None], mentions], 1), 1)


for _ufunc in COMBINING:
    _combining(_ufunc)


@_writes(np.copyto, "dst")
def copyto(dst: Array, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    src = lift(src)
    if not np.can_cast(src.dtype, dst.dtype, casting):
        raise UnsupportedError(f"Cannot cast {src.dtype} to {dst.dtype} by the rule {casting!r}")
    dst[...] = src if where is True else np.where(where, src, dst)


@_writes(np.put)
def put(a: Array, ind: Any, v: Any, mode: str = "raise") -> None:
    a.flat[np.ravel(within(ind, a.size, mode))] = v


@_writes(np.put_along_axis, "arr")
def put_along_axis(arr: Array, indices: Any, values: Any, axis: Any) -> None:
    indices = lift(indices)
    if axis is None:
        arr.flat[indices] = np.broadcast_to(lift(values), indices.shape)
    else:
        arr[index_along(arr.shape, indices, range(arr.ndim)[axis])] = values


def _mask_for(a: Array, mask: Any) -> Any:
    if (mask := mask_of(mask)).size != a.size:
        raise InputError("mask and data must be the same size")
    return np.reshape(mask, a.shape)


@_writes(np.putmask)
def putmask(a: Array, /, mask: Any, values: Any) -> None:
    if (values := lift(values)).size:
        a[...] = np.where(_mask_for(a, mask), np.resize(values, a.shape), a)


@_writes(np.place, "arr")
def place(arr: Array, mask: Any, vals: Any) -> None:
    mask, vals = _mask_for(arr, mask), np.ravel(lift(vals))
    if vals.size:
        turns = np.reshape((np.cumsum(mask) - 1) % vals.size, arr.shape)
        arr[...] = np.where(mask, pick(vals, turns), arr)
    elif np.any(mask):
        raise InputError("Cannot insert from an empty array!")


@_writes(np.fill_diagonal)
def fill_diagonal(a: Array, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise InputError("The array must be a matrix, or have more axes that have one length.")
    step = sum(a.shape[-1] ** n for n in range(a.ndim))
    a.flat[: None if wrap else a.shape[-1] ** a.ndim : step] = val


def _bins_needed(x: Value, minlength: int) -> int:
    if x.min(initial=0) < 0:
        raise InputError("bincount takes no negative entries.")
    return max(int(x.max()) + 1 if x.size else 0, minlength)


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    x = lift(x)
    if x.dtype.kind not in "biu" and x.size:
        raise TypeError(f"Cannot cast array data from {x.dtype} to an index")
    if x.ndim != 1 or minlength < 0:
        raise InputError("bincount takes a vector, and a minlength that is not negative.")
    x = cast(x, np.intp)
    length = int(record(Query(_bins_needed, "bincount", minlength=minlength), x))
    if weights is None:
        return record(Query(np.bincount, minlength=length), x)
    if (weights := lift(weights)).shape != x.shape:
        raise InputError("The weights and list don't have the same length.")
    if weights.dtype.kind == "c":
        raise UnsupportedError("bincount takes real weights. Use np.add.at for complex ones.")
    zeros = np.broadcast_to(0.0, length)
    return record(adding_at((length,), x.shape, x.shape), zeros, weights, x)


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if isinstance(bins, str):
        raise UnsupportedError("np.histogram cannot estimate taped bins. Give a number or edges.")
    a, edges = np.ravel(lift(a)), lift(bins)
    if not edges.ndim:
        low, high = range if range is not None else (np.min(a), np.max(a)) if a.size else (0, 1)
        margin = 0.5 * (low == high)
        edges = np.linspace(low - margin, high + margin, int(edges) + 1)
    if np.any(edges[:-1] > edges[1:]):
        raise InputError("`bins` must increase monotonically")
    # The first and the last of these slots collect what is out of range.
    slots = np.searchsorted(edges, a, "right") - (a == edges[-1])
    weights = None if weights is None else np.ravel(lift(weights))
    counts = np.bincount(slots, weights, len(edges) + 1)[1:-1]
    return counts / np.diff(edges) / np.sum(counts) if density else counts, edges
