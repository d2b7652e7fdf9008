"""The nodes of an integration: one runs it, and others read from it and carry the derivatives.

All have the first state, the span, some times and the parameters among their operands.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import ref

import numpy as np

from tapekit.errors import BranchError, InputError
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Value, Values
from tapekit.ode.derivatives import Derivatives
from tapekit.ode.maps import TIMES
from tapekit.ode.problem import Problem
from tapekit.ode.right_side import Branch, RightSide
from tapekit.ode.smooth import Policy, smooth
from tapekit.ode.sweeps import Ends
from tapekit.ode.trajectory import MOST_NATIVE_BRANCHES, Trajectory
from tapekit.ops.base import Discrete
from tapekit.ops.opaque import Opaque
from tapekit.sweeps.store import Store


def most_states(store: Store | None, y: Value) -> int | None:
    """How many states like `y` the checkpointing of `store` lets a trajectory keep."""
    checkpointing = None if store is None else store.checkpointing
    return None if checkpointing is None else checkpointing.inner_snapshots(y.nbytes)


def check_times(problem: Problem, span: Value, times: Value) -> None:
    can_end = any(event.terminal < np.inf for event in problem.events)
    if not (np.isfinite(span[0]) and np.isfinite(times).all()) or np.isnan(span[1]):
        raise InputError("The times of an integration must be finite.")
    if np.isinf(span[1]) and not can_end:
        raise InputError("The end of an integration must be finite, unless an event is terminal.")
    if len(times) and (times.min() < span.min() or times.max() > span.max()):
        raise InputError("Values in `t_eval` are not within `t_span`.")
    if np.any((times[1:] < times[:-1]) if span[1] > span[0] else (times[1:] > times[:-1])):
        raise InputError("The output times are not properly sorted.")


class Integrate(Discrete):
    """Runs the integration.

    Its output is the `Trajectory`, which keeps to the budget of `store`.
    """

    name = "integrate"
    has_own_steps = True

    def __init__(self, problem: Problem, branches: list[Branch], store: Store) -> None:
        self.problem, self.branches, self._store = problem, branches, ref(store)
        self.inner = branches[0].function.graph

    def apply(self, *xs: Value) -> Value:
        check_times(self.problem, *xs[1:3])
        f = RightSide(self.branches, xs[3:])
        return Trajectory(self.problem, f, xs[:3], most_states(self._store(), xs[0]))

    def compiled(self, compile: Callable[[Any], Any]) -> Op:
        self.problem.compiling.is_on = True
        return self

    def own_code(self) -> str:
        from tapekit.ode.native import obstacle

        if len(self.branches) > MOST_NATIVE_BRANCHES:
            return "its right-hand side has many Python branches. Use np.where or np.interp"
        forms = [smooth(branch.function, Policy()) for branch in self.branches]
        reasons = (obstacle(part) for form in forms for part in (form.slope, form.watch))
        if reason := next(filter(None, reasons), None):
            return f"its steps are interpreted, because of {reason}"
        return "its steps run as machine code of their own"


class _Reading(Opaque):
    """Reads a result from the trajectory, its first operand, and has derivatives by the others."""

    @abstractmethod
    def ends(self, trajectory: Trajectory, times: Value) -> Ends: ...

    def own_code(self) -> str:
        return "its derivatives run as the integration does"

    def reads(self, active: Mask) -> Iterable[int]:
        return 0, 1 + TIMES

    def _derivatives(self, xs: Values) -> Derivatives:
        trajectory, times = xs[0], xs[1 + TIMES]
        return Derivatives(trajectory, self.ends(trajectory, times), times.shape)

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        return self.higher_order(None, [ts], y, xs, ())

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        return [None, *self._derivatives(xs).gradient(g, active[1:])]

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        return [None, *self._derivatives(xs).cotangents([g, h], [ts[1:]], active[1:])]

    def higher_order(
        self, g: Value, directions: Sequence[Values], y: Value, xs: Values, active: Mask
    ) -> Value:
        derivatives, along = self._derivatives(xs), [ts[1:] for ts in directions]
        if g is None:
            return derivatives.tangent(along)
        return [
            None,
            *derivatives.cotangents([g, *[None] * (2 ** len(along) - 1)], along, active[1:]),
        ]


class Solution(_Reading):
    """The state at the given times. If it `is_whole`, those are all of the run's output times."""

    name = "solution"

    def __init__(self, is_whole: bool) -> None:
        self.is_whole = is_whole

    def apply(self, *xs: Value) -> Value:
        trajectory, times = xs[0], xs[3]
        if self.is_whole and len(times) != trajectory.history.reached:
            raise BranchError(
                f"At this point the integration ends after {trajectory.history.reached} of its "
                f"output times, and the recorded one after {len(times)}. Use tapekit.trace, which "
                f"records again."
            )
        return trajectory.at(self.ends(trajectory, times))

    def ends(self, trajectory: Trajectory, times: Value) -> Ends:
        low, high = sorted([trajectory.start, trajectory.end])
        slack = 1e-12 * max(abs(low), abs(high))
        if len(times) and not (times.min() >= low - slack and times.max() <= high + slack):
            raise InputError(f"The solution is known only from t = {low:g} to t = {high:g}.")
        return np.minimum(np.maximum(times, low), high)


class EventTimes(_Reading):
    """The times of all `count` occurrences of an event."""

    name = "event_times"

    def __init__(self, event: int, count: int) -> None:
        self.event, self.count = event, count

    def apply(self, *xs: Value) -> Value:
        found = xs[0].occurrences[self.event]
        if len(found) != self.count:
            raise BranchError(
                f"At this point event {self.event} occurs {len(found)} times, and in the recording "
                f"{self.count} times. Use tapekit.trace, which records again, or give the event "
                f"a count as its `terminal`."
            )
        return np.array([each.t for each in found])

    def ends(self, trajectory: Trajectory, times: Value) -> Ends:
        return trajectory.occurrences[self.event]


class EndTime(_Reading):
    """The time of the terminal event, as a vector of one entry. If there was none it is zero."""

    name = "end_time"

    def apply(self, *xs: Value) -> Value:
        return np.array([0.0 if xs[0].terminal is None else xs[0].end])

    def ends(self, trajectory: Trajectory, times: Value) -> Ends:
        return (
            [] if trajectory.terminal is None else trajectory.occurrences[trajectory.terminal][-1:]
        )


class SameSteps(Discrete):
    """Returns zero, and raises unless the steps of a trajectory end where the recorded ones did."""

    name = "steps"

    def __init__(self, nodes: Value) -> None:
        self.nodes = nodes

    def apply(self, *xs: Value) -> Value:
        nodes, slack = xs[0].nodes, 1e-6 * xs[0].duration
        if nodes.shape != self.nodes.shape or np.any(abs(nodes - self.nodes) > slack):
            raise BranchError(
                "The model reads the times of the integrator's steps, and at this point they are "
                "others than the recorded ones. Give t_eval or dense_output, or use tapekit.trace, "
                "which records again."
            )
        return np.float64(0)
