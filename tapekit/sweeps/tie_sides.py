"""Prepares the choice of a side at each split tie, for derivatives past the first."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tapekit.ad.variants import OfScan, Side, nodes_in
from tapekit.ir.op import Op
from tapekit.ir.types import Value, Values
from tapekit.ops.base import packed
from tapekit.ops.elementwise import Elementwise
from tapekit.sweeps.nearby import FAILURES, Nearby, between, sizes_of
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Seeds, Subgraph

_STEP = 1e-4
"""Relative to the controls. Its square is well above rounding."""


class Sides(NamedTuple):
    by_output: dict[int, Any]
    """The `Side` of each kink. A scan has an array of them, by iteration, for each kink in it."""
    is_probe: bool
    """Whether they wait for the tangent that decides them."""


def undecided_sides(store: Store, function: Subgraph, directions: Seeds) -> tuple[Sides, Seeds]:
    """New sides, and the direction that is to decide them. Foreign inputs keep `directions`."""
    random, specs = np.random.default_rng(0), function.specs
    seeds = dict(directions)
    for slot in {*function.inputs, *directions}:
        if spec := specs[slot]:
            real, imaginary = random.uniform(1, 2, (2, *spec.shape))
            seeds[slot] = real + 1j * imaginary if spec.dtype.kind == "c" else real
    turns = _turns_nearby(store, function, seeds)
    sides, scans = dict[int, Any](), dict[int, Values]()
    for op, inputs, (slot, *_), _ in filter(lambda node: node.op.splits, function.nodes):
        if not isinstance(op, OfScan):
            sides[slot] = Side(turns.get(slot, bool))
            continue
        if inputs[0] not in scans:
            unknown = (np.full(lengths, bool) for op, lengths in nodes_in(op.scan) if op.splits)
            scans[inputs[0]] = list(map(np.frompyfunc(Side, 1, 1), turns.get(slot, unknown)))
        sides[slot] = scans[inputs[0]]
    return Sides(sides, True), seeds


def _turns_nearby(store: Store, function: Subgraph, seeds: Seeds) -> dict[int, Any]:
    """By output: the sides a small step along `seeds`, as far as the model can be run there."""
    wiring = store.graph.wiring
    ops = zip(function.numbers, (node.op for node in function.nodes))
    kinks = {node: op for node, op in ops if isinstance(op, Elementwise | OfScan) and op.splits}
    turns: dict[int, Any] = {}
    if nodes := between(function, wiring.written_by(kinks)):
        nearby = Nearby(store, function, nodes)
        nearby.direction = {slot: seeds[slot] for slot in nearby.direction}
        sizes = (sizes_of(nearby.given[slot]).max(initial=0) for slot in nearby.direction)
        with suppress(*FAILURES), np.errstate(all="ignore"):
            for node, _ in nearby.run(_STEP * min(filter(None, sizes), default=1.0)):
                if node in kinks:
                    operands = [nearby.values[slot] for slot in wiring.inputs[node]]
                    (slot,), op = wiring.outputs[node], kinks[node]
                    if isinstance(op, OfScan):
                        turns[slot] = op.watched(attrgetter("splits"), _turns_of, operands)
                    else:
                        turns[slot] = _turns_of(op, *operands, None)
    return turns


def _turns_of(op: Op, *values: Value) -> Callable[[], Value]:
    """Where a kink takes its second side, packed. `values` are its operands and its output."""
    return packed(op.turns(*values[:-1])) if isinstance(op, Elementwise) else bool
