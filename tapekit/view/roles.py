"""What each block and control is to a functional, and why a derivative passes it by."""

from __future__ import annotations

from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ops.discrete import StopGradient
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


def is_helper(graph: Graph, node: int) -> bool:
    """A factorisation, say. Its derivative is part of that of the nodes that read it."""
    return graph.ops[node] is not None and graph.spec(graph.wiring.outputs[node][0]).dtype == object


def helpers_of(graph: Graph, node: int) -> list[int]:
    makers = (graph.wiring.producer[slot] for slot in graph.wiring.inputs[node])
    return [maker for maker in makers if maker != LEAF and is_helper(graph, maker)]


def block_markings(subject: Subject) -> dict[int, Marking]:
    graph, plan = subject.store.graph, subject.plan
    markings = dict.fromkeys(subject.nodes, _PLAIN)
    others = markings.keys() - (plan.nodes if plan else ())
    if plan is not None:
        markings.update(dict.fromkeys(plan.nodes, _ON_PATH))
    if plan is not None and others:
        needed = graph.wiring.upstream(plan.outputs, plan.free)
        varying = graph.wiring.downstream(plan.inputs, plan.free)
        for node in others:
            op = graph.ops[node]
            if node in needed and is_helper(graph, node) and _serves(plan, node):
                markings[node] = _ON_PATH
            elif node in needed or (op is not None and op.is_guard):
                markings[node] = _REPLAYED if node in varying else _CONSTANT
            else:
                markings[node] = _DEAD_END
    markings.update({node: _STOP for node in others if type(graph.ops[node]) is StopGradient})
    return markings


def _serves(plan: Plan, helper: int) -> bool:
    wiring = plan.graph.wiring
    readers = wiring.consumers[wiring.outputs[helper][0]]
    return not (
        plan.active.isdisjoint(wiring.inputs[helper])
        or plan.active.isdisjoint(wiring.written_by(readers))
    )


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
