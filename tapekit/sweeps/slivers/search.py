"""Finds the suspects of a path, and runs the sweeps that judge them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter

import numpy as np

from tapekit.errors import MissingRuleError
from tapekit.graph.collector import building
from tapekit.graph.spelling import is_assertion
from tapekit.ops.base import Value
from tapekit.ops.discrete import Guard
from tapekit.sweeps.foreign_values import from_vector, to_vector
from tapekit.sweeps.nearby import random_direction
from tapekit.sweeps.plan import Plan, Seeds, State
from tapekit.sweeps.replay import read
from tapekit.sweeps.runner import Runner
from tapekit.sweeps.slivers import bands, bisections, tolerances
from tapekit.sweeps.slivers.margins import Lookup, Suspect, tests_of
from tapekit.sweeps.slivers.passes import Passes
from tapekit.sweeps.store import Store


class Search:
    """While the guards hold, so does the verdict, unless all tangents of a margin were zero."""

    def __init__(self, plan: Plan, guards: Sequence[int]) -> None:
        self.plan, self.guards = plan, guards
        self._is_settled, self._moves = False, -1

    def run(self, store: Store, runner_for: Callable[[Plan], Runner]) -> None:
        """Raise if the path is a sliver. `runner_for` brings the path up to date first."""
        plan = self.plan
        if self._is_settled or self._moves == store.moves:
            return
        passes = Passes(store, plan)
        suspects, narrow = self._suspects(store, passes)
        with np.errstate(all="ignore"):
            is_settled = True
            if suspects:
                watched = {s for suspect in suspects for s in suspect.reads if self._has(s)}
                frozen = plan.free.difference(plan.inputs)
                runner = runner_for(Plan(store.graph, plan.inputs, sorted(watched), frozen))
                is_settled = self._judge(runner, suspects)
            if narrow:
                is_settled &= tolerances.judge(store, plan, narrow, passes)
        self._is_settled, self._moves = is_settled, store.moves

    def _has(self, slot: int) -> bool:
        return self.plan.graph.variables[slot] is not None

    @building
    def _suspects(
        self, store: Store, passes: Passes
    ) -> tuple[list[Suspect], list[tolerances.Band]]:
        graph, plan = self.plan.graph, self.plan
        wiring = graph.wiring
        moving = wiring.downstream(plan.inputs, plan.free)
        nodes = moving & wiring.upstream([*plan.outputs, *self.guards], plan.free)
        guards = {
            node: tests_of(graph, node)
            for node in map(wiring.producer.__getitem__, self.guards)
            if node in moving and isinstance(graph.ops[node], Guard)
            if not ((source := graph.sources[node]) and is_assertion(source))
        }
        # A foreign block has no private replay.
        has_foreign = not nodes.isdisjoint(graph.foreign)
        found = [
            *bisections.suspects(store, plan, nodes),
            *bands.suspects(passes, guards, has_foreign),
        ]
        return sorted(found, key=attrgetter("node")), tolerances.suspects(plan, guards)

    def _judge(self, runner: Runner, suspects: list[Suspect]) -> bool:
        directions, waiting = self._directions(runner.store), suspects[::-1]
        verdicts, value = [], partial(read, runner.store)

        def judge_up_to(node: int, tangent: Lookup) -> None:
            while waiting and waiting[-1].node <= node:
                verdicts.append(waiting.pop().judge(value, tangent))

        def see(node: int, tangents: State) -> None:
            judge_up_to(node, tangents.__getitem__)

        try:
            runner.watch(directions, see)
        except MissingRuleError:
            tangent = cache(lambda slot: self._by_adjoint(runner, slot, directions))
            judge_up_to(len(self.plan.graph.ops), tangent)
        finally:
            runner.store.drop(runner.plan.outputs)
        return all(verdicts)

    def _directions(self, store: Store) -> dict[int, Value]:
        graph, random, directions = self.plan.graph, np.random.default_rng(0), {}
        for slot in self.plan.inputs:
            variable, spec = graph.variables[slot], graph.specs[slot]
            with suppress(MissingRuleError):  # A foreign type need not show its entries.
                point = read(store, slot) if spec else to_vector(variable, variable.output)
                direction = random_direction(point, random)
                directions[slot] = direction if spec else from_vector(variable, direction)
        return directions

    def _by_adjoint(self, runner: Runner, slot: int, directions: Seeds) -> Value:
        """Where a block has no tangent: the size of one, from a gradient with the same weights."""
        graph = self.plan.graph
        if slot not in runner.plan.active:
            return None
        shape = graph.spec(slot).shape
        weights = np.random.default_rng(0).choice([-1.0, 1.0], shape) / np.prod(shape) ** 0.5
        parts = zip(self.plan.inputs, runner.gradient({slot: np.asarray(weights)[()]}))
        slope = sum(
            np.vdot(part, directions[s]) for s, part in parts if part is not None and graph.specs[s]
        )
        return np.full(shape, slope)[()]
