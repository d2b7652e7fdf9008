"""Operations that act entry by entry, with broadcasting. Partial derivatives define them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tapekit.ops.base import (
    OUTPUT,
    Active,
    Matrix,
    Op,
    Shape,
    Value,
    Values,
    aligned,
    batch_of,
    no_dependence,
    numbered,
    packed,
    sparse_map,
    total,
    unbroadcast,
)

_POSITIONS = {"a": 0, "b": 1, "c": 2, "y": OUTPUT}
ONE = np.float64(1)
"""Unlike Python's, it makes a double of whatever it meets, and does not raise at `ONE / 0.0`."""

Formula = Callable[..., Any]
Written = float | str | Formula | tuple[Formula, Formula] | None
"""A partial as a table writes it: a number, the name of a value, or a function of values.

The operands are `a`, `b` and `c`, and the output is `y`. A function's parameter names say which
values it reads, and so which ones the tape keeps. None is zero.

A second partial may be two factors with the same parameters, one for the adjoint and one for the
tangent. `-1 / a**2` underflows long before the Hessian of `log(sum(exp(x)))` does.
"""


@dataclass(frozen=True, slots=True)
class Partial:
    """`formula(*values at positions)`; without a formula that one value, or else `constant`."""

    positions: tuple[int, ...] = ()
    formula: Formula | None = None
    constant: float = 1.0
    splits: bool = False
    """It is the mean of two sides at a tie. A mask counts half where the operands are equal."""
    cofactor: Formula | None = None
    """The tangent's factor, in a second partial that has two."""

    @staticmethod
    def parse(written: Written, widens: bool) -> Partial:
        if isinstance(written, str):
            return Partial((_POSITIONS[written],))
        if isinstance(written, tuple):
            own, other = (Partial.parse(factor, widens) for factor in written)
            return replace(own, cofactor=other.formula)
        if callable(written):
            code = written.__code__
            positions = tuple(_POSITIONS[name] for name in code.co_varnames[: code.co_argcount])
            return Partial(positions, _in_doubles(written) if widens else written)
        return Partial(constant=float(written or 0))

    @property
    def of_tangent(self) -> Partial:
        """What a second partial multiplies the tangent by."""
        return _UNIT if self.cofactor is None else Partial(self.positions, self.cofactor)

    def at(self, y: Value, xs: Values) -> Value:
        if not self.positions:
            return self.constant
        values = [y if position == OUTPUT else xs[position] for position in self.positions]
        return values[0] if self.formula is None else self.formula(*values)


_UNIT = Partial()


def _in_doubles(formula: Formula) -> Formula:
    """A constant keeps its own type on the tape, in which a formula would wrap around or round."""

    def widened(x: Value) -> Value:
        dtype = getattr(x, "dtype", None)  # The compiler's symbols have none.
        return x if dtype is None or dtype.char in "dD" else x * ONE

    return lambda *values: formula(*map(widened, values))


