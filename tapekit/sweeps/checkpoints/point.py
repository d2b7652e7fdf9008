"""The derivatives of a function in bounded memory. Each computes the values that it reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import compress
from typing import Any, cast
from weakref import WeakKeyDictionary, proxy

import numpy as np

from tapekit.ad.checkpointing import SET_UP, CheckpointedStages, Steps
from tapekit.ad.schedules import Actions
from tapekit.ad.stages import Stage, Stages
from tapekit.graph.columns import gathered
from tapekit.graph.flow import Selection
from tapekit.graph.wiring import LEAF
from tapekit.ir.builder import Builder, Tangents, Var, emit, mask_of, present, spread
from tapekit.ir.calls import Call, rolled
from tapekit.ir.function import Function, Node
from tapekit.ir.op import Op
from tapekit.ir.types import OBJECT, SCALAR, Indices, Mask, Slots, Value, Values
from tapekit.sweeps.checkpoints.lifetimes import Lifetimes
from tapekit.sweeps.periods import equal_spans, in_calls
from tapekit.sweeps.point import Change, Lookup, Point
from tapekit.sweeps.progress import Progress
from tapekit.sweeps.replay import pin, read, replay_steps, run_replay
from tapekit.sweeps.runner import Interpreter, Runner
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import RecordedNodes, Seeds, Subgraph


class EndOfStep(Op):
    """Runs after each step.

    Going forward it collects garbage. Going back it frees the adjoint state of foreign `blocks`.
    """

    name = "end of step"
    is_multiple = has_effect = True

    def __init__(self, is_back: bool, blocks: Sequence[Any], collect: Callable[[], None]) -> None:
        self.is_back, self.blocks, self.collect = is_back, blocks, collect

    def apply(self, *xs: Value) -> Value:
        if not self.is_back:
            self.collect()
        for block in self.blocks:
            block.reset_adjoint_state()
        return ()


def steps_of(store: Store, lifetimes: Lifetimes, function: Subgraph) -> Steps:
    blocks, collect = defaultdict(list), store.checkpointing.after_step
    for node in function.foreign:
        blocks[lifetimes.step_of(node)].append(store.graph.blocks[node])

    def end(step: int, is_back: bool) -> Op:
        return EndOfStep(is_back, blocks[step] if is_back else (), collect)

    return Steps(lifetimes.count, lifetimes.step_of, lifetimes.lasting, end)


def schedule_of(store: Store, lifetimes: Lifetimes, factor: int = 1) -> Callable[[int], Actions]:
    weak: Any = proxy(store)  # Its snapshots go as soon as the tape does.
    return lambda lanes: cast(Actions, weak.checkpointing.actions(weak, lifetimes, factor * lanes))


def in_steps(lifetimes: Lifetimes, function: Subgraph, outputs: Iterable[int]) -> Function:
    """The function of all nodes that a replay runs, with the set-up first."""
    graph, free, specs = function.graph, function.free, function.graph.specs
    chosen = lifetimes.needed.mask()
    makers = set(map(graph.wiring.producer.__getitem__, free)) - {LEAF}
    chosen[[node for node in makers if node < len(chosen) and graph.ops[node]]] = False
    first = [node for node in sorted(lifetimes.set_up) if chosen[node]]
    chosen[first] = False
    nodes = RecordedNodes(graph, Selection(0, chosen, first), free)
    return Function(nodes, function.inputs, outputs, specs, len(specs), {}, graph.has_complex)


def set_up(store: Store, lifetimes: Lifetimes) -> None:
    if any(map(store.stale.__getitem__, lifetimes.set_up_slots)):
        # A control among them may have been set since `lifetimes` were found.
        makers = map(store.graph.wiring.producer.__getitem__, store.held)
        overruled = {node for node in makers if store.graph.ops[node] is not None}
        run_replay(store, replay_steps(store, lifetimes.set_up - overruled))


def _rolled_in_steps(function: Function, lifetimes: Lifetimes) -> Function:
    """`function` with repeats as calls within each step. The set-up keeps the store's slots."""
    graph, own = lifetimes.graph, function.nodes
    parts: list[Node | list[Node]]
    if isinstance(own, RecordedNodes):
        numbers = np.asarray(own.numbers)
        count = len(lifetimes.set_up.intersection(numbers[: len(lifetimes.set_up)].tolist()))
        cuts = count + numbers[count:].searchsorted(lifetimes.starts)
        parts = in_calls(function, own, equal_spans(graph, numbers, [count, *cuts.tolist()]))
    else:
        parts = [list(own)]
    read, nodes, giving = set(function.outputs), list[Node](), cache(_giving)
    for part in reversed(parts):
        if isinstance(part, Node):
            given = tuple(map(read.__contains__, part.outputs))
            outputs = tuple(compress(part.outputs, given))
            new = [Node(giving(part.op, given), part.inputs, outputs, part.origin)]
        else:
            steps = [lifetimes.step_of(cast(int, node.origin)) for node in part]
            known, part = part[: steps.count(SET_UP)], part[steps.count(SET_UP) :]
            del steps[: len(known)]
            ends = [k for k in range(1, len(part)) if steps[k] != steps[k - 1]]
            later = [slot for node in part for slot in node.outputs if slot in read]
            new = [*known, *rolled(function.replace(part, (), later), graph.sites, ends).nodes]
        read.update([slot for node in new for slot in node.inputs])
        nodes += reversed(new)
    return function.replace(nodes[::-1])


def _computed(function: Function) -> Indices:
    nodes = cast(RecordedNodes, function.nodes)
    wiring, numbers = nodes.graph.wiring, np.asarray(nodes.numbers)
    is_foreign = np.isin(numbers, nodes.graph.foreign)
    others = [slot for node in nodes.at(numbers[is_foreign].tolist()) for slot in node.outputs]
    return np.sort(
        np.append(np.array(others, np.intc), gathered(wiring.outputs.first, numbers[~is_foreign]))
    )


