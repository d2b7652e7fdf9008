"""Where a node was recorded: in which scope, in which time step, and on which line."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from itertools import islice
from os import sep
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import numpy
import pyadjoint


@dataclass(frozen=True, eq=False, slots=True)
class Scope:
    """One entry into a name scope or a sub-tape. Two entries under one name are two scopes."""

    name: str
    parent: Scope | None
    is_sub_tape: bool = False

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


class Place(NamedTuple):
    scope: Scope | None = None
    iteration: Iteration | None = None
    timestep: int = 0
    """pyadjoint's count: work before a loop is in its first step, and work after it in its last."""


Source = tuple[CodeType, int]
"""Code and an instruction's offset in it. Finding the line is slow, so it waits until needed."""

_PACKAGE = Path(__file__).parent.parent
_PYADJOINT = Path(pyadjoint.__file__).parent
_OTHERS = map(_PYADJOINT.with_name, ("scipy", "skfem", "firedrake", "dolfinx_adjoint"))
_LIBRARIES = tuple(
    f"{folder}{sep}" for folder in (_PACKAGE, _PYADJOINT, Path(numpy.__file__).parent, *_OTHERS)
)


class _IsLibrary(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        answer = self[file] = file.startswith(_LIBRARIES) and file != str(_PACKAGE / "demo.py")
        return answer


_IS_LIBRARY = _IsLibrary()


def current_source(depth: int = 2) -> Source:
    """The innermost running line that is the user's, and not a library's.

    The frames within `depth` are known to be tapekit's. Looking at one costs more than all else.
    """
    frame = sys._getframe(depth)
    while _IS_LIBRARY[frame.f_code.co_filename] and (caller := frame.f_back):
        frame = caller
    return frame.f_code, frame.f_lasti


def file_and_line(source: Source) -> tuple[str, int]:
    code, offset = source
    line, *_ = next(islice(code.co_positions(), offset // 2, None))
    return code.co_filename, line or code.co_firstlineno
