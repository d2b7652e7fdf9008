"""Says why a control that the output depends on has a gradient of zero at this point."""

from __future__ import annotations

from contextlib import suppress

from tapekit.ir.types import Value, Values
from tapekit.sweeps.point import Point
from tapekit.sweeps.subgraph import Seeds
from tapekit.view.checks.report import Findings
from tapekit.view.roles import unused_controls
from tapekit.view.spaces import OpaqueError, space_of
from tapekit.view.values.readings import Readings, replayed
from tapekit.view.values.zeros import behind_zero_gradient

_MOST_LINES = 5


def explained(point: Point, weights: Seeds, gradient: Values) -> dict[int, str]:
    """The reason, by the slot of each such control."""
    store, path = point.store, point.function

    def is_zero(slot: int, part: Value) -> bool:
        with suppress(OpaqueError):
            return part is None or not space_of(store, slot).vector(part).any()
        return False

    unused = unused_controls(path)
    zero = [s for s, part in zip(path.inputs, gradient) if s not in unused and is_zero(s, part)]
    if not zero:
        return {}
    readings, reasons = Readings(store), {}
    readings.read_adjoints(point, weights)
    readings.read_values((), path.outputs, replayed(store, path.outputs))
    for control in zero:
        findings = Findings(store.graph)
        for node, why in sorted(behind_zero_gradient(readings, path, control).items()):
            if store.graph.label(node) != "where":  # A branch that is not taken was asked for.
                findings.add(node, why, "")
        if found := findings.in_order()[:_MOST_LINES]:
            parts = (f"{finding.problem}, in {finding.place}" for finding in found)
            reasons[control] = "at this point " + "; and ".join(parts)
    return reasons
