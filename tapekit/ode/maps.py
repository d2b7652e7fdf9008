"""Applies the functions of `shifts.py` at their places on a trajectory, for one derivative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tapekit.ir.builder import mask_of
from tapekit.ir.function import Function
from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ode import shifts
from tapekit.ode.crossings import Crossing
from tapekit.ode.marching import Occurrence
from tapekit.ode.programs import Interpreted, Masked, Request, pieces
from tapekit.ode.right_side import Regime
from tapekit.ode.smooth import STATE
from tapekit.ode.surfaces import surfaces
from tapekit.ode.trajectory import Trajectory

FIRST, SPAN, TIMES, PARAMETERS = range(4)
"""Where the operands of an integration are."""
_WIDEST_WINDOW = 0.01
"""Of the samples, relative to the whole run."""


class _Input(NamedTuple):
    """A fixed input of a map. It may be an operand, or one entry of that."""

    value: Value
    operand: int | None = None
    entry: int | None = None

    def part_of(self, x: Value) -> Value:
        return x if x is None or self.entry is None else x[..., self.entry]


class Map:
    """One such function, which reads the state at `times`.

    At the first of them the state is `y`.
    """

    jet: Values = ()
    """What it read in the sweep forward."""

    def __init__(
        self, maps: Maps, function: Function, times: Value, y: Value, inputs: Sequence[_Input]
    ) -> None:
        self._maps, self._function, self._inputs = maps, function, inputs
        self.times, self.y = times, y
        self._values = [[each.value for each in inputs]]
        for ts in maps.directions:
            self._values.append(
                [None if x.operand is None else x.part_of(ts[x.operand]) for x in inputs]
            )

    def by_rows(self, jet: Values) -> list[Value]:
        """With an axis for its times."""
        return list(jet) if len(self.times) > 1 else [x[..., None, :] for x in jet]

    def _run(self, wanted: Mask | None, batch: Shape, jet: Values, seeds: Values) -> list[Value]:
        function, moving = self._function, tuple(map(mask_of, self._values[1:]))
        request = Request(moving, wanted, batch)
        specs = [function.specs[function.inputs[STATE] if seeds else function.outputs[0]]]
        specs *= len(request.batches)
        specs += [function.specs[s] for s, on in zip(function.inputs[2:], wanted or ()) if on]
        places = pieces(specs, [*request.batches, *[batch] * len(specs)][: len(specs)])
        y, g = (np.concatenate([[], *own], axis=None) for own in (jet, seeds))
        out = np.empty(places[-1].place.stop)
        for kind in Interpreted, Masked:
            program = kind(function, request)
            program.load(self._values)
            program(self.times[0], y, g, out)
            if not np.isnan(out).any():
                break
        return [piece.of(out) for piece in places]

    def forward(self, jet: Values) -> list[Value]:
        return self._run(None, self._maps.batch if len(jet) > 1 else (), jet, ())

    def backward(self, jet: Values, seeds: Values) -> list[Value]:
        """The jet of the state's cotangent. Those of the operands go into the totals."""
        maps = self._maps
        wanted = tuple([x.operand is not None and maps.active[x.operand] for x in self._inputs])
        found = self._run(wanted, maps.batch, jet, seeds)
        for each, part in zip(
            (x for x, on in zip(self._inputs, wanted) if on), found[len(seeds) :]
        ):
            assert each.operand is not None
            maps.add(each.operand, part, each.entry)
        return found[: len(seeds)]


