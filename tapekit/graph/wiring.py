"""Which node reads and writes which slot, and what follows from that alone."""

from __future__ import annotations

from collections.abc import Container, Iterable

from tapekit.context import LOCK
from tapekit.graph.origins import Origin
from tapekit.ir.collector import building

Slots = tuple[int, ...]

LEAF = -1
"""The producer of a slot that no node writes."""


class Wiring:
    """Nodes and slots are integers, and nodes are numbered in an order in which they can run.

    It holds no values, so a later tape can keep it to learn where its own leaves came from.
    """

    def __init__(self) -> None:
        self.inputs: list[tuple[int, ...]] = []
        self.outputs: list[tuple[int, ...]] = []
        self.producer: list[int] = []
        self._consumers: list[list[int]] = []
        self._consumed = 0
        """How many nodes `_consumers` knows."""
        self.origins: dict[int, Origin] = {}
        """By slot, for each variable that came from outside."""
        self.has_imports = False
        """Whether any of those was computed from another."""
        self.has_exports = False
        """Whether anything off this tape was computed from its slots."""
        self.refusal = ""
        """Why no other recording may read what this one computed, if that is so."""

    @property
    def consumers(self) -> list[list[int]]:
        """By slot. Recording does not need it, and would pay for its many lists."""
        if self._consumed < len(self.inputs) or len(self._consumers) < len(self.producer):
            self._find_consumers()
        return self._consumers

    @building
    def _find_consumers(self) -> None:
        with LOCK:
            consumers, inputs = self._consumers, self.inputs
            consumers += [[] for _ in range(len(self.producer) - len(consumers))]
            for node in range(self._consumed, len(inputs)):
                for slot in inputs[node]:
                    consumers[slot].append(node)
            self._consumed = len(inputs)

    def forget_consumers(self) -> None:
        self._consumers, self._consumed = [], 0

    def upstream(
        self, slots: Iterable[int], stop: Container[int] = (), since: Iterable[int] = ()
    ) -> set[int]:
        """The nodes that `slots` are computed by, not looking behind the slots in `stop`.

        It leaves out those that are too early to read any slot in `since`.
        """
        producer, inputs = self.producer, self.inputs
        first = min(map(producer.__getitem__, since), default=LEAF)
        found: set[int] = set()
        todo = list(slots)
        while todo:
            slot = todo.pop()
            node = producer[slot]
            if node > first and node not in found and slot not in stop:
                found.add(node)
                todo.extend(inputs[node])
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
        return {slot for node in nodes for slot in self.inputs[node]}

    def written_by(self, nodes: Iterable[int]) -> set[int]:
        return {slot for node in nodes for slot in self.outputs[node]}
