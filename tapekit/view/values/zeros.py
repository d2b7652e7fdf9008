"""Finds where an adjoint dies: at a node whose output has one, and that passes none back."""

from __future__ import annotations

from collections.abc import Iterator

from tapekit.ops.ufuncs import ONE_SIDED
from tapekit.sweeps.subgraph import Subgraph
from tapekit.view.values.readings import Readings

_FLOORS, _CEILINGS = ("maximum", "fmax"), ("minimum", "fmin")
_CLIPS = ONE_SIDED["maximum", 1], ONE_SIDED["minimum", -1]


def behind_zero_gradient(readings: Readings, path: Subgraph, control: int) -> dict[int, str]:
    """The nodes that keep every derivative from a control, each with the reason."""
    wiring, adjoints, found = path.graph.wiring, readings.adjoints, dict[int, str]()
    dead = {control} if adjoints.get(control) == 0 else set[int]()
    for slot in (todo := list(dead)):
        for node in wiring.consumers[slot]:
            outputs = [s for s in wiring.outputs[node] if s in adjoints and s not in path.free]
            if node not in found and any(adjoints[s] for s in outputs):
                found[node] = _reason(readings, node, slot)
            new = [s for s in outputs if not adjoints[s] and s not in dead]
            dead.update(new)
            todo += new
    return found


def dead_choices(readings: Readings, path: Subgraph) -> Iterator[tuple[int, str]]:
    """Each `clip`, `maximum` or `minimum` that passes nothing back, whatever other paths do."""
    wiring, adjoints = path.graph.wiring, readings.adjoints
    for node, (op, *_) in zip(path.numbers, path.nodes):
        if op.name in _FLOORS + _CEILINGS and adjoints.get(wiring.outputs[node][0]):
            varying = [slot for slot in wiring.inputs[node] if slot in adjoints]
            if len(varying) == 1 and (
                not adjoints[varying[0]] or _always_loses(readings, node, varying[0])
            ):
                yield node, _reason(readings, node, varying[0])


def _always_loses(readings: Readings, node: int, slot: int) -> bool:
    graph, ranges = readings.graph, readings.ranges
    own, result = ranges.get(slot), ranges.get(graph.wiring.outputs[node][0])
    if own is None or result is None:
        return False
    return own[1] < result[0] if graph.op(node).name in _FLOORS else own[0] > result[1]


def _reason(readings: Readings, node: int, slot: int) -> str:
    """Why `node` passes nothing back to its operand `slot`."""
    op, inputs = readings.graph.ops[node], readings.graph.wiring.inputs[node]
    name, is_zero = op and op.name, [readings.ranges.get(s) == (0, 0) for s in inputs]
    if getattr(op, "rule", None) in _CLIPS:
        return "the clip is saturated"
    if name in _FLOORS + _CEILINGS:
        return f"the {name} is dead, as it takes its other operand"
    if name in ("where", "select"):
        return f"the {name} takes another branch"
    if all(zero for s, zero in zip(inputs, is_zero) if s == slot):
        is_square = name == "square" or (
            name == "power" and readings.ranges.get(inputs[1]) == (2, 2)
        )
        if is_square or (name in ("multiply", "matmul", "dot") and len(set(inputs)) == 1):
            return "a square at zero has no slope"
    if name in ("multiply", "matmul", "dot") and any(is_zero):
        return "the other factor is zero"
    if name in ("add", "subtract", "sum"):
        return "its terms cancel"
    return "its slope is zero here"
