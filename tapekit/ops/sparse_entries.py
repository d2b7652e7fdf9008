"""Operations that give the data of a sparse matrix. Each knows the pattern of its result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array

from tapekit.ir.types import Mask, Value, Values
from tapekit.ops.base import Matrix, gathering, sparse_map, total
from tapekit.ops.linear import Flat
from tapekit.ops.multilinear import Bilinear
from tapekit.ops.sparse_pattern import Pattern, Size, index_type


class Terms(NamedTuple):
    """`A[rows, columns] += weights * x[sources]`, for a vector `x` of `length` entries."""

    rows: Value
    columns: Value
    sources: Value
    length: int
    weights: Value = 1.0


class Assemble(Flat):
    """The sum of `maps[i] @ xs[i]`. It serves sums, selections, blocks and constant factors."""

    def __init__(self, name: str, shape: Size, terms: Sequence[Terms]) -> None:
        self.name = name
        rows, columns = (np.concatenate([part[axis] for part in terms]) for axis in (0, 1))
        self.pattern, positions = Pattern.of_triplets(shape, rows, columns)
        targets = np.split(positions, np.cumsum([len(part.rows) for part in terms])[:-1])
        self.maps = [
            _compact_map(target, part.sources, part.weights, (self.pattern.nnz, part.length))
            for target, part in zip(targets, terms)
        ]
        self._transposes = [matrix.T for matrix in self.maps]

    def apply(self, *xs: Value) -> Value:
        return self.linear_map(xs, xs)

    def linear_map(self, ts: Values, xs: Values) -> Value:
        return total((matrix @ t.T).T for matrix, t in zip(self.maps, ts) if t is not None)

    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        return [(m @ g.T).T if wanted else None for m, wanted in zip(self._transposes, active)]

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return self.maps[position]


class Select(Assemble):
    """Picks entries of one operand, none of them twice. It needs a quarter of the memory."""

    def __init__(self, name: str, pattern: Pattern, sources: Value, length: int) -> None:
        self.name, self.pattern, self.sources, self.length = name, pattern, sources, length

    @cached_property
    def maps(self) -> list[Matrix]:  # type: ignore[override]
        return [gathering(self.sources, (self.length,))]

    def linear_map(self, ts: Values, xs: Values) -> Value:
        picked = ts[0].take(self.sources, axis=-1)
        return picked.astype(np.result_type(picked, float), copy=False)

    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        placed = np.zeros((*g.shape[:-1], self.length), g.dtype)
        placed[..., self.sources] = g
        return [placed]


def _compact_map(rows: Value, columns: Value, weights: Value, shape: Size) -> Matrix:
    kind = index_type(max(*shape, len(rows)))
    return sparse_map(rows.astype(kind), columns.astype(kind), weights, shape)


class Pairs(Bilinear):
    """`A[rows, columns] += a[left] * b[right]`: a product of two taped matrices."""

    def __init__(self, name: str, shape: Size, left: Terms, right: Terms) -> None:
        self.name = name
        self.pattern, targets = Pattern.of_triplets(shape, left.rows, left.columns)
        order = np.argsort(targets, kind="stable")
        counts = np.bincount(targets, minlength=self.pattern.nnz)
        self._starts = np.concatenate(([0], np.cumsum(counts)))
        self._sources = left.sources[order].astype(np.intp), right.sources[order].astype(np.intp)
        self._lengths = left.length, right.length

    def terms(self) -> Sequence[Value]:
        return (*self._sources, np.repeat(np.arange(self.pattern.nnz), np.diff(self._starts)))

    def _by(self, position: int, xs: Values) -> Matrix:
        weights = xs[1 - position].take(self._sources[1 - position])
        shape = self.pattern.nnz, self._lengths[position]
        return csr_array((weights, self._sources[position], self._starts), shape=shape)

    def product(self, xs: Values) -> Value:
        position = int(xs[1].ndim > 1)
        return (self._by(position, xs) @ xs[position].T).T

    def transpose(self, position: int, g: Value, xs: Values) -> Value:
        if xs[1 - position].ndim == 1:
            return (self._by(position, xs).T @ g.T).T
        rows, columns = self._sources[position], self._sources[1 - position]
        shape = self._lengths[position], self._lengths[1 - position]
        weights = np.repeat(g, np.diff(self._starts))
        return (coo_array((weights, (rows, columns)), shape=shape) @ xs[1 - position].T).T
