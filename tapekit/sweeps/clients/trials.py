"""Compares a block's replay with its recording, and its adjoint with differences of replays.

Each trial returns what is wrong, or None. It reports only gross errors, since solvers stop early
and models have kinks. All ranks decide from the same numbers.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np

from tapekit.ops.clients import client_name, conditions_of, is_first_guess, solver_options
from tapekit.sweeps.clients.entries import GROSS, Distribution, Vector, owned, with_owned
from tapekit.sweeps.clients.samples import Sample
from tapekit.sweeps.clients.twins import Twin

_SLOPE, _LOOSE = 0.1, 0.5
"""Relative errors that count as faults: of a slope, and of any result of a loose solver."""
_OFFSET = 1e-3
"""Slopes are taken beside the recorded point, since zeros there would hide a fault."""
_STEPS = 1e-5, 1e-3, 1e-7, 1e-2, 1e-4, 1e-1
_NOISE = 1e-6


def replay_fault(outputs: Mapping[Any, Vector], unread: list[Any], twin: Twin) -> str | None:
    """Compare with the recorded `outputs`, but for the entries under the `unread` conditions."""
    sample, block = twin.sample, twin.sample.block
    ranks, found = _distribution(sample), twin.replay({})
    expected = np.concatenate([outputs[variable] for variable in block.get_outputs()])
    error = ranks.largest(_zeroed(block.get_outputs()[0].output, found - expected, unread))
    size = max(ranks.largest(found), ranks.largest(expected))
    if not error > (_LOOSE if _is_loose(block) else GROSS) * size:
        return None
    # A result may be all rounding errors, or what a solver has left of its first guess.
    directions = _directions(sample, sample.inputs)
    nudged = {v: sample.inputs[v] + _NOISE * direction for v, direction in directions.items()}
    guesses = (v for v in directions if is_first_guess(block, v))
    floors = [_NOISE * ranks.largest(sample.inputs[v]) for v in guesses]
    if not error > max([ranks.largest(twin.replay(nudged) - found), *floors]):
        return None
    return f"its replay from the recorded inputs is {error / size:.0%} off its recorded result"


def slope_fault(varying: Collection[Any], tested: Iterable[Any], twin: Twin) -> str | None:
    """Test the adjoint of each `tested` input, with all `varying` ones moved off the point."""
    slopes, dependencies = _Slopes(twin, varying), list(twin.sample.inputs)
    for variable in tested:
        if fault := slopes.fault(variable):
            name = client_name(variable.output)
            return f"{repr(name) if name else f'its input {dependencies.index(variable)}'}: {fault}"
    return None


class _Slopes:
    def __init__(self, twin: Twin, varying: Collection[Any]) -> None:
        self.twin, self.sample = twin, (sample := twin.sample)
        self.ranks = _distribution(sample)
        self.directions = _directions(sample, varying)
        self.point = {v: sample.inputs[v] + _OFFSET * t for v, t in self.directions.items()}
        self.tolerance = _LOOSE if _is_loose(sample.block) else _SLOPE
        self.base = twin.replay(self.point)

    def fault(self, variable: Any) -> str | None:
        ranks, direction, base = self.ranks, self.directions[variable], self.base
        weights, claimed, slopes = None, 0.0, []
        for step in _STEPS:
            moved = {**self.point, variable: self.point[variable] + step * direction}
            difference = (self.twin.replay(moved) - base) / step
            if not np.isfinite(size := ranks.largest(difference)):
                return None
            if weights is None and size:
                # With the difference itself as the weights, no terms cancel.
                claimed = self._claimed(weights := difference / size, variable)
            if weights is not None:
                slope = ranks.dot(weights, difference)
                if self._agree(slope, claimed):
                    return None
                if slope and step * abs(slope - claimed) > self._noise(weights):
                    slopes.append(slope)
        if weights is None:
            claimed = self._claimed(weights := ranks.direction(base), variable)
            slopes = [0.0, 0.0] if max(_STEPS) * abs(claimed) > self._noise(weights) else []
        for one, other in combinations(slopes, 2):
            if abs(one - other) <= GROSS * abs(one) and not self._is_singular():
                return f"its adjoint gives a slope of {claimed:.3g} where replays give {one:.3g}"
        return None

    def _claimed(self, weights: Vector, variable: Any) -> float:
        direction = self.directions[variable]
        adjoint = self.twin.adjoint(self.point, self.base, weights, variable)
        return Distribution(variable.output).dot(direction, adjoint + 0 * direction)

    def _agree(self, one: float, other: float) -> bool:
        return not abs(one - other) > self.tolerance * max(abs(one), abs(other))

    def _noise(self, weights: Vector) -> float:
        return _NOISE * self.ranks.dot(np.abs(weights), np.abs(self.base))

    def _is_singular(self) -> bool:
        """Whether the offset has left the range of a solve, and all is one over a tiny pivot."""
        recorded = [self.ranks.largest(entries) for entries in self.sample.outputs.values()]
        return 0 < max(recorded, default=0) < _NOISE * self.ranks.largest(self.base)


def has_null_space(block: Any) -> bool:
    """Whether a solve declares one. Its results are then not unique, so it gets no trials."""
    return any("nullspace" in name or "icntl_24" in name for name, _ in solver_options(block))


def _is_loose(block: Any) -> bool:
    options = list(solver_options(block))
    chosen = dict(options)
    is_one_sweep = chosen.get("ksp_type") == "preonly"
    if is_one_sweep and chosen.get("pc_type", "lu") not in ("lu", "cholesky"):
        return True
    return any(
        name.endswith(("ksp_max_it", "convergence_test", "options_prefix"))
        or (name.endswith("tol") and isinstance(value, Real | str) and float(value) > _NOISE)
        for name, value in options
    )


def _distribution(sample: Sample) -> Distribution:
    return Distribution(*(variable.output for variable in sample.block.get_outputs()))


def _directions(sample: Sample, variables: Iterable[Any]) -> dict[Any, Vector]:
    block, directions = sample.block, {}
    for variable in variables:
        if type(entries := sample.inputs[variable]) is np.ndarray:
            # A solve in place sets these entries first.
            fixed = conditions_of(block) if variable.output is vars(block).get("func") else []
            direction = Distribution(variable.output).direction(entries)
            directions[variable] = _zeroed(variable.output, direction, fixed)
    return directions


def _zeroed(like: Any, entries: Vector, conditions: list[Any]) -> Vector:
    if not conditions:
        return entries
    function = with_owned(like, entries)
    for condition in conditions:
        condition.zero(function)
    return owned(function)
