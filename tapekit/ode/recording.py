"""Records an integration, and what a program reads from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyadjoint

from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.capture import capture
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import Node, data_of, record
from tapekit.context import THREAD
from tapekit.errors import InputError
from tapekit.ir.op import Op
from tapekit.ir.types import Value
from tapekit.ode.ops import EndTime, EventTimes, Integrate, Solution, check_times, most_states
from tapekit.ode.problem import Problem
from tapekit.ode.right_side import Branch, RightSide
from tapekit.ode.slivers import PATH_GUARDS, has_suspect_path
from tapekit.ode.trajectory import Trajectory
from tapekit.ops.discrete import Query
from tapekit.tape.working import recorder_of, working_tape

OfState = Callable[[Any, Any], Any]


def status(trajectory: Trajectory) -> int:
    return int(trajectory.terminal is not None)


STATUS = Query(status)


class Integration:
    """Runs and records one integration from `y0` over `span`, with outputs at `times`.

    All three are lifted. A complex state is integrated as its real and imaginary parts.
    """

    def __init__(
        self,
        function: OfState,
        events: Sequence[OfState],
        y0: Any,
        span: Any,
        times: Any,
        problem: Problem,
    ) -> None:
        self._is_complex, self.span, self.times = y0.dtype.kind == "c", span, times
        self._function, self._events = function, events
        y0 = y0.astype(complex if self._is_complex else float)
        if self._is_complex:
            y0 = _parts(y0)
            rtol, atol = (
                np.repeat(x, 2) if np.ndim(x) else x for x in (problem.rtol, problem.atol)
            )
            problem = replace(problem, rtol=rtol, atol=atol, is_complex=True)
        self._y0, self._parameters = y0, list[Array]()
        self.trajectory, op = self._run(problem)
        del self._function, self._events
        operands = [y0, span, times, *self._parameters]
        self.is_taped = any(map(is_taped, operands))
        self.node = Node(operands).result(op, self.trajectory) if self.is_taped else None
        if self.is_taped and has_suspect_path(op.branches):
            record(PATH_GUARDS, *operands, self.node)

    def _run(self, problem: Problem) -> tuple[Trajectory, Integrate]:
        operands = [np.array(data_of(x)) for x in (self._y0, self.span, self.times)]
        check_times(problem, *operands[1:])
        branches, values, tape = list[Branch](), list[Value](), working_tape()
        store = recorder_of(tape).homes[-1].recorder().store  # type: ignore[union-attr]
        context = THREAD.context
        recording = context._annotation_enabled

        def discover(t: float, y: Value) -> None:
            paused, context._annotation_enabled = context._annotation_enabled, recording
            try:
                recorded, closed_over = capture(
                    self._outputs, [np.float64(t), y], "the right-hand side"
                )
            finally:
                context._annotation_enabled = paused
            branches.append(Branch(recorded, slice(len(values), len(values) + len(closed_over))))
            self._parameters.extend(closed_over)
            values.extend(map(data_of, closed_over))

        discover(operands[1][0], operands[0])
        f = RightSide(branches, values, discover)
        with pyadjoint.stop_annotating():  # A user's primitive must record nothing.
            trajectory = Trajectory(problem, f, operands, most_states(store, operands[0]))
        f.discover = None
        return trajectory, Integrate(problem, branches, store)

    def _outputs(self, t: Any, state: Any) -> list[Any]:
        y = self._joined(state)
        # Each function gets a copy, since it may write into its argument.
        events = [_checked_event(event(t, y.copy())) for event in self._events]
        slope = _checked(self._function(t, y), y)
        return [_parts(slope) if self._is_complex else slope, *events]

    def _joined(self, parts: Any) -> Any:
        return parts[..., ::2] + 1j * parts[..., 1::2] if self._is_complex else parts

    def read(self, op: Op, *operands: Any) -> Any:
        """`op` of the trajectory and the lifted operands."""
        if self.node is None:
            return op.apply(self.trajectory, *map(data_of, operands))
        return record(op, self.node, *operands)

    def _reading(self, op: Op, times: Any) -> Any:
        return self.read(op, self._y0, self.span, times, *self._parameters)

    def at(self, times: Any, is_whole: bool = False) -> Any:
        """A row for each of the lifted `times`."""
        return self._joined(self._reading(Solution(is_whole), times))

    def event_times(self, event: int) -> Any:
        count = len(self.trajectory.occurrences[event])
        return self._reading(EventTimes(event, count), np.empty(0)) if count else np.empty(0)

    def end(self) -> Any:
        """The last time, in a vector."""
        if all(event.terminal == np.inf for event in self.trajectory.problem.events):
            return self.span[1:]
        return np.where(self.read(STATUS), self._reading(EndTime(), np.empty(0)), self.span[1:])


def _parts(y: Any) -> Any:
    return np.ravel(np.stack([np.real(y), np.imag(y)], -1))


def _checked(slope: Any, y: Any) -> Any:
    if slope is None:
        raise InputError("The right-hand side returned None. Return the derivative of the state.")
    slope = lift(slope)
    if slope.dtype.kind == "c" and y.dtype.kind != "c":
        raise InputError("The right-hand side is complex, and y0 is real. Pass y0 + 0j.")
    if slope.size != y.size:
        raise InputError(f"The right-hand side has shape {slope.shape}, and y0 has {y.shape}.")
    slope = slope if slope.shape == y.shape else np.reshape(slope, y.shape)
    return slope if slope.dtype == y.dtype else slope.astype(y.dtype)


def _checked_event(value: Any) -> Any:
    if value is None or (value := lift(value)).size != 1 or value.dtype.kind == "c":
        raise InputError("The function of an event must return one real number.")
    value = np.reshape(value, ()) if value.shape else value
    return value if value.dtype == float else value.astype(float)
