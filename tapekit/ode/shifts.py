"""What a time that moves adds to a derivative: that of an output, an event or a switch.

Each is a step of length zero, whose length has derivatives. For an output that length is the
change of its time. For an event it is the root of the event's function. At a switch, the state goes
there with the old right-hand side, and comes back with the new one. A method of order `k` makes all
derivatives up to the `k`-th exact, and so do `k` iterations for the root.

A stiff right-hand side magnifies the error of the state. There, the way ahead is a polynomial
through samples of the solution.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tapekit.ad.jvp import jvp
from tapekit.ir.builder import Builder
from tapekit.ir.function import Function, memoised
from tapekit.ir.pruning import pruned
from tapekit.ir.types import SCALAR, Slots, Spec, Value, make_spec
from tapekit.ode.expressions import Expression, called, where
from tapekit.ode.methods import stages_of_order
from tapekit.ode.smooth import Smooth

SAMPLES = 6


def series(offsets: Value, order: int) -> list[Value]:
    """The Taylor coefficients at zero, as weights of the state there and at these times."""
    unit = abs(offsets).max()
    rows = np.linalg.inv(np.vander(offsets / unit, increasing=True))
    weights = [np.append(0.0, rows[k] / unit**k) for k in range(1, order + 1)]
    return [np.eye(1, 1 + SAMPLES)[0], *weights]


class _Step:
    """A function in the making. It takes the time, the state, the fixed inputs of `form`, and the
    `series` if it `is_sampled`. Then the state has a row for each sample, after its own."""

    def __init__(self, form: Smooth, order: int, is_sampled: bool) -> None:
        self.builder, self.form, self.order = Builder(), form, order
        time, state, *fixed = _specs(form.slope, form.slope.inputs)
        rows = make_spec((1 + SAMPLES, *state.shape), state.dtype)
        self.t, self.state, *self.fixed = self.inputs([time, rows if is_sampled else state, *fixed])
        self.series = self.inputs(
            [make_spec(rows.shape[:1], state.dtype)] * (order + 1) * is_sampled
        )
        self.y = self.series[0] @ self.state if is_sampled else self.state
        self.given = [self.t, self.state, *self.fixed, *self.series]

    def inputs(self, specs: Iterable[Spec]) -> list[Expression]:
        return [Expression(self.builder.input(spec)) for spec in specs]

    def flow(self, form: Smooth, t: Any, y: Any, fixed: Sequence[Expression], length: Any) -> Any:
        point, time, slopes = y, t, []
        for _, fraction, weights in stages_of_order(self.order):
            slopes += called(form.slope, time, point, *fixed)
            rise = reduce(np.add, [float(w) * slope for w, slope in zip(weights, slopes) if w])
            point, time = y + length * rise, t + fraction * length
        return point

    def ahead(self, length: Any) -> Any:
        if not self.series:
            return self.flow(self.form, self.t, self.y, self.fixed, length)
        terms = [weights @ self.state for weights in reversed(self.series)]
        return reduce(lambda total, term: total * length + term, terms)

    def weights(self, slots: Slots) -> list[Expression]:
        specs = _specs(self.form.part(slots), slots)
        return self.inputs([make_spec(spec.shape, SCALAR.dtype) for spec in specs])

    def root(self, slots: Slots) -> Any:
        """The length at which a weighted sum of these values is what it is now."""
        margin = _margin(self.form, self.order, bool(self.series), slots)
        given, zero = [*self.given, *self.weights(slots)], Expression(self.builder.constant(0.0))
        tangent = pruned(jvp(margin, margin.inputs[-1:], with_values=True), is_final=False)
        now, rate = called(tangent, *given, zero, Expression(self.builder.constant(1.0)))
        if rate is None:
            return zero
        # An event that only rests at zero, as one may at the start, does not move.
        level, rate = now.stopped(), where(rate == 0, np.inf, rate).stopped()
        length = (level - now) / rate
        for _ in range(self.order - 1):
            length = length + (level - called(margin, *given, length)[0]) / rate
        return length

    def finish(self, result: Expression) -> Function:
        return pruned(self.builder.finish([result.var]), is_final=False)


def _specs(function: Function, slots: Slots) -> list[Any]:
    return [function.specs[slot] for slot in slots]


def _margin(form: Smooth, order: int, is_sampled: bool, slots: Slots) -> Function:
    """It also takes a weight for each of the `slots`, and the length."""
    step = _Step(form, order, is_sampled)
    weights, (length,) = step.weights(slots), step.inputs([SCALAR])
    values = called(form.part(slots), step.t + length, step.ahead(length), *step.fixed)
    terms: Any = [(w * np.where(w != 0, x, 0.0)).total() for w, x in zip(weights, values)]
    return step.finish(reduce(np.add, terms))


@memoised
def later_state(form: Smooth, order: int, is_sampled: bool) -> Function:
    """It also takes the length."""
    step = _Step(form, order, is_sampled)
    return step.finish(step.ahead(*step.inputs([SCALAR])))


@memoised
def first_state(form: Smooth, order: int) -> Function:
    """From the state at a later time. It also takes by how much that is later."""
    step = _Step(form, order, False)
    (delay,) = step.inputs([SCALAR])
    return step.finish(step.flow(form, step.t + delay, step.y, step.fixed, -delay))


@memoised
def time_of_root(form: Smooth, order: int, is_sampled: bool, slots: Slots) -> Function:
    """It also takes a weight for each of the `slots`."""
    step = _Step(form, order, is_sampled)
    return step.finish(step.root(slots))


@memoised
def state_past_switch(
    form: Smooth, order: int, is_sampled: bool, slots: Slots, other: Smooth
) -> Function:
    """It also takes a weight for each of the `slots`, the fixed inputs of the `other` side, and the
    rounding error that takes the state there."""
    step = _Step(form, order, is_sampled)
    length = step.root(slots)
    fixed = step.inputs(_specs(other.slope, other.slope.inputs[2:]))
    there = step.flow(form, step.t, step.y, step.fixed, length) + step.inputs([step.y.var.spec])[0]
    return step.finish(step.flow(other, step.t + length, there, fixed, -length))
