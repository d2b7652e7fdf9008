"""Judges a derivative by central differences, without mistaking a kink or noise for a fault."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tapekit.view.spaces import Vector

_STEPS = 1e-4, 1.3e-5, 1.1e-3, 0.9e-6, 0.8e-2, 1.2e-7
"""The steps in the order of trial. Their ratios are not round, so rounding errors do not repeat."""
_AGREEMENT, _FAULT, _MARGIN = 1e-5, 1e-4, 10
_ROUNDING = 8 * np.finfo(float).eps


class Estimate(NamedTuple):
    slope: Vector
    bend: Vector
    """How far the forward difference is from the backward one."""


class Verdict(NamedTuple):
    error: float = 0.0
    """The relative error if the derivative is wrong, and else zero."""
    is_certain: bool = True


VectorMap = Callable[[Vector], Vector | None]
"""A function of the displacement from the point. It gives None where it is not defined."""


def judge(function: VectorMap, direction: Vector, base: Vector, claim: Vector) -> Verdict:
    """Whether `claim` is the slope along `direction` of a function whose value here is `base`.

    An entry is wrong only if no step confirms it, and two steps agree well on something else.
    """
    doubted, estimates = np.isfinite(base), dict[float, Estimate]()
    for step in _STEPS:
        if (estimate := _estimate(function, direction, base, step)) is not None:
            estimates[step] = estimate
            slack = _AGREEMENT * largest(claim) + _ROUNDING * largest(base) / _STEPS[0] + 1e-290
            doubted &= ~(np.abs(estimate.slope - claim) <= slack)
            if not doubted.any():
                return Verdict()
    steps = sorted(estimates)
    for small, large in pairwise(steps[1:]):
        one, other = estimates[small], estimates[large]
        scale = max(largest(claim), largest(other.slope))
        error = np.where(np.isfinite(claim), np.abs(other.slope - claim), scale)
        drift = np.abs(one.slope - other.slope)
        doubt = drift + np.median(np.nan_to_num(drift)) + one.bend + other.bend
        wrong = doubted & (error > _MARGIN * doubt + _FAULT * scale)
        # If even the shortest step spans whole waves, slopes grow as steps shrink.
        rounding = _ROUNDING * largest(base) / steps[0] + 1e-9 * error
        wrong &= np.abs(estimates[steps[0]].slope) <= 2 * np.abs(other.slope) + rounding
        for longer in (estimate for step, estimate in estimates.items() if step > large):
            # A function in single precision, or an iteration, ignores short steps altogether.
            wrong &= ~(np.abs(longer.slope - claim) < error / 3)
        if wrong.any():
            wrong &= _MARGIN * _nonlinearity(function, direction, base, large, other) < error
        if wrong.any():
            return Verdict(float(error[wrong].max() / scale))
    return Verdict(is_certain=False)


def _estimate(function: VectorMap, direction: Vector, base: Vector, step: float) -> Estimate | None:
    up, down = function(step * direction), function(-step * direction)
    if up is None or down is None:
        return None
    return Estimate((up - down) / (2 * step), np.abs(up - 2 * base + down) / step)


def _nonlinearity(
    function: VectorMap, direction: Vector, base: Vector, step: float, whole: Estimate
) -> Vector:
    """How far the slopes along two parts of `direction` are from adding up, as at a tie."""
    share = np.random.default_rng(1).uniform(-1, 2, direction.shape)
    one, other = (_estimate(function, direction * s, base, step) for s in (share, 1 - share))
    if one is None or other is None:
        return np.full(base.shape, np.inf)
    gap: Vector = np.abs(one.slope + other.slope - whole.slope)
    return gap


def largest(vector: Vector) -> float:
    """The greatest size among the finite entries."""
    return float(np.abs(vector).max(initial=0, where=np.isfinite(vector)))
