"""The table of `scipy.special`'s elementwise functions."""

from collections.abc import Callable
from functools import cache
from math import factorial, log, pi, sqrt
from typing import Any

import numpy as np
from scipy import special as sp

from tapekit.ir.types import Value
from tapekit.ops.rules import RULES, Rule
from tapekit.ops.symbolic import applying, unless
from tapekit.ops.ufuncs import horner

_ROOT_PI, _LN10 = sqrt(pi), log(10)
_FAR, _TERMS, _LARGE_SHAPE = 12.0, 14, 1e4
_PSI_SERIES = 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132


def _gaussian(a: Value) -> Value:
    return 2 / _ROOT_PI * np.exp(-a * a)


def _normal(a: Value) -> Value:
    return np.exp(-a * a / 2) / sqrt(2 * pi)


def _tail(a: Value, sign: int, order: int) -> Value:
    """A derivative of the asymptotic series of `erfcx √π` or `2 dawsn`, for large arguments."""
    k = np.arange(_TERMS)
    terms = np.cumprod(np.where(k, sign * (k - 0.5), 1.0)) * sp.poch(2 * k + 1, order)
    inverse = 1 / np.where(abs(a) > _FAR, a, _FAR)
    return -((-inverse) ** (order + 1)) * horner(terms[::-1], inverse**2)


def _erfcx_slope(a: Value, y: Value) -> Value:
    return np.where(a > _FAR, _tail(a, -1, 1) / _ROOT_PI, 2 * a * y - 2 / _ROOT_PI)[()]


def _erfcx_second(a: Value, y: Value) -> Value:
    near = (2 + 4 * a * a) * y - 4 / _ROOT_PI * a
    return np.where(a > _FAR, _tail(a, -1, 2) / _ROOT_PI, near)[()]


def _dawsn_slope(a: Value, y: Value) -> Value:
    return np.where(abs(a) > _FAR, _tail(a, 1, 1) / 2, 1 - 2 * a * y)[()]


def _dawsn_second(a: Value, y: Value) -> Value:
    return np.where(abs(a) > _FAR, _tail(a, 1, 2) / 2, (4 * a * a - 2) * y - 2 * a)[()]


def _hazard(a: Value) -> Value:
    return sqrt(2 / pi) / sp.erfcx(-a / sqrt(2))


def _hazard_slope(a: Value) -> Value:
    hazard, z = _hazard(a), abs(a) / sqrt(2)
    left = _ROOT_PI / 2 * hazard**2 * _erfcx_slope(z, sp.erfcx(z))
    return np.where(a < 0, left, -hazard * (a + hazard))[()]


def _trigamma(a: Value) -> Value:
    return _polygamma(1, a)


def _ratio(a: Value, b: Value) -> Value:
    """`a / b`, which is zero where `a` is."""
    return a / unless(a == 0, 1.0, b)


def _log_ratio(a: Value, b: Value) -> Value:
    ratio = a / b
    return np.where((ratio > 1e-300) & (ratio < 1e300), np.log(ratio), np.log(a) - np.log(b))[()]


def _psi_difference(a: Value, b: Value, order: int = 0) -> Value:
    """`ψ(a) - ψ(a + b)`, or its derivative. It keeps its digits where `b` is small beside `a`.

    The recurrence leads to where the asymptotic series holds, and no term is a difference.
    """

    def fall(x: Value, power: int) -> Value:
        """The derivative of `x**-power - (x + b)**-power`."""
        n = power + order
        return -((-power) ** order) * x**-n * np.expm1(-n * np.log1p(b / x))

    far = a + _TERMS
    series = fall(far, 1) / 2 + sum(c * fall(far, 2 * k + 2) for k, c in enumerate(_PSI_SERIES))
    logs = b / far / (far + b) if order else -np.log1p(b / far)
    whole = logs - series - sum(fall(a + k, 1) for k in range(_TERMS))
    plain = _polygamma(order, a) - _polygamma(order, a + b)
    return np.where((a > 0) & (a + b > 0), whole, plain)[()]


def _beta_second(a: Value, b: Value, y: Value) -> Value:
    return y * (_psi_difference(a, b) ** 2 + _psi_difference(a, b, 1))


def _gamma_density(a: Value, b: Value) -> Value:
    """`b**(a - 1) exp(-b) / Γ(a)`. For a large `a` its logarithm cancels, unless by Stirling."""
    n = np.maximum(a - 1, _LARGE_SHAPE)
    excess = (b - n) / n
    far = n * (np.log1p(excess) - excess) - np.log(2 * pi * n) / 2 - 1 / (12 * n)
    return np.exp(np.where(a - 1 > _LARGE_SHAPE, far, sp.xlogy(a - 1, b) - b - sp.gammaln(a)))


def _incomplete_gamma(function: Any, sign: int) -> Rule:
    def second(a: Value, b: Value) -> Value:
        at_zero = np.where(a == 1, -1.0, (a - 1) / sp.gamma(a) * b ** (a - 2))
        return sign * unless(b == 0, at_zero, _gamma_density(a, b) * (a - 1 - b) / b)

    return Rule(function, None, lambda a, b: sign * _gamma_density(a, b), bb=second)


