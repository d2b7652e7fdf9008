"""Divides the nodes of a replay into units, which run as kernels or in the interpreter."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from pyadjoint.adjfloat import AdjFloatExprBlock

from tapekit.compile.body import Decomposition
from tapekit.compile.decompositions import decomposition_of
from tapekit.graph.graph import Graph
from tapekit.ir.loops import TurnFinder
from tapekit.ops.sparse_products import ConstantProduct

_FEWEST_USES = 4
_FEWEST_NODES, _LEAST_GAIN, _ENTRIES_PER_NODE = 3, 9, 4096
"""A run between interpreted nodes has to repay its copies. Each node gains one, and one more for
so many entries."""


class Structure(NamedTuple):
    """What units must have in common to share code: their operations, and how they are wired.

    An operand `k >= 0` is the unit's node `k`, and `~k` is its input `k`.
    """

    tokens: tuple[int, ...]
    operands: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Unit:
    """Consecutive nodes of one time step. They become one call."""

    start: int
    stop: int
    step: int
    inputs: Sequence[int] = ()


@dataclass
class Gaps:
    """Where most turns of a loop have been left out. See `rolling`."""

    reads: dict[int, list[int]] = field(default_factory=dict)
    """By node: its operands, where they are not those that it was recorded with."""
    before: dict[int, int] = field(default_factory=dict)
    """For the first node after each gap: the last one in it."""
    changing: set[int] = field(default_factory=set)
    """Constants that stand for others too."""
    invariant: set[int] = field(default_factory=set)
    """What all turns read."""
    size: int = 0
    """How many nodes are left out."""


@dataclass
class Layout:
    """The nodes of a replay, and which of them kernels can run.

    A *position* is an index into `nodes`. Slots that no node here writes, or that are `free`, come
    from outside.
    """

    graph: Graph
    nodes: list[int]
    steps: list[int]
    """The time step of each node, where checkpointing divides them."""
    free: Collection[int]
    results: Collection[int]
    gaps: Gaps = field(default_factory=Gaps)
    turns: int = 1
    """How often all of it runs, as the step of a scan."""
    reasons: dict[int, str] = field(default_factory=dict)
    """By position: why a node is interpreted."""

    def __post_init__(self) -> None:
        wiring = self.graph.wiring
        self.writes = list(map(wiring.outputs.__getitem__, self.nodes))
        self.made_at = {s: k for k, slots in enumerate(self.writes) for s in slots}
        for slot in self.free:
            self.made_at.pop(slot, None)
        self.reads = [self.gaps.reads.get(node) or wiring.inputs[node] for node in self.nodes]
        self.last_read = {s: k for k, slots in enumerate(self.reads) for s in slots}
        self.last_read.update(dict.fromkeys(self.results, len(self.nodes)))
        slots = [*self.free, *self.last_read, *chain.from_iterable(self.writes)]
        self._specs = self.graph.specs_of(slots)
        self.forms: list[Any] = [None] * len(self.nodes)
        """A `Decomposition` for each node that has one."""
        self.tokens: list[int] = []
        self._recognise()
        if self.reasons:
            self._leave_short_runs()

    def is_known(self, slot: int) -> bool:
        """Whether a slot is a constant whose value the generated code may depend on."""
        return self.graph.is_constant(slot) and slot not in self.gaps.changing

    def outlives(self, slot: int, unit: Unit) -> bool:
        return self.last_read.get(slot, -1) >= unit.stop

    def _recognise(self) -> None:
        graph, specs, ops = self.graph, self._specs, [*map(self.graph.ops.__getitem__, self.nodes)]
        known: dict[Hashable, tuple[Decomposition | str, int]] = {}
        numbers: dict[Hashable, int] = {}
        uses, identity = Counter(ops), dict(zip(specs, map(id, specs.values()))).__getitem__
        for position, (node, op) in enumerate(zip(self.nodes, ops)):
            slots = *self.reads[position], *self.writes[position]
            key = op, *map(identity, slots)
            if key not in known:
                *operands, output = [specs[slot] for slot in slots] or [None]
                form: Decomposition | str = "it is a foreign block"
                if isinstance(graph.blocks.made.get(node), AdjFloatExprBlock):
                    form = "AdjFloat follows Python's arithmetic; tapekit.array(0.5) compiles"
                elif type(op) is ConstantProduct and self.turns * uses[op] < _FEWEST_USES:
                    form = "its matrix is used too seldom to repay a copy for kernels"
                elif op is not None:
                    form = decomposition_of(op, operands, output)
                shapes = [spec and (spec.shape, spec.continuous) for spec in (*operands, output)]
                token = None if isinstance(form, str) else (*form[:2], *shapes)
                known[key] = form, numbers.setdefault(token, len(numbers))
            form, number = known[key]
            if isinstance(form, str):
                self.reasons[position] = form
            else:
                self.forms[position] = form
            self.tokens.append(number)

    def runs(self) -> Iterator[Unit]:
        """The turns of all loops, cut again around each node that cannot be compiled."""
        count, places, before = len(self.nodes), self.graph.places, self.gaps.before
        numbers = dict[Hashable, int]()
        marks = np.array([numbers.setdefault(place[1:], len(numbers)) for place in places.items])
        earlier = [before.get(node, last) for last, node in pairwise(self.nodes)]
        now, then = (
            marks[np.searchsorted(np.array(places.starts), nodes, "right") - 1]
            for nodes in (self.nodes[1:], earlier)
        )
        changes = (now != then) | (np.diff(self.steps) != 0)
        marked = [0, *(changes.nonzero()[0] + 1).tolist(), count]
        finder = TurnFinder(
            self.graph.sites(self.nodes), self._crossing(), lambda a, b: self.starts(Unit(a, b, 0))
        )
        cuts = {*marked, *(cut for span in pairwise(marked) for cut in finder.cuts(*span))}
        cuts.update(self.reasons, [position + 1 for position in self.reasons])
        for start, stop in pairwise(sorted(cuts)):
            if start not in self.reasons:
                yield Unit(start, stop, self.steps[start])

    def _leave_short_runs(self) -> None:
        for before, after in pairwise([-1, *sorted(self.reasons), len(self.nodes)]):
            unit = Unit(before + 1, after, 0)
            sizes = [self.graph.spec(slot).size for slot in self.written(unit)]
            gain = len(sizes) + sum(sizes) / _ENTRIES_PER_NODE
            if len(sizes) < _FEWEST_NODES or gain < _LEAST_GAIN:
                self.leave(unit, "it is too short a run between interpreted blocks")

    def _crossing(self) -> Any:
        """For each position, how many entries are alive across it."""
        specs, changes = self._specs, [0] * (len(self.nodes) + 2)
        for slot, position in self.made_at.items():
            size = spec.size if (spec := specs[slot]) else 1
            changes[position + 1] += size
            changes[self.last_read.get(slot, position) + 1] -= size
        return np.cumsum(changes, dtype=float)

    def structure(self, unit: Unit) -> Structure:
        """The structure of a unit. It also sets the unit's `inputs`.

        Each use of a constant is an input of its own. Otherwise a turn in which two constants
        happen to be equal would differ from the others.
        """
        made_at, start, operands, inputs = self.made_at, unit.start, list[int](), list[int]()
        numbers: dict[int, int] = {}
        for slots in self.reads[start : unit.stop]:
            for slot in slots:
                number = made_at.get(slot, -1) - start
                if number < 0:
                    if slot not in numbers or self.graph.is_constant(slot):
                        numbers[slot] = ~len(inputs)
                        inputs.append(slot)
                    number = numbers[slot]
                operands.append(number)
        unit.inputs = inputs
        return Structure(tuple(self.tokens[start : unit.stop]), tuple(operands))

    def starts(self, unit: Unit) -> tuple[int, ...]:
        return tuple(
            [at for form in self.forms[unit.start : unit.stop] if form for at in form.starts]
        )

    def written(self, unit: Unit) -> list[int]:
        return [*chain.from_iterable(self.writes[unit.start : unit.stop])]

    def leave(self, unit: Unit, reason: str) -> None:
        """Leaves a unit to the interpreter."""
        self.reasons.update(dict.fromkeys(range(unit.start, unit.stop), reason))

    def interpreted(self) -> list[Unit]:
        """The interpreted nodes, as far as they follow each other within one time step."""
        units: list[Unit] = []
        for position in sorted(self.reasons):
            if units and (units[-1].stop, units[-1].step) == (position, self.steps[position]):
                units[-1].stop += 1
            else:
                units.append(Unit(position, position + 1, self.steps[position]))
        return units
