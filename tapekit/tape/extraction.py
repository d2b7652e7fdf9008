"""Copies a part of a recording into a function that stands alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tapekit.graph.place import Place, Scope
from tapekit.ir.collector import building
from tapekit.ir.op import OUTPUT
from tapekit.sweeps.closure import Closure
from tapekit.sweeps.store import Store


@building
def extracted(
    old: Store,
    nodes: Iterable[int],
    inputs: Sequence[int],
    outputs: Sequence[int],
    first: Mapping[int, int] | None = None,
    scope: Scope | None = None,
) -> tuple[Closure, dict[int, int]]:
    """The function of these nodes, and the new number of each slot.

    All that they read besides `inputs` becomes a constant. `first` maps slots to earlier ones with
    the same value. Scopes are named relative to `scope`.
    """
    new, graph, wiring, first = Store(), old.graph, old.graph.wiring, first or {}
    relative = _RelativeScopes(scope)
    slots = {slot: new.add_slot(graph.variables[slot], graph.specs[slot], None) for slot in inputs}

    def number(slot: int) -> int:
        slot = first.get(slot, slot)
        if slot not in slots:
            slots[slot] = new.add_slot(None, graph.specs[slot], old.values[slot])
        return slots[slot]

    for node in sorted(nodes):
        op, (output,), ins = graph.op(node), wiring.outputs[node], map(number, wiring.inputs[node])
        read, spec = tuple(ins), graph.spec(output)
        slot = slots[output] = new.add_slot(graph.variables[output], spec, None, len(new.graph.ops))
        place = Place(relative[graph.places[node].scope])
        new.graph.sides.add(len(new.graph.ops), graph.sides[node])
        new.graph.add_node(op, None, read, (slot,), place, graph.sources[node], graph.calls[node])
        active = [not new.graph.is_constant(s) and new.graph.spec(s).continuous for s in read]
        new.kept[slot] = not spec.shape
        for position in op.kept(tuple(active)):
            new.kept[slot if position == OUTPUT else read[position]] = True
    results = list(map(number, outputs))
    return Closure(new, [slots[slot] for slot in inputs], results), slots


class _RelativeScopes(dict[Scope | None, Scope | None]):
    """Each scope, as seen from inside `start`."""

    def __init__(self, start: Scope | None) -> None:
        super().__init__({start: None, None: None})

    def __missing__(self, scope: Scope) -> Scope:
        relative = self[scope] = Scope(
            scope.name, self[scope.parent], scope.is_sub_tape, scope.anchor
        )
        return relative
