"""A second attempt at a sweep that gave NaN, without the entries that cannot matter.

It costs two more sweeps, so the first attempt goes without it. See `ops.masked`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tapekit.graph.graph import Graph
from tapekit.ops.base import Active, Flat, Multilinear, Op, Value, Values, batch_of
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.masked import Masked, Tainting
from tapekit.sweeps import adjoint, tangent
from tapekit.sweeps.plan import Keep, Kind, Plan, State
from tapekit.sweeps.store import Store


def has_nan(results: Iterable[Value]) -> bool:
    return any(result is not None and _has_nan(result) for result in results)


def _has_nan(result: Value) -> bool:
    # NaN alone differs from itself, and a sum of squares is NaN only if an entry is.
    if result.ndim and result.dtype.kind == "f" and result.flags.c_contiguous:
        result = np.vdot(result, result)
    return bool(np.isnan(result).any() if result.ndim else result != result)


def masked_plan(
    store: Store,
    plan: Plan,
    adjoint_seeds: Sequence[Mapping[int, Value]],
    tangent_seeds: Mapping[int, Value],
) -> Plan:
    """`plan`, with elementwise operations that leave out what these seeds cannot reach."""
    tainting = tainting_plan(plan)
    backward = adjoint.run(store, tainting, taints(adjoint_seeds), Keep.EVERYTHING)
    forward = tangent.run(store, tainting, taints([tangent_seeds]), Keep.EVERYTHING)
    return masked_by(plan, tainting, backward, forward)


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


def taints(seed_sets: Sequence[Mapping[int, Value]]) -> dict[int, Value]:
    found: dict[int, Value] = {}
    for seeds in seed_sets:
        for slot, seed in seeds.items():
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
