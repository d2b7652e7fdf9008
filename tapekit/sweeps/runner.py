"""Whole derivatives of one plan, from seeds to results. Functionals use sweeps through this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tapekit.errors import SolveError
from tapekit.ops import kinks
from tapekit.ops.base import Op, Shape, Value, total
from tapekit.sweeps import adjoint, hessian, tangent
from tapekit.sweeps.foreign_values import detached
from tapekit.sweeps.needless_nan import PLAIN, Attempt, further_attempts, has_nan
from tapekit.sweeps.plan import Keep, Plan, Seeds, State
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.replay import refresh
from tapekit.sweeps.store import Store
from tapekit.sweeps.sweep import Steps, Sweep
from tapekit.sweeps.tie_sides import has_ties, with_sides


class _FirstOrder(NamedTuple):
    plan: Plan
    weights: Seeds
    prepared: State


class Runner:
    """Expects the values on the plan's path to be up to date.

    A result is None where it is zero, and may be a view of a seed or of another result.
    """

    def __init__(
        self, store: Store, plan: Plan, progress: Progress = silent, keep: Keep = Keep.NOTHING
    ) -> None:
        self.store, self.plan, self.progress, self.keep = store, plan, progress, keep
        self.state: State = None
        """What the last sweep left, by slot. `keep` says how much that is."""

    def gradient(self, weights: Seeds) -> list[Value]:
        """The adjoint of each input."""

        def run(attempt: Attempt) -> State:
            plan = attempt.changed(self.store, self.plan)
            if plan.foreign and self.keep is Keep.NOTHING:
                # Their adjoint sweep is dear, and optimisers ask for it before a Hessian action.
                return self._first_order(plan, weights, again=True)
            return adjoint.run(self.store, plan, weights, self.keep, self.progress)

        return self._results(run, self.plan.inputs, [weights], {})

    def tangent(self, directions: Seeds, columns: Sequence[Shape] | None = None) -> list[Value]:
        """The tangent of each output. With a batch axis, foreign blocks need its `columns`."""

        def run(attempt: Attempt) -> State:
            plan = attempt.changed(self.store, self.plan)
            return tangent.run(self.store, plan, directions, self.keep, self.progress, columns)

        with self.refusing_kinks():
            return self._results(run, self.plan.outputs, [], directions)

    def hessian(self, weights: Seeds, directions: Seeds, seeds: Seeds) -> list[Value]:
        """The derivative of `gradient(weights)` along `directions`, plus `gradient(seeds)`."""
        store, plan = self.store, self.plan
        if store.last_sides is None or store.last_sides[:2] != (plan, store.epoch):
            found = self._hessian_without_ties(weights, directions, seeds)
            sided = plan if found else with_sides(store, plan, self._own(directions), self._push)
            store.last_sides = plan, store.epoch, sided
            if found:
                return found
        runner = self._on(store.last_sides[2])
        is_stored = all(map(self._is_stored, plan.inputs))
        if runner.plan is not plan and seeds and is_stored and self.keep is Keep.NOTHING:
            # The seeds meet the slopes of a gradient, so that a solve's Hessian stays symmetric.
            return list(
                map(total, zip(runner._hessian(weights, directions, {}), self.gradient(seeds)))
            )
        found, self.state = runner._hessian(weights, directions, seeds), runner.state
        return found

    def _on(self, plan: Plan) -> Runner:
        return Runner(self.store, plan, self.progress, self.keep)

    def _push(self, plan: Plan, directions: Seeds) -> None:
        tangent.run(self.store, plan, directions)

    def _hessian_without_ties(
        self, weights: Seeds, directions: Seeds, seeds: Seeds
    ) -> list[Value] | None:
        is_tied = has_ties(self.store, self.plan)
        return None if is_tied else self._hessian(weights, directions, seeds)

    def _hessian(self, weights: Seeds, directions: Seeds, seeds: Seeds) -> list[Value]:
        store, progress = self.store, self.progress

        def run(attempt: Attempt) -> State:
            plan = attempt.changed(store, self.plan)
            prepared = self._first_order(plan, weights)
            tangents = tangent.run(store, plan, directions, Keep.SECOND_ORDER, progress)
            return hessian.run(store, plan, prepared, tangents, seeds, self.keep, progress)

        return self._results(run, self.plan.inputs, [weights, seeds], directions)

    def watch(self, directions: Seeds, see: Callable[[int, State], None]) -> None:
        """A tangent sweep that calls `see(node, tangents)` once it has got as far as `node`.

        The values and tangents of the outputs that were computed since the last call are at hand.
        """
        refresh(self.store, self.plan.outputs)
        see(len(self.plan.graph.ops), tangent.run(self.store, self.plan, directions))

    def forward(self, name: str, steps: Steps, state: State) -> State:
        """Run any other forward sweep, given as one step for each node of the plan."""
        with self.refusing_kinks():
            return Sweep(self.store).run(name, steps, state, self.progress)

    @contextmanager
    def refusing_kinks(self) -> Iterator[None]:
        """Around a forward sweep. If that met a kink, an adjoint tells if the outputs feel it.

        Without outputs, the last result stands for them.
        """
        with kinks.watched() as met:
            yield
        if met:
            plan, state = self.plan, self.state
            wiring = plan.graph.wiring
            ends = plan.outputs or wiring.outputs[plan.nodes[-1]]
            if not all(map(self._is_stored, ends)):
                # No weights can be made up for a foreign type, so what leads to it stands in.
                ends += tuple(wiring.read_by(plan.foreign) & plan.active)
            self._probe(ends)
            if self.keep is Keep.EVERYTHING:
                self._blank_kinked(state, met)
            self.state = state

    def _probe(self, slots: Sequence[int]) -> None:
        """Raise if a kink reaches these slots."""
        random, specs = np.random.default_rng(0), self.plan.graph.specs
        self.gradient(
            {
                slot: random.uniform(1, 2, spec.shape).astype(spec.dtype)[()]
                for slot in slots
                if (spec := specs[slot])
            }
        )

    def _blank_kinked(self, tangents: State, met: set[Op]) -> None:
        """The values on the way that have no derivative get NaN, and not a one-sided one."""
        graph, kinked = self.plan.graph, set[int]()
        for node in self.plan.nodes:
            if graph.ops[node] in met or not kinked.isdisjoint(graph.wiring.inputs[node]):
                for slot in graph.wiring.outputs[node]:
                    if tangents[slot] is None or not self._is_stored(slot):
                        kinked.add(slot)
                        continue
                    try:
                        self._probe([slot])
                    except SolveError:
                        kinked.add(slot)
                        tangents[slot] = np.nan * tangents[slot]

    def _first_order(self, plan: Plan, weights: Seeds, again: bool = False) -> State:
        store = self.store
        last: _FirstOrder | None = store.last_adjoint
        if again or last is None or last.plan is not plan or not self._same(last.weights, weights):
            last = store.last_adjoint = None
            state = adjoint.run(store, plan, self._own(weights), Keep.SECOND_ORDER, self.progress)
            last = _FirstOrder(plan, weights, hessian.prepare(store, plan, state))
            store.last_adjoint = last
        return last.prepared

    def _is_stored(self, slot: int) -> bool:
        return self.plan.graph.specs[slot] is not None

    def _own(self, seeds: Seeds) -> Seeds:
        """A sweep adds into seeds of foreign types, so one that may be repeated takes copies."""
        return {s: seed if self._is_stored(s) else detached(seed) for s, seed in seeds.items()}

    def _same(self, old: Seeds, new: Seeds) -> bool:
        return old.keys() == new.keys() and all(
            self._is_stored(slot) and np.array_equal(old[slot], new[slot]) for slot in old
        )

    def _results(
        self,
        run: Callable[[Attempt], State],
        slots: Sequence[int],
        weights: Sequence[Seeds],
        directions: Seeds,
    ) -> list[Value]:
        self.state = run(PLAIN)
        if not self.plan.foreign and self._has_nan(slots):
            for attempt in further_attempts(self.store, self.plan, weights, directions):
                self.state = run(attempt)
                if not self._has_nan(slots):
                    break
        return [self.state[slot] for slot in slots]

    def _has_nan(self, slots: Sequence[int]) -> bool:
        return has_nan(self.state[slot] for slot in slots if self._is_stored(slot))