def _family(function: Any, slope: Callable[..., Any]) -> Rule:
    derivative = _derivatives(slope)
    return Rule(
        function, None, lambda a, b: derivative(1)(a, b), bb=lambda a, b: derivative(2)(a, b)
    )


def _derivatives(
    nth: Callable[[Value, Value, int], Value],
) -> Callable[[int], Callable[..., Value]]:
    """For each `n`, the function `nth(a, b, n)`: a derivative by `b`, with its own."""

    @cache
    def derivative(n: int) -> Callable[..., Value]:
        rule = Rule(
            lambda a, b: nth(a, b, n),
            None,
            lambda a, b: derivative(n + 1)(a, b),
            bb=lambda a, b: derivative(n + 2)(a, b),
            name="derivative",
        )
        return applying(rule)

    return derivative


def _of_one(function: Any, nth: Callable[[Value, int], Value], first: Any = None) -> Rule:
    """A function whose n-th derivative is `nth(a, n)`."""
    derivative = _derivatives(lambda _, a, n: nth(a, n))
    return Rule(function, first or (lambda a: nth(a, 1)), aa=lambda a: derivative(2)(0, a))


def _of_whole_order(function: Any, slope: Callable[..., Any]) -> Rule:
    """For a function that truncates a fractional order, which `slope` would not do."""
    return _family(function, lambda a, b, n: slope(np.trunc(a), b, n))


def _of_order(function: Any, slope: Callable[..., Any], order: int, first: Any = None) -> Rule:
    return _of_one(function, lambda a, n: slope(order, a, n), first)


def _elliptic(function: Any, first: float) -> Rule:
    """`π/2 ₂F₁(first, 1/2; 1; m)`. The usual formulas divide by m."""

    def nth(a: Value, n: int) -> Value:
        factor = pi / 2 * sp.poch(first, n) * sp.poch(0.5, n) / factorial(n)
        return factor * sp.hyp2f1(first + n, 0.5 + n, 1 + n, a)

    return _of_one(function, nth)


def _gegenbauer(degree: Value, alpha: float, x: Value) -> Value:
    return (degree >= 0) * sp.eval_gegenbauer(np.maximum(degree, 0).astype(int), alpha, x)


def _legendre_derivative(degree: Value, x: Value, n: int) -> Value:
    return 2**n * sp.poch(0.5, n) * _gegenbauer(degree - float(n), 0.5 + n, x)


def _chebyshev_derivative(degree: Value, x: Value, n: int) -> Value:
    return 2.0 ** (n - 1) * factorial(n - 1) * degree * _gegenbauer(degree - float(n), 1.0 * n, x)


def _polygamma(a: Value, b: Value) -> Value:
    return applying(POLYGAMMA)(a, b)


def _like_numpy(name: str) -> Rule:
    rule = Rule(getattr(sp, name))
    rule.first, rule.second = RULES[getattr(np, name)].first, RULES[getattr(np, name)].second
    return rule


