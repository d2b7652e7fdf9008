"""Gives each split tie a side, for a Hessian.

A Hessian has products of slopes, so their means would give `maximum(x, 0)**2 + minimum(x, 0)**2`
half its curvature. With the sides that one direction leads to, all kinks belong to one smooth piece
of the function, whose Hessian is the function's own if it has one. A tangent does not open the tie
of `maximum(0, x**2)`, so there a replay a small step along that direction decides.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from tapekit.ops.base import Active, Flat, Op, Value, Values, packed
from tapekit.ops.elementwise import Elementwise
from tapekit.sweeps.nearby import FAILURES, Nearby, between, sizes_of
from tapekit.sweeps.plan import Plan, Seeds
from tapekit.sweeps.store import Store

_STEP = 1e-4
"""Relative to the controls. Its square is well above rounding."""

Mask = Callable[[], Value]


def has_ties(store: Store, plan: Plan) -> bool:
    """Whether a tie is split at the store's point. Expects the values that the plan reads."""

    def kinks() -> list[tuple[Op, tuple[int, ...]]]:
        pairs, inputs = zip(plan.nodes, plan.kinds), plan.graph.wiring.inputs
        return [(kind.op, inputs[node]) for node, kind in pairs if kind.op and kind.op.splits]

    values = store.values
    return any(op.is_tied([values[s] for s in ins]) for op, ins in plan.steps(has_ties, kinks))


def with_sides(
    store: Store, plan: Plan, directions: Seeds, push: Callable[[Plan, Seeds], None]
) -> Plan:
    """`push` runs a tangent sweep. `directions` serve for inputs that no other can be made for."""
    random, specs = np.random.default_rng(0), plan.graph.specs
    seeds = dict(directions)
    for slot in {*plan.inputs, *directions}:
        if spec := specs[slot]:
            real, imaginary = random.uniform(1, 2, (2, *spec.shape))
            seeds[slot] = real + 1j * imaginary if spec.dtype.kind == "c" else real
    turns = _turns_nearby(store, plan, seeds)
    ops = [
        _Probe(kind.op, turns.get(node)) if kind.op and kind.op.splits else kind.op
        for node, kind in zip(plan.nodes, plan.kinds)
    ]
    push(plan.with_ops(ops), seeds)
    return plan.with_ops(op.decided if isinstance(op, _Probe) else op for op in ops)


def _turns_nearby(store: Store, plan: Plan, seeds: Seeds) -> dict[int, Mask]:
    """By node, as far as the model can be run there."""
    wiring, ops = plan.graph.wiring, zip(plan.nodes, (kind.op for kind in plan.kinds))
    kinks = {node: op for node, op in ops if isinstance(op, Elementwise) and op.splits}
    turns: dict[int, Mask] = {}
    if nodes := between(plan, wiring.written_by(kinks)):
        nearby = Nearby(store, plan, nodes)
        nearby.direction = {slot: seeds[slot] for slot in nearby.direction}
        sizes = (sizes_of(nearby.given[slot]).max(initial=0) for slot in nearby.direction)
        with suppress(*FAILURES), np.errstate(all="ignore"):
            for node, _ in nearby.run(_STEP * min(filter(None, sizes), default=1.0)):
                if node in kinks:
                    operands = [nearby.values[slot] for slot in wiring.inputs[node]]
                    turns[node] = packed(kinks[node].turns(*operands))
    return turns


class _Probe(Flat):
    """Stands for a kink in a tangent sweep, and finds its sides."""

    def __init__(self, op: Op, turns_nearby: Mask | None) -> None:
        self.name, self.op, self.decided, self.turns_nearby = op.name, op, op, turns_nearby

    def apply(self, *xs: Value) -> Value:
        return self.op.apply(*xs)

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        if self.op.is_tied(xs):
            self.decided = self.op.sided(
                ts, xs, self.turns_nearby() if self.turns_nearby else False
            )
        return self.decided.push(ts, y, xs)

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        return self.decided.pull(g, y, xs, active)
