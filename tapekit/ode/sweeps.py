"""The derivatives of a trajectory, as equations of their own.

Tangents go forward beside the solution, and cotangents go back along it, each with steps that hold
its own error. Between the segments, and at outputs whose times move, stand the maps of `shifts.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.builder import mask_of
from tapekit.ir.types import Mask, Shape, Value, Values, make_spec
from tapekit.ode.history import History, Leg, failure
from tapekit.ode.integrator import Integrator, System
from tapekit.ode.maps import FIRST, PARAMETERS, Map, Maps
from tapekit.ode.methods import METHODS, method
from tapekit.ode.programs import Request, pieces
from tapekit.ode.scales import Scales
from tapekit.ode.smooth import can_move
from tapekit.ode.stepping import DONE, FAILED, STIFF
from tapekit.ode.trajectory import Trajectory

Ends: TypeAlias = Any
"""An array of the times at which the state is wanted, or a list of the events whose times are."""

_STEPS_AT_A_TIME, _SPARE_STEPS, _MOST_REFINEMENT = 2000, 300_000, 100
_CROWDED = 4
"""With so many outputs in each step, an adjoint's steps are too short for a high order to pay."""
_LARGE, _ROOM_FOR_KERNELS = 1000, 64
"""The buffers of kernels take so many states of a budget, for each direction."""
_JUMP = 1e-5
"""Relative to the slope that would take an entry to its largest size within the run."""


