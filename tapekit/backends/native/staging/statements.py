"""Writes a method, and all that it calls, as the source of one kernel."""

from __future__ import annotations

import ast
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from textwrap import dedent
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from tapekit.backends.native.functions import MASK, REAL
from tapekit.backends.native.staging.values import (
    Lazy,
    Number,
    Source,
    Staged,
    View,
    kind_of,
    text_of,
)

_NUMBERS = 1
"""The buffer with the attributes that are numbers."""
_RESULT = "return"
_UPDATES = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


class Writer:
    """Attributes are named by their paths from the root, as in `"scheme.slopes"`."""

    def __init__(self, root: Any, method: str) -> None:
        self.source = Source()
        self.arrays: dict[str, View] = {}
        """In the order of their buffers, which follow that of the numbers."""
        self.numbers: dict[str, int] = {}
        self.written: dict[str, type] = {}
        getattr(_Object(self, root, ""), method)()
        head = [f"    a{k} = array(table, {k})" for k in range(2 + len(self.arrays))]
        self.text = "\n".join(["def kernel(table, first, last):", *head, *self.source.lines, ""])

    def array(self, path: str, prototype: np.ndarray[Any, Any]) -> View:
        if path not in self.arrays:
            self.arrays[path] = View(self.source, 2 + len(self.arrays), 0, prototype.shape)
        return self.arrays[path]

    def number(self, path: str) -> View:
        return View(self.source, _NUMBERS, self.numbers.setdefault(path, len(self.numbers)), ())

    def staged(self, value: Any) -> Any:
        """A function of tapekit's is inlined, unless it has a `staged` form of its own."""
        if isinstance(value, FunctionType) and value.__module__.startswith("tapekit."):
            return getattr(value, "staged", None) or partial(self.inline, value)
        return value

    def inline(self, function: FunctionType, *arguments: Any) -> Any:
        return _Frame(self, function, arguments).run()


class _Object:
    """Stands for an object on the way from the root."""

    def __init__(self, writer: Writer, prototype: Any, path: str) -> None:
        vars(self).update(_writer=writer, _prototype=prototype, _path=path)

    def __getattr__(self, name: str) -> Any:
        writer, value, path = self._writer, getattr(self._prototype, name), self._path + name
        if isinstance(value, MethodType):
            return partial(writer.inline, value.__func__, self)
        if isinstance(value, np.ndarray):
            return writer.array(path, value) if value.flags.writeable else value
        if isinstance(value, float) or name in getattr(self._prototype, "varying", ()):
            kind = kind_of(value)
            return writer.source.number(text_of(writer.number(path)[()], kind), kind)
        is_object = type(value).__module__.startswith("tapekit.")
        return _Object(writer, value, path + ".") if is_object else value

    def __call__(self, *arguments: Any) -> Any:
        return self.__getattr__("__call__")(*arguments)

    def __setattr__(self, name: str, value: Any) -> None:
        assert isinstance(getattr(self, name), Number), f"{name} is not listed as varying."
        self._writer.number(self._path + name)[()] = value
        self._writer.written[self._path + name] = type(getattr(self._prototype, name))


class _Logic(ast.NodeTransformer):
    """No object can take over `and`, `or` and `not`, so they become calls."""

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        self.generic_visit(node)
        terms = ", ".join(f"lambda: {ast.unparse(value)}" for value in node.values)
        return ast.parse(f"_joined({isinstance(node.op, ast.Or)}, {terms})", mode="eval").body

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Not):
            return node
        return ast.parse(f"_not({ast.unparse(node.operand)})", mode="eval").body


def _joined(is_or: bool, *terms: Callable[[], Any]) -> Any:
    """Only constants cut it short."""
    result: Any = not is_or
    for term in terms:
        if isinstance(x := term(), Number):
            result = (x | result if is_or else x & result) if isinstance(result, Number) else x
        elif bool(x) == is_or:
            return is_or
    return result


def _of_two(plain: Callable[..., Any], ufunc: np.ufunc, a: Any, b: Any) -> Any:
    return ufunc(a, b) if isinstance(a, Staged) or isinstance(b, Staged) else plain(a, b)


_BUILTINS = {
    "_joined": _joined,
    "_not": lambda x: ~x if isinstance(x, Number) else not x,
    "max": partial(_of_two, max, np.maximum),
    "min": partial(_of_two, min, np.minimum),
}


@cache
def _parsed(function: FunctionType) -> tuple[ast.FunctionDef, set[str]]:
    """With the names that are assigned more than once, and so have to be variables."""
    definition = _Logic().visit(ast.parse(dedent(inspect.getsource(function))).body[0])
    counts = Counter(argument.arg for argument in definition.args.args)
    for node in ast.walk(definition):
        if isinstance(node, ast.Assign | ast.AugAssign):
            names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
            counts.update(name.id for name in names if isinstance(name.ctx, ast.Store))
    return definition, {name for name, count in counts.items() if count > 1}


