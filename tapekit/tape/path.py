"""The part of a recording between given inputs and outputs, ready to replay or differentiate."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tapekit.errors import UnsupportedError
from tapekit.sweeps.clients.guard import ClientGuard
from tapekit.sweeps.point import Point
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.replay import outdated, refresh, replay
from tapekit.sweeps.slivers.search import Search
from tapekit.sweeps.split_abs import with_split_abs
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph
from tapekit.tape import looks, lost_paths
from tapekit.tape.null_spaces import Audit

if TYPE_CHECKING:
    from tapekit.sweeps.checkpoints.point import CheckpointedPoint


@dataclass(frozen=True)
class Path:
    store: Store
    inputs: tuple[int, ...]
    outputs: tuple[int, ...] | None
    """None stands for all that follows the inputs."""
    frozen: tuple[int, ...] = ()
    """Controls that are free variables too, but whose derivative is not wanted."""
    within: frozenset[int] | None = None
    """If given, only these nodes count, such as those of a sub-tape."""
    end: tuple[int, int] = sys.maxsize, sys.maxsize
    """How many nodes and caught refusals there were when the functional was made."""
    has_controls: bool = True
    """False if the inputs are no controls, but merely all that the tape reads."""

    def subgraph(self) -> Subgraph:
        store, arguments = self.store, (self.inputs, self.outputs, self.frozen, self.within)
        return store.planned(
            (Subgraph, *arguments),
            lambda: with_split_abs(store, Subgraph(store.graph, *arguments)),
            lasts=self.outputs is not None,  # No later node leads to them.
        )

    def guards(self) -> tuple[int, ...]:
        """The slots of the guards before `end`. A sweep runs those whose inputs have moved."""
        if not (self.store.graph.guards or self.store.graph.tried):
            return ()
        return self.store.planned(
            ("guards", self.within, self.end, self.outputs), self._find_guards
        )

    def _find_guards(self) -> tuple[int, ...]:
        graph, end, within = self.store.graph, self.end[0], self.within
        guards = tuple(
            graph.wiring.outputs[node][0]
            for node in sorted({*graph.guards, *graph.tried})
            if node < end and (within is None or node in within)
            if not getattr(graph.ops[node], "is_void", False)
        )
        return looks.steering(graph, guards, self.outputs) if self.outputs else guards

    def vet(self, derivative: bool = False) -> None:
        """Raise if the recording differs from the program, or has no useful `derivative` here."""
        ends = self.inputs, self.outputs, self.frozen, self.within, self.end
        graph = self.store.graph
        if graph.refusals or graph.conversions or graph.wiring.has_imports:
            self.store.planned(("vetted", *ends, len(graph.refusals)), self._check_recording)
        if derivative and graph.has_tests:
            key = Search, *ends
            search = self.store.planned(key, lambda: Search(self.subgraph(), self.guards()))
            search.run(self.store, lambda subgraph: self._at_point(subgraph, silent))

    def _check_recording(self) -> None:
        graph, outputs = self.store.graph, self.outputs or ()
        last = max((graph.wiring.producer[slot] for slot in outputs), default=len(graph.ops))
        for nodes, text, variable in graph.refusals[: self.end[1]]:
            # A log that fails to convert the finished output has not steered the model.
            is_look = nodes > last and any(graph.variables[slot] is variable for slot in outputs)
            if not is_look:
                raise UnsupportedError(text)
        if outputs:
            guards = [slot for slot in self.guards() if graph.wiring.producer[slot] < last]
            controls = {*self.inputs, *self.frozen}
            looks.refuse_conversions(graph, controls, last)
            lost_paths.check(self.store, controls, [*outputs, *guards])

    def _guard_clients(self, derivative: bool) -> None:
        store = self.store
        if store.graph.foreign and not store.is_running:
            moving = self.inputs if derivative else self.inputs + self.frozen
            controls = frozenset(moving if self.has_controls else ())
            state = store.moved, bool(store.side_effects)
            key = ClientGuard, controls, self.outputs, derivative, state
            store.planned(key, lambda: ClientGuard(store, controls, self.outputs).check(derivative))

    def _targets(self) -> tuple[int, ...] | None:
        return None if self.outputs is None else self.outputs + self.guards()

    def replay(self, progress: Progress) -> None:
        """Run the path, and the store's side effects."""
        self._guard_clients(derivative=False)
        audit = Audit.of(self)
        (audit.replay if audit else self.replay_once)(progress)

    def replay_once(self, progress: Progress) -> None:
        store, inputs, always = self.store, self.inputs + self.frozen, self.store.side_effects
        self.vet()
        store.ran_alone.difference_update(always)
        if store.checkpointing is None:
            replay(store, inputs, self._targets(), always, self.within, progress)
        else:
            self._checkpointed(self.subgraph(), progress).replay()

    def showing_outputs(self) -> AbstractContextManager[None]:
        """A context in which the outputs of the last replay can be read from the store."""
        return nullcontext()

    def point(self, progress: Progress) -> Point:
        """Bring what is stale on the path up to date, for derivatives at the current point."""
        self._guard_clients(derivative=True)
        audit = Audit.of(self)
        return (audit.point if audit else self.point_once)(progress)

    def point_once(self, progress: Progress) -> Point:
        self.vet(derivative=True)
        return self._at_point(self.subgraph(), progress)

    def _at_point(self, subgraph: Subgraph, progress: Progress) -> Point:
        store = self.store
        if store.checkpointing is not None:
            point = self._checkpointed(subgraph, progress)
            point.check_guards()
            return point
        ends = [*(subgraph.active if self.outputs is None else self.outputs), *self.guards()]
        if store.side_effects and not store.is_running:
            self._repeat_side_effects(ends, progress)
        refresh(store, fresh=ends)
        return Point(store, subgraph, progress)

    def _checkpointed(self, subgraph: Subgraph, progress: Progress) -> CheckpointedPoint:
        from tapekit.sweeps.checkpoints.point import CheckpointedPoint

        return CheckpointedPoint(self.store, subgraph, progress, self._targets())

    def _repeat_side_effects(self, ends: list[int], progress: Progress) -> None:
        """If `ends` need a stale foreign node, replay with all foreign nodes before it."""
        store = self.store
        if store.ran_alone:
            store.invalidate(store.ran_alone)
            store.ran_alone.clear()
        nodes = outdated(store, filter(store.stale.__getitem__, ends))
        last = max((node for node in nodes if store.graph.ops[node] is None), default=-1)
        always = tuple(node for node in store.side_effects if node <= last)
        if not nodes.issuperset(always):
            replay(store, self.inputs + self.frozen, self._targets(), always, self.within, progress)
