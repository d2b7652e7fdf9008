"""Refuses a derivative where the solution rests on a path that holds only on a sliver.

After `if y == 0: return 0`, the recorded path has lost the slope that the program has on both sides
of zero. That matters if the run stays on the path, and a control would move it off. So the guards
of each such segment are tried beside the true tangent of the state.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tapekit.errors import BranchError
from tapekit.ir.types import Value, Values
from tapekit.ode.derivatives import Derivatives
from tapekit.ode.maps import FIRST, PARAMETERS, SPAN
from tapekit.ode.right_side import Branch
from tapekit.ode.trajectory import Trajectory
from tapekit.sweeps.closure import Closure
from tapekit.sweeps.slivers.margins import NEGLIGIBLE, SLIVER, TOLERANCE, InnerGuards


def has_suspect_path(branches: Sequence[Branch]) -> bool:
    return any(_is_suspect(branch.function) for branch in branches)


def _is_suspect(function: Closure) -> bool:
    """No control moves the time, so a test of that alone is never suspect."""
    return function.has_suspect_guards((False, *[True] * (len(function.inputs) - 1)))


class PathGuards(InnerGuards):
    """Its operands are those of the integration, and then the trajectory."""

    def refuse_slivers(self, xs: Values, ts: Values) -> None:
        trajectory: Trajectory = xs[-1]
        # A path that the run leaves at once changes no derivative beyond the tolerance.
        shortest = max(trajectory.problem.least_rtol, SLIVER) * trajectory.duration
        segments = [s for s in trajectory.segments if abs(s.stop - s.start) > shortest]
        suspects = [k for k, s in enumerate(segments) if _is_suspect(s.regime.form.closure)]
        direction = [ts[FIRST], ts[SPAN], None, *ts[PARAMETERS:-1]]
        if not suspects or all(t is None for t in direction):
            return
        times = np.array([(s.start + s.stop) / 2 for s in segments])
        states = trajectory.at(times)
        tangents = Derivatives(trajectory, times, times.shape).tangent([direction])
        # Where the run enters a dead band, its tangent cancels up to the integrator's error.
        peak = np.maximum(abs(tangents).max(0), 0 if ts[FIRST] is None else abs(ts[FIRST]))
        tangents = np.where(abs(tangents) > NEGLIGIBLE * peak, tangents, 0)
        for k in suspects:
            regime = segments[k].regime
            point = [times[k], states[k], *regime.parameters]
            move = [None, tangents[k], *ts[PARAMETERS:-1][regime.own]]
            function = regime.form.closure
            ahead, behind = (_flipped(function, point, move, s * TOLERANCE) for s in (1, -1))
            if ahead and behind:
                function.at(point).refuse_slivers(sorted(ahead | behind))


def _flipped(function: Closure, point: Values, move: Values, step: float) -> set[int]:
    """The guards that fail after a step along `move`."""
    moved: list[Value] = [x if t is None else x + step * t for x, t in zip(point, move)]
    failed = set()
    for guard in function.guards:
        try:
            function.values_at(moved, (guard,))
        except BranchError:
            failed.add(guard)
    return failed


PATH_GUARDS = PathGuards()
