"""Leaves steps out of the picture of a long run, whose log would otherwise grow without bound."""

from __future__ import annotations

from collections.abc import Container
from itertools import groupby

from tapekit.view.picture import Group, GroupKind, Look, Node, Role

MOST_NODES = 30_000

_LEFT_OUT = Look("not sampled", "steps", Role.BLOCK, results=("",))


def sampled(root: Group, alarmed: Container[int]) -> Group:
    """Changes an unfolded picture, so that each stretch of steps between two samples is one node.

    The first of the `alarmed` nodes of each line keeps its step, and so does the end of each loop.
    """
    nodes = root.nodes()
    stride = -(-len(nodes) // MOST_NODES)
    if stride <= 1:
        return root
    firsts = {node.look: node for node in reversed(nodes) if node.index in alarmed}
    needed, stand_ins, todo = set(firsts.values()), dict[Node, Node](), [root]
    for group in todo:
        if group.kind is GroupKind.LOOP and len(group.children) > 2 * stride:
            _thin(group, stride, needed, stand_ins)
        else:
            todo += [child for child in group.children if isinstance(child, Group)]
    for node in root.nodes():
        if any(maker in stand_ins for maker, _ in node.inputs):
            edges = [(stand_ins[e[0]], 0) if e[0] in stand_ins else e for e in node.inputs]
            node.inputs = [edge for edge in dict.fromkeys(edges) if edge[0] is not node]
    return root


def _thin(loop: Group, stride: int, needed: set[Node], stand_ins: dict[Node, Node]) -> None:
    steps = [step for step in loop.children if isinstance(step, Group)]
    inside = {step: step.nodes() for step in steps}
    kept = {*steps[::stride], steps[-1], *(s for s in steps if not needed.isdisjoint(inside[s]))}
    loop.children = []
    for is_kept, run in groupby(steps, kept.__contains__):
        stretch = list(run)
        if is_kept:
            loop.children += stretch
            continue
        nodes = [node for step in stretch for node in inside[step]]
        own = set(nodes)
        read = dict.fromkeys(edge for node in nodes for edge in node.inputs if edge[0] not in own)
        stand_in = Node(_LEFT_OUT, list(read), kept=sum(node.kept for node in nodes))
        stand_ins.update(dict.fromkeys(nodes, stand_in))
        first, last = stretch[0].number, stretch[-1].number
        label = f"step {first}" if first == last else f"steps {first}–{last}"
        loop.children.append(Group(label, GroupKind.STEP, [stand_in], number=first))
