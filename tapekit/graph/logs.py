"""What a graph notes for pictures, errors and checks, packed until one of those reads it."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sized
from itertools import chain, islice
from types import CodeType
from weakref import ref

from tapekit.context import locked
from tapekit.graph.calls import Call
from tapekit.graph.columns import Runs

Sides = tuple[float, float]
"""The left and the right side of a test, at one entry."""

_BATCH = 256


class SideLog:
    """For each node that tests or chooses: both of its sides at a few entries, as recorded."""

    def __init__(self) -> None:
        self.nodes, self._ends, self._numbers = array("i"), array("i", [0]), array("d")

    def add(self, node: int, sides: tuple[Sides, ...]) -> None:
        if sides:
            self._numbers.extend(chain.from_iterable(sides))
            self._ends.append(len(self._numbers))
            self.nodes.append(node)

    def cut_back(self, count: int) -> None:
        k = bisect_left(self.nodes, count)
        del self.nodes[k:], self._numbers[self._ends[k] :], self._ends[k + 1 :]

    def __getitem__(self, node: int) -> tuple[Sides, ...]:
        k = bisect_left(self.nodes, node)
        if k == len(self.nodes) or self.nodes[k] != node:
            return ()
        numbers = self._numbers[self._ends[k] : self._ends[k + 1]]
        return tuple(zip(numbers[::2], numbers[1::2]))


class CallLog(Runs[Call | None]):
    """The call of each node. One that nothing else refers to is packed into two numbers."""

    def __init__(self, counted: Sized) -> None:
        super().__init__(counted)
        self._packed = array("i")
        """The row of each run that has been packed, which all come before `items`. Row 0 is
        None."""
        self._rows = array("i", [0, 0])
        """Two numbers a row: the index of its code and instruction, and the row of its caller."""
        self._entries: dict[Hashable, tuple[int, CodeType, int, bool]] = {}
        self._living: dict[Call | None, int] = {None: 0}
        """The rows of the calls that something else refers to."""

    def begin(self, position: int, item: Call | None) -> None:
        Runs.begin(self, position, item)  # `super()` costs as much as the rest.
        if not len(self.items) % _BATCH:
            self._pack()

    def _pack(self) -> None:
        known, entries, table = self._living, self._entries, self._rows
        count, todo = len(known), self.items[::-1]
        while todo:
            if (call := todo.pop()) is None or call in known:
                continue
            if (caller := known.get(call.caller)) is None:
                todo += call, call.caller
                continue
            key = id(call.code), call.offset, call.is_direct
            if (entry := entries.get(key)) is None:
                entry = entries[key] = len(entries), call.code, call.offset, call.is_direct
            table.fromlist([entry[0], caller])
            known[call] = len(table) // 2 - 1
        rows = array("i", map(known.__getitem__, self.items))
        self._packed += rows
        self.items, call = [], None
        # Those that something else refers to come back.
        weak = [(ref(each), known.pop(each)) for each in [*islice(known, count, None)] if each]
        known.update({each: row for reference, row in weak if (each := reference())})

    @locked
    def _unpack(self) -> None:
        entries, rows = list(self._entries.values()), self._rows
        calls = {row: call for call, row in self._living.items()}
        for row in range(len(rows) // 2):
            if row not in calls:
                _, code, offset, is_direct = entries[rows[2 * row]]
                calls[row] = Call(code, calls[rows[2 * row + 1]], offset, is_direct)
        self.items = [*map(calls.__getitem__, self._packed), *self.items]
        self._packed, self._rows, self._living = array("i"), array("i", [0, 0]), {None: 0}

    def cut_back(self, count: int) -> None:
        self._unpack()
        super().cut_back(count)

    def __getitem__(self, position: int) -> Call | None:
        if self._packed:
            self._unpack()
        return super().__getitem__(position)

    def __iter__(self) -> Iterator[Call | None]:
        self._unpack()
        return super().__iter__()
