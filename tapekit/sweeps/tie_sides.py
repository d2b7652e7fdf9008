"""Prepares the choice of a side at each split tie, for derivatives past the first."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tapekit.ad.variants import Side
from tapekit.ir.types import Value
from tapekit.ops.base import packed
from tapekit.ops.elementwise import Elementwise
from tapekit.sweeps.nearby import FAILURES, Nearby, between, sizes_of
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Seeds, Subgraph

_STEP = 1e-4
"""Relative to the controls. Its square is well above rounding."""


class Sides(NamedTuple):
    by_output: dict[int, Side]
    is_probe: bool
    """Whether they wait for the tangent that decides them."""


def undecided_sides(store: Store, function: Subgraph, directions: Seeds) -> tuple[Sides, Seeds]:
    """With the direction that decides. `directions` serve for inputs of foreign types."""
    random, specs = np.random.default_rng(0), function.specs
    seeds = dict(directions)
    for slot in {*function.inputs, *directions}:
        if spec := specs[slot]:
            real, imaginary = random.uniform(1, 2, (2, *spec.shape))
            seeds[slot] = real + 1j * imaginary if spec.dtype.kind == "c" else real
    turns = _turns_nearby(store, function, seeds)
    outputs = (node.outputs[0] for node in function.nodes if node.op.splits)
    return Sides({slot: Side(turns.get(slot, bool)) for slot in outputs}, True), seeds


def _turns_nearby(store: Store, function: Subgraph, seeds: Seeds) -> dict[int, Callable[[], Value]]:
    """By output: the sides a small step along `seeds`, as far as the model can be run there."""
    wiring = store.graph.wiring
    ops = zip(function.numbers, (node.op for node in function.nodes))
    kinks = {node: op for node, op in ops if isinstance(op, Elementwise) and op.splits}
    turns: dict[int, Callable[[], Value]] = {}
    if nodes := between(function, wiring.written_by(kinks)):
        nearby = Nearby(store, function, nodes)
        nearby.direction = {slot: seeds[slot] for slot in nearby.direction}
        sizes = (sizes_of(nearby.given[slot]).max(initial=0) for slot in nearby.direction)
        with suppress(*FAILURES), np.errstate(all="ignore"):
            for node, _ in nearby.run(_STEP * min(filter(None, sizes), default=1.0)):
                if node in kinks:
                    operands = [nearby.values[slot] for slot in wiring.inputs[node]]
                    turns[wiring.outputs[node][0]] = packed(kinks[node].turns(*operands))
    return turns
