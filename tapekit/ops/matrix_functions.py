"""Analytic functions of matrices, such as the exponential. Repeated eigenvalues do no harm."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ops.matrices import OfMatrices
from tapekit.ops.opaque import Opaque, plus_cotangent

OfMatrix = Callable[[Value], Value]


def _along(function: OfMatrix, a: Value, t: Value) -> Value:
    """The derivative at `a` along `t`: a corner of the function of [[a, t], [0, a]]."""
    a, t = np.broadcast_arrays(a, t)
    n, of_a, of_t = a.shape[-1], *(np.abs(x).max((-2, -1), keepdims=True) for x in (a, t))
    # A direction of the matrix's own size neither drowns in it nor makes the function scale more.
    scale = np.where(of_t > 0, of_t, 1.0) / np.where(of_a > 0, of_a, 1.0)
    return scale * function(np.block([[a, t / scale], [np.zeros(a.shape), a]]))[..., :n, n:]


class MatrixFunction(OfMatrices, Opaque):
    def __init__(self, function: OfMatrix, operand_shape: Shape, is_complex: bool) -> None:
        super().__init__(operand_shape, is_complex)
        self.function, self.name = function, function.__name__
        self.stack = operand_shape[:-2]

    def _of(self, a: Value) -> Value:
        """SciPy chooses its result's type by the values, and a tape cannot."""
        result = self.function(a)
        if not self.is_complex and result.dtype.kind == "c":
            if np.abs(result.imag).max() > 1e-9 * np.abs(result.real).max():
                raise SolveError(f"{self.name} of this matrix is complex. Pass a complex matrix.")
            return result.real
        return result.astype(complex) if self.is_complex else result

    def apply(self, *xs: Value) -> Value:
        return self._of(xs[0])

    def reads(self, active: Mask) -> Iterable[int]:
        return (0,)

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        return self.higher_order(None, [ts], y, xs, (True,))

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        return [self._derivative(xs[0].mT, [g])]

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        return plus_cotangent(self, self.higher_order(g, [ts], y, xs, active), h, y, xs, active)

    def higher_order(
        self, g: Value, directions: Sequence[Values], y: Value, xs: Values, active: Mask
    ) -> Value:
        if g is None:
            return self._derivative(xs[0], [ts[0] for ts in directions])
        return [self._derivative(xs[0].mT, [g, *[ts[0].mT for ts in directions]])]

    def _derivative(self, a: Value, directions: Values) -> Value:
        if self.name != "expm" and np.any(np.linalg.matrix_rank(a) < a.shape[-1]):
            raise SolveError(f"{self.name} has no derivative at a singular matrix.")
        function: OfMatrix = self._of
        for k, t in enumerate(directions):
            # Each later direction doubles the matrix that this one meets.
            for _ in directions[k + 1 :]:
                t = np.block([[t, np.zeros(t.shape)], [np.zeros(t.shape), t]])
            function = partial(_along, function, t=t)
        return function(a)
