"""Whole derivatives of one plan, from seeds to results. Functionals use sweeps through this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from tapekit.ops import kinks
from tapekit.ops.base import Shape, Value
from tapekit.sweeps import adjoint, hessian, tangent
from tapekit.sweeps.foreign_values import detached
from tapekit.sweeps.needless_nan import has_nan, masked_plan
from tapekit.sweeps.plan import Keep, Plan, State
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.steady import further_plans
from tapekit.sweeps.store import Store
from tapekit.sweeps.sweep import Steps, Sweep

Seeds = Mapping[int, Value]
"""By slot. All have the same batch axis or none, but weights of a Hessian never have one."""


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

        def attempt(plan: Plan) -> State:
            if plan.foreign and self.keep is Keep.NOTHING:
                # Their adjoint sweep is dear, and optimisers ask for it before a Hessian action.
                return self._first_order(plan, weights, again=True)
            return adjoint.run(self.store, plan, weights, self.keep, self.progress)

        return self._results(attempt, self.plan.inputs, [weights], {})

    def tangent(self, directions: Seeds, columns: Sequence[Shape] | None = None) -> list[Value]:
        """The tangent of each output. With a batch axis, foreign blocks need its `columns`."""

        def attempt(plan: Plan) -> State:
            return tangent.run(self.store, plan, directions, self.keep, self.progress, columns)

        with self.refusing_kinks():
            return self._results(attempt, self.plan.outputs, [], directions)

    def hessian(self, weights: Seeds, directions: Seeds, seeds: Seeds) -> list[Value]:
        """The derivative of `gradient(weights)` along `directions`, plus `gradient(seeds)`."""
        store, progress = self.store, self.progress

        def attempt(plan: Plan) -> State:
            prepared = self._first_order(plan, weights)
            tangents = tangent.run(store, plan, directions, Keep.SECOND_ORDER, progress)
            return hessian.run(store, plan, prepared, tangents, seeds, self.keep, progress)

        return self._results(attempt, self.plan.inputs, [weights, seeds], directions)

    def forward(self, name: str, steps: Steps, state: State) -> State:
        """Run any other forward sweep, given as one step for each node of the plan."""
        with self.refusing_kinks():
            return Sweep(self.store).run(name, steps, state, self.progress)

    @contextmanager
    def refusing_kinks(self) -> Iterator[None]:
        """Around a forward sweep. If that met a kink, an adjoint tells if the outputs feel it."""
        with kinks.watched() as met:
            yield
        if met:
            plan, random, state = self.plan, np.random.default_rng(0), self.state
            ends = plan.outputs or plan.active - plan.graph.wiring.read_by(plan.nodes)
            specs = {slot: spec for slot in ends if (spec := plan.graph.specs[slot])}
            self.gradient(
                {
                    s: random.uniform(1, 2, spec.shape).astype(spec.dtype)[()]
                    for s, spec in specs.items()
                }
            )
            self.state = state

    def _first_order(self, plan: Plan, weights: Seeds, again: bool = False) -> State:
        store = self.store
        last: _FirstOrder | None = store.last_adjoint
        if again or last is None or last.plan is not plan or not self._same(last.weights, weights):
            last = store.last_adjoint = None
            # The sweep adds into seeds of foreign types.
            seeds = {s: w if self._is_stored(s) else detached(w) for s, w in weights.items()}
            state = adjoint.run(store, plan, seeds, Keep.SECOND_ORDER, self.progress)
            last = _FirstOrder(plan, weights, hessian.prepare(store, plan, state))
            store.last_adjoint = last
        return last.prepared

    def _is_stored(self, slot: int) -> bool:
        return self.plan.graph.specs[slot] is not None

    def _stored(self, seeds: Seeds) -> Seeds:
        return {slot: seed for slot, seed in seeds.items() if self._is_stored(slot)}

    def _same(self, old: Seeds, new: Seeds) -> bool:
        return old.keys() == new.keys() and all(
            self._is_stored(slot) and np.array_equal(old[slot], new[slot]) for slot in old
        )

    def _results(
        self,
        attempt: Callable[[Plan], State],
        slots: Sequence[int],
        adjoint_seeds: Sequence[Seeds],
        tangent_seeds: Seeds,
    ) -> list[Value]:
        self.state = attempt(self.plan)
        if self._needs_masks(slots):
            weights, directions = map(self._stored, adjoint_seeds), self._stored(tangent_seeds)
            masked = partial(masked_plan, self.store, self.plan, list(weights), directions)
            for plan in further_plans(self.store, self.plan, masked):
                self.state = attempt(plan)
                if not self._needs_masks(slots):
                    break
        return [self.state[slot] for slot in slots]

    def _needs_masks(self, slots: Sequence[int]) -> bool:
        return not self.plan.foreign and has_nan(self.state[s] for s in slots if self._is_stored(s))
