"""Drops dead code, and finds where each value dies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress

from tapekit.ir.function import Function, Node
from tapekit.ir.packed import packed
from tapekit.ir.types import Slots


def pruned(function: Function, is_final: bool = True) -> Function:
    """`function` without the nodes that its outputs do not need.

    If it `is_final`, it will be run and not differentiated. Operands that are there only for their
    tangents are then dropped too.
    """
    wanted, nodes = set(function.outputs), []
    for node in reversed(function.nodes):
        op, inputs, outputs, origin = node
        if wanted.isdisjoint(outputs) and not op.has_effect:
            continue
        if is_final and op.is_multiple:
            op, taken, given = op.narrowed(tuple(map(wanted.__contains__, outputs)))
            inputs = inputs[: op.arity] if taken is None else _chosen(inputs, taken)
            node = Node(op, inputs, packed([*compress(outputs, given)]), origin)
        elif is_final and op.arity is not None:
            node = Node(op, inputs := inputs[: op.arity], outputs, origin)
        wanted.update(inputs)
        nodes.append(node)
    return function.replace(nodes[::-1])


def _chosen(slots: Slots, positions: Sequence[int]) -> Slots:
    return packed([*map(tuple(slots).__getitem__, positions)])


def deaths(nodes: Sequence[Node], lasting: Iterable[int]) -> list[Slots]:
    """For each node, the slots that die after it has run. The `lasting` ones never do."""
    seen: set[int] = set(lasting)
    found = []
    for _, inputs, outputs, _ in reversed(nodes):
        dead = []
        for slot in inputs + outputs:
            if slot not in seen:
                seen.add(slot)
                dead.append(slot)
        found.append(packed(dead))
    return found[::-1]


def needed_by(function: Function, slots: Iterable[int]) -> set[int]:
    """`slots`, and all slots whose tangents theirs may depend on."""
    wanted = set(slots)
    for op, inputs, outputs, _ in reversed(function.nodes):
        if op.differentiable and not wanted.isdisjoint(outputs):
            wanted.update(inputs)
    return wanted