class Sweep:
    """One derivative, of the state at some times or of the times of some events.

    Each of `directions` has a tangent for each operand: the first state, the span, the times and
    the parameters. It goes back if any of these is `active`.
    """

    def __init__(
        self,
        trajectory: Trajectory,
        ends: Ends,
        directions: Sequence[Values],
        active: Mask,
        batch: Shape,
    ) -> None:
        self.directions, self.active, self.ends = directions, active, ends
        masks = [*map(mask_of, directions), *[active] * bool(active)]
        varying = tuple(map(any, zip(*masks)))
        self.trajectory, is_rough = trajectory.resolved(len(masks), varying[PARAMETERS:])
        self._refuse_unresolved_jumps(varying[PARAMETERS:])
        self.maps = Maps(self.trajectory, directions, active, batch, varying)
        self.request = request = Request(((),) * len(directions), None, batch)
        self.scales = Scales(self.trajectory, directions, request, is_rough)
        spec = make_spec(trajectory.y0.shape, trajectory.y0.dtype)
        self._states = pieces([spec] * len(request.state_batches), request.state_batches)
        self._seeds = pieces([spec] * len(request.batches), request.batches)

    def _refuse_unresolved_jumps(self, varying: Mask) -> None:
        trajectory = self.trajectory
        for regime, jumps, t in trajectory.unresolved_jumps:
            is_large = jumps * trajectory.duration > _JUMP * Scales.sizes_of(trajectory)
            if is_large.any() and can_move(regime.form.steep_reads, varying[regime.own]):
                raise SolveError(
                    f"The right-hand side jumps near t = {t:.6g} without a switch, as "
                    f"v / np.linalg.norm(v) does, or is too steep there to resolve. Write a jump "
                    f"with np.where or np.sign, or make it wider."
                )

    def _plan(self, wanted: Value) -> None:
        """Make the maps of the `wanted` ends, and find the times at which the state is read."""
        maps, trajectory = self.maps, self.trajectory
        is_events = isinstance(self.ends, list)
        times = np.array([each.t for each in self.ends]) if is_events else self.ends
        moves = wanted & (is_events or maps.moving_times(len(wanted)))
        self._plain, self._times_of_ends = np.flatnonzero(wanted & ~moves), times
        indices = np.flatnonzero(moves).tolist()
        made = (
            [maps.of_event(self.ends[k]) for k in indices]
            if is_events
            else maps.of_outputs(times, indices)
        )
        self._outputs = {k: each for k, each in zip(indices, made) if each}
        latest = (trajectory.direction * times[wanted]).max(initial=-np.inf)
        self._jumps = [
            maps.of_crossing(segment.crossing)
            if trajectory.direction * segment.stop < latest
            else []
            for segment in trajectory.segments
        ]
        every = [*self._outputs.values(), *[each for own in self._jumps for each in own]]
        sampled = {t for each in every if len(each.times) > 1 for t in each.times.tolist()}
        self._stops = np.sort(trajectory.direction * np.array([*sampled]))
        read = trajectory.direction * np.concatenate([[], *[each.times for each in every]])
        self._ahead = np.unique(np.concatenate([trajectory.direction * times[self._plain], read]))
        self._kept = np.sort(read) if self.active else self._ahead
        """Where the sweep forward keeps the state. All three rise, whichever way time goes."""
        self._first = maps.of_start()

    def _index(self, times: Value) -> Value:
        return self._ahead.searchsorted(self.trajectory.direction * times)

    @cached_property
    def _system(self) -> System:
        trajectory, limit = self.trajectory, self.trajectory.limit or np.inf
        is_tight = trajectory.y0.size > _LARGE and limit < _ROOM_FOR_KERNELS * len(self.directions)
        return replace(
            trajectory.system,
            is_native=trajectory.is_native and not is_tight,
            tolerance=self.scales.forward,
            tangents=[ts[PARAMETERS:] for ts in self.directions],
            batch=self.request.state_batches[-1],
            mesh=self.trajectory.nodes,
            newton=1e-4 if len(self._stops) else 0.03,
        )

    def _first_jet(self) -> list[Value]:
        jet = [np.zeros(piece.shape) for piece in self._states]
        jet[0][:] = self.trajectory.y0
        for k, ts in enumerate(self.directions):
            jet[1 << k][...] = 0 if ts[FIRST] is None else ts[FIRST]
        return jet

    def _read(self, each: Map, history: History | None) -> list[Value]:
        """The jet of the state, as a map takes it."""
        if history is None:
            return [each.y]
        rows = history.samples[self._kept.searchsorted(self.trajectory.direction * each.times)]
        jet = [np.stack([piece.of(row) for row in rows], -2) for piece in self._states]
        jet[0][0] = each.y
        return jet

    # Forward

    def _forward(self) -> History:
        trajectory, direction, jet = self.trajectory, self.trajectory.direction, self._first_jet()
        x = _flat(self._first.forward(jet) if self._first else jet)
        # With each further direction, a step's own values take more of the budget.
        width = x.size // trajectory.y0.size * (len(self.directions) or 1)
        limit = trajectory.limit and max(2, trajectory.limit // width)
        if not self.active:
            limit = min(limit or 2**30, max(2, 2**23 // x.nbytes))
        history = History(trajectory.start, x, direction, limit, direction * self._kept)
        chosen, h, has_jumped = method(METHODS[trajectory.problem.method][0]), 0.0, False
        for k, segment in enumerate(trajectory.segments):
            start, stop = direction * segment.start, min(direction * segment.stop, self._ahead[-1])
            if stop <= start:
                break
            leg, width = trajectory.step_at(segment.start, is_before=False)
            integrator = self._system.entering(segment.regime)
            integrator.start(segment.start, x, min(h or width, 4 * width), _stiffer(chosen, leg))
            inside = self._stops[(self._stops > start) & (self._stops < stop)]
            integrator.aim(direction * np.append(inside, stop))
            history.finish(integrator, k, has_jumped, self._most_steps)
            x, h, chosen, has_jumped = history.last, integrator.run.h, integrator.method, False
            for each in self._jumps[k]:
                jet = self._read(each, history)
                for piece, own in zip(self._states, jet):
                    own[..., 0, :] = piece.of(x)
                jet[0][0] = each.y
                each.jet = jet
                x, has_jumped = _flat(each.forward(jet)), True
        self._system.integrators.clear()
        return history

    @property
    def _most_steps(self) -> int:
        return _SPARE_STEPS + _MOST_REFINEMENT * (len(self.trajectory.nodes) + len(self._ahead))

    def tangent(self) -> Value:
        """Along all directions."""
        count, last = len(self.ends), self._states[-1]
        self._plan(np.ones(count, bool))
        shape = () if isinstance(self.ends, list) else self.trajectory.y0.shape
        found = np.zeros((count, *self.request.batch, *shape))
        if len(self._ahead):
            history = self._forward()
            if len(self._plain):
                rows = history.samples[self._index(self._times_of_ends[self._plain]), last.place]
                found[self._plain] = rows.reshape(-1, *last.shape)
            for k, each in self._outputs.items():
                found[k] = each.forward(self._read(each, history))[-1]
        return np.moveaxis(found, 0, len(self.request.batch))

    # Backward

    def cotangent(self, seeds: Values) -> dict[int, Value]:
        """The last component of those of the operands, from the jet of that of the ends."""
        seeds = [np.moveaxis(g, len(batch), 0) for g, batch in zip(seeds, self.request.batches)]
        rows = [g.reshape(len(g), prod(g.shape[1:])) for g in seeds]
        self._plan(reduce(np.logical_or, [g.any(1) for g in rows]))
        if not len(self._ahead):
            return {}
        history = self._forward() if self.directions or len(self._stops) else None
        self._impulses = np.zeros((len(self._ahead), self._seeds[-1].place.stop))
        indices = self._index(self._times_of_ends[self._plain])
        for piece, g in zip(self._seeds, rows) if len(indices) else ():
            np.add.at(self._impulses[:, piece.place], indices, g[self._plain])
        for k, each in self._outputs.items():
            self._add_impulses(
                each, each.backward(self._read(each, history), [g[k] for g in seeds])
            )
        x = self._backward(history)
        jet = [piece.of(x) for piece in self._seeds]
        self.maps.add(
            FIRST, (self._first.backward(self._first_jet(), jet) if self._first else jet)[-1]
        )
        return self.maps.totals

    def _add_impulses(self, each: Map, jet: Values, first: int = 0) -> None:
        """Add the cotangents of what a map has read, from its `first` row on."""
        for row, index in list(enumerate(self._index(each.times)))[first:]:
            self._impulses[index] += _flat([x[..., row, :] for x in each.by_rows(jet)])

    def _backward(self, history: History | None) -> Value:
        trajectory, direction = self.trajectory, self.trajectory.direction
        own = (
            (trajectory.history, trajectory.system) if history is None else (history, self._system)
        )
        peaks = abs(self._impulses).max(0)
        system = replace(
            self._system,
            tolerance=partial(self.scales.backward, [piece.of(peaks) for piece in self._seeds]),
            batch=self.request.batch,
            wanted=self.active[PARAMETERS:],
            mesh=(trajectory.nodes if history is None else history.nodes)[::-1],
        )
        x, h, segment, t = np.zeros(self._impulses.shape[1]), 0.0, None, direction * self._ahead[-1]
        chosen = method(METHODS[trajectory.problem.method][0])
        if chosen.name == "DOP853" and len(self._ahead) > _CROWDED * len(system.mesh):
            chosen = method("RK45")
        self._steps_left = self._most_steps
        for leg in own[0].backwards(own[1], t):
            if direction * (t - leg.nodes[0]) <= 0:
                continue
            if leg.segment != segment:
                x = x if segment is None else self._across(self._jumps[leg.segment], x)
                integrator, segment = system.entering(leg.regime), leg.segment
                width = abs(leg.widths[-2:]).max()
                integrator.start(t, x, h or width, _stiffer(chosen, leg))
            integrator.use(_stiffer(integrator.method, leg))
            self._integrate_back(integrator, leg)
            if history is not None:  # It is this sweep's own.
                leg.rows = None
            x, h, t = integrator.run.x[: len(x)], integrator.run.h, integrator.run.t
            chosen = integrator.method
        for integrator in system.integrators.values():
            values = [trajectory.f.parameters[k] for k in integrator.wanted]
            specs = [make_spec(value.shape, value.dtype) for value in values]
            for k, piece in zip(integrator.wanted, pieces(specs, [system.batch] * len(specs))):
                self.maps.add(PARAMETERS + k, piece.of(integrator.run.x[len(x) :]))
        return x + self._impulses[0] * (self._ahead[0] == direction * trajectory.start)

    def _across(self, jumps: list[Map], x: Value) -> Value:
        for each in reversed(jumps):
            jet = each.backward(each.jet or [each.y], [piece.of(x) for piece in self._seeds])
            self._add_impulses(each, jet, 1)
            x = _flat([own[..., 0, :] for own in each.by_rows(jet)])
        return x

    def _integrate_back(self, integrator: Integrator, leg: Leg) -> None:
        """To the start of `leg`, through the impulses after that."""
        run, direction = integrator.run, self.trajectory.direction
        first, last = self._ahead.searchsorted(
            [direction * leg.nodes[0], direction * run.t], "right"
        )
        if last > first and self._ahead[last - 1] == direction * run.t:
            last -= 1
            run.add_impulse(self._impulses[last])
        due = first + np.flatnonzero(self._impulses[first:last].any(1))[::-1]
        impulses = np.concatenate([self._impulses[due], np.zeros((1, run.read))])
        integrator.aim(np.append(direction * self._ahead[due], leg.nodes[0]), impulses)
        run.equation.follow(leg.nodes, leg.widths, leg.rows, leg.method.powers)
        while True:
            run.count, run.allowed = 0, _STEPS_AT_A_TIME
            status = integrator.advance()
            self._steps_left -= run.count
            if status == FAILED or self._steps_left < 0:
                raise failure(integrator)
            if status == DONE:
                run.equation.rows = run.impulses = None
                return
            if status == STIFF:
                integrator.use(integrator.stiff_method)


def _stiffer(chosen: Any, leg: Leg) -> Any:
    return leg.method if leg.method.is_implicit else chosen


def _flat(jet: Values) -> Value:
    return np.concatenate(jet, axis=None)