class Maps:
    """Makes the maps that have a derivative. `totals` are the operands' cotangents so far."""

    def __init__(
        self,
        trajectory: Trajectory,
        directions: Sequence[Values],
        active: Mask,
        batch: Shape,
        varying: Mask,
    ) -> None:
        self.directions, self.active, self.batch = directions, active, batch
        self._trajectory, self._varying = trajectory, varying
        self._order, self._lengths = len(directions) + bool(active), {SPAN: 2}
        self.totals: dict[int, Value] = {}

    def add(self, operand: int, part: Value, entry: int | None = None) -> None:
        if entry is None:
            self.totals[operand] = (part + self.totals.get(operand, 0.0))[()]
        else:
            zeros = np.zeros((*self.batch, self._lengths[operand]))
            self.totals.setdefault(operand, zeros)[..., entry] += part

    def moving_times(self, count: int) -> Value:
        self._lengths[TIMES] = count
        moves = np.full(count, any(self.active[TIMES:PARAMETERS]))
        for t in (ts[TIMES] for ts in self.directions if ts[TIMES] is not None):
            moves |= t.any(tuple(range(t.ndim - 1)))
        return moves

    def _fixed(self, regime: Regime) -> list[_Input]:
        operands = regime.padded(range(PARAMETERS, len(self._varying)))
        return list(map(_Input, regime.fixed, operands))

    def _window(self, t: float) -> tuple[Value, list[_Input]]:
        """The times at which a map reads the state, and its series if there are samples."""
        trajectory = self._trajectory
        if t != trajectory.start and self._order < shifts.SAMPLES:
            leg, width = trajectory.step_at(t, is_before=True)
            width, direction = (
                min(width, _WIDEST_WINDOW * trajectory.duration),
                trajectory.direction,
            )
            start, stop = (direction * each for each in trajectory.segments[leg.segment][:2])
            high = min(stop, max(start, direction * t - width / 2) + width)
            low = max(start, high - width)
            if leg.method.is_implicit and high - low > width / 10:
                times = direction * np.linspace(low, high, 1 + shifts.SAMPLES)[1:]
                return np.append(t, times), list(map(_Input, shifts.series(times - t, self._order)))
        return np.array([t]), []

    def _of_output(self, t: float, y: Value, entry: int) -> Map:
        regime, length = self._trajectory.regime_at(t), _Input(np.float64(0), TIMES, entry)
        times, series = self._window(t)
        function = shifts.later_state(regime.form, self._order, bool(series))
        return Map(self, function, times, y, [*self._fixed(regime), *series, length])

    def of_start(self) -> Map | None:
        """The map for a start time that moves, or None if it does not."""
        trajectory, regime = self._trajectory, self._trajectory.first_regime
        if not self._varying[SPAN]:
            return None
        function = shifts.first_state(regime.form, self._order)
        inputs = [*self._fixed(regime), _Input(np.float64(0), SPAN, 0)]
        return Map(self, function, np.array([trajectory.start]), trajectory.y0, inputs)

    def of_outputs(self, times: Value, indices: list[int]) -> list[Map]:
        states = self._trajectory.at(times[indices]) if indices else ()
        return list(map(self._of_output, times[indices], states, indices))

    def _surfaces(self, crossing: Crossing | None) -> Any:
        if crossing is None or crossing.after is None:
            return []
        return surfaces(
            crossing, self._varying[PARAMETERS:], self._order, self._trajectory.duration
        )

    def of_crossing(self, crossing: Crossing | None) -> list[Map]:
        found: list[Map] = []
        for old, new, slots, weights, reads in self._surfaces(crossing):
            assert crossing is not None
            is_sampled = STATE in reads and not found
            times, series = self._window(crossing.t) if is_sampled else (np.array([crossing.t]), [])
            function = shifts.state_past_switch(
                old.form, self._order, bool(series), slots, new.form
            )
            inputs = [*self._fixed(old), *series, *map(_Input, weights), *self._fixed(new)]
            inputs.append(_Input(crossing.after - crossing.before))
            found.append(Map(self, function, times, crossing.before, inputs))
        return found

    def of_event(self, event: Occurrence) -> Map | None:
        regime, slots = event.regime, event.regime.form.events[event.number :][:1]
        weights = [np.float64(1)]
        if event.crossing is not None:
            moving = self._surfaces(event.crossing)
            if not moving:
                return None
            regime, _, slots, weights, _ = moving[-1]
        times, series = self._window(event.t)
        function = shifts.time_of_root(regime.form, self._order, bool(series), tuple(slots))
        inputs = [*self._fixed(regime), *series, *map(_Input, weights)]
        return Map(self, function, times, event.y, inputs)
