"""pyadjoint's blocks on `AdjFloat`, as operations that the sweeps run like their own."""

from __future__ import annotations

from functools import cache
from typing import Any

from pyadjoint.adjfloat import AdjFloatExprBlock

from tapekit.ops.elementwise import Elementwise, Partial, Rule
from tapekit.tape.internals import float_operator
from tapekit.tape.variables import FloatVariable

_NAMES = {
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "pow": "power",
    "neg": "negative",
}


def float_operation(block: Any) -> Elementwise | None:
    """None for a block that has to run through its own methods."""
    if type(block) is not AdjFloatExprBlock:
        return None
    for variable in block.get_dependencies() + block.get_outputs():
        if type(variable) is not FloatVariable:
            return None
    return _operation(*float_operator(block))


@cache
def _operation(operator: Any, function: Any) -> Elementwise:
    function = function or operator.codegen()
    rule, positions = Rule(function, name=_name(function)), range(operator.nargs)
    rule.first = {i: p for i in positions if (p := _partial(operator, i))}
    rule.second = {
        (i, j): p for i in positions for j in positions if (p := _partial(operator, i, j))
    }
    return Elementwise(rule, ((),) * operator.nargs)


def _partial(operator: Any, *positions: int) -> Partial | None:
    expression = operator.expr.diff(*(operator.symbols[i] for i in positions))
    if expression.is_number:
        return Partial(constant=float(expression)) if expression != 0 else None
    if expression in operator.symbols:
        return Partial((operator.symbols.index(expression),))
    return Partial(tuple(range(operator.nargs)), operator.codegen(diff=positions))


def _name(function: Any) -> str:
    """pyadjoint wraps ufuncs and reflected operators in closures, whose own names say nothing."""
    cells = getattr(function, "__closure__", None) or ()
    inner = next((c.cell_contents for c in cells if callable(c.cell_contents)), function)
    name = str(getattr(inner, "__name__", "float"))
    return _NAMES.get(name, name)