@cache
def _code(node: ast.expr) -> CodeType:
    return compile(ast.unparse(node), "<staged>", "eval")


@cache
def _assignment(target: ast.expr) -> CodeType:
    return compile(f"{ast.unparse(target)} = _assigned", "<staged>", "exec")


def _returns(statements: Sequence[ast.stmt]) -> bool:
    return bool(statements) and isinstance(statements[-1], ast.Return)


class _Frame:
    """One call."""

    def __init__(self, writer: Writer, function: FunctionType, arguments: Sequence[Any]) -> None:
        self._source, (self._definition, self._mutable) = writer.source, _parsed(function)
        known = function.__globals__
        self._scope = {name: writer.staged(value) for name, value in known.items()} | _BUILTINS
        self._variables: dict[str, Any] = {}
        self._depth = 0
        """Of the branches that are decided only when the kernel runs."""
        for argument, value in zip(self._definition.args.args, arguments, strict=True):
            self._bind(argument.arg, value)

    def run(self) -> Any:
        self._body(self._definition.body)
        return self._scope.get(_RESULT)

    def _value(self, node: ast.expr) -> Any:
        return eval(_code(node), self._scope)

    def _bind(self, name: str, value: Any) -> None:
        source, variables = self._source, self._variables
        if name not in self._mutable or value is None:
            if isinstance(value, Number):  # It may be a variable, which changes later.
                value = source.number(value.name, value.kind)
            self._scope[name] = value
            return
        if name not in variables:
            variables[name] = self._scope[name] = (
                source.empty(value.shape)
                if isinstance(value, Lazy)
                else Number(source, source.name(), kind_of(value))
            )
        if isinstance(variable := variables[name], View):
            variable[()] = value
        else:
            assert variable.kind == REAL or variable.kind == kind_of(value)
            source.line(f"{variable.name} = {text_of(value, variable.kind)}")

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._bind(target.id, value.copy() if type(value) is Lazy else value)
        elif isinstance(target, ast.Attribute):
            setattr(self._value(target.value), target.attr, value)
        elif isinstance(target, ast.Subscript):
            self._scope["_assigned"] = value
            exec(_assignment(target), self._scope)
        else:
            assert isinstance(target, ast.Tuple)
            for each, part in zip(target.elts, value, strict=True):
                self._assign(each, part)

    def _body(self, statements: Sequence[ast.stmt]) -> None:
        for k, node in enumerate(statements):
            if isinstance(node, ast.If) and _returns(node.body):
                return self._branch(node.test, node.body, [*node.orelse, *statements[k + 1 :]])
            self._statement(node)
        return None

    def _branch(self, test: ast.expr, yes: Sequence[ast.stmt], no: Sequence[ast.stmt]) -> None:
        if not isinstance(holds := self._value(test), Number):
            return self._body(yes if holds else no)
        self._depth += 1
        for head, statements in (f"if {holds.name}:", yes), ("else:", no):
            with self._source.block(head):
                self._body(statements)
        self._depth -= 1
        return None

    def _statement(self, node: ast.stmt) -> None:
        source = self._source
        if isinstance(node, ast.Assign):
            self._assign(node.targets[0], self._value(node.value))
        elif isinstance(node, ast.AugAssign):
            update = _UPDATES[type(node.op)]
            self._assign(node.target, update(self._value(node.target), self._value(node.value)))
        elif isinstance(node, ast.Return):
            if self._depth:  # It is one of several.
                self._mutable = self._mutable | {_RESULT}
            self._bind(_RESULT, node.value and self._value(node.value))
        elif isinstance(node, ast.If):
            self._branch(node.test, node.body, node.orelse)
        elif isinstance(node, ast.While):
            holds = source.number(text_of(self._value(node.test)), MASK)
            with source.block(f"while {holds.name}:"):
                self._body(node.body)
                source.line(f"{holds.name} = {text_of(self._value(node.test))}")
        elif isinstance(node, ast.For):
            self._loop(node)
        else:
            assert isinstance(node, ast.Expr), f"A kernel cannot hold {ast.unparse(node)!r}."
            self._value(node.value)

    def _loop(self, node: ast.For) -> None:
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) == "range":
            with self._source.loop(*map(self._value, node.iter.args)) as counter:
                self._scope[ast.unparse(node.target)] = counter
                return self._body(node.body)
        for item in self._value(node.iter):
            self._assign(node.target, item)
            self._body(node.body)
        return None
