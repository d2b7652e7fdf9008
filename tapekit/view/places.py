"""Turns the places of nodes into a tree of scopes, calls, loops, steps and statements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain

from tapekit.graph.calls import OWNERS, Call
from tapekit.graph.graph import Graph
from tapekit.graph.levels import Level, Levels, Nesting
from tapekit.graph.place import Iteration, Place, Scope
from tapekit.graph.statements import NOWHERE, Loop, Statement
from tapekit.view.headings import Headings
from tapekit.view.picture import NO_HEADING, Group, GroupKind, Heading, Look, Node, Role
from tapekit.view.words import position, readable


class Places:
    """Takes the nodes in running order, and makes each group when its first node arrives."""

    def __init__(
        self, root: Group, nodes: Iterable[tuple[Graph, Iterable[int]]], headings: Headings
    ) -> None:
        """`nodes` lists all nodes that `group` will be given."""
        calls = chain.from_iterable(graph.calls_of(some) for graph, some in nodes)
        self.levels, self._headings = Levels(calls, headings.sites), headings
        self._path: Nesting = [None], [NOWHERE]
        self._open = [root, root]
        """The root, and then the group of each level of `_path`."""
        self._call: Call | None = None
        self._place, self._first, self._site = Place(), NOWHERE, NOWHERE
        """The last node's place, the first instruction of its statement, and its own."""
        self._loops: list[tuple[Group, Group]] = []
        """The loops that no `timestepper` drives, each with its parent."""
        self._libraries: list[tuple[Group, Group]] = []
        """Calls of a library, each with its parent."""

    def group(self, graph: Graph, node: int) -> Group:
        place, source, call = graph.places[node], graph.sources[node], graph.calls[node]
        last = self._site
        if call is self._call and place is self._place and source and last.statement:
            site = self.levels.sites.of(*source)
            if site.statement is last.statement and site.order >= last.order:
                self._site = site
                return self._open[-1]
        if call is not self._call and graph.is_argument(node) and self.levels.is_outside(call):
            call = None
        self._path[1][-1] = last
        path = self.levels.of(place, source, call)
        self._enter(path, *self._shared(path, place))
        self._path, self._call, self._place, self._site = path, call, place, path[1][-1]
        return self._open[-1]

    def add_value(self, node: Node, is_read: bool) -> None:
        """Put a value just before or after the current statement, where it stays in sight."""
        siblings = self._open[-2].children
        is_before = is_read and self._open[-1] is not self._open[-2]
        siblings.insert(len(siblings) - is_before, node)

    def _shared(self, path: Nesting, place: Place) -> tuple[int, bool]:
        """How many levels stay open, and whether the last is a loop that starts a new iteration."""
        (old, old_sites), (new, new_sites) = self._path, path
        count, most = 0, min(len(old), len(new)) - 1
        while count < most and old[count] is new[count]:
            count += 1
        before, now = old_sites[count], new_sites[count]
        goes_back = now.order < before.order
        if isinstance(turn := new[count], Iteration) and isinstance(old[count], Iteration):
            goes_back = not turn.number
        elif now.order == before.order and not now.is_inline:
            goes_back = place.timestep != self._place.timestep or _is_again(old[count], new[count])
        if now.statement and before.statement and goes_back:
            # Under a debugger, the runs of a function from one instruction share their call.
            while count and isinstance(new[count - 1], Call) and not now.loops:
                count -= 1
            return count, bool(count) and isinstance(new[count - 1], Loop)
        if now.statement is before.statement and isinstance(old[count], Statement):
            if new[count] is old[count]:
                return count + 1, False
            if isinstance(new[count], Call):
                group, heading = self._open[-1], self._headings.part(self._first, before)
                group.label, group.heading = heading.label, heading
        return count, False

    def _enter(self, path: Nesting, count: int, turns: bool) -> None:
        groups, headings = self._open, self._headings
        del groups[count + 1 :]
        if turns:
            loop = groups[-2].children[-1]
            if not (isinstance(loop, Group) and loop.children[-1] is groups[-1]):
                loop = next(g for g, _ in reversed(self._loops) if g.children[-1] is groups[-1])
            groups[-1] = _next_step(loop)
        for level, site in zip(path[0][count:], path[1][count:]):
            group = parent = groups[-1]
            if isinstance(level, Iteration):
                group = _add_step(parent, level.number, headings.loop(self.levels.loop_of(level)))
            elif isinstance(level, Scope):
                kind = GroupKind.SUB_TAPE if level.is_sub_tape else GroupKind.SCOPE
                parent.children.append(group := Group(readable(level.name), kind))
            elif isinstance(level, Call):
                group = _add(parent, GroupKind.CALL, headings.call(level, site))
                if OWNERS[level.code.co_filename] and site.statement:
                    self._libraries.append((group, parent))
            elif isinstance(level, Loop):
                self._loops.append(
                    (loop := _add(parent, GroupKind.LOOP, headings.loop(level)), parent)
                )
                group = _next_step(loop)
            elif level is not None:
                group = _add(parent, GroupKind.STATEMENT, headings.statement(level))
                self._first = site
            groups.append(group)

    def finish(self) -> None:
        """Drop the levels that say nothing, now that all nodes are there."""
        for group, parent in self._libraries:
            nodes = group.nodes()
            ends = [end for end, node in enumerate(nodes, 1) if node.look.operation]
            # The user's own call says more than a library's scopes around one block.
            if len(ends) == 1:
                group.kind, group.children = GroupKind.STATEMENT, [*nodes[: ends[0]]]
                if values := nodes[ends[0] :]:
                    after = parent.children.index(group) + 1
                    parent.children[after:after] = values
        for loop, _ in self._loops:
            if len(loop.children) == 1:
                _split(loop)
        turning = {loop.heading for loop, _ in self._loops if len(loop.children) > 1}
        for loop, parent in reversed(self._loops):
            if loop.heading not in turning and loop in parent.children:
                at = parent.children.index(loop)
                parent.children[at : at + 1] = loop.groups()[1].children


