"""The sparse Jacobian of a function that treats points apart, as a material law does.

The points may lie along the first axes, as in a Keras batch, or the last, as in a finite-element
form. One tangent serves all points at once, and a random one shows whether they are indeed apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod

import numpy as np

from tapekit.ir.types import Shape, Value
from tapekit.ops.base import Matrix, numbered, sparse_map

_MOST_FEATURES = 100
"""Of one point. Each costs a tangent."""


def pointwise_jacobian(
    push: Callable[[Value], Value], shape: Shape, size: int, is_double: bool
) -> Matrix | None:
    """`push` maps a tangent of `shape` to one of `size` entries, or None if it is always zero."""
    probe = np.random.default_rng(0).uniform(0.5, 1.5, shape)
    expected = push(probe)
    if expected is None or not probe.size or not size:
        return sparse_map([], [], [], (size, probe.size))
    for rows, columns in sorted(_groupings(shape, size), key=lambda pair: pair[1].shape[1]):
        blocks = np.empty((*rows.shape, columns.shape[1]))
        for feature, entries in enumerate(columns.T):
            seed = np.zeros(probe.size)
            seed[entries] = 1
            blocks[..., feature] = np.ravel(push(seed.reshape(shape)))[rows]
        terms = blocks * probe.ravel()[columns][:, None]
        sizes = np.abs(terms).sum(-1)
        # Terms cancel inside a network, so a small entry has the rounding errors of a typical one.
        allowed = (1e-12 if is_double else 1e-5) * (sizes + np.median(sizes))
        if (np.abs(terms.sum(-1) - np.ravel(expected)[rows]) <= allowed).all():
            return sparse_map(rows[..., None], columns[:, None], blocks, (size, probe.size))
    return None


def _groupings(shape: Shape, size: int) -> Iterator[tuple[Value, Value]]:
    """The positions in the output and in the input, with a row for each point."""
    outputs, inputs = np.arange(size), numbered(shape)

    def fitting(counts: set[int]) -> list[int]:
        return [n for n in sorted(counts) if size % n == 0 and inputs.size <= n * _MOST_FEATURES]

    axes = range(len(shape) + 1)
    for count in fitting({prod(shape[:axis]) for axis in axes}):
        yield outputs.reshape(count, -1), inputs.reshape(count, -1)
    for count in fitting({prod(shape[axis:]) for axis in axes} - {1}):
        yield outputs.reshape(-1, count).T, inputs.reshape(-1, count).T
