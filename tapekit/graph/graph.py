"""Everything about a recording that does not depend on the point."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import filterfalse
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tapekit.context import locked
from tapekit.graph.calls import Call, Source, source_key
from tapekit.graph.columns import Coded, Column, OnDemand, Runs, gathered
from tapekit.graph.levels import Levels
from tapekit.graph.logs import CallLog, SideLog
from tapekit.graph.place import Place, file_and_line
from tapekit.graph.spelling import is_tried
from tapekit.graph.statements import Sites
from tapekit.graph.wiring import LEAF, Wiring
from tapekit.ir.types import Indices, Mask, Spec, is_complex, is_continuous, make_spec

if TYPE_CHECKING:
    from tapekit.ir.op import Op


class Kind(NamedTuple):
    """What the nodes from one instruction have in common, in each iteration of a loop."""

    number: int
    spec: Spec | None
    """The spec of the output, unless the node is foreign."""
    kept: tuple[int, ...]
    """`Op.kept`, for the operands that were taped."""
    is_listed: bool
    """Whether its nodes go into the graph's `foreign`, `guards` or `tried`."""


class _Specs(Column[Spec | None]):
    def __init__(self, producer: array[int], kinds: Coded[Kind]) -> None:
        super().__init__(producer)
        self._producer, self._codes, self._kinds = producer, kinds.codes, kinds.table
        self.given: dict[int, Spec | None] = {}

    def __getitem__(self, slot: int) -> Spec | None:
        if slot in self.given:
            return self.given[slot]
        return self._kinds[self._codes[self._producer[slot]]].spec


