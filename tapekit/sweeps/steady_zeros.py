"""A last attempt at a sweep that gave NaN, without the zeros that stay zero nearby.

A root or a fractional power has no derivative at zero. But dry ground, water at rest and the
distance of a particle from itself are zero at every point nearby, so they need none. Two private
replays, a small random step to either side of the point, tell which entries those are.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from tapekit.errors import TapeError
from tapekit.graph.graph import Graph
from tapekit.ops.base import Value, Values
from tapekit.ops.elementwise import Elementwise, Partial
from tapekit.ops.masked import Masked
from tapekit.ops.ownership import take
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.replay import lacking, outdated, read, refresh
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
    nodes = wiring.upstream(wiring.written_by(watched), plan.free)
    nodes &= wiring.downstream(plan.inputs, plan.free)
    if not nodes or not all((op := graph.ops[node]) and op.repeatable for node in nodes):
        return {}
    outside = wiring.read_by(nodes) - wiring.written_by(nodes)
    refresh(store, outside & plan.free)
    # What was dropped is computed on the way: all of it at once would break a memory budget.
    nodes.update(node for node in outdated(store, lacking(store, outside)) if graph.ops[node])
    given = {s: read(store, s) for s in wiring.read_by(nodes) - wiring.written_by(nodes)}
    random = np.random.default_rng(0)
    steps = {slot: _step(given[slot], random) for slot in plan.inputs if slot in given}
    zeros = dict.fromkeys(watched, np.uint8(0xFF))
    try:
        with np.errstate(all="ignore"):
            for sign in (1, -1):
                moved = {slot: given[slot] + sign * step for slot, step in steps.items()}
                _narrow(zeros, graph, sorted(nodes), given | moved)
    except (TapeError, ArithmeticError, ValueError):  # The model cannot be run there.
        return {}
    return zeros


def _step(value: Value, random: np.random.Generator) -> Value:
    value = np.asarray(value)  # That of an AdjFloat is a Python float.
    size = np.where(value == 0, np.max(np.abs(value), initial=0.0) or 1.0, np.abs(value))
    factors = random.uniform(0.5, 1, value.shape) * random.choice((-1, 1), value.shape)
    return (_STEP * size * factors)[()]


def _narrow(zeros: Zeros, graph: Graph, nodes: list[int], values: Any) -> None:
    """Run `nodes` beside the store, and leave in `zeros` only what is zero there too."""
    inputs, outputs = graph.wiring.inputs, graph.wiring.outputs
    last_reader = {slot: node for node in nodes for slot in inputs[node]}
    for node in nodes:
        op, (out,) = graph.op(node), outputs[node]
        first, rest = inputs[node][0], [values[slot] for slot in inputs[node][1:]]
        if op.in_place and last_reader[first] == node:
            values[out] = op.apply(take(values, first), *rest)
        else:
            values[out] = op.apply(values[first].copy() if op.in_place else values[first], *rest)
        if node in zeros:
            zeros[node] = zeros[node] & np.packbits(np.ravel(values[out] == 0))
            if not zeros[node].any():
                del zeros[node]
        for slot in (*inputs[node], out):
            if last_reader.get(slot, node) == node:
                values[slot] = None
