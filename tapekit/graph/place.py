"""Where a node was recorded: in which scope, in which time step, and on which line."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from tapekit.graph.calls import Anchor, Source


@dataclass(frozen=True, eq=False, slots=True)
class Scope:
    """One entry into a name scope or a sub-tape. Two entries under one name are two scopes."""

    name: str
    parent: Scope | None
    is_sub_tape: bool = False
    anchor: Anchor | None = None
    """Where the program opened it."""

    def path(self) -> list[Scope]:
        """The scopes from the outermost down to this one."""
        scopes = [self]
        while scopes[-1].parent is not None:
            scopes.append(scopes[-1].parent)
        return scopes[::-1]


@dataclass(frozen=True, eq=False, slots=True)
class Iteration:
    """One pass through the body of a `timestepper` loop."""

    number: int
    scope: Scope | None
    """The scope in which the loop itself stands."""
    outer: Iteration | None
    anchor: Anchor | None = None


class Place(NamedTuple):
    scope: Scope | None = None
    iteration: Iteration | None = None
    timestep: int = 0
    """pyadjoint's count: work before a loop is in its first step, and work after it in its last."""


def file_and_line(source: Source) -> tuple[str, int]:
    code, offset = source
    line, *_ = next(islice(code.co_positions(), offset // 2, None))
    return code.co_filename, line or code.co_firstlineno
