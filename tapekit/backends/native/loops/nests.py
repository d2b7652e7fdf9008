"""The description of a kernel: nests of counted loops around loads, arithmetic and stores.

It knows no target. Buffers of different numbers do not overlap, unless both are only read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

from tapekit.backends.native.functions import INDEX, REAL
from tapekit.backends.native.loops.ordering import AxisOrders, Order
from tapekit.backends.native.loops.scalars import Entry, Index, Scalar, Scalars, entry_in_part, flat
from tapekit.backends.native.processor import processor
from tapekit.backends.native.terms import Term, TermKind
from tapekit.ir.types import Shape

Span = tuple[int, int]

_LONG = 12
"""A span of this length gets a loop of its own, without tests, which can then be vectorised."""

_TESTS = "inside", "wrap", "clamp"
_MOST_LONG_SPANS, _FEWEST_LANES = 4, 3
_WORTH_A_CORE = 0.75
_INTERIOR = 0.6
"""The least share of a row for which its vectors without boundary tests get a loop of their own."""
_WORTH_PIECES = 1.5
"""One body for a whole row may take so much longer than its pieces, which are more to compile."""


class Write(NamedTuple):
    buffer: int
    offset: Scalar
    value: Scalar
    combine: str | None
    """The function of the old entry and the value that is stored, unless the value itself is."""


class Piece(NamedTuple):
    """The loop body for some spans of the innermost axis. It does all loads before any store."""

    counter: Scalar | None
    """None where there is only one entry."""
    spans: tuple[Span, ...]
    writes: tuple[Write, ...]
    core: Piece | None = None
    """A body with fewer tests, for where the outer counters are in the nest's `core`. Its span may
    leave out whole vectors at both ends."""


@dataclass
class Nest:
    """Outer loops around the pieces of an inner loop."""

    outer: list[Scalar]
    """The counters around the pieces. Each runs from `low` to `high`."""
    core: list[Scalar]
    """The same counters again, with the ranges that keep clear of the boundaries."""
    pieces: list[Piece]
    shared_depth: int | None
    """The depth of a loop whose turns are independent, and many enough for threads."""
    extent: int
    """The length of that loop."""
    entries: int

    def scalars(self) -> list[Scalar]:
        return scalars_of([write for piece in self.pieces for write in piece.writes])


def scalars_of(writes: Sequence[Write]) -> list[Scalar]:
    """All that `writes` compute. Operands come first."""
    found, todo = set(), [x for write in writes for x in (write.offset, write.value)]
    while todo:
        scalar = todo.pop()
        if scalar not in found:
            found.add(scalar)
            todo.extend(scalar.operands)
    return sorted(found, key=lambda scalar: scalar.serial)


def suits_lanes(piece: Piece) -> bool:
    return _time(piece) < _scalar_time(piece)


def streams(piece: Piece) -> dict[int, Scalar]:
    """The buffers that a vector loop walks through entry by entry, each with one of its offsets."""
    if piece.counter is None or not suits_lanes(piece):
        return {}
    loads = [(x.data, x.operands[0]) for x in scalars_of(piece.writes) if x.operation == "load"]
    accesses = [*loads, *[(write.buffer, write.offset) for write in piece.writes]]
    strides = [_stride(offset, piece.counter)[0] for _, offset in accesses]
    if None in strides:
        return {}  # A loop with a gather waits for that, and prefetching only slows it.
    return {buffer: offset for (buffer, offset), k in zip(accesses, strides) if k == 1}


def _scalar_time(piece: Piece) -> float:
    own = [x for x in scalars_of(piece.writes) if piece.counter and x.depth == piece.counter.depth]
    count = len(own) if piece.counter else len(scalars_of(piece.writes))
    return (count / 2 + len(piece.writes)) * sum(stop - start for start, stop in piece.spans)


def _time(piece: Piece) -> float:
    """Roughly, in instructions: in lanes or entry by entry, whichever is sooner."""
    ((start, stop), *others), counter, lanes = piece.spans, piece.counter, processor().lanes
    if others or counter is None or stop - start < _FEWEST_LANES:
        return _scalar_time(piece)

    def access(offset: Scalar) -> int:
        stride, runs = _stride(offset, counter)
        is_dense = stride is not None and abs(stride) <= processor().widest_stride
        return runs * abs(stride or 1) if is_dense else 3 * lanes

    own = [x for x in scalars_of(piece.writes) if x.depth == counter.depth and x.type != INDEX]
    one_pass = sum(access(x.operands[0]) if x.operation == "load" else _cost(x) for x in own)
    one_pass += sum(access(write.offset) for write in piece.writes)
    return min(one_pass * -((start - stop) // lanes), _scalar_time(piece))


def _cost(scalar: Scalar) -> float:
    return 0.5 if scalar.operation == "where" else 1


def _stride(index: Scalar, counter: Scalar) -> tuple[int | None, int]:
    """How far an index moves in a turn, if it does so evenly, and its runs between wraps."""
    if index.depth < counter.depth or index.operation == "counter":
        return int(index.depth == counter.depth), 1
    if index.operation not in ("affine", "wrap", "clamp"):
        return None, 1
    strides, runs = zip(*[_stride(x, counter) for x in index.operands])
    factors = index.data if index.operation == "affine" else [1]
    stride = None if None in strides else sum(k * x for k, x in zip(factors, strides))
    return stride, prod(runs) * (1 + (index.operation == "wrap"))


class NestBuilder:
    """One loop over `shape`, which writes each target into a buffer and loads `sources`."""

    def __init__(
        self,
        shape: Shape,
        order: Order,
        targets: Sequence[tuple[Term, int]],
        sources: Mapping[Term, int],
        orders: AxisOrders,
    ) -> None:
        self.shape, self.targets, self.sources, self.orders = shape, targets, sources, orders
        self.scalars = Scalars()
        self._values: dict[tuple[Term, Entry], Scalar] = {}
        self._axes = [k for k in order if shape[k] > 1]
        self._entry = [Index(0)] * len(shape)
        for depth, k in enumerate(self._axes, 1):
            self._entry[k] = self.scalars.counter(depth, 0, shape[k])

    def nest(self, shared_axis: int | None) -> Nest:
        if (merged := self._merged(shared_axis)) is not None:
            return merged
        outer = self._outer_counters()
        pieces = self._pieces() if self._axes else [self._piece((0, 1))]
        for k, counter in zip(self._axes, outer):
            ends = [0, *sorted(self.scalars.breaks.get(counter, ())), self.shape[k]]
            start, stop = max(pairwise(ends), key=lambda span: span[1] - span[0])
            if 2 * (stop - start) > self.shape[k]:
                self._entry[k] = self.scalars.counter(counter.depth, start, stop)
        core = self._outer_counters()
        if outer:
            is_split = shared_axis == self._axes[-1]
            pieces = [self._with_core(piece, is_split) for piece in pieces]
        if shared_axis is None:
            return Nest(outer, core, pieces, None, 0, prod(self.shape))
        depth = self._axes.index(shared_axis) + 1
        return Nest(outer, core, pieces, depth, self.shape[shared_axis], prod(self.shape))

    def _merged(self, shared_axis: int | None) -> Nest | None:
        """The nest with its inner loops collapsed into one, if all walk memory contiguously."""
        axes, scalars = self._axes, self.scalars
        if len(axes) < 2:
            return None
        writes = self._piece((0, self.shape[axes[-1]])).writes
        if any(x.depth and x.operation in _TESTS for x in scalars_of(writes)):
            return None
        counters = [self._entry[k].parts[0][0] for k in axes]
        factors = [dict(index.parts) for index in scalars.flat_indices]
        depth, length = len(axes), self.shape[axes[-1]]
        while depth > 1 and all(
            f.get(counters[depth - 2], 0) == length * f.get(counters[-1], 0) for f in factors
        ):
            depth -= 1
            length *= self.shape[axes[depth - 1]]
        if depth == len(axes):
            return None
        for k in axes[depth - 1 : -1]:
            self._entry[k] = Index(0)
        self._axes = [*axes[: depth - 1], axes[-1]]
        # The counter runs past its stated range, which no test depends on.
        piece = self._piece((0, self.shape[axes[-1]]))._replace(spans=((0, length),))
        outer = self._outer_counters()
        if shared_axis is None:
            return Nest(outer, outer, [piece], None, 0, prod(self.shape))
        shared = min(depth, axes.index(shared_axis) + 1)
        extent = length if shared == depth else self.shape[shared_axis]
        return Nest(outer, outer, [piece], shared, extent, prod(self.shape))

    def _outer_counters(self) -> list[Scalar]:
        return [self._entry[k].parts[0][0] for k in self._axes[:-1]]

    def _with_core(self, piece: Piece, is_split: bool) -> Piece:
        """`is_split` says that threads divide the piece's own loop."""
        (start, stop), *others = piece.spans
        if others or stop - start < _LONG:
            return piece
        span = (start, stop) if is_split or not suits_lanes(piece) else self._interior(piece)
        core, inner = self._piece(span), len(self._axes)
        old, new = (sum(x.depth == inner for x in scalars_of(p.writes)) for p in (piece, core))
        return piece._replace(core=core) if new <= _WORTH_A_CORE * old else piece

    def _interior(self, piece: Piece) -> Span:
        """The whole vectors between the boundary tests of a long row, or else all of it."""
        ((start, stop),), lanes = piece.spans, processor().lanes
        assert piece.counter is not None
        ends = [start, *sorted(self.scalars.breaks.get(piece.counter, ())), stop]
        low, high = max(pairwise(ends), key=lambda span: span[1] - span[0])
        low, high = low + (start - low) % lanes, high - (high - start) % lanes
        is_most = len(ends) > 2 and high - low >= _INTERIOR * (stop - start)
        return (low, high) if is_most else (start, stop)

    def _pieces(self) -> list[Piece]:
        """Splits the inner loop where a boundary test changes, so that long spans need no tests."""
        whole = self._piece((0, self.shape[self._axes[-1]]))
        long, short, todo = [], [], [whole]
        while todo:
            piece = todo.pop()
            ((start, stop),) = piece.spans
            breaks = self.scalars.breaks.get(piece.counter) if piece.counter else None
            if not breaks:
                long.append(piece)
                continue
            for span in pairwise([start, *sorted(breaks), stop]):
                if span[1] - span[0] >= _LONG:
                    todo.append(self._piece(span))
                else:
                    short.append(span)
        if not long or len(long) > _MOST_LONG_SPANS:
            return [whole]
        # The edges share the general body, unless their own bodies are shorter, as for zeros.
        edges = [self._piece(span) for span in short[:4]]
        own_length = sum(len(scalars_of(edge.writes)) for edge in edges)
        if len(short) > 4 or own_length > len(scalars_of(whole.writes)):
            edges = [whole._replace(spans=_joined(short))]
        pieces = sorted(long + edges, key=lambda piece: piece.spans)
        has_rows = len(self._axes) > 1
        if (
            has_rows
            and processor().masks_loads
            and _time(whole) <= _WORTH_PIECES * sum(map(_time, pieces))
        ):
            return [whole]
        return pieces

    def _piece(self, span: Span) -> Piece:
        indices, counter = list(self._entry), None
        if self._axes:
            index = indices[self._axes[-1]] = self.scalars.counter(len(self._axes), *span)
            counter = index.parts[0][0] if index.parts else None
        writes = tuple(self._write(term, buffer, tuple(indices)) for term, buffer in self.targets)
        return Piece(counter, (span,), writes)

    def _offset(self, array: Term, entry: Entry) -> Scalar:
        order = self.orders.of_memory(array)
        shape = tuple(array.shape[k] for k in order)
        return self.scalars.offset(tuple(entry[k] for k in order), shape)

    def _write(self, term: Term, buffer: int, entry: Entry) -> Write:
        scalars = self.scalars
        if term.kind is not TermKind.PATCH or term in self.sources:
            value = scalars.typed(self._value(term, entry), REAL)
            return Write(buffer, self._offset(term, entry), value, None)
        if term.window is None:
            offset = scalars.position(self._value(term.operands[2], entry), term.size)
        else:
            offset = self._offset(term, scalars.entry_in_array(term.window, entry))
        value = scalars.typed(self._value(term.operands[1], entry), REAL)
        return Write(buffer, offset, value, term.data or ("add" if term.adds else None))

    def _value(self, term: Term, entry: Entry) -> Scalar:
        if (term, entry) not in self._values:
            self._values[term, entry] = self._computed(term, entry)
        return self._values[term, entry]

    def _computed(self, term: Term, entry: Entry) -> Scalar:
        scalars, window = self.scalars, term.window
        if term.kind is TermKind.FILL:
            return scalars.number(0.0 if term.data is None else term.data)
        if term in self.sources:
            return scalars.load(self.sources[term], self._offset(term, entry))
        if term.kind is TermKind.POSITION:
            return scalars.from_index(flat(entry, term.shape))
        if term.kind is TermKind.APPLY:
            return scalars.apply(term.data, [self._value(x, entry) for x in term.operands])
        array = term.operands[0]
        if window is None:
            if len(term.operands) == 1:
                return scalars.load(self.sources[array], scalars.offset(entry, term.shape))
            position = scalars.position(self._value(term.operands[1], entry), array.size)
            return scalars.load(self.sources[array], position)
        if term.kind is TermKind.READ:
            return self._value(array, scalars.entry_in_array(window, entry))
        inside = scalars.inside(window, entry)
        if inside is False:
            return self._value(array, entry)
        value = self._value(term.operands[1], entry_in_part(window, entry))
        if term.adds:
            value = scalars.apply("add", [self._value(array, entry), value])
        if inside is True or (array.kind is TermKind.FILL and array.data is None):
            return value
        return scalars.apply("where", [inside, value, self._value(array, entry)])


def _joined(spans: Sequence[Span]) -> tuple[Span, ...]:
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, stop))
    return tuple(joined)
