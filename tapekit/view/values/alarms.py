"""Decides from the readings where something goes wrong."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import inf, isfinite, isnan

import numpy as np

from tapekit.sweeps.subgraph import Subgraph
from tapekit.view.checks import nonfinite
from tapekit.view.picture import Alarm
from tapekit.view.values import zeros
from tapekit.view.values.readings import Readings
from tapekit.view.values.states import State

Raised = tuple[int, Alarm, str]
"""An alarm, with its node and its reason."""

_GROWTH = 1e6
"""An adjoint that grows so much on its way back through a loop has blown up."""
_OUT_OF_PROPORTION = 1e3


def alarms(
    readings: Readings, path: Subgraph | None, ends: Iterable[int], states: Sequence[State]
) -> Iterator[Raised]:
    """All alarms. A value that is not finite counts only if it reaches `ends`."""
    flawed = list(flawed_values(readings, ends))
    for node, flaw, _ in flawed:
        yield node, Alarm.NAN if flaw == nonfinite.NAN else Alarm.INFINITY, ""
    if path is None or not readings.adjoints:
        return
    growing = [raised for state in states for raised in _blow_up(readings, path, state)]
    yield from growing
    if not flawed and not growing:
        yield from _without_slope(readings, path)
    dead = dict(zeros.dead_choices(readings, path))
    for control in path.inputs:
        dead.update(zeros.behind_zero_gradient(readings, path, control))
    yield from ((node, Alarm.DIES, why) for node, why in sorted(dead.items()))


def flawed_values(
    readings: Readings, ends: Iterable[int], goal: str = ""
) -> Iterator[tuple[int, str, str]]:
    flaws = {
        slot: nonfinite.NAN if isnan(low) else nonfinite.INFINITY
        for slot, (low, high) in readings.ranges.items()
        if not (isfinite(low) and isfinite(high))
    }
    if readings.failure is not None:
        ends = readings.graph.wiring.inputs[readings.failure]
    return nonfinite.origins(readings.store, flaws, ends, goal)


def _without_slope(readings: Readings, path: Subgraph) -> Iterator[Raised]:
    """The node at which the adjoint stops being finite, if a gradient does."""
    wiring = path.graph.wiring
    flawed = {slot for slot, norm in readings.adjoints.items() if not isfinite(norm)}
    reached, last = flawed.intersection(path.inputs), None
    for node in path.numbers if reached else ():
        if not reached.isdisjoint(wiring.inputs[node]):
            onward = flawed.intersection(wiring.outputs[node])
            reached |= onward
            if not onward and (
                last is None or _is_edge(readings, node) >= _is_edge(readings, last)
            ):
                last = node
    if last is not None:
        yield last, Alarm.NO_SLOPE, "the value is finite, and its slope is not"


def _is_edge(readings: Readings, node: int) -> bool:
    """Whether a node's slope varies, so that it may be to blame for an infinite adjoint."""
    op, inputs = readings.graph.ops[node], readings.graph.wiring.inputs[node]
    if op is None:
        return True
    return op.name != "multiply" and bool(op.kept(tuple([s in readings.adjoints for s in inputs])))


def _blow_up(readings: Readings, path: Subgraph, state: State) -> Iterator[Raised]:
    """The alarm for an adjoint that grows. It is healthy if it only follows a decaying state."""
    known = {
        step: norm
        for step, slot in state.slots.items()
        if 0 < (norm := readings.adjoints.get(slot, 0.0)) < inf
    }
    if len(known) < 3:
        return
    steps, logs = list(known), np.log(list(known.values()))
    peak = int(np.argmax(logs))
    trough = peak + int(np.argmin(logs[peak:]))
    # The median leaves out jumps, as where a misfit is added.
    steady = np.median(-np.diff(logs[peak : trough + 1])) * (trough - peak) if trough > peak else 0
    if min(steady, growth := logs[peak] - logs[trough]) < np.log(_GROWTH):
        return
    first, last = state.slots[steps[peak]], state.slots[steps[trough]]
    output = max(map(readings.size, path.outputs))
    is_sensitive = known[steps[peak]] * readings.size(first) > _OUT_OF_PROPORTION * output
    if is_sensitive or not readings.size(first) > _OUT_OF_PROPORTION * readings.size(last):
        why = f"it grows 1e{growth / np.log(10):.0f}-fold on its way back from step {steps[trough]}"
        yield path.graph.wiring.producer[first], Alarm.BLOWS_UP, why
