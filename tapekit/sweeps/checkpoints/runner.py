"""The derivative sweeps, one time step at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from types import NoneType
from typing import TYPE_CHECKING

from tapekit.ops.base import Shape, Value
from tapekit.sweeps import adjoint, hessian, tangent
from tapekit.sweeps.checkpoints.stepper import Stepper
from tapekit.sweeps.checkpoints.timeline import Timeline
from tapekit.sweeps.needless_nan import PLAIN, Attempt, masked_by, tainting_plan
from tapekit.sweeps.plan import Keep, Plan, Seeds, State
from tapekit.sweeps.progress import Progress
from tapekit.sweeps.runner import Runner
from tapekit.sweeps.steady_zeros import without
from tapekit.sweeps.store import Store
from tapekit.sweeps.sweep import Steps, Sweep
from tapekit.sweeps.tie_sides import has_ties

if TYPE_CHECKING:
    from tapekit.sweeps.checkpoints.checkpointing import Checkpointing


def _state(seeds: Seeds) -> State:
    return defaultdict(NoneType, seeds)


class _Parts:
    """The plan of each step in one attempt. Taints cross the steps beside the derivatives."""

    def __init__(self, store: Store, parts: Sequence[Plan], attempt: Attempt) -> None:
        self.store, self.parts, self.attempt = store, parts, attempt
        self.backward, self.forward = map(_state, attempt.taints or ({}, {}))
        self.lanes = [self.forward] if attempt.taints else []

    def pushing(self, step: int) -> Plan:
        part = self.parts[step]
        if self.attempt.taints:
            tainting = tainting_plan(part)
            tangent.run(self.store, tainting, {}, Keep.EVERYTHING, state=self.forward)
            part = masked_by(part, tainting, self.backward, self.forward)
        return without(self.attempt.zeros, part)

    def pulling(self, step: int) -> Plan:
        part = self.parts[step]
        if self.attempt.taints:
            tainting = tainting_plan(part)
            adjoint.run(self.store, tainting, {}, Keep.EVERYTHING, state=self.backward)
            part = masked_by(part, tainting, self.backward, self.forward)
            _clear_written(part, self.backward)
        return without(self.attempt.zeros, part)


def _clear_written(part: Plan, state: State) -> None:
    for slot in part.graph.wiring.written_by(part.nodes) - part.free:
        state.pop(slot, None)


class CheckpointedRunner(Runner):
    """Each sweep computes the values that it reads. Of the derivatives inside the graph it leaves
    only the tangents of kept values."""

    def __init__(
        self,
        store: Store,
        plan: Plan,
        progress: Progress,
        keep: Keep,
        checkpointing: Checkpointing,
        timeline: Timeline,
    ) -> None:
        super().__init__(store, plan, progress, keep)
        self.checkpointing, self.timeline = checkpointing, timeline
        self.parts = plan.steps(timeline, lambda: timeline.parts(plan))

    def gradient(self, weights: Seeds) -> list[Value]:
        store = self.store

        def run(attempt: Attempt) -> State:
            parts, state = _Parts(store, self.parts, attempt), _state(self._own(weights))

            def pull(step: int) -> None:
                adjoint.run(store, parts.pulling(step), {}, state=state)
                self._release_blocks(step)

            stepper = Stepper(store, self.timeline, pull=pull)
            executor = self.checkpointing.after_forward(stepper, self.progress)
            executor.backward(stepper, self.progress, "Evaluating adjoint")
            return state

        return self._results(run, self.plan.inputs, [weights], {})

    def tangent(self, directions: Seeds, columns: Sequence[Shape] | None = None) -> list[Value]:
        def run(attempt: Attempt) -> State:
            parts = _Parts(self.store, self.parts, attempt)
            state, push = self._tangent_sweep(parts, directions, self.keep, columns)
            self._pass("TLM", push, [state, *parts.lanes])
            return state

        with self.refusing_kinks():
            return self._results(run, self.plan.outputs, [], directions)

    def watch(self, directions: Seeds, see: Callable[[int, State], None]) -> None:
        watched, timeline = set(self.plan.outputs), self.timeline
        lasting = timeline.lasting | self.plan.free
        state, push = self._tangent_sweep(
            _Parts(self.store, self.parts, PLAIN), directions, self.keep
        )

        def push_and_see(step: int) -> None:
            push(step)
            see(max(timeline.nodes[step], default=-1), state)
            for slot in watched.intersection(self.parts[step].active):
                if slot not in timeline.last_read and slot not in lasting:
                    state[slot] = None

        stepper = Stepper(
            self.store,
            timeline.needing(watched),
            push_and_see,
            lanes=[state],
            parts=self.parts,
            spared=self.plan.free.__contains__,
        )
        self._advance("TLM", stepper)

    def forward(self, name: str, steps: Steps, state: State) -> State:
        ranges, sweep = self.timeline.ranges(self.plan.nodes), Sweep(self.store)
        with self.refusing_kinks():
            self._pass(name, lambda step: sweep.run(name, steps[slice(*ranges[step])], state), [])
        return state

    def _on(self, plan: Plan) -> CheckpointedRunner:
        return CheckpointedRunner(
            self.store, plan, self.progress, self.keep, self.checkpointing, self.timeline
        )

    def _push(self, plan: Plan, directions: Seeds) -> None:
        runner = self._on(plan)
        parts = _Parts(self.store, runner.parts, PLAIN)
        state, push = runner._tangent_sweep(parts, directions, Keep.NOTHING)
        self._pass("TLM", push, [state])

    def _hessian_without_ties(
        self, weights: Seeds, directions: Seeds, seeds: Seeds
    ) -> list[Value] | None:
        """Only a sweep has the values that show a tie."""
        tied: list[bool] = []
        found = self._hessian(weights, self._own(directions), self._own(seeds), tied)
        return None if any(tied) else found

    def _hessian(
        self, weights: Seeds, directions: Seeds, seeds: Seeds, tied: list[bool] | None = None
    ) -> list[Value]:
        store, ends = self.store, self.plan.free

        def run(attempt: Attempt) -> State:
            parts = _Parts(store, self.parts, attempt)
            first, second = _state(self._own(weights)), _state(seeds)
            tangents, push = self._tangent_sweep(parts, directions, Keep.SECOND_ORDER)

            def pull(step: int) -> None:
                if tied is not None:
                    tied.append(has_ties(store, self.parts[step]))
                part = parts.pulling(step)
                adjoint.run(store, part, {}, Keep.SECOND_ORDER, state=first)
                prepared = hessian.prepare(store, part, first)
                hessian.run(store, part, prepared, tangents, {}, state=second)
                _clear_written(part, first)
                self._release_blocks(step)

            lanes = [tangents, *parts.lanes]
            stepper = Stepper(
                store, self.timeline, push, pull, lanes, self.parts, ends.__contains__
            )
            executor = self.checkpointing.executor(store, self.timeline, 1 + len(lanes))
            executor.forward(stepper, self.progress, "Evaluating TLM")
            executor.backward(stepper, self.progress, "Evaluating Hessian")
            return second

        return self._results(run, self.plan.inputs, [weights, seeds], directions)

    def _tangent_sweep(
        self, parts: _Parts, directions: Seeds, keep: Keep, columns: Sequence[Shape] | None = None
    ) -> tuple[State, Callable[[int], None]]:
        """Its state, and what runs one step of it. A seed inside the graph waits for its step."""
        plan, inner = self.plan, defaultdict[int, dict[int, Value]](dict)
        for slot in plan.active.intersection(directions) - plan.free:
            inner[self.timeline.step_of_slot(slot)][slot] = directions[slot]
        state = _state({slot: t for slot, t in directions.items() if slot in plan.free})

        def push(step: int) -> None:
            seeds = inner.get(step, {})
            state.update(dict.fromkeys(seeds))  # An earlier run of the step has added them.
            tangent.run(self.store, parts.pushing(step), seeds, keep, columns=columns, state=state)

        return state, push

    def _pass(self, name: str, push: Callable[[int], object], lanes: list[State]) -> None:
        """Forward once, without snapshots."""
        ends, kept = self.plan.free.union(self.plan.outputs), self.store.kept

        def spared(slot: int) -> bool:
            return slot in ends or (self.keep is Keep.EVERYTHING and bool(kept[slot]))

        stepper = Stepper(
            self.store, self.timeline, push, lanes=lanes, parts=self.parts, spared=spared
        )
        self._advance(name, stepper)

    def _advance(self, name: str, stepper: Stepper) -> None:
        try:
            for step in self.progress(f"Evaluating {name}", range(self.timeline.count)):
                stepper.advance(step)
        finally:
            stepper.clear()

    def _release_blocks(self, step: int) -> None:
        for node in self.parts[step].foreign:
            self.store.graph.blocks[node].reset_adjoint_state()
