"""The derivatives of a trajectory, step by step.

The steps were chosen for the solution, and a derivative may need shorter ones. At a state of rest
they are arbitrarily long. An explicit method lets rounding errors grow until they reach its
tolerance, and would let an adjoint grow as much. So each sweep estimates its own error, and halves
the steps in which that is too large.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from tapekit.errors import SolveError
from tapekit.ode.methods import NullRules, method
from tapekit.ode.radau import Iteration, NotConverged, RadauStep
from tapekit.ode.right_side import Shares
from tapekit.ode.snapshots import Snapshots
from tapekit.ode.steps import Bend, ExplicitStep, Pulled, Pushed, Step, mix
from tapekit.ode.trajectory import Trajectory
from tapekit.ops.base import Active, Value, Values

T = TypeVar("T")

_NOISE = 1e-10
"""A derivative this far below its natural size may be all rounding errors, which have no order."""
_DEEPEST = 30
"""Halvings. What is not resolved by then is a jump, in an interval too short to matter."""
_MOST_HALVINGS = 200_000
_UNCHECKED = 3
"""Steps in a row, where a check costs another adjoint step and the size was just found good."""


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


class _TooLong(Exception): ...


def _norm(x: Value) -> Value:
    """One for each member of a batch."""
    return np.sqrt(np.vecdot(x, x).real)


def _norm_over_rules(errors: Value) -> Value:
    return np.sqrt(np.vecdot(errors, errors).real.sum(0))


class Sweep:
    """`ts` has the tangents of the parameters, and `active` says whose adjoints are wanted."""

    def __init__(self, trajectory: Trajectory, ts: Values | None = None, active: Active = ()):
        self.trajectory, self.f, self.ts, self.active = trajectory, trajectory.f, ts, active
        self.times = trajectory.direction * trajectory.times
        self.at_start = self._passed(trajectory.nodes[0])
        self.rtol = float(np.min(trajectory.problem.options.get("rtol", 1e-3)))
        self._halvings, self._unchecked, self._good_size = 0, 0, 0.0

    @cached_property
    def _iteration(self) -> Iteration:
        return Iteration(method("Radau"), self.rtol)

    @cached_property
    def _parameter_sizes(self) -> dict[int, float]:
        """Of those that vary. One that is zero has no natural size, and counts as infinite."""
        varying = self.active or [t is not None for t in self.ts or ()]
        pairs = enumerate(zip(self.f.parameters, varying))
        return {i: float(np.linalg.norm(np.ravel(p))) or np.inf for i, (p, on) in pairs if on}

    @cached_property
    def _relative_direction(self) -> Value:
        total = 0.0
        for i, t in enumerate(self.ts or ()):
            if t is not None:
                batch = t.shape[: t.ndim - self.f.parameters[i].ndim]
                total = total + _norm(t.reshape(*batch, -1)) / self._parameter_sizes[i]
        return total

    def _passed(self, t: float) -> int:
        return int(self.times.searchsorted(self.trajectory.direction * t, "right"))

    def _span(self, step: int) -> Span:
        return Span(step, self.trajectory.nodes[step], self.trajectory.nodes[step + 1])

    def _due(self, span: Span) -> Value:
        return np.arange(self._passed(span.start), self._passed(span.stop))

    def _step(self, span: Span, y: Value, due: Value) -> Step:
        trajectory, h = self.trajectory, span.stop - span.start
        chosen = trajectory.methods[span.step]
        rows = chosen.weights((trajectory.times[due] - span.start) / h)
        known = None if span.depth else trajectory.insides.get(span.step)
        if not chosen.is_implicit:
            return ExplicitStep(chosen, self.f, span.start, h, y, rows, known or ())
        return RadauStep(self._iteration, chosen, self.f, span.start, h, y, rows, known)

    def _halving(self, span: Span, whole: Callable[[], T], halves: Callable[[Span, Span], T]) -> T:
        try:
            return whole()
        except (_TooLong, NotConverged):
            self._halvings += 1
        if span.depth >= _DEEPEST or self._halvings > _MOST_HALVINGS:
            raise SolveError(
                f"The derivative cannot be resolved near t = {span.start:g}. The right-hand side "
                f"may have an infinite slope there, or the equation may need method='Radau'."
            )
        middle, deeper = (span.start + span.stop) / 2, span._replace(depth=span.depth + 1)
        return halves(deeper._replace(stop=middle), deeper._replace(start=middle))

    def _smooths(self, span: Span, step: Step) -> bool:
        """At rest nothing shows whether what a long step damps would decay or oscillate."""
        return step.method.is_implicit and span.step >= self.trajectory.resting

    def _tolerance(self, span: Span, step: Step, rules: NullRules, can_grow: bool = True) -> float:
        """Strict where nothing else holds the error down: at rest, and at the edge of stability."""
        is_strict = span.step < self.trajectory.resting or (
            can_grow and not step.method.is_implicit
        )
        return step.method.tolerance(rules, self.rtol, 1.5 if is_strict else 4.0)

    # Forward

    def _pushed(self, span: Span, step: Step, dy: Value) -> Pushed:
        pushed, rules = step.push(dy, self.ts or ()), step.method.of_tangent
        errors = mix(rules.weights, pushed.slopes[: len(step.method.b)])
        if self._smooths(span, step):
            errors = step.smoothed(errors, False)
        # The first slope stands in for the end, which an unstable step would make large.
        size = _norm(dy) + np.minimum(_norm(pushed.ends[-1]), _norm(pushed.slopes[:2]).max(0))
        noise = _NOISE * _norm(step.y) * self._relative_direction
        allowed = self._tolerance(span, step, rules) * size + noise
        # A NaN passes: no step is short enough for it, and the result shows it.
        if span.depth < _DEEPEST and (_norm_over_rules(errors) > allowed).any():
            raise _TooLong
        return pushed

    def _advanced(self, span: Span, state: State, outputs: Value = None) -> State:
        """The state at the span's end. With `outputs`, the tangents on the way go there."""

        def whole() -> State:
            due = np.arange(0) if outputs is None else self._due(span)
            step = self._step(span, state.y, due)
            if state.dy is None:
                return State(step.end())
            ends = self._pushed(span, step, state.dy).ends
            if len(due):
                outputs[due] = ends[:-1]
            return State(step.end(), ends[-1].copy() if len(due) else ends[-1])

        def halves(first: Span, second: Span) -> State:
            return self._advanced(second, self._advanced(first, state, outputs), outputs)

        return self._halving(span, whole, halves)

    def _next(self, step: int, state: State, outputs: Value = None) -> State:
        state = self._advanced(self._span(step), state, outputs)
        return state._replace(y=self.trajectory.snapshots.states.get(step + 1, state.y))

    def _forward(self, dy: Value, snapshots: Snapshots[State] | None, outputs: Value) -> None:
        state = State(self.trajectory.snapshots.states.get(0), dy)
        for step in range(len(self.trajectory.methods)):
            if snapshots is not None:
                snapshots.offer(step, state)
            state = self._next(step, state, outputs)

    def tangent(self, dy: Value) -> Value:
        """Of the outputs, from that of the first state."""
        outputs = np.empty((len(self.times), *dy.shape), dy.dtype)
        outputs[: self.at_start] = dy
        self._forward(dy, None, outputs)
        return np.moveaxis(outputs, 0, -2)

    # Backward

    def adjoint(self, g: Value) -> tuple[Value, Shares]:
        """Of the first state and of the parameters."""
        snapshots = Snapshots[State](self.trajectory.snapshots.limit)
        snapshots.states = {i: State(y) for i, y in self.trajectory.snapshots.states.items()}
        return self._backward(snapshots, [g])

    def second_order(self, g: Value, h: Value, dy: Value) -> tuple[Value, Shares]:
        """The derivative of `adjoint(g)` along the tangents, plus `adjoint(h)`."""
        limit = self.trajectory.snapshots.limit
        snapshots = Snapshots[State](limit and max(2, limit // (1 + dy[..., :1].size)))
        self._forward(dy, snapshots, None)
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
        step = self._step(span, state.y, due[is_inside])
        points = None if state.dy is None else self._pushed(span, step, state.dy).points
        earlier, bend, noise = [], None, 0.0
        for own, costate in zip(seeds, later):
            rows = costate.value[None]
            if len(due):
                rows = np.concatenate([own[is_inside], rows + own[~is_inside].sum(0)])
            pulled = step.pull(rows, self.active, bend)
            incoming = rows[0] if len(rows) == 1 else rows.sum(0)
            size = np.maximum(_norm(rows).max(0), noise)
            earlier.append(self._joined(costate, incoming, pulled))
            self._check(span, step, rows, pulled, size, earlier[-1])
            if points is not None:
                bend = Bend(pulled.weights, points, self.ts or ())
                direction = self._relative_direction + _norm(state.dy) / (_norm(state.y) or np.inf)
                noise = 1e-3 * size * direction
        return earlier

    def _joined(self, later: Costate, incoming: Value, pulled: Pulled) -> Costate:
        shares, sizes, batch = dict(later.shares), dict(later.sizes), incoming.shape[:-1]
        for i, parts in pulled.shares.items():
            shares[i] = parts.sum(0) + shares.get(i, 0.0)
            sizes[i] = _norm(parts.reshape(len(parts), *batch, -1)).sum(0) + sizes.get(i, 0.0)
        return Costate(incoming + pulled.parts.sum(0), shares, sizes)

    def _check(
        self, span: Span, step: Step, rows: Value, pulled: Pulled, size: Value, so_far: Costate
    ) -> None:
        if span.depth >= _DEEPEST or (
            len(rows) == 1 and self._is_resolved(span, step, pulled, size, so_far)
        ):
            self._unchecked, self._good_size = 0, abs(step.h)
            return
        smooths = self._smooths(span, step)
        if len(rows) == 1 and not smooths:
            raise _TooLong
        self._unchecked += 1
        if smooths or self._unchecked > _UNCHECKED or abs(step.h) > 1.3 * self._good_size:
            # The estimate holds for seeds at the end, so those inside are moved there.
            moved = step.smoothed(rows.sum(0), True) if smooths else rows.sum(0)
            if not self._is_resolved(span, step, step.pull(moved[None], self.active), size, so_far):
                raise _TooLong
            self._unchecked, self._good_size = 0, abs(step.h)

    def _is_resolved(
        self, span: Span, step: Step, pulled: Pulled, size: Value, so_far: Costate
    ) -> bool:
        rules, count = step.method.of_adjoint, len(step.method.b)
        tolerance = self._tolerance(span, step, rules)
        if (_norm_over_rules(mix(rules.weights, pulled.parts[:count])) > tolerance * size).any():
            return False
        tolerance = self._tolerance(span, step, rules, can_grow=False)
        for i, parts in pulled.shares.items():
            errors = mix(rules.weights, parts[:count].reshape(count, *size.shape, -1))
            noise = _NOISE * size * (_norm(step.y) / self._parameter_sizes[i] + abs(step.h) / 100)
            if (_norm_over_rules(errors) > tolerance * so_far.sizes[i] + noise).any():
                return False
        return True