# fmt: off
ROWS = [
    Rule(sp.erf, _gaussian, aa=lambda a: -2 * a * _gaussian(a)),
    Rule(sp.erfc, lambda a: -_gaussian(a), aa=lambda a: 2 * a * _gaussian(a)),
    Rule(sp.erfi, lambda a: 2 / _ROOT_PI * np.exp(a * a),
         aa=lambda a: 4 / _ROOT_PI * a * np.exp(a * a)),
    Rule(sp.erfcx, _erfcx_slope, aa=_erfcx_second, real=True),
    Rule(sp.dawsn, _dawsn_slope, aa=_dawsn_second, real=True),
    Rule(sp.erfinv, lambda y: 1 / _gaussian(y), aa=lambda y: 2 * y / _gaussian(y) ** 2),
    Rule(sp.erfcinv, lambda y: -1 / _gaussian(y), aa=lambda y: 2 * y / _gaussian(y) ** 2),
    Rule(sp.ndtr, _normal, aa=lambda a: -a * _normal(a)),
    Rule(sp.ndtri, lambda y: 1 / _normal(y), aa=lambda y: y / _normal(y) ** 2),
    Rule(sp.log_ndtr, _hazard, aa=_hazard_slope, real=True),
    # y * (1 - y) would lose every digit in the upper tail.
    Rule(sp.expit, lambda a: sp.expit(a) * sp.expit(-a),
         aa=lambda a: -sp.expit(a) * sp.expit(-a) * np.tanh(a / 2)),
    Rule(sp.log_expit, lambda a: sp.expit(-a), aa=lambda a: -sp.expit(a) * sp.expit(-a)),
    Rule(sp.logit, lambda a: 1 / (a * (1 - a)), aa=lambda a: (2 * a - 1) / (a * (1 - a)) ** 2),
    Rule(sp.gamma, lambda a, y: y * sp.psi(a), aa=lambda a, y: y * (sp.psi(a) ** 2 + _trigamma(a)),
         real=True),
    Rule(sp.gammaln, lambda a: sp.psi(a), aa=_trigamma),
    Rule(sp.loggamma, lambda a: sp.psi(a), aa=_trigamma, real=True),
    Rule(sp.psi, _trigamma, aa=lambda a: _polygamma(2, a), real=True),
    Rule(sp.betaln, lambda a, b: _psi_difference(a, b), lambda a, b: _psi_difference(b, a),
         aa=lambda a, b: _psi_difference(a, b, 1), ab=lambda a, b: -_trigamma(a + b),
         bb=lambda a, b: _psi_difference(b, a, 1)),
    Rule(sp.beta, lambda a, b, y: y * _psi_difference(a, b),
         lambda a, b, y: y * _psi_difference(b, a),
         aa=_beta_second, bb=lambda a, b, y: _beta_second(b, a, y),
         ab=lambda a, b, y: y * (_psi_difference(a, b) * _psi_difference(b, a) - _trigamma(a + b))),
    Rule(sp.xlogy, lambda b: np.log(b), _ratio, ab=lambda b: 1 / b,
         bb=lambda a, b: -_ratio(_ratio(a, b), b)),
    Rule(sp.xlog1py, lambda b: np.log1p(b), lambda a, b: _ratio(a, 1 + b), ab=lambda b: 1 / (1 + b),
         bb=lambda a, b: -_ratio(_ratio(a, 1 + b), 1 + b)),
    Rule(sp.entr, lambda a: -1 - np.log(a), aa=lambda a: -1 / a),
    Rule(sp.rel_entr, lambda a, b: _log_ratio(a, b) + 1, lambda a, b: -_ratio(a, b),
         aa=lambda a: 1 / a, ab=lambda b: -1 / b, bb=lambda a, b: _ratio(_ratio(a, b), b)),
    Rule(sp.kl_div, _log_ratio, lambda a, b: 1 - _ratio(a, b),
         aa=lambda a: 1 / a, ab=lambda b: -1 / b, bb=lambda a, b: _ratio(_ratio(a, b), b)),
    Rule(sp.huber, lambda a, b: np.maximum(abs(b) - a, 0),
         lambda a, b: np.minimum(np.maximum(b, -a), a),
         aa=lambda a, b: -1.0 * (abs(b) > a), ab=lambda a, b: np.sign(b) * (abs(b) > a),
         bb=lambda a, b: 1.0 * ((abs(b) <= a) & (a > 0))),
    _of_order(sp.j0, sp.jvp, 0, lambda a: -sp.j1(a)),
    _of_order(sp.y0, sp.yvp, 0, lambda a: -sp.y1(a)),
    _of_order(sp.i0, sp.ivp, 0, lambda a: sp.i1(a)),
    _of_order(sp.k0, sp.kvp, 0, lambda a: -sp.k1(a)),
    _of_order(sp.j1, sp.jvp, 1),
    _of_order(sp.y1, sp.yvp, 1),
    _of_order(sp.i1, sp.ivp, 1),
    _of_order(sp.k1, sp.kvp, 1),
    Rule(sp.exp1, lambda a: -np.exp(-a) / a, aa=lambda a: np.exp(-a) * (1 + a) / (a * a)),
    Rule(sp.expi, lambda a: np.exp(a) / a, aa=lambda a: np.exp(a) * (a - 1) / (a * a)),
    _of_one(sp.exprel, lambda a, n: sp.hyp1f1(n + 1, n + 2, a) / (n + 1)),
    _elliptic(sp.ellipk, 0.5),
    _elliptic(sp.ellipe, -0.5),
    Rule(sp.exp10, lambda y: _LN10 * y, aa=lambda y: _LN10**2 * y),
    Rule(sp.cosm1, lambda a: -np.sin(a), aa=lambda a: -np.cos(a)),
    *map(_like_numpy, ["cbrt", "exp2", "expm1", "log1p"]),
]

# The first operand of these is an order, by which there is no derivative.
FAMILIES = [
    _family(sp.jv, sp.jvp),
    _family(sp.yv, sp.yvp),
    _of_whole_order(sp.yn, sp.yvp),
    _family(sp.iv, sp.ivp),
    _family(sp.kv, sp.kvp),
    _of_whole_order(sp.kn, sp.kvp),
    _family(sp.hankel1, sp.h1vp),
    _family(sp.hankel2, sp.h2vp),
    _incomplete_gamma(sp.gammainc, 1),
    _incomplete_gamma(sp.gammaincc, -1),
]

POLYNOMIALS = [
    _family(sp.eval_legendre, _legendre_derivative),
    _family(sp.eval_chebyt, _chebyshev_derivative),
]

POLYGAMMA = Rule(lambda a, b: sp.polygamma(a, b)[()], None,
                 lambda a, b: _polygamma(a + 1, b),
                 bb=lambda a, b: _polygamma(a + 2, b), name="polygamma", real=True)
# fmt: on
