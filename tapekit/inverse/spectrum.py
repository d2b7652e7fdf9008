"""The eigenpairs of a symmetric operator that matter beside the identity, by block Lanczos.

ARPACK needs their number beforehand, takes one vector at a time, and can miss copies of a repeated
eigenvalue. Here the basis grows until the rest is small, and a block is one batched sweep.

Rounding errors are as large as the largest eigenvalue's last digits, and a vague prior or precise
data can put those above 1. So huge eigenvalues are found first, and the iteration then starts again
in the space beside their vectors.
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
_ROUNDING = 1e-15
_HUGE, _STAGE = 1e7, 1e-4
"""From an eigenvalue above the first, one iteration finds only those down to this share of it."""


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
    found, rng = Spectrum(np.zeros(0), np.zeros((size, 0))), np.random.default_rng(0)
    while (left := size - len(found.values)) and (rank is None or len(found.values) <= rank):
        wanted = None if rank is None else rank - len(found.values)
        values, vectors = _beside(found.vectors, product, small, wanted, rng)
        floor = _floor(np.abs(values))
        count = np.count_nonzero(np.abs(values) >= floor) if floor else left
        found = Spectrum(
            *(np.hstack([a, b[..., :count]]) for a, b in zip(found, (values, vectors)))
        )
        if not floor:
            break
    return found


def _floor(sizes: Value) -> float:
    """The size below which an iteration's eigenvalues are left to the next. Zero if none are."""
    return float(_STAGE * sizes[0]) if len(sizes) and sizes[0] > _HUGE else 0.0


def _beside(
    locked: Value,
    product: Callable[[Value], Value],
    small: float,
    rank: int | None,
    rng: np.random.Generator,
) -> Spectrum:
    """One iteration, in the space orthogonal to the `locked` columns."""
    (size, first), width, due = locked.shape, _BLOCK, 0
    whole, projected, remainder = locked, np.zeros((0, 0)), np.zeros((size, 0))
    while True:
        known = len(projected)
        require_memory(24 * size * (first + known + width), "A posterior of this rank", _TOO_MANY)
        block = _next_block(whole, remainder, min(width, size - first - known), rng)
        whole, images = np.hstack([whole, block]), product(block)
        for _ in range(2):
            images = images - locked @ (locked.T @ images)
        basis = whole[:, first:]
        columns = basis.T @ images
        projected = np.block([[projected, columns[:known]], [columns.T]])
        remainder = images - basis @ columns
        if len(projected) < min(due, size - first):
            continue
        due = int(1.15 * len(projected))  # The small eigenproblem is cubic.
        values, mix = np.linalg.eigh(projected)
        order = np.argsort(-np.abs(values))
        values, mix, sizes = values[order], mix[:, order], np.abs(values[order])
        if len(projected) == size - first:
            return Spectrum(values, basis @ mix)
        least = (floor := _floor(sizes)) or small
        wanted = 1 + (np.count_nonzero(sizes > least) if rank is None or floor else rank)
        if wanted > len(values):
            continue
        errors = norm(np.linalg.qr(remainder, mode="r") @ mix[known:], axis=0)
        allowed = _RESIDUAL * np.sqrt(np.abs(1 + values)) + _ROUNDING * sizes[0]
        is_found = np.logical_and.accumulate(errors <= allowed)
        if sizes[wanted - 1] > least:
            return Spectrum(values, basis @ mix)
        # Of the first that is left out, it is enough to know that it is small.
        if not is_found[: wanted - 1].all() or sizes[wanted - 1] + errors[wanted - 1] > least:
            continue
        if floor or _most_copies(values[sizes > small], allowed[sizes > small]) < width:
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


def in_own_units(hessian: Value) -> tuple[Value, Value, Value, float]:
    """The ascending eigenpairs of a dense Hessian that is scaled to a unit diagonal, and its units.

    Last comes its asymmetry, which shows the errors of its products, as of an iterative solver.
    """
    units = np.sqrt(np.abs(hessian.diagonal()))
    units[units == 0] = 1.0
    scaled = hessian / np.outer(units, units)
    values, vectors = np.linalg.eigh((scaled + scaled.T) / 2)
    return values, vectors, units, float(np.abs(scaled - scaled.T).max())
