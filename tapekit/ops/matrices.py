"""What the operations on a matrix, or on a stack of matrices, have in common."""

from __future__ import annotations

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.op import Op
from tapekit.ir.types import Shape, Value, Values
from tapekit.ops.base import Matrix, gathering, numbered
from tapekit.ops.linear import Linear


def dagger(a: Value) -> Value:
    """The conjugate transpose."""
    return a.conj().mT


def column_products(left: Value, right: Value) -> Value:
    """The real part of the inner product of each column with its counterpart."""
    return np.einsum("...ij,...ij->...j", left.conj(), right).real


def inverse(a: Value, complaint: str = "Singular matrix") -> Value:
    try:
        return np.linalg.inv(a)
    except np.linalg.LinAlgError:
        raise SolveError(complaint) from None


class OfMatrices(Op):
    """A function of each matrix in its first operand."""

    def __init__(self, operand_shape: Shape, is_complex: bool) -> None:
        self.operand_shape, self.is_complex = operand_shape, is_complex


class FromTriangle(Linear):
    """The Hermitian matrix that one triangle stands for. The other triangle is not read."""

    name = "from_triangle"

    def __init__(self, operand_shape: Shape, is_complex: bool, lower: bool) -> None:
        self.operand_shape, self.is_complex = operand_shape, is_complex
        triangle = np.tri(operand_shape[-1], dtype=bool)
        self.read = triangle if lower else triangle.T
        self.diagonal: Value = (..., *np.diag_indices(operand_shape[-1]))

    def forward(self, x: Value) -> Value:
        full: Value = np.where(self.read, x, dagger(x))
        if self.is_complex:
            full[self.diagonal] = full[self.diagonal].real
        return full

    def transpose(self, g: Value) -> Value:
        folded = np.where(self.read, g + dagger(g), 0.0)
        folded[self.diagonal] /= 2
        return folded

    def jacobian(self, position: int, xs: Values) -> Matrix | None:
        if self.is_complex:
            return None
        return gathering(self.forward(numbered(self.operand_shape)), self.operand_shape)