class Graph:
    """Columns by node and by slot. It only ever grows.

    A node with an operation has one output. A *foreign* node has no operation, and runs through
    its block's own methods.
    """

    new_variable: ClassVar[Callable[[Spec | None, Any, int], Any]]
    """Makes a block variable from its spec, home and slot. `arrays/` sets it."""
    new_block: ClassVar[Callable[[Any, Any, tuple[int, ...], int], Any]]
    """Makes a block from its operation, `variables`, and its input and output slots. `tape/` sets
    it."""

    def __init__(self, home: Callable[[Wiring], Any] = lambda wiring: None) -> None:
        self.wiring = wiring = Wiring()
        self.home = own = home(wiring)
        """What the block variables hold in place of the recording itself."""
        codes = array("i")
        self.kinds, self.ops = Coded[Kind](codes), Coded["Op | None"](codes)
        self.sources = Coded[Source | None](codes)
        self.varies = array("i")
        """By kind: whether a derivative may pass through it."""
        self._kinds: dict[Hashable, Kind] = {}
        self.places, self.calls = Runs[Place](codes), CallLog(codes)
        self.specs = specs = _Specs(wiring.producer, self.kinds)
        """By slot: None for a value of a foreign type, which lives on its block variable."""
        ops, producer = self.ops, wiring.producer
        self.variables = variables = OnDemand(
            producer,
            lambda s: None if producer[s] == LEAF else Graph.new_variable(specs[s], own, s),
        )
        """By slot: the block variable, or None for a constant."""
        self.blocks = OnDemand(
            codes,
            lambda n: Graph.new_block(ops[n], variables, wiring.inputs[n], *wiring.outputs[n]),
        )
        self.foreign: list[int] = []
        self.guards: list[int] = []
        self.tried: list[int] = []
        """Nodes whose failure the program may catch, so that their success is a guard too."""
        self.sides = SideLog()
        self.has_complex = False
        self.placeholders: list[int] = []
        """Slots of pyadjoint `Placeholder`s."""
        self.refusals: list[tuple[int, str, Any]] = []
        """Refusals that the program caught: the count of nodes then, the text, and the variable."""
        self.conversions: list[tuple[int, int, Source]] = []
        """Results of calls that became plain: the count of nodes then, the slot, and the line."""

    @property
    def has_tests(self) -> bool:
        """Whether any node compares two values, or chooses between them."""
        return bool(self.sides.nodes)

    def is_constant(self, slot: int) -> bool:
        return self.wiring.producer[slot] == LEAF and slot not in self.variables.made

    def add_slot(self, variable: Any, spec: Spec | None, producer: int = LEAF) -> int:
        """Add a value. A leaf without a variable is a constant. Others get theirs on demand."""
        slot = len(self.wiring.producer)
        if variable is not None:
            self.variables.made[slot] = variable
        self.specs.given[slot] = spec
        self.has_complex |= is_complex(spec)
        self.wiring.producer.append(producer)
        return slot

    def add_node(
        self,
        op: Op | None,
        block: Any,
        inputs: Sequence[int],
        outputs: tuple[int, ...],
        place: Place,
        source: Source | None,
        call: Call | None,
    ) -> None:
        """Add a node whose outputs have their slots already. Only a foreign one needs a `block`."""
        node, wiring = len(self.ops), self.wiring
        if block is not None:
            self.blocks.made[node] = block
        if len(outputs) != 1:
            wiring.outputs.others[node] = outputs
        spec = None if op is None else self.specs.given.pop(outputs[0])
        kind = self.kind(op, source, spec and spec.shape, spec and spec.dtype)
        self.append(kind, list(inputs), min(outputs, default=len(wiring.producer)), place, call)

    def kind(
        self, op: Op | None, source: Source | None, shape: Any, dtype: Any, active: Mask = ()
    ) -> Kind:
        # Hashing a code object is slow.
        code, offset = source or (None, 0)
        key = op, id(code), offset, shape, dtype, active
        kind = self._kinds.get(key)
        if kind is None:
            spec = None if op is None else make_spec(shape, dtype)
            is_listed = not op or op.is_guard or bool(op.can_fail and source and is_tried(source))
            kind = Kind(len(self.varies), spec, op.kept(active) if op else (), is_listed)
            self.kinds.define(kind.number, kind)
            self.ops.define(kind.number, op)
            self.sources.define(kind.number, source)
            self.has_complex |= is_complex(spec)
            self.varies.append(not op or (op.differentiable and is_continuous(spec)))
            self._kinds[key] = kind
        return kind

    def append(
        self, kind: Kind, inputs: list[int], output: int, place: Place, call: Call | None
    ) -> None:
        wiring, codes = self.wiring, self.kinds.codes
        node, operands = len(codes), wiring.inputs.entries
        if place is not self.places.last:
            self.places.begin(node, place)
        if call is not self.calls.last:
            self.calls.begin(node, call)
        operands.fromlist(inputs)
        wiring.inputs.bounds.append(len(operands))
        wiring.outputs.first.append(output)
        codes.append(kind.number)
        if kind.is_listed:
            op = self.ops[node]
            (self.foreign if op is None else self.guards if op.is_guard else self.tried).append(
                node
            )

    @locked
    def replace(self, node: int, op: Op) -> None:
        """Give a node another operation, which has the same value."""
        spec = self.spec(self.wiring.outputs[node][0])
        self.kinds.codes[node] = self.kind(op, self.sources[node], spec.shape, spec.dtype).number

    def cut_back(self, nodes: int, slots: int) -> None:
        """Take back what an interrupted step of recording has added."""
        for slot in range(slots, len(self.specs) + 1):
            self.variables.made.pop(slot, None)
            self.specs.given.pop(slot, None)
        self.blocks.made.pop(nodes, None)
        del self.kinds.codes[nodes:]
        for column in self.places, self.calls, self.sides:
            column.cut_back(nodes)
        self.wiring.cut_back(nodes, slots)
        for listed in self.foreign, self.guards, self.tried:
            listed[:] = [node for node in listed if node < nodes]

    def op(self, node: int) -> Op:
        """The operation of a node that is known not to be foreign."""
        op = self.ops[node]
        assert op is not None
        return op

    def spec(self, slot: int) -> Spec:
        """The spec of a slot that is known not to be foreign."""
        spec = self.specs[slot]
        assert spec is not None
        return spec

    def specs_of(self, slots: Sequence[int]) -> dict[int, Spec | None]:
        """The specs of many slots, faster than one at a time."""
        given, table = self.specs.given, [kind.spec for kind in self.kinds.table]
        made = [slot for slot in slots if slot not in given]
        kinds = gathered(self.kinds.codes, gathered(self.wiring.producer, np.array(made, int)))
        found = dict(zip(made, map(table.__getitem__, kinds.tolist())))
        return found | {slot: given[slot] for slot in given.keys() & slots}

    def sites(self, nodes: Sequence[int] | Indices) -> Indices:
        """For each of `nodes`, a number for the place in the program that recorded it."""
        kinds, which = np.unique(
            gathered(self.kinds.codes, np.asarray(nodes, int)), return_inverse=True
        )
        sources, ops, numbers = self.sources.table, self.ops.table, dict[Hashable, int]()
        keys = (
            (source_key(sources[kind]), (op := ops[kind]) and op.name) for kind in kinds.tolist()
        )
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys])[which]

    def label(self, node: int) -> str:
        block, op = self.blocks.made.get(node), self.ops[node]
        name = getattr(block, "tf_name", None)
        if name is not None:
            return str(name() if callable(name) else name)
        return type(block).__name__ if op is None else op.name

    def is_argument(self, node: int) -> bool:
        """Whether a node may be a copy that `trace` makes of an argument or of a result."""
        return (op := self.ops[node]) is not None and op.name in ("array", "output")

    def calls_of(self, nodes: Iterable[int]) -> Iterator[Call | None]:
        """The calls that recorded `nodes`, leaving out the copies that `trace` makes."""
        return map(self.calls.__getitem__, filterfalse(self.is_argument, nodes))

    def levels(self, *calls: Call | None) -> Levels:
        """Scopes as seen from the function that holds the first node, the last one and `calls`."""
        nodes = range(len(self.ops))
        ends = [next(self.calls_of(inwards), None) for inwards in (nodes, nodes[::-1])]
        return Levels([*ends, *calls], Sites())

    def describe(self, node: int) -> str:
        """A node as error messages name it."""
        where = self.places[node], self.sources[node], self.calls[node]
        return self.describe_new(self.label(node), *where)

    def describe_new(
        self, label: str, place: Place, source: Source | None, call: Call | None
    ) -> str:
        """`describe` for a node that is not in the graph yet."""
        scope = self.levels(call).scope(place, source, call)
        words = [f"block {label!r}", f"in scope {scope!r}" if scope else "at the top level"]
        if place.iteration is not None:
            words.append(f"at step {place.iteration.number}")
        if source is not None:
            words.append("({}:{})".format(*file_and_line(source)))
        return " ".join(words)
