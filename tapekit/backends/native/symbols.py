"""Traces the formulas of an elementwise rule on symbols, which turns them into terms."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from math import inf, log, pi
from typing import Any

import numpy as np

from tapekit.backends.native.complex_functions import COMPLEX_FUNCTIONS, Pair, whole_power
from tapekit.backends.native.functions import FUNCTIONS
from tapekit.backends.native.terms import Planes, Term, TermKind, Terms
from tapekit.ir.op import OUTPUT
from tapekit.ir.types import Mask
from tapekit.ops.rules import RULES, Rule

_LARGEST_WHOLE_POWER = 99
"""Up to here, NumPy too makes a complex power of products."""


def _log_add_exp(a: Any, b: Any) -> Any:
    return np.where(a == b, a + log(2), np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))))


def _remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return np.where(rest == 0, np.copysign(0.0, b), np.where((rest < 0) ^ (b < 0), rest + b, rest))


def _floor_divide(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return np.where(b == 0, a / b, np.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) ^ (b < 0))))


def _tanh(a: Any) -> Any:
    rise = np.expm1(2 * abs(a))
    rise = np.where(rise > 1e300, 1e300, rise)
    return np.copysign(rise / (rise + 2), a)


def _tanh_slope(a: Any) -> Any:
    """It shares its exponential with the value, and keeps its digits in the tails."""
    gap = 2 / (np.expm1(2 * abs(a)) + 2)
    return gap * (2 - gap)


def _expit(a: Any) -> Any:
    """That of `-a`, which its slope needs, has the same exponential."""
    small = np.exp(-abs(a))
    return np.where(a < 0, small, 1.0) / (1 + small)


_REAL_FORMS: dict[Any, Callable[..., Any]] = {RULES[np.tanh].first[0].formula: _tanh_slope}

_COMPOSITES: dict[str, Callable[..., Any]] = {
    "positive": lambda a: a,
    "conjugate": lambda a: a,
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1 / a,
    "fabs": abs,
    "float_power": np.power,
    "sign": lambda a: np.where(a > 0, 1.0, np.where(a < 0, -1.0, abs(a))),
    "signbit": lambda a: np.copysign(1.0, a) < 0,
    "heaviside": lambda a, b: np.where(a > 0, 1.0, np.where(a < 0, 0.0, np.where(a == 0, b, a))),
    "fmax": lambda a, b: np.where((a < b) | (a != a), b, a),
    "fmin": lambda a, b: np.where((a > b) | (a != a), b, a),
    "isnan": lambda a: a != a,
    "isinf": lambda a: abs(a) == inf,
    "isfinite": lambda a: abs(a) < inf,
    "deg2rad": lambda a: a * (pi / 180),
    "radians": lambda a: a * (pi / 180),
    "rad2deg": lambda a: a * (180 / pi),
    "degrees": lambda a: a * (180 / pi),
    "logaddexp": _log_add_exp,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "expit": _expit,
    "tanh": _tanh,
    # These meet masks alone.
    "bitwise_and": np.logical_and,
    "bitwise_or": np.logical_or,
    "bitwise_xor": np.logical_xor,
    "invert": np.logical_not,
}


class _Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for an array, real or complex. What it cannot follow raises a TypeError."""

    def __init__(self, terms: Terms, *planes: Term) -> None:
        self._terms, self._planes = terms, planes

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__
        homes = np, sys.modules.get("scipy.special")
        if method != "__call__" or options or all(getattr(h, name, 0) is not ufunc for h in homes):
            return NotImplemented
        if any(map(_is_complex, operands)):
            return self._of_complex(name, operands)
        if name in _COMPOSITES:
            return _COMPOSITES[name](*map(self._lifted, operands))
        return self._apply(name, operands) if name in FUNCTIONS else NotImplemented

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function is not np.where or len(operands) != 3 or _is_complex(operands[0]):
            return NotImplemented
        if not any(map(_is_complex, operands)):
            return self._apply("where", operands)
        sides = zip(*map(self._pair, operands[1:]))
        return self._joined([self._apply("where", (operands[0], *each)) for each in sides])

    def __getitem__(self, index: Any) -> _Symbol:
        if not isinstance(index, tuple) or index:
            raise TypeError("A symbol has no entries.")
        return self

    def __bool__(self) -> bool:
        raise TypeError("A symbol has no value.")

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise TypeError("A symbol has no value.")

    def _lifted(self, value: Any) -> _Symbol:
        if isinstance(value, _Symbol):
            return value
        if not isinstance(value, int | float | np.integer | np.floating | np.bool_):
            raise TypeError("A formula may only mix symbols with real numbers.")
        return _Symbol(self._terms, self._terms.fill(self._planes[0].shape, float(value)))

    def _apply(self, name: str, operands: Sequence[Any]) -> _Symbol:
        terms = [self._lifted(operand)._planes[0] for operand in operands]
        if name == "absolute" and terms[0].kind is TermKind.APPLY and terms[0].data == "negative":
            terms = list(terms[0].operands)
        return _Symbol(self._terms, self._terms.apply(name, *terms))

    def _pair(self, value: Any) -> Pair:
        real, imaginary = (*self._lifted(value)._planes, self._lifted(0)._planes[0])[:2]
        return _Symbol(self._terms, real), _Symbol(self._terms, imaginary)

    def _joined(self, parts: Sequence[Any]) -> _Symbol:
        return _Symbol(self._terms, *[self._lifted(part)._planes[0] for part in parts])

    def _of_complex(self, name: str, operands: Sequence[Any]) -> Any:
        if name not in COMPLEX_FUNCTIONS:
            return NotImplemented
        pairs, (last, *rest) = list(map(self._pair, operands)), self._lifted(operands[-1])._planes
        is_fixed = name in ("power", "float_power") and not rest and last.kind is TermKind.FILL
        if is_fixed and last.data % 1 == 0 and abs(last.data) <= _LARGEST_WHOLE_POWER:
            return self._joined(whole_power(pairs[0], int(last.data)))
        if is_fixed and last.data == 0.5:
            name, pairs = "sqrt", pairs[:1]
        result = COMPLEX_FUNCTIONS[name](*pairs)
        return self._joined(result) if isinstance(result, tuple) else result


def _is_complex(value: Any) -> bool:
    return isinstance(value, _Symbol) and len(value._planes) == 2


def formula_planes(terms: Terms, formula: Callable[..., Any], operands: Sequence[Planes]) -> Planes:
    symbols = [_Symbol(terms, *operand) for operand in operands]
    return symbols[0]._lifted(formula(*symbols))._planes


def formula_term(terms: Terms, formula: Callable[..., Any], operands: Sequence[Term]) -> Term:
    formula = _REAL_FORMS.get(formula, formula)
    return formula_planes(terms, formula, [(operand,) for operand in operands])[0]


@cache
def can_trace(rule: Rule, count: int, complexes: Mask = ()) -> bool:
    """Whether a rule of `count` operands, and all its partials, are made of known functions.

    `complexes` says of each operand whether it is complex, if any is.
    """
    terms = Terms()
    xs = [(terms.input(()), terms.input(()))[: 1 + z] for z in complexes or [False] * count]
    try:
        y = formula_planes(terms, rule.function, xs)
        for partial in (*rule.first.values(), *rule.second.values()):
            values = [y if position == OUTPUT else xs[position] for position in partial.positions]
            for formula in filter(None, (partial.formula, partial.cofactor)):
                formula_planes(terms, formula, values)
    except (TypeError, AttributeError, ValueError):
        return False
    return True
