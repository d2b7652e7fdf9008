"""The forward run: SciPy's integrators, and what is kept of their steps."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.types import Mask, Value
from tapekit.ode.methods import Method, method
from tapekit.ode.radau import is_dense
from tapekit.ode.right_side import RightSide, Stage
from tapekit.ode.schedule import Schedule, Stretch
from tapekit.ode.snapshots import Snapshots
from tapekit.ode.sparse_radau import SparseRadau

METHODS = {
    "RK23": ["RK23"],
    "RK45": ["RK45"],
    "DOP853": ["DOP853"],
    "Radau": ["Radau"],
    "BDF": ["Radau"],
    "LSODA": ["DOP853", "Radau"],
}
"""What runs for each of SciPy's names. A second method takes over if the equation proves stiff."""

_STIFFNESS_PERIOD, _POWER_ITERATIONS = 10, 6
_STIFF = 3.5
"""The step size times the spectral radius, where stability holds DOP853 back."""
_WORTH_SWITCHING = 30
"""Steps that remain."""
_LEAP = 9.0
"""A step grows by this much only where the solution hardly changes."""
_WORTH_SWITCHING_AT_REST = 1000.0
"""The time that remains, times the spectral radius."""
_SPARE_BYTES = 2**27
"""Without a limit, explicit stages are kept up to this size. Later ones are computed again."""
_MOST_STAGES, _OBJECT_BYTES = 16, 2000


@dataclass(frozen=True)
class Problem:
    span: tuple[float, float]
    times: Value
    """Of the outputs. None asks for the end of each step."""
    method: str
    options: dict[str, Any]
    """For SciPy's solver."""


