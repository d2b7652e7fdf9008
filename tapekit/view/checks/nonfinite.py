"""Follows a NaN or an infinity back to the block that made it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np

from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Value, Values
from tapekit.sweeps.point import Point
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Seeds, Subgraph
from tapekit.view.spaces import space_of
from tapekit.view.words import readable, value_name

NAN, INFINITY = "NaN", "infinity"


def flaw_of(value: Value) -> str | None:
    is_number = isinstance(value, float | np.inexact)
    if not (is_number or (isinstance(value, np.ndarray) and value.dtype.kind in "fc")):
        return None
    return None if np.isfinite(value).all() else NAN if np.isnan(value).any() else INFINITY


def origins(
    store: Store, flaws: dict[int, str], ends: Iterable[int], goal: str = "the output"
) -> Iterator[tuple[int, str, str]]:
    """The first infinity and the first NaN that reach `ends`, each with its node and a sentence."""
    graph, wiring = store.graph, store.graph.wiring
    reaching = {slot for slot in ends if slot in flaws}
    for slot in (todo := list(reaching)):
        if (node := wiring.producer[slot]) != LEAF:
            new = flaws.keys() & set(wiring.inputs[node]) - reaching
            reaching |= new
            todo += new
    for flaw in (INFINITY, NAN):
        made = [s for s in reaching if flaws[s] == flaw and wiring.producer[s] != LEAF]
        if made:
            node = min(wiring.producer[slot] for slot in made)
            given = next((s for s in wiring.inputs[node] if flaws.get(s) == flaw), None)
            detail = f"The first {flaw} that reaches {goal} arises here."
            if given is not None:
                name = value_name(graph.variables[given])
                source = "an input" if name is None else f"the input '{readable(name)}'"
                source = "a plain array" if graph.variables[given] is None else source
                detail = f"The first {flaw} that reaches {goal} enters here, with {source}."
            yield node, flaw, detail


def gradient_suspects(
    store: Store, subgraph: Subgraph, point: Point, weights: Seeds, gradient: Values
) -> set[int]:
    """The nodes that may be where a gradient stops being finite. Empty if it is finite."""

    def is_flawed(slot: int, adjoint: Value) -> bool:
        return adjoint is not None and bool(flaw_of(space_of(store, slot).vector(adjoint)))

    if not any(map(is_flawed, subgraph.inputs, gradient)):
        return set()
    if store.checkpointing is not None:
        return set(subgraph.numbers)
    slots = tuple(subgraph.active)
    flawed = set(compress(slots, map(is_flawed, slots, point.gradient(weights, slots))))
    return {
        node for node in subgraph.numbers if not flawed.isdisjoint(store.graph.wiring.inputs[node])
    }
