"""What the operations on a matrix, or on a stack of matrices, have in common."""

from __future__ import annotations

from math import prod

import numpy as np

from tapekit.errors import SolveError
from tapekit.ops.base import (
    Linear,
    Matrix,
    Op,
    Shape,
    Value,
    Values,
    gathering,
    numbered,
    replaced,
    sparse_map,
)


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


def stacked_jacobian(
    op: Op, position: int, shape: Shape, stack: Shape, y: Value, xs: Values
) -> Matrix | None:
    """The block diagonal of an operation that treats each member of a stack by itself."""
    core, members = shape[len(stack) :], prod(stack)
    if members < 2 or not prod(core):
        return None
    units = np.eye(prod(core)).reshape(-1, *[1] * len(stack), *core)
    ts = replaced([None] * len(xs), position, np.broadcast_to(units, (len(units), *shape)))
    blocks = op.push(ts, y, xs).reshape(len(units), members, -1)
    rows, columns = numbered(blocks.shape[1:]), numbered((members, len(units))).T[..., None]
    return sparse_map(rows, columns, blocks, (rows.size, columns.size))


class OfMatrices(Op):
    """A function of each matrix in its first operand."""

    def __init__(self, operand_shape: Shape, is_complex: bool) -> None:
        self.operand_shape, self.is_complex = operand_shape, is_complex

    def jacobian(self, position: int, y: Value, xs: Values) -> Matrix | None:
        if self.is_complex:  # No complex matrix stands for a map that conjugates.
            return None
        return stacked_jacobian(self, position, self.operand_shape, self.operand_shape[:-2], y, xs)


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

    def jacobian(self, position: int, y: Value, xs: Values) -> Matrix | None:
        if self.is_complex:
            return None
        return gathering(self.forward(numbered(self.operand_shape)), self.operand_shape)
