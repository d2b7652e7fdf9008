"""A last attempt at a sweep that gave NaN, without the zeros that stay zero nearby.

A root or a fractional power has no derivative at zero. But dry ground, water at rest and the
distance of a particle from itself are zero at every point nearby, so they need none. Two private
replays, a small random step to either side of the point, tell which entries those are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapekit.errors import TapeError
from tapekit.graph.graph import Graph
from tapekit.ops.base import Value, Values
from tapekit.ops.elementwise import Elementwise, Partial
from tapekit.ops.masked import Masked
from tapekit.ops.ownership import take
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.replay import read
from tapekit.sweeps.store import Store

_STEP = 1e-6
_REGULAR = np.divide, np.sin, np.tanh
"""Common functions that are often zero, and have a finite derivative there."""


class Steady(Elementwise):
    """Zeroes each term that is not finite, where the output is a steady zero."""

    zeros: Value

    def times(self, t: Value, partial: Partial, y: Value, xs: Values) -> Value:
        with np.errstate(all="ignore"):
            term = super().times(t, partial, y, xs)
        return np.where(self.zeros & ~np.isfinite(term), 0.0, term)[()]


class _SteadyMasked(Steady, Masked): ...


def further_plans(store: Store, plan: Plan, masked: Callable[[], Plan]) -> Iterator[Plan]:
    """What to try, in turn, while a sweep of `plan` gives NaN. `masked` is of `needless_nan`."""
    had_zeros = Steady in plan.shared and plan.shared[Steady][1]
    if had_zeros and (zeros := _zeros_now(store, plan)):
        yield _without(zeros, plan)
    yield (second := masked())
    if zeros := _zeros_now(store, plan):
        yield _without(zeros, second)


def _without(zeros: dict[int, Value], plan: Plan) -> Plan:
    def steady(op: Any, node: int) -> Steady:
        made = object.__new__(_SteadyMasked if isinstance(op, Masked) else Steady)
        vars(made).update(vars(op), zeros=zeros[node])
        return made

    nodes = zip(plan.nodes, plan.kinds)
    return plan.with_ops(steady(kind.op, n) if n in zeros else kind.op for n, kind in nodes)


def _zeros_now(store: Store, plan: Plan) -> dict[int, Value]:
    if Steady not in plan.shared or plan.shared[Steady][0] != store.epoch:
        plan.shared[Steady] = store.epoch, _steady_zeros(store, plan)
    zeros: dict[int, Value] = plan.shared[Steady][1]
    return zeros


def _steady_zeros(store: Store, plan: Plan) -> dict[int, Value]:
    """By node, for the elementwise ones whose partials may be singular."""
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
    given = {s: read(store, s) for s in wiring.read_by(nodes) - wiring.written_by(nodes)}
    random = np.random.default_rng(0)
    steps = {slot: _step(np.asarray(given[slot]), random) for slot in plan.inputs if slot in given}
    zeros = dict.fromkeys(watched, np.True_)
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


def _narrow(zeros: dict[int, Value], graph: Graph, nodes: list[int], values: Any) -> None:
    """Run `nodes` beside the store, and leave in `zeros` only what is zero there too."""
    inputs, outputs = graph.wiring.inputs, graph.wiring.outputs
    last_reader = {slot: node for node in nodes for slot in inputs[node]}
    for node in nodes:
        op, (out,) = graph.ops[node], outputs[node]
        assert op is not None
        first, rest = inputs[node][0], [values[slot] for slot in inputs[node][1:]]
        if op.in_place and last_reader[first] == node:
            values[out] = op.apply(take(values, first), *rest)
        else:
            values[out] = op.apply(values[first].copy() if op.in_place else values[first], *rest)
        for slot in inputs[node]:
            if last_reader[slot] == node:
                values[slot] = None
        if node in zeros:
            zeros[node] = zeros[node] & (values[out] == 0)
            if not zeros[node].any():
                del zeros[node]
