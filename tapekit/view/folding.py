"""Lays the passes of each loop over each other, so that one body stands for them all.

Passes need not be equal. Blocks match by their line of code, and one that only some passes have
says so.
"""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tapekit.view.picture import NO_HEADING, Edge, Group, GroupKind, Look, Node, Role
from tapekit.view.words import position, readable

Passes = tuple[tuple[Group, Group], ...]
"""For each loop around a node, from the outside in: the folded loop, and which pass it is in."""

_DIGITS = re.compile(r"\d+")
_FEWEST_PASSES = 3
_CANDIDATES = 12
"""How often one line may run within a pass, for that pass to be found."""
_FEWEST_NODES = 12
"""A shorter stretch of single nodes reads better as it is."""


@dataclass
class _Overlay:
    """A group of the folded picture, while it grows."""

    group: Group
    members: list[Group] = field(default_factory=list)
    bodies: int = 0
    """How many groups have been laid on it: its members, or for a loop their passes."""
    children: dict[Hashable, Node | _Overlay] = field(default_factory=dict)


def folded(root: Group) -> Group:
    return _Folder().run(root)


class _Folder:
    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.keys: dict[Look, int] = {}
        self.images: dict[Node, tuple[Node, Passes]] = {}
        self.todo: deque[tuple[_Overlay, Group, Passes]] = deque()
        self.overlays: list[_Overlay] = []

    def run(self, root: Group) -> Group:
        top = self._overlay(root)
        self.todo.append((top, root, ()))
        while self.todo:
            self._lay(*self.todo.popleft())
        for overlay in self.overlays:
            for number, child in enumerate(overlay.children.values(), 1):
                if isinstance(child, Node):
                    child.index = number if child.look.operation else -1
                    self._finish_node(child, overlay.bodies)
                else:
                    _finish_group(child, overlay.bodies)
                overlay.group.children.append(child if isinstance(child, Node) else child.group)
        return top.group

    def _overlay(self, group: Group) -> _Overlay:
        self.overlays.append(_Overlay(Group(group.label, group.kind, heading=group.heading)))
        return self.overlays[-1]

    def _key(self, child: Node | Group) -> int:
        """Equal for what the same code recorded. Numbers in names do not tell them apart."""
        if isinstance(child, Group) and child.heading is not NO_HEADING:
            return self._number(child.heading)
        if isinstance(child, Group):
            last: Node | Group = child
            for _ in range(20):
                last = last.children[-1] if isinstance(last, Group) else last
            end = self._key(last) if isinstance(last, Node) else None
            return self._number((child.kind, _DIGITS.sub("", child.label), end))
        look = child.look
        if look not in self.keys:
            line = position(look.source)
            role = look.operation is None and look.role
            self.keys[look] = self._number((_DIGITS.sub("", look.label), line, role))
        return self.keys[look]

    def _number(self, key: Hashable) -> int:
        return self.numbers.setdefault(key, len(self.numbers))

    def _lay(self, overlay: _Overlay, body: Group, passes: Passes) -> None:
        overlay.bodies += 1
        children, keys = body.children, list(map(self._key, body.children))
        while len(keys) > 2 and (looped := _with_loops(children, keys)):
            children, keys = looped, list(map(self._key, looped))
        seen: dict[int, int] = {}
        for child, key in zip(children, keys):
            seen[key] = count = seen.get(key, 0) + 1
            image = overlay.children.get((key, count))
            if isinstance(child, Node):
                if not isinstance(image, Node):
                    image = overlay.children[key, count] = Node(child.look, [])
                    image.members = []
                image.members.append(child)  # type: ignore[attr-defined]
                self.images[child] = image, passes
                continue
            if not isinstance(image, _Overlay):
                image = overlay.children[key, count] = self._overlay(child)
            image.members.append(child)
            if child.kind is not GroupKind.LOOP:
                self.todo.append((image, child, passes))
                continue
            # The fullest pass goes first, and so sets the order.
            steps = [step for step in child.children if isinstance(step, Group)]
            for step in sorted(steps, key=lambda step: -len(step.children)):
                self.todo.append((image, step, (*passes, (image.group, step))))

    def _finish_node(self, node: Node, bodies: int) -> None:
        inputs: dict[Edge, None] = {}
        carried: dict[Edge, None] = {}
        images = self.images
        for member in node.members:
            node.kept += member.kept
            passes = images[member][1]
            for maker, port in member.inputs:
                image, others = images[maker]
                is_carried = others is not passes and _in_other_pass(passes, others)
                (carried if is_carried else inputs)[image, port] = None
        node.inputs, node.carried = list(inputs), [e for e in carried if e not in inputs]
        node.look = _merged([member.look for member in node.members], bodies)