def _giving(call: Call, outputs: Mask) -> Call:
    return Call(call.body.replace(outputs=compress(call.body.outputs, outputs)))


class CheckpointedPoint(Point):
    def __init__(
        self, store: Store, function: Subgraph, progress: Progress, targets: Slots | None
    ) -> None:
        super().__init__(store, function, progress)
        self.lifetimes: Lifetimes = store.checkpointing.lifetimes(store, targets)
        self.targets = targets or ()

    def replay(self) -> None:
        """Compute the outputs, and leave the snapshots for a gradient like the last one."""
        store, function = self.store, self.function
        store.invalidate_all_after(function.free)
        store.invalidate(set(store.side_effects).intersection(self.lifetimes.foreign))
        self._run_forward()

    def check_guards(self) -> None:
        """Replay if a guard is stale, since a derivative computes only the values that it needs."""
        graph, stale = self.store.graph, self.store.stale
        checked = graph.wiring.written_by([*graph.guards, *graph.tried]).intersection(self.targets)
        if any(map(stale.__getitem__, checked)):
            self._run_forward()

    def _run_forward(self) -> None:
        stages, function = self._stages(self._whole()), self.function
        stage = stages.replay(
            *_LAST_GRADIENT.get(stages, (tuple(dict.fromkeys(function.outputs)), function.inputs))
        )
        self._runner({}, None).run(stage, [])

    def reachable(self, by_tangents: bool) -> Slots:
        function, kept = self.function, self.store.kept
        if not by_tangents:
            return function.inputs
        return tuple([slot for slot in function.active if kept[slot]])

    def watch(
        self,
        directions: Seeds,
        places: Sequence[tuple[int, Slots]],
        see: Callable[[Lookup, Lookup], None],
    ) -> None:
        whole, waiting = self._whole(), iter(places)
        builder = Builder(whole)
        report, seen = builder.slot(OBJECT), [builder.slot(SCALAR) for _ in places]
        looks = [
            Node(_LOOK, (report, *slots, *directions), (output,), node)
            for (node, slots), output in zip(places, seen)
        ]

        def order(node: Node) -> tuple[int, int]:
            number = cast(int, node.origin)
            return max(self.lifetimes.step_of(number), 0 if node.op is _LOOK else SET_UP), number

        def look(values: Values, tangents: Values) -> None:
            slots = next(waiting)[1]
            known = dict(zip(slots, values))
            see(
                lambda s: known[s] if s in known else read(self.store, s),
                dict(zip(slots, tangents)).get,
            )

        nodes = sorted([*whole.nodes, *looks], key=order)
        function = builder.finish(()).replace(nodes, whole.inputs, seen)
        stage = self._stages(function).tangent(tuple(directions), tuple(seen))
        self._runner({report: look}, None).run(stage, list(directions.values()))

    def _whole(self) -> Function:
        """The function of a whole replay. Its outputs are all that the store keeps."""
        store, lifetimes = self.store, self.lifetimes

        def build() -> Function:
            whole = in_steps(lifetimes, self.function, ())
            computed = _computed(whole)
            return whole.replace(outputs=computed[np.array(store.kept, bool)[computed]].tolist())

        return store.planned((in_steps, self.function, lifetimes, store.kept.count(1)), build)

    def _stages(self, function: Function) -> CheckpointedStages:
        store, lifetimes = self.store, self.lifetimes

        def build() -> CheckpointedStages:
            steps, calls = (
                steps_of(store, lifetimes, self.function),
                _rolled_in_steps(function, lifetimes),
            )
            return CheckpointedStages(calls, steps, schedule_of(store, lifetimes))

        return store.planned((CheckpointedStages, function), build)

    def _runner(self, extras: Mapping[int, Value], change: Change | None) -> Runner:
        return _CheckpointedInterpreter(self, extras, change)

    def _gradient_stage(self, stages: Stages, weighted: Slots, wanted: Slots) -> Stage:
        _LAST_GRADIENT[stages] = weighted, wanted
        return stages.gradient(weighted, wanted)


_LAST_GRADIENT: WeakKeyDictionary[Stages, tuple[Slots, Slots]] = WeakKeyDictionary()


class _CheckpointedInterpreter(Interpreter):
    def __init__(
        self, point: CheckpointedPoint, extras: Mapping[int, Value], change: Change | None
    ) -> None:
        super().__init__(point.store, point.progress, point.lifetimes.count, extras, change)
        self.lifetimes, self.whole = point.lifetimes, point._whole()

    def _execute(self, stage: Stage, seeds: Values) -> list[Value]:
        store, function = self.store, stage.function
        set_up(store, self.lifetimes)
        given = {*self.extras, *(self.left[stage.after].values if stage.after else ())}
        pin(store, [slot for slot in function.captured if slot not in given])
        results = super()._execute(stage, seeds)
        if stage.is_first:
            store.drop((computed := _computed(self.whole)).data)
            for slot, value in zip(function.outputs, results):
                store.put(slot, value)
            np.frombuffer(store.stale, bool)[computed] = False
        return results


class _Look(Op):
    """Its JVP calls the first operand with the values and the tangents of the others."""

    name = "look"

    def __init__(self, active: Mask = ()) -> None:
        self.active = active

    def apply(self, *xs: Value) -> Value:
        if count := len(self.active):
            xs[0](xs[1:count], spread(xs[count:], self.active)[1:])
        return np.float64(0)

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var:
        return emit(_Look(mask_of(ts)), y.spec, *xs, *present(ts))


_LOOK = _Look()
