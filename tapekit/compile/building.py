"""Finds the nodes that a plan's replay runs, with or without a schedule, and builds its machine."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from tapekit.compile.linking.machines import CheckpointedMachine, Machine, SavingMachine
from tapekit.compile.linking.program import CompiledProgram
from tapekit.compile.segments.layout import Layout
from tapekit.errors import CheckpointError
from tapekit.graph.wiring import Slots
from tapekit.sweeps.checkpoints.schedules import Actions
from tapekit.sweeps.checkpoints.timeline import Timeline
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.replay import Replay
from tapekit.sweeps.store import Store


class Build:
    """`machine` is None where there is nothing to compile. `roots` run on every replay."""

    def __init__(self, store: Store, plan: Plan, guards: Slots) -> None:
        targets = plan.outputs + guards
        replay = Replay(store, plan.free, targets, store.side_effects)
        self.roots, self._has_dropped = replay.roots, False
        self.machine: Machine | None = None
        if store.checkpointing is None:
            layout = Layout(
                store.graph, replay.nodes, [0] * len(replay.nodes), plan.free, plan.outputs
            )
            self.program = CompiledProgram(store, plan, layout, targets)
            if self.program.templates:
                self.machine = SavingMachine(self.program)
        else:
            timeline = store.checkpointing.timeline(store, targets)
            self.program = _by_time_steps(store, plan, timeline, replay.nodes, targets)
            if self.program.templates:
                self.machine = _within_budget(self.program, timeline)

    def drop_stale_values(self) -> None:
        """The machine holds its own, and the interpreter would compute these again anyway."""
        store = self.program.store
        if not self._has_dropped and not store.graph.foreign:
            self._has_dropped = True
            for slot in self.program.layout.made_at:
                if store.stale[slot]:
                    store.values[slot] = None


def _by_time_steps(
    store: Store, plan: Plan, timeline: Timeline, nodes: list[int], targets: Slots
) -> CompiledProgram:
    wiring = store.graph.wiring
    # Of what the controls do not reach, only the set-up may stay in the store.
    needed = wiring.upstream([*targets, *wiring.read_by(nodes)], plan.free)
    nodes = sorted((needed - timeline.set_up).union(nodes))
    steps = [step for step, span in enumerate(timeline.ranges(nodes)) for _ in range(*span)]
    layout = Layout(store.graph, nodes, steps, plan.free, plan.outputs)
    lasting = {
        slot
        for slot, position in layout.made_at.items()
        if slot not in timeline.last_read
        and steps[min(layout.last_read.get(slot, 0), len(nodes) - 1)] > steps[position]
    }
    return CompiledProgram(store, plan, layout, targets, timeline.count, lasting)


def _within_budget(program: CompiledProgram, timeline: Timeline) -> Machine | None:
    """A budget is reckoned with the interpreter's values. Where kernels take more, they get fewer
    snapshots, and if that is not enough the interpreter runs."""
    store, budget = program.store, program.store.checkpointing.budget
    machine = CheckpointedMachine(program, partial(_actions, store, timeline, 1))
    with suppress(CheckpointError):
        for factor in (2, 4, 8, None):
            if budget is None or machine.memory.nbytes + store.constants.nbytes <= budget:
                return machine
            if factor is not None:
                machine = CheckpointedMachine(program, partial(_actions, store, timeline, factor))
    return None


def _actions(store: Store, timeline: Timeline, factor: int, lanes: int) -> Actions:
    actions: Actions = store.checkpointing.executor(store, timeline, factor * lanes).actions
    return actions
