"""A linear recurrence with constant coefficients, along the last axis."""

from __future__ import annotations

import numpy as np

from tapekit.ir.types import Shape, Value, Values
from tapekit.ops.linear_solve import FACTOR, LOAD, LinearSolve


class Recurrence(LinearSolve):
    """The `y` of `sum(a[k] * y[i - k]) == load[i]`, from rest. `a` is its own factor.

    The value is SciPy's own, rounding included, from the `b`, `x` and `zi` that made the load.
    """

    name = "lfilter"
    guesses = range(LOAD + 1, LOAD + 4)

    def __init__(self, count: int, shape: Shape) -> None:
        self.count, self.shape = count, shape

    def apply(self, *xs: Value) -> Value:
        from scipy.signal import lfilter

        b, x, *state = xs[LOAD + 1 :]
        found = lfilter(b, xs[FACTOR], x, -1, *state)
        return found[0] if state else found

    def solve(self, factor: Value, b: Value, back: bool) -> Value:
        from scipy.signal import lfilter

        step = -1 if back else 1
        return lfilter(np.ones(1), factor, b[..., ::step])[..., ::step]

    def product(self, xs: Values) -> Value:
        a, y = xs
        a = a.reshape(a.shape[:-1] + (1,) * (len(self.shape) - 1) + a.shape[-1:])
        result = (a[..., :1] * y).astype(np.result_type(a, y))
        for k in range(1, self.count):
            result[..., k:] += a[..., k : k + 1] * y[..., :-k]
        return result

    def transpose(self, position: int, g: Value, xs: Values) -> Value:
        if position:
            return self.product([xs[0], g[..., ::-1]])[..., ::-1]
        axes = tuple(range(-len(self.shape), 0))
        lagged = (g[..., k:] * xs[1][..., : -k or None] for k in range(self.count))
        return np.stack([terms.sum(axes) for terms in lagged], -1)
