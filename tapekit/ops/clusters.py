"""Groups of equal or close eigenvalues, in a stack of ascending spectra."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from tapekit.ir.types import Value
from tapekit.ops.matrices import dagger

_ROUNDING = 1e-13
_BLURRED_GAP = 5e-7
"""Below this relative gap, terms that cancel leave a Hessian less than three digits."""
_STEEPEST = 1e3
"""Up to this relative slope, weights count as a smooth function of the eigenvalues."""


class Clusters(NamedTuple):
    """All clusters of one size. Each index picks them along a new axis, after any batch axis."""

    size: int
    entries: tuple[Any, ...]
    """Into an array with an entry for each eigenvalue."""
    blocks: tuple[Any, ...]
    """Into an array with a row and a column for each."""


def clusters_of(is_joined: Value) -> Iterator[Clusters]:
    """`is_joined` says whether each eigenvalue but the first equals the one before it."""
    if not is_joined.any():
        return
    edges = np.diff(is_joined.astype(np.int8), prepend=0, append=0)
    *stack, starts = np.nonzero(edges == 1)
    sizes = np.nonzero(edges == -1)[-1] - starts + 1
    for size in np.unique(sizes).tolist():
        members = [index[sizes == size, None] for index in stack]
        columns = starts[sizes == size, None] + np.arange(size)
        blocks = (..., *[m[..., None] for m in members], columns[:, :, None], columns[:, None, :])
        yield Clusters(size, (..., *members, columns), blocks)


class Overlaps(NamedTuple):
    """Products of vectors with their adjoints. If Hermitian, the basis does not matter."""

    products: Value
    sizes: Value
    """Those of the terms in each product, which set its rounding error."""

    def are_hermitian(self, tolerance: Value) -> Value:
        return abs(self.products - dagger(self.products)) <= tolerance * (
            self.sizes + self.sizes.mT
        )


def _close_neighbours(values: Value, closeness: float) -> Value:
    return np.diff(values) <= closeness * abs(values).max(-1, keepdims=True)


def is_close(values: Value, closeness: float) -> bool:
    """Whether any two are close, but not equal."""
    return bool(np.any(_close_neighbours(values, closeness) & (np.diff(values) > 0)))


def joined(values: Value, closeness: float, overlaps: Sequence[Overlaps]) -> Value:
    """For each pair: are they equal, or in a run of close ones whose basis does not matter?"""
    are_equal = values[..., None, :] == values[..., None]
    are_free = are_equal | reduce(and_, [each.are_hermitian(_ROUNDING) for each in overlaps])
    is_apart = ~(_close_neighbours(values, closeness) & are_free.diagonal(1, -2, -1))
    runs = np.cumulative_sum(is_apart, axis=-1, include_initial=True)
    together = runs[..., None, :] == runs[..., None]
    is_bound = np.any(together & ~are_free, -1)
    return np.where(np.any(together & is_bound[..., None, :], -1)[..., None], are_equal, together)


def is_blurred(values: Value, together: Value, overlaps: Sequence[Overlaps]) -> Value:
    """For each two neighbours: whether rounding leaves no digits of a Hessian between them.

    That is so if their basis matters about as little as they differ, as in `V * f(values) @ V.T`,
    where large terms cancel against those of the eigenvalues.
    """
    sizes = abs(values[..., None, :]) + abs(values[..., None])
    gaps = 2 * abs(values[..., None, :] - values[..., None]) / np.where(sizes, sizes, 1.0)
    are_alike = reduce(and_, [each.are_hermitian(_STEEPEST * gaps) for each in overlaps])
    are_used = overlaps[0].sizes + overlaps[0].sizes.mT > 0
    return (~together & (gaps < _BLURRED_GAP) & are_alike & are_used).diagonal(1, -2, -1)


def settle(values: Value, vectors: Value, is_joined: Value) -> None:
    """Makes the eigenvalues of each cluster equal, and rotates its vectors at random, in place.

    Any basis of a cluster is valid. In one that is aligned with the axes, a function without a
    derivative can seem to have one: `logm(A)[0, 1]` by `eigh` at the identity has adjoints that are
    all zero. In a random basis it cannot.
    """
    for size, entries, _ in clusters_of(is_joined):
        members = values[entries]
        values[entries] = members[:, :1] + (members - members[:, :1]).mean(-1, keepdims=True)
        draws = np.random.default_rng(size).standard_normal((2, size, size))
        turn = np.linalg.qr(draws[0] + 1j * draws[1] if vectors.dtype.kind == "c" else draws[0]).Q
        columns = (*entries[1:], slice(None))
        vectors.mT[columns] = turn @ vectors.mT[columns]
