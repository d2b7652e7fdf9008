"""The table of NumPy's elementwise functions. A new ufunc is one row."""

import operator
from collections.abc import Iterable
from functools import reduce
from math import factorial, log, pi
from typing import Any

import numpy as np

from tapekit.ir.types import Value
from tapekit.ops.rules import ONE, RULES, Rule, Written
from tapekit.ops.symbolic import Symbol, held, unless

_LN2, _LN10 = log(2), log(10)
_SINC_SERIES = [0 if n % 2 else (-1) ** (n // 2) / factorial(n + 1) for n in range(18, -1, -1)]


def horner(coefficients: Iterable[float], x: Value) -> Value:
    """A polynomial, from its highest term down."""
    return reduce(lambda value, coefficient: value * x + coefficient, coefficients)


def _power_term(factor: Value, a: Value, exponent: Value) -> Value:
    """`factor * a**exponent`, which is zero where the factor is, even at `a = 0`."""
    if isinstance(factor, Symbol):  # It may vary, and then its derivative needs the power.
        return factor * a ** (exponent * ((factor != 0) | (a != 0)))
    return factor * a ** (exponent * (factor != 0))


def _times_log(factor: Value, a: Value) -> Value:
    """`factor * log(a)`, which is zero where the factor is, even at `a = 0`."""
    return factor * np.log(unless(factor == 0, 1.0, a))


def _log_sum(function: np.ufunc, rate: float) -> Rule:
    """`log(exp(rate * a) + exp(rate * b)) / rate`. Large terms leave no digits in `a - y`."""

    def share(a: Value, b: Value) -> Value:
        return 1 / (1 + np.exp(rate * unless(a == b, 0.0, b - a)))  # Infinities may be equal.

    def second(a: Value, b: Value) -> Value:
        return rate * share(a, b) * share(b, a)

    return Rule(
        function,
        share,
        lambda a, b: share(b, a),
        aa=second,
        bb=second,
        ab=lambda a, b: -second(a, b),
        real=True,
    )


def _power(function: np.ufunc, on_scalars: Any = None, aa: Written = None) -> Rule:
    return Rule(
        function,
        lambda a, b: _power_term(b, a, b - 1.0),
        lambda a, y: _times_log(y, a),
        aa=aa or (lambda a, b: _power_term(b * (b - 1.0), a, b - 2.0)),
        ab=lambda a, b: a ** (b - 1.0) + b * _times_log(a ** (b - 1.0), a),
        bb=lambda a, y: _times_log(_times_log(y, a), a),
        on_scalars=on_scalars,
    )


def _logarithm(function: np.ufunc, scale: float) -> Rule:
    return Rule(function, lambda a: scale / a, aa=(lambda a: -scale / a, lambda a: ONE / a))


def _over_square(x: Value, a: Value, b: Value) -> Value:
    """`x / (a**2 + b**2)`, which is in range where the squares are not."""
    size = held(np.maximum(abs(a), abs(b)))
    return x / size / ((a / size) ** 2 + (b / size) ** 2) / size


def _angle_second(a: Value, b: Value) -> Value:
    return 2 * _over_square(a, a, b) * _over_square(b, a, b)


def _arcsinh_slope(a: Value) -> Value:
    shrink = held(1 / np.maximum(abs(a), 1.0))
    return shrink / np.sqrt(shrink**2 + (shrink * a) ** 2)


def _choice(function: np.ufunc, side: int = 0) -> Rule:
    """`maximum` and its kin. A tie counts as if `a - b` had the sign of `side`, or is split."""
    is_maximum, skips_nan = function in (np.maximum, np.fmax), function in (np.fmax, np.fmin)
    beaten, reached = (np.less, np.less_equal) if is_maximum else (np.greater, np.greater_equal)
    favour = side if is_maximum else -side
    loses, wins = reached if favour < 0 else beaten, beaten if favour > 0 else reached
    return Rule(
        function,
        lambda a, b: ~(loses(a, b) | np.isnan(a if skips_nan else b)),
        lambda a, b: wins(a, b) | np.isnan(a if skips_nan else b),
        selects=True,
        splits=not side,
        real=True,
    )


def _sinc_derivative(order: int, a: Value) -> Value:
    """Near zero the closed forms cancel, and the series takes over."""
    near = np.abs(a) < 0.2
    x, small = pi * np.where(near, 1.0, a), pi * np.where(near, a, 0.0)
    slope = (np.cos(x) - np.sin(x) / x) / x
    far = slope if order == 1 else -(np.sin(x) + 2 * slope) / x
    series = horner(np.polyder(_SINC_SERIES, order), small)
    return pi**order * np.where(near, series, far)[()]


def _rounding(narrow: type, wide: type) -> Rule:
    """Rounds to a narrower type, and goes on in double precision."""
    return Rule(lambda a: a.astype(narrow).astype(wide), 1, name=narrow.__name__)


CHOICES = np.maximum, np.minimum, np.fmax, np.fmin
SINC = Rule(np.sinc, lambda a: _sinc_derivative(1, a), aa=lambda a: _sinc_derivative(2, a))
ROOT = _power(
    np.power, operator.pow, (lambda a, b: b * (b - 1.0) * a ** (b - 1.0), lambda a, b: ONE / a)
)
"""A power whose exponent is below one, and not zero."""
_SQRT_SECOND = lambda y: -0.25 / y, lambda y: ONE / y / y
LENGTH = Rule(np.sqrt, lambda y: 0.5 * (y != 0) / (y + (y == 0)), aa=_SQRT_SECOND)
"""The root of a sum of squares. At the tip of the cone, its slope is taken as zero."""
ROUNDINGS = {
    np.dtype(narrow): _rounding(narrow, wide)
    for narrow, wide in ((np.float16, float), (np.float32, float), (np.complex64, complex))
}

# fmt: off
_ROWS = [
    Rule(np.add, 1, 1, on_scalars=operator.add),
    Rule(np.subtract, 1, -1, on_scalars=operator.sub),
    Rule(np.multiply, "b", "a", ab=1, on_scalars=operator.mul),
    Rule(np.divide, lambda b: ONE / b, lambda b, y: -y / b,
         ab=(lambda b: -ONE / b, lambda b: ONE / b),
         bb=(lambda b, y: 2 * y / b, lambda b, y: ONE / b),
         on_scalars=operator.truediv, promoting=True),
    Rule(np.negative, -1, on_scalars=operator.neg),
    Rule(np.positive, 1, on_scalars=operator.pos),
    _power(np.power, operator.pow),
    _power(np.float_power),
    Rule(np.square, lambda a: 2 * a, aa=2),
    Rule(np.reciprocal, lambda y: -y * y, aa=(lambda y: 2 * y * y, lambda y: y)),
    Rule(np.sqrt, lambda y: 0.5 / y, aa=_SQRT_SECOND),
    Rule(np.cbrt, lambda y: 1 / (3 * y * y), aa=lambda y: -2 / (9 * y**5)),
    Rule(np.exp, "y", aa="y"),
    Rule(np.exp2, lambda y: _LN2 * y, aa=lambda y: _LN2**2 * y),
    Rule(np.expm1, lambda a: np.exp(a), aa=lambda a: np.exp(a)),
    _logarithm(np.log, 1.0),
    _logarithm(np.log2, 1 / _LN2),
    _logarithm(np.log10, 1 / _LN10),
    Rule(np.log1p, lambda a: 1 / (1 + a), aa=(lambda a: -1 / (1 + a), lambda a: ONE / (1 + a))),
    _log_sum(np.logaddexp, 1.0),
    _log_sum(np.logaddexp2, _LN2),
    Rule(np.sin, lambda a: np.cos(a), aa=lambda a: -np.sin(a)),
    Rule(np.cos, lambda a: -np.sin(a), aa=lambda a: -np.cos(a)),
    Rule(np.tan, lambda y: 1 + y * y, aa=lambda y: 2 * y * (1 + y * y)),
    Rule(np.arcsin, lambda a: ((1 - a) * (1 + a)) ** -0.5,
         aa=lambda a: a * ((1 - a) * (1 + a)) ** -1.5),
    Rule(np.arccos, lambda a: -(((1 - a) * (1 + a)) ** -0.5),
         aa=lambda a: -a * ((1 - a) * (1 + a)) ** -1.5),
    Rule(np.arctan, lambda a: 1 / (1 + a * a), aa=lambda a: -2 * a / (1 + a * a) / (1 + a * a)),
    Rule(np.sinh, lambda a: np.cosh(a), aa=lambda a: np.sinh(a)),
    Rule(np.cosh, lambda a: np.sinh(a), aa=lambda a: np.cosh(a)),
    # 1 - y**2 would lose every digit in the tails.
    Rule(np.tanh, lambda a: (1 / np.cosh(a)) ** 2,
         aa=lambda a: -2 * np.tanh(a) * (1 / np.cosh(a)) ** 2),
    Rule(np.arcsinh, _arcsinh_slope,
         aa=(lambda a: -a * _arcsinh_slope(a) * _arcsinh_slope(a), _arcsinh_slope)),
    Rule(np.arccosh, lambda a: 1 / (np.sqrt(a - 1) * np.sqrt(a + 1)),
         aa=(lambda a: -a / (a - 1) / (a + 1), lambda a: ONE / (np.sqrt(a - 1) * np.sqrt(a + 1)))),
    Rule(np.arctanh, lambda a: 1 / ((1 - a) * (1 + a)),
         aa=lambda a: 2 * a / ((1 - a) * (1 + a)) ** 2),
    Rule(np.arctan2, lambda a, b: _over_square(b, a, b), lambda a, b: -_over_square(a, a, b),
         aa=lambda a, b: -_angle_second(a, b), bb=_angle_second,
         ab=lambda a, b: _over_square(a - b, a, b) * _over_square(a + b, a, b)),
    Rule(np.hypot, lambda a, y: a / (y + (y == 0)), lambda b, y: b / (y + (y == 0)),
         aa=(lambda b, y: (b / y) ** 2, lambda b, y: ONE / y),
         ab=(lambda a, b, y: -(a / y) * (b / y), lambda a, b, y: ONE / y),
         bb=(lambda a, y: (a / y) ** 2, lambda a, y: ONE / y)),
    Rule(np.deg2rad, pi / 180),
    Rule(np.radians, pi / 180),
    Rule(np.rad2deg, 180 / pi),
    Rule(np.degrees, 180 / pi),
    # The slope at zero is 1, not 0, so that the second derivative of abs(a)**2 is right there.
    Rule(np.absolute, lambda a: 1.0 - 2.0 * (a < 0), real=True),
    Rule(np.fabs, lambda a: 1.0 - 2.0 * (a < 0)),
    Rule(np.copysign, lambda a, b: np.copysign(1.0, b) * (1.0 - 2.0 * (a < 0)), None),
    Rule(np.remainder, 1, lambda a, b: -np.floor_divide(a, b)),
    Rule(np.fmod, 1, lambda a, b, y: -np.rint((a - y) / b)),
    Rule(np.ldexp, lambda b: np.exp2(b), None),
    Rule(np.nextafter, 1, None),
    Rule(np.heaviside, None, lambda a: a == 0, selects=True),
    *map(_choice, CHOICES),
    Rule(np.sign, real=True),
]

_PIECEWISE_CONSTANT = [
    np.floor, np.ceil, np.trunc, np.rint, np.floor_divide, np.signbit,
    np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal,
    np.isfinite, np.isinf, np.isnan,
    np.logical_and, np.logical_or, np.logical_xor, np.logical_not,
    np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift,
    np.gcd, np.lcm, np.spacing,
]
# fmt: on

RULES.update({rule.function: rule for rule in (*_ROWS, *map(Rule, _PIECEWISE_CONSTANT))})

ONE_SIDED: dict[tuple[str, int], Rule] = {
    (f.__name__, side): _choice(f, side) for f in CHOICES[:2] for side in (1, -1)
}
"""By name, and by the sign that `a - b` is given at a tie."""

SPLIT_ABS: dict[str, Rule] = {
    f.__name__: Rule(f, lambda a: 1.0 * (a > 0) - 1.0 * (a < 0), splits=True)
    for f in (np.absolute, np.fabs)
}
