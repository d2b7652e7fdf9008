"""The types of a kernel's values, and calls of functions that LLVM or a library defines."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

DOUBLE, LONG, MASK = ir.DoubleType(), ir.IntType(64), ir.IntType(1)


def declared(module: ir.Module, symbol: str, kind: Any, count: int) -> ir.Function:
    """A function without side effects, from `count` values of `kind` to another."""
    if symbol not in module.globals:
        function = ir.Function(module, ir.FunctionType(kind, [kind] * count), symbol)
        function.attributes.add("readnone")
        function.attributes.add("nounwind")
    return module.globals[symbol]


def call(symbol: str, builder: Any, *values: Any) -> Any:
    return builder.call(declared(builder.module, symbol, DOUBLE, len(values)), values)
