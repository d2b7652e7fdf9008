"""Groups of equal eigenvalues, in a stack of ascending spectra."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tapekit.ops.base import Value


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


def settle(values: Value, vectors: Value, is_joined: Value) -> None:
    """Make the eigenvalues of each cluster equal, and turn its vectors, in place.

    Any basis of a cluster is as good as another. In one that lines up with the axes, a function
    that has no derivative there can look like one that has: `logm(A)[0, 1]` by `eigh` at the
    identity has adjoints that are all zero. In a basis that lines up with nothing, it cannot.
    """
    for size, entries, _ in clusters_of(is_joined):
        members = values[entries]
        values[entries] = members[:, :1] + (members - members[:, :1]).mean(-1, keepdims=True)
        draws = np.random.default_rng(size).standard_normal((2, size, size))
        turn = np.linalg.qr(draws[0] + 1j * draws[1] if vectors.dtype.kind == "c" else draws[0]).Q
        columns = (*entries[1:], slice(None))
        vectors.mT[columns] = turn @ vectors.mT[columns]
