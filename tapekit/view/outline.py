"""A folded picture, opened as far as a page can hold. Drawings, text and tables start from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from numbers import Integral

from tapekit.errors import InputError
from tapekit.ir.collector import building
from tapekit.view.building import build
from tapekit.view.folding import folded
from tapekit.view.picture import Group, GroupKind, Node, Role, totals
from tapekit.view.ranges import bounded
from tapekit.view.subject import Subject
from tapekit.view.words import counted

_ROOM, _ROOM_ON_REQUEST = 40, 1000
"""How many blocks and scopes are in sight at most: by default, and with a `depth`."""


class Outline:
    @building
    def __init__(self, subject: Subject, depth: int | None = None) -> None:
        if depth is not None and not (isinstance(depth, Integral) and depth >= 0):
            raise InputError(
                f"depth is {depth!r}. Give the number of levels of scopes to open, from 0."
            )
        self.is_functional = subject.subgraph is not None
        self.root = bounded(folded(build(subject)))
        self.totals = totals(self.root)
        self.badges = subject.badges(self.root)
        self.room = _ROOM if depth is None else _ROOM_ON_REQUEST
        self.opened = self._opened(depth)
        """The open groups, level by level, each with its own level."""
        self.depth = depth

    def close_some(self) -> bool:
        """Close the deepest quarter of the open groups, if there are any."""
        count = len(self.opened)
        self.opened = dict(list(self.opened.items())[: max(1, 3 * count // 4)])
        return count > 1

    def _opened(self, depth: int | None) -> dict[Group, int]:
        room = self.room - len(self.root.children)
        opened, todo, functions = {self.root: 0}, [self.root], set[str]()
        for parent in todo:
            for child in parent.children if opened[parent] != depth else ():
                if not isinstance(child, Group) or len(child.children) > room:
                    continue
                if depth is not None or _opens_at_first(child, functions):
                    room -= len(child.children)
                    opened[child] = opened[parent] + 1
                    todo.append(child)
        return opened

    def rows(self) -> Iterator[tuple[Node | Group, str]]:
        """What is in sight, in order, with the lines of the tree that lead to it."""
        todo: list[tuple[Node | Group, str, str]] = [(self.root, "", "")]
        while todo:
            item, branch, indent = todo.pop()
            yield item, branch
            if isinstance(item, Group) and item in self.opened:
                for i, child in enumerate(reversed(item.children)):
                    fork, line = ("├─ ", "│  ") if i else ("└─ ", "   ")
                    todo.append((child, indent + fork, indent + line))

    def count_text(self, group: Group) -> str:
        total = self.totals[group]
        if total.inner and not total.blocks:
            return counted(total.inner, "inner block")
        text = counted(total.blocks, "block")
        if self.is_functional and total.on_path < total.blocks:
            text += f", {total.blocks - total.on_path:,} off the path"
        return text

    def operations(self, group: Group) -> str:
        """The names of the operations in a statement."""
        counts = Counter(node.look.label for node in group.nodes() if node.look.operation)
        words = [name if count == 1 else f"{name} × {count}" for name, count in counts.items()]
        return ", ".join(words if len(words) <= 4 else [*words[:3], "…"])

    def note(self, group: Group) -> str:
        """A group's note, with what must stay in sight when it is closed."""
        hidden = frozenset() if group in self.opened else self.totals[group].roles
        roles = (role for role in (Role.UNUSED, Role.STOP, Role.CONTROL) if role in hidden)
        notes = [group.note, *(f"{role.value} inside" for role in roles)]
        if hidden == {Role.PRUNED} and is_plain_statement(group):
            notes.append(group.nodes()[-1].look.note)
        return ", ".join(dict.fromkeys(filter(None, notes)))


def is_plain_statement(group: Group) -> bool:
    """Whether it is a statement, and none of its blocks has parts, as a nonlinear solve has."""
    return group.kind is GroupKind.STATEMENT and all(
        inner.kind is not GroupKind.BLOCK for inner in group.groups()
    )


def _opens_at_first(group: Group, functions: set[str]) -> bool:
    """Whether a group is open by default. A statement is not, and each function is only once."""
    if group.kind is not GroupKind.CALL:
        return not is_plain_statement(group)
    is_new = group.label not in functions
    functions.add(group.label)
    return is_new
