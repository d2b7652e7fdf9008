"""Lets a derivative rule be written as a formula in NumPy's notation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapekit.ir.builder import Var, emit
from tapekit.ir.op import Op
from tapekit.ir.types import Shape, Value, make_spec
from tapekit.ops.arithmetic import ADD, SCALE, SUBTRACT, negative, widened
from tapekit.ops.complex_parts import CONJUGATE, REAL
from tapekit.ops.discrete import STOP_GRADIENT
from tapekit.ops.elementwise import WHERE, elementwise
from tapekit.ops.linear import Linear, LinearMap
from tapekit.ops.matmul import matmul
from tapekit.ops.moves import reshape, transpose
from tapekit.ops.multilinear import PRODUCT, form
from tapekit.ops.rules import RULES, Rule
from tapekit.ops.sums import summing


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for an array. What is done with it is added to the function of its variable."""

    def __init__(self, var: Var) -> None:
        self.var, self.shape, self.dtype = var, var.shape, var.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> Symbol:
        a, b = (self._lifted(operand) for operand in (operands[0], operands[-1]))
        dtype = np.result_type(a.dtype, b.dtype)
        if ufunc is np.matmul:
            product = matmul(a.shape, b.shape)
            return Symbol(form(product, PRODUCT, make_spec(product.shape, dtype), a, b))
        if dtype.kind not in "fc" or ufunc not in (np.add, np.subtract, np.multiply, np.negative):
            return self.applied(RULES[ufunc], operands)
        if ufunc is np.negative:
            return Symbol(negative(a))
        shape = np.broadcast_shapes(a.shape, b.shape)
        if ufunc is not np.multiply:
            op = ADD if ufunc is np.add else SUBTRACT
            return Symbol(emit(op, make_spec(shape, dtype), widened(a, shape), widened(b, shape)))
        a, b = (a, b) if isinstance(operands[0], Symbol) else (b, a)
        is_constant = b.slot in b.builder.constants
        b = b if is_constant else widened(b, shape)
        return Symbol(emit(SCALE[is_constant], make_spec(shape, dtype), widened(a, shape), b))

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Symbol:
        return self.applied(WHERE if function is np.where else RULES[function], operands)

    def __getitem__(self, index: tuple[()]) -> Symbol:
        return self

    def _lifted(self, value: Any) -> Var:
        return value.var if isinstance(value, Symbol) else self.var.builder.constant(value)

    def applied(self, rule: Rule, operands: Sequence[Any]) -> Symbol:
        xs = list(map(self._lifted, operands))
        op = elementwise(rule, tuple([x.shape for x in xs]))
        with np.errstate(all="ignore"):
            dtype = np.asarray(rule.function(*[np.ones(1, x.dtype) for x in xs])).dtype
        return Symbol(emit(op, make_spec(op.shape, dtype), *xs))

    def through(self, op: Op, shape: Shape, dtype: Any = None, *others: Symbol) -> Symbol:
        """`op` of this and the `others`. A linear one takes a batch axis."""
        spec = make_spec(shape, np.dtype(dtype or self.dtype))
        op = LinearMap(op, (True,)) if isinstance(op, Linear) else op
        return Symbol(emit(op, spec, self.var, *[other.var for other in others]))

    @property
    def mT(self) -> Symbol:
        *stack, rows, columns = range(len(self.shape))
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return self.through(transpose(self.shape, (*stack, columns, rows)), shape)

    @property
    def real(self) -> Symbol:
        return self.through(REAL, self.shape, float) if self.dtype.kind == "c" else self

    def conj(self) -> Symbol:
        return self.through(CONJUGATE, self.shape) if self.dtype.kind == "c" else self

    def reshape(self, shape: Shape) -> Symbol:
        return self.through(reshape(self.shape, shape), shape)

    def sum(self, *axes: int) -> Symbol:
        """The axes count from the end, and stay with a length of one."""
        op = summing(self.shape, tuple(len(self.shape) + axis for axis in axes), True)
        return self.through(op, op.shape)


def formula(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a rule that gets variables be written on `Symbol`s, in NumPy's notation."""

    def converted(convert: Callable[[Any], Any], given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [converted(convert, each) for each in given]
        return given if given is None else convert(given)

    def on_variables(op: Op, *arguments: Any) -> Any:
        return converted(lambda symbol: symbol.var, rule(op, *converted(Symbol, arguments)))

    return on_variables


def applying(rule: Rule) -> Callable[..., Value]:
    """The function of a rule, also on symbols, for one that is no ufunc of the table."""

    def apply(*xs: Value) -> Value:
        symbol = next((x for x in xs if isinstance(x, Symbol)), None)
        return rule.function(*xs) if symbol is None else symbol.applied(rule, xs)

    return apply


def unless(condition: Value, special: Value, usual: Value) -> Value:
    """`np.where` for a special case at single points, which derivatives of the formula ignore."""
    if isinstance(condition, Symbol) or isinstance(usual, Symbol):
        return usual
    chosen: Value = np.where(condition, special, usual)
    return chosen[()]


def held(scale: Value) -> Value:
    """A scale that cancels out of a formula, and so needs no derivative."""
    return scale.through(STOP_GRADIENT, scale.shape) if isinstance(scale, Symbol) else scale
