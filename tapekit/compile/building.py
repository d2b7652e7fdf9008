"""Makes the compiled function of a replay, with or without a schedule, and its executable."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from math import isfinite
from typing import cast

import numpy as np

from tapekit.ad.checkpointing import SET_UP, CheckpointedStages
from tapekit.ad.stages import Stage, Stages, stage
from tapekit.backends.native.scripts import GuardFailure
from tapekit.compile.closures import Closures
from tapekit.compile.executable import NativeExecutable
from tapekit.compile.fusing import Fused, LayoutWithScans, read_by_rules
from tapekit.compile.layout import Gaps, Layout
from tapekit.compile.rolling import Thinned, UnrollableError
from tapekit.errors import CheckpointError
from tapekit.graph.columns import gathered
from tapekit.ir.calls import Call
from tapekit.ir.function import Function, Node
from tapekit.ir.op import Op
from tapekit.ir.scan import Scan, ZerosLike
from tapekit.ir.types import Slots, Value
from tapekit.ops.arithmetic import Add, Zeros
from tapekit.sweeps.checkpoints.lifetimes import Lifetimes
from tapekit.sweeps.checkpoints.point import EndOfStep, in_steps, schedule_of, set_up, steps_of
from tapekit.sweeps.progress import Progress
from tapekit.sweeps.replay import Replay
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph


class Build:
    """The result of compiling a part of a recording, and its `guards`.

    `executable` is None if there is nothing to compile. `roots` are the slots that every replay
    computes.
    """

    def __init__(self, store: Store, part: Subgraph, guards: Slots) -> None:
        self.store, self.part, targets = store, part, part.outputs + guards
        replay = Replay(store, part.free, targets, store.side_effects)
        self.roots, self._has_dropped = replay.roots, False
        lifetimes = store.checkpointing and store.checkpointing.lifetimes(store, targets)
        self._replayed, self.turns = replay.nodes, dict[int, int]()
        """By the first node of a unit in a rolled loop: how often it runs."""
        if lifetimes is None:
            function = self._with_loops_rolled(targets)
        else:
            flat = in_steps(lifetimes, part, targets)
            flat = flat.replace(list(flat.nodes))
            steps = [lifetimes.step_of(cast(int, node.origin)) for node in flat.nodes]
            self._fuse(flat, self._layout(flat, steps[steps.count(SET_UP) :], Gaps()))
            function = self.fused.function
        self._set_up = lifetimes.set_up_slots if lifetimes else ()
        self.closures.finish()
        computed = function.computed
        function = function.replace(outputs=[s for s in dict.fromkeys(targets) if s in computed])
        self.segments = [segment for each, _ in self.fused.parts() for segment in each.segments]
        self.is_mixed = any(each.layout.reasons for each, _ in self.fused.parts())
        """Whether the interpreter runs between kernels."""
        has_kernels = self.segments or self.closures.families
        self.executable: NativeExecutable | None = None
        if has_kernels and lifetimes:
            self.executable = self._within_budget(function, lifetimes)
        elif has_kernels:
            stages = _SavingStages(function, self.fused.saves & computed)
            self.executable = self._executable(stages, stages.forward(), lambda: None)

    def _with_loops_rolled(self, targets: Slots) -> Function:
        numbers, whole = np.asarray(self._replayed), set[int]()
        while True:
            thinned = Thinned(self.store, numbers, self.part, whole)
            flat = thinned.function(targets)
            layout = self._layout(flat, [0] * len(flat.nodes), thinned.gaps)
            try:
                thinned.require_kernels(layout.nodes[position] for position in layout.reasons)
                self._fuse(flat, layout)
                function, self.turns = thinned.rolled(self.fused.function, self.fused.saves)
                return function
            except UnrollableError as error:
                whole.update(error.args)

    def _layout(self, flat: Function, steps: list[int], gaps: Gaps) -> Layout:
        """The layout of the last nodes of `flat`, which are in these time steps."""
        numbers = cast(list[int], [node.origin for node in flat.nodes])[
            len(flat.nodes) - len(steps) :
        ]
        return LayoutWithScans(
            self.store.graph, numbers, steps, self.part.free, self.part.outputs, gaps
        )

    def _fuse(self, flat: Function, layout: Layout) -> None:
        store, self.layout, self.closures = self.store, layout, Closures()
        read = {*flat.arguments, *layout.last_read, *flat.outputs}
        active = set(filter(self.part.is_active, read.union(flat.computed)))
        self.fused = Fused(store, flat, layout, active, self.closures, store.checkpointing)
        read |= read_by_rules(flat.nodes[: len(flat.nodes) - len(layout.nodes)], active)
        self.boundary = {
            s for s in read.difference(layout.made_at) if not store.graph.is_constant(s)
        }
        """What the store has to supply, and the guards that only other leaves can flip."""

    @property
    def ends(self) -> tuple[Slots, Slots]:
        """The slots that a gradient is weighted and wanted at."""
        return tuple(dict.fromkeys(self.part.outputs)), self.part.inputs

    def _executable(
        self, stages: Stages, first: Stage, prepare: Callable[[], None]
    ) -> NativeExecutable:
        executable = NativeExecutable(self.store, stages, first, self.boundary, prepare)
        executable.link(first)
        with suppress(CheckpointError):  # A schedule without a pass back still replays.
            executable.link(stages.gradient(*self.ends))
        return executable

    def _within_budget(self, function: Function, lifetimes: Lifetimes) -> NativeExecutable | None:
        """An executable whose buffers fit the memory budget, or None.

        The schedule was planned for the interpreter's values. If kernels take more, it is planned
        again with fewer snapshots.
        """
        store, budget = self.store, self.store.checkpointing.budget
        steps = steps_of(store, lifetimes, self.part)

        def end(step: int, is_back: bool) -> Op | None:
            op = cast(EndOfStep, steps.end(step, is_back))
            return op if op.blocks else None  # Python between kernels is dear.

        for factor in (1, 2, 4, 8):
            with suppress(*[CheckpointError] * (factor > 1)):
                actions = schedule_of(store, lifetimes, factor)
                stages = CheckpointedStages(function, steps._replace(end=end), actions)
                first = stages.replay(*self.ends)
                executable = self._executable(stages, first, partial(set_up, store, lifetimes))
                if budget is None or executable.memory.nbytes + store.constants.nbytes <= budget:
                    return executable
        return None

    def replay(self, progress: Progress) -> bool:
        """Replays as machine code. False says that the interpreter has to do it."""
        if (executable := self.executable) is None:
            return False
        if self.roots:
            self.store.invalidate(self.roots)
        self._drop_stale_values()
        executable.progress = progress
        try:
            executable.replay()
        except GuardFailure:
            return False
        # Kernels never raise a floating-point error, where NumPy may have been asked to.
        doubtful = [x for x in executable.outputs.values() if not _is_finite_number(x)]
        if not doubtful or "raise" not in np.geterr().values():
            return True
        return all(np.isfinite(x).all() for x in doubtful if isinstance(x, np.ndarray | np.generic))

    def _drop_stale_values(self) -> None:
        """Frees the store's stale values. The executable has its own copies."""
        store = self.store
        if not self._has_dropped and not store.graph.foreign:
            self._has_dropped = True
            slots = gathered(store.graph.wiring.outputs.first, np.asarray(self._replayed))
            for slot in slots[np.array(store.stale, bool)[slots]].data:
                if slot not in self._set_up:
                    store.values[slot] = None


def _is_finite_number(value: Value) -> bool:
    return isinstance(value, float) and isfinite(value)


class _SavingStages(Stages):
    """Stages whose replay keeps the values in `saves`, for any number of derivatives."""

    def __init__(self, function: Function, saves: Iterable[int]) -> None:
        super().__init__(function)
        self._forward = stage("functional", function.replace(inputs=()), None, sorted(saves))

    def forward(self) -> Stage:
        return self._forward

    def _repeats(self, function: Function) -> Callable[[Node], bool]:
        """Cotangents of kernels cost less to compute again than to load."""
        return lambda node: (
            isinstance(op := node.op, Add | Zeros | ZerosLike)
            or (isinstance(op, Call | Scan) and op.fuses)
        )
