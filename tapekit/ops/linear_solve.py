"""The derivatives of `A @ y == b`, however `A` is stored. One factor serves all of them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence

from tapekit.ir.builder import Tangents, Var, emit
from tapekit.ir.op import OUTPUT, Op
from tapekit.ir.types import Mask, Value
from tapekit.ops.arithmetic import Derived, add, negative
from tapekit.ops.multilinear import PRODUCT, Product, form

FACTOR, MATRIX, LOAD = range(3)
"""The positions of the operands. Only `MATRIX` and `LOAD` have derivatives, and more may follow."""


class LinearSolve(Op, Product):
    """Its product is `A @ x`. Loads may have a batch axis."""

    @abstractmethod
    def solve(self, factor: Value, b: Value, back: bool) -> Value:
        """With `back`, by the transpose."""

    def apply(self, *xs: Value) -> Value:
        return self.solve(xs[FACTOR], xs[LOAD], False)

    def reads(self, active: Mask) -> Iterable[int]:
        return (FACTOR, OUTPUT) if active[MATRIX] else (FACTOR,)

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        order = LOAD, FACTOR, MATRIX
        return Substitute(self, False).jvp([ts[k] for k in order], y, [xs[k] for k in order])


class Substitute(Derived):
    """A solve for a derivative. It takes the load, the factor, and the matrix for its tangent."""

    arity, passes_marks = 2, False

    def __init__(self, system: LinearSolve, back: bool) -> None:
        self.system, self.back, self.name, self.stack = system, back, system.name, system.stack

    def apply(self, *xs: Value) -> Value:
        return self.system.solve(xs[1], xs[0], self.back)

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        load, _, change = ts
        if change is not None:
            place = 1 if self.back else PRODUCT
            load = add(load, form(self.system, place, y.spec, change, negative(y)))
        return load and emit(self, y.spec, load, *xs[1:])

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        return emit(Substitute(self.system, not self.back), g.spec, g, *xs[1:]), None, None
