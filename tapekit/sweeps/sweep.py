"""What the derivative sweeps share: their context, their loop, and how results are added up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapekit.errors import locate
from tapekit.ops.base import Shape, Value, Values
from tapekit.ops.ownership import add_into
from tapekit.sweeps.plan import Kind, Plan, State
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.store import Store

Step = Callable[["Sweep", State, int, tuple[int, ...]], None]
"""Runs one node: `step(sweep, state, output slot, input slots)`."""

Steps = Sequence[tuple[Step, int, tuple[int, ...]]]


class Sweep:
    """The context of one sweep. Derivatives live here and not on the tape, so sweeps can nest."""

    __slots__ = ("adjoint", "columns", "store", "tangent", "values")

    def __init__(
        self,
        store: Store,
        adjoint: State = None,
        tangent: State = None,
        columns: Sequence[Shape] | None = None,
    ) -> None:
        self.store, self.values = store, store.values
        self.adjoint, self.tangent = adjoint, tangent
        self.columns = columns
        """With a batch axis: the shapes of the inputs whose entries that axis runs over."""

    def run(self, name: str, steps: Steps, state: State, progress: Progress = silent) -> State:
        graph, out, progress = self.store.graph, -1, self.store.observer or progress
        # A NaN or an infinity that matters shows in the result, and one that does not is no news.
        with self.store.sweeping(), np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            try:
                for step, out, ins in progress(f"Evaluating {name}", steps):
                    step(self, state, out, ins)
            except Exception as error:
                if out >= 0:
                    locate(error, f"the {name} of {graph.describe(graph.wiring.producer[out])}")
                raise
        return state


def as_type(value: Value, is_complex: bool) -> Value:
    """A derivative in the type of its value."""
    return value.astype(complex, copy=False) if is_complex else value.real


def deliver(state: State, ins: tuple[int, ...], parts: Values, kind: Kind) -> None:
    """Add each operand's share into its slot."""
    for position, (slot, part) in enumerate(zip(ins, parts)):
        if part is not None and kind.active[position]:
            add_into(state, slot, as_type(part, kind.complex[position]) if kind.complex else part)


class StepCache(dict[Any, Step]):
    """One step for each distinct tuple of arguments to `build`."""

    def __init__(self, build: Callable[..., Step]) -> None:
        self.build = build

    @classmethod
    def of(cls, plan: Plan, build: Callable[..., Step]) -> StepCache:
        cache: StepCache = plan.shared.setdefault(build, cls(build))
        return cache

    def __missing__(self, key: tuple[Any, ...]) -> Step:
        step = self[key] = self.build(*key)
        return step
