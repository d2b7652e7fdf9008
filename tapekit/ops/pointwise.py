"""The sparse Jacobian of a function that treats points apart, as a material law does.

The points may lie along the first axes, as in a network's batch, or the last, as in a
finite-element form. One tangent serves all points at once, and a random one shows whether they are
indeed apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod

import numpy as np

from tapekit.ir.types import Shape, Value
from tapekit.ops.base import Matrix, numbered, sparse_map

MOST_FEATURES = 100
"""The most inputs of one point. Each costs a tangent."""

DOUBLE, SINGLE = 1e-12, 1e-5
"""How far rounding may set two tangents apart, in each precision."""


def pointwise_jacobian(
    jvp: Callable[[Value], Value], shape: Shape, size: int, tolerance: float, fewest: int = 1
) -> Matrix | None:
    """None unless the function has at least `fewest` points, and treats them apart.

    `jvp` maps a batch of tangents of `shape` to a batch of tangents with `size` entries each.
    """
    probe = np.random.default_rng(0).uniform(0.5, 1.5, prod(shape))
    if not probe.size or not size:
        return sparse_map([], [], [], (size, probe.size))
    for rows, columns in sorted(_groupings(shape, size), key=lambda pair: pair[1].shape[1]):
        if len(rows) < fewest:
            continue
        seeds = np.zeros((1 + columns.shape[1], probe.size))
        seeds[0], seeds[1 + np.arange(columns.shape[1]), columns] = probe, 1
        found = jvp(seeds.reshape(len(seeds), *shape)).reshape(len(seeds), size)
        blocks = found[1:].T[rows]
        if _agrees(blocks * probe[columns][:, None], found[0][rows], tolerance):
            return sparse_map(rows[..., None], columns[:, None], blocks, (size, probe.size))
    return None


def _agrees(terms: Value, expected: Value, tolerance: float) -> bool:
    """Whether the terms add up to the expected sums. An infinite slope is one in both."""
    with np.errstate(all="ignore"):
        sums, sizes = terms.sum(-1), np.abs(terms).sum(-1)
        is_finite = np.isfinite(expected)
        if (is_finite != np.isfinite(sums)).any():
            return False
        if np.array_equal(expected, expected.astype(np.float32), equal_nan=True):
            tolerance = SINGLE  # Only a rule in single precision gives such numbers.
        errors, sizes = np.abs(sums - expected)[is_finite], sizes[is_finite]
    # Terms cancel inside a network, so a small entry has the rounding errors of a typical one.
    return not sizes.size or bool((errors <= tolerance * (sizes + np.median(sizes))).all())


def _groupings(shape: Shape, size: int) -> Iterator[tuple[Value, Value]]:
    """The positions in the output and in the input, with a row for each point."""
    outputs, inputs = np.arange(size), numbered(shape)

    def fitting(counts: set[int]) -> list[int]:
        return [n for n in sorted(counts) if size % n == 0 and inputs.size <= n * MOST_FEATURES]

    axes = range(len(shape) + 1)
    for count in fitting({prod(shape[:axis]) for axis in axes}):
        yield outputs.reshape(count, -1), inputs.reshape(count, -1)
    for count in fitting({prod(shape[axis:]) for axis in axes} - {1, inputs.size}):
        yield outputs.reshape(-1, count).T, inputs.reshape(-1, count).T
