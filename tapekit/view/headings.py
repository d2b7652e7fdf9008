"""The user's own words for a call, a loop, a statement or a value."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator
from typing import Any

from tapekit.graph.calls import Call, Source
from tapekit.graph.statements import Loop, Site, Sites, Statement
from tapekit.view.picture import NO_HEADING, Heading
from tapekit.view.words import file_line_text, readable

_LONGEST_LABEL, _LONGEST_TEXT = 44, 2000
_MAKERS = "ReducedFunctional", "trace"


class Headings:
    """A cache, in which all runs of the same code share one `Heading`."""

    def __init__(self) -> None:
        self.sites, self._made = Sites(), dict[Hashable, Heading]()

    def statement(self, statement: Statement) -> Heading:
        if statement not in self._made:
            words = ", ".join(statement.names) or statement.text.removeprefix("return ")
            self._add(statement, words, statement.text, statement, statement.names)
        return self._made[statement]

    def part(self, first: Site, last: Site) -> Heading:
        """What a statement computes before it calls a function."""
        key = last.statement, last.span
        if key not in self._made:
            assert last.statement is not None
            text = last.statement.file.text((min(first.span[0], last.span[0]), last.span[1]))
            if any(text.count(pair[0]) != text.count(pair[1]) for pair in ("()", "[]", "{}")):
                text = f"… {last.text}"
            self._add(key, ", ".join(last.names) or text, text, last.statement, last.names)
        return self._made[key]

    def loop(self, loop: Loop | None) -> Heading:
        if loop is not None and loop not in self._made:
            self._add(loop, loop.text, loop.text, loop)
        return self._made.get(loop, NO_HEADING)

    def call(self, call: Call, site: Site) -> Heading:
        key, statement = (id(call.code), site.statement, site.span), site.statement
        if key not in self._made:
            name, names = self.sites.function_name(call.code), site.names if call.is_direct else ()
            text = statement.text if statement and site.is_value else site.text
            self._add(key, name, text, statement, names)
        return self._made[key]

    def _add(
        self,
        key: Hashable,
        label: str,
        text: str,
        statement: Statement | None,
        names: tuple[str, ...] = (),
    ) -> None:
        line = file_line_text(statement.file.name, statement.node.lineno) if statement else ""
        text = text and readable(text, _LONGEST_TEXT)
        self._made[key] = Heading(readable(label, _LONGEST_LABEL), text, line, names)


def assigned_name(sites: Sites, source: Source | None) -> str | None:
    """The variable that gets the result of an instruction."""
    names = sites.of(*source).names if source else ()
    return names[0] if len(names) == 1 else None


def argument_names(sites: Sites, source: Source | None, position: int, count: int) -> list[str]:
    """The variables in one argument of the call that made a functional, if there are `count`."""
    call = sites.of(*source).node if source else None
    if not (isinstance(call, ast.Call) and ast.unparse(call.func).endswith(_MAKERS)):
        return []
    names = [name for argument in call.args[position : position + 1] for name in _listed(argument)]
    return names if len(names) == count else []


def _listed(node: Any) -> Iterator[str]:
    if isinstance(node, ast.List | ast.Tuple):
        for part in node.elts:
            yield from _listed(part)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Control") and node.args:
        yield from _listed(node.args[0])
    elif isinstance(node, ast.Name | ast.Attribute):
        yield ast.unparse(node).removeprefix("self.")
