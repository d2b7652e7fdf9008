"""The forward run: SciPy's integrators, and what is kept of their steps."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tapekit.errors import SolveError
from tapekit.ode.methods import Method, method
from tapekit.ode.radau import is_dense
from tapekit.ode.right_side import RightSide, Stage
from tapekit.ode.snapshots import Snapshots
from tapekit.ode.sparse_radau import SparseRadau
from tapekit.ops.base import Active, Value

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
        self.direction = -1.0 if problem.span[1] < problem.span[0] else 1.0
        self.snapshots = Snapshots[Value](limit)
        self.nodes, self.last = [problem.span[0]], y0
        self.methods: list[Method] = []
        self.insides: dict[int, Value] = {}
        """What spares a step from being computed again: its stages, or their states if implicit."""
        self._inside_bytes, self._room = 0, _SPARE_BYTES if limit is None else 0
        self._recent: deque[Stage] = deque(maxlen=_MOST_STAGES)
        self._stage_bytes = f.at(self.nodes[0], y0).evaluation.nbytes + y0.nbytes + _OBJECT_BYTES
        self.resting = 0
        """How many steps pass before the solution leaves its start by more than the tolerance."""
        self.free_of_jumps: set[Active] = set()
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
        atol = self.problem.options.get("atol", 1e-6)
        sizes = np.abs(np.vstack([self.snapshots.states[0], self.outputs, self.last])).max(0)
        relative = np.min(atol / np.maximum(sizes, np.finfo(float).tiny ** 0.5), initial=1e-3)
        return max(self.rtol, float(relative))

    def _passed(self, t: float) -> int:
        return int(np.count_nonzero(self.direction * (t - self.problem.times) >= 0))

    def _run(self, y0: Value) -> None:
        options, y, done = dict(self.problem.options), y0, len(self._outputs)
        names = METHODS[self.problem.method]
        for name in names:
            solver = self._solver(method(name), y, options)
            while solver.status == "running":
                self.snapshots.offer(len(self.methods), y)
                self._step(solver, method(name), y)
                y, done = solver.y, self._output(solver, done)
                if self.resting == len(self.methods) - 1:
                    self.resting += bool(np.all(abs(y - y0) <= solver.atol + solver.rtol * abs(y0)))
                if name != names[-1] and self._is_stiff(solver):
                    break
            for counter in self.counts:
                self.counts[counter] += getattr(solver, counter)
            if solver.status == "finished":
                return
            options["first_step"] = solver.step_size

    def _solver(self, chosen: Method, y: Value, options: dict[str, Any]) -> Any:
        f, t = self.f, self.nodes[-1]
        if not np.isfinite(y).all() or not np.isfinite(f.at(t, y).value).all():
            raise SolveError(f"The state or its slope is not finite at t = {t:g}.")
        kind = chosen.solver
        if chosen.is_implicit:
            dense = is_dense(f.at(t, y).jacobian())
            kind, form = (kind, "toarray") if dense else (SparseRadau, "tocsc")
            options = {**options, "jac": lambda t, y: getattr(f.at(t, y).jacobian(), form)()}
        solver = kind(self._slope, t, y, self.problem.span[1], **options)
        self._first = f.at(t, y)
        return solver

    def _slope(self, t: float, y: Value) -> Value:
        stage = self.f.at(t, y)
        if self._inside_bytes < self._room:
            self._recent.append(stage)
        return stage.value

    def _step(self, solver: Any, chosen: Method, y: Value) -> None:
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
        remaining = abs(self.problem.span[1] - solver.t) / solver.step_size
        if len(self.methods) % _STIFFNESS_PERIOD or remaining < _WORTH_SWITCHING:
            return False
        stage, x = self.f.at(solver.t, solver.y), np.random.default_rng(0).normal(size=solver.n)
        sizes = []
        for _ in range(_POWER_ITERATIONS):
            x = solver.step_size * stage.push(x, None)
            sizes.append(np.linalg.norm(x))
        # Two iterations at once, since the largest eigenvalues may be a complex pair.
        return bool(sizes[-1] > _STIFF**2 * sizes[-3])
