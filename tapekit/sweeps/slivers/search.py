"""Finds the suspects of a path, and runs the sweeps that judge them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter

import numpy as np

from tapekit.errors import MissingRuleError
from tapekit.graph.flow import Flow, Selection
from tapekit.graph.spelling import is_assertion
from tapekit.ir.collector import building
from tapekit.ir.types import Value
from tapekit.ops.discrete import Guard
from tapekit.sweeps.foreign_vectors import from_vector, to_vector
from tapekit.sweeps.nearby import random_direction
from tapekit.sweeps.point import Lookup, Point
from tapekit.sweeps.replay import read
from tapekit.sweeps.slivers import bands, bisections, tolerances
from tapekit.sweeps.slivers.margins import InnerGuards, Suspect, tests_of
from tapekit.sweeps.slivers.passes import Passes
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Seeds, Subgraph


class _Inner:
    """The suspect of an `InnerGuards`. Its verdict holds for one point only."""

    def __init__(self, op: InnerGuards, node: int, operands: Sequence[int]) -> None:
        self.op, self.node, self.operands, self.reads = op, node, operands, set(operands)

    def judge(self, value: Lookup, tangent: Lookup) -> bool:
        self.op.refuse_slivers(list(map(value, self.operands)), list(map(tangent, self.operands)))
        return False


class Search:
    """While the guards hold, so does the verdict, unless all tangents of a margin were zero."""

    def __init__(self, subgraph: Subgraph, guards: Sequence[int]) -> None:
        self.subgraph, self.guards = subgraph, guards
        self._is_settled, self._moves = False, -1

    def run(self, store: Store, point_of: Callable[[Subgraph], Point]) -> None:
        """Raise if the path is a sliver. `point_of` brings the path up to date first."""
        subgraph = self.subgraph
        if self._is_settled or self._moves == store.moves:
            return
        passes = Passes(store, subgraph)
        suspects, narrow = self._suspects(store, passes)
        with np.errstate(all="ignore"):
            is_settled = True
            if suspects:
                watched = {s for suspect in suspects for s in suspect.reads if self._has(s)}
                frozen = subgraph.free.difference(subgraph.inputs)
                here = point_of(Subgraph(store.graph, subgraph.inputs, sorted(watched), frozen))
                is_settled = self._judge(here, suspects)
            if narrow:
                is_settled &= tolerances.judge(store, subgraph, narrow, passes)
        self._is_settled, self._moves = is_settled, store.moves

    def has_suspects(self, store: Store) -> bool:
        """Whether the path may be a sliver at any point. It runs nothing."""
        return any(self._suspects(store, Passes(store, self.subgraph)))

    def _has(self, slot: int) -> bool:
        return not self.subgraph.graph.is_constant(slot)

    @building
    def _suspects(
        self, store: Store, passes: Passes
    ) -> tuple[list[Suspect], list[tolerances.Band]]:
        graph, subgraph = self.subgraph.graph, self.subgraph
        wiring = graph.wiring
        flow = Flow(wiring, wiring.first_after(subgraph.inputs), len(graph.ops), subgraph.free)
        following = flow.after(flow.reading(subgraph.inputs))
        leading = flow.before(flow.making([*subgraph.outputs, *self.guards]), following)
        moving, nodes = Selection(flow.start, following), set(flow.numbers(leading))
        guards = {
            node: tests_of(graph, node)
            for node in map(wiring.producer.__getitem__, self.guards)
            if node in moving and isinstance(graph.ops[node], Guard)
            if not ((source := graph.sources[node]) and is_assertion(source))
        }
        # A foreign block has no private replay.
        has_foreign = not nodes.isdisjoint(graph.foreign)
        found = [
            *bisections.suspects(store, subgraph, nodes),
            *bands.suspects(passes, guards, has_foreign),
            *(
                _Inner(op, node, wiring.inputs[node])
                for node in map(wiring.producer.__getitem__, self.guards)
                if node in moving and isinstance(op := graph.ops[node], InnerGuards)
            ),
        ]
        return sorted(found, key=attrgetter("node")), tolerances.suspects(subgraph, guards)

    def _judge(self, here: Point, suspects: list[Suspect]) -> bool:
        directions, verdicts = self._directions(here.store), list[bool]()

        def see(value: Lookup, tangent: Lookup) -> None:
            verdicts.append(suspects[len(verdicts)].judge(value, tangent))

        places = [(each.node, tuple(filter(self._has, each.reads))) for each in suspects]
        try:
            here.watch(directions, places, see)
        except MissingRuleError:
            tangent = cache(lambda slot: self._by_adjoint(here, slot, directions))
            while len(verdicts) < len(suspects):
                see(partial(read, here.store), tangent)
        finally:
            here.store.drop(here.function.outputs)
        return all(verdicts)

    def _directions(self, store: Store) -> dict[int, Value]:
        graph, random, directions = self.subgraph.graph, np.random.default_rng(0), {}
        for slot in self.subgraph.inputs:
            variable, spec = graph.variables[slot], graph.specs[slot]
            with suppress(MissingRuleError):  # A foreign type need not show its entries.
                point = read(store, slot) if spec else to_vector(variable, variable.output)
                direction = random_direction(point, random)
                directions[slot] = direction if spec else from_vector(variable, direction)
        return directions

    def _by_adjoint(self, here: Point, slot: int, directions: Seeds) -> Value:
        """Where a block has no tangent: the size of one, from a gradient with the same weights."""
        graph = self.subgraph.graph
        if slot not in here.function.active:
            return None
        shape = graph.spec(slot).shape
        weights = np.random.default_rng(0).choice([-1.0, 1.0], shape) / np.prod(shape) ** 0.5
        parts = zip(self.subgraph.inputs, here.gradient({slot: np.asarray(weights)[()]}))
        slope = sum(
            np.vdot(part, directions[s]) for s, part in parts if part is not None and graph.specs[s]
        )
        return np.full(shape, slope)[()]
