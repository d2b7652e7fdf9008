"""The rule of a function that acts entry by entry: its first and second partial derivatives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tapekit.ir.op import OUTPUT
from tapekit.ir.types import Value, Values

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

    def of(self, values: Values) -> Value:
        """Its value, from those at its `positions`."""
        if not self.positions:
            return self.constant
        return values[0] if self.formula is None else self.formula(*values)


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


RULES: dict[Any, Rule] = {}
"""By function. The tables in `ufuncs` and `special` fill it."""
