"""Derivatives from a machine, and from the interpreter where the machine cannot give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from tapekit.compile.linking.alarm import Alarm
from tapekit.compile.linking.machines import Machine
from tapekit.ops import kinks
from tapekit.ops.base import Shape, Value
from tapekit.sweeps.needless_nan import has_nan
from tapekit.sweeps.plan import Seeds
from tapekit.sweeps.progress import Progress
from tapekit.sweeps.runner import Runner


class CompiledRunner:
    """Stands for a `Runner`. `inputs` are those of the machine's whose derivatives are wanted.

    Whatever it lacks is the interpreter's, which brings the store up to date first.
    """

    def __init__(
        self,
        machine: Machine,
        inputs: Sequence[int],
        progress: Progress,
        interpreter: Callable[[], Runner],
    ) -> None:
        self._machine, self._progress, self._make_interpreter = machine, progress, interpreter
        self.plan, self._specs = machine.plan, machine.store.graph.specs
        self._inputs, self._chosen = inputs, [machine.plan.inputs.index(slot) for slot in inputs]

    @cached_property
    def _interpreter(self) -> Runner:
        return self._make_interpreter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._interpreter, name)

    def gradient(self, weights: Seeds) -> list[Value]:
        def run(weights: Seeds) -> list[Value]:
            return self._of_inputs(self._machine.gradient(weights, self._progress))

        return self._each(run, weights, self._inputs) or self._interpreter.gradient(weights)

    def tangent(self, directions: Seeds, columns: Sequence[Shape] | None = None) -> list[Value]:
        def run(directions: Seeds) -> list[Value]:
            return self._machine.tangent(directions, self._progress)

        can_run = columns is None or self._is_stored_throughout()
        with kinks.watched() as met:
            found = self._each(run, directions, self.plan.outputs) if can_run else None
        return found if found and not met else self._interpreter.tangent(directions, columns)

    def hessian(self, weights: Seeds, directions: Seeds, seeds: Seeds) -> list[Value]:
        def run(directions: Seeds) -> list[Value]:
            found = self._machine.hessian(weights, directions, seeds, self._progress)
            return self._of_inputs(found)

        found = None if self._width(seeds) else self._each(run, directions, self._inputs)
        return found or self._interpreter.hessian(weights, directions, seeds)

    def _of_inputs(self, results: list[Value]) -> list[Value]:
        return [results[k] for k in self._chosen]

    def _is_stored_throughout(self) -> bool:
        ends = self.plan.inputs + self.plan.outputs
        return not self.plan.foreign and all(self._specs[slot] for slot in ends)

    def _width(self, seeds: Seeds) -> int | None:
        """The length of the batch axis, if there is one."""
        for slot, seed in seeds.items():
            if (spec := self._specs[slot]) and seed is not None and seed.ndim > len(spec.shape):
                return len(seed)
        return None

    def _each(
        self, run: Callable[[Seeds], list[Value]], seeds: Seeds, slots: Sequence[int]
    ) -> list[Value] | None:
        """Runs a batch row by row. None leaves the sweep to the interpreter."""
        width = self._width(seeds)
        # Between kernels, the interpreter would run once for each row, and it can take all at once.
        if width is not None and (self._machine.program.stretches or not width):
            return None
        with suppress(Alarm):
            if width is None:
                results = run(seeds)
            else:
                rows = [run({slot: seed[k] for slot, seed in seeds.items()}) for k in range(width)]
                results = [None if each[0] is None else np.stack(each) for each in zip(*rows)]
            stored = (result for slot, result in zip(slots, results) if self._specs[slot])
            if not has_nan(stored):
                return results
            self._machine.retries += 1
        return None
