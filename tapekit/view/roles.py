"""What each block and control is to a functional, and why a derivative passes it by."""

from __future__ import annotations

from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ops.discrete import Query, StopGradient
from tapekit.ops.elementwise import Elementwise
from tapekit.sweeps.plan import Plan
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
    """Factorisations and the like, whose derivative is a part of this node's own."""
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
    return helpers


def serves_path(plan: Plan, helper: int) -> bool:
    """Whether a node is the helper of one on the path, and varies with the controls."""
    graph, wiring = plan.graph, plan.graph.wiring
    return not plan.active.isdisjoint(wiring.inputs[helper]) and any(
        not plan.active.isdisjoint(wiring.outputs[reader]) and helper in helpers_of(graph, reader)
        for slot in wiring.outputs[helper]
        for reader in wiring.consumers[slot]
    )


def block_markings(subject: Subject) -> dict[int, Marking]:
    graph, plan = subject.store.graph, subject.plan
    markings = dict.fromkeys(subject.nodes, _PLAIN)
    others = markings.keys() - (plan.nodes if plan else ())
    if plan is not None:
        markings.update(dict.fromkeys(plan.nodes, _ON_PATH))
    if plan is not None and others:
        ends = graph.wiring.written_by(graph.guards).union(plan.outputs)
        needed = graph.wiring.upstream(ends, plan.free)
        varying = graph.wiring.downstream(plan.inputs, plan.free)
        for node in others:
            if node in needed and serves_path(plan, node):
                markings[node] = _ON_PATH
            elif node in needed:
                markings[node] = _REPLAYED if node in varying else _CONSTANT
            else:
                markings[node] = _DEAD_END
    markings.update({node: _STOP for node in others if type(graph.ops[node]) is StopGradient})
    return markings


def value_markings(plan: Plan) -> dict[int, Marking]:
    """By slot, for the controls and the outputs."""
    markings: dict[int, Marking] = {
        slot: (Role.OUTPUT, "" if slot in plan.active else "no derivative reaches it")
        for slot in plan.outputs
    }
    markings.update(dict.fromkeys(plan.inputs, (Role.CONTROL, "")))
    markings.update({slot: (Role.UNUSED, why) for slot, why in unused_controls(plan).items()})
    return markings


def unused_controls(plan: Plan) -> dict[int, str]:
    """The slots of the controls whose derivative is always zero, each with the reason."""
    graph, wiring = plan.graph, plan.graph.wiring
    unused = set(plan.inputs) - wiring.read_by(plan.nodes) - set(plan.outputs)
    if not unused:
        return {}
    needed = wiring.upstream(plan.outputs, plan.free)
    stops = [node for node in needed if type(graph.ops[node]) is StopGradient]
    stopped = wiring.read_by(wiring.upstream(wiring.read_by(stops), plan.free).union(stops))
    read = wiring.read_by(needed)
    return {
        slot: "it reaches the output only through stop_gradient"
        if slot in stopped
        else "it reaches the output only through masks or indices"
        if slot in read
        else "it does not reach the output"
        for slot in plan.inputs
        if slot in unused
    }
