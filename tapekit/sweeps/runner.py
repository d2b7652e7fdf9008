"""Runs stages at a point, each after the one whose values it needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tapekit.ad.stages import Stage
from tapekit.backends.interpreter import Step, Watch, executable
from tapekit.ir.calls import flattened
from tapekit.ir.function import Function, Location, first_origin, take_origin
from tapekit.ir.types import Value, Values
from tapekit.ops.foreign_values import detached
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.replay import locate_in
from tapekit.sweeps.store import Store


class Left(NamedTuple):
    """The values that a stage has left for a later one, and the seeds that it ran on."""

    seeds: Values
    values: dict[int, Any]


class Runner(ABC):
    left: dict[Stage, Left]
    """By stage. It is emptied when the point moves."""

    def run(self, stage: Stage, seeds: Values) -> list[Value]:
        """The results, for a value of each input."""
        if (after := stage.after) is not None:
            given, left = seeds[: len(after.function.inputs)], self.left.get(after)
            if left is None or not all(map(_is_same, left.seeds, given)):
                self.run(after, given)
        return self._execute(stage, seeds)

    @abstractmethod
    def _execute(self, stage: Stage, seeds: Values) -> list[Value]: ...


def _is_same(old: Value, new: Value) -> bool:
    return isinstance(old, np.ndarray | np.generic) and np.array_equal(old, new)


def owned(function: Function, seeds: Values) -> list[Value]:
    """`seeds`, with copies of the foreign ones, since foreign blocks add into what they get."""
    specs = map(function.specs.__getitem__, function.inputs)
    return [seed if spec else detached(seed) for seed, spec in zip(seeds, specs)]


class Interpreter(Runner):
    """Runs stages on the values of `store`, and on `extras` by slot.

    `change` adapts each function to other values than arrays, such as sparse matrices.
    """

    def __init__(
        self,
        store: Store,
        progress: Progress = silent,
        length: int = 0,
        extras: Mapping[int, Value] | None = None,
        change: Callable[[Function], Function] | None = None,
    ) -> None:
        self.store, self.progress, self.extras, self.change = store, progress, extras or {}, change
        self.length = length
        """What a progress bar counts up to."""
        self.left = store.left if change is None else {}

    def _execute(self, stage: Stage, seeds: Values) -> list[Value]:
        store, function = self.store, stage.function
        arguments = owned(function, seeds) + self._captured(stage)
        if stage.after is None:
            if stage.is_first or store.graph.foreign:  # Their blocks remember the last cotangent.
                self.left.clear()
        elif stage.after.is_used_up:
            del self.left[stage.after]
        function = function if self.change is None else self.change(function)
        function = function if store.observer is None else flattened(function)
        outputs = run_on(store, stage.title, function, arguments, self._watch(stage))
        if stage.is_first:
            left = zip(stage.function.outputs[stage.results :], outputs[stage.results :])
            self.left[stage] = Left(seeds, dict(left))
        return outputs[: stage.results]

    def _captured(self, stage: Stage) -> list[Value]:
        values, slots = self.store.values, stage.function.captured
        known = {**self.extras, **self.left[stage.after].values} if stage.after else self.extras
        if not known:
            return [values[slot] for slot in slots]
        return [known[slot] if slot in known else values[slot] for slot in slots]

    def _watch(self, stage: Stage) -> Watch | None:
        if self.store.observer is not None or self.progress is silent:
            return self.store.observer
        return partial(self._with_bars, stage.title)

    def _with_bars(
        self, title: str, steps: Sequence[Step], origins: Sequence[Location]
    ) -> Iterator[Step]:
        parts = {title: steps}
        if title == "Hessian":  # It turns back at the last block.
            turn = max(range(len(steps)), key=lambda k: first_origin(origins[k]) or 0, default=0)
            parts = {"TLM": steps[:turn], title: steps[turn:]}
        for name, part in parts.items():
            ends = np.linspace(0, len(part), (self.length or 1) + 1).astype(int)
            for start, stop in self.progress(f"Evaluating {name}", list(pairwise(ends))):
                yield from part[start:stop]


def run_on(
    store: Store, title: str, function: Function, arguments: list[Value], watch: Watch | None = None
) -> list[Value]:
    with running(store, title):
        return executable(function)(arguments, watch)


class running:
    """A context in which the stage with this title runs, for nodes that come from `store`.

    It names the recorded node in an error. It also silences NumPy's warnings in a derivative: a NaN
    or an infinity that matters shows in the result.
    """

    __slots__ = ("errstate", "store", "sweeping", "title")

    def __init__(self, store: Store, title: str) -> None:
        self.store, self.title, self.sweeping = store, title, store.sweeping()
        quiet = title != "functional"
        self.errstate = (
            np.errstate(divide="ignore", invalid="ignore", over="ignore") if quiet else None
        )

    def __enter__(self) -> None:
        self.sweeping.__enter__()
        if self.errstate:
            self.errstate.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self.errstate:
            self.errstate.__exit__(kind, error, traceback)
        self.sweeping.__exit__()
        if isinstance(error, Exception):
            locate_in(self.store.graph, error, take_origin(error), self.title)
