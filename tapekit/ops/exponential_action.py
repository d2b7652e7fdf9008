"""The exponential of a sparse matrix times columns, by short steps of its Taylor series.

The derivative along `(dA, dB)` is the upper half of the same action, of `[[A, dA], [0, A]]` on
`[dB, B]`. So all orders come from the action and its first adjoint.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil, isqrt
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array

from tapekit.ir.types import Mask, Value, Values
from tapekit.ops.sparse_pattern import Pattern
from tapekit.ops.unbatched import Unbatched

_STEP = 4.0
"""The norm of one step's matrix. Its series loses up to `exp(_STEP)` roundings."""


class _Problem(NamedTuple):
    """A matrix as triplets, and the columns that its exponential acts on."""

    rows: Value
    columns: Value
    data: Value
    b: Value

    def doubled(self, pattern: Pattern, da: Value, db: Value) -> _Problem:
        """With one more direction. Copies of `A` lie along the diagonal, and `B` at the end."""
        size, n = len(self.b), pattern.shape[0]
        rows, columns = [self.rows, self.rows + size], [self.columns, self.columns + size]
        data = [self.data, self.data]
        for start in range(0, size if da is not None else 0, n):
            rows.append(pattern.rows + start)
            columns.append(pattern.columns + start + size)
            data.append(da)
        upper = [np.zeros_like(self.b)] if db is None else [np.zeros_like(self.b[n:]), db]
        return _Problem(*map(np.concatenate, (rows, columns, data, [*upper, self.b])))


class _Stepper:
    def __init__(self, problem: _Problem, a: csr_array, order: int) -> None:
        shift, size = a.trace() / a.shape[0], len(problem.b)
        norm = abs(a - shift * eye_array(a.shape[0])).sum(0).max()
        norm = norm if np.isfinite(norm) else 0.0
        self.steps = max(ceil(norm / _STEP), 1)
        # Each derivative takes one power off the terms.
        self.terms, term = order, 1.0
        while term > 1e-17:
            self.terms += 1
            term *= norm / self.steps / (self.terms - order)
        whole = csr_array((problem.data, (problem.rows, problem.columns)), (size, size))
        self.matrix = (whole - shift * eye_array(size)) / self.steps
        self.growth = np.exp(shift / self.steps)

    def series(self, x: Value) -> Iterator[Value]:
        yield x
        for k in range(1, self.terms + 1):
            yield (x := self.matrix @ x / k)

    def states(self, x: Value, count: int) -> Iterator[Value]:
        yield x
        for _ in range(count):
            yield (x := self.growth * sum(self.series(x)))

    def advanced(self, x: Value, count: int) -> Value:
        for state in self.states(x, count):
            x = state
        return x

    def backwards(self, x: Value) -> Iterator[Value]:
        """The state before each step, last first, from about the square root of their number."""
        stride = isqrt(self.steps) + 1
        kept = [state for k, state in enumerate(self.states(x, self.steps - 1)) if not k % stride]
        for k in reversed(range(len(kept))):
            count = min(stride, self.steps - k * stride) - 1
            yield from reversed(list(self.states(kept[k], count)))


class ExponentialAction(Unbatched):
    """Of the data of `pattern`, and of columns."""

    name = "expm_multiply"

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def apply(self, *xs: Value) -> Value:
        return self.higher_order(None, [], None, xs, ())

    def higher_order(
        self, g: Value, directions: Sequence[Values], y: Value, xs: Values, active: Mask
    ) -> Value:
        pattern, n = self.pattern, len(xs[1])
        problem = _Problem(pattern.rows, pattern.columns, *xs)
        for ts in directions:
            problem = problem.doubled(pattern, *ts)
        stepper = _Stepper(problem, pattern.matrix(xs[0]), len(directions) + 1)
        if g is None:
            return stepper.advanced(problem.b, stepper.steps)[:n]
        g = np.concatenate([g, np.zeros_like(problem.b[n:])])
        if not active[0]:
            stepper.matrix = stepper.matrix.T
            return [None, stepper.advanced(g, stepper.steps)[-n:]]
        starts = np.arange(0, len(g), n)[:, None]
        rows, columns, transposed = (
            starts + pattern.rows,
            starts + pattern.columns,
            stepper.matrix.T,
        )
        by_data = 0.0
        for state in stepper.backwards(problem.b):
            terms, g = list(stepper.series(state)), stepper.growth * g
            back = g
            for k in range(stepper.terms, 0, -1):
                by_data = by_data + np.einsum("bpc,bpc->p", back[rows], terms[k - 1][columns]) / k
                back = g + transposed @ back / k
            g = back
        return [by_data / stepper.steps, g[-n:]]
