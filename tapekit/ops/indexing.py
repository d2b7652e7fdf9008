"""Reading and writing parts of an array.

A *basic* index has one entry for each axis, and no ellipsis. Any other index becomes an operand:
an array of flat positions, which may itself be taped.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from tapekit.ir.ownership import compact
from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ops.base import (
    Discrete,
    Matrix,
    aligned,
    batch_of,
    flattened,
    gathering,
    numbered,
    sparse_map,
    unbroadcast,
)
from tapekit.ops.linear import Flat, Gather

Key = tuple[int | tuple[int | None, int | None, int | None] | None, ...]
"""A basic index that can be hashed: each slice is a tuple."""


def _index_of(key: Key) -> tuple[Any, ...]:
    return tuple(slice(*entry) if isinstance(entry, tuple) else entry for entry in key)


def hollow(shape: Shape) -> Value:
    """An array of `shape` without memory, on which NumPy checks indices and works out shapes."""
    return np.broadcast_to(False, shape)


@lru_cache(maxsize=8)
def _offsets(length: int, stride: int) -> Value:
    return np.arange(length) * stride


def flat_positions(shape: Shape, index: Any) -> Value:
    """The flat position of each entry of `x[index]`, at a cost that follows the result's size."""
    entries = index if isinstance(index, tuple) else (index,)
    picks = sum(x.size for x in entries if isinstance(x, np.ndarray) and x.dtype != bool)
    if prod(shape) <= 4 * picks:  # Numbering all entries is then cheaper than a pass for each axis.
        return np.asarray(numbered(shape)[index], order="C")[()]
    positions = np.zeros(hollow(shape)[index].shape, np.intp)
    for axis, length in enumerate(shape):
        offsets = _offsets(length, prod(shape[axis + 1 :]))
        column = offsets.reshape((length,) + (1,) * (len(shape) - axis - 1))
        positions += np.broadcast_to(column, shape)[index]
    return positions[()]


class Slice(Gather):
    name = "slice"
    is_light = True

    def __init__(self, operand_shape: Shape, key: Key) -> None:
        self.operand_shape, self.key = operand_shape, key
        self.index = _index_of(key)
        self.shape = hollow(operand_shape)[self.index].shape
        self._batched = (..., *self.index)

    def forward(self, x: Value) -> Value:
        """The view that NumPy gives."""
        return x[self.index]

    def apply(self, *xs: Value) -> Value:
        return compact(xs[0][self.index])

    def linear_map(self, ts: Values, xs: Values) -> Value:
        return compact(ts[0][self._batched][()])

    def add_transposed(self, total: Value, g: Value, xs: Values) -> None:
        part = total[self._batched]
        part += g

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return gathering(flat_positions(self.operand_shape, self.index), self.operand_shape)


class Take(Gather):
    """`x.flat[positions]`."""

    name = "take"
    is_light = True

    def __init__(self, operand_shape: Shape, shape: Shape) -> None:
        self.operand_shape, self.shape = operand_shape, shape

    def apply(self, *xs: Value) -> Value:
        return xs[0].take(xs[1])

    def reads(self, active: Mask) -> Iterable[int]:
        return (1,)

    def linear_map(self, ts: Values, xs: Values) -> Value:
        return flattened(ts[0], self.operand_shape).take(xs[1], axis=-1)

    def add_transposed(self, total: Value, g: Value, xs: Values) -> None:
        add_at(flattened(total, self.operand_shape), xs[1], g)

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return gathering(xs[1], self.operand_shape)


class Locate(Discrete):
    """The flat positions of an index with taped entries, which `TAPED` marks in `template`."""

    name = "index"
    TAPED = object()

    def __init__(self, operand_shape: Shape, template: tuple[Any, ...]) -> None:
        self.operand_shape, self.template = operand_shape, template

    def apply(self, *xs: Value) -> Value:
        given = iter(xs)
        index = tuple(next(given) if entry is self.TAPED else entry for entry in self.template)
        return flat_positions(self.operand_shape, index)


class Write(Flat):
    """Changes a part of its first operand with its second, which broadcasts to that part."""

    is_light = True
    in_place = True

    def __init__(self, shape: Shape, part_shape: Shape, source_shape: Shape) -> None:
        self.shape, self.part_shape, self.source_shape = shape, part_shape, source_shape

    def _tangents(self, ts: Values) -> tuple[Value, Value]:
        target, source = ts[:2]
        if source is None:
            return target, 0.0
        if target is None:
            target = np.zeros(batch_of(source, self.source_shape) + self.shape, source.dtype)
        return target, aligned(source, self.source_shape, len(self.part_shape))

    def _to_source(self, part: Value) -> Value:
        return unbroadcast(part, self.part_shape, self.source_shape)

    def _placing(self, position: int, positions: Value, counts: Value = True) -> Matrix:
        """The Jacobian of an assignment to `positions`, of which only those in `counts` last."""
        size = prod(self.shape)
        if position == 0:
            untouched = np.delete(np.arange(size), np.ravel(positions))
            return sparse_map(untouched, untouched, 1.0, (size, size))
        columns = numbered(self.source_shape)
        return sparse_map(positions, columns, 1.0 * counts, (size, columns.size))


