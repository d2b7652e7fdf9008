"""The operations that are linear. Each gives its map and its transpose, on plain arrays."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from tapekit.ir.builder import Tangents, Var, emit, mask_of, present, spread
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ops.arithmetic import Derived, require_untied
from tapekit.ops.base import Matrix, batch_of, gathering, numbered


class Flat(Op):
    """Linear in its continuous operands taken together, at least locally.

    Its methods may look only at the operands that it `reads`, which are indices and masks. So it is
    built with the shapes that it needs. If it is `in_place`, they write into `ts[0]` and `g`.
    """

    can_fail = False
    passes_entries = False
    """It does one and the same thing to each entry, which no complex matrix stands for."""

    @abstractmethod
    def linear_map(self, ts: Values, xs: Values) -> Value:
        """The output's tangent. None is zero, and at least one of `ts` is not None."""

    @abstractmethod
    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        """The cotangents of the operands. Only those of the `active` ones are read."""

    def jacobian(self, position: int, xs: Values) -> Matrix | None:
        """The map of one operand, as in `Derived.matrix`."""
        return None

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        op = LinearMap(self, mask_of(ts))
        return emit(op, y.spec, *present(ts), *[xs[k] for k in op.positions], *xs[: self.splits])


class Linear(Flat):
    """A linear map of one operand, given with its transpose. Both accept a batch axis."""

    @abstractmethod
    def forward(self, x: Value) -> Value: ...

    @abstractmethod
    def transpose(self, g: Value) -> Value: ...

    def apply(self, *xs: Value) -> Value:
        return self.forward(xs[0])

    def linear_map(self, ts: Values, xs: Values) -> Value:
        return self.forward(ts[0])

    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        return (self.transpose(g),)


class Gather(Flat):
    """Reads a part of its first operand, so its cotangent is best added into an existing array."""

    operand_shape: Shape
    shape: Shape

    @abstractmethod
    def add_transposed(self, total: Value, g: Value, xs: Values) -> None:
        """Add the first operand's cotangent into the C-contiguous `total`."""

    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        total = np.zeros(batch_of(g, self.shape) + self.operand_shape, g.dtype)
        self.add_transposed(total, g, xs)
        return [total[()], *[None] * (len(xs) - 1)]


class _OfFlat(Derived):
    """A derivative of `op`. Its linear operands come first, and then the values that `op` reads.

    If `op` splits ties, its first operand follows, so that a further derivative can look for ties.
    """

    def __init__(self, op: Flat, active: Mask, count: int) -> None:
        self.op, self.active, self.name = op, active, op.name
        self.positions, self.passes_entries = op.kept(active), op.passes_entries
        self.varying = [position for position, is_active in enumerate(active) if is_active]
        self.count, self.arity = count, count + len(self.positions) if op.splits else None
        self._blank: Values = [None] * len(active)

    def _values(self, operands: Values) -> Values:
        if not self.positions:
            return self._blank
        xs = list(self._blank)
        for position, value in zip(self.positions, operands[-len(self.positions) :]):
            xs[position] = value
        return xs

    def _require_untied(self, xs: Sequence[Var]) -> None:
        if self.op.splits:
            require_untied(self.op, xs[self.count : self.arity])


class LinearMap(_OfFlat):
    """The tangent of `op`, from those of its `active` operands."""

    def __init__(self, op: Flat, active: Mask) -> None:
        super().__init__(op, active, sum(active))
        self.in_place, self.accumulates = op.in_place and active[0], isinstance(op, Gather)

    def apply(self, *xs: Value) -> Value:
        ts = xs if len(self.varying) == len(self.active) else spread(xs, self.active)
        return self.op.linear_map(ts, self._values(xs))

    @property
    def run(self) -> Callable[..., Value]:
        return self.op.forward if isinstance(self.op, Linear) else self.apply

    def matrix(self, position: int, xs: Values, output: int) -> Matrix | None:
        return self.op.jacobian(self.varying[position], self._values(xs))

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        count = self.count
        self._require_untied(xs)
        if not (given := present(ts[:count])):
            return None
        op = LinearMap(self.op, mask_of(spread(ts[:count], self.active)))
        return emit(op, y.spec, *given, *xs[count:])

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        count, op = len(self.varying), Transposed(self.op, self.active)
        parts = g.builder.add_multiple(op, [x.spec for x in xs[:count]], [g, *xs[count:]])
        return [*parts, *[None] * (len(xs) - count)]

    def accumulated(
        self, sums: Tangents, g: Var, xs: Sequence[Var], linear: Mask
    ) -> Tangents | None:
        if sums[0] is None:
            return None
        op = AddTransposed(self.op, self.active)
        return [emit(op, sums[0].spec, sums[0], g, *xs[1:]), *[None] * (len(xs) - 1)]


class Transposed(_OfFlat):
    """The cotangents of the `active` operands of `op`, from that of its output."""

    def __init__(self, op: Flat, active: Mask) -> None:
        super().__init__(op, active, 1)
        self.in_place, self.is_multiple = op.in_place and active[0], len(self.varying) > 1

    def apply(self, *xs: Value) -> Value:
        parts = self.op.transposed_map(xs[0], self._values(xs), self.active)
        return [parts[k] for k in self.varying] if self.is_multiple else parts[self.varying[0]]

    @property
    def run(self) -> Callable[..., Value]:
        return self.op.transpose if isinstance(self.op, Linear) else self.apply

    def matrix(self, position: int, xs: Values, output: int) -> Matrix | None:
        matrix = self.op.jacobian(self.varying[output], self._values(xs))
        return None if matrix is None else matrix.T.tocsr()

    def jvp(self, ts: Tangents, y: Any, xs: Sequence[Var]) -> Any:
        ys: list[Var] = y if self.is_multiple else [y]
        parts: Tangents = [None] * len(ys)
        self._require_untied(xs)
        if (t := ts[0]) is not None:
            parts = t.builder.add_multiple(self, [each.spec for each in ys], [t, *xs[1:]])
        return parts if self.is_multiple else parts[0]


class AddTransposed(_OfFlat):
    """A sum so far, plus the cotangent of a `Gather`'s operand."""

    in_place = True

    def __init__(self, op: Flat, active: Mask) -> None:
        super().__init__(op, active, 2)

    def apply(self, *xs: Value) -> Value:
        total = xs[0]
        cast(Gather, self.op).add_transposed(total, xs[1], self._values(xs))
        return total if total.ndim else total[()]

    def matrix(self, position: int, xs: Values, output: int) -> Matrix | None:
        if position == 0:
            shape = cast(Gather, self.op).operand_shape
            return gathering(numbered(shape), shape)
        return Transposed(self.op, self.active).matrix(0, xs, 0)

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        total, t, *_ = ts
        self._require_untied(xs)
        if t is None:
            return total
        operands = t, *xs[2:]
        if total is None:
            return emit(Transposed(self.op, self.active), y.spec, *operands)
        return emit(self, y.spec, total, *operands)
