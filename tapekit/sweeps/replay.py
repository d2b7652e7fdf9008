"""The forward sweep: computes values again, and drops each that nothing will read."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from tapekit.errors import BranchError, CheckpointError, locate
from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ops.base import Value
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.ownership import LARGE, owns, take
from tapekit.sweeps import foreign
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.store import ELSEWHERE, Store

_BINARY, _UNARY, _GENERAL, _REUSING, _IN_PLACE, _FOREIGN = range(6)
_CATCHABLE = ValueError, ArithmeticError, LookupError, Warning
"""What an operation raises at some points and not at others."""


class Program:
    """Nodes in running order. What they compute is dropped after its last use, unless the store
    keeps it or it is among `results`. So are the values in `spent`, which were there before."""

    __slots__ = ("foreign", "steps")

    def __init__(
        self,
        store: Store,
        nodes: Iterable[int],
        results: Collection[int] = (),
        spent: Iterable[int] = (),
    ) -> None:
        graph, kept = store.graph, store.kept
        inputs, outputs = graph.wiring.inputs, graph.wiring.outputs
        nodes = sorted(nodes)
        self.foreign = [node for node in nodes if graph.ops[node] is None]
        alive = {s for node in nodes for s in outputs[node] if not kept[s]}
        alive = alive.union(spent).difference(results)
        self.steps: list[tuple[int, Any, int, tuple[int, ...], tuple[int, ...]]] = []
        for node in reversed(nodes):
            dead: tuple[int, ...] = ()
            if alive:
                dead = tuple(alive.intersection(inputs[node] + outputs[node]))
                alive.difference_update(dead)
            self.steps.append((*_instruction(graph, node, dead), inputs[node], dead))
        self.steps.reverse()

    def run(self, store: Store, progress: Progress = silent) -> None:
        values, kept, stale = store.values, store.kept, store.stale
        kind, out, progress = _FOREIGN, -1, store.observer or progress
        with store.sweeping():
            for node in self.foreign:
                store.graph.blocks[node].reset()
            try:
                for kind, run, out, ins, dead in progress("Evaluating functional", self.steps):
                    if kind == _BINARY:
                        values[out] = run(values[ins[0]], values[ins[1]])
                    elif kind == _UNARY:
                        values[out] = run(values[ins[0]])
                    elif kind == _GENERAL:
                        values[out] = run(*[values[slot] for slot in ins])
                    elif kind == _REUSING:
                        values[out] = _reusing(store, run[0], run[1], ins)
                    elif kind == _IN_PLACE:
                        values[out] = run(*_writable_first(store, ins, ins[0] in dead))
                    else:
                        _replay_foreign(store, out)
                        store.drop(dead)
                        continue
                    stale[out] = False
                    for slot in dead:
                        if not kept[slot]:
                            values[slot] = None
            except Exception as error:
                if out >= 0:
                    node = out if kind == _FOREIGN else store.graph.wiring.producer[out]
                    locate(error, f"the replay of {store.graph.describe(node)}")
                    if isinstance(error, BranchError) and kind != _FOREIGN:
                        error.guard = store.graph.variables[out]
                    elif isinstance(error, _CATCHABLE):
                        vars(error)["is_from_replay"] = True
                raise


def _replay_foreign(store: Store, node: int) -> None:
    foreign.replay(store, node)
    graph = store.graph
    for slot in graph.wiring.outputs[node]:
        if store.values[slot] is None:
            variable = graph.variables[slot]
            if graph.specs[slot] is not None or variable.raw is None:
                store.stale[slot] = True
                raise CheckpointError(
                    "Checkpointing dropped an output of this block, and its recompute_component "
                    "gave none. Return the value from that method."
                )
            if variable.raw is variable.output:
                # It wrote into the user's object, which the next step will use again.
                variable.raw = variable.output._ad_create_checkpoint()
            store.values[slot] = ELSEWHERE


def _instruction(graph: Graph, node: int, dead: tuple[int, ...]) -> tuple[int, Any, int]:
    op, ins = graph.ops[node], graph.wiring.inputs[node]
    if op is None:
        return _FOREIGN, None, node
    (out,) = graph.wiring.outputs[node]
    if op.in_place:
        return _IN_PLACE, op.apply, out
    run = op.apply
    if isinstance(op, Elementwise):
        run, spec = op.function, graph.spec(out)
        if spec.size >= LARGE and isinstance(run, np.ufunc):
            spare = [slot for slot in ins if slot in dead and graph.specs[slot] == spec]
            if spare:
                return _REUSING, (run, spare), out
    return {1: _UNARY, 2: _BINARY}.get(len(ins), _GENERAL), run, out


def _reusing(store: Store, ufunc: np.ufunc, spare: list[int], ins: tuple[int, ...]) -> Value:
    """Apply `ufunc`, into an operand that is no longer needed if there is one."""
    values = store.values
    for slot in spare:
        if not store.kept[slot] and owns(values, slot):
            operands = [values[slot] for slot in ins]
            target, values[slot] = values[slot], None
            return ufunc(*operands, out=target)
    return ufunc(*[values[slot] for slot in ins])


def _writable_first(store: Store, ins: tuple[int, ...], last_use: bool) -> list[Value]:
    values, first = store.values, ins[0]
    rest = [values[slot] for slot in ins[1:]]
    if last_use and not store.kept[first]:
        return [take(values, first), *rest]
    return [np.array(values[first], order="C"), *rest]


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
        Program(store, outdated(store, slots), results).run(store)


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
        self.program = Program(store, nodes, self.outputs)

    def run(self, store: Store, progress: Progress = silent) -> None:
        links = _links(store.graph)
        pin(store, [slot for slot in links if store.values[slot] is None])
        for slot in links:
            store.kept[slot] = True
        store.invalidate_after(self.inputs)
        store.invalidate(self.roots)
        pin(store, self.boundary)
        self.program.run(store, progress)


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
    """Run a `Replay`, from its cached plan."""
    key = Replay, inputs, outputs, always, within, tuple(_links(store.graph))
    store.planned(key, lambda: Replay(store, inputs, outputs, always, within)).run(store, progress)
