"""`exp`, `log` and their kin as plain arithmetic, since a call into libm stops vectorisation.

Each is within a few units of the last place, and treats infinities and NaN as NumPy does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from decimal import Decimal
from math import factorial, inf, nan, sqrt
from typing import Any

from llvmlite import ir

from tapekit.backends.native.codegen.instructions import DOUBLE, LONG, call

# ln 2 in two parts. The first has 32 bits, so that its products with exponents are exact.
_LN2 = Decimal(2).ln()
_LN2_HIGH = int(_LN2 * 2**32) / 2**32
_LN2_LOW = float(_LN2 - Decimal(_LN2_HIGH))

_ROUNDER = 1.5 * 2**52
"""Adding it rounds to an integer, which then stands in the lowest bits."""


class _Emitter:
    def __init__(self, builder: Any) -> None:
        self.b = builder

    def call(self, name: str, *values: Any) -> Any:
        return call(f"llvm.{name}.f64", self.b, *map(_real, values))

    def times_plus(self, a: Any, b: Any, c: Any) -> Any:
        return self.call("fmuladd", a, b, c)

    def choose(self, x: Any, comparison: str, limit: float, then: Any, otherwise: Any) -> Any:
        test = self.b.fcmp_ordered(comparison, x, _real(limit))
        return self.b.select(test, _real(then), _real(otherwise))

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
        k = b.fsub(shifted, _real(_ROUNDER))
        r = self.times_plus(k, -_LN2_LOW, self.times_plus(k, -_LN2_HIGH, x))
        tail = self.polynomial(r, [1 / factorial(n) for n in range(2, 14)])
        whole = b.sub(b.bitcast(shifted, LONG), b.bitcast(_real(_ROUNDER), LONG))
        return whole, self.times_plus(b.fmul(r, r), tail, r)

    def two_to(self, k: Any) -> Any:
        return self.b.bitcast(self.b.shl(self.b.add(k, LONG(1023)), LONG(52)), DOUBLE)

    def exp(self, x: Any, halved: bool = False) -> Any:
        b = self.b
        k, p = self.reduced(self.choose(x, ">", 720, 720, self.choose(x, "<", -750, -750, x)))
        # In two factors, since 2**k itself may be out of range.
        first = b.ashr(k, LONG(1))
        second = b.sub(k, b.add(first, LONG(int(halved))))
        return b.fmul(b.fmul(b.fadd(p, _real(1)), self.two_to(first)), self.two_to(second))

    def cosh(self, x: Any) -> Any:
        half = self.exp(self.call("fabs", x), halved=True)
        return self.b.fadd(half, self.b.fdiv(_real(0.25), half))

    def tanh(self, x: Any) -> Any:
        b, size = self.b, self.call("fabs", x)
        k, p = self.reduced(b.fmul(self.choose(size, ">", 20, 20, size), _real(2)))
        scale = self.two_to(k)
        less_one = self.times_plus(scale, p, b.fsub(scale, _real(1)))
        return self.call("copysign", b.fdiv(less_one, b.fadd(less_one, _real(2))), x)

    def log(self, x: Any) -> Any:
        """With `x = 2**k * m` and `m` near 1, `log(m)` is `2 * arctanh((m - 1) / (m + 1))`."""
        b, tiny = self.b, 2.0**-1022
        bits = b.bitcast(self.choose(x, "<", tiny, b.fmul(x, _real(2.0**54)), x), LONG)
        whole = b.ashr(b.sub(bits, b.bitcast(_real(sqrt(0.5)), LONG)), LONG(52))
        f = b.fsub(b.bitcast(b.sub(bits, b.shl(whole, LONG(52))), DOUBLE), _real(1))
        k = b.sitofp(b.trunc(whole, ir.IntType(32)), DOUBLE)
        k = b.fsub(k, self.choose(x, "<", tiny, 54, 0))
        s = b.fdiv(f, b.fadd(f, _real(2)))
        square = b.fmul(s, s)
        tail = b.fmul(square, self.polynomial(square, [2 / n for n in range(3, 23, 2)]))
        # 2 * s is f - s * f, and f is exact.
        small = self.times_plus(s, b.fsub(tail, f), b.fmul(k, _real(_LN2_LOW)))
        result = self.times_plus(k, _LN2_HIGH, b.fadd(f, small))
        result = self.choose(x, ">", 0, result, self.choose(x, "==", 0, -inf, nan))
        return self.choose(x, "==", inf, inf, result)


def _real(value: Any) -> Any:
    return DOUBLE(float(value)) if isinstance(value, int | float) else value


def _emitting(method: Callable[[_Emitter, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda builder, x: method(_Emitter(builder), x)


EXPONENTIALS = {name: _emitting(getattr(_Emitter, name)) for name in ("exp", "cosh", "tanh", "log")}
