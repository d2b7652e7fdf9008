"""Translates the source of a kernel into LLVM IR.

The source is a small part of Python: assignments, `if`, `while`, `for` over a `range`, operators,
and calls of `intrinsics`. A value is a double or lanes of them, an index, a mask or a buffer.

A `for` over `lanes(start, stop)` runs as vectors, and `lanes(start, stop, first, last)` takes
about the turns between the last two. The first two are numbers. Its body is assignments and calls,
and no turn may read what another writes or assigns. `lanes_around(start, stop, low, high)` skips
the turns between the last two, which are whole vectors from `start`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from contextlib import nullcontext
from math import inf, nan
from typing import Any, cast

from llvmlite import ir

from tapekit.backends.native.codegen.instructions import (
    DOUBLE,
    LONG,
    Buffer,
    constant,
    element_type,
    is_vector,
    shaped,
    splat,
)
from tapekit.backends.native.codegen.intrinsics import INTRINSICS
from tapekit.backends.native.codegen.vector_loops import Lanes, varies
from tapekit.backends.native.processor import processor

_Table = dict[type, str]
_ON_REALS: _Table = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul", ast.Div: "fdiv"}
_ON_INDICES: _Table = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "sdiv",
    ast.Mod: "srem",
}
"""No kernel divides a negative number."""
_ON_MASKS: _Table = {ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"}
_COMPARISONS: _Table = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}


def translated(source: str, name: str) -> ir.Module:
    """A module with the one function of `source`, called `name`."""
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    module = ir.Module()
    kind = ir.FunctionType(ir.VoidType(), [LONG.as_pointer(), LONG, LONG])
    _Translator(ir.Function(module, kind, name)).function(definition)
    return module


class _Expressions(ast.NodeVisitor):
    def _call(self, name: str, *operands: Any) -> Any:
        raise NotImplementedError

    def _operate(self, operator: ast.AST, *operands: Any) -> Any:
        raise NotImplementedError

    def generic_visit(self, node: ast.AST) -> Any:
        raise NotImplementedError(f"A kernel cannot hold {ast.unparse(node)!r}.")

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return (DOUBLE if isinstance(node.value, float) else LONG)(node.value)

    def visit_Call(self, node: ast.Call) -> Any:
        return self._call(cast(ast.Name, node.func).id, *map(self.visit, node.args))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        x = self.visit(node.operand)
        if isinstance(x, ir.Constant) and isinstance(node.op, ast.USub):
            return x.type(-x.constant)
        return self._operate(node.op, x)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return self._operate(node.op, self.visit(node.left), self.visit(node.right))

    def visit_Compare(self, node: ast.Compare) -> Any:
        (operator,), (right,) = node.ops, node.comparators
        return self._operate(operator, self.visit(node.left), self.visit(right))


class _Translator(_Expressions):
    """Each variable lives on the stack, from where LLVM moves it into a register."""

    def __init__(self, function: ir.Function) -> None:
        self._function = function
        self._entry = ir.IRBuilder(function.append_basic_block())
        self._b = ir.IRBuilder(function.append_basic_block())
        self._places: dict[str, Any] = {}
        self._fixed: dict[str, Any] = {"INF": DOUBLE(inf), "NAN": DOUBLE(nan)}

    def function(self, definition: ast.FunctionDef) -> None:
        start = self._b.block
        self._fixed.update(zip([x.arg for x in definition.args.args], self._function.args))
        self._body(definition.body)
        self._b.ret_void()
        self._entry.branch(start)

    # Statements

    def _body(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Subscript):
            self._b.store(value, self._b.gep(self.visit(target.value), [self.visit(target.slice)]))
            return
        assert isinstance(target, ast.Name)
        if isinstance(value, Buffer):
            self._fixed[target.id] = value
            return
        if target.id not in self._places:
            self._places[target.id] = self._entry.alloca(value.type)
        self._b.store(value, self._places[target.id])

    def _loop(self, goes_on: Callable[[], Any], body: Callable[[], None]) -> None:
        b = self._b
        head, inside, after = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        b.cbranch(goes_on(), inside, after)
        b.position_at_end(inside)
        body()
        b.branch(head)
        b.position_at_end(after)

    def visit_Assign(self, node: ast.Assign) -> None:
        (target,) = node.targets
        self._assign(target, self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(node.target, self.visit(ast.BinOp(node.target, node.op, node.value)))

    def visit_Return(self, node: ast.Return) -> None:
        self._b.ret_void()

    def visit_If(self, node: ast.If) -> None:
        with self._b.if_else(self.visit(node.test)) as branches:
            for branch, statements in zip(branches, (node.body, node.orelse)):
                with branch:
                    self._body(statements)

    def visit_While(self, node: ast.While) -> None:
        self._loop(lambda: self.visit(node.test), lambda: self._body(node.body))

    def visit_For(self, node: ast.For) -> None:
        assert isinstance(node.iter, ast.Call)
        if (name := ast.unparse(node.iter.func)) != "range":
            start, stop, *pair = map(self.visit, node.iter.args)
            share, gap = (pair, []) if name == "lanes" else ([], pair)
            self._in_lanes(node, start, stop, share, gap)
            return
        *_, start, stop = LONG(0), *map(self.visit, node.iter.args)
        self._assign(node.target, start)

        def turn() -> None:
            self._body(node.body)
            self._assign(node.target, self._b.add(self.visit(node.target), LONG(1), flags=["nsw"]))

        self._loop(lambda: self._b.icmp_signed("<", self.visit(node.target), stop), turn)

    def _in_lanes(
        self, node: ast.For, start: Any, stop: Any, share: list[Any], gap: list[Any]
    ) -> None:
        """A pass belongs to the share that has its first turn."""
        b, span, count = self._b, range(start.constant, stop.constant), processor().lanes
        whole = span[: len(span) - len(span) % count]
        before = ir.IRBuilder(b.block)
        b.position_at_end(opening := b.append_basic_block())
        lanes = Lanes(b, before, self._entry.alloca, span)
        body = _LaneTranslator(lanes, lambda name: self._variable(name, before))
        end = LONG(whole.stop)
        if share:
            late = before.sub(INTRINSICS["larger"](before, share[0], start), start)
            start = before.add(start, before.and_(before.add(late, LONG(count - 1)), LONG(-count)))
            end = INTRINSICS["smaller"](before, share[1], end)

        def past_gap(builder: Any, turn: Any) -> Any:
            return builder.select(builder.icmp_signed("==", turn, gap[0]), gap[1], turn)

        start = past_gap(before, start) if gap else start
        turns = lanes.turns_from(before, start)
        places = [self._entry.alloca(x.type) for x in (start, turns)]
        before.store(start, places[0])
        before.store(turns, places[1])

        def one_pass() -> None:
            first, turns = map(b.load, places)
            lanes.begin(first, turns, count)
            body.run(node)
            first = b.add(first, LONG(count), flags=["nsw"])
            if gap:
                turns = lanes.turns_from(b, first := past_gap(b, first))
            else:
                turns = b.add(turns, constant(turns.type, count))
            b.store(first, places[0])
            b.store(turns, places[1])

        if whole:
            self._loop(lambda: b.icmp_signed("<", b.load(places[0]), end), one_pass)
        if rest := span[len(whole) :]:
            first = LONG(rest.start)
            with b.if_then(INTRINSICS["inside"](b, first, *share)) if share else nullcontext():
                lanes.begin(first, lanes.turns_from(b, first), len(rest))
                body.run(node)
        lanes.finish()
        before.branch(opening)

    def _variable(self, name: str, builder: Any) -> Any:
        return self._fixed[name] if name in self._fixed else builder.load(self._places[name])

    # Expressions

    def visit_Name(self, node: ast.Name) -> Any:
        return self._variable(node.id, self._b)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return self._b.load(self._b.gep(self.visit(node.value), [self.visit(node.slice)]))

    def _call(self, name: str, *operands: Any) -> Any:
        return INTRINSICS[name](self._b, *operands)

    def _operate(self, operator: ast.AST, *operands: Any) -> Any:
        vectors = [x.type for x in operands if is_vector(x)]
        if not vectors or len(operands) == 1:
            return _operated(self._b, operator, *operands)
        # No comparison sees inside a procedure, so its products may be fused with sums.
        wide = [x if is_vector(x) else splat(self._b, x, vectors[0].count) for x in operands]
        return getattr(self._b, _ON_REALS[type(operator)])(*wide, flags=["contract"])


class _LaneTranslator(_Expressions):
    """The body of a loop over lanes. `outside` gives the variables that it does not assign."""

    def __init__(self, lanes: Lanes, outside: Callable[[str], Any]) -> None:
        self._lanes, self._outside = lanes, outside
        self._values: dict[str, Any] = {}

    def run(self, loop: ast.For) -> None:
        self._values[cast(ast.Name, loop.target).id] = self._lanes.counter
        for statement in loop.body:
            self.visit(statement)

    def visit_Assign(self, node: ast.Assign) -> None:
        (target,) = node.targets
        self._values[cast(ast.Name, target).id] = self.visit(node.value)

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id not in self._values:
            self._values[node.id] = self._outside(node.id)
        return self._values[node.id]

    def _call(self, name: str, *operands: Any) -> Any:
        return self._lanes.call(name, *operands)

    def _operate(self, operator: ast.AST, *operands: Any) -> Any:
        lanes = self._lanes
        if not any(map(varies, operands)):
            return _operated(lanes.before, operator, *operands)
        rules: dict[type, Any] = {ast.Add: lanes.plus, ast.Mult: lanes.times}
        ramp = type(operator) in rules and rules[type(operator)](*operands)
        return ramp or _operated(lanes.b, operator, *map(lanes.vector, operands))


def _operated(b: Any, operator: ast.AST, *operands: Any) -> Any:
    kind, element = type(operator), element_type(operands[0])
    if len(operands) == 1:
        (x,) = operands
        return (
            b.fneg(x)
            if element == DOUBLE
            else b.neg(x)
            if element == LONG
            else b.xor(x, constant(x.type, 1))
        )
    if symbol := _COMPARISONS.get(kind):
        if element == LONG:
            return b.icmp_signed(symbol, *operands)
        return (b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered)(symbol, *operands)
    if kind in _ON_MASKS:
        return getattr(b, _ON_MASKS[kind])(*operands)
    if element == DOUBLE:
        return getattr(b, _ON_REALS[kind])(*operands)
    flags = [] if kind in (ast.FloorDiv, ast.Mod) else ["nsw"]
    return getattr(b, _ON_INDICES[kind])(
        *[b.zext(x, shaped(LONG, x)) for x in operands], flags=flags
    )
