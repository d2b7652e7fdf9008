"""Finds steps that pass over a feature in one entry of the state.

That entry may be a clock, or the argument of a table that is being fitted. A flat table or a pulse
of zero amplitude then hides from the solution as one in `t` does, but cannot be seen ahead of it.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from tapekit.ode.features import NO_VALUE, STEP_PHASE, Features, advance, may_cross_twice
from tapekit.ode.steps import Step
from tapekit.ode.switches import switches_among
from tapekit.ode.trajectory import Trajectory
from tapekit.sweeps.function import RecordedFunction

_POWERS = "power", "float_power"
"""Most are squares, which hide nothing, and looking at them would slow plain models down."""
_CROSSING = 1 / 16
"""The length of a step across a switch, beside the whole interval times the accuracy."""


def passes_over_feature(trajectory: Trajectory, index: int, start: float, step: Step) -> bool:
    """`step` begins at the time `start`, and is the step `index` or a part of it."""
    stage = step.stages[0]
    function = stage.evaluation.function
    features = function.store.planned(Features, partial(_features, function))
    duration = abs(trajectory.nodes[-1] - trajectory.nodes[0])
    if not features.slots or abs(step.h) < _CROSSING * trajectory.rtol * duration:
        return False
    stretch, parameters = trajectory.stretches[index], trajectory.f.parameters[stage.own]
    change = step.end() - step.y
    change[abs(change) <= trajectory.atol] = 0  # Noise about a switch does not cross it.
    points = ((stretch.inside(start + x * step.h), step.y + x * change) for x in (0, 0.5, 1))
    try:
        with np.errstate(all="ignore"):
            first, middle, last = (
                features.sample([np.float64(t), y, *parameters]) for t, y in points
            )
            return (
                not first.sides == middle.sides == last.sides
                or advance(first, middle) + advance(middle, last) > STEP_PHASE
                or may_cross_twice(first, middle, last)
            )
    except NO_VALUE:
        return True


def _features(function: RecordedFunction) -> Features:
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
    return Features(function, [n for n in nodes if graph.op(n).name not in _POWERS], switches)