def _is_again(old: Level, new: Level) -> bool:
    """Whether two levels that one instruction opened show that it ran twice."""
    if isinstance(old, Call) and isinstance(new, Call):
        ours, theirs = old, new
        while ours.caller is not theirs.caller and ours.caller and theirs.caller:
            ours, theirs = ours.caller, theirs.caller  # Out of a comprehension or a decorator.
        was_inside = ours.caller is not None and ours.caller.code.co_name.endswith(
            ("comp>", "expr>")
        )
        return theirs.is_direct and ours.code is theirs.code and not was_inside
    return isinstance(old, Scope) and isinstance(new, Scope)


def _add(parent: Group, kind: GroupKind, heading: Heading) -> Group:
    parent.children.append(group := Group(heading.label, kind, [], "", 0, heading))
    return group


def _next_step(loop: Group) -> Group:
    loop.number = number = len(loop.children)
    loop.children.append(step := Group(f"step {number}", GroupKind.STEP, [], "", number))
    return step


def _split(loop: Group) -> None:
    """Find the iterations of a loop that records at one instruction, and so never jumps back."""
    _, step, *inside = loop.groups()
    if len(step.children) != 1 or [group.kind for group in inside] != [GroupKind.STATEMENT]:
        return
    nodes, heading = step.nodes(), inside[0].heading
    looks: set[Look] = {node.look for node in nodes}
    if len({position(look.source) for look in looks}) > 1:
        return
    names = [node.look.operation for node in nodes]
    periods = (n for n in range(1, len(names) + 1) if not len(names) % n)
    period = next(n for n in periods if names[n:] == names[:-n])
    loop.children = []
    for start in range(0, len(nodes), period):
        _add(_next_step(loop), GroupKind.STATEMENT, heading).children += nodes[
            start : start + period
        ]


def _add_step(parent: Group, number: int, heading: Heading) -> Group:
    """A new time step, in the loop that `parent` ends with if it continues that."""
    loop = parent.children[-1] if parent.children else None
    is_loop = isinstance(loop, Group) and loop.kind is GroupKind.LOOP and loop.heading is heading
    if not (is_loop and isinstance(loop, Group) and loop.number < number):
        loop = _add(parent, GroupKind.LOOP, heading)
    step = Group(f"step {number}", GroupKind.STEP, number=number)
    loop.children.append(step)
    loop.label, loop.number = steps_label(loop.children), number
    return step


def steps_label(steps: Sequence[Node | Group]) -> str:
    first, last = steps[0], steps[-1]
    assert isinstance(first, Group) and isinstance(last, Group)
    return f"steps {first.number}–{last.number}" if first is not last else "1 step"


def group_by_timestep(root: Group, places: list[Place]) -> None:
    """Add the steps of a recording that calls `end_timestep` itself, where no loop shows them."""
    spans: dict[Group, set[int]] = {}
    for group in reversed(root.groups()):
        inside = [
            spans[child] if isinstance(child, Group) else
            {places[child.index].timestep} if child.index >= 0 else set()
            for child in group.children
        ]  # fmt: skip
        found = set().union(*inside)
        spans[group] = {min(found), max(found)} if found else found
        if len(found) < 2 or any(len(span) > 1 for span in inside):
            continue
        if group.kind is GroupKind.LOOP:
            group.label = steps_label(group.children)
            continue
        children, group.children, step = group.children, [], None
        for child, span in zip(children, inside):
            if span and (step is None or step.number not in span):
                step = _add_step(group, min(span), NO_HEADING)
            (step or group).children.append(child)


def steps_of(graph: Graph, nodes: Iterable[int]) -> dict[int, int]:
    """The iteration of the outermost loop that each of `nodes` is in, if it is in one."""
    root, everything = Group("", GroupKind.SCOPE), range(len(graph.ops))
    places = Places(root, [(graph, everything)], Headings())
    for index in everything:
        look = Look("", graph.label(index), Role.BLOCK, source=graph.sources[index])
        places.group(graph, index).children.append(Node(look, [], index))
    places.finish()
    wanted, found = set(nodes), dict[int, int]()
    for step in reversed(root.groups()):
        if step.kind is GroupKind.STEP:
            found.update({node.index: step.number for node in step.nodes() if node.index in wanted})
    return found
