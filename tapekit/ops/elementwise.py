"""Operations that act entry by entry, with broadcasting. A `Rule` gives their derivatives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np

from tapekit.ir.builder import Tangents, Var, emit
from tapekit.ir.function import memoised
from tapekit.ir.op import OUTPUT, Op
from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ops.arithmetic import SCALE, Derived, Unary, add, negative, require_untied, widened
from tapekit.ops.rules import Partial, Rule


class Elementwise(Op):
    """A rule, applied to operands of given shapes."""

    is_light = True
    can_fail = False
    extras: tuple[int, ...] = ()
    """The positions of further operands, which `mended` gets."""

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

    @property
    def run(self) -> Callable[..., Value]:
        return self.function

    def overwriting(self, position: int) -> Callable[..., Value] | None:
        ufunc = self.function
        return (lambda out, *xs: ufunc(*xs, out=out)) if isinstance(ufunc, np.ufunc) else None

    def reads(self, active: Mask) -> Iterable[int]:
        partials = [partial for i, partial in self.rule.first.items() if active[i]]
        partials += [p for (i, j), p in self.rule.second.items() if active[i] and active[j]]
        return {position for partial in partials for position in partial.positions}

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        result, values = None, (*xs, y)
        for i, partial in self.rule.first.items():
            if (t := ts[i]) is None:
                continue
            if self.shapes[i] != self.shape:
                t = widened(t, self.shape)
            if positions := partial.positions:
                is_constant = all(k != OUTPUT and ts[k] is None for k in positions)
                if partial.formula is None and not (self.rule.selects or self.extras):
                    t = emit(SCALE[is_constant], y.spec, t, values[positions[0]])
                else:
                    op = self._times(i, is_constant)
                    t = emit(op, y.spec, t, *[values[k] for k in op.positions])
            elif partial.constant == -1:
                t = negative(t)
            elif partial.constant != 1:
                t = emit(self._times(i, True), y.spec, t)
            result = t if result is None else add(result, t)
        return result

    @memoised
    def _times(self, position: int, is_constant: bool) -> Times:
        return Times(self, position, is_constant)

    def mended(self, term: Value, *extras: Value) -> Value:
        """A hook on each term of a derivative. A subclass uses it to mask a NaN."""
        return term

    # As a `Kink`

    def ties(self, values: Values) -> Value:
        return values[0] == (values[1] if self.rule.selects else 0)

    def is_tied(self, values: Values) -> bool:
        return bool(np.count_nonzero(self.ties(values)))

    def turns(self, a: Value, b: Value = 0.0) -> Value:
        """Where the second operand strictly wins. With one operand, where that is negative."""
        return np.greater(a, b) if self.name in ("minimum", "fmin") else np.less(a, b)

    def choice(self, ts: Values, values: Values, turns_nearby: Value) -> Value:
        """Where the first operand wins, or is positive, a short way along the tangents `ts`."""
        ta, tb = (0.0 if t is None else t for t in (*ts, None)[:2])
        turned = self.ties(values) & (self.turns(ta, tb) | ((ta == tb) & turns_nearby))
        usual = self.rule.first[0].of(values) if self.rule.selects else ~np.less(values[0], 0)
        return np.broadcast_to(usual & ~turned, self.shape)

    def jvp_by(self, choice: Var, ts: Tangents, y: Var) -> Var | None:
        sides = ts[:2] if self.rule.selects else (ts[0], ts[0] and negative(ts[0]))
        shapes = self.shape, self.shapes[0], self.shapes[self.rule.selects]
        return elementwise(WHERE, shapes).jvp([None, *sides], y, [choice] * 3)


@lru_cache(maxsize=4096)
def elementwise(rule: Rule, shapes: tuple[Shape, ...]) -> Elementwise:
    return Elementwise(rule, shapes)


class Times(Derived):
    """A derivative times a first partial of `op`. The values at `positions` follow it."""

    is_entrywise = True

    def __init__(self, op: Elementwise, position: int, is_constant: bool) -> None:
        self.op, self.name, self.is_constant = op, op.name, is_constant
        self.partial, self.selects = op.rule.first[position], op.rule.selects
        self.seconds = {
            j: TimesSecond(op, p) for (i, j), p in op.rule.second.items() if i == position
        }
        read = self.partial.positions + op.extras if self.partial.positions else ()
        later = {k for j, second in self.seconds.items() for k in (j, *second.positions)}
        self.positions = (*read, *sorted(later.difference(read)))
        self.arity = 1 + len(read) if len(read) < len(self.positions) else None

    def apply(self, *xs: Value) -> Value:
        t, values, extras = xs[0], *_parted(xs[1:], self.partial)
        if not self.selects:
            return self.op.mended(t * self.partial.of(values), *extras)
        chosen = np.where(self.partial.of(values), t, 0.0)
        if self.partial.splits and np.count_nonzero(ties := self.op.ties(values)):
            np.multiply(chosen, 0.5, out=chosen, where=ties)
        return chosen[()]

    @property
    def run(self) -> Callable[..., Value]:
        formula = self.partial.formula
        if formula is None or self.selects or self.op.extras:
            return self.apply
        return lambda t, *values: t * formula(*values)

    def overwriting(self, position: int) -> Callable[..., Value] | None:
        if position or self.selects or self.op.extras:
            return None
        return lambda out, t, *values: np.multiply(t, self.partial.of(values), out)

    def absent(self, xs: Values) -> Value:
        is_fixed = self.selects or self.is_constant
        return is_fixed and self.partial.of(_parted(xs[1:], self.partial)[0]) == 0

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        values, tangents = dict(zip(self.positions, xs[1:])), dict(zip(self.positions, ts[1:]))
        if self.partial.splits:
            require_untied(self.op, xs[1 : self.arity])
        result = ts[0] and emit(self, y.spec, ts[0], *xs[1:])
        for j, second in self.seconds.items():
            if (t := tangents[j]) is not None:
                operands = [values[k] for k in second.positions]
                result = add(result, emit(second, y.spec, xs[0], widened(t, y.shape), *operands))
        return result

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        return [emit(self, g.spec, g, *xs[1:]), *[None] * (len(xs) - 1)]


class TimesSecond(Derived):
    """Two derivatives times a second partial of `op`. Higher orders come from its formula."""

    is_entrywise, is_composite, selects = True, True, False

    def __init__(self, op: Elementwise, partial: Partial) -> None:
        self.op, self.name, self.partial = op, op.name, partial
        self.positions = partial.positions + op.extras

    def apply(self, *xs: Value) -> Value:
        values, extras = _parted(xs[2:], self.partial)
        return self.op.mended(self._product(xs[0], xs[1], values), *extras)

    def _product(self, g: Value, t: Value, values: Values) -> Value:
        cofactor = self.partial.cofactor
        return (g * self.partial.of(values)) * (t if cofactor is None else t * cofactor(*values))

    def expanded(self, *xs: Var) -> Var:
        from tapekit.ops.symbolic import Symbol

        count = 2 + len(self.partial.positions)
        operands, extras = xs[:count], xs[count:]

        def mended(x: Var) -> Var:
            if not extras:
                return x
            x = widened(x, self.op.shape)
            return emit(_Mend(self.op), x.spec, x, *extras)

        # Tangents leave the formula by its result, and cotangents by its operands.
        g, t, *values = [Symbol(mended(x)) for x in operands]
        result: Symbol = self._product(g, t, values)
        return mended(result.var)


class _Mend(Unary):
    def __init__(self, op: Elementwise) -> None:
        self.op, self.name = op, op.name

    def apply(self, *xs: Value) -> Value:
        return self.op.mended(*xs)


def _parted(operands: Values, partial: Partial) -> tuple[Values, Values]:
    count = len(partial.positions)
    return operands[:count], operands[count:]


def _where(a: Value, b: Value, c: Value) -> Value:
    chosen: Value = np.where(a, b, c)
    return chosen[()]


WHERE = Rule(_where, None, "a", lambda a: ~a, name="where", selects=True)
