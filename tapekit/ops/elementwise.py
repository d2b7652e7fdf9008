"""Operations that act entry by entry, with broadcasting. Partial derivatives define them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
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
    sparse_map,
    total,
    unbroadcast,
)

_POSITIONS = {"a": 0, "b": 1, "c": 2, "y": OUTPUT}

Written = float | str | Callable[..., Any] | None
"""A partial as a table writes it: a number, the name of a value, or a function of values.

The operands are `a`, `b` and `c`, and the output is `y`. A function's parameter names say which
values it reads, and so which ones the tape keeps. None is zero.
"""


@dataclass(frozen=True, slots=True)
class Partial:
    """`formula(*values at positions)`; without a formula that one value, or else `constant`."""

    positions: tuple[int, ...] = ()
    formula: Callable[..., Any] | None = None
    constant: float = 1.0

    @staticmethod
    def parse(written: float | str | Callable[..., Any]) -> Partial:
        if isinstance(written, str):
            return Partial((_POSITIONS[written],))
        if callable(written):
            code = written.__code__
            names = code.co_varnames[: code.co_argcount]
            return Partial(tuple(_POSITIONS[name] for name in names), written)
        return Partial(constant=float(written))

    def at(self, y: Value, xs: Values) -> Value:
        if not self.positions:
            return self.constant
        values = [y if position == OUTPUT else xs[position] for position in self.positions]
        return values[0] if self.formula is None else self.formula(*values)


class Rule:
    """One row of a table: a function, its first partials, and its second ones by pairs of names.

    `on_scalars` is the same function where Python has a faster way to call it on scalars. With
    `selects`, the partials are masks, and what they leave out cannot spread a NaN. With `real`,
    the formulas hold for real operands only.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *first: Written,
        name: str | None = None,
        on_scalars: Callable[..., Any] | None = None,
        selects: bool = False,
        real: bool = False,
        **second: Written,
    ) -> None:
        self.function = function
        self.name = name or function.__name__
        self.on_scalars = on_scalars or function
        self.selects = selects
        self.real = real
        self.first: Mapping[int, Partial] = {
            i: Partial.parse(written) for i, written in enumerate(first) if written is not None
        }
        self.second: Mapping[tuple[int, int], Partial] = {
            (_POSITIONS[i], _POSITIONS[j]): Partial.parse(written)
            for pair, written in second.items()
            for i, j in (tuple(pair), tuple(reversed(pair)))
            if written is not None
        }


class Elementwise(Op):
    """A rule, applied to operands of given shapes."""

    def __init__(self, rule: Rule, shapes: tuple[Shape, ...]) -> None:
        self.rule = rule
        self.name = rule.name
        self.shapes = shapes
        self.shape: Shape = np.broadcast_shapes(*shapes)
        self.differentiable = bool(rule.first)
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

    def times(self, t: Value, partial: Partial, y: Value, xs: Values) -> Value:
        """`t` times a partial derivative."""
        if not partial.positions:
            return t if partial.constant == 1 else t * partial.constant
        if self.rule.selects:
            return np.where(partial.at(y, xs), t, 0.0)[()]
        return t * partial.at(y, xs)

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
                term = self.times(g, partial, y, xs) * self.widened(ts[j], j)
                parts[i] = total((parts[i], unbroadcast(term, self.shape, self.shapes[i])))
        return parts

    def jacobian(self, position: int, y: Value, xs: Values) -> Matrix:
        rows, columns = numbered(self.shape), numbered(self.shapes[position])
        size = rows.size, columns.size
        if position not in self.rule.first:
            return no_dependence(*size)
        return sparse_map(rows, columns, 1.0 * self.rule.first[position].at(y, xs), size)


@lru_cache(maxsize=4096)
def elementwise(rule: Rule, shapes: tuple[Shape, ...]) -> Elementwise:
    return Elementwise(rule, shapes)
