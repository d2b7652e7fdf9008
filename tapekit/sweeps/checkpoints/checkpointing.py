"""The checkpointing of one store: what recording drops, and which schedule its sweeps follow."""

from __future__ import annotations

import gc
import itertools
import os
from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import numpy as np
from checkpoint_schedules import SingleMemoryStorageSchedule

from tapekit.ad.schedules import Actions, unused_copy
from tapekit.errors import CheckpointError, bytes_text, parse_bytes
from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Slots
from tapekit.sweeps.checkpoints.budget import Usage, measured, too_small
from tapekit.sweeps.checkpoints.lifetimes import Lifetimes
from tapekit.sweeps.store import Store

_INNER_SHARE = 1 / 8
"""Of a budget: for the states that an integration keeps, and as much again for its sweeps."""


_STORES: WeakSet[Store] = WeakSet()


def _disown_snapshots() -> None:
    """Make a forked child run forward again, since its parent may remove the files at any time."""
    for store in _STORES:
        store.epoch, store.left = store.epoch + 1, {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_snapshots)


def _collecting(every: int | None, generation: int) -> Callable[[], None]:
    steps = itertools.count(1)

    def after_step() -> None:
        if every and next(steps) % every == 0:
            gc.collect(generation)

    return after_step


class Checkpointing:
    """A schedule or a budget. It refers to no store, so that snapshots go when their tape does."""

    def __init__(self, schedule: Any, memory: Any, gc_every: int | None, generation: int) -> None:
        if (schedule is None) == (memory is None):
            raise CheckpointError('Give either a schedule or a budget, such as memory="2 GB".')
        if gc_every is not None and not (isinstance(gc_every, int) and gc_every > 0):
            raise CheckpointError("gc_timestep_frequency must be a positive integer.")
        self.schedule = None if schedule is None else unused_copy(schedule)
        self.budget = None if memory is None else parse_bytes(memory, CheckpointError)
        self._collection = gc_every, generation
        self.after_step = _collecting(gc_every, generation)
        self._recorded_steps = 1
        self._swept_nodes = 0
        """The values of the nodes before this one have been dropped."""
        self._sizes: dict[int, int] = {}
        self._actions: dict[tuple[int, int | None], Actions] = {}
        self._usages: WeakKeyDictionary[Lifetimes, Usage] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.schedule, self.budget, *self._collection
        return Checkpointing, arguments, {"_sizes": self._sizes}

    def for_a_copy(self, store: Store, slots: Mapping[int, int]) -> Checkpointing:
        """A copy for a pickled store, in which `slots` gives the new numbers."""
        other = copy(self)
        objects = (s for s in slots if store.graph.spec(s).dtype.hasobject)
        sizes = {slot: measured(store, slot) for slot in objects} | self._sizes
        other._sizes = {slots[slot]: size for slot, size in sizes.items() if slot in slots}
        return other

    # Recording

    def take_over(self, store: Store, steps: int) -> None:
        if store.checkpointing is not None:
            self._sizes = store.checkpointing._sizes
        _STORES.add(store)
        store.checkpointing, weak = self, ref(store)
        store.remarks_by_topic["checkpointing"] = lambda: self.describe(weak())
        store.forget_plans()
        store.recorded.clear()
        self._recorded_steps = steps
        self._drop_finished_steps(store)

    def begin_step(self, store: Store, steps: int) -> None:
        self._recorded_steps = steps
        store.forget_plans()
        needed = self._drop_finished_steps(store) + store.constants.nbytes
        self.after_step()
        if self.budget is not None and needed > self.budget:
            raise too_small(self.budget, needed, store.constants.nbytes)

    def expect_step(self) -> None:
        """A loop has begun another step. Raise if the schedule has no room for it."""
        if self._recorded_steps > ((self.schedule and self.schedule.max_n) or np.inf):
            raise self._wrong_count(f"at least {self._recorded_steps}")

    def _drop_finished_steps(self, store: Store) -> int:
        """Returns the bytes dropped. Scalars stay, and so does the first step with the set-up."""
        graph, wiring, places = store.graph, store.graph.wiring, store.graph.places
        nodes = range(self._swept_nodes, len(graph.ops))
        self._swept_nodes, store.left, total = len(graph.ops), {}, 0
        for slot in wiring.read_by(nodes) | wiring.written_by(nodes):
            node, value = wiring.producer[slot], store.values[slot]
            if node == LEAF or not places[node].timestep or slot in store.held:
                continue
            if value is not None and not isinstance(value, float | np.generic):
                total += (size := measured(store, slot))
                if type(value) is not np.ndarray:
                    self._sizes[slot] = size
                store.kept[slot], store.values[slot] = False, None
                if slot in graph.variables.made:
                    graph.variables[slot].raw = None
        return total

    def inner_snapshots(self, state_bytes: int) -> int | None:
        """How many states an operation with steps of its own may keep. None is all of them."""
        if self.budget is not None:
            return max(2, int(_INNER_SHARE * self.budget / max(state_bytes, 1)))
        if isinstance(self.schedule, SingleMemoryStorageSchedule):
            return None
        return max(4, self._scheduled_in_ram)  # With fewer, steps would be repeated very often.

    @cached_property
    def _scheduled_in_ram(self) -> int:
        assert self.schedule is not None
        return Actions(self.schedule, self.schedule.max_n or 1).most_snapshots()[0]

    # Sweeps

    def lifetimes(self, store: Store, outputs: Slots | None) -> Lifetimes:
        count = self._count(store)
        key = Lifetimes, count, outputs, store.side_effects, frozenset(store.held)
        return store.planned(key, lambda: Lifetimes(store, count, outputs))

    def _count(self, store: Store) -> int:
        """The number of time steps. What follows a last `end_timestep()` joins the step before."""
        count, places = self._recorded_steps, store.graph.places
        expected = self.schedule and self.schedule.max_n
        if expected is None:
            return count
        if count == 1 and any(getattr(op, "has_own_steps", False) for op in store.graph.ops.table):
            return count  # The schedule is meant for those, whose number no one knows beforehand.
        latest = map(places.__getitem__, range(self._swept_nodes, len(places)))
        in_a_loop = any(p.iteration and p.timestep == count - 1 for p in latest)
        if count != expected and (count != expected + 1 or in_a_loop):
            raise self._wrong_count(str(count))
        return int(expected)

    def _wrong_count(self, found: str) -> CheckpointError:
        assert self.schedule is not None
        return CheckpointError(
            f"The schedule is for {self.schedule.max_n} time steps, and the tape has {found}. Call "
            f"enable_checkpointing with a schedule for as many steps as tape.timestepper makes, "
            f'or with a budget such as memory="2 GB", which needs no count.'
        )

    def _usage(self, store: Store, lifetimes: Lifetimes) -> Usage:
        if lifetimes not in self._usages:
            self._usages[lifetimes] = Usage(store, lifetimes, self._sizes)
        return self._usages[lifetimes]

    def actions(self, store: Store, lifetimes: Lifetimes, lanes: int) -> Actions:
        count, snapshots = lifetimes.count, None
        if self.budget is not None:
            usage = self._usage(store, lifetimes)
            snapshots = usage.snapshots_within(self.budget, store.constants.nbytes, lanes)
        if (count, snapshots) not in self._actions:
            self._actions[count, snapshots] = (
                Actions.binomial(count, snapshots)
                if self.schedule is None or self.schedule.max_n not in (None, count)
                else Actions(self.schedule, count)
            )
        return self._actions[count, snapshots]

    def describe(self, store: Store | None) -> list[str]:
        assert store is not None
        try:
            lifetimes = self.lifetimes(store, None)
            actions, usage = self.actions(store, lifetimes, 1), self._usage(store, lifetimes)
        except CheckpointError as error:
            return [f"Checkpointing cannot run: {error}"]
        in_ram, on_disk = actions.most_snapshots()
        budget = (
            "" if self.budget is None else f", chosen for a budget of {bytes_text(self.budget)}"
        )
        return [
            f"Checkpointing: {actions.name} over {lifetimes.count:,} steps{budget}",
            f"  snapshots: {in_ram:,} in RAM and {on_disk:,} on disk, of up to "
            f"{bytes_text(usage.snapshot)} each; a running step takes {bytes_text(usage.step)}",
            f"  never dropped: {bytes_text(store.constants.nbytes)} of plain arrays, and "
            f"{bytes_text(usage.kept + usage.objects)} of inputs and long-lived values",
            f"  replay and gradient run {actions.forward_steps:,} forward steps, "
            f"{actions.forward_steps / lifetimes.count:.2f} for each",
        ]
