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
from tapekit.sweeps.foreign_values import detached
from tapekit.sweeps.needless_nan import masked_by, tainting_plan, taints
from tapekit.sweeps.plan import Keep, Plan, State
from tapekit.sweeps.progress import Progress
from tapekit.sweeps.runner import Runner, Seeds
from tapekit.sweeps.store import Store
from tapekit.sweeps.sweep import Steps, Sweep

if TYPE_CHECKING:
    from tapekit.sweeps.checkpoints.checkpointing import Checkpointing


def _state(seeds: Seeds) -> State:
    return defaultdict(NoneType, seeds)


class _Masks:
    """The second attempt of `needless_nan`, whose taints cross the steps beside the derivatives."""

    def __init__(self, store: Store, weights: Sequence[Seeds], directions: Seeds) -> None:
        self.store = store
        self.backward, self.forward = _state(taints(weights)), _state(taints([directions]))

    def pushing(self, part: Plan) -> Plan:
        tainting = tainting_plan(part)
        tangent.run(self.store, tainting, {}, Keep.EVERYTHING, state=self.forward)
        return masked_by(part, tainting, self.backward, self.forward)

    def pulling(self, part: Plan) -> Plan:
        tainting = tainting_plan(part)
        adjoint.run(self.store, tainting, {}, Keep.EVERYTHING, state=self.backward)
        masked = masked_by(part, tainting, self.backward, self.forward)
        _clear_written(part, self.backward)
        return masked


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

        def attempt(masks: _Masks | None) -> State:
            state = self._weights(weights)

            def pull(step: int) -> None:
                part = self.parts[step]
                adjoint.run(store, masks.pulling(part) if masks else part, {}, state=state)
                self._release_blocks(part)

            stepper = Stepper(store, self.timeline, pull=pull)
            executor = self.checkpointing.after_forward(stepper, self.progress)
            executor.backward(stepper, self.progress, "Evaluating adjoint")
            return state

        return self._attempts(attempt, self.plan.inputs, [weights], {})

    def tangent(self, directions: Seeds, columns: Sequence[Shape] | None = None) -> list[Value]:
        plan, store, inner = self.plan, self.store, defaultdict[int, dict[int, Value]](dict)
        for slot in plan.active.intersection(directions) - plan.free:
            inner[self.timeline.step_of_slot(slot)][slot] = directions[slot]

        def attempt(masks: _Masks | None) -> State:
            state = _state({s: t for s, t in directions.items() if s in plan.free})

            def push(step: int) -> None:
                part = masks.pushing(self.parts[step]) if masks else self.parts[step]
                tangent.run(store, part, inner[step], self.keep, columns=columns, state=state)

            self._pass("TLM", push, [state, masks.forward] if masks else [state])
            return state

        with self.refusing_kinks():
            return self._attempts(attempt, plan.outputs, [], directions)

    def forward(self, name: str, steps: Steps, state: State) -> State:
        ranges, sweep = self.timeline.ranges(self.plan.nodes), Sweep(self.store)
        with self.refusing_kinks():
            self._pass(name, lambda step: sweep.run(name, steps[slice(*ranges[step])], state), [])
        return state

    def hessian(self, weights: Seeds, directions: Seeds, seeds: Seeds) -> list[Value]:
        store, ends = self.store, self.plan.free

        def attempt(masks: _Masks | None) -> State:
            first, second, tangents = self._weights(weights), _state(seeds), _state(directions)

            def push(step: int) -> None:
                part = masks.pushing(self.parts[step]) if masks else self.parts[step]
                tangent.run(store, part, {}, Keep.SECOND_ORDER, state=tangents)

            def pull(step: int) -> None:
                part = masks.pulling(self.parts[step]) if masks else self.parts[step]
                adjoint.run(store, part, {}, Keep.SECOND_ORDER, state=first)
                hessian.run(
                    store, part, hessian.prepare(store, part, first), tangents, {}, state=second
                )
                _clear_written(part, first)
                self._release_blocks(part)

            lanes = [tangents, masks.forward] if masks else [tangents]
            stepper = Stepper(
                store, self.timeline, push, pull, lanes, self.parts, ends.__contains__
            )
            executor = self.checkpointing.executor(store, self.timeline, 1 + len(lanes))
            executor.forward(stepper, self.progress, "Evaluating TLM")
            executor.backward(stepper, self.progress, "Evaluating Hessian")
            return second

        return self._attempts(attempt, self.plan.inputs, [weights, seeds], directions)

    def _pass(self, name: str, push: Callable[[int], object], lanes: list[State]) -> None:
        """Forward once, without snapshots."""
        ends, kept = self.plan.free.union(self.plan.outputs), self.store.kept

        def spared(slot: int) -> bool:
            return slot in ends or (self.keep is Keep.EVERYTHING and bool(kept[slot]))

        stepper = Stepper(
            self.store, self.timeline, push, lanes=lanes, parts=self.parts, spared=spared
        )
        try:
            for step in self.progress(f"Evaluating {name}", range(self.timeline.count)):
                stepper.advance(step)
        finally:
            stepper.clear()

    def _weights(self, weights: Seeds) -> State:
        # The sweep adds into seeds of foreign types.
        return _state({s: w if self._is_stored(s) else detached(w) for s, w in weights.items()})

    def _release_blocks(self, part: Plan) -> None:
        for node in part.foreign:
            self.store.graph.blocks[node].reset_adjoint_state()

    def _attempts(
        self,
        attempt: Callable[[_Masks | None], State],
        slots: Sequence[int],
        weights: Sequence[Seeds],
        directions: Seeds,
    ) -> list[Value]:
        self.state = attempt(None)
        if self._needs_masks(slots):
            stored = [self._stored(seeds) for seeds in weights]
            self.state = attempt(_Masks(self.store, stored, self._stored(directions)))
        return [self.state[slot] for slot in slots]
