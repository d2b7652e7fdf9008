"""Gives each split tie a side, for a Hessian.

A Hessian has products of slopes, so their means would give `maximum(x, 0)**2 + minimum(x, 0)**2`
half its curvature. With the sides that one direction leads to, all kinks belong to one smooth piece
of the function, whose Hessian is the function's own if it has one.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tapekit.ops.base import Active, Flat, Op, Value, Values
from tapekit.sweeps.plan import Plan, Seeds
from tapekit.sweeps.store import Store


def has_ties(store: Store, plan: Plan) -> bool:
    """Whether a tie is split at the store's point. Expects the values that the plan reads."""

    def kinks() -> list[tuple[Op, tuple[int, ...]]]:
        pairs, inputs = zip(plan.nodes, plan.kinds), plan.graph.wiring.inputs
        return [(kind.op, inputs[node]) for node, kind in pairs if kind.op and kind.op.splits]

    values = store.values
    return any(op.is_tied([values[s] for s in ins]) for op, ins in plan.steps(has_ties, kinks))


def with_sides(plan: Plan, directions: Seeds, push: Callable[[Plan, Seeds], None]) -> Plan:
    """`push` runs a tangent sweep. `directions` serve for inputs that no other can be made for."""
    random, specs = np.random.default_rng(0), plan.graph.specs
    seeds = dict(directions)
    for slot in {*plan.inputs, *directions}:
        if spec := specs[slot]:
            real, imaginary = random.uniform(1, 2, (2, *spec.shape))
            seeds[slot] = real + 1j * imaginary if spec.dtype.kind == "c" else real
    ops = [_Probe(kind.op) if kind.op and kind.op.splits else kind.op for kind in plan.kinds]
    push(plan.with_ops(ops), seeds)
    return plan.with_ops(op.decided if isinstance(op, _Probe) else op for op in ops)


class _Probe(Flat):
    """Stands for a kink in a tangent sweep, and finds its sides."""

    def __init__(self, op: Op) -> None:
        self.name, self.op, self.decided = op.name, op, op

    def apply(self, *xs: Value) -> Value:
        return self.op.apply(*xs)

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        if self.op.is_tied(xs):
            self.decided = self.op.sided(ts, xs)
        return self.decided.push(ts, y, xs)

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        return self.decided.pull(g, y, xs, active)
