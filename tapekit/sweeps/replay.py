"""The forward sweep: computes values again, and drops each that nothing will read."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple, cast

from tapekit.backends.interpreter import (
    BINARY,
    GENERAL,
    MOVING,
    MULTIPLE,
    UNARY,
    Executable,
    Step,
    executable,
    step_of,
)
from tapekit.errors import BranchError, locate
from tapekit.graph.flow import Flow, Selection
from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ir.calls import Call
from tapekit.ir.collector import building
from tapekit.ir.function import Function, Location, Node, note_origin, take_origin
from tapekit.ir.types import Mask, Slots, Value
from tapekit.sweeps.foreign_calls import replay_block
from tapekit.sweeps.periods import in_calls
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import RecordedNodes

_CALL = MULTIPLE + 1
_CATCHABLE = ValueError, ArithmeticError, LookupError, Warning
"""What an operation raises at some points and not at others."""


def replay_steps(
    store: Store,
    nodes: Collection[int] | Selection,
    results: Collection[int] = (),
    is_flat: bool = False,
) -> list[Step]:
    """The steps that run `nodes`. A value is dropped after its last use, unless kept or a result.

    The step of a foreign block has its node in place of its outputs. Unless `is_flat`, a stretch
    that repeats is one step.
    """
    graph, kept, specs = store.graph, store.kept, store.graph.specs
    own = RecordedNodes(
        graph, nodes if isinstance(nodes, Selection) else sorted(nodes), frozenset()
    )
    whole = Function((), (), (), specs, len(specs), {}, graph.has_complex)
    parts = [list(own)] if is_flat or store.observer else in_calls(whole, own)
    ordered = [node for part in parts for node in ([part] if isinstance(part, Node) else part)]
    passing = {slot for node in ordered for slot in node.outputs if not kept[slot]}
    passing.difference_update(results)
    steps, masks = list[Step](), dict[Mask, Mask]()
    for node in reversed(ordered):
        op, inputs, outputs, origin = node
        if isinstance(op, Call):
            given = tuple([slot not in passing for slot in outputs])
            passing.difference_update(outputs)
            op, taken, _ = op.narrowed(given)
            inputs = tuple([inputs[k] for k in taken or ()])
        dead: Slots = ()
        if passing:
            dead = tuple(passing.intersection(inputs + outputs))
            passing.difference_update(dead)
        if isinstance(op, Call):
            ends = _Ends(outputs, masks.setdefault(given, given), origin)
            steps.append((_CALL, executable(op.body), ends, inputs, dead))
        elif (step := step_of(node, dead, specs))[0] == MULTIPLE:
            steps.append((MULTIPLE, step[1], origin, (), dead))
        else:
            steps.append(step)
    return steps[::-1]


class _Ends(NamedTuple):
    """All slots that a call computes, and which of them it returns."""

    slots: Slots
    given: Mask
    origin: Location


def _run_call(store: Store, run: Executable, ends: _Ends, inputs: Slots, dead: Slots) -> None:
    values, stale = store.values, store.stale
    operands = [values[slot] for slot in inputs]
    store.drop(dead)
    try:
        results = iter(run(operands))
    except Exception as error:
        note_origin(error, ends.origin)
        raise
    for slot, is_given in zip(ends.slots, ends.given):
        values[slot], stale[slot] = next(results) if is_given else None, False


def run_replay(store: Store, steps: Sequence[Step], progress: Progress = silent) -> None:
    """Run the steps on the store's own values, where foreign blocks look for theirs."""
    values, kept, stale, graph = store.values, store.kept, store.stale, store.graph
    kind, output = UNARY, None
    with store.sweeping():
        for step in steps if graph.foreign else ():
            if step[0] == MULTIPLE:
                graph.blocks[step[2]].reset()
        if store.observer is None:
            watched = progress("Evaluating functional", steps)
        else:
            watched = store.observer(steps, [_node_of(graph, step[0], step[2]) for step in steps])
        try:
            for kind, run, output, inputs, dead in watched:
                if kind == BINARY:
                    values[output] = run(values[inputs[0]], values[inputs[1]])
                elif kind == UNARY:
                    values[output] = None  # An old factor must not outlast the making of the new.
                    values[output] = run(values[inputs[0]])
                elif kind == GENERAL:
                    values[output] = run(*[values[slot] for slot in inputs])
                elif kind == MOVING:
                    operands = [values[slot] for slot in inputs]
                    store.drop(dead)
                    values[output] = run(operands)
                elif kind == _CALL:
                    _run_call(store, cast(Executable, run), output, inputs, dead)
                    continue
                else:
                    replay_block(store, output)
                    store.drop(dead)
                    continue
                stale[output] = False
                for slot in dead:
                    if not kept[slot]:
                        values[slot] = None
        except Exception as error:
            node = take_origin(error) if kind == _CALL else _node_of(graph, kind, output)
            locate_in(graph, error, node, "functional")
            raise


def _node_of(graph: Graph, kind: int, output: int | None) -> int | None:
    return output if output is None or kind == MULTIPLE else graph.wiring.producer[output]


def locate_in(graph: Graph, error: Exception, node: int | None, title: str) -> None:
    """Say on `error` that it arose at `node`, in the stage with this title."""
    if node is None:
        return
    locate(error, f"the {'replay' if title == 'functional' else title} of {graph.describe(node)}")
    if isinstance(error, BranchError) and graph.ops[node] is not None:
        error.guard = graph.variables[graph.wiring.outputs[node][0]]
    elif isinstance(error, _CATCHABLE) and title == "functional":
        vars(error)["is_from_replay"] = True


