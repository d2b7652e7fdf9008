"""Sets a `Stepper` up for a solution or a derivative, and runs it as Python or machine code."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import compress
from math import prod
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from tapekit.ir.builder import mask_of
from tapekit.ir.function import Function
from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ode.explicit import Explicit
from tapekit.ode.methods import METHODS, Method, method
from tapekit.ode.monitor import StepMonitor
from tapekit.ode.problem import Problem
from tapekit.ode.programs import Fallback, Interpreted, Request
from tapekit.ode.radau import Radau, modes
from tapekit.ode.right_side import Regime
from tapekit.ode.smooth import STATE, Smooth
from tapekit.ode.stage_solvers import SMALL, Factors, Inverses
from tapekit.ode.stepping import EPSILON, FAILED, Stepper, Tolerance
from tapekit.ops.base import Matrix

_THREADED = 1000
_NEAR, _FAR = 2, 7
"""The halves of earlier steps that a derivative's step may cover, with features and without."""


_thread_pools = cache(ThreadpoolController)


def _blas_threads(size: int, form: Smooth) -> AbstractContextManager[Any]:
    """BLAS would wake its threads for each sum of a few vectors, which costs more than it gains.
    And NumPy and SciPy each bring a pool. Called in turn, each waits for the other's."""
    if size < _THREADED or form.has_dense_products:
        return nullcontext()
    return _thread_pools().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]


class Forward:
    """The equation of the solution and its tangents."""

    def __init__(self, program: Any) -> None:
        self.program = program

    def slope(self, t: Any, x: Value, out: Value) -> None:
        self.program(t, x, x, out)

    def state(self, t: Any, x: Value) -> Value:
        return x


class Backward(Forward):
    """The equation of the cotangents. It reads the state from the polynomials of a forward run."""

    varying = "step", "last"

    def follow(self, nodes: Value, widths: Value, rows: Value, powers: Value) -> None:
        self.nodes, self.widths, self.rows, self.powers = nodes, widths, rows, powers
        self.step = self.last = len(widths) - 1

    def slope(self, t: Any, x: Value, out: Value) -> None:
        self.program(t, self.state(t, x), x, out)

    def state(self, t: Any, x: Value) -> Value:
        step, nodes, widths = self.step, self.nodes, self.widths
        while step > 0 and (t - nodes[step]) * widths[step] < 0:
            step -= 1
        while step < self.last and (t - nodes[step + 1]) * widths[step] > 0:
            step += 1
        self.step = step
        # Just past the start, since a root of a state that starts at zero has no slope there.
        return max((t - nodes[step]) / widths[step], 1e-24) ** self.powers @ self.rows[step]


@dataclass
class System:
    """The equation of one run, with an integrator for each branch that the run meets.

    Each of `tangents` is one direction, with an entry for each parameter. With a mask of `wanted`
    parameters it is an adjoint equation. `tolerance` makes the `Tolerance` from the wanted
    parameters of a branch. With a `mesh`, it follows the steps of an earlier run.
    """

    problem: Problem
    count: int
    direction: float
    is_native: bool
    tolerance: Callable[[Values], Tolerance]
    tangents: Sequence[Values] = ()
    batch: Shape = ()
    wanted: Mask | None = None
    mesh: Value = None
    newton: float = 0.03
    """The error that an implicit step's iteration may leave, relative to the tolerance."""
    room: int = 0
    """Bytes for factors that may serve again."""
    integrators: dict[Smooth, Integrator] = field(default_factory=dict, init=False)

    @cached_property
    def half_steps(self) -> Value:
        nodes = np.repeat(self.mesh, 2)
        beyond = np.inf * self.direction * (1 if self.wanted is None else -1)
        return np.append((nodes[:-1] + nodes[1:]) / 2, [beyond] * (1 + _FAR))

    def entering(self, regime: Regime) -> Integrator:
        if regime.form not in self.integrators:
            self.integrators[regime.form] = Integrator(self, regime)
        integrator = self.integrators[regime.form]
        integrator.enter(regime)
        return integrator


