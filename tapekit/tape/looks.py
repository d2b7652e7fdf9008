"""Results of functionals that a program only looks at, while a tape is recording.

pyadjoint's users never stop recording, so they print, test and convert such results on the tape.
A value that follows from such results alone may therefore become plain. If it comes from a call at
taped arguments, it is a part of the model too, so the graph remembers the conversion.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from linecache import getline
from weakref import WeakKeyDictionary

from tapekit.context import locked
from tapekit.errors import UnsupportedError
from tapekit.graph.calls import Source, current_source
from tapekit.graph.graph import Graph
from tapekit.graph.place import file_and_line
from tapekit.graph.spelling import is_assertion
from tapekit.ir.types import Slots

_ONLY_LOOKS = re.compile(r"\s*(\w+\.)*(assert|print\()")


class _Looks:
    def __init__(self, start: int) -> None:
        self.sources: set[int] = set()
        """The slots of the evaluations that the results come from."""
        self.slots: set[int] = set()
        """The values that follow from results alone."""
        self.of_calls: set[int] = set()
        """The sources and values that come from a call at taped arguments."""
        self.seen = start
        """The first node that has not been examined."""


_BY_GRAPH: WeakKeyDictionary[Graph, _Looks] = WeakKeyDictionary()


@locked
def note_source(graph: Graph, slot: int, has_taped_arguments: bool) -> None:
    """The nodes whose first operand is `slot` give results of a functional."""
    looks = _BY_GRAPH.setdefault(graph, _Looks(graph.wiring.producer[slot] + 1))
    looks.sources.add(slot)
    if has_taped_arguments:
        looks.of_calls.add(slot)


@locked
def slots_of(graph: Graph) -> Collection[int]:
    """The values that follow from results alone."""
    looks, wiring = _BY_GRAPH.get(graph), graph.wiring
    if looks is None:
        return ()
    for node in range(looks.seen, len(graph.ops)):
        read = [slot for slot in wiring.inputs[node] if graph.variables[slot] is not None]
        if read and (read[0] in looks.sources or all(_is_result(graph, looks, s) for s in read)):
            looks.slots.update(wiring.outputs[node])
            if not looks.of_calls.isdisjoint(read):
                looks.of_calls.update(wiring.outputs[node])
    looks.seen = len(graph.ops)
    return looks.slots


def _is_result(graph: Graph, looks: _Looks, slot: int) -> bool:
    origin = graph.wiring.origins.get(slot)
    return slot in looks.slots or bool(origin and origin.result_of)


def note_conversion(graph: Graph, slot: int) -> None:
    """One of `slots_of(graph)` is about to become plain."""
    if slot in _BY_GRAPH[graph].of_calls:
        source = current_source()
        if not _ONLY_LOOKS.match(getline(*file_and_line(source))):
            graph.conversions.append((len(graph.ops), slot, source))


def refuse_conversions(graph: Graph, controls: Collection[int], last: int) -> None:
    """Raise if the nodes up to `last` may have read a converted result of the `controls`."""
    early = [(slot, source) for nodes, slot, source in graph.conversions if nodes <= last]
    varying = graph.wiring.downstream(controls) if early else ()
    for slot, source in early:
        if graph.wiring.producer[slot] in varying:
            raise UnsupportedError(
                "At {}:{}, the result of a functional at a taped argument became plain, before the "
                "model had ended. That loses its derivative. Go on with the Array itself. For a "
                "log or a constant, take its `.value`.".format(*file_and_line(source))
            )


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
