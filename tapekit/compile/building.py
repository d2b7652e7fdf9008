"""Makes the compiled function of a replay, with or without a schedule, and its executable."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import cast

from tapekit.ad.checkpointing import SET_UP, CheckpointedStages
from tapekit.ad.stages import Stage, Stages, stage
from tapekit.compile.closures import Closures
from tapekit.compile.executable import NativeExecutable
from tapekit.compile.families import find_families
from tapekit.compile.layout import Layout
from tapekit.compile.segment import Forward
from tapekit.compile.specialising import SegmentMaker
from tapekit.errors import CheckpointError
from tapekit.ir.builder import Builder
from tapekit.ir.calls import Call, outlined
from tapekit.ir.function import Function, Node
from tapekit.ir.op import Op
from tapekit.ir.types import Slots
from tapekit.ops.arithmetic import Add, Zeros
from tapekit.sweeps.checkpoints.lifetimes import Lifetimes
from tapekit.sweeps.checkpoints.point import EndOfStep, in_steps, schedule_of, set_up, steps_of
from tapekit.sweeps.replay import Replay
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph, function_of


class Build:
    """`executable` is None where there is nothing to compile. `roots` run on every replay."""

    def __init__(self, store: Store, part: Subgraph, guards: Slots) -> None:
        self.store, self.part, graph, targets = store, part, store.graph, part.outputs + guards
        replay = Replay(store, part.free, targets, store.side_effects)
        self.roots, self._has_dropped = replay.roots, False
        lifetimes = store.checkpointing and store.checkpointing.lifetimes(store, targets)
        if lifetimes is None:
            flat = function_of(graph, replay.nodes, part.inputs, targets, part.free)
        else:
            flat = in_steps(lifetimes, part, targets)
        numbers = cast(list[int], [node.origin for node in flat.nodes])
        steps = list(map(lifetimes.step_of, numbers)) if lifetimes else [0] * len(numbers)
        known = steps.count(SET_UP)
        self.layout = Layout(graph, numbers[known:], steps[known:], part.free, part.outputs)
        self.families = find_families(self.layout, part.active)
        self.segments: list[Forward] = []
        self.closures = Closures()
        function = self._in_calls(flat, known)
        self.closures.finish()
        has_kernels = self.segments or self.closures.families
        read = {*flat.arguments, *_read_by_rules(flat.nodes[:known], part.active)}
        read |= graph.wiring.read_by(self.layout.nodes).union(targets)
        self.boundary = {s for s in read.difference(self.layout.made_at) if graph.variables[s]}
        """What the store has to supply, and the guards that only other leaves can flip."""
        self.executable: NativeExecutable | None = None
        if has_kernels and lifetimes:
            self.executable = self._within_budget(function, lifetimes)
        elif has_kernels:
            stages = _SavingStages(function, self._saves & function.computed)
            self.executable = self._executable(stages, stages.forward(), lambda: None)

    def _in_calls(self, flat: Function, known: int) -> Function:
        """The same function, with a node for each unit."""
        layout, whole, nodes = self.layout, Builder(flat), flat.nodes[known:]
        maker = SegmentMaker(layout, self.store.values, self.families, whole)
        calls: dict[int, Node] = {}
        self._saves = set[int]()
        for family in self.families:
            segment, made = maker.make(family)
            self.segments.append(segment)
            calls.update({unit.start: node for unit, node in zip(family.units, made)})
            self._saves.update(slot for node in made for slot in segment.saves(node))
        for unit in layout.interpreted():
            own = [
                node._replace(op=node.op.compiled(self.closures.add)) if node.op.inner else node
                for node in nodes[unit.start : unit.stop]
            ]
            calls[unit.start] = outlined(flat, own)
            self._saves |= _read_by_rules(own, self.part.active)
        whole.nodes += [*flat.nodes[:known], *[calls[start] for start in sorted(calls)]]
        computed = whole.finish(()).computed
        outputs = [slot for slot in dict.fromkeys(flat.outputs) if slot in computed]
        return whole.finish(()).replace(inputs=flat.inputs, outputs=outputs)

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
        """A budget is reckoned with the interpreter's values. Where kernels take more, they get
        fewer snapshots, and if that is not enough the interpreter runs."""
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

    def drop_stale_values(self) -> None:
        """The executable holds its own, and the interpreter would compute these again anyway."""
        store = self.store
        if not self._has_dropped and not store.graph.foreign:
            self._has_dropped = True
            for slot in self.layout.made_at:
                if store.stale[slot]:
                    store.values[slot] = None


def _read_by_rules(nodes: Iterable[Node], active: set[int]) -> set[int]:
    slots = set[int]()
    for op, inputs, outputs, _ in nodes:
        both = inputs + outputs
        if not active.isdisjoint(outputs):
            mask = tuple(map(active.__contains__, inputs))
            slots.update(both if op.is_multiple else [both[k] for k in op.kept(mask)])
    return slots


class _SavingStages(Stages):
    """A replay leaves the values that it `saves`, for any number of derivatives."""

    def __init__(self, function: Function, saves: Iterable[int]) -> None:
        super().__init__(function)
        self._forward = stage("functional", function.replace(inputs=()), None, sorted(saves))

    def forward(self) -> Stage:
        return self._forward

    def _repeats(self, function: Function) -> Callable[[Node], bool]:
        """Cotangents of kernels cost less to compute again than to load."""
        return lambda node: (
            isinstance(op := node.op, Add | Zeros) or (isinstance(op, Call) and op.fuses)
        )
