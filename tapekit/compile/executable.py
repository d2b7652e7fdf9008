"""Runs the stages of one compiled function, and holds the values that they leave."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import NamedTuple, cast

from tapekit.ad.stages import Stage, Stages
from tapekit.backends.native.factors import Handle, is_factor
from tapekit.backends.native.linker import Leases, Linker
from tapekit.backends.native.memory import Buffer, Cell, Lease, Memory, lease_for
from tapekit.backends.native.scripts import Kernels, Script
from tapekit.ir.collector import building
from tapekit.ir.types import Slots, Spec, Value, Values
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.replay import pin
from tapekit.sweeps.runner import Left, Runner, owned, running
from tapekit.sweeps.store import Store


class _Linked(NamedTuple):
    script: Script
    inputs: list[Buffer | Cell]
    results: list[tuple[Buffer | Cell, Spec] | None]
    slots: Slots
    """Those of the results."""
    leaves: Leases


class _InStore(Cell):
    """The place of a value that the store has."""

    def __init__(self, store: Store, slot: int) -> None:
        super().__init__()
        self.store, self.slot = store, slot

    def get(self, spec: Spec | None) -> Value:
        return self.store.values[self.slot]


class NativeExecutable(Runner):
    """Runs stages as machine code, and links each at its first use.

    Its values stay in its own buffers, so the store's remain stale. It reads the slots in
    `boundary` from the store, after `prepare` has brought them up to date.
    """

    def __init__(
        self,
        store: Store,
        stages: Stages,
        first: Stage,
        boundary: set[int],
        prepare: Callable[[], None],
    ) -> None:
        self.store, self.stages, self.first = store, stages, first
        self._boundary, self._prepare = boundary, prepare
        self.memory, self.kernels = Memory(), Kernels()
        self.progress: Progress = silent
        self.left, self._epoch = {}, -1
        self.outputs: dict[int, Value] = {}
        self.outputs_epoch: int | None = None
        """That of the store, when the outputs were computed."""
        self.retries = 0
        """How many derivatives ran again in the interpreter."""
        self._linked: dict[Stage, _Linked] = {}
        self._copies: Leases = {}
        """Of the values in the store that kernels read."""

    def replay(self) -> None:
        self._epoch = -1
        self.run(self.first, [])

    def run(self, stage: Stage, seeds: Values) -> list[Value]:
        store = self.store
        if self._epoch != store.epoch:
            self.left.clear()
            self._prepare()
            pin(store, self._boundary)
            for slot, lease in self._copies.items():
                lease.place.put(store.values[slot])
            self._epoch = store.epoch
        has_guards = store.graph.guards or store.graph.tried
        if has_guards and stage is not self.first and self.outputs_epoch != store.epoch:
            super().run(self.first, [])  # A derivative computes only what it needs.
        return super().run(stage, seeds)

    def _execute(self, stage: Stage, seeds: Values) -> list[Value]:
        (script, inputs, results, slots, _), store = self.link(stage), self.store
        # Scripts share their buffers, and foreign blocks remember only their last cotangent.
        for other in list(self.left):
            is_shared = other.is_used_up or (stage.is_first and other.after is stage.after)
            if is_shared or (stage.after is None and stage.is_first):
                del self.left[other]
        for place, seed in zip(inputs, seeds and owned(stage.function, seeds)):
            place.put(seed)
        with running(store, stage.title):
            script.run(partial(self.progress, f"Evaluating {stage.title}"))
        found = [result and result[0].get(result[1]) for result in results]
        if stage.is_first:
            self.left[stage] = Left(seeds, {})
        if stage.title == "functional":
            self.outputs, self.outputs_epoch = dict(zip(slots, found)), store.epoch
        return found

    def link(self, stage: Stage) -> _Linked:
        if stage not in self._linked:
            self._linked[stage] = building(self._link)(stage)
        return self._linked[stage]

    def _link(self, stage: Stage) -> _Linked:
        function, known, after = stage.function, Leases(), stage.after
        while after is not None:
            leaves = self.link(after).leaves
            known.update({s: leaves[s].share() for s in function.captured if s in leaves})
            if after.is_used_up:
                leaves.clear()
            after = after.after
        left = function.outputs[stage.results :]
        fixed = set(left) if stage.after else ()  # Scripts that were linked before may run between.
        linker = Linker(function, Script(self.memory, self.kernels), known, self._external, fixed)
        slots = tuple(function.outputs[: stage.results])
        results = [
            None if lease is None else (lease.place, cast(Spec, function.specs[slot]))
            for lease, slot in zip(linker.outputs, slots)
        ]
        leases = cast(list[Lease], linker.outputs[stage.results :])
        return _Linked(linker.script, linker.inputs, results, slots, dict(zip(left, leases)))

    def _external(self, slot: int, is_for_kernel: bool) -> Lease:
        store, graph = self.store, self.store.graph
        is_constant = graph.variables[slot] is None
        assert is_constant or slot in self._boundary
        if not is_for_kernel:
            return Lease(_InStore(store, slot), None)
        if is_constant:
            return self.memory.constant(store.values[slot])
        if slot not in self._copies:
            if is_factor(spec := graph.spec(slot)):  # It may serve any number of replays.
                self._copies[slot] = Lease(Handle(inf, self.memory.errors), None)
            else:
                self._copies[slot] = lease_for(spec, self.memory.fixed)
            self._copies[slot].place.put(store.values[slot] if self._epoch >= 0 else None)
        return self._copies[slot].share()
