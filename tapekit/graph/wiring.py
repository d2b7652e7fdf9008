"""Which node reads and writes which slot, and what follows from that alone."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Container, Iterable, Sequence

import numpy as np

from tapekit.context import locked
from tapekit.graph.columns import Column, gathered
from tapekit.graph.origins import Origin
from tapekit.ir.types import Indices, Slots

LEAF = -1
"""The producer of a slot that no node writes."""


class _Rows(Column[Slots]):
    """Row `k` is `entries[bounds[k] : bounds[k + 1]]`."""

    def __init__(self, entries: array[int], bounds: array[int]) -> None:
        self.entries, self.bounds = entries, bounds

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> Slots:
        bounds = self.bounds
        return tuple(self.entries[bounds[row] : bounds[row + 1]])

    def flat(self, rows: range | Indices) -> tuple[Indices, Indices]:
        """The entries of these rows in turn, and the row of each."""
        entries, bounds = self.entries, self.bounds
        if isinstance(rows, range):
            edges = gathered(bounds, slice(rows.start, rows.stop + 1))
            numbers = np.arange(rows.start, rows.stop, dtype=np.intc).repeat(edges[1:] - edges[:-1])
            return gathered(entries, slice(edges[0], edges[-1])), numbers
        starts = gathered(bounds, rows)
        counts = gathered(bounds, rows + 1) - starts
        shifts = (starts - counts.cumsum() + counts).repeat(counts)
        return gathered(entries, shifts + np.arange(len(shifts))), rows.repeat(counts)


class _Consumers:
    """The readers of each slot. It is built on demand, since the usual sweeps do not need it."""

    def __init__(self, inputs: _Rows) -> None:
        self._inputs = inputs
        self._index: tuple[_Rows, dict[int, list[int]]] = _Rows(array("i"), array("i")), {}
        """The readers among the first `_sorted` nodes, and those among the later ones up to
        `_known`."""
        self._slots = self._sorted = self._known = 0

    def __getitem__(self, slot: int) -> Sequence[int]:
        if self._known + 1 < len(self._inputs.bounds):
            self._catch_up()
        rows, newer = self._index
        nodes = rows[slot] if slot < self._slots else ()
        return (*nodes, *newer[slot]) if slot in newer else nodes

    @locked
    def _catch_up(self) -> None:
        """Index the new nodes. All are sorted anew only when the graph has grown by half."""
        count = len(self._inputs)
        if count > 1.5 * self._sorted + 200:
            slots, nodes = self._inputs.flat(range(count))
            bounds = np.bincount(slots + 1, minlength=1).cumsum()
            columns = nodes[np.argsort(slots, kind="stable")], bounds
            self._index = _Rows(*[array("i", c.astype(np.intc).tobytes()) for c in columns]), {}
            self._sorted, self._known, self._slots = count, count, len(bounds) - 1
        for node in range(self._known, count):
            for slot in self._inputs[node]:
                self._index[1].setdefault(slot, []).append(node)
        self._known = count


class _Outputs(Column[Slots]):
    def __init__(self) -> None:
        self.first = self._counted = array("i")
        """By node: its first output. These rise, and each is above all slots that its node
        reads."""
        self.others: dict[int, Slots] = {}
        """By node: all outputs, if there is not exactly one."""

    def __getitem__(self, node: int) -> Slots:
        return self.others[node] if node in self.others else (self.first[node],)


class Wiring:
    """Nodes and slots are integers, and nodes are numbered in an order in which they can run.

    It holds no values, so a later tape can keep it to learn where its own leaves came from.
    """

    def __init__(self) -> None:
        self.inputs = _Rows(array("i"), array("i", [0]))
        self.outputs = _Outputs()
        self.producer = array("i")
        self.consumers = _Consumers(self.inputs)
        """By slot: the nodes that read it, once for each use."""
        self.origins: dict[int, Origin] = {}
        """By slot: the origin of each variable that came from outside."""
        self.has_imports = False
        """Whether any of those was computed from another taped value."""
        self.has_exports = False
        """Whether anything off this tape was computed from its slots."""
        self.refusal = ""
        """Why no other recording may read what this one computed, if that is so."""

    def cut_back(self, nodes: int, slots: int) -> None:
        inputs, outputs = self.inputs, self.outputs
        del inputs.entries[inputs.bounds[nodes] :], inputs.bounds[nodes + 1 :]
        del outputs.first[nodes:], self.producer[slots:]
        outputs.others.pop(nodes, None)
        self.consumers = _Consumers(inputs)

    def is_overruled(self, node: int, given: Container[int]) -> bool:
        """Whether a node need not run, because all its outputs are `given`."""
        outputs = () if node == LEAF else self.outputs[node]
        return bool(outputs) and all(slot in given for slot in outputs)

    def first_after(self, slots: Iterable[int]) -> int:
        """The first node that may read any of these."""
        return bisect_right(self.outputs.first, min(slots, default=len(self.producer)))

    def upstream(
        self, slots: Iterable[int], stop: Container[int] = (), since: Iterable[int] = ()
    ) -> set[int]:
        """The nodes that `slots` depend on, not looking behind the slots in `stop`.

        It leaves out those that are too early to read any slot in `since`.
        """
        producer, entries, bounds = self.producer, self.inputs.entries, self.inputs.bounds
        first = min(map(producer.__getitem__, since), default=LEAF)
        found: set[int] = set()
        todo = list(slots)
        while todo:
            slot = todo.pop()
            node = producer[slot]
            if node > first and node not in found and slot not in stop:
                found.add(node)
                todo += entries[bounds[node] : bounds[node + 1]]
        return found

    def downstream(self, slots: Iterable[int], stop: Container[int] = ()) -> set[int]:
        """The nodes that read `slots`, however indirectly, but not through the slots in `stop`."""
        consumers, outputs = self.consumers, self.outputs
        found: set[int] = set()
        todo = list(slots)
        while todo:
            for node in consumers[todo.pop()]:
                if node not in found:
                    found.add(node)
                    for slot in outputs[node]:
                        if slot not in stop:
                            todo.append(slot)
        return found

    def read_by(self, nodes: Iterable[int]) -> set[int]:
        entries, bounds = self.inputs.entries, self.inputs.bounds
        return {slot for node in nodes for slot in entries[bounds[node] : bounds[node + 1]]}

    def written_by(self, nodes: Iterable[int]) -> set[int]:
        if not self.outputs.others:
            return set(map(self.outputs.first.__getitem__, nodes))
        return {slot for node in nodes for slot in self.outputs[node]}
