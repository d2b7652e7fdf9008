"""Looks for a NaN or an infinity inside the residual of a solve that fails."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from tapekit.ops.discrete import Failure
from tapekit.sweeps.replay import read
from tapekit.sweeps.store import Store
from tapekit.view.checks import nonfinite
from tapekit.view.checks.report import Finding, Findings
from tapekit.view.words import position


def inside(error: Exception) -> list[Finding]:
    """The findings in the residual of a failed solve. Empty for any other `error`."""
    if (evaluated := getattr(error, "evaluated", None)) is None:
        return []
    residual, inputs = evaluated
    wiring, findings = residual.graph.wiring, Findings(residual.graph)
    nodes = wiring.upstream(residual.outputs[:1])
    slots = tuple(sorted(wiring.written_by(nodes) | wiring.read_by(nodes)))
    with np.errstate(all="ignore"):
        found = map(nonfinite.flaw_of, residual.values_at(inputs, slots))
    flaws = {slot: flaw for slot, flaw in zip(slots, found) if flaw}
    goal = "the residual of the failed solve"
    for origin in nonfinite.origins(residual.store, flaws, residual.outputs[:1], goal):
        findings.add(*origin)
    return findings.in_order()


def while_recording(store: Store) -> list[Finding]:
    """The findings in solves that raised while recording. One of each line is run again."""
    graph, failures = store.graph, dict[Hashable, tuple[int, Failure]]()
    for node in graph.guards:
        if isinstance(guard := graph.ops[node], Failure):
            failures.setdefault(position(graph.sources[node]), (node, guard))
    found = []
    for node, guard in failures.values():
        try:
            with store.sweeping(), np.errstate(all="ignore"):
                if not guard.op.in_place:
                    guard.op.apply(*[read(store, slot) for slot in graph.wiring.inputs[node]])
        except Exception as error:
            found += inside(error)
    return found
