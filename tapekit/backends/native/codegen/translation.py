"""Translates the source of a kernel into LLVM IR.

The source is a small part of Python: assignments, `if`, `while`, `for` over a `range`, operators,
and calls of `intrinsics`. A value is a double or lanes of them, an index, a mask or a buffer.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from math import inf, nan
from typing import Any

from llvmlite import ir

from tapekit.backends.native.codegen.instructions import DOUBLE, LONG, MASK
from tapekit.backends.native.codegen.intrinsics import INTRINSICS, Buffer
from tapekit.backends.native.codegen.lanes import in_lanes

_ON_REALS = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul", ast.Div: "fdiv"}
_ON_INDICES = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "sdiv",
    ast.Mod: "srem",
}
"""No kernel divides a negative number."""
_ON_MASKS = {ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"}
_COMPARISONS = {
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


class _Translator(ast.NodeVisitor):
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

    def generic_visit(self, node: ast.AST) -> Any:
        raise NotImplementedError(f"A kernel cannot hold {ast.unparse(node)!r}.")

    # Statements

    def _body(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)

    def _assign(self, target: ast.expr, value: Any) -> None:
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

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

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
        *_, start, stop = LONG(0), *map(self.visit, node.iter.args)
        self._assign(node.target, start)

        def turn() -> None:
            self._body(node.body)
            self._assign(node.target, self._b.add(self.visit(node.target), LONG(1), flags=["nsw"]))

        self._loop(lambda: self._b.icmp_signed("<", self.visit(node.target), stop), turn)

    # Expressions

    def visit_Constant(self, node: ast.Constant) -> Any:
        return (DOUBLE if isinstance(node.value, float) else LONG)(node.value)

    def visit_Name(self, node: ast.Name) -> Any:
        return (
            self._fixed[node.id] if node.id in self._fixed else self._b.load(self._places[node.id])
        )

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return self._b.load(self._b.gep(self.visit(node.value), [self.visit(node.slice)]))

    def visit_Call(self, node: ast.Call) -> Any:
        assert isinstance(node.func, ast.Name)
        return INTRINSICS[node.func.id](self._b, *map(self.visit, node.args))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        x = self.visit(node.operand)
        return {DOUBLE: self._b.fneg, LONG: self._b.neg, MASK: self._b.not_}[x.type](x)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        operands, kind = [self.visit(node.left), self.visit(node.right)], type(node.op)
        if kind in _ON_MASKS:
            return getattr(self._b, _ON_MASKS[kind])(*operands)
        if vectors := [x.type for x in operands if isinstance(x.type, ir.VectorType)]:
            # No comparison sees inside a procedure, so its products may be fused with sums.
            wide = [in_lanes(self._b, x, vectors[0]) for x in operands]
            return getattr(self._b, _ON_REALS[kind])(*wide, flags=["contract"])
        if operands[0].type == DOUBLE:
            return getattr(self._b, _ON_REALS[kind])(*operands)
        operands = [self._b.zext(x, LONG) for x in operands]
        flags = [] if kind in (ast.FloorDiv, ast.Mod) else ["nsw"]
        return getattr(self._b, _ON_INDICES[kind])(*operands, flags=flags)

    def visit_Compare(self, node: ast.Compare) -> Any:
        (right,), symbol = node.comparators, _COMPARISONS[type(node.ops[0])]
        a, b = self.visit(node.left), self.visit(right)
        if a.type == LONG:
            return self._b.icmp_signed(symbol, a, b)
        return (self._b.fcmp_unordered if symbol == "!=" else self._b.fcmp_ordered)(symbol, a, b)