class Integrator:
    """Integrates one branch.

    Where its programs fail, it uses a `Fallback` until the next `enter`.
    """

    def __init__(self, system: System, regime: Regime) -> None:
        self.problem, self.count, self.form = system.problem, system.count, regime.form
        self._tangents, self._goes_back = system.tangents, system.wanted is not None
        wanted = None if system.wanted is None else tuple(regime.padded(system.wanted, False))
        moving = tuple([mask_of(regime.padded(ts)) for ts in system.tangents])
        self.request = request = Request(moving, wanted, system.batch)
        self._is_native = system.is_native and (request.can_unroll or not system.batch)
        self._newton, self._room = system.newton, system.room
        self.wanted = list(compress(range(regime.own.start, regime.own.stop), wanted or ()))
        """The parameters whose cotangents follow those of the state."""
        tolerance = system.tolerance(list(compress(regime.fixed, wanted or ())))
        read = system.count * sum(map(prod, request.batches))
        self.run = run = Stepper(tolerance, read, not self._goes_back, system.mesh is not None)
        run.gain, run.max_step = system.direction, self.problem.max_step
        run.direction = -system.direction if self._goes_back else system.direction
        self._programs: list[Any] = []
        self._slope = self._program(self.form.slope, request)
        run.equation = (Backward if self._goes_back else Forward)(self._slope)
        if run.follows:
            run.reach = _NEAR if any(self.form.counts) or self.form.loose else _FAR
            run.mesh = system.half_steps
        elif any(self.form.counts):
            run.monitor = StepMonitor(
                self._program(self.form.watch, Request()), self.form.counts, read
            )
        self._schemes: dict[Hashable, Any] = {}
        self._runs: dict[Hashable, Callable[[], None]] = {}
        self._values: list[Values] = []

    def _program(self, function: Function, request: Request) -> Any:
        kind: Any = Interpreted
        if self._is_native:
            from tapekit.ode import native

            kind = Interpreted if native.obstacle(function) else native.Native
        self._programs.append(program := kind(function, request))
        return program

    def enter(self, regime: Regime) -> None:
        self.reload(regime)
        self.run.equation.program, self.uses_fallback = self._slope, False
        if len(self._tangents) + self._goes_back > 1 and regime.is_at_a_kink:
            self._fall_back(None)

    def reload(self, regime: Regime) -> None:
        self.regime, self._values = regime, [regime.fixed, *map(regime.padded, self._tangents)]
        for program in self._programs:
            program.load(self._values)

    def _fall_back(self, fast: Any) -> None:
        self.uses_fallback, self.run.knows_slope = True, False
        self.run.equation.program = Fallback(self.form.closure, self.request, fast)
        self.run.equation.program.load(self._values)

    def start(self, t: float, x: Value, h: float, chosen: Method) -> None:
        """Restarts at the time `t`, after a change of the equation or of the state."""
        run = self.run
        run.t, run.h, run.x[: len(x)] = float(t), float(h), x
        run.knows_slope = run.was_rejected = False
        self.use(chosen)
        run.scheme.forget()
        if run.monitor is not None:
            run.monitor.start(t, run.x)

    def aim(self, stops: Value, impulses: Value = None) -> None:
        """Sets the times at which to stop, and what is added to the state at each."""
        run = self.run
        run.stops, run.impulses, run.stop, run.last_stop = stops, impulses, 0, len(stops) - 1
        if run.follows:
            run.node = int((run.direction * run.mesh).searchsorted(run.direction * run.t))

    def use(self, chosen: Method) -> None:
        self.method, key = chosen, (chosen, chosen.is_implicit and self.uses_fallback)
        if key not in self._schemes:
            self._schemes[key] = self._scheme(chosen)
        if self.run.scheme is not self._schemes[key]:
            self.run.scheme = self._schemes[key]
            self.run.scheme.forget()

    @property
    def stiff_method(self) -> Method:
        return method(METHODS[self.problem.method][-1])

    def _scheme(self, chosen: Method) -> Any:
        run, n = self.run, self.count
        if not chosen.is_implicit:
            return Explicit(chosen, run.tolerance.size, self.stiff_method.is_implicit)
        solver: Any = Factors(self._jacobian, n, modes(chosen)[3], self._goes_back, self._room)
        if n <= SMALL and not self.uses_fallback:
            still = (False,) * len(self.regime.fixed)
            tangent = self._program(self.form.slope, Request((still,)))
            tangent.load(self._values)
            solver = Inverses(tangent, n, run.read // n, modes(chosen)[3], self._goes_back)
            solver.is_native = self._is_all_native
        lag = len(self._tangents) + self._goes_back
        return Radau(chosen, run, solver, lag, self._newton)

    def _jacobian(self, t: float, y: Value) -> Matrix:
        point = self.form.closure.at([np.float64(t), y, *self.regime.parameters])
        return point.jacobian(STATE)

    @cached_property
    def _is_all_native(self) -> bool:
        return not any(isinstance(program, Interpreted) for program in self._programs)

    def first_step(self) -> float:
        """Hairer's guess, from the slope here and after a short step of Euler's."""
        run, tolerance = self.run, self.run.tolerance
        interval, other = abs(run.stops[-1] - run.t), np.empty_like(run.slope)
        run.evaluate(run.t, run.x, run.slope)
        tolerance.rescale(run.x, run.x)
        size, rate = tolerance.norm(run.x), tolerance.norm(run.slope)
        if not np.isfinite(rate):
            return min(1e-6, interval)
        run.knows_slope = True
        trial = min(1e-6 if min(size, rate) < 1e-5 else 0.01 * size / rate, interval)
        run.evaluate(
            run.t + trial * run.direction, run.x + trial * run.direction * run.slope, other
        )
        rate = max(rate, tolerance.norm(other - run.slope) / trial)
        h = max(1e-6, trial / 1000) if rate <= 1e-15 else (0.01 / rate) ** (1 / self.method.order)
        return float(min(100 * trial, h or trial, interval, run.max_step))

    def advance(self) -> int:
        """Runs the stepper until it pauses, and returns its status."""
        run, planned = self.run, self.run.h
        self._advance()
        if run.status == FAILED and not self.uses_fallback:
            self._fall_back(self._slope)
            self.use(self.method)
            run.h = max(min(planned, abs(run.t - run.origin) * 1e-6), 1e3 * EPSILON * abs(run.t))
            run.h = run.h or planned
            self._advance()
        return run.status

    def _advance(self) -> None:
        run, solver = self.run, getattr(self.run.scheme, "solver", None)
        if self.uses_fallback or not self._is_all_native or isinstance(solver, Factors):
            with _blas_threads(run.tolerance.size, self.form):
                return run.advance()
        from tapekit.ode.native import native_advance

        degree = self._goes_back and len(run.equation.powers)
        if (self.method, degree) not in self._runs:
            methods, shapes = (
                (self.method, self.stiff_method),
                (self.count, run.tolerance.blocks, run.tolerance.is_complex),
            )
            key = methods, shapes, degree, run.follows, len(self._tangents), self.form.counts
            self._runs[self.method, degree] = native_advance(run, self._programs, key)
        return self._runs[self.method, degree]()

    @property
    def counts(self) -> tuple[int, int, int]:
        """The numbers of evaluations, Jacobians and factorisations."""
        implicit = [scheme for scheme in self._schemes.values() if isinstance(scheme, Radau)]
        jacobians = sum(scheme.jacobians for scheme in implicit)
        return self.run.evaluations, jacobians, sum(scheme.solver.count for scheme in implicit)
