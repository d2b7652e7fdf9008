"""Runs single time steps on the store, and moves their state in and out of snapshots."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from tapekit.sweeps.checkpoints.snapshots import Snapshot
from tapekit.sweeps.checkpoints.timeline import Timeline
from tapekit.sweeps.plan import Plan, State
from tapekit.sweeps.store import ELSEWHERE, Store


def _nothing(step: int) -> None: ...


class Stepper:
    """`push(step)` and `pull(step)` run the derivative sweeps of a step, while its values are in
    the store. `lanes` are the states of the forward ones, and `parts` the plans of the steps."""

    def __init__(
        self,
        store: Store,
        timeline: Timeline,
        push: Callable[[int], object] = _nothing,
        pull: Callable[[int], object] = _nothing,
        lanes: Sequence[State] = (),
        parts: Sequence[Plan] = (),
        spared: Callable[[int], object] = lambda slot: False,
    ) -> None:
        self.store, self.timeline, self.push, self.pull = store, timeline, push, pull
        self.lanes, self.parts = lanes, parts
        self.spared = spared
        """Says which slots keep their derivatives to the end."""
        self.live: set[int] = set()
        """What the steps so far have made and later ones read."""

    def advance(self, step: int, for_reverse: bool = False) -> Snapshot:
        """Run a step. With `for_reverse`, the result is what `reverse` needs of it."""
        timeline, live = self.timeline, self.live
        live.update(timeline.handed_on[step])
        with_needs = for_reverse or self.push is not _nothing
        needs = timeline.needs[step] if with_needs else ()
        try:
            timeline.program(self.store, step, with_needs).run(self.store)
            self.push(step)
            return self._capture(needs, self._read_by_hessian(step)) if for_reverse else []
        finally:
            live.difference_update(timeline.expiring[step])
            self.store.drop(slot for slot in needs + timeline.expiring[step] if slot not in live)
            ended = (*self._derivatives(step), *timeline.expiring[step])
            self._clear_lanes(slot for slot in ended if slot not in live)

    def reverse(self, step: int, needs: Snapshot) -> None:
        self.clear()
        try:
            self._install(needs)
            self.pull(step)
        finally:
            self.store.drop(needs[0])
            self._clear_lanes(self._derivatives(step))

    def save(self) -> Snapshot:
        return self._capture(self.live, self.live)

    def load(self, snapshot: Snapshot) -> None:
        self.clear()
        self.live = {slot for values in snapshot for slot in values}
        self._install(snapshot)

    def clear(self) -> None:
        self.store.drop(self.live)
        self._clear_lanes(self.live)
        self.live = set()

    def _derivatives(self, step: int) -> list[int]:
        """The slots of a step whose derivatives do not stay from one run of it to the next."""
        if not self.lanes:
            return []
        part, passing = self.parts[step], self.timeline.last_read
        return [slot for slot in part.active if slot in passing or slot not in part.outputs]

    def _read_by_hessian(self, step: int) -> list[int]:
        slots = self._derivatives(step)
        if len(self.lanes) != 1:  # Masks are made from the taints of all of them.
            return slots
        read = self.parts[step].second_order_tangents
        return [slot for slot in slots if slot in read]

    def _clear_lanes(self, slots: Iterable[int]) -> None:
        for slot in slots if self.lanes else ():
            if not self.spared(slot):
                for lane in self.lanes:
                    lane[slot] = None

    def _capture(self, slots: Collection[int], derivatives: Collection[int]) -> Snapshot:
        store, variables = self.store, self.store.graph.variables
        values = {
            slot: variables[slot].raw if store.values[slot] is ELSEWHERE else store.values[slot]
            for slot in slots
            if not store.kept[slot]
        }
        lanes = ({s: lane[s] for s in derivatives if lane[s] is not None} for lane in self.lanes)
        return [values, *lanes]

    def _install(self, snapshot: Snapshot) -> None:
        store, graph = self.store, self.store.graph
        for slot, value in snapshot[0].items():
            if graph.specs[slot] is None:
                graph.variables[slot].raw, value = value, ELSEWHERE
            store.values[slot] = value
        for lane, derivatives in zip(self.lanes, snapshot[1:]):
            for slot, derivative in derivatives.items():
                lane[slot] = derivative