class SetSlice(Write):
    """`x[index] = source`."""

    name = "assign"

    def __init__(self, shape: Shape, key: Key, source_shape: Shape) -> None:
        self.key, self.index = key, _index_of(key)
        self._batched = (..., *self.index)
        super().__init__(shape, hollow(shape)[self.index].shape, source_shape)

    def apply(self, *xs: Value) -> Value:
        xs[0][self.index] = xs[1]
        return xs[0]

    def linear_map(self, ts: Values, xs: Values) -> Value:
        target, source = self._tangents(ts)
        target[self._batched] = source
        return target

    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        part = g[self._batched]
        if not active[0]:
            return None, compact(self._to_source(part[()]))
        share = self._to_source(part.copy() if part.ndim else part[()]) if active[1] else None
        part[...] = 0
        return g, share

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return self._placing(position, flat_positions(self.shape, self.index))


class Put(Write):
    """`x.flat[positions] = source`. Unless they are known to be `distinct`, the last one wins."""

    name = "assign"

    def __init__(self, shape: Shape, part_shape: Shape, source_shape: Shape, distinct: bool):
        super().__init__(shape, part_shape, source_shape)
        self.distinct = distinct

    def apply(self, *xs: Value) -> Value:
        target, source, positions = xs
        np.put(target, positions, np.broadcast_to(source, self.part_shape))
        return target

    def reads(self, active: Mask) -> Iterable[int]:
        return (2,)

    def _wins(self, positions: Value) -> Value:
        flat = np.ravel(positions)
        wins = np.zeros(flat.size, bool)
        wins[flat.size - 1 - np.unique(flat[::-1], return_index=True)[1]] = True
        return wins.reshape(self.part_shape)

    def linear_map(self, ts: Values, xs: Values) -> Value:
        target, source = self._tangents(ts)
        batch = batch_of(target, self.shape)
        entries = flattened(np.broadcast_to(source, batch + self.part_shape), self.part_shape)
        flattened(target, self.shape)[..., np.ravel(xs[2])] = entries
        return target

    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        flat, share = flattened(g, self.shape), None
        if active[1]:
            part = flat.take(xs[2], axis=-1)
            share = self._to_source(part if self.distinct else np.where(self._wins(xs[2]), part, 0))
        if not active[0]:
            return None, share, None
        flat[..., xs[2]] = 0
        return g, share, None

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return self._placing(position, xs[2], self._wins(xs[2]))


class AddAt(Write):
    """`np.add.at(x.flat, positions, source)`: repeated positions add up."""

    name = "add_at"

    def apply(self, *xs: Value) -> Value:
        target, source, positions = xs
        if target.flags.c_contiguous:
            add_at(target.reshape(-1), positions, np.broadcast_to(source, self.part_shape))
        else:
            np.add.at(target, np.unravel_index(positions, self.shape), source)
        return target

    def reads(self, active: Mask) -> Iterable[int]:
        return (2,)

    def linear_map(self, ts: Values, xs: Values) -> Value:
        target, source = self._tangents(ts)
        if ts[1] is not None:
            entries = np.broadcast_to(source, batch_of(target, self.shape) + self.part_shape)
            add_at(flattened(target, self.shape), xs[2], entries)
        return target

    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        if not active[1]:
            return g, None, None
        return g, self._to_source(flattened(g, self.shape).take(xs[2], axis=-1)), None

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return self._placing(position, xs[2] if position else np.empty(0, np.intp))


slicing = lru_cache(maxsize=8192)(Slice)
slice_setting = lru_cache(maxsize=8192)(SetSlice)
taking = lru_cache(maxsize=1024)(Take)
putting = lru_cache(maxsize=1024)(Put)
adding_at = lru_cache(maxsize=1024)(AddAt)


def add_at(flat: Value, positions: Value, entries: Value) -> None:
    if flat.ndim == 2:
        positions = np.add.outer(np.arange(len(flat)) * flat.shape[1], positions)
    # np.add.at is many times faster when all three arguments have one axis.
    np.add.at(flat.reshape(-1), np.ravel(positions), np.ravel(entries))
