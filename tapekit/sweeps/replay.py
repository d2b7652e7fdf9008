"""The forward sweep: computes values again, and drops each that nothing will read."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tapekit.backends.interpreter import BINARY, GENERAL, MOVING, MULTIPLE, UNARY, Step, step_of
from tapekit.errors import BranchError, locate
from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ir.collector import building
from tapekit.ir.types import Slots, Value
from tapekit.sweeps.foreign_calls import replay_block
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import function_of

_CATCHABLE = ValueError, ArithmeticError, LookupError, Warning
"""What an operation raises at some points and not at others."""


def replay_steps(store: Store, nodes: Iterable[int], results: Collection[int] = ()) -> list[Step]:
    """What they compute is dropped after its last use, unless it is kept or among `results`.

    The step of a foreign block has its node in place of its outputs.
    """
    graph, kept = store.graph, store.kept
    ordered = function_of(graph, sorted(nodes)).nodes
    passing = {slot for node in ordered for slot in node.outputs if not kept[slot]}
    passing.difference_update(results)
    steps = []
    for node in reversed(ordered):
        dead: Slots = ()
        if passing:
            dead = tuple(passing.intersection(node.inputs + node.outputs))
            passing.difference_update(dead)
        step = step_of(node, dead, graph.specs)
        steps.append(step if step[0] != MULTIPLE else (MULTIPLE, step[1], node.origin, (), dead))
    return steps[::-1]


def run_replay(store: Store, steps: Sequence[Step], progress: Progress = silent) -> None:
    """On the store's own values, where foreign blocks look for theirs."""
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
                    values[output] = run(values[inputs[0]])
                elif kind == GENERAL:
                    values[output] = run(*[values[slot] for slot in inputs])
                elif kind == MOVING:
                    operands = [values[slot] for slot in inputs]
                    store.drop(dead)
                    values[output] = run(operands)
                else:
                    replay_block(store, output)
                    store.drop(dead)
                    continue
                stale[output] = False
                for slot in dead:
                    if not kept[slot]:
                        values[slot] = None
        except Exception as error:
            locate_in(graph, error, _node_of(graph, kind, output), "functional")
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
    """What a call runs: the nodes between `inputs` and `outputs`, and the foreign nodes in
    `always` with all that they read. Without `outputs`, all of `within` that follows."""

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
        overruled = {
            node
            for node in always
            if wiring.outputs[node] and stop.issuperset(wiring.outputs[node])
        }
        roots = set(always) - overruled
        if outputs is None:
            needed = {
                node
                for node in (range(len(graph.ops)) if within is None else within)
                if not stop.issuperset(wiring.outputs[node])
            } | roots
        else:
            # A Placeholder's link reads the last replay, so each replay has to compute it.
            targets = {*outputs, *wiring.read_by(roots), *_links(graph)}
            needed = wiring.upstream(targets, stop) | roots
        roots |= needed & wiring.downstream(graph.placeholders, stop)
        self.roots = [node for node in roots if graph.ops[node] is None]
        starts = stop | wiring.written_by(self.roots)
        nodes = needed.intersection(wiring.downstream(starts, stop)).union(self.roots)
        if outputs is None:
            # What lies between two blocks of a sub-tape must not wait for either of them.
            nodes |= wiring.upstream(wiring.read_by(nodes), stop) & wiring.downstream(starts, stop)
        self.outputs = tuple(outputs or ())
        computed = wiring.written_by(nodes) - stop
        outside = wiring.read_by(nodes).union(self.outputs) - computed
        self.boundary = [slot for slot in outside if wiring.producer[slot] != LEAF]
        self.nodes = sorted(nodes)
        self._steps: list[Step] | None = None

    def run(self, store: Store, progress: Progress = silent) -> None:
        links = _links(store.graph)
        pin(store, [slot for slot in links if store.values[slot] is None])
        for slot in links:
            store.kept[slot] = True
        store.invalidate_after(self.inputs)
        store.invalidate(self.roots)
        pin(store, self.boundary)
        if self._steps is None:
            self._steps = building(replay_steps)(store, self.nodes, self.outputs)
        run_replay(store, self._steps, progress)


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
    """Run a `Replay`, which is worked out once."""
    key = Replay, inputs, outputs, always, within, tuple(_links(store.graph))
    store.planned(key, lambda: Replay(store, inputs, outputs, always, within)).run(store, progress)
