"""Expressions for one entry of a term, over loop counters. They have no branches.

Indices stay affine and carry their ranges, so that tests which a range decides are left out. An
entry that a selection discards is still computed, from loads that are held inside their arrays.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from tapekit.backends.native.functions import FUNCTIONS, INDEX, MASK, REAL
from tapekit.backends.native.windows import Window
from tapekit.ir.types import Shape


@dataclass(eq=False, slots=True)
class Scalar:
    """`operation` is one of `FUNCTIONS`, or one of these:

    - `number`, `counter`, `parameter`: leaves. `data` is the value or the parameter's number.
    - `affine`: `data[-1]` plus the operands, each times its entry of `data`.
    - `wrap`, `clamp`: an index brought into `range(data)`.
    - `inside`: whether an index is in `range(*data)`.
    - `load`: the entry of buffer `data` at a flat index.
    - `as_real`, `as_mask`, `as_index`, `from_index`: conversions.
    """

    serial: int
    operation: str
    operands: tuple[Scalar, ...]
    data: Any
    type: str
    depth: int
    """How many loops have to be open to compute it."""
    low: int = 0
    high: int = 0
    """For an index: the least and the greatest value."""


class Index(NamedTuple):
    offset: int
    parts: tuple[tuple[Scalar, int], ...] = ()
    """Each with its factor."""

    @property
    def low(self) -> int:
        return self.offset + sum(k * (x.low if k > 0 else x.high) for x, k in self.parts)

    @property
    def high(self) -> int:
        return self.offset + sum(k * (x.high if k > 0 else x.low) for x, k in self.parts)

    def plus(self, offset: int) -> Index:
        return Index(self.offset + offset, self.parts)


Entry = tuple[Index, ...]
"""An index for each axis."""


def combined(weighted: Iterable[tuple[Index, int]]) -> Index:
    offset, factors = 0, dict[Scalar, int]()
    for index, weight in weighted:
        offset += weight * index.offset
        for part, factor in index.parts:
            factors[part] = factors.get(part, 0) + weight * factor
    parts = sorted(factors.items(), key=lambda item: (item[0].depth, item[0].serial))
    return Index(offset, tuple(item for item in parts if item[1]))


def flat(entry: Entry, shape: Shape) -> Index:
    return combined((index, prod(shape[k + 1 :])) for k, index in enumerate(entry))


def entry_in_part(window: Window, entry: Entry) -> Entry:
    """Where an entry of the array lies in a box. It may lie outside."""
    indices = [Index(0)] * len(window.part)
    for axis, index in zip(window.axes, entry):
        if axis.source is not None and isinstance(axis.start, int):
            indices[axis.source] = index.plus(-axis.start)
    return tuple(indices)


class Scalars:
    """Makes scalars. Equal ones are one object."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Scalar] = {}
        self._wrapped: dict[Scalar, Index] = {}
        self.flat_indices: set[Index] = set()
        self.breaks: dict[Scalar, set[int]] = {}
        """For each counter, the values at which a test or a wrap changes its outcome."""

    def _make(
        self,
        operation: str,
        operands: tuple[Scalar, ...],
        data: Any,
        type: str,
        bounds: tuple[int, int] = (0, 0),
        depth: int = 0,
    ) -> Scalar:
        key = operation, operands, repr(data), bounds, depth
        if key not in self._known:
            depth = max([depth, *(operand.depth for operand in operands)])
            serial = len(self._known)
            self._known[key] = Scalar(serial, operation, operands, data, type, depth, *bounds)
        return self._known[key]

    def number(self, value: float) -> Scalar:
        return self._make("number", (), value, REAL)

    def counter(self, depth: int, start: int, stop: int) -> Index:
        if stop == start + 1:
            return Index(start)
        return _alone(self._make("counter", (), None, INDEX, (start, stop - 1), depth))

    def index(self, index: Index) -> Scalar:
        """What the outer loops fix is summed first, so that it is computed outside."""
        offset, parts = index
        if len(parts) > 1 or (parts and offset and parts[0][1] != 1):
            outer = self.index(Index(offset, parts[:-1]))
            return self._make("affine", (outer, parts[-1][0]), (1, parts[-1][1], 0), INDEX)
        if parts and (offset, parts[0][1]) == (0, 1):
            return parts[0][0]
        operands, factors = tuple(x for x, _ in parts), tuple(k for _, k in parts)
        return self._make("affine", operands, (*factors, offset), INDEX)

    def _note(self, index: Index, *limits: int) -> None:
        if len(index.parts) == 1:
            ((part, factor),) = index.parts
            for limit in limits:
                gap = limit - index.offset
                value = -(-gap // factor) if factor > 0 else gap // factor + 1
                if part.low < value <= part.high:
                    self.breaks.setdefault(part, set()).add(value)

    def wrap(self, index: Index, length: int) -> Index:
        # Rolls along one axis add up.
        inner = [
            (self._wrapped[x], k)
            for x, k in index.parts
            if x.operation == "wrap" and x.data == length
        ]
        if inner:
            others = [(x, k) for x, k in index.parts if x.operation != "wrap" or x.data != length]
            index = combined([(Index(index.offset, tuple(others)), 1), *inner])
        if index.low // length == index.high // length:
            return index.plus(-(index.low // length) * length)
        self._note(index, -length, 0, length, 2 * length)
        wrapped = self._make("wrap", (self.index(index),), length, INDEX, (0, length - 1))
        self._wrapped[wrapped] = index
        return _alone(wrapped)

    def clamp(self, index: Index, length: int) -> Index:
        if index.low >= 0 and index.high < length:
            return index
        if index.high <= 0 or index.low >= length - 1 or length == 1:
            return Index(0 if index.high <= 0 else length - 1)
        self._note(index, 0, length)
        return _alone(self._make("clamp", (self.index(index),), length, INDEX, (0, length - 1)))

    def inside(self, window: Window, entry: Entry) -> Scalar | bool:
        """Whether an entry of the array is in a box."""
        tests = []
        for axis, index, length in zip(window.axes, entry, window.array):
            assert isinstance(axis.start, int)
            start, stop = axis.start, axis.start + window.length(axis)
            # An index outside the array belongs to an entry that is discarded anyway.
            low, high = max(index.low, 0), min(index.high, length - 1)
            if high < start or low >= stop:
                return False
            if low < start or high >= stop:
                tests.append((index, start, stop))
        result: Scalar | bool = True
        for index, start, stop in tests:
            self._note(index, start, stop)
            limits = start - index.offset, stop - index.offset
            test = self._make("inside", (self.index(Index(0, index.parts)),), limits, MASK)
            result = test if isinstance(result, bool) else self.apply("logical_and", [result, test])
        return result

    def entry_in_array(self, window: Window, entry: Entry) -> Entry:
        indices = []
        for axis, length in zip(window.axes, window.array):
            if isinstance(axis.start, int):
                index = Index(axis.start)
            else:
                reach = 0 if axis.wraps else axis.step * (window.length(axis) - 1)
                bounds = max(0, -reach), length - 1 - max(0, reach)
                parameter = self._make("parameter", (), axis.start.number, INDEX, bounds)
                index = Index(0, ((parameter, axis.start.sign),))
            if axis.source is not None:
                index = combined([(index, 1), (entry[axis.source], axis.step)])
            indices.append(self.wrap(index, length) if axis.wraps else index)
        return tuple(indices)

    def offset(self, entry: Entry, shape: Shape) -> Scalar:
        index = flat(tuple(map(self.clamp, entry, shape)), shape)
        self.flat_indices.add(index)
        return self.index(index)

    def position(self, value: Scalar, size: int) -> Scalar:
        index = self._make("as_index", (self.typed(value, REAL),), None, INDEX)
        return self._make("clamp", (index,), size, INDEX)

    def from_index(self, index: Index) -> Scalar:
        self.flat_indices.add(index)
        return self._make("from_index", (self.index(index),), None, REAL)

    def load(self, buffer: int, offset: Scalar) -> Scalar:
        return self._make("load", (offset,), buffer, REAL)

    def typed(self, value: Scalar, type: str) -> Scalar:
        if value.type == type:
            return value
        if value.operation == "as_real":
            return value.operands[0]
        return self._make(f"as_{type}", (value,), None, type)

    def apply(self, name: str, operands: Sequence[Scalar]) -> Scalar:
        function = FUNCTIONS[name]
        if name == "where" and operands[1] is operands[2]:
            return operands[1]
        if name == "multiply" and self.number(-1.0) in operands:
            return self.apply("negative", [operands[operands[0] is self.number(-1.0)]])
        if name == "add" and operands[1].operation == "negative":
            return self.apply("subtract", [operands[0], operands[1].operands[0]])
        typed = tuple(map(self.typed, operands, function.operands))
        return self._make(name, typed, None, function.result)


def _alone(scalar: Scalar) -> Index:
    return Index(0, ((scalar, 1),))
