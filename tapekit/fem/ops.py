"""The operations of an assembly: from coefficients to quadrature points, and back."""

from __future__ import annotations

from math import prod

import numpy as np
from scipy.sparse import csr_array

from tapekit.errors import InputError
from tapekit.ops.base import Discrete, Linear, Matrix, Shape, Value, Values, batch_of
from tapekit.ops.sparse_pattern import index_type


class FixedMap(Linear):
    """A constant sparse matrix, from a vector to an array of any shape."""

    def __init__(self, name: str, matrix: Matrix, shape: Shape) -> None:
        self.name, self.matrix, self.shape = name, matrix, shape
        self._transposed = matrix.T

    def forward(self, x: Value) -> Value:
        return (self.matrix @ x.T).T.reshape(x.shape[:-1] + self.shape)

    def transpose(self, g: Value) -> Value:
        flat = g.reshape((*batch_of(g, self.shape), prod(self.shape)))
        return (self._transposed @ flat.T).T

    def jacobian(self, position: int, y: Value, xs: Values) -> Matrix:
        return self.matrix


def evaluation(name: str, functions: Values, dofs: Value, size: int) -> FixedMap:
    """The sum over `i` of `x[dofs[i]] * functions[i]`, whose last axes are cells and points."""
    weights = np.stack(functions, axis=-1)
    shape, kind = weights.shape[:-1], index_type(max(weights.size, size))
    columns = np.broadcast_to(dofs.T[:, None].astype(kind), weights.shape)
    starts = np.arange(prod(shape) + 1, dtype=kind) * len(functions)
    matrix = csr_array((weights.ravel(), columns.flatten(), starts), shape=(prod(shape), size))
    matrix.eliminate_zeros()
    matrix.sum_duplicates()
    return FixedMap(name, matrix.copy(), shape)


def summation(dofs: Value, size: int) -> FixedMap:
    """Adds entry `i` of a vector into entry `dofs[i]`."""
    entries = np.ones(dofs.size), dofs, np.arange(dofs.size + 1)
    return FixedMap("scatter", csr_array(entries, shape=(dofs.size, size)).T.tocsr(), (size,))


class Orientation(Discrete):
    """Checks that points turn no cell inside out.

    `slopes[a, j, c]` is the derivative of a cell's shape function `a` along the reference axis
    `j`, at each corner `c` where the determinant may be smallest.
    """

    name = "orientation"
    is_guard = True

    def __init__(self, points: Value, vertices: Value, cells: Value, slopes: Value) -> None:
        self.vertices, self.cells, self.slopes = vertices, cells, slopes
        self.signs = np.sign(self._determinants(points))

    def _determinants(self, points: Value) -> Value:
        jacobians = np.einsum("iae,ajc->ijec", points[:, self.vertices], self.slopes, optimize=True)
        if len(points) == 2:
            return jacobians[0, 0] * jacobians[1, 1] - jacobians[0, 1] * jacobians[1, 0]
        if len(points) == 3:
            return (jacobians[0] * np.cross(jacobians[1], jacobians[2], axis=0)).sum(axis=0)
        return jacobians[0, 0]

    def apply(self, *xs: Value) -> Value:
        inverted = self.cells[~(self._determinants(xs[0]) * self.signs > 0).all(axis=1)]
        if inverted.size:
            raise InputError(
                f"At these points, cell {inverted[0]} of the mesh is inverted or flat "
                f"({np.unique(inverted).size} in all). Take a shorter step, or move the inner "
                f"vertices along with the boundary."
            )
        return np.True_
