"""The types of a kernel's values, and calls of functions that LLVM or a library defines."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from llvmlite import ir

DOUBLE, LONG, INT, MASK = ir.DoubleType(), ir.IntType(64), ir.IntType(32), ir.IntType(1)


class Buffer(NamedTuple):
    """The address of doubles. Its tag tells LLVM that it overlaps no other buffer."""

    address: Any
    tag: Any


class _Splat(ir.values.Value):
    """A vector constant with one number in all lanes. llvmlite would spell out each lane."""

    def __init__(self, kind: Any, number: float) -> None:
        self.type, self._text = kind, f"splat ({kind.element(number)})"

    def get_reference(self) -> str:
        return self._text

    def __str__(self) -> str:
        return f"{self.type} {self._text}"


def is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def element_type(value: Any) -> Any:
    return value.type.element if is_vector(value) else value.type


def shaped(kind: Any, model: Any) -> Any:
    """The type `kind`, with as many lanes as the value `model` has."""
    return ir.VectorType(kind, model.type.count) if is_vector(model) else kind


def constant(kind: Any, number: float) -> Any:
    """The same in every lane."""
    if isinstance(kind, ir.VectorType):
        return _Splat(kind, number)
    return kind(number)


def splat(builder: Any, value: Any, lanes: int) -> Any:
    kind = ir.VectorType(value.type, lanes)
    if isinstance(value, ir.Constant):
        return constant(kind, value.constant)
    first = builder.insert_element(kind(ir.Undefined), value, INT(0))
    return builder.shuffle_vector(first, kind(ir.Undefined), ir.VectorType(INT, lanes)(None))


def shuffled(builder: Any, vector: Any, lanes: Iterable[int], other: Any = None) -> Any:
    """Picks these lanes. Those of `other`, or else zeros, follow the last lane of `vector`."""
    order, other = list(lanes), vector.type(None) if other is None else other
    return builder.shuffle_vector(vector, other, ir.VectorType(INT, len(order))(order))


def declared(module: ir.Module, symbol: str, result: Any, operands: Iterable[Any]) -> ir.Function:
    if symbol not in module.globals:
        ir.Function(module, ir.FunctionType(result, list(operands)), symbol)
    return module.globals[symbol]


def call(symbol: str, builder: Any, *values: Any) -> Any:
    """Calls a function without side effects, whose result has the type of its operands."""
    function = declared(builder.module, symbol, values[0].type, [x.type for x in values])
    function.attributes.add("readnone")
    function.attributes.add("nounwind")
    return builder.call(function, values)


def suffix(kind: Any) -> str:
    """The type suffix in the name of an LLVM intrinsic on doubles."""
    return f"v{kind.count}f64" if isinstance(kind, ir.VectorType) else "f64"


def instruction(name: str, builder: Any, *values: Any) -> Any:
    return call(f"llvm.{name}.{suffix(values[0].type)}", builder, *values)
