"""Looks inside the turns of a scan: for the first NaN or infinity, and for comparisons at a tie."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tapekit.ir.op import Op
from tapekit.ir.types import Value, Values
from tapekit.sweeps.replay import read
from tapekit.sweeps.scans import Loop, Result
from tapekit.sweeps.store import Store
from tapekit.view.checks import nonfinite
from tapekit.view.checks.report import Finding, Findings
from tapekit.view.checks.ties import is_comparison, tied_entries


def origins_inside(store: Store, node: int, flaw: str) -> list[Finding]:
    """Where the `flaw` of a node arises, if that is the result of a scan."""
    op = store.graph.ops[node]
    if not isinstance(op, Result):
        return []
    operands = [read(store, slot) for slot in store.graph.wiring.inputs[node][1:]]
    with store.sweeping(), np.errstate(all="ignore"):
        return _first(op.loop, operands, flaw)


def _first(loop: Loop, operands: Values, flaw: str) -> list[Finding]:
    step = loop.step
    for turn, inputs, outputs in _turns(loop, operands):
        if flaw not in map(nonfinite.flaw_of, outputs):
            continue
        slots, findings = tuple(range(step.size)), Findings(step.graph)
        values = step.values_at(inputs, slots)
        flaws = {slot: found for slot in slots if (found := nonfinite.flaw_of(values[slot]))}
        goal = f"the end of turn {turn} of the scan"
        for node, problem, detail in nonfinite.origins(step.store, flaws, step.outputs, goal):
            if problem == flaw and isinstance(op := step.graph.ops[node], Result):
                return _first(
                    op.loop, [values[s] for s in step.graph.wiring.inputs[node][1:]], flaw
                )
            if problem == flaw:
                findings.add(node, problem, detail)
        return [replace(finding, step=turn) for finding in findings.in_order()]
    return []


def _turns(loop: Loop, operands: Values) -> Iterator[tuple[int, Values, Values]]:
    fixed, carries, xs = loop.scan(None).parted(operands)
    for turn in range(loop.form.length)[:: -1 if loop.form.reverse else 1]:
        inputs = [np.float64(0), *carries, *[x[turn] for x in xs], *fixed]
        outputs = loop.step.values_at(inputs)
        yield turn, inputs, outputs
        carries = outputs[: len(carries)]


def has_tie(store: Store, node: int) -> bool:
    """Whether the node is the result of a scan in which real numbers are compared, and equal."""
    op = store.graph.ops[node]
    if not isinstance(op, Result):
        return False
    operands = [store.values[slot] for slot in store.graph.wiring.inputs[node]]
    with store.sweeping(), np.errstate(all="ignore"):
        return any(ties.any() for ties in op.watched(is_comparison, _is_tied, operands))


def _is_tied(op: Op, *values: Value) -> bool:
    *operands, _ = values
    return any(x.dtype.kind == "f" for x in operands) and bool(tied_entries(op, operands).size)