class Trajectory:
    """A tape stores it as a value, so it has a shape, a dtype and a size in bytes.

    With a `limit`, it keeps the states of only so many steps, and none of their stages.
    """

    dtype = np.dtype(object)
    shape = (1,)

    def __init__(self, problem: Problem, f: RightSide, y0: Value, limit: int | None) -> None:
        self.problem, self.f = problem, f
        self.rtol = float(np.min(problem.options.get("rtol", 1e-3)))
        self.atol = problem.options.get("atol", 1e-6)
        self.direction = -1.0 if problem.span[1] < problem.span[0] else 1.0
        self.snapshots = Snapshots[Value](limit)
        self.nodes, self.last = [problem.span[0]], y0
        self.methods: list[Method] = []
        self.stretches: list[Stretch] = []
        """Of each step, as `methods` is."""
        self.insides: dict[int, Value] = {}
        """What spares a step from being computed again: its stages, or their states if implicit."""
        self._inside_bytes, self._room = 0, _SPARE_BYTES if limit is None else 0
        self._recent: deque[Stage] = deque(maxlen=_MOST_STAGES)
        self._stage_bytes = f.at(self.nodes[0], y0).nbytes + _OBJECT_BYTES
        self.resting = 0
        """How many steps pass before the solution leaves its start by more than the tolerance."""
        self.free_of_jumps: set[Mask] = set()
        """The active parameters for which that was checked."""
        self.counts = {"nfev": 0, "njev": 0, "nlu": 0}
        self._outputs = [y0[None]] * (1 if problem.times is None else self._passed(self.nodes[0]))
        if y0.size and problem.span[0] != problem.span[1]:
            self._run(y0)
        self.times = np.array(self.nodes) if problem.times is None else problem.times
        self.outputs = np.concatenate([y0[None][:0], *self._outputs]).reshape(
            len(self.times), y0.size
        )
        self._outputs.clear()
        self._recent.clear()

    @property
    def nbytes(self) -> int:
        """With the states and the step that a derivative holds."""
        states = len(self.snapshots.states) + (self.snapshots.limit or 0) + len(self.outputs)
        step = _MOST_STAGES * self._stage_bytes
        return int(states * self.outputs[:1].nbytes + step + self._inside_bytes)

    @cached_property
    def accuracy(self) -> float:
        """The relative one that was asked for, which `atol` may decide."""
        sizes = np.abs(np.vstack([self.snapshots.states[0], self.outputs, self.last])).max(0)
        relative = np.min(self.atol / np.maximum(sizes, np.finfo(float).tiny ** 0.5), initial=1e-3)
        return max(self.rtol, float(relative))

    def _passed(self, t: float) -> int:
        return int(np.count_nonzero(self.direction * (t - self.problem.times) >= 0))

    @property
    def duration(self) -> float:
        return abs(self.nodes[-1] - self.nodes[0])

    def _run(self, y0: Value) -> None:
        """A new solver takes over at each switch in time, and where the method changes."""
        span, options, names = self.problem.span, self.problem.options, METHODS[self.problem.method]
        schedule, chosen = Schedule(self.f, span, self.problem.times), method(names[0])
        solver, size, done = None, options.get("first_step"), len(self._outputs)
        while self.nodes[-1] != span[1]:
            y, (stretch, longest) = self.last, schedule.ahead(self.nodes[-1], self.last)
            if (
                solver is None
                or stretch is not self.stretches[-1]
                or chosen is not self.methods[-1]
            ):
                solver, counts = self._solver(chosen, stretch, size), self.counts
                if chosen.is_implicit and self.methods:
                    # A step may damp what a jump sets off, and yet not follow it in between.
                    longest = min(longest, schedule.to_next_output(solver.t))
            solver.max_step, planned = min(longest, options.get("max_step", np.inf)), solver.h_abs
            self.snapshots.offer(len(self.methods), y)
            self._step(solver, chosen, y)
            self.stretches.append(stretch)
            # A step that a switch cut short says little about the next one.
            done, size = self._output(solver, done), max(planned, solver.h_abs)
            self.counts = {name: count + getattr(solver, name) for name, count in counts.items()}
            if self.resting == len(self.methods) - 1:
                self.resting += bool(
                    np.all(abs(self.last - y0) <= solver.atol + solver.rtol * abs(y0))
                )
            if chosen is not method(names[-1]) and self._is_stiff(solver):
                chosen = method(names[-1])

    def _solver(self, chosen: Method, f: Stretch, size: float | None) -> Any:
        t, y, kind, options = self.nodes[-1], self.last, chosen.solver, dict(self.problem.options)
        self._first = f.at(t, y)
        if not np.isfinite(y).all() or not np.isfinite(self._first.value).all():
            raise SolveError(f"The state or its slope is not finite at t = {t:g}.")
        if chosen.is_implicit:
            kind, form = (
                (kind, "toarray") if is_dense(self._first.jacobian()) else (SparseRadau, "tocsc")
            )
            options["jac"] = lambda t, y: getattr(f.at(t, y).jacobian(), form)()
        if size is not None and (self.methods or f.stop != self.problem.span[1]):
            options["first_step"] = min(size, abs(f.stop - t))
        return kind(partial(self._slope, f), t, y, f.stop, **options)

    def _slope(self, f: Stretch, t: float, y: Value) -> Value:
        stage = f.at(t, y)
        if self._inside_bytes < self._room:
            self._recent.append(stage)
        return stage.value

    def _step(self, solver: Any, chosen: Method, y: Value) -> None:
        with np.errstate(invalid="ignore"):  # DOP853 divides 0 by 0 in the far tail of a pulse.
            message = solver.step()
        if solver.status == "failed":
            raise SolveError(
                f"The integration failed at t = {solver.t:g}: {message} The solution may blow up "
                f"there, or the right-hand side may not be finite."
            )
        if chosen.is_implicit and self._room:
            times = solver.t_old + chosen.c * (solver.t - solver.t_old)
            self.insides[len(self.methods)] = solver.dense_output()(times).T - y
            self._inside_bytes += 3 * y.nbytes
        elif self._inside_bytes < self._room:
            # The last evaluation of a step is at its end, and so is the next one's first stage.
            stages = [self._first, *list(self._recent)[-len(chosen.b) :]]
            self.insides[len(self.methods)], self._first = stages, stages[-1]
            self._inside_bytes += len(chosen.b) * self._stage_bytes
        self.nodes.append(solver.t)
        self.methods.append(chosen)
        self.last = solver.y

    def _output(self, solver: Any, done: int) -> int:
        times = self.problem.times
        if times is None:
            self._outputs.append(solver.y[None])
            return done + 1
        if done == len(times) or self.direction * (solver.t - times[done]) < 0:
            return done
        due = times[done : self._passed(solver.t)]
        is_at_end = due[0] == solver.t
        self._outputs += (
            [solver.y[None]] * len(due) if is_at_end else [solver.dense_output()(due).T]
        )
        return done + len(due)

    def _is_stiff(self, solver: Any) -> bool:
        """At rest the steps grow past the limit of stability, which a derivative has to keep."""
        remaining = abs(self.problem.span[1] - solver.t) / solver.step_size
        is_due = remaining >= _WORTH_SWITCHING and not len(self.methods) % _STIFFNESS_PERIOD
        has_leapt = solver.h_abs >= _LEAP * solver.step_size
        if not (remaining and (is_due or has_leapt)):
            return False
        stage = self.stretches[-1].at(solver.t, solver.y)
        x = np.random.default_rng(0).normal(size=solver.n)
        sizes = []
        for _ in range(_POWER_ITERATIONS):
            with np.errstate(all="ignore"):
                x = solver.step_size * stage.times_jacobian(x)
            sizes.append(np.linalg.norm(x))
        # Two iterations at once, since the largest eigenvalues may be a complex pair.
        least = _STIFF if is_due else max(_STIFF, _WORTH_SWITCHING_AT_REST / remaining)
        return bool(sizes[-1] > least**2 * sizes[-3])
