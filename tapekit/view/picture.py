"""What every view draws: a tree of groups, whose leaves are joined by edges."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from tapekit.graph.calls import Source

Form: TypeAlias = tuple[int, ...] | str
"""The shape of a value, or the name of its type if it has none."""


class Role(Enum):
    """What a node is to a functional. Where nodes are drawn as one, the earliest role shows."""

    UNUSED = "unused control"
    STOP = "stop_gradient"
    CONTROL = "control"
    OUTPUT = "output"
    PATH = "on path"
    BLOCK = "block"
    PRUNED = "pruned"
    INPUT = "input"
    VALUE = "value"


@dataclass(frozen=True, eq=False, slots=True)
class Look:
    """All that is written on a node. The nodes of one line of a loop share theirs."""

    label: str
    operation: str | None
    """None for a value."""
    role: Role
    note: str = ""
    operands: tuple[Form, ...] = ()
    results: tuple[Form, ...] = ()
    source: Source | None = None


class Node:
    """A block, or a value that deserves a place of its own."""

    __slots__ = ("carried", "index", "inputs", "kept", "look", "members", "slot")

    def __init__(self, look: Look, inputs: list[Edge], index: int = -1, kept: int = 0) -> None:
        self.look, self.inputs = look, inputs
        self.index = index
        """Its node in the graph, or in a folded picture its position in its scope. It is -1 for a
        value, and for a block inside a block."""
        self.kept = kept
        """The bytes that the tape keeps for it."""
        self.slot = -1
        """The slot, if it is a value."""
        self.members: Sequence[Node] = ()
        """In a folded picture: the nodes that it stands for."""
        self.carried: Sequence[Edge] = ()
        """In a folded picture: what it reads from earlier passes of a loop."""


Edge: TypeAlias = tuple[Node, int]
"""A node, and which of its results."""


class GroupKind(Enum):
    SCOPE = "scope"
    SUB_TAPE = "sub-tape"
    BLOCK = "block"
    """A block, with what it runs inside itself."""
    CALL = "call"
    STATEMENT = "statement"
    LOOP = "loop"
    STEP = "step"
    RANGE = "range"
    """Neighbours, grouped only because their scope has too many children."""


@dataclass(frozen=True, eq=False, slots=True)
class Heading:
    """What the source says of a call, a loop or a statement."""

    label: str = ""
    text: str = ""
    line: str = ""
    names: tuple[str, ...] = ()
    """The variables that get its result."""


NO_HEADING = Heading()


@dataclass(eq=False, slots=True)
class Group:
    label: str
    kind: GroupKind
    children: list[Node | Group] = field(default_factory=list)
    note: str = ""
    number: int = 0
    """The number of a step, or of a loop's last step."""
    heading: Heading = NO_HEADING

    def walk(self) -> Iterator[tuple[Node | Group, int]]:
        """All that is inside, in order, with its depth from 0. Scopes may nest to any depth."""
        stack = [iter(self.children)]
        while stack:
            for child in stack[-1]:
                yield child, len(stack) - 1
                if isinstance(child, Group):
                    stack.append(iter(child.children))
                    break
            else:
                stack.pop()

    def groups(self) -> list[Group]:
        """Itself and the groups inside, level by level."""
        found = [self]
        for group in found:
            found += [child for child in group.children if isinstance(child, Group)]
        return found

    def nodes(self) -> list[Node]:
        return [child for child, _ in self.walk() if isinstance(child, Node)]


class Alarm(Enum):
    """What goes wrong at a node. Where several meet, the earliest shows."""

    NAN = "NaN arises"
    INFINITY = "infinity arises"
    NO_SLOPE = "adjoint not finite"
    BLOWS_UP = "adjoint blows up"
    DIES = "adjoint dies"


@dataclass(frozen=True, slots=True)
class Badge:
    """The readings on a node or a group, at the current point."""

    value: str = ""
    adjoint: str = ""
    remark: str = ""
    """Why there is an alarm, and in which step."""
    alarm: Alarm | None = None


Badges: TypeAlias = Mapping[Node | Group, Badge]
NO_BADGE = Badge()


@dataclass(slots=True)
class Totals:
    blocks: int = 0
    on_path: int = 0
    kept: int = 0
    roles: frozenset[Role] = frozenset()
    inner: int = 0
    """The blocks inside blocks, which are not among `blocks`."""

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.blocks + other.blocks,
            self.on_path + other.on_path,
            self.kept + other.kept,
            self.roles | other.roles,
            self.inner + other.inner,
        )


def totals(root: Group) -> dict[Node | Group, Totals]:
    """What each part of a folded picture stands for."""
    found: dict[Node | Group, Totals] = {}
    for group in reversed(root.groups()):
        for node in group.children:
            if isinstance(node, Node):
                blocks = [member.look.role for member in node.members if member.index >= 0]
                roles = frozenset([node.look.role])
                inner = len(node.members) - len(blocks) if node.look.operation else 0
                found[node] = Totals(len(blocks), blocks.count(Role.PATH), node.kept, roles, inner)
        found[group] = sum((found[child] for child in group.children), Totals())
    return found
