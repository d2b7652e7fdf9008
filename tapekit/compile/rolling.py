"""Compiles a long Python loop as a scan, at the cost of a few of its turns.

`Thinned` is the replay as if the loop had been short. It is fused like any other, and `rolled` then
puts a scan in place of the calls of one period, which stands for those that were left out too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import compress
from typing import NamedTuple, cast

import numpy as np

from tapekit.compile.layout import Gaps
from tapekit.compile.segment import Forward, Segment
from tapekit.context import LOCK
from tapekit.graph.columns import gathered
from tapekit.graph.wiring import LEAF
from tapekit.ir.builder import Builder
from tapekit.ir.function import Function, Node, first_origin
from tapekit.ir.scan import Scan
from tapekit.ir.types import Indices, Slots
from tapekit.sweeps.periods import Period, periods
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph, function_of

_KEPT = 4
"""Periods: two before the gap, and two after it."""
_FEWEST_NODES, _LARGEST = 20_000, 2**13
"""A scan runs up to a tenth slower than its calls laid out. It pays where it spares the compiler so
many nodes, and those have at most so many entries on average."""
_MOST_STACKED = 2**22
"""Entries of the constants that differ from period to period. A scan needs a copy of them."""


class UnrollableError(Exception):
    """These loops cannot become scans, so they stay unrolled.

    Its arguments are where they start.
    """


class _Loop(NamedTuple):
    """A loop in a recording. Each array has a column for each operand that one period reads.

    Positions count all nodes of the replay.
    """

    start: int
    length: int
    repeats: int
    offsets: Indices
    """Where its node is in the period."""
    slots: Indices
    makers: Indices
    """A row for each period. A maker is a position, or -1."""
    is_carried: Indices
    is_changing: Indices
    """Those that are neither are the same slot throughout."""

    @property
    def gap(self) -> range:
        start = self.start + 2 * self.length
        return range(start, start + (self.repeats - _KEPT) * self.length)


class Thinned:
    """The nodes `numbers`, without the middle periods of each long loop.

    The loops that start at the positions in `unrolled` stay whole.
    """

    def __init__(
        self, store: Store, numbers: Indices, part: Subgraph, unrolled: Collection[int]
    ) -> None:
        self._store, self._numbers, self._part, wiring = store, numbers, part, store.graph.wiring
        self._written = gathered(wiring.outputs.first, numbers)
        self._slots, readers = wiring.inputs.flat(numbers)
        self._readers, self._makers = numbers.searchsorted(readers), self._positions(self._slots)
        self._results = self._positions(np.array(part.outputs, int))
        self.gaps = Gaps()
        self._loops: list[_Loop] = []
        self._kept = np.ones(len(numbers), bool)
        is_active = np.isin(numbers, np.asarray(part.selection), kind="table")
        for start, length, repeats in periods(store.graph, numbers, is_active):
            # A value may be read several periods later.
            longer = (Period(start, k * length, repeats // k) for k in (1, 2, 3))
            if start not in unrolled and (
                loop := next(filter(None, map(self._loop, longer)), None)
            ):
                self._leave_out(loop)

    def _positions(self, slots: Indices) -> Indices:
        """Of the nodes that compute them, as their first output."""
        found = self._written.searchsorted(slots, "right") - 1
        return np.where(np.append(self._written, -1)[found] == slots, found, -1)

    def _loop(self, period: Period) -> _Loop | None:
        """None unless each period reads only the last one, constants, and what came before."""
        start, length, repeats = period
        graph, nodes = self._store.graph, self._numbers[start : start + length].tolist()
        if (repeats - _KEPT) * length < max(_FEWEST_NODES, 2 * length):
            return None
        if (
            sum(graph.spec(graph.wiring.outputs[node][0]).size for node in nodes)
            > _LARGEST * length
        ):
            return None
        uses = slice(*self._readers.searchsorted([start, start + length * repeats]))
        slots, makers, readers = (
            each[uses].reshape(repeats, -1) for each in (self._slots, self._makers, self._readers)
        )
        own, made = slots[1:-1], makers[1:-1]
        is_fixed = (own == own[0]).all(axis=0) & (made[0] < start + length)
        is_carried = (made[0] >= 0) & (np.diff(made, axis=0) == length).all(axis=0)
        is_changing = ~is_fixed & ~is_carried
        loop = _Loop(*period, readers[0] - start, slots, makers, is_carried, is_changing)
        first, stop = loop.gap.start - length, loop.gap.stop
        is_far = (first <= self._makers) & (self._makers < stop)
        is_far &= self._readers - self._makers > length
        is_result = (first <= self._results) & (self._results < stop + length)
        is_close = (readers[1] - made[0] <= length)[is_carried].all()
        if is_far.any() or is_result.any() or not is_close:
            return None
        return loop if self._can_stack(own[:, is_changing]) else None

    def _can_stack(self, slots: Indices) -> bool:
        graph, entries = self._store.graph, 0
        if (gathered(graph.wiring.producer, slots) != LEAF).any():
            return False
        for column in slots.T.tolist():
            spec, distinct = graph.spec(column[0]), set(column)
            if not all(graph.is_constant(slot) and graph.specs[slot] == spec for slot in distinct):
                return False
            entries += spec.size * len(column)
        return entries <= _MOST_STACKED

    def _leave_out(self, loop: _Loop) -> None:
        """The period after the gap reads the one before it. In both, each constant that changes
        gets a slot of its own."""
        store, gap, numbers = self._store, loop.gap, self._numbers
        self._loops.append(loop)
        self._kept[gap.start : gap.stop] = False
        self.gaps.size += len(gap)
        self.gaps.before[int(numbers[gap.stop])] = int(numbers[gap.stop - 1])
        self.gaps.invariant.update(loop.slots[1, ~loop.is_carried & ~loop.is_changing].tolist())
        last = loop.repeats - 2
        crosses = loop.is_carried & (loop.makers[last] < gap.stop)
        for row, slots in (
            (1, loop.slots[1].copy()),
            (last, np.where(crosses, loop.slots[2], loop.slots[last])),
        ):
            with LOCK:
                for k in loop.is_changing.nonzero()[0]:
                    old = int(slots[k])
                    slots[k] = store.add_slot(None, store.graph.specs[old], store.values[old])
            self.gaps.changing.update(slots[loop.is_changing].tolist())
            nodes = numbers[loop.start + row * loop.length + loop.offsets]
            for node, slot in zip(nodes.tolist(), slots.tolist()):
                self.gaps.reads.setdefault(node, []).append(slot)

    def function(self, targets: Slots) -> Function:
        """The function of the nodes that are kept. Guards in the gaps drop out of the `targets`."""
        graph, part, reads = self._store.graph, self._part, self.gaps.reads
        positions = self._positions(np.array(targets, int))
        outputs = compress(targets, np.append(self._kept, True)[positions])
        flat = function_of(
            graph, self._numbers[self._kept].tolist(), part.inputs, outputs, part.free
        )
        return flat.replace(
            [
                node._replace(inputs=tuple(reads[node.origin])) if node.origin in reads else node
                for node in flat.nodes
            ]
        )

    def require_kernels(self, interpreted: Iterable[int]) -> None:
        """Raises if a loop has an interpreted node, which costs more in a scan than outside."""
        positions = self._numbers.searchsorted(list(interpreted))
        if starts := [
            loop.start
            for loop in self._loops
            if ((loop.start + loop.length <= positions) & (positions < loop.gap.start)).any()
        ]:
            raise UnrollableError(*starts)

    def rolled(self, function: Function, saves: set[int]) -> tuple[Function, dict[int, int]]:
        """`function` with a scan for each loop. What the scans save is added to `saves`.

        It also returns the number of turns of each call in them, by its first node.
        """
        builder, nodes, turns = Builder(function), list(function.nodes), dict[int, int]()
        origins = [first_origin(node.origin) for node in nodes]
        starts = self._numbers.searchsorted(cast(list[int], origins)).tolist()
        indices = {start: k for k, start in enumerate(starts)}
        for loop in reversed(self._loops):
            gap, length = loop.gap, loop.length
            ends = ((k, k + length + len(gap)) for k in range(gap.start - length, gap.start))
            window = next(((a, b) for a, b in ends if a in indices and b in indices), None)
            if window is None:
                raise UnrollableError(loop.start)
            first, stop = map(indices.__getitem__, window)
            later = {slot for node in nodes[stop:] for slot in node.inputs}
            scan = self._scan(loop, window[0], nodes[first:stop], later, builder, saves)
            turns.update(
                dict.fromkeys(cast(list[int], origins[first:stop]), len(gap) // length + 1)
            )
            nodes[first:stop] = [scan]
        return builder.finish(()).replace(nodes, function.inputs, function.outputs), turns

    def _scan(
        self,
        loop: _Loop,
        start: int,
        calls: list[Node],
        later: set[int],
        builder: Builder,
        saves: set[int],
    ) -> Node:
        """The scan whose body is `calls`, which begin at the position `start`.

        `later` are the slots that are read after them.
        """
        gap, values = loop.gap, self._store.values
        computed = {slot for node in calls for slot in node.outputs}
        read = {slot for node in calls for slot in node.inputs}
        rows = np.where(loop.start + loop.length + loop.offsets >= start, 1, 2)
        columns, count = np.arange(len(rows)), len(gap) // loop.length + 1
        slots, makers = loop.slots[rows, columns], loop.makers[rows, columns]
        enters = loop.is_carried & (makers < start)
        following = makers[enters] + loop.length
        following = self._written[following + len(gap) * (following >= gap.start)]
        carries = dict(zip(slots[enters].tolist(), following.tolist()))
        if (
            not all(isinstance(node.op, Segment) for node in calls)
            or not computed.issuperset(carries.values())
            or not (computed & later).issubset(carries.values())
            or not self.gaps.invariant.isdisjoint(carries)
        ):
            raise UnrollableError(loop.start)
        stacks = {}
        for k in loop.is_changing.nonzero()[0]:
            position = loop.start + loop.length * (1 if rows[k] == 1 else loop.repeats - 2)
            operand = k - loop.offsets.searchsorted(loop.offsets[k])
            own = self.gaps.reads[int(self._numbers[position + loop.offsets[k]])][operand]
            column = loop.slots[rows[k] : rows[k] + count, k].tolist()
            stacks[own] = builder.constant([values[slot] for slot in column]).slot
        fixed = sorted(read.difference(computed, carries, stacks, builder.constants))
        body = builder.finish(()).replace(calls, [*fixed, *carries, *stacks], carries.values())
        scan = Scan(body, len(fixed), len(carries), count, False, (False,) * len(carries))
        needed = set(_saved_by(calls))
        scan = scan.saving(sorted(needed.intersection(computed.union(carries))))
        saved = [builder.slot(spec) for spec in scan.specs[len(carries) :]]
        saves.update(saved)
        operands = *fixed, *carries, *stacks.values()
        return Node(scan, operands, (*carries.values(), *saved), calls[0].origin)


def _saved_by(calls: Iterable[Node]) -> Iterable[int]:
    for node in calls:
        yield from cast(Forward, cast(Segment, node.op).shared).saves(node)
