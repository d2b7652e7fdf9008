"""Finds the nodes that a plan's replay runs, with or without a schedule, and builds its machine."""

from __future__ import annotations

from tapekit.compile.layout import Layout
from tapekit.compile.machines import CheckpointedMachine, Machine, SavingMachine
from tapekit.compile.program import CompiledProgram
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.replay import Replay
from tapekit.sweeps.store import Store

Slots = tuple[int, ...]


class Build:
    """`machine` is None where there is nothing to compile. `roots` run on every replay."""

    def __init__(self, store: Store, plan: Plan, guards: Slots, always: Slots) -> None:
        self.machine: Machine | None = None
        graph, targets, checkpointing = store.graph, plan.outputs + guards, store.checkpointing
        replay = Replay(store, plan.free, targets, always)
        self.roots, nodes = replay.roots, replay.nodes
        steps, count, lasting = [0] * len(nodes), 1, set[int]()
        if checkpointing is not None:
            timeline = checkpointing.timeline(store, targets)
            # Of what the controls do not reach, only the set-up may stay in the store.
            needed = graph.wiring.upstream([*targets, *graph.wiring.read_by(nodes)], plan.free)
            nodes = sorted((needed - timeline.set_up).union(nodes))
            count = timeline.count
            steps = [k for k, (a, b) in enumerate(timeline.ranges(nodes)) for _ in range(a, b)]
        layout = Layout(graph, nodes, steps, plan.free, plan.outputs)
        if checkpointing is not None:
            lasting = {
                slot
                for slot, position in layout.made_at.items()
                if slot not in timeline.last_read
                and steps[min(layout.last_read.get(slot, 0), len(nodes) - 1)] > steps[position]
            }
        self.program = program = CompiledProgram(store, plan, layout, count, lasting)
        if program.templates and checkpointing is None:
            self.machine = SavingMachine(program)
        elif program.templates:
            self.machine = CheckpointedMachine(
                program, lambda lanes: checkpointing.executor(store, timeline, lanes).actions
            )
        self._has_dropped = False

    def drop_stale_values(self) -> None:
        """The machine holds its own, and the interpreter would compute these again anyway."""
        store = self.program.store
        if not self._has_dropped and not store.graph.foreign:
            self._has_dropped = True
            for slot in self.program.layout.made_at:
                if store.stale[slot]:
                    store.values[slot] = None
