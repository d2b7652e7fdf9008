"""The eigenpairs of a symmetric operator that matter beside the identity, by block Lanczos.

ARPACK needs their number beforehand, takes one vector at a time, and can miss copies of a repeated
eigenvalue. Here the basis grows until the rest is small, and a block is one batched sweep.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from tapekit.errors import require_memory
from tapekit.ir.types import Value

_BLOCK = 8
_RESIDUAL = 1e-4
"""Relative to the identity plus the operator. Eigenvalues are then right to about its square."""
_ROUNDING = 1e-12


class Spectrum(NamedTuple):
    values: Value
    """By falling magnitude."""
    vectors: Value


def dominant(
    product: Callable[[Value], Value], size: int, small: float, rank: int | None = None
) -> Spectrum:
    """All eigenpairs above `small` in magnitude, and those that came with them.

    With `rank`, the `rank + 1` largest instead. It stops as soon as the last of those is seen to be
    above `small`, and the values are then only bounds from below.
    """
    rng, width, due = np.random.default_rng(0), _BLOCK, 0
    basis, projected, remainder = np.zeros((size, 0)), np.zeros((0, 0)), np.zeros((size, 0))
    while True:
        known = basis.shape[1]
        require_memory(24 * size * (known + width), "A posterior of this rank", _TOO_MANY)
        block = _next_block(basis, remainder, min(width, size - known), rng)
        basis, images = np.hstack([basis, block]), product(block)
        columns = basis.T @ images
        projected = np.block([[projected, columns[:known]], [columns.T]])
        remainder = images - basis @ columns
        if basis.shape[1] < min(due, size):
            continue
        due = int(1.15 * basis.shape[1])  # The small eigenproblem is cubic.
        values, mix = np.linalg.eigh(projected)
        order = np.argsort(-np.abs(values))
        values, mix, sizes = values[order], mix[:, order], np.abs(values[order])
        if basis.shape[1] == size:
            return Spectrum(values, basis @ mix)
        wanted = 1 + (np.count_nonzero(sizes > small) if rank is None else rank)
        if wanted > len(values):
            continue
        errors = norm(np.linalg.qr(remainder, mode="r") @ mix[known:], axis=0)
        allowed = _RESIDUAL * np.sqrt(1 + sizes) + _ROUNDING * sizes[0]
        is_found = np.logical_and.accumulate(errors <= allowed)
        if rank is not None and sizes[rank] > small:
            return Spectrum(values, basis @ mix)
        # Of the first that is left out, it is enough to know that it is small.
        if not is_found[: wanted - 1].all() or sizes[wanted - 1] + errors[wanted - 1] > small:
            continue
        if _most_copies(values[sizes > small], allowed[sizes > small]) < width:
            count = max(np.count_nonzero(is_found), 0 if rank is None else wanted)
            return Spectrum(values[:count], basis @ mix[:, :count])
        width, due = 2 * width, 0  # A block finds no more copies than it has columns.


_TOO_MANY = "The data informs too many directions for a low-rank posterior. Use fewer controls."


def _next_block(basis: Value, remainder: Value, width: int, rng: np.random.Generator) -> Value:
    """Orthonormal columns beside `basis` that span `remainder`, filled up with random ones."""
    given, sizes, _ = np.linalg.svd(remainder, full_matrices=False)
    given = given[:, sizes > 0][:, :width]
    block = np.hstack([given, rng.standard_normal((len(basis), width - given.shape[1]))])
    for _ in range(3):  # A remainder of mere rounding errors lies mostly in the basis.
        block = np.linalg.qr(block - basis @ (basis.T @ block))[0]
    return block


def _most_copies(values: Value, errors: Value) -> int:
    """The size of the largest cluster that the iteration cannot tell apart."""
    ordered = np.sort(values)
    ends = np.searchsorted(ordered, [values - 10 * errors, values + 10 * errors])
    return int(np.max(ends[1] - ends[0], initial=0))
