"""Finds the zeros that stay zero nearby, for a last attempt at a sweep that gave NaN.

A root or a fractional power has no derivative at zero. But dry ground, water at rest and the
distance of a particle from itself are zero at every point nearby, so they need none. Two private
replays, a small random step to either side of the point, tell which entries those are.
"""

from __future__ import annotations

from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from tapekit.ad.variants import OfScan, may_be_singular
from tapekit.ir.function import memoised
from tapekit.ir.types import Values
from tapekit.ops.base import packed
from tapekit.sweeps.nearby import FAILURES, Nearby, between
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph

_STEP = 1e-6


class SteadyZeros(NamedTuple):
    watched: frozenset[int]
    """The outputs of the elementwise nodes whose partials may be singular."""
    masks: dict[int, Any]
    """By output: a packed mask. A scan has an array of them, by iteration, for each such node in
    it."""


_HAVE_HAD: WeakSet[Subgraph] = WeakSet()


def had_zeros(function: Subgraph) -> bool:
    """Whether the last search of this function found any, at whatever point."""
    return function in _HAVE_HAD


def steady_zeros(store: Store, function: Subgraph) -> SteadyZeros | None:
    """The steady zeros at the store's point, or None if there are none."""
    if store.last_zeros is None or store.last_zeros[:2] != (function, store.epoch):
        store.last_zeros = function, store.epoch, _search(store, function)
    zeros: SteadyZeros | None = store.last_zeros[2]
    (_HAVE_HAD.add if zeros else _HAVE_HAD.discard)(function)
    return zeros


@memoised
def _watched(function: Subgraph) -> frozenset[int]:
    return frozenset(node.outputs[0] for node in function.nodes if may_be_singular(node.op))


def _search(store: Store, function: Subgraph) -> SteadyZeros | None:
    graph, watched = store.graph, _watched(function)
    nodes = between(function, watched)
    if not nodes or not all(graph.op(node).repeatable for node in nodes):
        return None
    nearby = Nearby(store, function, nodes)
    masks: dict[int, Any] = dict.fromkeys(watched, _everywhere)
    try:
        with np.errstate(all="ignore"):
            for node, value in chain(nearby.run(_STEP), nearby.run(-_STEP)):
                slot = graph.wiring.outputs[node][0]
                if slot in masks and isinstance(op := graph.op(node), OfScan):
                    operands = [nearby.values[s] for s in graph.wiring.inputs[node]]
                    if (now := _in_scan(op, operands, masks.pop(slot))) is not None:
                        masks[slot] = now
                elif slot in masks and np.any(mask := masks.pop(slot)() & (value == 0)):
                    masks[slot] = packed(mask)
                del value  # A write may then take its place.
    except FAILURES:
        return None
    return SteadyZeros(watched, masks) if masks else None


def _everywhere() -> bool:
    return True


def _in_scan(op: OfScan, operands: Values, earlier: Any) -> Values | None:
    """The masks of what is zero in a scan now and was so `earlier`, or None if nothing is."""
    now = op.watched(may_be_singular, lambda op, *xs: packed(xs[-1] == 0), operands)
    if earlier is not _everywhere:
        both = np.frompyfunc(lambda a, b: packed(a() & b()), 2, 1)
        now = list(map(both, now, earlier))
    return now if any(np.any(mask()) for masks in now for mask in masks.flat) else None
