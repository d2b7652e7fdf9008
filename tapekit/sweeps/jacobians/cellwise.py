"""The Jacobian of an assembled vector, from one tangent for each basis function of a cell.

Between the coefficients and the assembled vector, a form keeps the cells apart, so one tangent
serves them all. Colours would have to tell the neighbours apart too, which takes 4 to 10 times as
many. A form may also mix its cells, and so the caller checks the result.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from tapekit.graph.wiring import LEAF
from tapekit.ops.base import Matrix
from tapekit.ops.cells import FromCells, ToCells
from tapekit.sweeps.jacobians.dense import width_in_cache
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.runner import Runner
from tapekit.sweeps.store import Store


class Assembly:
    """The nodes from some `ToCells` to one `FromCells`, as a shortcut of the sparse sweep."""

    def __init__(self, plan: Plan, node: int, starts: list[int]) -> None:
        graph, wiring = plan.graph, plan.graph.wiring
        self._sum, self._entries = graph.op(node), wiring.inputs[node][0]
        groups: dict[tuple[int, int], dict[int, ToCells]] = defaultdict(dict)
        for start in starts:
            op = graph.op(start)
            assert isinstance(op, ToCells)
            groups[wiring.inputs[start][0], id(op.dofs)][wiring.outputs[start][0]] = op
        self.inputs = tuple(slot for slot, _ in groups)
        self._parts = [(ops, Plan(graph, ops, [self._entries])) for ops in groups.values()]

    def jacobians(self, store: Store) -> list[Matrix]:
        """By each of `inputs`."""
        return [self._jacobian(Runner(store, plan), ops) for ops, plan in self._parts]

    def _jacobian(self, runner: Runner, ops: dict[int, ToCells]) -> Matrix:
        assert isinstance(self._sum, FromCells)
        source, spec = next(iter(ops.values())), runner.plan.graph.spec(self._entries)
        count, width = len(source.dofs), width_in_cache(runner.plan)
        local = np.zeros((count, spec.size), spec.dtype)
        for start in range(0, count, width):
            chosen = slice(start, start + width)
            seeds = {slot: np.stack(op.functions[chosen]) for slot, op in ops.items()}
            (batch,) = runner.tangent(seeds)
            if batch is not None:
                local[chosen] = batch
        return self._sum.assembled(local.reshape(count, *self._sum.dofs.shape), source)


def assemblies(plan: Plan) -> dict[int, Assembly]:
    """By the node of its `FromCells`. It is empty unless each of those ends one."""
    ends = [node for node in plan.nodes if isinstance(plan.graph.ops[node], FromCells)]
    found = {node: _starts(plan, node) for node in ends}
    return {n: Assembly(plan, n, s) for n, s in found.items()} if all(found.values()) else {}


def _starts(plan: Plan, end: int) -> list[int]:
    """The nodes that bring all that varies into the cells, or none if there is another way in."""
    graph, wiring = plan.graph, plan.graph.wiring
    last = graph.op(end)
    assert isinstance(last, FromCells)
    starts, seen, todo = [], set(), list(wiring.inputs[end])
    for slot in todo:
        node = wiring.producer[slot]
        if slot in seen or slot not in plan.active:
            continue
        seen.add(slot)
        op = None if node == LEAF else graph.ops[node]
        if op is None or isinstance(op, FromCells):
            return []
        if not isinstance(op, ToCells):
            todo += wiring.inputs[node]
        elif op.dofs.shape[1] != last.dofs.shape[1] or graph.spec(slot).dtype.kind == "c":
            return []
        else:
            starts.append(node)
    return sorted(starts)
