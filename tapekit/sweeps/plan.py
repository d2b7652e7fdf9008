"""The part of a graph that derivatives cross between given inputs and outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from copy import copy
from enum import Enum
from functools import cached_property
from types import NoneType
from typing import Any, NamedTuple, TypeVar, cast

from tapekit.graph.collector import building
from tapekit.graph.graph import Graph
from tapekit.ops.base import Active, Implicit, Op, Value
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.ownership import LARGE

T = TypeVar("T")

State = Any
"""One derivative for each slot: a list, or a dict that answers None for a missing slot."""


Seeds = Mapping[int, Value]
"""By slot. All have the same batch axis or none, but weights of a Hessian never have one."""


class Keep(Enum):
    """Which derivatives a sweep leaves in its state, beside its results."""

    NOTHING = "nothing"
    SECOND_ORDER = "what the Hessian sweep reads"
    EVERYTHING = "everything"


class Kind(NamedTuple):
    """All that decides how a sweep treats a node. Nodes of one kind share their steps."""

    op: Op | None
    active: Active
    small: bool = False
    complex: tuple[bool, ...] | None = None
    """For each operand and then the output, if real and complex values meet."""

    @property
    def plain_elementwise(self) -> Elementwise | None:
        """The operation, if each derivative is a product of arrays of one shape and type."""
        op = self.op
        if type(op) is not Elementwise or self.complex or op.rule.selects:
            return None
        unbroadcast = all(shape == op.shape for shape, on in zip(op.shapes, self.active) if on)
        return op if unbroadcast else None


class Plan:
    """Inputs are free variables: no derivative flows into them from their own nodes, nor through
    the slots in `frozen`. Without `outputs`, all that follows the inputs is on the path."""

    def __init__(
        self,
        graph: Graph,
        inputs: Collection[int],
        outputs: Collection[int] | None,
        frozen: Collection[int] = (),
        within: Collection[int] | None = None,
    ) -> None:
        self.graph = graph
        self.inputs, self.outputs = tuple(inputs), tuple(outputs or ())
        self.free = frozenset(inputs).union(frozen)
        wiring = graph.wiring
        candidates = within if outputs is None else wiring.upstream(outputs, self.free)
        if candidates is None:
            candidates = wiring.downstream(inputs, self.free)
        elif outputs is not None and within is not None:
            candidates = set(candidates).intersection(within)
        self.nodes, self.active = self._varying(sorted(candidates))
        if outputs is not None:
            self.nodes, self.active = self._useful(outputs)
        self.kinds = self._kinds()
        self.foreign = [node for node, kind in zip(self.nodes, self.kinds) if kind.op is None]
        self._steps: dict[Hashable, Any] = {}
        self.shared: dict[Hashable, Any] = {}
        """What the parts of this plan have in common."""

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
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(wiring.outputs[node]):
                nodes.append(node)
                for slot in wiring.inputs[node] + wiring.outputs[node]:
                    if slot in active:
                        wanted.add(slot)
        return nodes[::-1], wanted.union(self.inputs)

    def _kinds(self) -> list[Kind]:
        graph, wiring, is_active = self.graph, self.graph.wiring, self.active.__contains__
        has_complex = graph.has_complex
        known: dict[Hashable, Kind] = {}
        kinds = []
        for node in self.nodes:
            op, ins, outs = graph.ops[node], wiring.inputs[node], wiring.outputs[node]
            types = None
            if has_complex and op is not None:
                types = tuple(graph.spec(slot).dtype.kind == "c" for slot in ins + outs)
                types = types if len(set(types)) > 1 else None
            small = op is not None and graph.spec(outs[0]).size < LARGE
            key = op, tuple(map(is_active, ins)), small, types
            kind = known.get(key)
            if kind is None:
                kind = known[key] = Kind(*key)
            kinds.append(kind)
        return kinds

    def with_ops(self, ops: Iterable[Op | None]) -> Plan:
        """This plan with another operation at each node."""
        other = copy(self)
        other.kinds = [kind._replace(op=op) for kind, op in zip(self.kinds, ops)]
        other._steps, other.shared = {}, {}
        return other

    def part(self, start: int, stop: int, outlives: Callable[[int], bool]) -> Plan:
        """The nodes at these positions. Its outputs are the slots that it has to leave alone."""
        wiring, part = self.graph.wiring, object.__new__(Plan)
        part.graph, part.free, part.shared, part._steps = self.graph, self.free, self.shared, {}
        part.nodes, part.kinds = self.nodes[start:stop], self.kinds[start:stop]
        part.foreign = [node for node, kind in zip(part.nodes, part.kinds) if kind.op is None]
        part.active = (wiring.read_by(part.nodes) | wiring.written_by(part.nodes)) & self.active
        part.inputs, part.outputs = (), tuple(filter(outlives, part.active))
        return part

    def active_outputs(self, node: int) -> Active:
        outputs = self.graph.wiring.outputs[node]
        return tuple(slot in self.active and slot not in self.free for slot in outputs)

    @cached_property
    def curved(self) -> set[int]:
        """The nodes with a second-order term."""
        bends = {k: k.op is None or k.op.is_curved(k.active) for k in set(self.kinds)}
        return {node for node, kind in zip(self.nodes, self.kinds) if bends[kind]}

    @cached_property
    def second_order_tangents(self) -> set[int]:
        ops, wiring = self.graph.ops, self.graph.wiring
        solved = [n for n in self.curved if ops[n] is None or isinstance(ops[n], Implicit)]
        return wiring.read_by(self.curved) | wiring.written_by(solved)

    def steps(self, key: Hashable, build: Callable[[], T]) -> T:
        """A sweep's steps for this plan, built at their first use."""
        if key not in self._steps:
            self._steps[key] = building(build)()
        return cast(T, self._steps[key])

    def new_state(self) -> State:
        slots = len(self.graph.specs)
        # A short path on a long tape must not pay for the tape's length.
        return defaultdict(NoneType) if slots > 32 * len(self.active) else [None] * slots
