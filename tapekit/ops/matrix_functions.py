"""Analytic functions of matrices, such as the exponential. Repeated eigenvalues do no harm."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from tapekit.errors import SolveError
from tapekit.ops.base import Active, Shape, Value, Values
from tapekit.ops.matrices import OfMatrices

Function = Callable[[Value], Value]


def _along(function: Function, a: Value, t: Value) -> Value:
    """The derivative at `a` along `t`: a corner of the function of [[a, t], [0, a]]."""
    a, t = np.broadcast_arrays(a, t)
    n, of_a, of_t = a.shape[-1], *(np.abs(x).max((-2, -1), keepdims=True) for x in (a, t))
    # A direction of the matrix's own size neither drowns in it nor makes the function scale more.
    scale = np.where(of_t > 0, of_t, 1.0) / np.where(of_a > 0, of_a, 1.0)
    return scale * function(np.block([[a, t / scale], [np.zeros(a.shape), a]]))[..., :n, n:]


class MatrixFunction(OfMatrices):
    def __init__(self, function: Function, operand_shape: Shape, is_complex: bool) -> None:
        super().__init__(operand_shape, is_complex)
        self.function, self.name = function, function.__name__

    def _of(self, a: Value) -> Value:
        """SciPy chooses its result's type by the values, and a tape cannot."""
        result = self.function(a)
        if not self.is_complex and result.dtype.kind == "c":
            if np.abs(result.imag).max() > 1e-9 * np.abs(result.real).max():
                raise SolveError(f"{self.name} of this matrix is complex. Pass a complex matrix.")
            return result.real
        return result.astype(complex) if self.is_complex else result

    def _slope(self, a: Value, t: Value) -> Value:
        if self.name != "expm" and np.any(np.linalg.matrix_rank(a) < a.shape[-1]):
            raise SolveError(f"{self.name} has no derivative at a singular matrix.")
        return _along(self._of, a, t)

    def apply(self, *xs: Value) -> Value:
        return self._of(xs[0])

    def reads(self, active: Active) -> Iterable[int]:
        return (0,)

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        return self._slope(xs[0], ts[0])

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        return (self._slope(xs[0].mT, g),)

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        zeros = np.zeros(g.shape)
        of_doubled = partial(_along, self._of, t=np.block([[g, zeros], [zeros, g]]))
        return (_along(of_doubled, xs[0].mT, ts[0].mT),)
