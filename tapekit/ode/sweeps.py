"""The derivatives of a trajectory, step by step. A step that is too long for them is halved."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.types import Mask, Value, Values
from tapekit.ode.judge import Judge, norm
from tapekit.ode.jumps import KinkSearch, refuse_jumps
from tapekit.ode.lookups import cut_at_feature
from tapekit.ode.methods import method
from tapekit.ode.radau import Iteration, NotConverged, RadauStep
from tapekit.ode.right_side import Shares
from tapekit.ode.snapshots import Snapshots
from tapekit.ode.steps import Bend, ExplicitStep, Pulled, Pushed, Step
from tapekit.ode.trajectory import Trajectory

T = TypeVar("T")

_DEEPEST = 30
"""Halvings. What is not resolved by then is a jump, in an interval too short to matter."""
_MOST_HALVINGS = 200_000


class Span(NamedTuple):
    """A step of the trajectory, or a part of one."""

    step: int
    start: float
    stop: float
    depth: int = 0


class State(NamedTuple):
    y: Value
    dy: Value = None


class Costate(NamedTuple):
    """The adjoint of the state, and the parameters' shares so far, with their sizes."""

    value: Value
    shares: Shares
    sizes: Shares


class _TooLong(Exception):
    def __init__(self, cut: float = 0.5) -> None:
        self.cut = cut


