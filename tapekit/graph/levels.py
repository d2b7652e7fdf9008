"""Merges a node's calls and loops with its explicit scopes and time steps into one path."""

from __future__ import annotations

import sysconfig
from collections.abc import Iterable
from functools import lru_cache
from inspect import CO_NESTED, CO_VARARGS, CO_VARKEYWORDS
from os import sep

from tapekit.graph.calls import OWNERS, Anchor, Call, Source, common_call
from tapekit.graph.place import Iteration, Place, Scope
from tapekit.graph.statements import NOWHERE, Loop, Site, Sites, Statement

Level = Call | Loop | Scope | Iteration | Statement | None
Nesting = tuple[list[Level], list[Site]]
"""The levels around a node from the outside in, ending in its statement or None. With each comes
the instruction that the function around it has reached."""

_PYTHON = sysconfig.get_path("stdlib") + sep, "<frozen"
_PASSES_ON = CO_NESTED | CO_VARARGS | CO_VARKEYWORDS
_INLINE = "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"


class Levels:
    def __init__(self, calls: Iterable[Call | None], sites: Sites) -> None:
        """The functions that all `calls` are inside add no level."""
        self.sites, self.root = sites, common_call(calls)
        while self.root is not None and self.root.caller and _is_inline(self.root):
            self.root = self.root.caller
        self._outside: dict[Call | None, Nesting] = {None: ([], [])}
        """By call: the path down to it."""
        self._around = self.root.path() if self.root else []
        for call in self._around:
            self._outside[call] = [], []
        self._explicit: tuple[Place, list[Scope | Iteration]] = Place(), []

    def of(self, place: Place, source: Source | None, call: Call | None) -> Nesting:
        site, levels, sites = NOWHERE, list[Level](), list[Site]()
        if call is not None and source is not None:
            call, site = self._seen(call, source[1] if source[0] is call.code else None)
            levels, sites = self._outside.get(call) or self._path_to(call)
        statement = site.statement
        levels = [*levels, *site.loops, None if statement and statement.adds_block else statement]
        sites = sites + [site] * (len(levels) - len(sites))
        if place.scope is not None or place.iteration is not None:
            self._merge(levels, sites, place)
        return levels, sites

    def is_outside(self, call: Call | None) -> bool:
        return call is not self.root and call in self._around

    def _seen(self, call: Call, offset: int | None) -> tuple[Call, Site]:
        """The call and the instruction that show, once comprehensions and wrappers are skipped."""
        while call.caller is not None and _is_inline(call):
            call, offset = call.caller, call.offset
        if offset is None or OWNERS[call.code.co_filename] or _is_inline(call):
            return call, NOWHERE
        return call, self.sites.of(call.code, offset)

    def _path_to(self, call: Call) -> Nesting:
        missing, outer = [], call
        while outer not in self._outside:
            if outer.caller is None:
                self._outside[outer] = [], []
                break
            caller, site = self._seen(outer.caller, outer.offset)
            missing.append((outer, site))
            outer = caller
        levels, sites = self._outside[outer]
        for inner, site in reversed(missing):
            levels, sites = [*levels, *site.loops, inner], sites + [site] * (len(site.loops) + 1)
            self._outside[inner] = levels, sites
        return levels, sites

    def _merge(self, levels: list[Level], sites: list[Site], place: Place) -> None:
        if self._explicit[0] is not place:
            self._explicit = place, _explicit(place)
        done = 0
        for level in self._explicit[1]:
            start, site = self._opened_at(level.anchor, levels)
            at, loops = max(start, done), site.loops
            if site.statement is levels[-1] and isinstance(level, Scope):
                levels[-1] = None  # A call of tapekit opened this scope.
            while at < len(levels) - 1 and levels[at] in loops:
                at += 1
            if isinstance(level, Iteration) and loops and at > done and levels[at - 1] is loops[-1]:
                at -= 1
                levels[at] = level  # This is the loop that `timestepper` drives.
            else:
                levels.insert(at, level)
                sites.insert(at, sites[at])
            done = at + 1

    def _opened_at(self, anchor: Anchor | None, levels: list[Level]) -> tuple[int, Site]:
        """The index in `levels` of the function that opened a scope, and its instruction then."""
        while anchor is not None:
            call, site = self._seen(*anchor)
            if call in levels:
                return levels.index(call) + 1, site
            if call is self.root or call.caller is None:
                return 0, site
            anchor = call.caller, call.offset
        return 0, NOWHERE

    def loop_of(self, turn: Iteration) -> Loop | None:
        loops = self._seen(*turn.anchor)[1].loops if turn.anchor else ()
        return loops[-1] if loops else None

    def scope(self, place: Place, source: Source | None, call: Call | None) -> str:
        """The names of the functions and scopes around a node, as errors give them."""
        return "/".join(
            level.name if isinstance(level, Scope) else self.sites.function_name(level.code)
            for level in self.of(place, source, call)[0]
            if isinstance(level, Scope | Call)
        )


def _explicit(place: Place) -> list[Scope | Iteration]:
    found: list[Scope | Iteration] = []
    scope, turn = place.scope, place.iteration
    while scope is not None or turn is not None:
        if turn is not None and (scope is None or turn.scope is scope):
            found.append(turn)
            turn = turn.outer
        elif scope is not None:
            found.append(scope)
            scope = scope.parent
    return found[::-1]


def _is_inline(call: Call) -> bool:
    """Whether a call counts as a part of its caller's statement."""
    code = call.code
    is_decorator = code.co_flags & _PASSES_ON == _PASSES_ON and not code.co_argcount
    return is_decorator or _is_plumbing(code.co_filename, code.co_qualname)


@lru_cache(maxsize=4096)
def _is_plumbing(file: str, name: str) -> bool:
    if name.endswith(_INLINE) or (file.startswith(_PYTHON) and "-packages" not in file):
        return True
    is_private = "<" in name or name.rpartition(".")[2].startswith("_")
    return is_private and bool(OWNERS[file])
