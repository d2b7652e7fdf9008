"""Runs single nodes on a store's own values, and puts everything back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np

from tapekit.sweeps.foreign_calls import replay_block
from tapekit.sweeps.store import ELSEWHERE, Store


class Saved:
    """Saves some slots of the store, where trials have to work for foreign blocks to see them."""

    def __init__(self, store: Store, slots: Iterable[int]) -> None:
        self.store, self.slots = store, dict[int, tuple[Any, ...]]()
        for slot in slots:
            variable = store.graph.variables[slot] if store.graph.specs[slot] is None else None
            raw = getattr(variable, "raw", None), getattr(variable, "moved", False)
            self.slots[slot] = store.values[slot], store.stale[slot], store.kept[slot], raw

    def restore(self, slots: Iterable[int] | None = None) -> None:
        store = self.store
        for slot in self.slots if slots is None else slots:
            store.values[slot], store.stale[slot], store.kept[slot], raw = self.slots[slot]
            if store.graph.specs[slot] is None and hasattr(store.graph.variables[slot], "raw"):
                store.graph.variables[slot].raw, store.graph.variables[slot].moved = raw


@contextmanager
def sandbox(store: Store) -> Iterator[Saved]:
    saved = Saved(store, range(len(store.values)))
    with store.sweeping(), np.errstate(all="ignore"):
        try:
            yield saved
        finally:
            saved.restore()
            changed(store)


def changed(store: Store) -> None:
    """Make all that was cached for the point out of date."""
    store.epoch += 1
    store.left, store.last_sides = {}, None


def run(store: Store, node: int) -> None:
    """Compute a node's outputs, without writing into any value that was there."""
    graph, op = store.graph, store.graph.ops[node]
    outputs = graph.wiring.outputs[node]
    if op is not None:
        operands = [store.values[slot] for slot in graph.wiring.inputs[node]]
        if op.in_place:
            operands[0] = np.array(operands[0], order="C")
        op = op if op.repeatable else copy(op)
        store.values[outputs[0]], store.stale[outputs[0]] = op.apply(*operands), False
        return
    for slot in outputs:
        if graph.specs[slot] is None:
            store.values[slot] = ELSEWHERE
            graph.variables[slot].install(graph.variables[slot].raw)
    graph.blocks[node].reset()
    replay_block(store, node)
