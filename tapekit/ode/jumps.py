"""Looks for a jump of the right-hand side, or of its slope, whose time depends on the controls.

Moving a jump changes the solution at first order, moving a kink at second, and so on. No
derivative of a step sees that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.builder import mask_of
from tapekit.ir.types import Mask, Value, Values
from tapekit.ode.right_side import Stage
from tapekit.ode.schedule import Stretch
from tapekit.ode.steps import Derivatives, Jet
from tapekit.ode.switches import Switches
from tapekit.ode.trajectory import Trajectory

_BISECTIONS = 30
_JUMP = 1e-5
"""Beside the right-hand side itself."""
_KINK = 1e-3
"""Beside the rate at which the tangent would reach its largest size within the whole interval."""
_REMEDY = (
    "Smooth the switch, as with np.tanh. To ignore it, write it with np.where, and put "
    "tapekit.stop_gradient around what that compares."
)


class _Point(NamedTuple):
    t: float
    y: Value


class _Crossings:
    """Follows a solution from step to step, and finds where it crosses the switches of a branch.

    Upwinding switches in every step, without a jump. So of each switch only the crossings 1, 2, 4,
    8 and so on are looked into.
    """

    def __init__(self, switches: Switches, parameters: Values, start: _Point) -> None:
        self.switches, self.parameters, self.start = switches, parameters, start
        self._last, self._sides = start, switches.sides(self._inputs(start))
        self._counts = [0] * len(switches)

    def _inputs(self, point: _Point) -> Values:
        return [np.float64(point.t), point.y, *self.parameters]

    def up_to(self, end: _Point, stretch: Stretch) -> Iterator[tuple[float, Stage, Stage]]:
        """For crossings in the next step: the time of each, and `f` just before and just after."""
        start, old = self._last, self._sides
        self._last, self._sides = end, self.switches.sides(self._inputs(end))
        for index, side in enumerate(old):
            if side == self._sides[index]:
                continue
            self._counts[index] += 1
            if self._counts[index].bit_count() == 1:
                before, after = self._bisected(index, side, start, end)
                # A first state may well lie on a switch, and then only leaves it.
                if start is not self.start or (before.t - start.t) / (end.t - start.t) > 0.01:
                    # What the state crosses at a switch in time is not to blame for that jump.
                    f = stretch if self.switches.read_state[index] else stretch.f
                    yield before.t, f.at(*before), f.at(*after)

    def _bisected(
        self, index: int, side: int, before: _Point, after: _Point
    ) -> tuple[_Point, _Point]:
        for _ in range(_BISECTIONS):
            middle = _Point((before.t + after.t) / 2, (before.y + after.y) / 2)
            is_before = self.switches.side(index, self._inputs(middle)) == side
            before, after = (middle, after) if is_before else (before, middle)
        return before, after


def _watching(trajectory: Trajectory, varying: Mask, with_kinks: bool) -> list[_Crossings]:
    f, found = trajectory.f, []
    for function, own in f.branches:
        key = (False, True, *varying[own]), with_kinks
        if switches := function.store.planned((Switches, *key), partial(Switches, function, *key)):
            start = _Point(trajectory.nodes[0], trajectory.snapshots.states[0])
            found.append(_Crossings(switches, f.parameters[own], start))
    return found


def refuse_jumps(trajectory: Trajectory, varying: Mask, states: Iterable[Value]) -> None:
    """`states` are those at the ends of the steps. They are read only if there is a switch."""
    if varying in trajectory.free_of_jumps or not trajectory.methods:
        return
    watched = _watching(trajectory, varying, with_kinks=False)
    start = _Point(trajectory.nodes[0], trajectory.snapshots.states[0])
    ends = map(_Point, trajectory.nodes[1:], states)
    for f, end in zip(trajectory.stretches, ends) if watched else ():
        for t, before, after in (each for crossings in watched for each in crossings.up_to(end, f)):
            size = abs(f.at(*start).value) + abs(f.at(*end).value)
            jump = abs(after.value - before.value)
            if np.any(jump > _JUMP * (size + 1e-3 * size.max())):
                raise SolveError(
                    f"The right-hand side jumps near t = {t:.4g}, at a time that depends on "
                    f"the controls, and the derivative would miss that. {_REMEDY}"
                )
        start = end
    trajectory.free_of_jumps.add(varying)


class KinkSearch:
    """For a derivative whose order is one more than that of these `components` of a jet.

    It misses the shift of a switch at which one of those components of the slope jumps.
    """

    def __init__(self, trajectory: Trajectory, derivatives: Derivatives, components: int) -> None:
        self.trajectory, self.derivatives, self._components = trajectory, derivatives, components
        directions = derivatives.directions[: components.bit_length() - 1]
        varying = tuple(map(any, zip(*map(mask_of, directions))))
        is_needed = trajectory.methods and directions
        self._watched = _watching(trajectory, varying, True) if is_needed else []
        self._peaks: Values = [0.0] * components

    def refuse_in(self, step: int, y: Jet) -> None:
        """To be called for each step, with the state at its end."""
        if not self._watched:
            return
        trajectory, y = self.trajectory, y[: self._components]
        end, f = _Point(trajectory.nodes[step + 1], y[0]), trajectory.stretches[step]
        self._peaks = [np.maximum(peak, abs(dy)) for peak, dy in zip(self._peaks, y[1:])]
        for t, *sides in (each for crossings in self._watched for each in crossings.up_to(end, f)):
            tangents = self.derivatives.of_stages(sides, [[each] * 2 for each in y])
            for component, (peak, (_, (before, after))) in enumerate(zip(self._peaks, tangents), 1):
                size = peak + 1e-2 * peak.max(-1, keepdims=True)
                if np.any(abs(after - before) * trajectory.duration > _KINK * size):
                    raise SolveError(_kink_message(t, component.bit_count()))


def _kink_message(t: float, order: int) -> str:
    place = f"near t = {t:.4g}, at a time that depends on the controls."
    if order == 1:
        return (
            f"The right-hand side has a kink {place} Gradients and Gauss-Newton products are "
            f"right, but a Hessian action or a higher derivative would miss that. {_REMEDY}"
        )
    return (
        f"The right-hand side's derivative of order {order} jumps {place} A derivative of order "
        f"{order + 1} or more would miss that. {_REMEDY}"
    )
