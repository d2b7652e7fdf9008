"""The derivatives of a trajectory, step by step. A step that is too long for them is halved."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.types import Mask, Value, Values
from tapekit.ode.error_control import ErrorControl, Scales, norm
from tapekit.ode.jumps import KinkSearch, refuse_jumps
from tapekit.ode.lookups import cut_at_feature
from tapekit.ode.methods import method
from tapekit.ode.radau import Iteration, NotConverged
from tapekit.ode.snapshots import Snapshots
from tapekit.ode.steps import Contributions, Cotangent, Derivatives, Jet, Step, Tangent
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


class Costate(NamedTuple):
    """The cotangent of the state, and the contributions to the parameters so far, with sizes."""

    value: Value
    contributions: Contributions
    sizes: Contributions

    def before(self, incoming: Value, step: Cotangent) -> Costate:
        sums, sizes, batch = dict(self.contributions), dict(self.sizes), incoming.shape[:-1]
        for i, parts in step.parameters.items():
            sums[i] = parts.sum(0) + sums.get(i, 0.0)
            sizes[i] = norm(parts.reshape(len(parts), *batch, -1)).sum(0) + sizes.get(i, 0.0)
        return Costate(incoming + step.state.sum(0), sums, sizes)


class _TooLong(Exception):
    def __init__(self, cut: float = 0.5) -> None:
        self.cut = cut


class Sweep:
    """Each of `directions` has the parameters' tangents. The `active` ones get cotangents."""

    def __init__(self, trajectory: Trajectory, directions: Sequence[Values], active: Mask = ()):
        self.trajectory, self.derivatives = trajectory, Derivatives(directions, active)
        self._varying = active or tuple(any(t is not None for t in ts) for ts in zip(*directions))
        self.times = trajectory.direction * trajectory.times
        self.at_start = self._passed(trajectory.nodes[0])
        self._steps = range(len(trajectory.methods))
        self.control, self._halvings = ErrorControl(trajectory, self.derivatives, self._varying), 0
        self._halves: dict[int, tuple[Span, Step]] = {}
        """The latest at each depth. The way back passes over a first half, and then returns."""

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
        weights = chosen.weights((trajectory.times[due] - span.start) / h, h)
        known = None if span.depth else trajectory.insides.get(span.step)
        stages, z = ((), known) if chosen.is_implicit else (known or (), None)
        last_span, last = self._halves.get(span.depth, (None, None))
        if last and last_span == span and last.y is y:
            stages = last.stages
        iteration = self._iteration if chosen.is_implicit else None
        return Step(chosen, h, y, weights, stages, iteration).solved(f, span.start, z)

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

    def _tangents(self, span: Span, step: Step, y: Jet, found: Iterator[Value]) -> list[Tangent]:
        """The first of what was `found`: one for each component of `y` after its value."""
        tangents = []
        for component, tangent in zip(range(1, len(y)), found):
            tangents.append(tangent)
            if span.depth < _DEEPEST and not self.control.accepts_tangent(
                span.step, step, y, component, tangent
            ):
                raise _TooLong
        return tangents

    def _advanced(self, span: Span, y: Jet, outputs: Value = None) -> Jet:
        """The state at the span's end. With `outputs`, its last component on the way goes there."""

        def whole() -> Jet:
            due = np.arange(0) if outputs is None else self._due(span)
            step = self._step(span, y[0], due)
            if span.depth and self.trajectory.snapshots.limit is None:
                self._halves[span.depth] = span, step
            if len(y) == 1:
                return [step.end()]
            found = self.derivatives.of_step(self._seeing(span, step), y)
            tangents = self._tangents(span, step, y, found)
            if len(due):
                outputs[due] = tangents[-1].ends[:-1]
            is_last = span.stop == self.trajectory.nodes[span.step + 1]
            end = self.trajectory.snapshots.states.get(span.step + 1) if is_last else None
            return [step.end() if end is None else end, *[each.ends[-1] for each in tangents]]

        def halves(first: Span, second: Span) -> Jet:
            return self._advanced(second, self._advanced(first, y, outputs), outputs)

        return self._halving(span, whole, halves)

    def _next(self, step: int, y: Jet) -> Jet:
        return self._advanced(self._span(step), y)

    def _states(self) -> Iterator[Value]:
        """At the end of each step. Those that the trajectory has not kept are computed again."""
        kept = {**self.trajectory.snapshots.states, len(self._steps): self.trajectory.last}
        y = kept[0]
        for step in self._steps:
            yield (y := kept[step + 1] if step + 1 in kept else self._next(step, [y])[0])

    def tangent(self, y: Jet) -> Value:
        """The derivative of the outputs along all directions, from the jet of the first state."""
        refuse_jumps(self.trajectory, self._varying, self._states())
        kinks = KinkSearch(self.trajectory, self.derivatives, len(y) // 2)
        outputs = np.empty((len(self.times), *y[-1].shape), y[-1].dtype)
        outputs[: self.at_start] = y[-1]
        for step in self._steps:
            kinks.refuse_in(step, y := self._advanced(self._span(step), y, outputs))
        return np.moveaxis(outputs, 0, -2)

    # Backward

    def cotangent(self, y: Jet, seeds: Jet) -> tuple[Value, Contributions]:
        """The last component of those of the first state and the parameters."""
        refuse_jumps(self.trajectory, self._varying, self._states())
        snapshots, seeds = self._snapshots(y), [np.moveaxis(g, -2, 0) for g in seeds]
        is_seeded = np.any([g.any(axis=tuple(range(1, g.ndim))) for g in seeds], axis=0)
        costates = [Costate(np.zeros(g.shape[1:], g.dtype), {}, {}) for g in seeds]
        last = self.times[is_seeded].max(initial=-np.inf)
        count = int(
            np.searchsorted(self.trajectory.direction * np.array(self.trajectory.nodes), last)
        )

        def retreated(span: Span, y: Jet, later: list[Costate]) -> list[Costate]:
            def whole() -> list[Costate]:
                due = self._due(span)
                due = due[is_seeded[due]]
                return self._costates(span, y, due, [g[due] for g in seeds], later)

            def halves(first: Span, second: Span) -> list[Costate]:
                return retreated(first, y, retreated(second, self._advanced(first, y), later))

            return self._halving(span, whole, halves)

        for step, state in snapshots.backwards(count, self._next):
            costates = retreated(self._span(step), state, costates)
        return costates[-1].value + seeds[-1][: self.at_start].sum(0), costates[-1].contributions

    def _snapshots(self, y: Jet) -> Snapshots[Jet]:
        kept, width = self.trajectory.snapshots, 1 + sum(dy[..., :1].size for dy in y[1:])
        # With each further direction, a step's own values take more of the budget.
        width *= len(self.derivatives.directions) or 1
        snapshots = Snapshots[Jet](kept.limit and max(2, kept.limit // width))
        if len(y) == 1:
            snapshots.states = {step: [state] for step, state in kept.states.items()}
            return snapshots
        kinks = KinkSearch(self.trajectory, self.derivatives, len(y))
        for step in self._steps:
            snapshots.offer(step, y)
            kinks.refuse_in(step, y := self._next(step, y))
        return snapshots

    def _costates(
        self, span: Span, y: Jet, due: Value, seeds: Jet, later: list[Costate]
    ) -> list[Costate]:
        """Those at the span's start. `seeds` are the cotangents of the outputs that are `due`."""
        is_inside, control = self.trajectory.times[due] != span.stop, self.control
        step = self._seeing(span, self._step(span, y[0], due[is_inside]))
        ends = [costate.value[None] for costate in later]
        if len(due):
            pairs = zip(seeds, ends)
            ends = [np.concatenate([g[is_inside], end + g[~is_inside].sum(0)]) for g, end in pairs]
        found = self.derivatives.of_step(step, y, ends)
        tangents, is_checked = self._tangents(span, step, y, found), span.depth < _DEEPEST
        earlier, scales = list[Costate](), list[Scales]()
        for rows, costate, cotangent in zip(ends, later, found):
            earlier.append(costate.before(rows[0] if len(rows) == 1 else rows.sum(0), cotangent))
            scales.append(control.scales(y, rows, cotangent, earlier[-1].sizes, scales))
            if is_checked and not control.accepts_cotangent(span.step, step, cotangent, scales[-1]):
                raise _TooLong
        if is_checked and not control.accepts_quadrature(span.step, step, y, tangents, scales):
            raise _TooLong
        return earlier
