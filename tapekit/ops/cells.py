"""The operations of an assembly: from coefficients to quadrature points, and back."""

from __future__ import annotations

from functools import lru_cache, partial
from math import prod

import numpy as np
from scipy.sparse import csr_array

from tapekit.errors import InputError
from tapekit.ir.types import Shape, Value, Values
from tapekit.ops.base import Discrete, Matrix, flattened
from tapekit.ops.linear import Linear
from tapekit.ops.sparse_entries import Assemble, Terms
from tapekit.ops.sparse_pattern import index_type

_ASSEMBLERS = 8
"""How many ways from local matrices to a global one a basis remembers."""


class _FixedMap(Linear):
    """A constant sparse matrix, from a vector to an array of any shape."""

    def __init__(self, matrix: Matrix, shape: Shape) -> None:
        self.matrix, self.shape, self._transposed = matrix, shape, matrix.T

    def forward(self, x: Value) -> Value:
        return (self.matrix @ x.T).T.reshape(x.shape[:-1] + self.shape)

    def transpose(self, g: Value) -> Value:
        return (self._transposed @ flattened(g, self.shape).T).T

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return self.matrix


class ToCells(_FixedMap):
    """The sum over `i` of `x[dofs[i]] * functions[i]`, whose last axes are cells and points."""

    def __init__(self, name: str, functions: Values, dofs: Value, size: int) -> None:
        self.name, self.functions, self.dofs = name, functions, dofs
        weights = np.stack(functions, axis=-1)
        shape, kind = weights.shape[:-1], index_type(max(weights.size, size))
        columns = np.broadcast_to(dofs.T[:, None].astype(kind), weights.shape)
        starts = np.arange(prod(shape) + 1, dtype=kind) * len(functions)
        matrix = csr_array((weights.ravel(), columns.flatten(), starts), shape=(prod(shape), size))
        matrix.eliminate_zeros()
        matrix.sum_duplicates()
        super().__init__(matrix.copy(), shape)


class FromCells(_FixedMap):
    """Adds each entry of a vector into the place that the flattened `dofs` give."""

    name = "scatter"

    def __init__(self, dofs: Value, size: int) -> None:
        self.dofs = dofs
        entries = np.ones(dofs.size), dofs.ravel(), np.arange(dofs.size + 1)
        super().__init__(csr_array(entries, shape=(dofs.size, size)).T.tocsr(), (size,))
        self._assemblers = lru_cache(maxsize=_ASSEMBLERS)(partial(_assembler, dofs, size))

    def assembled(self, local: Value, source: ToCells) -> Matrix:
        """The matrix with `local[j, i, cell]` at `(dofs[i, cell], source.dofs[j, cell])`."""
        # Parts of a mixed element that do not meet in the form would only slow a solver down.
        present = local.any(axis=-1)
        op = self._assemblers(source, present.tobytes())
        return op.pattern.matrix(op.apply(local.ravel()))


def _assembler(dofs: Value, size: int, source: ToCells, present: bytes) -> Assemble:
    across, down = np.nonzero(np.frombuffer(present, bool).reshape(-1, len(dofs)))
    cells = dofs.shape[1]
    places = np.add.outer((across * len(dofs) + down) * cells, np.arange(cells)).ravel()
    terms = Terms(dofs[down].ravel(), source.dofs[across].ravel(), places, len(present) * cells)
    return Assemble("assemble", (size, source.matrix.shape[1]), [terms])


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
