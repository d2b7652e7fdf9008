"""What a forward run keeps: the polynomials of its steps, or enough to compute them again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tapekit.ad.snapshots import Snapshots
from tapekit.errors import SolveError
from tapekit.ir.types import Value
from tapekit.ode.integrator import Integrator, System
from tapekit.ode.methods import Method
from tapekit.ode.right_side import Regime
from tapekit.ode.stepping import DONE, FAILED, STIFF

_SPARE_BYTES = 2**28
"""Without a limit, polynomials are kept up to this size. Earlier ones are computed again."""
_CHUNK_BYTES, _CHUNK_STEPS = 2**24, 512
_LONG = 500
"""A state of this size is not worth gathering."""


class NotFinite(SolveError):
    """The slope is not finite where a run stands."""


@dataclass
class Leg:
    """Consecutive steps of one method in one regime. The last may be cut short at a crossing."""

    segment: int
    regime: Regime
    method: Method
    nodes: Value
    rows: Value
    """The coefficients of each step, by powers of its fraction. None once they are dropped."""
    widths: Value = None
    first: Value = None
    """Its first state, if the one before it did not end there."""

    def at(self, times: Value) -> Value:
        direction = np.sign(self.widths[0])
        steps = (direction * self.nodes[1:-1]).searchsorted(direction * times)
        fractions = (times - self.nodes[steps]) / self.widths[steps]
        powers = fractions[:, None] ** self.method.powers
        if self.rows.shape[2] < _LONG:
            return (powers[:, None] @ self.rows[steps])[:, 0]
        return np.array([own @ self.rows[step] for own, step in zip(powers, steps)])


class History:
    """The steps of a run from the state `first` at the time `start`, in about `limit` states'
    memory.

    `samples` gets the state at each of `times`. So far the run has `reached` that many of them.
    """

    peak: Value = None
    """If it is set, it gets about the largest size of each entry."""

    def __init__(
        self, start: float, first: Value, direction: float, limit: int | None, times: Value
    ) -> None:
        self.legs: list[Leg] = []
        self.start, self.direction, self.first, self.last = start, direction, first, first
        self.times, self.samples = times, np.empty((len(times), first.size))
        self.reached = self._passed(start)
        self.samples[: self.reached] = first
        self._room = _SPARE_BYTES if limit is None else limit * first.nbytes // 2
        self._starts = Snapshots[Value](limit and max(2, limit // 8))
        self._dropped = self._bytes = 0
        self._chunk: Value = None
        self.open: Leg | None = None

    @property
    def nbytes(self) -> int:
        """With what a sweep back computes again."""
        states = len(self._starts.states) + (self._starts.limit or 0) + len(self.samples)
        return int(states * self.first.nbytes + self._bytes + bool(self._dropped) * self._room // 2)

    @property
    def nodes(self) -> Value:
        return np.concatenate([[self.start], *[leg.nodes[1:] for leg in self.legs]])

    def _passed(self, t: float) -> int:
        return int((self.direction * self.times).searchsorted(self.direction * t, "right"))

    def advance(self, integrator: Integrator, segment: int, has_jumped: bool = False) -> int:
        """Runs until the stepper pauses, and returns its status. The leg stays open."""
        run = integrator.run
        if self.open is None:
            rows = self._free_rows(integrator.method.degree + 1)
            nodes = np.full(len(rows) + 1, run.t)
            self.open = Leg(segment, integrator.regime, integrator.method, nodes, rows)
            self.open.first = run.x.copy() if has_jumped else None
            run.rows, run.nodes, run.count, run.allowed = rows, nodes[1:], 0, len(rows)
        if integrator.advance() == FAILED:
            raise failure(integrator)
        return run.status

    def _free_rows(self, count: int) -> Value:
        if self._chunk is None or self._chunk.shape[1] != count:
            steps = min(_CHUNK_BYTES, self._room // 2) // (count * self.first.nbytes)
            self._chunk = np.empty((min(max(steps, 1), _CHUNK_STEPS), count, self.first.size))
        return self._chunk

    def step_again(self, system: System, count: int, end: float) -> None:
        """End the open leg with a shorter step in place of the last of `count`."""
        assert self.open is not None
        leg, x = self.open, self.open.rows[count - 1, 0].copy()
        start = leg.nodes[count - 1]
        if count > 1:
            self.close(count - 1, x)
        self.open = None
        self._follow(system, leg, start, x, np.array([end]))

    def _follow(self, system: System, leg: Leg, start: float, x: Value, nodes: Value) -> None:
        integrator = system.entering(leg.regime)
        integrator.start(start, x, np.inf, leg.method)
        integrator.run.least = np.inf
        integrator.aim(nodes)
        self.finish(integrator, leg.segment)
        integrator.run.rows = None

    def close(self, count: int, last: Value, cut: float | None = None) -> None:
        """End the open leg after `count` steps, or at the time `cut` in the last of them."""
        assert self.open is not None
        leg, self.open, self.last = self.open, None, last
        self._chunk = self._chunk[count:] if count < len(self._chunk) else None
        leg.nodes, leg.rows = leg.nodes[: count + 1].copy(), leg.rows[:count]
        leg.widths = leg.nodes[1:] - leg.nodes[:-1]
        leg.nodes[-1] = leg.nodes[-1] if cut is None else cut
        if self.peak is not None:
            np.maximum(self.peak, abs(leg.rows[:: 1 + count // 16, 0]).max(0), out=self.peak)
            np.maximum(self.peak, abs(last), out=self.peak)
        due = slice(self.reached, self._passed(leg.nodes[-1]))
        if due.start < due.stop:
            self.samples[due], self.reached = leg.at(self.times[due]), due.stop
            if self.times[due.stop - 1] == leg.nodes[-1]:
                self.samples[due][self.times[due] == leg.nodes[-1]] = last
        self.legs.append(leg)
        self._bytes += leg.rows.nbytes
        while self._bytes > self._room and self._dropped < len(self.legs) - 1:
            oldest = self.legs[self._dropped]
            self._starts.offer(self._dropped, oldest.rows[0, 0].copy())
            self._bytes, oldest.rows = self._bytes - oldest.rows.nbytes, None
            self._dropped += 1

    def finish(
        self, integrator: Integrator, segment: int, has_jumped: bool = False, most: float = np.inf
    ) -> None:
        """Run through all stops, in at `most` so many steps."""
        run, status = integrator.run, None
        while status != DONE:
            status = self.advance(integrator, segment, has_jumped)
            self.close(run.count, run.x.copy())
            has_jumped, most = False, most - run.count
            if most < 0:
                raise failure(integrator)
            if status == STIFF:
                integrator.use(integrator.stiff_method)

    def _repeated(self, system: System, k: int, x: Value) -> History:
        leg = self.legs[k]
        x = x if leg.first is None else leg.first
        again = History(leg.nodes[0], x, self.direction, None, self.times[:0])
        again._chunk = np.empty((len(leg.widths), leg.method.degree + 1, x.size))
        again._follow(system, leg, leg.nodes[0], x, leg.nodes[1:].copy())
        return again

    def backwards(self, system: System, latest: float) -> Iterator[Leg]:
        """The legs from the time `latest` back.

        `system` recomputes the polynomials that were dropped.
        """
        count = sum(self.direction * (latest - leg.nodes[0]) > 0 for leg in self.legs)
        yield from reversed(self.legs[self._dropped : count])
        if dropped := min(count, self._dropped):
            repeated = partial(self._repeated, replace(system, mesh=self.times[:0]))
            for k, x in self._starts.backwards(dropped, lambda k, x: repeated(k, x).last):
                for leg in reversed(repeated(k, x).legs):
                    yield leg
                    leg.rows = None

    def at(self, times: Value, system: System) -> Value:
        """The state at any times of the run."""
        found, ahead = np.empty((len(times), self.first.size)), self.direction * times
        end = self.legs[-1].nodes[-1] if self.legs else self.start
        found[times == end], found[times == self.start] = self.last, self.first
        is_due = (times != end) & (times != self.start)
        for leg in self.backwards(system, self.direction * ahead[is_due].max(initial=-np.inf)):
            if (inside := is_due & (ahead > self.direction * leg.nodes[0])).any():
                found[inside] = leg.at(times[inside])
                if not (is_due := is_due & ~inside).any():
                    break
        return found


def failure(integrator: Integrator) -> SolveError:
    run = integrator.run
    if not (np.isfinite(run.x).all() and np.isfinite(run.slope).all()):
        return NotFinite(f"The state or its slope is not finite at t = {run.t:g}.")
    if run.h == np.inf:
        return SolveError("The integration has no end: no terminal event occurs.")
    if run.follows:
        kind = SolveError if np.isfinite(run.new).all() else NotFinite
        return kind(
            f"The derivative cannot be resolved near t = {run.t:g}. The right-hand side may have "
            f"an infinite slope there, or the equation may need method='Radau'."
        )
    return SolveError(
        f"The integration failed at t = {run.t:g}: the step would be lost in rounding. The "
        f"solution may blow up there, or the right-hand side may not be finite."
    )
