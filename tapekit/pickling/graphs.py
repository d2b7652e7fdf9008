"""Nodes of a graph as flat lists, which pickle quickly and without recursion."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pyadjoint import AdjFloat

from tapekit.arrays.variable import ArrayVariable
from tapekit.graph.calls import Call, Source, common_call, source_key
from tapekit.graph.graph import Graph
from tapekit.graph.logs import Sides
from tapekit.graph.place import Place
from tapekit.graph.wiring import LEAF
from tapekit.ir.op import Op
from tapekit.ir.types import Slots, Spec
from tapekit.tape.variables import FloatVariable, variable_of

_NOTES = "tf_name", "made_at"
"""What pictures and errors read from a variable."""


class FlatGraph(NamedTuple):
    callers: list[Call]
    """All calls, each after its own caller, so that pickle does not recurse through a deep
    stack."""
    ops: list[Op]
    inputs: list[Slots]
    outputs: list[int]
    places: list[Place]
    sources: list[Source | None]
    calls: list[Call | None]
    specs: list[Spec]
    variables: list[bool | float]
    """By slot: False for a constant, True for an array, and the value of an `AdjFloat`."""
    notes: list[tuple[int, str, Any]]
    sides: dict[int, tuple[Sides, ...]]

    @staticmethod
    def of(graph: Graph, nodes: Sequence[int], slots: Mapping[int, int]) -> FlatGraph:
        """`slots` maps old slots to new ones, in order. None of `nodes` may be foreign."""
        wiring, renumber = graph.wiring, slots.__getitem__
        variables = [graph.variables[slot] for slot in slots]
        lines: dict[Any, Source | None] = {}
        sources = (graph.sources[node] for node in nodes)
        calls = [graph.calls[node] for node in nodes]
        return FlatGraph(
            _outside_in(calls),
            [graph.op(node) for node in nodes],
            [tuple(map(renumber, wiring.inputs[node])) for node in nodes],
            [slots[wiring.outputs[node][0]] for node in nodes],
            [graph.places[node] for node in nodes],
            [lines.setdefault(source_key(source), source) for source in sources],
            calls,
            [graph.spec(slot) for slot in slots],
            [v.own_value() if isinstance(v, FloatVariable) else v is not None for v in variables],
            [
                (slot, name, note)
                for name in _NOTES
                for slot, variable in enumerate(variables)
                if (note := getattr(variable, name, None))
            ],
            {k: sides for k, node in enumerate(nodes) if (sides := graph.sides[node])},
        )

    def fill(self, graph: Graph) -> None:
        """Give an empty graph these nodes, with variables of their own."""
        producers = {slot: node for node, slot in enumerate(self.outputs)}
        for slot, (kind, spec) in enumerate(zip(self.variables, self.specs)):
            variable = None
            if kind is not False:
                variable = ArrayVariable(spec) if kind is True else variable_of(AdjFloat(kind))
            graph.add_slot(variable, spec, producers.get(slot, LEAF))
        for slot, name, note in self.notes:
            setattr(graph.variables[slot], name, note)
        for op, inputs, output, place, source, call in zip(
            self.ops, self.inputs, self.outputs, self.places, self.sources, self.calls
        ):
            graph.add_node(op, None, inputs, (output,), place, source, call)
        for node, sides in self.sides.items():
            graph.sides.add(node, sides)


def _outside_in(calls: list[Call | None]) -> list[Call]:
    """The calls and their callers, outermost first, without those that are around all of them."""
    common = common_call(calls)
    found = dict.fromkeys(shared := common.path() if common else [])
    for call in calls:
        new = []
        while call is not None and call not in found:
            new.append(call)
            call = call.caller
        found.update(dict.fromkeys(reversed(new)))
    return list(found)[len(shared) :]
