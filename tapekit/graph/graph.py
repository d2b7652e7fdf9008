"""Everything about a recording that does not depend on the point."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

import numpy as np

from tapekit.graph.calls import Call, Source
from tapekit.graph.levels import Levels
from tapekit.graph.place import Place, file_and_line
from tapekit.graph.spelling import is_tried
from tapekit.graph.statements import Sites
from tapekit.graph.wiring import LEAF, Wiring
from tapekit.ir.types import Spec

if TYPE_CHECKING:
    from tapekit.ir.op import Op


class Graph:
    """Parallel lists by node and by slot. It only ever grows.

    A node with an operation has one output. A *foreign* node has no operation, and runs through
    its block's own methods.
    """

    def __init__(self) -> None:
        self.wiring = Wiring()
        self.ops: list[Op | None] = []
        self.blocks: list[Any] = []
        self.places: list[Place] = []
        self.sources: list[Source | None] = []
        self.calls: list[Call | None] = []
        self.variables: list[Any] = []
        """By slot: the block variable, or None for a constant."""
        self.specs: list[Spec | None] = []
        """By slot: None for a value of a foreign type, which lives on its block variable."""
        self.foreign: list[int] = []
        self.guards: list[int] = []
        self.tried: list[int] = []
        """Nodes whose failure the program may catch, so that their success is a guard too."""
        self.has_tests = False
        """Whether any node has two sides, as a comparison has."""
        self.placeholders: list[int] = []
        """Slots of pyadjoint `Placeholder`s."""
        self.refusals: list[tuple[int, str, Any]] = []
        """Those that the program caught: the count of nodes then, the text, and the variable."""
        self._real_slots = 0

    @property
    def has_complex(self) -> bool:
        specs = self.specs
        while self._real_slots < len(specs):
            if (spec := specs[self._real_slots]) is not None and spec.dtype.kind == "c":
                return True
            self._real_slots += 1
        return False

    def add_slot(self, variable: Any, spec: Spec | None, producer: int = LEAF) -> int:
        self.variables.append(variable)
        self.specs.append(spec)
        self.wiring.producer.append(producer)
        return len(self.specs) - 1

    def add_node(
        self,
        op: Op | None,
        block: Any,
        inputs: tuple[int, ...],
        outputs: tuple[int, ...],
        place: Place,
        source: Source | None,
        call: Call | None,
    ) -> None:
        node, wiring = len(self.ops), self.wiring
        self.ops.append(op)
        self.blocks.append(block)
        self.places.append(place)
        self.sources.append(source)
        self.calls.append(call)
        wiring.inputs.append(inputs)
        wiring.outputs.append(outputs)
        if op is None:
            self.foreign.append(node)
        elif op.is_guard:
            self.guards.append(node)
        elif getattr(self.variables[outputs[0]], "sides", ()):
            self.has_tests = True
        if op and op.can_fail and not op.is_guard and source and is_tried(source):
            self.tried.append(node)

    def cut_back(self, nodes: int, slots: int) -> None:
        """Take back what an interrupted step of recording has added."""
        wiring = self.wiring
        for by_node in self.ops, self.blocks, self.places, self.sources, self.calls:
            del by_node[nodes:]
        del wiring.inputs[nodes:], wiring.outputs[nodes:], wiring.producer[slots:]
        del self.variables[slots:], self.specs[slots:]
        for listed in self.foreign, self.guards, self.tried:
            listed[:] = [node for node in listed if node < nodes]
        wiring.forget_consumers()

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

    def sites(self, nodes: Iterable[int]) -> Any:
        """A number for the place in the program that recorded each of these."""
        sources, ops, numbers = self.sources, self.ops, dict[Hashable, int]()
        # Hashing a code object is slow.
        keys = (
            ((at := sources[node]) and (id(at[0]), at[1]), (op := ops[node]) and op.name)
            for node in nodes
        )
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys])

    def label(self, node: int) -> str:
        block, op = self.blocks[node], self.ops[node]
        name = getattr(block, "tf_name", None)
        if name is not None:
            return str(name() if callable(name) else name)
        return type(block).__name__ if op is None else op.name

    def is_argument(self, node: int) -> bool:
        """Whether it may be one of the copies that `trace` makes around the function."""
        return (op := self.ops[node]) is not None and op.name in ("array", "output")

    def calls_of(self, nodes: Iterable[int]) -> Iterator[Call | None]:
        """Those that decide which function all of `nodes` are inside."""
        return map(self.calls.__getitem__, filterfalse(self.is_argument, nodes))

    def levels(self, *calls: Call | None) -> Levels:
        """As seen from the function that holds the first node, the last one and `calls`."""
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
        """The same for one that is not in the graph yet."""
        scope = self.levels(call).scope(place, source, call)
        words = [f"block {label!r}", f"in scope {scope!r}" if scope else "at the top level"]
        if place.iteration is not None:
            words.append(f"at step {place.iteration.number}")
        if source is not None:
            words.append("({}:{})".format(*file_and_line(source)))
        return " ".join(words)
