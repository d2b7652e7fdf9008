"""Where the steps of a run have to end, and how long they may be, whatever the solution does."""

from __future__ import annotations

from functools import partial

import numpy as np

from tapekit.ir.types import Value
from tapekit.ode.features import STEP_PHASE
from tapekit.ode.pieces import Axis, Clock, Piece, PieceSearch
from tapekit.ode.right_side import RightSide, Stage


class Stretch:
    """The right-hand side up to the time `stop`. Stages at its ends see what is `inside`."""

    def __init__(self, f: RightSide, stop: float, inside: tuple[float, float]) -> None:
        self.f, self.stop, (self._low, self._high) = f, stop, sorted(inside)

    def inside(self, t: float) -> float:
        return min(max(t, self._low), self._high)

    def at(self, t: float, y: Value) -> Stage:
        return self.f.at(self.inside(t), y)


class Schedule:
    """Of one run, with outputs at `times`."""

    def __init__(self, f: RightSide, span: tuple[float, float], times: Value) -> None:
        direction = -1.0 if span[1] < span[0] else 1.0
        self.f, self.axis = f, Axis(direction * span[0], direction * span[1], direction)
        self._stops = direction * np.append([] if times is None else times, span[1])
        self._searches: dict[int, PieceSearch | None] = {}
        self._piece: Piece | None = None
        self._stretch = self._whole = Stretch(f, span[1], (-np.inf, np.inf))

    def ahead(self, t: float, y: Value) -> tuple[Stretch, float]:
        """The stretch of the step from this point, and the most that the step may cover."""
        axis, now = self.axis, self.axis.direction * t
        if t == self._stretch.stop:
            self.f.new_paths = 0
        search = self._search(self.f.branch_at(axis.direction * (now + axis.gap(now)), y))
        if search is None:
            return self._whole, np.inf
        piece = search.piece(now)
        if piece is not self._piece:
            self._piece = piece
            self._stretch = self._up_to(now, piece) if search.features.switches else self._whole
        limit = np.interp(now, piece.times, piece.phases) + STEP_PHASE
        return self._stretch, float(np.interp(limit, piece.phases, piece.times, right=np.inf) - now)

    def to_next_output(self, t: float) -> float:
        now = self.axis.direction * t
        later = self._stops.searchsorted(now + 2 * self.axis.gap(now))
        return float(self._stops[later] - now) if later < len(self._stops) else np.inf

    def _search(self, branch: int) -> PieceSearch | None:
        if branch not in self._searches:
            function, own = self.f.branches[branch]
            clock = function.store.planned(Clock, partial(Clock, function))
            search = PieceSearch(clock, self.f.parameters[own], self.axis)
            self._searches[branch] = search if clock.features.slots else None
        return self._searches[branch]

    def _up_to(self, start: float, piece: Piece) -> Stretch:
        gap, direction, stop = self.axis.gap, self.axis.direction, float(piece.times[-1])
        # An output at a switch is then the end of a step, and needs no interpolation.
        nearest = self._stops[self._stops.searchsorted(stop - gap(stop) / 2)]
        stop = float(nearest) if nearest <= stop + gap(stop) / 2 else stop
        inside = direction * (start + gap(start)), direction * (stop - gap(stop))
        return Stretch(self.f, direction * stop, inside)
