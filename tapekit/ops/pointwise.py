"""The sparse Jacobian of a function that treats points apart, as a material law does.

The points may lie along the first axes, as in a network's batch, or the last, as in a
finite-element form. One tangent for each input of a point serves all points at once. Random
tangents on half of the points show whether they are indeed apart: the others must see exactly zero.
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

_FEW_POINTS = 32


def pointwise_jacobian(
    jvp: Callable[[Value], Value], shape: Shape, size: int, tolerance: float, fewest: int = 1
) -> Matrix | None:
    """None unless the function has at least `fewest` points, and treats them apart.

    `jvp` maps a batch of tangents of `shape` to a batch of tangents with `size` entries each.
    """
    rng = np.random.default_rng(0)
    probe = rng.uniform(0.5, 1.5, prod(shape))
    if not probe.size or not size:
        return sparse_map([], [], [], (size, probe.size))

    def tangents(columns: Value, rows: Value, entries: Value) -> Value:
        seeds = np.zeros((len(entries), probe.size))
        seeds[:, columns] = entries
        return jvp(seeds.reshape(len(seeds), *shape)).reshape(len(seeds), size)[:, rows]

    for rows, columns in sorted(_groupings(shape, size), key=lambda pair: pair[1].shape[1]):
        if len(rows) < fewest:
            continue
        halves = _halves(len(rows), rng)[..., None]
        found = tangents(columns, rows, halves * probe[columns])
        if np.any(np.isfinite(found) & (found != 0) & ~halves):
            continue
        blocks = tangents(columns, rows, np.eye(columns.shape[1])[:, None]).transpose(1, 2, 0)
        if _agrees(blocks * probe[columns][:, None], np.where(halves[0], *found[:2]), tolerance):
            return sparse_map(rows[..., None], columns[:, None], blocks, (size, probe.size))
    return None


def _halves(count: int, rng: np.random.Generator) -> Value:
    """Masks of points, each followed by its complement. They part every two of a few points."""
    bits = np.arange((count - 1).bit_length() if 1 < count <= _FEW_POINTS else 1)
    return ((rng.permutation(count) >> bits[:, None, None]) & 1 == [[0], [1]]).reshape(-1, count)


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