class Rule:
    """One row of a table: a function, its first partials, and its second ones by pairs of names.

    `on_scalars` is the same function where Python has a faster way to call it on scalars. With
    `selects`, the partials are masks, and what they leave out cannot spread a NaN. With `splits`,
    it is an `abs`, or both masks hold a tie and each gets half. With `real`, the operands must be
    real. Formulas get doubles, unless they are `promoting`: right for any type, and quicker so.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *first: Written,
        name: str | None = None,
        on_scalars: Callable[..., Any] | None = None,
        selects: bool = False,
        splits: bool = False,
        real: bool = False,
        promoting: bool = False,
        **second: Written,
    ) -> None:
        self.function = function
        self.name = name or function.__name__
        self.on_scalars = on_scalars or function
        self.selects = selects
        self.real = real
        widens = len(first) > 1 and not (selects or promoting)  # A sole operand varies.
        self.first: Mapping[int, Partial] = {
            i: replace(Partial.parse(written, widens), splits=splits)
            for i, written in enumerate(first)
            if written is not None
        }
        self.second: Mapping[tuple[int, int], Partial] = {
            (_POSITIONS[i], _POSITIONS[j]): Partial.parse(written, widens)
            for pair, written in second.items()
            for i, j in (tuple(pair), tuple(reversed(pair)))
            if written is not None
        }


class Elementwise(Op):
    """A rule, applied to operands of given shapes."""

    can_fail = False

    def __init__(self, rule: Rule, shapes: tuple[Shape, ...]) -> None:
        self.rule = rule
        self.name = rule.name
        self.shapes = shapes
        self.shape: Shape = np.broadcast_shapes(*shapes)
        self.differentiable = bool(rule.first)
        self.splits = any(partial.splits for partial in rule.first.values())
        self.function = rule.function if self.shape else rule.on_scalars

    def apply(self, *xs: Value) -> Value:
        return self.function(*xs)

    def first(self, active: Active) -> list[tuple[int, Partial]]:
        return [(i, partial) for i, partial in self.rule.first.items() if active[i]]

    def second(self, active: Active) -> list[tuple[int, int, Partial]]:
        pairs = self.rule.second.items()
        return [(i, j, partial) for (i, j), partial in pairs if active[i] and active[j]]

    def reads(self, active: Active) -> Iterable[int]:
        partials = [p for _, p in self.first(active)] + [p for _, _, p in self.second(active)]
        return {position for partial in partials for position in partial.positions}

    def is_curved(self, active: Active) -> bool:
        return bool(self.second(active))

    def _ties(self, xs: Values) -> Value:
        return xs[0] == (xs[1] if self.rule.selects else 0)

    def is_tied(self, xs: Values) -> bool:
        return bool(np.count_nonzero(self._ties(xs)))

    def turns(self, a: Value, b: Value = 0.0) -> Value:
        """If it `splits`: where the second operand is strictly better, or the only one negative."""
        return np.greater(a, b) if self.name in ("minimum", "fmin") else np.less(a, b)

    def sided(self, ts: Values, xs: Values, turns_nearby: Value = False) -> Op:
        """A tie that stays closed goes to the first operand, or counts as positive."""
        ta, tb = (0.0 if t is None else t for t in (*ts, None)[:2])
        turns = self.turns(ta, tb) | ((ta == tb) & turns_nearby)
        turned, usual = packed(self._ties(xs) & turns), self.rule.first[0]

        def keeps(a: Value, b: Value) -> Value:
            return usual.at(None, (a, b)) & ~turned()

        if self.rule.selects:
            rule = Rule(self.function, keeps, lambda a, b: ~keeps(a, b), selects=True)
        else:
            rule = Rule(self.function, lambda a: 1.0 - 2.0 * ((a < 0) | turned()))
        return Elementwise(rule, self.shapes)

    def times(self, t: Value, partial: Partial, y: Value, xs: Values) -> Value:
        """`t` times a partial derivative."""
        if not partial.positions:
            return t if partial.constant == 1 else t * partial.constant
        if not self.rule.selects:
            return t * partial.at(y, xs)
        chosen = np.where(partial.at(y, xs), t, 0.0)
        if partial.splits and np.count_nonzero(ties := self._ties(xs)):
            np.multiply(chosen, 0.5, out=chosen, where=ties)
        return chosen[()]

    def bent(self, g: Value, t: Value, partial: Partial, y: Value, xs: Values) -> Value:
        """`g` times a second partial times `t`."""
        return self.times(g, partial, y, xs) * self.times(t, partial.of_tangent, y, xs)

    def widened(self, t: Value, position: int) -> Value:
        """An operand's tangent, broadcast as the operand is."""
        shape = self.shapes[position]
        if shape == self.shape:
            return t
        wide = batch_of(t, shape) + self.shape
        return np.broadcast_to(aligned(t, shape, len(self.shape)), wide)

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        result = None
        for i, partial in self.rule.first.items():
            if ts[i] is None:
                continue
            if result is not None and partial.constant == -1:
                result = result - self.widened(ts[i], i)
            else:
                term = self.times(self.widened(ts[i], i), partial, y, xs)
                result = term if result is None else result + term
        return result

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        parts = [None] * len(active)
        for i, partial in self.first(active):
            parts[i] = unbroadcast(self.times(g, partial, y, xs), self.shape, self.shapes[i])
        return parts

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        parts = [None] * len(active)
        for i, j, partial in self.second(active):
            if ts[j] is not None:
                term = self.bent(g, self.widened(ts[j], j), partial, y, xs)
                parts[i] = total((parts[i], unbroadcast(term, self.shape, self.shapes[i])))
        return parts

    def jacobian(self, position: int, y: Value, xs: Values) -> Matrix:
        rows, columns = numbered(self.shape), numbered(self.shapes[position])
        size = rows.size, columns.size
        if position not in self.rule.first:
            return no_dependence(*size)
        slopes = self.times(ONE, self.rule.first[position], y, xs)
        return sparse_map(rows, columns, slopes, size)


@lru_cache(maxsize=4096)
def elementwise(rule: Rule, shapes: tuple[Shape, ...]) -> Elementwise:
    return Elementwise(rule, shapes)
