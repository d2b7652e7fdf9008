"""The operations of an assembly: from coefficients to quadrature points, and back."""

from __future__ import annotations

from functools import cached_property, lru_cache, partial
from math import prod
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from tapekit.errors import InputError
from tapekit.ir.types import Shape, Value, Values
from tapekit.ops.base import Discrete, Matrix, batch_of, flattened
from tapekit.ops.indexing import add_at
from tapekit.ops.linear import Linear
from tapekit.ops.sparse_entries import Assemble, Terms
from tapekit.ops.sparse_pattern import index_type

_LARGE = 2**24
"""From so many values of basis functions on, a matrix of them is not worth its memory."""
_ASSEMBLERS = 8
"""How many ways from local matrices to a global one a basis remembers."""


class _FixedMap(Linear):
    """A constant sparse matrix, from a vector to an array of any shape."""

    matrix: Matrix
    shape: Shape

    @cached_property
    def _transposed(self) -> Matrix:
        return self.matrix.T

    def forward(self, x: Value) -> Value:
        return (self.matrix @ x.T).T.reshape(x.shape[:-1] + self.shape)

    def transpose(self, g: Value) -> Value:
        return (self._transposed @ flattened(g, self.shape).T).T

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return self.matrix


class ToCells(_FixedMap):
    """The sum over `i` of `x[dofs[i]] * functions[i]`, whose last axes are cells and points."""

    def __init__(self, name: str, functions: Values, dofs: Value, size: int) -> None:
        self.name, self.functions, self.dofs, self.size = name, functions, dofs, size
        self.shape = functions[0].shape
        self._is_large = len(functions) * functions[0].size >= _LARGE

    @cached_property
    def matrix(self) -> Matrix:
        weights, rows = np.stack(self.functions, axis=-1), prod(self.shape)
        kind = index_type(max(weights.size, self.size))
        columns = np.broadcast_to(self.dofs.T[:, None].astype(kind), weights.shape)
        starts = np.arange(rows + 1, dtype=kind) * len(self.functions)
        matrix = csr_array((weights.ravel(), columns.flatten(), starts), shape=(rows, self.size))
        matrix.eliminate_zeros()
        matrix.sum_duplicates()
        return matrix.copy()

    @cached_property
    def _terms(self) -> list[tuple[Value, tuple[Any, ...], Value]]:
        """The components that are not zero, each with its degrees of freedom and its index."""
        return [
            (dofs, (..., *index, slice(None), slice(None)), function[index])
            for dofs, function in zip(self.dofs, self.functions)
            for index in np.ndindex(self.shape[:-2])
            if function[index].any()
        ]

    def forward(self, x: Value) -> Value:
        if not self._is_large:
            return super().forward(x)
        field = np.zeros(x.shape[:-1] + self.shape, np.result_type(x, self.functions[0]))
        for dofs, index, values in self._terms:
            field[index] += x.take(dofs, axis=-1)[..., None] * values
        return field

    def transpose(self, g: Value) -> Value:
        if not self._is_large:
            return super().transpose(g)
        x = np.zeros((*batch_of(g, self.shape), self.size), np.result_type(g, self.functions[0]))
        for dofs, index, values in self._terms:
            add_at(x, dofs, np.einsum("...eq,eq->...e", g[index], values))
        return x


class FromCells(_FixedMap):
    """Adds each entry of a vector into the place that the flattened `dofs` give."""

    name = "scatter"

    def __init__(self, dofs: Value, size: int) -> None:
        self.dofs = dofs
        entries = np.ones(dofs.size), dofs.ravel(), np.arange(dofs.size + 1)
        self.matrix, self.shape = csr_array(entries, shape=(dofs.size, size)).T.tocsr(), (size,)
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
    return Assemble("assemble", (size, source.size), [terms])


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
