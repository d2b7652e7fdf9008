"""A last attempt at a sweep that gave NaN, without the zeros that stay zero nearby.

A root or a fractional power has no derivative at zero. But dry ground, water at rest and the
distance of a particle from itself are zero at every point nearby, so they need none. Two private
replays, a small random step to either side of the point, tell which entries those are.
"""

from __future__ import annotations

from itertools import chain
from math import prod
from typing import Any

import numpy as np

from tapekit.ops.base import Value, Values
from tapekit.ops.elementwise import Elementwise, Partial
from tapekit.ops.masked import Masked
from tapekit.sweeps.nearby import FAILURES, Nearby, between
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.store import Store

_STEP = 1e-6
_REGULAR = np.divide, np.sin, np.tanh
"""Common functions that are often zero, and have a finite derivative there."""

Zeros = dict[int, Value]
"""By node: a bit for each entry of its output, so that all steps of a long run have room."""


class Steady(Elementwise):
    """Zeroes each term that is not finite, where the output is a steady zero."""

    zeros: Value

    def times(self, t: Value, partial: Partial, y: Value, xs: Values) -> Value:
        with np.errstate(all="ignore"):
            term = super().times(t, partial, y, xs)
        return np.where(self.zeros & ~np.isfinite(term), 0.0, term)[()]


class _SteadyMasked(Steady, Masked): ...


def without(zeros: Zeros | None, plan: Plan) -> Plan:
    """`plan`, with operations that need no derivative at `zeros`."""
    if not zeros:
        return plan

    def steady(op: Any, node: int) -> Steady:
        where = np.unpackbits(zeros[node], count=prod(op.shape)).view(bool).reshape(op.shape)
        made = object.__new__(_SteadyMasked if isinstance(op, Masked) else Steady)
        vars(made).update(vars(op), zeros=where)
        return made

    nodes = zip(plan.nodes, plan.kinds)
    return plan.with_ops(steady(kind.op, n) if n in zeros else kind.op for n, kind in nodes)


def had_zeros(plan: Plan) -> bool:
    """Whether the last search of this plan found any, at whatever point."""
    return bool(plan.shared.get(Steady))


def steady_zeros(store: Store, plan: Plan) -> Zeros:
    """Those at the store's point."""
    if store.last_zeros is None or store.last_zeros[:2] != (plan, store.epoch):
        store.last_zeros = plan, store.epoch, _search(store, plan)
    zeros: Zeros = store.last_zeros[2]
    plan.shared[Steady] = bool(zeros)
    return zeros


def _search(store: Store, plan: Plan) -> Zeros:
    """Among the elementwise nodes whose partials may be singular."""
    graph, wiring = store.graph, store.graph.wiring
    watched = {
        node
        for node, kind in zip(plan.nodes, plan.kinds)
        if type(kind.op) is Elementwise
        and kind.op.rule.function not in _REGULAR
        and any(partial.formula for partial in kind.op.rule.second.values())
    }
    nodes = between(plan, wiring.written_by(watched))
    if not nodes or not all(graph.op(node).repeatable for node in nodes):
        return {}
    nearby = Nearby(store, plan, nodes)
    zeros: Zeros = dict.fromkeys(watched, np.uint8(0xFF))
    try:
        with np.errstate(all="ignore"):
            for node, value in chain(nearby.run(_STEP), nearby.run(-_STEP)):
                if node in zeros:
                    zeros[node] = zeros[node] & np.packbits(np.ravel(value == 0))
                    if not zeros[node].any():
                        del zeros[node]
                del value  # A write may then take its place.
    except FAILURES:
        return {}
    return zeros
