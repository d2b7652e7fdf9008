"""What each block and control is to a functional, and why a derivative passes it by."""

from __future__ import annotations

from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ops.discrete import Query, StopGradient
from tapekit.ops.elementwise import Elementwise
from tapekit.sweeps.subgraph import Subgraph
from tapekit.view.picture import Role
from tapekit.view.subject import Subject

Marking = tuple[Role, str]

_PLAIN: Marking = Role.BLOCK, ""
_ON_PATH: Marking = Role.PATH, ""
_STOP: Marking = Role.STOP, "no derivative crosses it"
_DEAD_END: Marking = Role.PRUNED, "no output depends on it"
_CONSTANT: Marking = Role.PRUNED, "it depends on no control"
_REPLAYED: Marking = Role.PRUNED, "replayed, not differentiated"


def helpers_of(graph: Graph, node: int) -> list[int]:
    """The nodes, such as factorisations, whose derivative is a part of this node's own."""
    op, wiring = graph.ops[node], graph.wiring
    if op is None or isinstance(op, Elementwise) or len(wiring.inputs[node]) < 2:
        return []
    helpers = []
    for slot in wiring.inputs[node]:
        maker, spec = wiring.producer[slot], graph.specs[slot]
        if maker == LEAF or spec is None:
            continue
        is_factor = isinstance(graph.ops[maker], Query) and spec.continuous
        if spec.dtype == object or (is_factor and {*wiring.inputs[maker]} < {*wiring.inputs[node]}):
            helpers.append(maker)
    return sorted(helpers)  # One may read another.


def _serves_path(subgraph: Subgraph, helper: int) -> bool:
    """Whether a node is the helper of one on the path, and varies with the controls."""
    graph, wiring = subgraph.graph, subgraph.graph.wiring
    return not subgraph.active.isdisjoint(wiring.inputs[helper]) and any(
        not subgraph.active.isdisjoint(wiring.outputs[reader])
        and helper in helpers_of(graph, reader)
        for slot in wiring.outputs[helper]
        for reader in wiring.consumers[slot]
    )


def block_markings(subject: Subject) -> dict[int, Marking]:
    graph, subgraph = subject.store.graph, subject.subgraph
    markings = dict.fromkeys(subject.nodes, _PLAIN)
    others = markings.keys() - (subgraph.numbers if subgraph else ())
    if subgraph is not None:
        markings.update(dict.fromkeys(subgraph.numbers, _ON_PATH))
    if subgraph is not None and others:
        ends = graph.wiring.written_by(graph.guards).union(subgraph.outputs)
        needed = graph.wiring.upstream(ends, subgraph.free)
        varying = graph.wiring.downstream(subgraph.inputs, subgraph.free)
        for node in others:
            if node in needed and _serves_path(subgraph, node):
                markings[node] = _ON_PATH
            elif node in needed:
                markings[node] = _REPLAYED if node in varying else _CONSTANT
            else:
                markings[node] = _DEAD_END
    markings.update({node: _STOP for node in others if type(graph.ops[node]) is StopGradient})
    return markings


def value_markings(subgraph: Subgraph) -> dict[int, Marking]:
    """By slot, for the controls and the outputs."""
    markings: dict[int, Marking] = {
        slot: (Role.OUTPUT, "" if slot in subgraph.active else "no derivative reaches it")
        for slot in subgraph.outputs
    }
    markings.update(dict.fromkeys(subgraph.inputs, (Role.CONTROL, "")))
    markings.update({slot: (Role.UNUSED, why) for slot, why in unused_controls(subgraph).items()})
    return markings


def unused_controls(subgraph: Subgraph) -> dict[int, str]:
    """The slots of the controls whose derivative is always zero, each with the reason."""
    graph, wiring = subgraph.graph, subgraph.graph.wiring
    unused = set(subgraph.inputs) - wiring.read_by(subgraph.numbers) - set(subgraph.outputs)
    if not unused:
        return {}
    needed = wiring.upstream(subgraph.outputs, subgraph.free)
    stops = [node for node in needed if type(graph.ops[node]) is StopGradient]
    stopped = wiring.read_by(wiring.upstream(wiring.read_by(stops), subgraph.free).union(stops))
    read = wiring.read_by(needed)
    return {
        slot: "it reaches the output only through stop_gradient"
        if slot in stopped
        else "it reaches the output only through masks or indices"
        if slot in read
        else "it does not reach the output"
        for slot in subgraph.inputs
        if slot in unused
    }