class Sweep:
    """`ts` has the tangents of the parameters, and `active` says whose adjoints are wanted."""

    def __init__(self, trajectory: Trajectory, ts: Values = (), active: Mask = ()):
        self.trajectory, self.ts, self.active = trajectory, ts, active
        self.times = trajectory.direction * trajectory.times
        self.at_start = self._passed(trajectory.nodes[0])
        self._steps = range(len(trajectory.methods))
        self.judge, self._halvings = Judge(trajectory, ts, active), 0

    @cached_property
    def _iteration(self) -> Iteration:
        return Iteration(method("Radau"), self.trajectory.accuracy)

    def _passed(self, t: float) -> int:
        return int(self.times.searchsorted(self.trajectory.direction * t, "right"))

    def _span(self, step: int) -> Span:
        return Span(step, self.trajectory.nodes[step], self.trajectory.nodes[step + 1])

    def _due(self, span: Span) -> Value:
        return np.arange(self._passed(span.start), self._passed(span.stop))

    def _step(self, span: Span, y: Value, due: Value) -> Step:
        trajectory, h = self.trajectory, span.stop - span.start
        chosen, f = trajectory.methods[span.step], trajectory.stretches[span.step]
        rows = chosen.weights((trajectory.times[due] - span.start) / h)
        known = None if span.depth else trajectory.insides.get(span.step)
        if not chosen.is_implicit:
            return ExplicitStep(chosen, f, span.start, h, y, rows, known or ())
        return RadauStep(self._iteration, chosen, f, span.start, h, y, rows, known)

    def _seeing(self, span: Span, step: Step) -> Step:
        """`step`, if its stages see all that a derivative depends on."""
        cut = cut_at_feature(self.trajectory, span.step, span.start, step)
        if cut is not None and span.depth < _DEEPEST:
            raise _TooLong(cut)
        return step

    def _halving(self, span: Span, whole: Callable[[], T], halves: Callable[[Span, Span], T]) -> T:
        try:
            return whole()
        except (_TooLong, NotConverged) as error:
            self._halvings += 1
            cut = error.cut if isinstance(error, _TooLong) else 0.5
        if span.depth >= _DEEPEST or self._halvings > _MOST_HALVINGS:
            raise SolveError(
                f"The derivative cannot be resolved near t = {span.start:g}. The right-hand side "
                f"may have an infinite slope there, or the equation may need method='Radau'."
            )
        middle = span.start + cut * (span.stop - span.start)
        deeper = span._replace(depth=span.depth + 1)
        return halves(deeper._replace(stop=middle), deeper._replace(start=middle))

    # Forward

    def _pushed(self, span: Span, step: Step, dy: Value) -> Pushed:
        pushed = step.push(dy, self.ts)
        if span.depth < _DEEPEST and not self.judge.accepts_tangent(span.step, step, dy, pushed):
            raise _TooLong
        return pushed

    def _advanced(self, span: Span, state: State, outputs: Value = None) -> State:
        """The state at the span's end. With `outputs`, the tangents on the way go there."""

        def whole() -> State:
            due = np.arange(0) if outputs is None else self._due(span)
            step = self._step(span, state.y, due)
            if state.dy is None:
                return State(step.end())
            ends = self._pushed(span, self._seeing(span, step), state.dy).ends
            if len(due):
                outputs[due] = ends[:-1]
            return State(step.end(), ends[-1].copy() if len(due) else ends[-1])

        def halves(first: Span, second: Span) -> State:
            return self._advanced(second, self._advanced(first, state, outputs), outputs)

        return self._halving(span, whole, halves)

    def _next(self, step: int, state: State, outputs: Value = None) -> State:
        state = self._advanced(self._span(step), state, outputs)
        return state._replace(y=self.trajectory.snapshots.states.get(step + 1, state.y))

    def _states(self) -> Iterator[Value]:
        """At the end of each step. Those that the trajectory has not kept are computed again."""
        kept = {**self.trajectory.snapshots.states, len(self._steps): self.trajectory.last}
        y = kept[0]
        for step in self._steps:
            yield (y := kept[step + 1] if step + 1 in kept else self._next(step, State(y)).y)

    def tangent(self, dy: Value) -> Value:
        """Of the outputs, from that of the first state."""
        refuse_jumps(self.trajectory, tuple(t is not None for t in self.ts), self._states())
        outputs = np.empty((len(self.times), *dy.shape), dy.dtype)
        outputs[: self.at_start] = dy
        state = State(self.trajectory.snapshots.states.get(0), dy)
        for step in self._steps:
            state = self._next(step, state, outputs)
        return np.moveaxis(outputs, 0, -2)

    # Backward

    def adjoint(self, g: Value) -> tuple[Value, Shares]:
        """Of the first state and of the parameters."""
        refuse_jumps(self.trajectory, self.active, self._states())
        snapshots = Snapshots[State](self.trajectory.snapshots.limit)
        snapshots.states = {i: State(y) for i, y in self.trajectory.snapshots.states.items()}
        return self._backward(snapshots, [g])

    def second_order(self, g: Value, h: Value, dy: Value) -> tuple[Value, Shares]:
        """The derivative of `adjoint(g)` along the tangents, plus `adjoint(h)`."""
        limit = self.trajectory.snapshots.limit
        snapshots = Snapshots[State](limit and max(2, limit // (1 + dy[..., :1].size)))
        state = State(self.trajectory.snapshots.states.get(0), dy)
        kinks = KinkSearch(self.trajectory, self.ts)
        for step in self._steps:
            snapshots.offer(step, state)
            state = self._next(step, state)
            kinks.refuse_in(step, *state)
        return self._backward(snapshots, [g, h])

    def _backward(self, snapshots: Snapshots[State], seeds: list[Value]) -> tuple[Value, Shares]:
        seeds = [np.moveaxis(g, -2, 0) for g in seeds]
        is_seeded = np.any([g.any(axis=tuple(range(1, g.ndim))) for g in seeds], axis=0)
        costates = [Costate(np.zeros(g.shape[1:], g.dtype), {}, {}) for g in seeds]
        last = self.times[is_seeded].max(initial=-np.inf)
        count = int(
            np.searchsorted(self.trajectory.direction * np.array(self.trajectory.nodes), last)
        )

        def retreated(span: Span, state: State, later: list[Costate]) -> list[Costate]:
            def whole() -> list[Costate]:
                due = self._due(span)
                due = due[is_seeded[due]]
                return self._pulled(span, state, due, [g[due] for g in seeds], later)

            def halves(first: Span, second: Span) -> list[Costate]:
                return retreated(
                    first, state, retreated(second, self._advanced(first, state), later)
                )

            return self._halving(span, whole, halves)

        for step, state in snapshots.backwards(count, self._next):
            costates = retreated(self._span(step), state, costates)
        return costates[-1].value + seeds[-1][: self.at_start].sum(0), costates[-1].shares

    def _pulled(
        self, span: Span, state: State, due: Value, seeds: list[Value], later: list[Costate]
    ) -> list[Costate]:
        """The costates at the span's start: of first order, and of second if there is a tangent."""
        is_inside = self.trajectory.times[due] != span.stop
        step = self._seeing(span, self._step(span, state.y, due[is_inside]))
        points = None if state.dy is None else self._pushed(span, step, state.dy).points
        earlier, bend, floor = [], None, 0.0
        for own, costate in zip(seeds, later):
            rows = costate.value[None]
            if len(due):
                rows = np.concatenate([own[is_inside], rows + own[~is_inside].sum(0)])
            pulled = step.pull(rows, self.active, bend)
            incoming = rows[0] if len(rows) == 1 else rows.sum(0)
            size = np.maximum(norm(rows).max(0), floor)
            earlier.append(self._joined(costate, incoming, pulled))
            judged = span.step, step, rows, pulled, size, earlier[-1].sizes, bend
            if span.depth < _DEEPEST and not self.judge.accepts_adjoint(*judged):
                raise _TooLong
            if points is not None:
                bend = Bend(pulled.weights, points, self.ts, incoming)
                floor = self.judge.second_order_floor(size, state.y, state.dy)
        return earlier

    def _joined(self, later: Costate, incoming: Value, pulled: Pulled) -> Costate:
        shares, sizes, batch = dict(later.shares), dict(later.sizes), incoming.shape[:-1]
        for i, parts in pulled.shares.items():
            shares[i] = parts.sum(0) + shares.get(i, 0.0)
            sizes[i] = norm(parts.reshape(len(parts), *batch, -1)).sum(0) + sizes.get(i, 0.0)
        return Costate(incoming + pulled.parts.sum(0), shares, sizes)
