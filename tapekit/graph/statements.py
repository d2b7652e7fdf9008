"""Reads the source of an instruction: its statement, and the loops around it."""

from __future__ import annotations

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from types import CodeType
from typing import Any, NamedTuple

from tapekit.graph.calls import Source

Span = tuple[tuple[int, int], tuple[int, int]]
"""The line and the column of a start, and those of an end."""

_LOOPS = ast.For, ast.AsyncFor, ast.While
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


@dataclass(eq=False)
class Statement:
    """A statement, the header of a compound statement, or the body of a lambda."""

    node: Any
    file: _File

    @cached_property
    def text(self) -> str:
        node = self.node
        if isinstance(node, ast.Lambda):
            return self.file.text(_span(node.body))
        if not hasattr(node, "body"):
            return self.file.text(_span(node))
        header = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        header += [item.context_expr for item in getattr(node, "items", ())]
        start = _span(node)[0]
        return self.file.text((start, max((_span(part)[1] for part in header), default=start)))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The variables that it assigns, or appends to."""
        node = self.node
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            method: Any = node.value.func
            targets = [method.value] if getattr(method, "attr", "") in ("append", "extend") else []
        return tuple(dict.fromkeys(name for target in targets for name in _names(target)))

    @cached_property
    def value(self) -> Span | None:
        """The span of the expression that it assigns or returns."""
        value = getattr(self.node, "body" if isinstance(self.node, ast.Lambda) else "value", None)
        return value and _span(value)

    @cached_property
    def adds_block(self) -> bool:
        """Whether it puts a block on the tape, whose own name says more than this does."""
        return ".add_block(" in self.text


class Loop(Statement):
    """A whole `for` or `while`. Its header alone is a `Statement`."""


class Site(NamedTuple):
    """An instruction in its source text. Without that text, it has no statement and no loops."""

    statement: Statement | None = None
    loops: tuple[Loop, ...] = ()
    """The loops around it in its own function, from the outside in."""
    order: int = 0
    """A number that grows within one iteration of the innermost loop."""
    span: Span = (0, 0), (0, 0)
    is_inline: bool = False
    """Whether it is in a comprehension, and so runs many times in one iteration."""
    node: Any = None
    """The smallest piece of syntax around it."""

    @property
    def text(self) -> str:
        return self.statement.file.text(self.span) if self.statement else ""

    @property
    def is_value(self) -> bool:
        """Whether it computes all that its statement assigns or returns."""
        return self.statement is not None and self.statement.value == self.span

    @property
    def names(self) -> tuple[str, ...]:
        """The variables that its result is assigned to."""
        statement = self.statement
        if statement is None or statement.value is None:
            return ()
        if self.is_value and not isinstance(statement.node, ast.AugAssign):
            return statement.names
        sides = (
            getattr(statement.node, "targets", [None])[0],
            getattr(statement.node, "value", None),
        )
        pairs = zip(*[getattr(side, "elts", ()) for side in sides])
        return next((tuple(_names(to)) for to, part in pairs if _span(part) == self.span), ())


NOWHERE = Site()


class _File:
    def __init__(self, name: str, source: str) -> None:
        self.name = name
        self.lines = source.encode().split(b"\n")  # Columns count bytes.
        self.tree: ast.AST = ast.Module([], [])
        with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.tree = ast.parse(source)
        self.statements: dict[tuple[type, ast.AST], Any] = {}

    def text(self, span: Span) -> str:
        (first, start), (last, end) = span
        lines = self.lines[first - 1 : last]
        lines[-1] = lines[-1][:end]
        lines[0] = lines[0][start:]
        text = " ".join(line.decode(errors="replace").strip() for line in lines)
        if len(lines) > 1:
            with suppress(SyntaxError, RecursionError):  # This drops comments and line breaks.
                return ast.unparse(ast.parse(b"\n".join(lines)))
        return text

    def around(self, span: Span) -> list[Any]:
        """The syntax that holds a span, from the outside in."""
        found: list[Any] = [self.tree]
        while inner := next((n for n in _parts(found[-1]) if holds(_span(n), span)), None):
            found.append(inner)
        return found[1:]

    def statement(self, kind: type, node: ast.AST) -> Any:
        return self.statements.setdefault((kind, node), kind(node, self))


_file = lru_cache(maxsize=32)(_File)


class Sites(dict[tuple[int, int], Site]):
    """A cache of sites, for one picture. The next reads the files again, as they may change."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    def of(self, code: CodeType, offset: int) -> Site:
        site = self.get((id(code), offset))  # Hashing a code object is slow.
        if site is None:
            site = self[id(code), offset] = self._read(code, offset)
        return site

    def _around(self, code: CodeType, span: Span) -> tuple[_File, list[Any]]:
        if (name := code.co_filename) not in self._files:
            linecache.checkcache(name)
            self._files[name] = _file(name, "".join(linecache.getlines(name)))
        return self._files[name], self._files[name].around(span)

    def _read(self, code: CodeType, offset: int) -> Site:
        if (span := _span_of((code, offset))) is None:
            return NOWHERE
        file, nodes = self._around(code, span)
        functions = [k for k, node in enumerate(nodes) if _is_code_of(node, code)]
        # A file that was edited since it ran no longer has that function, or that expression.
        if not (functions or code.co_name.startswith("<")) or not nodes:
            return NOWHERE
        if _span(nodes[-1])[1] != span[1] and not isinstance(nodes[-1], _LOOPS):
            return NOWHERE
        nodes = nodes[functions[-1] if functions else 0 :]
        last = next((n for n in reversed(nodes) if isinstance(n, ast.stmt)), nodes[0])
        # A caller's offset may be that of a cache entry after its instruction.
        names = (dis.opname[opcode] for opcode in code.co_code[offset::-2])
        turns = next(name for name in names if name != "CACHE") == "FOR_ITER"
        loops = [n for n in nodes if isinstance(n, _LOOPS) and (turns or _repeats(n, span))]
        # From Python 3.12, a comprehension jumps back within its function's own code.
        if inline := next((_span(n) for n in nodes if isinstance(n, _COMPREHENSIONS)), None):
            spans = enumerate(map(_of_position, code.co_positions()))
            offset = next(2 * k for k, other in spans if other and holds(inline, other))
        statement = file.statement(Statement, last)
        around = tuple(file.statement(Loop, node) for node in loops)
        return Site(statement, around, offset, span, bool(inline), nodes[-1])

    def function_name(self, code: CodeType) -> str:
        """The name of a function, with its class. A lambda has the name that it is assigned to."""
        name = code.co_qualname.rpartition("<locals>.")[2]
        if name != "<lambda>":
            return name.removesuffix(".__init__").removesuffix(".__call__")
        spans = [span for span in map(_of_position, code.co_positions()) if span]
        _, nodes = self._around(code, max(spans, default=NOWHERE.span))
        for outer, inner in pairwise(nodes):
            if isinstance(outer, ast.Assign) and _is_code_of(inner, code):
                return next(_names(outer.targets[0]), "lambda")
        return "lambda"


