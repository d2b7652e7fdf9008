"""pyadjoint's blocks on `AdjFloat`, as operations that the sweeps run like their own."""

from __future__ import annotations

import operator
import sys
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from pyadjoint.adjfloat import AdjFloatExprBlock

from tapekit.ir.op import OUTPUT
from tapekit.ops.elementwise import Elementwise, elementwise
from tapekit.ops.rules import RULES, Partial, Rule
from tapekit.ops.ufuncs import ONE_SIDED
from tapekit.tape.internals import float_operator
from tapekit.tape.variables import FloatVariable

_UFUNCS: dict[Any, np.ufunc] = {
    operator.abs: np.absolute,
    operator.add: np.add,
    operator.mul: np.multiply,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.pow: np.power,
    operator.sub: np.subtract,
    operator.truediv: np.divide,
}

_TO_THE_FIRST = {"maximum": 1, "minimum": -1}
"""pyadjoint gives a tie between two `AdjFloat`s to the first, and its programs count on that."""


def float_operation(block: Any) -> Elementwise | None:
    """The operation of a block on `AdjFloat`, or None if it has to run its own methods."""
    if type(block) is not AdjFloatExprBlock:
        return None
    for variable in block.get_dependencies() + block.get_outputs():
        if not isinstance(variable, FloatVariable):
            return None
    op = _operation(float_operator(block))
    if op and op.name in _TO_THE_FIRST and not any(map(_is_number, block.get_dependencies())):
        return elementwise(ONE_SIDED[op.name, _TO_THE_FIRST[op.name]], op.shapes)
    return op


def _is_number(variable: FloatVariable) -> bool:
    """Whether an operand was a plain number, whose `AdjFloat` only its variable refers to."""
    held = 1 + (variable._checkpoint is variable.output)
    return variable.home is None and sys.getrefcount(variable.output) <= held + 1


@cache
def _operation(function: Any) -> Elementwise | None:
    """It has tapekit's partials, since pyadjoint's symbolic ones fail for some powers."""
    reflected = False
    if getattr(function, "__module__", None) == AdjFloatExprBlock.__module__:
        # pyadjoint wraps ufuncs and reflected operators in closures.
        reflected, cells = function.__name__ == "roperator", function.__closure__ or ()
        function = next((c.cell_contents for c in cells if callable(c.cell_contents)), None)
    row = RULES.get(_UFUNCS.get(function, function))
    if row is None:
        return None
    count = len(row.first)
    order = {OUTPUT: OUTPUT, **{i: count - 1 - i if reflected else i for i in range(count)}}
    run = _real_power if function is operator.pow else function
    rule = Rule((lambda a, b: run(b, a)) if reflected else run, name=row.name, selects=row.selects)
    rule.first = {order[i]: _on_floats(p, order) for i, p in row.first.items()}
    rule.second = {(order[i], order[j]): _on_floats(p, order) for (i, j), p in row.second.items()}
    return Elementwise(rule, ((),) * count)


def _real_power(base: float, exponent: float) -> float:
    return float(base**exponent)


def _on_floats(partial: Partial, order: dict[int, int]) -> Partial:
    """`partial` on NumPy's floats. Python's raise where a formula expects an infinity or a NaN."""
    partial = replace(partial, positions=tuple(order[i] for i in partial.positions))
    if (formula := partial.formula) is None:
        return partial
    return replace(partial, formula=lambda *values: formula(*map(_as_double, values)))


def _as_double(value: Any) -> Any:
    """Converts numbers only: past the second order, a formula gets symbols."""
    return np.float64(value) if isinstance(value, float | int) else value
