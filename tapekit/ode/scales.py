"""The tolerances of a derivative, whose size the user has not given."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from tapekit.ir.types import Value, Values
from tapekit.ode.maps import FIRST, PARAMETERS, SPAN
from tapekit.ode.programs import Request, subsets
from tapekit.ode.stepping import Tolerance
from tapekit.ode.trajectory import Trajectory

_TINY = 1e-100
_BEYOND_ATOL, _LOOSEST = 1e-2, 1e-3
"""Where `atol` decides the solution's accuracy, a derivative's is little finer than that."""
_ROUGH = 0.1
"""Times the root of the accuracy. At a kink the slope of a derivative jumps, and chasing all those
of a field would take far more steps than the solution did."""


class Scales:
    """The unit of each entry of the state is its largest size. That of a parameter is its size."""

    def __init__(
        self, trajectory: Trajectory, directions: Sequence[Values], request: Request, is_rough: bool
    ) -> None:
        self._problem, self._request = trajectory.problem, request
        self._sizes, peak = self.sizes_of(trajectory), trajectory.history.peak
        absolute = float((self._problem.atol / (peak + _TINY)).min())
        self._accuracy = self._problem.least_rtol
        if absolute < 1:  # Otherwise the solution is at rest.
            self._accuracy = max(self._accuracy, _BEYOND_ATOL * min(absolute, _LOOSEST))
        if is_rough:
            self._accuracy = max(self._accuracy, _ROUGH * self._accuracy**0.5)
        units = {FIRST: self._sizes.max(), SPAN: trajectory.duration or 1.0}
        units |= dict(enumerate(trajectory.f.parameters, PARAMETERS))
        self._relative = [self._beside(ts, units) for ts in directions]
        """The size of each direction, beside that of the operands."""

    @staticmethod
    def sizes_of(trajectory: Trajectory) -> Value:
        problem = trajectory.problem
        sizes = trajectory.history.peak + problem.atol / problem.rtol
        return np.where(sizes > _TINY, sizes, 1.0)

    def _beside(self, ts: Values, units: dict[int, Value]) -> Value:
        """One for each member of a batch. What is small or zero has no natural size."""
        found, batch = np.zeros(self._request.batch), self._request.batch
        for k, unit in units.items():
            if ts[k] is not None and ts[k].size:
                ratios = abs(ts[k]) / np.maximum(abs(unit), 1.0)
                found = np.maximum(found, ratios.reshape(*batch, -1).max(-1))
        return found

    def _natural(self, component: int) -> Value:
        return prod(size for d, size in enumerate(self._relative) if component >> d & 1)

    def forward(self, wanted: Values) -> Tolerance:
        problem, sizes, components = self._problem, self._sizes, range(1, 2 ** len(self._relative))
        units = [_or_one(self._natural(c)) * sizes for c in components]
        return Tolerance(len(sizes), problem.rtol, problem.atol, units, self._accuracy)

    def backward(self, seeds: Values, wanted: Values) -> Tolerance:
        """For a jet of seeds of these sizes."""
        sizes, last = self._sizes, len(seeds) - 1

        def natural(component: int, weights: Value) -> Value:
            parts = subsets(component)
            terms = [(seeds[p] * weights).max(-1) * self._natural(component - p) for p in parts]
            return _or_one(sum(terms))

        units = [natural(c, 1.0) * (sizes.min() / sizes) for c in range(last + 1)]
        if wanted:
            size = natural(last, sizes)
            own = (np.maximum(abs(p), 1.0).repeat(1 + (p.dtype.kind == "c")) for p in wanted)
            units.append(np.concatenate([size / each for each in own], axis=None))
        return Tolerance(0, 0.0, 0.0, units, self._accuracy)


def _or_one(size: Value) -> Value:
    """With an axis for the entries."""
    if not np.ndim(size):
        return size if _TINY < size < np.inf else 1.0
    return np.where((size > _TINY) & (size < np.inf), size, 1.0)[:, None]