def _span_of(source: Source) -> Span | None:
    return _of_position(next(islice(source[0].co_positions(), source[1] // 2, None)))


def holds(outer: Span, inner: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _of_position(position: Any) -> Span | None:
    first, last, start, end = position
    return None if None in position else ((first, start), (last, end))


def _span(node: Any) -> Span:
    return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)


def _parts(node: ast.AST) -> Iterator[ast.AST]:
    for part in ast.iter_child_nodes(node):
        yield from [part] if hasattr(part, "end_col_offset") else _parts(part)


def _is_code_of(node: Any, code: CodeType) -> bool:
    if not (isinstance(node, _FUNCTIONS) and getattr(node, "name", "<lambda>") == code.co_name):
        return False
    return code.co_firstlineno == [*getattr(node, "decorator_list", ()), node][0].lineno


def _repeats(loop: Any, span: Span) -> bool:
    """Whether `span` runs in each iteration. The iterable of a loop and its `else` run once."""
    once = [*loop.orelse, *([] if isinstance(loop, ast.While) else [loop.iter])]
    return not any(holds(_span(part), span) for part in once)


def _names(target: Any) -> Iterator[str]:
    if isinstance(target, ast.Tuple | ast.List):
        for part in target.elts:
            yield from _names(part)
    elif isinstance(target, ast.Subscript | ast.Starred):
        yield from _names(target.value)
    elif isinstance(target, ast.Name | ast.Attribute) and ast.unparse(target) != "_":
        yield ast.unparse(target).removeprefix("self.")
