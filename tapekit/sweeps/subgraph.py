"""Parts of a recording, as functions."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tapekit.graph.graph import Graph
from tapekit.ir.function import Function, Node
from tapekit.ir.types import Mask, Value
from tapekit.sweeps.foreign import Foreign

Seeds = Mapping[int, Value]
"""By slot. All have the same batch axis or none, but weights of a Hessian never have one."""


def function_of(
    graph: Graph,
    numbers: Iterable[int],
    inputs: Iterable[int] = (),
    outputs: Iterable[int] = (),
    free: frozenset[int] = frozenset(),
) -> Function:
    """These nodes, with the graph's slots. They leave the `free` ones as they are."""
    nodes, specs = list(_Nodes(graph, list(numbers), free)), graph.specs
    return Function(nodes, inputs, outputs, specs, len(specs), {}, graph.has_complex)


class _Nodes(Sequence[Node]):
    """Made as they are read. Kept, they would slow down each of Python's full collections."""

    def __init__(self, graph: Graph, numbers: list[int], free: frozenset[int]) -> None:
        self.numbers, self._wiring = numbers, graph.wiring
        self.ops = [graph.ops[k] or Foreign(graph, k, free) for k in numbers]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __iter__(self) -> Iterator[Node]:
        inputs, outputs, new = self._wiring.inputs, self._wiring.outputs, tuple.__new__
        for op, k in zip(self.ops, self.numbers):
            if type(op) is Foreign:
                yield Node(op, op.ins, op.outs, k)
            else:
                yield new(Node, (op, inputs[k], outputs[k], k))

    def __reversed__(self) -> Iterator[Node]:
        return reversed(list(self))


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
        self.graph, self.inputs = graph, tuple(inputs)
        self.free = frozenset(inputs).union(frozen)
        wiring = graph.wiring
        candidates = within if outputs is None else wiring.upstream(outputs, self.free, inputs)
        if candidates is None:
            candidates = wiring.downstream(inputs, self.free)
        elif outputs is not None and within is not None:
            candidates = set(candidates).intersection(within)
        self.numbers, self.active = self._varying(sorted(candidates))
        """Those of its nodes in the graph, and the slots that have derivatives."""
        if outputs is not None:
            self.numbers, self.active = self._useful(outputs)
        self.foreign = [node for node in self.numbers if graph.ops[node] is None]
        nodes, specs = _Nodes(graph, self.numbers, self.free), graph.specs
        self.ops = nodes.ops
        super().__init__(nodes, inputs, outputs or (), specs, len(specs), {}, graph.has_complex)

    def _varying(self, candidates: Iterable[int]) -> tuple[list[int], set[int]]:
        graph, wiring, free = self.graph, self.graph.wiring, self.free
        nodes, active = [], set(self.inputs)
        for node in candidates:
            op = graph.ops[node]
            if (op is None or op.differentiable) and not active.isdisjoint(wiring.inputs[node]):
                varies = False
                for slot in wiring.outputs[node]:
                    spec = graph.specs[slot]
                    if slot not in free and (spec is None or spec.continuous):
                        active.add(slot)
                        varies = True
                if varies:
                    nodes.append(node)
        return nodes, active

    def _useful(self, outputs: Collection[int]) -> tuple[list[int], set[int]]:
        """A node keeps all its outputs: a foreign block may read the tangent of any of them."""
        wiring, active = self.graph.wiring, self.active - self.free
        nodes, wanted = [], active.intersection(outputs)
        for node in reversed(self.numbers):
            if not wanted.isdisjoint(wiring.outputs[node]):
                nodes.append(node)
                for slot in wiring.inputs[node] + wiring.outputs[node]:
                    if slot in active:
                        wanted.add(slot)
        return nodes[::-1], wanted.union(self.inputs)

    def active_outputs(self, node: int) -> Mask:
        outputs = self.graph.wiring.outputs[node]
        return tuple(slot in self.active and slot not in self.free for slot in outputs)

    @property
    def is_stored_throughout(self) -> bool:
        """Whether it has no foreign block, and no input or output of a foreign type."""
        ends = map(self.graph.specs.__getitem__, self.inputs + self.outputs)
        return not self.foreign and None not in ends
