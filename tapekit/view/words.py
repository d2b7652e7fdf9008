"""How names, shapes, sizes and lines are written, the same in every view."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable
from functools import lru_cache
from pathlib import PurePath
from types import CodeType
from typing import Any

from tapekit.graph.calls import Source
from tapekit.graph.graph import Graph
from tapekit.graph.place import file_and_line
from tapekit.ops.clients import client_label, client_name
from tapekit.view.picture import Badge, Form, Look

_LONGEST_NAME = 60


class Text(str):
    """A string that shows as itself at a prompt and in a notebook."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def readable(name: str, longest: int = _LONGEST_NAME) -> str:
    """A name on one line, without control characters, and cut in the middle if it is long."""
    if len(name) > longest:
        name = f"{name[: longest - 11]}…{name[-10:]}"
    if not name.isprintable():
        name = "".join(c if c.isprintable() else " " if c.isspace() else "�" for c in name)
    return name if name.strip() else "(unnamed)"


def name_of(thing: Any) -> str | None:
    name = getattr(thing, "tf_name", None)
    name = name() if callable(name) else name
    return None if name is None else str(name)


def value_name(variable: Any, has_spec: bool = False) -> str | None:
    name = name_of(variable)
    if name is None and not (has_spec and hasattr(variable, "tf_name")):
        output = getattr(variable, "output", None)
        return client_name(output) if (name := name_of(output)) is None else name
    return name


def block_label(block: Any) -> str:
    """A block's `tf_name`, or what it prints as if that is a short name, or else its class."""
    if (name := name_of(block)) is not None:
        return name
    if (name := client_label(block)) is not None:
        return name
    if any("__str__" in vars(kind) for kind in type(block).__mro__[:-1]):
        text = str(block)
        if 0 < len(text) <= 30 and text.isprintable():
            return text
    return type(block).__name__


def node_label(graph: Graph, node: int) -> str:
    return block_label(graph.blocks[node]) if graph.ops[node] is None else graph.label(node)


def form_of(variable: Any) -> Form:
    holder = getattr(variable, "spec", None) or variable.output
    shape = getattr(holder, "shape", () if isinstance(holder, float) else None)
    if isinstance(shape, tuple) and all(isinstance(n, int) for n in shape):
        return shape
    return type(holder).__name__


def shape_text(form: Form) -> str:
    return readable(form) if isinstance(form, str) else str(form) if form else "scalar"


def shapes_text(forms: Iterable[Form]) -> str:
    texts = [shape_text(form) for form in forms]
    return ", ".join(texts if len(texts) <= 4 else [*texts[:3], f"{len(texts) - 3} more"])


def signature_text(look: Look) -> str:
    if look.operation is None:
        return shapes_text(look.results)
    return f"{shapes_text(look.operands)} → {shapes_text(look.results)}".strip()


def alarm_text(badge: Badge) -> str:
    return ": ".join(filter(None, [badge.alarm and badge.alarm.value, badge.remark]))


def _notebook_cell(filename: str) -> str | None:
    """`In[3]`, for the made-up name of the file in which IPython runs that cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    named = shell and shell.compile.format_code_name(filename)
    return str(named[1]) if named else None


def position(source: Source | None) -> Hashable:
    """A key for one expression. Its offset would not do: Python changes that as it specialises."""
    return source and (source[0].co_filename, _positions(source[0])[source[1] // 2])


@lru_cache(maxsize=64)
def _positions(code: CodeType) -> list[Hashable]:
    return list(code.co_positions())


def line_text(source: Source | None, whole_path: bool = False) -> str:
    return "" if source is None else file_line_text(*file_and_line(source), whole_path)


def file_line_text(filename: str, line: int, whole_path: bool = False) -> str:
    name = _notebook_cell(filename) or (filename if whole_path else PurePath(filename).name)
    return f"{readable(name, 300)}:{line}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def seconds_text(seconds: float) -> str:
    time, units = round(1e6 * seconds, 1), ["µs", "ms", "s"]
    while time >= 999.5 and len(units) > 1:
        time, units = time / 1000, units[1:]
    return f"{time:,.0f} {units[0]}" if time >= 100 else f"{time:.3g} {units[0]}"
