"""Looks for a jump of the right-hand side whose time depends on the controls.

Moving such a jump changes the solution at first order, and no derivative of a step sees that.
"""

from __future__ import annotations

from functools import cache
from itertools import pairwise

import numpy as np

from tapekit.errors import SolveError
from tapekit.ode.right_side import Branch
from tapekit.ode.trajectory import Trajectory
from tapekit.ops.base import Active, Value
from tapekit.sweeps.function import RecordedFunction
from tapekit.sweeps.plan import Plan

_STEP_FUNCTIONS = {"sign", "heaviside", "floor", "ceil", "trunc", "rint", "floor_divide"}
_CROSSINGS, _BISECTIONS = 6, 30
"""Upwinding switches in every step, without a jump. So only some crossings are looked into."""
_JUMP = 1e-5


def _switches(branch: Branch, active: Active) -> RecordedFunction:
    """The masks, indices and step functions of the state or of the active parameters."""
    function, graph = branch.function, branch.function.graph
    varies = False, True, *active[branch.parameters]

    def build() -> RecordedFunction:
        inputs = [slot for slot, wanted in zip(function.inputs, varies) if wanted]
        wiring, varying = graph.wiring, Plan(graph, inputs, None).active
        slots = [
            wiring.outputs[node][0]
            for node in sorted(wiring.upstream(function.outputs + function.guards))
            if not varying.isdisjoint(wiring.inputs[node])
            if graph.spec(wiring.outputs[node][0]).dtype.kind in "biu"
            or graph.op(node).name in _STEP_FUNCTIONS
        ]
        return RecordedFunction(function.store, function.inputs, slots)

    return function.store.planned((_switches, varies), build)


def refuse_jumps(trajectory: Trajectory, active: Active) -> None:
    f = trajectory.f
    switches = [(_switches(branch, active), branch.parameters) for branch in f.branches]
    if active in trajectory.free_of_jumps or not any(function.outputs for function, _ in switches):
        return

    def sides(t: float, y: Value) -> int:
        with np.errstate(all="ignore"):
            found = (
                function.at([np.float64(t), y, *f.parameters[own]], output).value.tobytes()
                for function, own in switches
                for output in range(len(function.outputs))
            )
            return hash(tuple(found))

    points = [(trajectory.nodes[step], y) for step, y in trajectory.snapshots.states.items()]
    points.append((trajectory.nodes[-1], trajectory.last))
    side_of = cache(lambda i: sides(*points[i]))
    # A first state may well lie on a switch, and then only leaves it.
    crossings = [(i, j) for i, j in pairwise(range(1, len(points))) if side_of(i) != side_of(j)]
    for i, j in crossings[:: -(-len(crossings) // _CROSSINGS) or 1]:
        before, after = points[i], points[j]
        size = abs(f.at(*before).value) + abs(f.at(*after).value)
        for _ in range(_BISECTIONS):
            middle = (before[0] + after[0]) / 2, (before[1] + after[1]) / 2
            before, after = (middle, after) if sides(*middle) == side_of(i) else (before, middle)
        jump = abs(f.at(*after).value - f.at(*before).value)
        if np.any(jump > _JUMP * (size + 1e-3 * size.max())):
            raise SolveError(
                f"The right-hand side jumps near t = {before[0]:.4g}, at a time that depends on "
                f"the controls, and the derivative would miss that. Smooth the switch, as with "
                f"np.tanh. To ignore it, put tapekit.stop_gradient around what it compares."
            )
    trajectory.free_of_jumps.add(active)
