"""Assembles a matrix from the coefficients of a bilinear form, some cells at a time.

A *component* is one number that a basis function has at each quadrature point, such as `du_x/dy`.
The form is the sum of `coefficient[b, a] * v[b] * u[a]` over the components of both functions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from tapekit.ir.types import Mask, Value, Values
from tapekit.ops.base import Matrix, sparse_map
from tapekit.ops.linear import Flat
from tapekit.ops.sparse_pattern import Pattern, index_type

_CHUNK = 2**16
"""How many numbers an array of one chunk of cells has, so that it stays in the cache."""


class _Group(NamedTuple):
    """Basis functions with the same components, as those of one direction of a vector element."""

    components: list[Hashable]
    arrays: list[list[Value]]
    """By function and component."""
    dofs: Value
    """By cell and function."""

    def at(self, cells: slice) -> Value:
        """By cell, function, component and point."""
        return np.array([[x[cells] for x in each] for each in self.arrays]).transpose(2, 0, 1, 3)

    def incidence(self, size: int) -> Matrix:
        (cells, count), kind = self.dofs.shape, index_type(self.dofs.size)
        starts = np.arange(cells + 1, dtype=kind) * count
        entries = np.ones(self.dofs.size, bool), self.dofs.ravel().astype(kind), starts
        return csr_array(entries, (cells, size))


class Functions:
    """Those of a basis. Each maps its components, but for zero ones, to the basis's own arrays."""

    def __init__(self, functions: Sequence[Mapping[Hashable, Value]], dofs: Value, size: int):
        self.functions, self.dofs, self.size = functions, dofs, size

    def groups(self, components: set[Hashable]) -> list[_Group]:
        members = defaultdict(list)
        for number, function in enumerate(self.functions):
            members[tuple([c for c in function if c in components])].append(number)
        members.pop((), None)
        return [
            _Group(list(own), [[self.functions[k][c] for c in own] for k in ks], self.dofs[ks].T)
            for own, ks in members.items()
        ]


class _Block(NamedTuple):
    test: _Group
    trial: _Group
    operands: list[tuple[int, int, int]]
    """The position of each, and its places among the components of both groups."""
    places: Value = None
    """In the data: by cell, test function and trial function."""


class CellMatrices(Flat):
    """Its operands are the coefficients of the `pairs` of a test and a trial component, times the
    quadrature weights. Its output is the data of `pattern`."""

    name = "assemble"

    def __init__(
        self, test: Functions, trial: Functions, pairs: Sequence[tuple[Hashable, Hashable]]
    ) -> None:
        positions = {pair: position for position, pair in enumerate(pairs)}
        tested, tried = map(set, zip(*pairs))
        blocks = []
        for v, u in product(test.groups(tested), trial.groups(tried)):
            both = product(enumerate(v.components), enumerate(u.components))
            own = [(positions[b, a], i, j) for (i, b), (j, a) in both if (b, a) in positions]
            blocks += [_Block(v, u, own)] * bool(own)
        self.shape = blocks[0].test.arrays[0][0].shape
        """That of an operand."""
        marks = (b.test.incidence(test.size).T @ b.trial.incidence(trial.size) for b in blocks)
        whole = reduce(add, marks).tocsr()
        whole.sort_indices()
        self.pattern = Pattern.compressed(whole.shape, whole.indptr, whole.indices)
        numbered = self.pattern.matrix(np.arange(whole.nnz, dtype=index_type(whole.nnz)))
        self.blocks = [block._replace(places=self._places(block, numbered)) for block in blocks]

    def _chunks(self, block: _Block) -> Iterator[slice]:
        (cells, points), groups = self.shape, block[:2]
        widths = [len(group.components) for group in groups]
        each = points * max(widths) * max(*widths, *[len(group.arrays) for group in groups])
        length = max(1, _CHUNK // each)
        return (slice(start, start + length) for start in range(0, cells, length))

    def _places(self, block: _Block, numbered: Matrix) -> Value:
        rows, columns = np.broadcast_arrays(block.test.dofs[:, :, None], block.trial.dofs[:, None])
        return numbered[rows.ravel(), columns.ravel()].reshape(rows.shape)

    def apply(self, *xs: Value) -> Value:
        return self.linear_map(xs, xs)

    def linear_map(self, ts: Values, xs: Values) -> Value:
        given = [t for t in ts if t is not None]
        if given[0].ndim > 2:
            rows = ([t if t is None else t[k] for t in ts] for k in range(len(given[0])))
            return np.array([self.linear_map(row, xs) for row in rows])
        data = np.zeros(self.pattern.nnz, np.result_type(float, *given))
        for block in self.blocks:
            operands = [(ts[k], i, j) for k, i, j in block.operands if ts[k] is not None]
            for cells in self._chunks(block) if operands else ():
                v, u = block.test.at(cells), block.trial.at(cells)
                coefficients = np.zeros((len(v), v.shape[3], v.shape[2], u.shape[2]), data.dtype)
                for t, i, j in operands:
                    coefficients[:, :, i, j] = t[cells]
                fluxes = coefficients @ u.transpose(0, 3, 2, 1)
                local = _by_points(v) @ fluxes.reshape(len(v), -1, u.shape[1])
                np.add.at(data, block.places[cells].ravel(), local.ravel())
        return data

    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        if g.ndim > 1:
            rows = zip(*[self.transposed_map(row, xs, active) for row in g])
            return [np.array(each) if on else None for each, on in zip(rows, active)]
        parts = [np.zeros(self.shape, g.dtype) if on else None for on in active]
        for block in self.blocks:
            operands = [
                (part, i, j) for k, i, j in block.operands if (part := parts[k]) is not None
            ]
            for cells in self._chunks(block) if operands else ():
                v, u = block.test.at(cells), block.trial.at(cells)
                fluxes = _by_points(v).mT @ g.take(block.places[cells])
                fluxes = fluxes.reshape(len(v), v.shape[3], v.shape[2], -1)
                coefficients = fluxes @ u.transpose(0, 3, 1, 2)
                for part, i, j in operands:
                    part[cells] += coefficients[:, :, i, j]
        return parts

    def jacobian(self, position: int, xs: Values) -> Matrix:
        points = np.arange(np.prod(self.shape)).reshape(self.shape)[:, None, None]
        triplets, whole = [], slice(None)
        for block in self.blocks:
            for _, i, j in (each for each in block.operands if each[0] == position):
                v, u = block.test.at(whole)[:, :, None, i], block.trial.at(whole)[:, None, :, j]
                entries = np.broadcast_arrays(block.places[..., None], points, v * u)
                triplets.append([each.ravel() for each in entries])
        rows, columns, weights = map(np.concatenate, zip(*triplets))
        return sparse_map(rows, columns, weights, (self.pattern.nnz, points.size))


def _by_points(functions: Value) -> Value:
    """By cell, by function, and by point and component together."""
    return functions.transpose(0, 1, 3, 2).reshape(*functions.shape[:2], -1)
