"""Groups the children of long scopes into ranges, so that each scope can be taken in."""

from __future__ import annotations

from itertools import groupby, islice, takewhile

from tapekit.view.picture import Group, GroupKind, Node
from tapekit.view.places import steps_label
from tapekit.view.words import readable

_MOST_CHILDREN = 30

Children = list[Node | Group]


def bounded(root: Group) -> Group:
    """Changes `root`, so that no group has more than `_MOST_CHILDREN`."""
    todo = [root]
    for group in todo:
        if len(group.children) > _MOST_CHILDREN:
            group.children = _in_ranges(group.children)
        todo += [child for child in group.children if isinstance(child, Group)]
    return root


def _in_ranges(children: Children) -> Children:
    """`children` in ranges. Scopes, and the values at either end, stay outside if there is room."""
    ends = [False] * len(children)
    if not all(map(_is_value, children)):
        for inwards in (range(len(children)), range(len(children))[::-1]):
            for i in takewhile(lambda i: _is_value(children[i]), inwards):
                ends[i] = True
    scopes = [at_end or isinstance(child, Group) for at_end, child in zip(ends, children)]
    for stays in (scopes, ends, [False] * len(children)):
        rest = iter(children)
        runs = [(staying, list(islice(rest, len(list(run))))) for staying, run in groupby(stays)]
        if sum(len(run) if staying else 1 for staying, run in runs) <= _MOST_CHILDREN - 10:
            break
    size = 10
    while sum(len(run) if stay else -(-len(run) // size) for stay, run in runs) > _MOST_CHILDREN:
        size *= 10
    result: Children = []
    for staying, run in runs:
        for part in (run[start : start + size] for start in range(0, len(run), size)):
            result += (
                part if staying or len(part) == 1 else [Group(_label(part), GroupKind.RANGE, part)]
            )
    return result


def _is_value(child: Node | Group) -> bool:
    return isinstance(child, Node) and child.look.operation is None


def _label(part: Children) -> str:
    first, last = part[0], part[-1]
    if isinstance(first, Group) and first.kind is GroupKind.STEP:
        return steps_label(part)
    numbers = [child.index for child in part if isinstance(child, Node) and child.index >= 0]
    if 2 * len(numbers) > len(part):
        return f"blocks {numbers[0]}–{numbers[-1]}"
    names = [c.label if isinstance(c, Group) else c.look.label for c in (first, last)]
    return " … ".join(readable(name, 25) for name in names)
