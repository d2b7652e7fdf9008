"""Further attempts at a sweep that gave NaN, without the entries that cannot matter.

Finding those costs two more sweeps, so the first attempt goes without. See `ops.masked`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tapekit.graph.graph import Graph
from tapekit.ops.base import Active, Flat, Multilinear, Op, Value, Values, batch_of
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.masked import Masked, Tainting
from tapekit.sweeps import adjoint, tangent
from tapekit.sweeps.plan import Keep, Kind, Plan, Seeds, State
from tapekit.sweeps.steady_zeros import Zeros, had_zeros, steady_zeros, without
from tapekit.sweeps.store import Store


def has_nan(results: Iterable[Value]) -> bool:
    return any(result is not None and _has_nan(result) for result in results)


def _has_nan(result: Value) -> bool:
    # NaN alone differs from itself, and a sum of squares is NaN only if an entry is.
    if result.ndim and result.dtype.kind == "f" and result.flags.c_contiguous:
        result = np.vdot(result, result)
    return bool(np.isnan(result).any() if result.ndim else result != result)


class Attempt(NamedTuple):
    """What one run of a sweep leaves out."""

    taints: tuple[Seeds, Seeds] | None = None
    """Those of the adjoint's seeds and the tangent's, to leave out what these cannot reach."""
    zeros: Zeros | None = None

    def changed(self, store: Store, plan: Plan) -> Plan:
        if self.taints:
            tainting = tainting_plan(plan)
            backward = adjoint.run(store, tainting, self.taints[0], Keep.EVERYTHING)
            forward = tangent.run(store, tainting, self.taints[1], Keep.EVERYTHING)
            plan = masked_by(plan, tainting, backward, forward)
        return without(self.zeros, plan)


PLAIN = Attempt()


def further_attempts(
    store: Store, plan: Plan, weights: Sequence[Seeds], directions: Seeds
) -> Iterator[Attempt]:
    """What to try, in turn, while a sweep of `plan` from these seeds gives NaN."""
    if had_zeros(plan) and (zeros := steady_zeros(store, plan)):
        yield Attempt(None, zeros)
    taints = _taints(plan.graph, weights), _taints(plan.graph, [directions])
    yield Attempt(taints)
    if zeros := steady_zeros(store, plan):
        yield Attempt(taints, zeros)


def tainting_plan(plan: Plan) -> Plan:
    return plan.with_ops(_tainting(plan.graph, n, kind) for n, kind in zip(plan.nodes, plan.kinds))


def masked_by(plan: Plan, tainting: Plan, backward: State, forward: State) -> Plan:
    wiring, ops = plan.graph.wiring, [kind.op for kind in tainting.kinds]
    return plan.with_ops(
        Masked(op, backward[wiring.outputs[node][0]], [forward[s] for s in wiring.inputs[node]])
        if isinstance(op, Tainting)
        else kind.op
        for node, kind, op in zip(plan.nodes, plan.kinds, ops)
    )


def _taints(graph: Graph, seed_sets: Sequence[Seeds]) -> dict[int, Value]:
    found: dict[int, Value] = {}
    for seeds in seed_sets:
        for slot, seed in seeds.items():
            if graph.specs[slot] is not None:
                found[slot] = found.get(slot, 0.0) + np.where(seed == 0, 0 * seed, np.nan)[()]
    return found


def _tainting(graph: Graph, node: int, kind: Kind) -> Op | None:
    if isinstance(kind.op, Elementwise):
        return Tainting(kind.op, kind.active)
    if isinstance(kind.op, Flat | Multilinear):
        return kind.op
    return _TaintingAll(graph, node)


class _TaintingAll(Flat):
    """Stands for a solver or a user's function, which must not be handed a NaN."""

    name = "taint"

    def __init__(self, graph: Graph, node: int) -> None:
        self.operands = [graph.spec(slot) for slot in graph.wiring.inputs[node]]
        self.output = graph.spec(graph.wiring.outputs[node][0])

    def apply(self, *xs: Value) -> Value:
        return np.full(self.output.shape, np.nan)

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        batch = next(batch_of(t, spec.shape) for t, spec in zip(ts, self.operands) if t is not None)
        return np.full(batch + self.output.shape, np.nan, self.output.dtype)[()]

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        batch = batch_of(g, self.output.shape)
        return [
            np.full(batch + spec.shape, np.nan, spec.dtype)[()] if wanted else None
            for spec, wanted in zip(self.operands, active)
        ]
