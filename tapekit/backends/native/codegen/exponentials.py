"""`exp`, `log` and their kin as plain arithmetic, so that they take vectors on every system.

Each is within a few units of the last place, and treats infinities and NaN as NumPy does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from decimal import Decimal
from math import factorial, inf, nan, sqrt
from typing import Any

from tapekit.backends.native.codegen.instructions import INT, LONG, constant, instruction, shaped
from tapekit.backends.native.functions import INLINE

# ln 2 in two parts. The first has 32 bits, so that its products with exponents are exact.
_LN2 = Decimal(2).ln()
_LN2_HIGH = int(_LN2 * 2**32) / 2**32
_LN2_LOW = float(_LN2 - Decimal(_LN2_HIGH))

_ROUNDER = 1.5 * 2**52
"""Adding it rounds to an integer, which then stands in the lowest bits."""


class _Emitter:
    """Its values have the type of `model`: a double, or a vector of them."""

    def __init__(self, builder: Any, model: Any) -> None:
        self.b, self.reals = builder, model.type
        self.longs, self.ints = shaped(LONG, model), shaped(INT, model)

    def real(self, value: Any) -> Any:
        return constant(self.reals, float(value)) if isinstance(value, int | float) else value

    def long(self, number: int) -> Any:
        return constant(self.longs, number)

    def call(self, name: str, *values: Any) -> Any:
        return instruction(name, self.b, *map(self.real, values))

    def times_plus(self, a: Any, b: Any, c: Any) -> Any:
        return self.call("fmuladd", a, b, c)

    def choose(self, x: Any, comparison: str, limit: float, then: Any, otherwise: Any) -> Any:
        test = self.b.fcmp_ordered(comparison, x, self.real(limit))
        return self.b.select(test, self.real(then), self.real(otherwise))

    def polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        """The even and the odd terms run side by side, which halves the latency."""
        square, halves = self.b.fmul(x, x), []
        for *lower, total in (coefficients[::2], coefficients[1::2]):
            for coefficient in reversed(lower):
                total = self.times_plus(total, square, coefficient)
            halves.append(total)
        return self.times_plus(halves[1], x, halves[0])

    def reduced(self, x: Any) -> tuple[Any, Any]:
        """An integer `k` and `p`, such that `exp(x) = 2**k * (1 + p)`."""
        b = self.b
        shifted = self.times_plus(x, float(1 / _LN2), _ROUNDER)
        k = b.fsub(shifted, self.real(_ROUNDER))
        r = self.times_plus(k, -_LN2_LOW, self.times_plus(k, -_LN2_HIGH, x))
        tail = self.polynomial(r, [1 / factorial(n) for n in range(2, 14)])
        whole = b.sub(b.bitcast(shifted, self.longs), b.bitcast(self.real(_ROUNDER), self.longs))
        return whole, self.times_plus(b.fmul(r, r), tail, r)

    def two_to(self, k: Any) -> Any:
        return self.b.bitcast(self.b.shl(self.b.add(k, self.long(1023)), self.long(52)), self.reals)

    def exp(self, x: Any, halved: bool = False) -> Any:
        b = self.b
        k, p = self.reduced(self.choose(x, ">", 720, 720, self.choose(x, "<", -750, -750, x)))
        # In two factors, since 2**k itself may be out of range.
        first = b.ashr(k, self.long(1))
        second = b.sub(k, b.add(first, self.long(int(halved))))
        return b.fmul(b.fmul(b.fadd(p, self.real(1)), self.two_to(first)), self.two_to(second))

    def cosh(self, x: Any) -> Any:
        half = self.exp(self.call("fabs", x), halved=True)
        return self.b.fadd(half, self.b.fdiv(self.real(0.25), half))

    def expm1(self, x: Any) -> Any:
        b = self.b
        k, p = self.reduced(self.choose(x, ">", 710, 710, self.choose(x, "<", -40, -40, x)))
        half = self.two_to(b.sub(k, self.long(1)))  # 2**k itself may be out of range.
        total = self.times_plus(half, p, b.fsub(half, self.real(0.5)))
        return self.call("copysign", b.fadd(total, total), x)

    def log(self, x: Any) -> Any:
        """With `x = 2**k * m` and `m` near 1, `log(m)` is `2 * arctanh((m - 1) / (m + 1))`."""
        b, tiny = self.b, 2.0**-1022
        bits = b.bitcast(self.choose(x, "<", tiny, b.fmul(x, self.real(2.0**54)), x), self.longs)
        whole = b.ashr(b.sub(bits, b.bitcast(self.real(sqrt(0.5)), self.longs)), self.long(52))
        f = b.fsub(b.bitcast(b.sub(bits, b.shl(whole, self.long(52))), self.reals), self.real(1))
        k = b.sitofp(b.trunc(whole, self.ints), self.reals)
        k = b.fsub(k, self.choose(x, "<", tiny, 54, 0))
        s = b.fdiv(f, b.fadd(f, self.real(2)))
        square = b.fmul(s, s)
        tail = b.fmul(square, self.polynomial(square, [2 / n for n in range(3, 23, 2)]))
        # 2 * s is f - s * f, and f is exact.
        small = self.times_plus(s, b.fsub(tail, f), b.fmul(k, self.real(_LN2_LOW)))
        result = self.times_plus(k, _LN2_HIGH, b.fadd(f, small))
        result = self.choose(x, ">", 0, result, self.choose(x, "==", 0, -inf, nan))
        return self.choose(x, "==", inf, inf, result)


def _emitting(method: Callable[[_Emitter, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda builder, x: method(_Emitter(builder, x), x)


EXPONENTIALS = {name: _emitting(getattr(_Emitter, name)) for name in INLINE}
