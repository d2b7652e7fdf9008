"""Finds the stretches of time in which a right-hand side is smooth, and how fast it varies there.

It looks at the part of a recording that depends on `t` and not on the state. So it can look ahead
of the solution, and what it finds serves every replay that leaves that part alone. All times here
are multiplied by the direction of the integration, and so rise.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tapekit.ir.types import Value, Values
from tapekit.ode.features import NO_VALUE, Features, Sample, advance, may_cross_twice
from tapekit.ode.switches import switches_among
from tapekit.sweeps.closure import Closure

_SAMPLE_PHASE = 0.7
_FEWEST_INTERVALS = 8
_ROUNDING = 16 * np.finfo(float).eps
_FINEST = 1e-9
"""Beside the time that has passed. What is narrower is taken for rounding errors."""
_SPARE_BREAKS = 500
"""Beyond two for each number in the parameters. A front on a fine grid would make many more."""
_REMEMBERED = 100_000


class Axis(NamedTuple):
    start: float
    end: float
    direction: float

    def gap(self, t: float) -> float:
        """A switch is located to half of this, and those that are closer count as one."""
        return float(_ROUNDING * max(abs(t), _FINEST * (self.end - self.start)))

    def finest(self, t: float) -> float:
        return max(8 * self.gap(t), _FINEST * (t - self.start))


class Piece(NamedTuple):
    times: Value
    phases: Value
    """How far the phases have moved by each of `times`."""
    ended_by: list[int]
    """The switches that change side at its end."""


class _Point(NamedTuple):
    t: float
    sample: Sample | None


class Clock:
    """The features of one branch that depend on `t` and not on the state."""

    def __init__(self, function: Closure) -> None:
        wiring, (t, y, *parameters) = function.graph.wiring, function.inputs
        nodes = sorted(wiring.downstream([t]) - wiring.downstream([y]))
        switches = switches_among(function, nodes, wiring.written_by(nodes) | {t})
        self.features = Features(function, nodes, switches)
        read = wiring.read_by(wiring.upstream(self.features.slots)).union(self.features.slots)
        self._reads = [i for i, slot in enumerate(parameters) if slot in read]
        self._known: tuple[Hashable, dict[Hashable, Piece]] = None, {}

    def known(self, parameters: Values) -> dict[Hashable, Piece]:
        """The pieces that were found with these parameters."""
        key, known = tuple(np.asarray(parameters[i]).tobytes() for i in self._reads), self._known
        if key != known[0] or len(known[1]) > _REMEMBERED:
            self._known = known = key, {}
        return known[1]


class PieceSearch:
    """For one branch, in one run."""

    def __init__(self, clock: Clock, parameters: Values, axis: Axis) -> None:
        self.features, self.parameters, self.axis = clock.features, parameters, axis
        self._known = clock.known(parameters)
        self._latest: Piece | None = None
        self._followed = tuple(range(len(self.features.switches)))
        self._breaks: Counter[int] = Counter()
        self._most_breaks = _SPARE_BREAKS + 2 * sum(map(np.size, parameters))

    def piece(self, start: float) -> Piece:
        """The one that lies ahead."""
        if (piece := self._latest) and start + self.axis.gap(start) < piece.times[-1]:
            return piece
        key = start, self.axis, self._followed
        if (piece := self._known.get(key)) is None:
            with np.errstate(all="ignore"):
                piece = self._known[key] = self._scanned(start)
        self._latest = piece
        self._drop_restless(piece)
        return piece

    def _drop_restless(self, piece: Piece) -> None:
        """Error control takes over from a switch that acts on a field, or follows rounding."""
        is_sliver = piece.times[-1] - piece.times[0] < self.axis.finest(piece.times[-1])
        for index in piece.ended_by:
            self._breaks[index] += is_sliver or self.features.switches[index].size > 1
            if self._breaks[index] > self._most_breaks:
                self._followed = tuple(i for i in self._followed if i != index)

    def _inputs(self, t: float) -> Values:
        return [np.float64(self.axis.direction * t), None, *self.parameters]

    def _point(self, t: float) -> _Point:
        try:
            return _Point(t, self.features.sample(self._inputs(t)))
        except NO_VALUE:
            return _Point(t, None)

    def _changed(self, old: list[int], new: list[int]) -> list[int]:
        return [] if old == new else [i for i in self._followed if old[i] != new[i]]

    def _scanned(self, start: float) -> Piece:
        """Goes forward, and halves each interval until its three samples tell what is in it."""
        axis, end = self.axis, self.axis.end
        (now, here), ahead = (
            self._point(start + axis.gap(start)),
            [self._point(end - axis.gap(end))],
        )
        times, phases, ended_by = [start], [0.0], []
        while here and ahead and ahead[-1].t > now:
            t, there = ahead[-1]
            is_finest = t - now < axis.finest(t)
            is_near = not there or is_finest or advance(here, there) <= 2 * _SAMPLE_PHASE
            if not is_near:
                ahead.append(self._point((now + t) / 2))
            elif not there or self._changed(here.sides, there.sides):
                before, after = self._bisected(now, t, here.sides)
                end, beyond = (before + after) / 2, self._point(after).sample
                ended_by = self._changed(here.sides, beyond.sides) if beyond else []
                ahead = [self._point(before)]
            else:
                middle = self._point((now + t) / 2)
                if not (is_finest or self._tells_all(here, middle.sample, there, t - now)):
                    ahead.append(middle)
                    continue
                centre = middle.sample or here
                times += [middle.t, t]
                phases += [advance(here, centre), advance(centre, there)]
                now, here = ahead.pop()
        moves = np.minimum([*phases, 0.0], _SAMPLE_PHASE)
        return Piece(np.array([*times, end]), np.cumsum(moves), ended_by)

    def _tells_all(self, start: Sample, middle: Sample | None, end: Sample, length: float) -> bool:
        return not (
            middle is None
            or length * _FEWEST_INTERVALS > self.axis.end - self.axis.start
            or self._changed(start.sides, middle.sides)
            or max(advance(start, middle), advance(middle, end)) > _SAMPLE_PHASE
            or may_cross_twice(start, middle, end)
        )

    def _bisected(self, before: float, after: float, sides: list[int]) -> tuple[float, float]:
        guesses = []
        if self._latest:  # Most tables are evenly spaced.
            guess = 2 * self._latest.times[-1] - self._latest.times[0]
            guesses = [guess + sign * 2 * self.axis.gap(guess) for sign in (-1, 1)]
        while after - before > self.axis.gap(before) / 2:
            middle = next((t for t in guesses if before < t < after), (before + after) / 2)
            try:
                is_past = bool(self._changed(sides, self.features.sides(self._inputs(middle))))
            except NO_VALUE:
                is_past = True
            before, after = (before, middle) if is_past else (middle, after)
        return before, after
