"""Refuses a path that reads, as a constant, what was computed from one of its controls."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np

from tapekit.errors import InputError
from tapekit.graph.graph import Graph
from tapekit.graph.origins import Ancestry, Origin
from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Value
from tapekit.ops.indexing import Write
from tapekit.ops.linear import Flat
from tapekit.sweeps.store import Store

_CONSTANT = (
    "If a constant is meant, such as a prior or data, take it from `.value`, as in "
    "`prior = m.value`, or pass it through tapekit.stop_gradient."
)
_BEFORE = (
    "what was computed from the control, {control}, before recording started, or in a thread that "
    "did not record. Compute that inside `with tapekit.push_tape():` too. " + _CONSTANT
)
_ELSEWHERE = (
    "a value that another tape computed from the control, {control}, and no derivative crosses "
    "from one tape to another. Record both parts on one tape: record_tape_block() groups blocks, "
    "where push_tape() starts afresh. " + _CONSTANT
)
NOT_RECORDED = (
    "Such a result is not recorded, so its derivative would be lost. Write that part as taped "
    "code, with tapekit.grad for a derivative. An optimum is recorded if minimize converges and "
    "its constraints are functionals, and a call of a functional if that has a tape of its own and "
    "gets a tapekit.array. If a constant is meant, make the call under tapekit.stop_annotating()."
)
_RESULT = "a result of {call} that depends on the control, {control}. " + NOT_RECORDED


def check(store: Store, controls: Collection[int], ends: Sequence[int]) -> None:
    """Raise if a leaf on the way to `ends` was computed from one of the `controls`.

    `ends` are the slots of the outputs, and of the guards before them.
    """
    graph, wiring = store.graph, store.graph.wiring
    leaves = [
        s for s, o in wiring.origins.items() if (o.parents or o.recorded) and s not in controls
    ]
    origins = [graph.variables[slot]._origin for slot in controls]
    # In a run of windows with a new control each, the walk would lead back through all of them.
    is_private = not wiring.has_exports and all(
        o is not None and o.uses <= 1 and not o.recorded for o in origins
    )
    if not leaves or is_private:
        return
    nodes = wiring.upstream(ends, controls)
    read = wiring.read_by(nodes).union(ends)
    shared = Ancestry(wiring)
    for leaf in read.intersection(leaves):
        origin = wiring.origins[leaf]
        # A client's block lists its first guess among its inputs, and nothing tells that apart.
        is_loose = graph.specs[leaf] is None and not origin.result_of
        ancestry = Ancestry(wiring) if is_loose else shared
        trail = set(ancestry.add(origin))
        for slot in controls:
            variable = graph.variables[slot]
            if not (is_loose and slot in read) and _is_among(variable, trail, ancestry):
                if _matters(store, leaf, origin, nodes, ends):
                    raise InputError(_explained(graph, variable, leaf, origin))
                shared = Ancestry(wiring)  # The next leaf has to find the control again.


def _is_among(control: Any, trail: set[Origin], ancestry: Ancestry) -> bool:
    if control._origin in trail:
        return True
    return control.home is not None and control.slot in ancestry.slots.get(control.home.wiring, ())


def _explained(graph: Graph, control: Any, leaf: int, origin: Origin) -> str:
    cause = _RESULT if origin.result_of else _BEFORE if origin.recorded is None else _ELSEWHERE
    label = getattr(control, "label", None) or f"of type {type(control.output).__name__}"
    readers = graph.wiring.consumers[leaf]
    where = f"\n  in {graph.describe(readers[0])}" if readers else ""
    return f"The model reads {cause.format(control=label, call=origin.result_of)}{where}"


def _matters(
    store: Store, leaf: int, origin: Origin, nodes: set[int], ends: Collection[int]
) -> bool:
    """Whether a computed entry of a leaf is read.

    Those of a work array may be overwritten first.
    """
    graph, wiring = store.graph, store.graph.wiring
    spec = graph.specs[leaf]
    if spec is None:
        return True
    entries = np.ones(spec.shape, bool) if origin.entries is None else origin.entries
    marks = {leaf: np.where(entries, np.nan, 0.0)}
    while marks:
        slot = min(marks)
        marked = marks.pop(slot)
        if not np.isnan(marked).any():
            continue
        if slot in ends:
            return True
        for node in nodes.intersection(wiring.consumers[slot]):
            op, ins, out = graph.ops[node], wiring.inputs[node], wiring.outputs[node][0]
            if op is not None and all(i in op.guesses for i, s in enumerate(ins) if s == slot):
                continue
            if graph.label(node) == "multiply" and any(_is_zero(store, s) for s in ins):
                continue
            if not isinstance(op, Flat):
                return True
            passed = _mapped_marks(store, node, {slot: marked})
            marks[out] = passed + marks[out] if out in marks else passed
    return False


def _is_zero(store: Store, slot: int) -> bool:
    """Whether a slot is a constant zero, as in `u *= 0`, which clears an array."""
    return store.graph.variables[slot] is None and not np.any(store.values[slot])


def _mapped_marks(store: Store, node: int, marks: dict[int, Value]) -> Value:
    """The marks of a linear node's output. A mark is a NaN, which no linear map cancels.

    If the map cannot be run, every entry is marked.
    """
    graph = store.graph
    op, ins, (out,) = (
        cast(Flat, graph.op(node)),
        graph.wiring.inputs[node],
        graph.wiring.outputs[node],
    )
    if not any(store.values[ins[i]] is None for i in op.kept(tuple(s in marks for s in ins))):
        ts = [np.array(marks[s], graph.spec(s).dtype)[()] if s in marks else None for s in ins]
        with suppress(ArithmeticError, ValueError, TypeError), np.errstate(all="ignore"):
            return op.linear_map(ts, [store.values[slot] for slot in ins])
    return np.full(graph.spec(out).shape, np.nan)


def written_entries(store: Store, slot: int) -> Value:
    """A mask of the entries of a buffer that hold taped values. None if all may."""
    graph, wiring, writes = store.graph, store.graph.wiring, []
    while (node := wiring.producer[slot]) != LEAF and isinstance(graph.ops[node], Write):
        writes.append(node)
        slot = wiring.inputs[node][0]
    is_constant = graph.variables[slot] is None
    before = wiring.origins[slot].entries if slot in wiring.origins else None
    if not writes or not (is_constant or before is not None):
        return None
    marked = np.where(False if before is None else before, np.nan, np.zeros(graph.spec(slot).shape))
    for node in reversed(writes):
        _, source, *positions = wiring.inputs[node]
        xs = [None, None, *[store.values[position] for position in positions]]
        if any(x is None for x in xs[2:]):
            return None
        mark = (
            None if graph.variables[source] is None else np.full(graph.spec(source).shape, np.nan)
        )
        marked = cast(Flat, graph.op(node)).linear_map([marked, mark], xs)
    return np.isnan(marked)
