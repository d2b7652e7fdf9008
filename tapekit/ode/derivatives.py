"""Chooses the sweeps that give a derivative: forward or back, and a batch at once or by rows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from math import prod

import numpy as np

from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ode.history import NotFinite
from tapekit.ode.programs import FEW_TANGENTS
from tapekit.ode.sweeps import Ends, Sweep
from tapekit.ode.trajectory import Trajectory
from tapekit.ops.base import batch_of

_ENTRIES_OF_A_STEP, _MOST_ENTRIES = 2000, 2**22
"""So many entries of tangents cost what Python takes for a step, and so many may be kept."""
_STIFF_RESTART = 10
"""The steps that an implicit method takes after each output, on its way back."""


class Derivatives:
    """The derivatives of the `ends` of a trajectory by its operands.

    `times` is the shape of the operand that holds the output times.
    """

    def __init__(self, trajectory: Trajectory, ends: Ends, times: Shape) -> None:
        self._trajectory, self._ends = trajectory, ends
        self._operands = [trajectory.y0, np.empty(2), np.empty(times), *trajectory.f.parameters]
        self._shapes = [x.shape for x in self._operands]
        self._shape = (len(ends), *(() if isinstance(ends, list) else trajectory.y0.shape))

    def tangent(self, directions: Sequence[Values]) -> Value:
        return self._swept([], directions, ()).get(0)

    def cotangents(self, seeds: Values, directions: Sequence[Values], active: Mask) -> Values:
        """The operands' cotangents, from the jet of the ends' cotangent along `directions`."""
        return list(map(self._swept(seeds, directions, active).get, range(len(active))))

    def gradient(self, g: Value, active: Mask) -> Values:
        own = list(compress(self._operands, active))
        count = sum(x.size for x in own)
        if count and all(x.dtype == float for x in own) and self._prefers_tangents(g, count):
            found = self._by_tangents(g, active, count)
            if all(np.isfinite(x).all() for x in compress(found, active)):
                return found
        return self.cotangents([g], [], active)

    def _prefers_tangents(self, g: Value, count: int) -> bool:
        """An adjoint stops at each output time.

        With many, a tangent for each input may be quicker.
        """
        trajectory = self._trajectory
        if (
            not (g.size and len(self._ends) and trajectory.history.legs)
            or trajectory.limit is not None
        ):
            return False
        stops = np.count_nonzero(g.reshape(-1, len(self._ends), prod(self._shape[1:])).any((0, 2)))
        back = stops * (_STIFF_RESTART if trajectory.history.legs[-1].method.is_implicit else 1)
        work = count * trajectory.first_regime.form.widest
        if work * len(self._ends) > _MOST_ENTRIES:
            return False
        if trajectory.runs_natively:
            return count <= FEW_TANGENTS and bool(back > (1 + count / 2) * len(trajectory.nodes))
        return bool(back > (2 + work / _ENTRIES_OF_A_STEP) * len(trajectory.nodes))

    def _by_tangents(self, g: Value, active: Mask, count: int) -> Values:
        edges = np.cumsum([0, *[x.size * on for x, on in zip(self._operands, active)]]).tolist()

        def by_operand(matrix: Value) -> Values:
            parts = zip(edges, edges[1:], self._shapes, active)
            lead = matrix.shape[:-1]
            return [matrix[..., a:b].reshape(lead + s)[()] if on else None for a, b, s, on in parts]

        columns = self.tangent([by_operand(np.eye(count))]).reshape(count, -1)
        return by_operand(g.reshape(*batch_of(g, self._shape), -1) @ columns.T)

    def _swept(self, seeds: Values, directions: Sequence[Values], active: Mask) -> dict[int, Value]:
        """Only the last seed and a sole direction may have a batch axis."""
        given = [(g, self._shape) for g in seeds[-1:]]
        given += [pair for ts in directions for pair in zip(ts, self._shapes)]
        batch = max([batch_of(x, shape) for x, shape in given if x is not None], default=())
        if not (prod(self._shape) and all(batch)):
            return {}
        jet = [np.zeros(self._shape) if g is None else g for g in seeds]
        jet[-1:] = [_widened(g, batch + self._shape) for g in jet[-1:]]
        along = [[_widened(t, batch + s) for t, s in zip(ts, self._shapes)] for ts in directions]
        is_whole = not batch or (not seeds and batch[0] <= FEW_TANGENTS)
        if is_whole or not self._trajectory.runs_natively:
            return self._sweep(jet, along, active, batch)
        rows = []
        for k in range(batch[0]):
            own = [[None if t is None else t[k] for t in ts] for ts in along]
            rows.append(self._sweep([*jet[:-1], *[g[k] for g in jet[-1:]]], own, active, ()))
        likes = {operand: x for row in rows for operand, x in row.items()}
        return {k: np.stack([row.get(k, 0 * x) for row in rows]) for k, x in likes.items()}

    def _sweep(
        self, seeds: Values, directions: Sequence[Values], active: Mask, batch: Shape
    ) -> dict[int, Value]:
        try:
            with np.errstate(all="ignore"):
                sweep = Sweep(self._trajectory, self._ends, directions, active, batch)
                return sweep.cotangent(seeds) if seeds else {0: sweep.tangent()}
        except NotFinite:
            shapes = self._shapes if seeds else [self._shape]
            return {k: np.full(batch + shape, np.nan)[()] for k, shape in enumerate(shapes)}


def _widened(x: Value, shape: Shape) -> Value:
    return x if x is None or x.shape == shape else np.broadcast_to(x, shape)
