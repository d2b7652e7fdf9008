"""Writes parts of a function in NumPy's notation, with the operations that a recording has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapekit.ir.builder import Builder, Var
from tapekit.ir.function import Function
from tapekit.ir.op import Op
from tapekit.ir.types import Shape, make_spec
from tapekit.ops.discrete import STOP_GRADIENT
from tapekit.ops.matmul import matmul
from tapekit.ops.rules import RULES, Rule
from tapekit.ops.sums import summing
from tapekit.ops.symbolic import Symbol


class Expression(Symbol):
    """A `Symbol` that writes a recording's operations, which the compiler can decompose.

    A plain `Symbol` writes the operations of derivatives, which it cannot.
    """

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> Expression:
        if ufunc is np.matmul:
            op = matmul(operands[0].shape, operands[1].shape)
            return self.through(op, op.shape, None, operands[1])
        return self.applied(RULES[ufunc], operands)

    def applied(self, rule: Rule, operands: Sequence[Any]) -> Expression:
        return Expression(super().applied(rule, operands).var)

    def through(self, op: Op, shape: Shape, dtype: Any = None, *others: Symbol) -> Expression:
        spec = make_spec(shape, np.dtype(dtype or self.dtype))
        return Expression(self.var.builder.add(op, spec, [self.var, *[x.var for x in others]]))

    def total(self, axes: Shape | None = None) -> Expression:
        op = summing(self.shape, tuple(range(len(self.shape))) if axes is None else axes, False)
        return self.through(op, op.shape) if self.shape else self

    def stopped(self) -> Expression:
        return self.through(STOP_GRADIENT, self.shape)

    @property
    def slot(self) -> int:
        return self.var.slot


def where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)


def expression(builder: Builder, slot: int) -> Expression:
    return Expression(Var(builder, slot))


def called(function: Function, *arguments: Expression) -> list[Any]:
    """The outputs of `function`, whose nodes are copied."""
    outputs = arguments[0].var.builder.inline(function, [x.var for x in arguments])
    return [output and Expression(output) for output in outputs]
