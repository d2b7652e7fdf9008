"""Which values of a recording follow from a functional's results alone.

pyadjoint's users never stop recording, so they print, test and convert such results on the tape.
"""

from __future__ import annotations

from collections.abc import Collection
from linecache import getline
from weakref import WeakKeyDictionary

from tapekit.context import locked
from tapekit.graph.calls import Source
from tapekit.graph.graph import Graph
from tapekit.graph.place import file_and_line
from tapekit.graph.spelling import is_assertion
from tapekit.ir.types import Slots


class _Looks:
    def __init__(self, start: int) -> None:
        self.sources: set[int] = set()
        """The evaluations that the results come from."""
        self.slots: set[int] = set()
        self.seen = start
        """The nodes before it are accounted for."""


_BY_GRAPH: WeakKeyDictionary[Graph, _Looks] = WeakKeyDictionary()


@locked
def note_source(graph: Graph, slot: int) -> None:
    """The nodes whose first operand is `slot` give results."""
    _BY_GRAPH.setdefault(graph, _Looks(graph.wiring.producer[slot] + 1)).sources.add(slot)


@locked
def slots_of(graph: Graph) -> Collection[int]:
    looks, wiring = _BY_GRAPH.get(graph), graph.wiring
    if looks is None:
        return ()
    for node in range(looks.seen, len(graph.ops)):
        read = [slot for slot in wiring.inputs[node] if graph.variables[slot] is not None]
        if read and (read[0] in looks.sources or all(_is_seen(graph, looks, s) for s in read)):
            looks.slots.update(wiring.outputs[node])
    looks.seen = len(graph.ops)
    return looks.slots


def _is_seen(graph: Graph, looks: _Looks, slot: int) -> bool:
    origin = graph.wiring.origins.get(slot)
    return slot in looks.slots or bool(origin and origin.result_of)


def steering(graph: Graph, guards: Slots, outputs: Slots) -> Slots:
    """`guards`, without the tests of results that cannot have chosen the way to `outputs`."""
    looks, wiring = slots_of(graph), graph.wiring
    if not any(slot in looks for slot in guards):
        return guards
    if not _BY_GRAPH[graph].sources.isdisjoint(wiring.read_by(wiring.upstream(outputs))):
        return guards

    def is_look(slot: int) -> bool:
        source = graph.sources[wiring.producer[slot]]
        return slot in looks and (slot > max(outputs) or bool(source and _asserts(source)))

    return tuple(slot for slot in guards if not is_look(slot))


def _asserts(source: Source) -> bool:
    """pytest rewrites the code of an `assert`, but not its line."""
    return is_assertion(source) or getline(*file_and_line(source)).split()[:1] == ["assert"]
