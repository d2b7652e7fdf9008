"""The Jacobian of an assembled vector, from one tangent for each basis function of a cell.

Between the coefficients and the assembled vector, a form keeps the cells apart, so one tangent
serves them all. Colours would have to tell the neighbours apart too, which takes 4 to 10 times as
many. A form may also mix its cells, and so the caller checks the result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from tapekit.ad.batches import width_in_cache
from tapekit.graph.wiring import LEAF
from tapekit.ir.builder import Builder
from tapekit.ir.function import Function, memoised
from tapekit.ir.types import OBJECT, Mask, Value, Values
from tapekit.ops.base import Matrix, total
from tapekit.ops.cells import FromCells, ToCells
from tapekit.ops.linear import Flat
from tapekit.sweeps.point import Change, Point
from tapekit.sweeps.runner import Runner
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph


class Assembly(Flat):
    """Stands for the nodes from some `ToCells` to one `FromCells`, in a sparse Jacobian.

    Its operands are the coefficients, and then their `jacobians`.
    """

    name = "assembly"

    def __init__(self, subgraph: Subgraph, node: int, starts: list[int]) -> None:
        graph, wiring = subgraph.graph, subgraph.graph.wiring
        self.sum, self.entries = graph.op(node), wiring.inputs[node][0]
        (self.output,) = wiring.outputs[node]
        groups: dict[tuple[int, int], dict[int, ToCells]] = defaultdict(dict)
        for start in starts:
            op = graph.op(start)
            assert isinstance(op, ToCells)
            groups[wiring.inputs[start][0], id(op.dofs)][wiring.outputs[start][0]] = op
        self.inputs = tuple(slot for slot, _ in groups)
        self.parts = [(ops, Subgraph(graph, ops, [self.entries])) for ops in groups.values()]

    def apply(self, *xs: Value) -> Value:
        raise NotImplementedError

    def reads(self, active: Mask) -> Iterable[int]:
        return (len(self.inputs),)

    def linear_map(self, ts: Values, xs: Values) -> Value:
        return total(None if t is None else (matrix @ t.T).T for matrix, t in zip(xs[-1], ts))

    def transposed_map(self, g: Value, xs: Values, active: Mask) -> Values:
        return [*[g @ matrix for matrix in xs[-1]], None]

    def jacobian(self, position: int, xs: Values) -> Matrix:
        return xs[-1][position]

    def jacobians(self, store: Store) -> list[Matrix]:
        """The Jacobian by each of `inputs`."""
        return [self._jacobian(Point(store, subgraph), ops) for ops, subgraph in self.parts]

    def _jacobian(self, point: Point, ops: dict[int, ToCells]) -> Matrix:
        assert isinstance(self.sum, FromCells)
        source, spec = next(iter(ops.values())), point.function.graph.spec(self.entries)
        count, width = len(source.dofs), width_in_cache(point.function)
        local = np.zeros((count, spec.size), spec.dtype)
        for start in range(0, count, width):
            chosen = slice(start, start + width)
            seeds = {slot: np.stack(op.functions[chosen]) for slot, op in ops.items()}
            (batch,) = point.tangent(seeds)
            if batch is not None:
                local[chosen] = batch
        return self.sum.assembled(local.reshape(count, *self.sum.dofs.shape), source)


class Assembled(Point):
    """A point for tangents, at which the assemblies of the function are single nodes."""

    @cached_property
    def matrices(self) -> dict[int, list[Matrix]]:
        found = _with_assemblies(self.function)[1]
        return {slot: op.jacobians(self.store) for slot, op in found.items()}

    def _whole(self) -> Function:
        return _with_assemblies(self.function)[0]

    def _runner(self, extras: Mapping[int, Value], change: Change | None) -> Runner:
        return super()._runner({**extras, **self.matrices}, change)


def assemblies_of(subgraph: Subgraph) -> dict[int, Assembly]:
    """The assemblies by the slots of their vectors. It is empty unless all `FromCells` end one."""
    return {op.output: op for op in _with_assemblies(subgraph)[1].values()}


@memoised
def _with_assemblies(subgraph: Subgraph) -> tuple[Function, dict[int, Assembly]]:
    """The function with its assemblies as single nodes, and each by the slot of its Jacobians."""
    ends = [node for node in subgraph.numbers if isinstance(subgraph.graph.ops[node], FromCells)]
    starts = {node: _starts(subgraph, node) for node in ends}
    builder, found = Builder(subgraph), {}
    for number, node in zip(subgraph.numbers, subgraph.nodes):
        if number in starts and all(starts.values()):
            slot = builder.slot(OBJECT)
            op = found[slot] = Assembly(subgraph, number, starts[number])
            node = node._replace(op=op, inputs=(*op.inputs, slot))
        builder.nodes.append(node)
    return builder.finish_as(subgraph), found


def _starts(subgraph: Subgraph, end: int) -> list[int]:
    """The nodes that bring all that varies into the cells, or none if there is another way in."""
    graph, wiring = subgraph.graph, subgraph.graph.wiring
    last = graph.op(end)
    assert isinstance(last, FromCells)
    starts, seen, todo = [], set(), list(wiring.inputs[end])
    for slot in todo:
        node = wiring.producer[slot]
        if slot in seen or slot not in subgraph.active:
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
