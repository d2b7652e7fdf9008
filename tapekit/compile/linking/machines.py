"""The compiled sweeps of one path, and the values that they hold."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from tapekit.compile.linking.linker import Leases, Linker
from tapekit.compile.linking.memory import Memory
from tapekit.compile.linking.program import CompiledProgram
from tapekit.compile.linking.scheduling import Files, LinkingExecutor
from tapekit.compile.linking.scripts import Kernels, Script
from tapekit.compile.linking.stretches import new_state
from tapekit.errors import CheckpointError
from tapekit.ops.base import Value
from tapekit.sweeps.checkpoints.schedules import Actions
from tapekit.sweeps.foreign_values import detached
from tapekit.sweeps.plan import Keep, Seeds, State
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.replay import pin


class Machine(ABC):
    """It never leaves a value in the store, where all that it computes stays stale.

    A sweep is linked at its first use. The dicts here are how data gets in and out of scripts.
    """

    def __init__(self, program: CompiledProgram) -> None:
        self.program, self.store, self.plan = program, program.store, program.plan
        self.memory, self.kernels = Memory(), Kernels()
        self.outputs: dict[int, Value] = {}
        self.epoch: int | None = None
        """That of the store, when the saved values were computed."""
        self.outputs_epoch: int | None = None
        self.retries = 0
        """How many sweeps gave a NaN, and so ran again in the interpreter."""
        self._weights: Seeds = {}
        self._directions: dict[int, Value] = {}
        self._tangents: dict[int, Value] = {}
        self._states: list[State] = [new_state(), new_state()]
        self._external: Leases = {
            slot: self.memory.fixed(self.store.graph.spec(slot).size)
            for slot in program.read_by_kernels.intersection(program.boundary)
        }

    def _script(self) -> Script:
        return Script(self.memory, self.kernels)

    def _linker(self, keep: Keep | None = None, orders: int = 0) -> Linker:
        linker = Linker(self.program, self._script(), self._external, keep, self._states[:orders])
        if keep is not None:
            linker.take_directions(self._directions)
        return linker

    def _load(self) -> None:
        self.epoch = None
        self._weigh({})
        pin(self.store, self.program.boundary)
        for slot in self.program.boundary:
            if slot in self._external:
                self._external[slot].place.put(self.store.values[slot])

    def replay(self, progress: Progress) -> None:
        self._load()
        with self.store.sweeping():
            self._forward.run("Evaluating functional", progress)
            self.epoch = self.outputs_epoch = self.store.epoch

    def gradient(self, weights: Seeds, progress: Progress) -> list[Value]:
        if self.epoch != self.store.epoch:
            self.replay(progress)
        return self._back(self._adjoint, "Evaluating adjoint", progress, [weights])

    def tangent(self, directions: Seeds, progress: Progress) -> list[Value]:
        self._prepare(directions, progress)
        with self.store.sweeping():
            self._tangent.run("Evaluating TLM", progress)
        return [self._tangents.get(slot) for slot in self.plan.outputs]

    def hessian(
        self, weights: Seeds, directions: Seeds, seeds: Seeds, progress: Progress
    ) -> list[Value]:
        self._prepare(directions, progress)
        self._weigh(weights)
        return self._back(self._hessian, "Evaluating Hessian", progress, [weights, seeds])

    def _weigh(self, weights: Seeds) -> None:
        """The first-order adjoints that stretches remember hold for one point and one weighting."""
        old, specs = self._weights, self.store.graph.specs
        if old.keys() != weights.keys() or not all(
            specs[slot] and np.array_equal(old[slot], weights[slot]) for slot in old
        ):
            for stretch in self.program.stretches.values():
                stretch.prepared = None
            self._weights = weights

    def _prepare(self, directions: Seeds, progress: Progress) -> None:
        self._directions.clear()
        self._directions.update(directions)

    def _back(
        self, script: Script, title: str, progress: Progress, seeds: Sequence[Seeds]
    ) -> list[Value]:
        specs = self.store.graph.specs
        try:
            for state, given in zip(self._states, seeds):
                # The sweep adds into seeds of foreign types.
                state.update({s: w if specs[s] else detached(w) for s, w in given.items()})
            with self.store.sweeping():
                script.run(title, progress)
            return [self._states[len(seeds) - 1][slot] for slot in self.plan.inputs]
        finally:
            for state in self._states:
                state.clear()

    _forward: Script
    _adjoint: Script

    @cached_property
    def _tangent(self) -> Script:
        linker = self._linker(Keep.NOTHING)
        self._link_tangent(linker)
        linker.hand_out(linker.tangents, self._tangents)
        return _finished(linker)

    @cached_property
    def _hessian(self) -> Script:
        linker = self._linker(Keep.SECOND_ORDER, 2)
        self._link_hessian(linker)
        linker.hand_out_adjoints()
        return _finished(linker)

    @abstractmethod
    def _link_tangent(self, linker: Linker) -> None: ...

    @abstractmethod
    def _link_hessian(self, linker: Linker) -> None: ...


def _finished(linker: Linker) -> Script:
    linker.script.end_batch()
    return linker.script


class SavingMachine(Machine):
    """A replay saves what the derivatives need, for any number of them."""

    def __init__(self, program: CompiledProgram) -> None:
        super().__init__(program)
        self._units = [unit for step in program.steps for unit in step]
        linker = self._linker(orders=1)
        self._saved = [linker.forward(unit, saving=True) for unit in self._units]
        linker.hand_out(linker.values, self.outputs)
        self._forward, linker.script = _finished(linker), self._script()
        for unit, saved in zip(reversed(self._units), reversed(self._saved)):
            linker.pull(unit, saved, {})
        linker.hand_out_adjoints()
        self._adjoint = _finished(linker)

    def _prepare(self, directions: Seeds, progress: Progress) -> None:
        super()._prepare(directions, progress)
        if self.epoch != self.store.epoch:
            self.replay(progress)

    def _link_tangent(self, linker: Linker) -> None:
        for unit, saved in zip(self._units, self._saved):
            linker.push(unit, saved)

    def _link_hessian(self, linker: Linker) -> None:
        tangents = [linker.push(unit, saved) for unit, saved in zip(self._units, self._saved)]
        for unit, saved in zip(reversed(self._units), reversed(self._saved)):
            linker.pull(unit, saved, tangents.pop())


class CheckpointedMachine(Machine):
    """A replay leaves snapshots, which any other sweep uses up.

    `actions(lanes)` is the schedule whose snapshots hold so many arrays for each value.
    """

    def __init__(self, program: CompiledProgram, actions: Callable[[int], Actions]) -> None:
        super().__init__(program)
        self._actions, self._files = actions, Files()
        linker = self._linker(orders=1)
        executor = LinkingExecutor(actions(1), linker, self._files)
        executor.forward(linker, silent, "")
        linker.hand_out(linker.values, self.outputs)
        self._forward, linker.script = _finished(linker), self._script()
        try:
            executor.backward(linker, silent, "")
            linker.hand_out_adjoints()
        except CheckpointError as error:
            # A schedule without a pass back still replays.
            linker.script.python(_raise, str(error))
        self._adjoint = _finished(linker)

    def _load(self) -> None:
        super()._load()
        self._files.clear()

    def _prepare(self, directions: Seeds, progress: Progress) -> None:
        super()._prepare(directions, progress)
        self._load()

    def _back(
        self, script: Script, title: str, progress: Progress, seeds: Sequence[Seeds]
    ) -> list[Value]:
        self.epoch = None
        try:
            return super()._back(script, title, progress, seeds)
        finally:
            self._files.clear()

    def _link_tangent(self, linker: Linker) -> None:
        for step in range(len(self.program.steps)):
            linker.advance(step)

    def _link_hessian(self, linker: Linker) -> None:
        executor = LinkingExecutor(self._actions(2), linker, self._files)
        executor.forward(linker, silent, "")
        executor.backward(linker, silent, "")


def _raise(message: str) -> None:
    raise CheckpointError(message)
