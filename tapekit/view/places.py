"""Turns the places of nodes into a tree of scopes, loops and steps."""

from __future__ import annotations

from collections.abc import Sequence

from tapekit.graph.place import Iteration, Place, Scope
from tapekit.view.picture import Group, GroupKind, Node
from tapekit.view.words import readable

Key = tuple[Scope | None, Iteration | None]


class Places:
    """Makes each group when its first node arrives, so that groups stand in recording order."""

    def __init__(self, root: Group) -> None:
        self._groups: dict[Key, Group] = {(None, None): root}

    def group(self, place: Place) -> Group:
        key, missing = (place.scope, place.iteration), []
        while (group := self._groups.get(key)) is None:
            scope, turn = key
            is_step = turn is not None and (scope is None or turn.scope is scope)
            missing.append((key, turn if is_step else scope))
            key = (scope, turn and turn.outer) if is_step else (scope and scope.parent, turn)
        for key, level in reversed(missing):
            if isinstance(level, Iteration):
                group = add_step(group, level.number)
            elif level is not None:
                kind = GroupKind.SUB_TAPE if level.is_sub_tape else GroupKind.SCOPE
                group.children.append(group := Group(readable(level.name), kind))
            self._groups[key] = group
        return group


def add_step(parent: Group, number: int) -> Group:
    """A new step, in the loop that `parent` ends with if it continues that."""
    loop = parent.children[-1] if parent.children else None
    if not (isinstance(loop, Group) and loop.kind is GroupKind.LOOP and loop.number < number):
        parent.children.append(loop := Group("", GroupKind.LOOP))
    step = Group(f"step {number}", GroupKind.STEP, number=number)
    loop.children.append(step)
    loop.label, loop.number = steps_label(loop.children), number
    return step


def steps_label(steps: Sequence[Node | Group]) -> str:
    first, last = steps[0], steps[-1]
    assert isinstance(first, Group) and isinstance(last, Group)
    return f"steps {first.number}–{last.number}" if first is not last else "1 step"


def group_by_timestep(root: Group, places: list[Place]) -> None:
    """Add the steps of a recording that calls `end_timestep` itself, and so has no turns."""
    spans: dict[Group, set[int]] = {}
    for group in reversed(root.groups()):
        inside = [
            spans[child] if isinstance(child, Group) else
            {places[child.index].timestep} if child.index >= 0 else set()
            for child in group.children
        ]  # fmt: skip
        found = set().union(*inside)
        spans[group] = {min(found), max(found)} if found else found
        if len(found) < 2:
            continue
        children, group.children, step = group.children, [], None
        for child, span in zip(children, inside):
            if len(span) > 1:
                step = None
            elif span and (step is None or step.number not in span):
                step = add_step(group, *span)
            (step or group).children.append(child)
