"""Finds steps that pass over a feature in one entry of the state.

That entry may be a clock, or the argument of a table that is being fitted. A flat table or a pulse
of zero amplitude then hides from the solution as one in `t` does, but cannot be seen ahead of it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tapekit.ir.types import Values
from tapekit.ode.features import NO_VALUE, POWERS, STEP_PHASE, Features, advance, may_cross_twice
from tapekit.ode.steps import Step
from tapekit.ode.switches import switches_among
from tapekit.ode.trajectory import Trajectory
from tapekit.sweeps.closure import Closure

_BISECTIONS = 8
_RESOLVED = 2**_BISECTIONS * 4 * np.finfo(float).eps
"""Beside the time itself: a shorter step has no room for a cut."""
_CROSSING = 1 / 16
"""The length of a step across a switch, beside the whole interval times the accuracy."""


def cut_at_feature(trajectory: Trajectory, index: int, start: float, step: Step) -> float | None:
    """The fraction of `step` at which to cut it, if it passes over a feature.

    It begins at the time `start`, and is the step `index` or a part of it.
    """
    stage = step.stages[0]
    function = stage.function
    features = function.store.planned(Features, partial(_features, function))
    shortest = max(_CROSSING * trajectory.rtol * trajectory.duration, _RESOLVED * abs(start))
    if not features.slots or abs(step.h) < shortest:
        return None
    stretch, parameters = trajectory.stretches[index], trajectory.f.parameters[stage.own]
    change = step.end() - step.y
    change[abs(change) <= trajectory.atol] = 0  # Noise about a switch does not cross it.

    def inputs(x: float) -> Values:
        return [np.float64(stretch.inside(start + x * step.h)), step.y + x * change, *parameters]

    try:
        with np.errstate(all="ignore"):
            first, middle, last = (features.sample(inputs(x)) for x in (0, 0.5, 1))
            if first.sides != last.sides:
                return _beside_crossing(lambda x: features.sides(inputs(x)) != first.sides)
            is_fast = advance(first, middle) + advance(middle, last) > STEP_PHASE
            hides = first.sides != middle.sides or may_cross_twice(first, middle, last)
    except NO_VALUE:
        return 0.5
    return 0.5 if is_fast or hides else None


def _beside_crossing(is_past: Callable[[float], bool]) -> float:
    """Two such cuts leave the crossing in a sliver, if the state moves nearly in a line."""
    before, after = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (before + after) / 2
        before, after = (before, middle) if is_past(middle) else (middle, after)
    return before if before > 1 - after else after


def _features(function: Closure) -> Features:
    graph, wiring, (_, y, *parameters) = function.graph, function.graph.wiring, function.inputs
    of_state = wiring.downstream([y])
    moving, fields, nodes = wiring.written_by(of_state) | {y}, {y}, []
    for node in sorted(of_state):
        if any(slot in fields and graph.spec(slot).size > 1 for slot in wiring.inputs[node]):
            fields.update(wiring.outputs[node])
        else:
            nodes.append(node)
    given = wiring.written_by(wiring.downstream(parameters)).union(parameters) - moving
    tables = {slot for slot in given if graph.spec(slot).size > 1}

    def picks(node: int) -> bool:
        """A comparison may open a window. Other switches matter where they lead to a table."""
        outputs = wiring.outputs[node]
        later = wiring.downstream(outputs)
        steers = graph.spec(outputs[0]).dtype == bool or not later.isdisjoint(graph.guards)
        return steers or not tables.isdisjoint(wiring.read_by(later))

    switches = [s for s in switches_among(function, nodes, moving) if picks(s.node)]
    # Most fixed powers are squares, which hide nothing, and looking would slow plain models down.
    powers = {n for n in nodes if graph.op(n).name in POWERS and wiring.inputs[n][1] not in moving}
    return Features(function, [node for node in nodes if node not in powers], switches)
