"""The part of a recording between given inputs and outputs, ready to replay or differentiate."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from tapekit.graph.wiring import LEAF
from tapekit.sweeps.plan import Keep, Plan
from tapekit.sweeps.progress import Progress
from tapekit.sweeps.replay import outdated, refresh, replay
from tapekit.sweeps.runner import Runner
from tapekit.sweeps.store import RUNNING, Store


@dataclass(frozen=True)
class Path:
    store: Store
    inputs: tuple[int, ...]
    outputs: tuple[int, ...] | None
    """None stands for all that follows the inputs."""
    frozen: tuple[int, ...] = ()
    """Controls that are free variables too, but whose derivative is not wanted."""
    within: frozenset[int] | None = None
    """The nodes of a sub-tape."""

    def plan(self) -> Plan:
        arguments = self.inputs, self.outputs, self.frozen, self.within
        return self.store.planned((Plan, *arguments), lambda: Plan(self.store.graph, *arguments))

    def guards(self) -> tuple[int, ...]:
        """The slots of the guards that the inputs can flip before the last output is reached."""
        if not self.store.graph.guards:
            return ()
        key = "guards", self.inputs + self.frozen, self.outputs, self.within
        return self.store.planned(key, self._find_guards)

    def _find_guards(self) -> tuple[int, ...]:
        graph, wiring = self.store.graph, self.store.graph.wiring
        last = len(graph.ops)
        if self.outputs is not None:
            last = max((wiring.producer[slot] for slot in self.outputs), default=0)
        free = self.inputs + self.frozen
        # Another functional may have moved a leaf that these outputs read too.
        read = wiring.read_by(wiring.upstream(self.outputs or (), free))
        leaves = [s for s in read if wiring.producer[s] == LEAF and graph.variables[s] is not None]
        reached = wiring.downstream([*free, *leaves])
        return tuple(
            wiring.outputs[node][0]
            for node in graph.guards
            if node < last and node in reached and (self.within is None or node in self.within)
        )

    def _targets(self) -> tuple[int, ...] | None:
        return None if self.outputs is None else self.outputs + self.guards()

    def replay(self, progress: Progress) -> None:
        """Run the path, and the store's side effects."""
        store, inputs, always = self.store, self.inputs + self.frozen, self.store.side_effects
        store.ran_alone.difference_update(always)
        if store.checkpointing is None:
            replay(store, inputs, self._targets(), always, self.within, progress)
        else:
            store.checkpointing.replay(store, inputs, self._targets(), progress)

    def showing_outputs(self) -> AbstractContextManager[None]:
        """While it is open, the outputs of the last replay can be read from the store."""
        return nullcontext()

    def runner(self, progress: Progress, keep: Keep = Keep.NOTHING) -> Runner:
        """Bring what is stale on the path up to date, for derivatives at the current point."""
        store, plan = self.store, self.plan()
        if store.checkpointing is not None:
            runner: Runner = store.checkpointing.runner(
                store, plan, self._targets(), progress, keep
            )
            return runner
        ends = [*(plan.active if self.outputs is None else self.outputs), *self.guards()]
        if store.side_effects and store not in RUNNING:
            self._repeat_side_effects(ends, progress)
        refresh(store, fresh=ends)
        return Runner(store, plan, progress, keep)

    def _repeat_side_effects(self, ends: list[int], progress: Progress) -> None:
        """If `ends` wait for a foreign node, replay with all those that come before it."""
        store = self.store
        if store.ran_alone:
            store.invalidate(store.ran_alone)
            store.ran_alone.clear()
        nodes = outdated(store, filter(store.stale.__getitem__, ends))
        last = max((node for node in nodes if store.graph.ops[node] is None), default=-1)
        always = tuple(node for node in store.side_effects if node <= last)
        if not nodes.issuperset(always):
            replay(store, self.inputs + self.frozen, self._targets(), always, self.within, progress)
