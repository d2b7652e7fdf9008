"""The derivatives of `A @ y == b`, however `A` is stored. One factor serves all of them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable

from tapekit.ops.base import OUTPUT, Active, Implicit, Value, Values, total

FACTOR, MATRIX, LOAD = range(3)
"""The positions of the operands. Only `MATRIX` and `LOAD` have derivatives, and more may follow."""


class LinearSolve(Implicit):
    """With `back`, a method uses the transpose. One of its arguments may have a batch axis."""

    @abstractmethod
    def solve(self, factor: Value, b: Value, back: bool) -> Value: ...

    @abstractmethod
    def times(self, matrix: Value, x: Value, back: bool) -> Value: ...

    @abstractmethod
    def outer(self, w: Value, x: Value) -> Value:
        """`w @ x.T`, stored as the matrix is."""

    def apply(self, *xs: Value) -> Value:
        return self.solve(xs[FACTOR], xs[LOAD], False)

    def reads(self, active: Active) -> Iterable[int]:
        return (FACTOR, OUTPUT) if active[MATRIX] else (FACTOR,)

    def is_curved(self, active: Active) -> bool:
        return active[MATRIX]

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        load = total((ts[LOAD], None if ts[MATRIX] is None else self.times(ts[MATRIX], -y, False)))
        return None if load is None else self.solve(xs[FACTOR], load, False)

    def multiplier(self, g: Value, y: Value, xs: Values) -> Value:
        return self.solve(xs[FACTOR], g, True)

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> list[Value]:
        shares: list[Value] = [None] * len(active)
        shares[LOAD] = w = self.solve(xs[FACTOR], g, True)
        if active[MATRIX]:
            shares[MATRIX] = self.outer(w, -y)
        return shares

    def second_order(
        self, h: Value, w: Value, ts: Values, ty: Value, y: Value, xs: Values, active: Active
    ) -> Values:
        minus_w = -w
        load = total((h, None if ts[MATRIX] is None else self.times(ts[MATRIX], minus_w, True)))
        shares: list[Value] = (
            [None] * len(active) if load is None else self.pull(load, y, xs, active)
        )
        if active[MATRIX]:
            shares[MATRIX] = total((shares[MATRIX], self.outer(minus_w, ty)))
        return shares
