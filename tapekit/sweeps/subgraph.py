"""Parts of a recording, as functions."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tapekit.graph.columns import gathered
from tapekit.graph.flow import Flow, Selection
from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ir.function import Function, Node
from tapekit.ir.types import Mask, Value, is_continuous
from tapekit.sweeps.foreign import Foreign

Seeds = Mapping[int, Value]
"""By slot. All have the same batch axis or none, but weights of a Hessian never have one."""


def function_of(
    graph: Graph,
    numbers: Sequence[int] | Selection,
    inputs: Iterable[int] = (),
    outputs: Iterable[int] = (),
    free: frozenset[int] = frozenset(),
) -> Function:
    """The function of these nodes, with the graph's slots. No foreign node writes a `free` slot."""
    nodes, specs = list(RecordedNodes(graph, numbers, free)), graph.specs
    return Function(nodes, inputs, outputs, specs, len(specs), {}, graph.has_complex)


class RecordedNodes(Sequence[Node]):
    """Nodes that are made as they are read. Kept, they would take far more than the graph."""

    def __init__(self, graph: Graph, numbers: Sequence[int] | Selection, free: frozenset[int]):
        self.graph, self.numbers, self._free = graph, numbers, free
        self._foreign: dict[int, Foreign] = {}

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __iter__(self) -> Iterator[Node]:
        numbers = self.numbers
        return self.at(np.asarray(numbers).tolist() if isinstance(numbers, Selection) else numbers)

    def __reversed__(self) -> Iterator[Node]:
        return reversed(list(self))

    def at(self, numbers: Iterable[int]) -> Iterator[Node]:
        graph, wiring, new = self.graph, self.graph.wiring, tuple.__new__
        ops, kinds, outputs = graph.ops.table, graph.ops.codes, wiring.outputs.first
        operands, bounds = wiring.inputs.entries, wiring.inputs.bounds
        for k in numbers:
            if (op := ops[kinds[k]]) is not None:
                yield new(Node, (op, tuple(operands[bounds[k] : bounds[k + 1]]), (outputs[k],), k))
            else:
                if k not in self._foreign:
                    self._foreign[k] = Foreign(graph, k, self._free)
                yield Node(block := self._foreign[k], block.ins, block.outs, k)


class Subgraph(Function):
    """The nodes that derivatives cross between some slots. It captures all else that they read.

    Inputs are free variables: no derivative flows into them from their own nodes, nor through the
    slots in `frozen`. Without `outputs`, all that follows the inputs is on the way.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Collection[int],
        outputs: Collection[int] | None,
        frozen: Collection[int] = (),
        within: Collection[int] | None = None,
    ) -> None:
        self.graph, self.free = graph, frozenset(inputs).union(frozen)
        wiring, specs = graph.wiring, graph.specs
        start, stop = wiring.first_after(inputs), len(graph.ops)
        if outputs is not None:
            stop = max(map(wiring.producer.__getitem__, outputs), default=LEAF) + 1
        if within is not None:
            start, stop = max(start, min(within, default=0)), min(stop, max(within, default=0) + 1)
        foreign = graph.foreign[
            bisect_left(graph.foreign, start) : bisect_left(graph.foreign, stop)
        ]
        discrete = [s for s in wiring.written_by(foreign) if not is_continuous(specs[s])]
        self._closed = closed = self.free.union(discrete)
        flow = Flow(wiring, start, stop, closed)
        makers = {*foreign, *map(wiring.producer.__getitem__, closed)} - {LEAF}
        among = ~flow.mask(node for node in makers if closed.issuperset(wiring.outputs[node]))
        among &= gathered(graph.varies, gathered(graph.kinds.codes, slice(start, flow.stop))) > 0
        if within is not None:
            among &= flow.mask(within)
        chosen = flow.after(flow.reading(inputs), among)
        if outputs is not None:
            chosen = flow.before(flow.making(outputs), chosen)
        self.selection = Selection(start, chosen)
        """The numbers of its nodes in the graph."""
        self.foreign = [node for node in foreign if chosen[node - start]]
        nodes = RecordedNodes(graph, self.selection, self.free)
        super().__init__(nodes, inputs, outputs or (), specs, len(specs), {}, graph.has_complex)

    @cached_property
    def numbers(self) -> list[int]:
        numbers: list[int] = np.asarray(self.selection).tolist()
        return numbers

    @cached_property
    def active(self) -> set[int]:
        """The slots that have derivatives. A foreign block may read that of any of its outputs."""
        return (self.graph.wiring.written_by(self.numbers) - self._closed).union(self.inputs)

    def is_active(self, slot: int) -> bool:
        """Whether a slot is in `active`, without building that large set."""
        if slot in self._closed:
            return slot in self._inputs
        return self.graph.wiring.producer[slot] in self.selection

    @cached_property
    def _inputs(self) -> frozenset[int]:
        return frozenset(self.inputs)

    def active_outputs(self, node: int) -> Mask:
        outputs = self.graph.wiring.outputs[node]
        return tuple(slot in self.active and slot not in self.free for slot in outputs)

    @property
    def is_stored_throughout(self) -> bool:
        """Whether it has no foreign block, and no input or output of a foreign type."""
        ends = map(self.graph.specs.__getitem__, self.inputs + self.outputs)
        return not self.foreign and None not in ends