def _in_other_pass(one: Passes, other: Passes) -> bool:
    for (loop, step), (other_loop, other_step) in zip(one, other):
        if step is not other_step:
            return loop is other_loop
    return False


def _with_loops(children: list[Node | Group], keys: list[int]) -> list[Node | Group]:
    """`children` with each stretch that repeats made a loop. Empty if there is none."""
    result: list[Node | Group] = []
    done = 0
    for start, period, passes in _repeats(keys):
        end = start + period * passes
        if end - start < _FEWEST_NODES and all(isinstance(c, Node) for c in children[start:end]):
            continue
        steps = [
            Group("", GroupKind.STEP, children[i : i + period]) for i in range(start, end, period)
        ]
        result += [*children[done:start], Group("repeated", GroupKind.LOOP, list(steps))]
        done = end
    return result + children[done:] if result else []


class _Repeat(NamedTuple):
    start: int
    period: int
    passes: int


def _repeats(items: Sequence[Hashable]) -> list[_Repeat]:
    """The parts of `items` that repeat, from left to right. Each is as long as can be."""
    size = len(items)
    if size - len(set(items)) < _FEWEST_PASSES - 1:
        return []
    following: list[int] = [size] * size
    seen: dict[Hashable, int] = {}
    for k in reversed(range(size)):
        following[k] = seen.get(items[k], size)
        seen[items[k]] = k
    found, start = [], 0
    while start < size:
        best, again = _Repeat(start, 1, 1), following[start]
        for _ in range(_CANDIDATES):
            period = again - start
            if start + _FEWEST_PASSES * period > size:
                break
            end = again
            while end < size and items[end] == items[end - period]:
                end += 1
            passes = (end - start) // period
            if passes >= _FEWEST_PASSES and passes * period > best.passes * best.period:
                best = _Repeat(start, period, passes)
            again = following[again]
            while again < start + best.passes * best.period:  # It may be an inner loop.
                again = following[again]
        if best.passes > 1:
            found.append(best)
        start += best.passes * best.period
    return found


def _merged(looks: Sequence[Look], bodies: int) -> Look:
    if len(looks) == bodies == 1:
        return looks[0]
    counts = Counter(looks)
    role = next(role for role in Role if any(look.role is role for look in counts))
    look = next(look for look, _ in counts.most_common() if look.role is role)
    pruned = sum(count for other, count in counts.items() if other.role is Role.PRUNED)
    notes = [
        look.note,
        _share(len(looks), bodies),
        f"{pruned:,} pruned" if pruned and role is not Role.PRUNED else "",
        "shapes vary" if any(other.results != look.results for other in counts) else "",
    ]
    label = _span([other.label for other in counts])
    return replace(look, label=label, note=", ".join(filter(None, notes)))


def _finish_group(overlay: _Overlay, bodies: int) -> None:
    group, members = overlay.group, overlay.members
    if group.kind is GroupKind.LOOP:
        lengths = sorted(len(member.children) for member in members)
        times = f"{lengths[0]}" if lengths[0] == lengths[-1] else f"{lengths[0]}–{lengths[-1]}"
        group.label = f"{max(members, key=lambda loop: len(loop.children)).label} × {times}"
    else:
        group.label = _span([member.label for member in members])
    group.note = _share(len(members), bodies)


def _share(count: int, bodies: int) -> str:
    """The first steps of a long loop often record less, which is not worth a word on each block."""
    return f"in {count:,} of {bodies:,}" if count < 0.95 * bodies else ""


def _span(labels: Sequence[str]) -> str:
    ordered = sorted(set(labels), key=lambda label: (len(label), label))
    if len(ordered) == 1:
        return ordered[0]
    return f"{readable(ordered[0], 25)} … {readable(ordered[-1], 25)}"