def needs_new_recording(error: Exception) -> bool:
    """Whether the program may take another path here: a guard failed, or it may catch `error`."""
    return isinstance(error, BranchError) or "is_from_replay" in vars(error)


def outdated(store: Store, slots: Iterable[int]) -> set[int]:
    """The nodes that have to run, to compute `slots` again from what the store has."""
    values, stale, wiring = store.values, store.stale, store.graph.wiring
    nodes, todo = set(), list(slots)
    for slot in todo:
        node = wiring.producer[slot]
        if node not in nodes:
            nodes.add(node)
            todo.extend([s for s in wiring.inputs[node] if stale[s] or values[s] is None])
    return nodes


def lacking(store: Store, slots: Iterable[int]) -> list[int]:
    """Those of `slots` whose values are stale or were dropped."""
    return [slot for slot in slots if store.stale[slot] or store.values[slot] is None]


def refresh(store: Store, wanted: Iterable[int] = (), fresh: Iterable[int] = ()) -> None:
    """Run what it takes for `wanted` to have their values, and for `fresh` not to be stale."""
    results = lacking(store, wanted)
    if slots := results + [slot for slot in fresh if store.stale[slot]]:
        run_replay(store, replay_steps(store, outdated(store, slots), results))


def pin(store: Store, slots: Collection[int]) -> None:
    """Bring `slots` up to date, and keep them from now on."""
    refresh(store, slots)
    for slot in slots:
        store.kept[slot] = True


def read(store: Store, slot: int) -> Value:
    """A value at the point. A running block sees what follows it as the last replay left it."""
    node = store.graph.wiring.producer[slot]
    if node < store.running_node or (node > store.running_node and store.values[slot] is None):
        if store.graph.foreign and store.stale[slot] and not store.is_running:
            store.ran_alone.update(n for n in outdated(store, [slot]) if store.graph.ops[n] is None)
        refresh(store, [slot])
    return store.values[slot]


class Replay:
    """The plan of a replay: the nodes between `inputs` and `outputs`.

    The foreign nodes in `always` run too, with all that they read. Without `outputs`, all nodes in
    `within` that follow the inputs run.
    """

    def __init__(
        self,
        store: Store,
        inputs: Collection[int],
        outputs: Collection[int] | None,
        always: Collection[int] = (),
        within: Collection[int] | None = None,
    ) -> None:
        graph, wiring = store.graph, store.graph.wiring
        self.inputs = stop = frozenset(inputs)
        roots = {node for node in always if not wiring.is_overruled(node, stop)}
        first = min([wiring.first_after([*stop, *graph.placeholders]), *roots])
        flow = Flow(wiring, first, len(graph.ops), stop)
        if outputs is None:
            needed = ~flow.mask(()) if within is None else flow.mask(within)
            makers = {*map(wiring.producer.__getitem__, stop), *graph.foreign} - {LEAF}
            needed &= ~flow.mask(node for node in makers if stop.issuperset(wiring.outputs[node]))
        else:
            # A Placeholder's link reads the last replay, so each replay has to compute it.
            needed = flow.before(flow.making({*outputs, *wiring.read_by(roots), *_links(graph)}))
        if graph.placeholders:
            roots.update(flow.numbers(needed & flow.after(flow.reading(graph.placeholders))))
        self.roots = [node for node in roots if graph.ops[node] is None]
        following = flow.after(flow.reading(stop | wiring.written_by(self.roots)))
        chosen = (needed | flow.mask(roots)) & following | flow.mask(self.roots)
        if outputs is None:
            # What lies between two blocks of a sub-tape must not wait for either of them.
            chosen |= flow.before(chosen) & following
        self.outputs, self.nodes = tuple(outputs or ()), Selection(first, chosen)
        apart = (s for s in self.outputs if s in stop or wiring.producer[s] not in self.nodes)
        self.boundary = [s for s in {*flow.outside(chosen), *apart} if wiring.producer[s] != LEAF]
        self._steps: tuple[Hashable, list[Step]] = None, []

    def run(self, store: Store, progress: Progress = silent) -> None:
        links = _links(store.graph)
        pin(store, [slot for slot in links if store.values[slot] is None])
        for slot in links:
            store.kept[slot] = True
        store.invalidate_all_after(self.inputs)
        store.invalidate(self.roots)
        pin(store, self.boundary)
        if self._steps[0] != (key := (store.kept.count(True), store.observer is None)):
            self._steps = key, building(replay_steps)(store, self.nodes, self.outputs)
        run_replay(store, self._steps[1], progress)


def _links(graph: Graph) -> list[int]:
    """The slots of this graph that its Placeholders are linked to now."""
    linked = (graph.variables[slot].linked_bv for slot in graph.placeholders)
    slots = ((variable, getattr(variable, "slot", -1)) for variable in linked)
    size = len(graph.variables)
    return [s for variable, s in slots if 0 <= s < size and graph.variables[s] is variable]


def replay(
    store: Store,
    inputs: tuple[int, ...],
    outputs: tuple[int, ...] | None,
    always: tuple[int, ...] = (),
    within: frozenset[int] | None = None,
    progress: Progress = silent,
) -> None:
    """Run a `Replay`, whose plan is cached."""
    key = Replay, inputs, outputs, always, within, tuple(_links(store.graph))
    store.planned(key, lambda: Replay(store, inputs, outputs, always, within)).run(store, progress)
