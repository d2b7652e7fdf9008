"""A number that a guard holds below a tolerance, and that leaves it whichever way the point moves.

That is a loop which starts converged, or `if abs(a) > 1e-12` at zero. The number may be any norm of
a residual, and has no tangent at zero. So its slope comes from private replays nearby.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from tapekit.graph.graph import Graph
from tapekit.graph.logs import Sides
from tapekit.graph.wiring import LEAF
from tapekit.ops.discrete import STOP_GRADIENT
from tapekit.sweeps.nearby import FAILURES, Nearby, between
from tapekit.sweeps.replay import read
from tapekit.sweeps.slivers.margins import (
    INEQUALITIES,
    NEGLIGIBLE,
    SLIVER,
    TOLERANCE,
    Guards,
    flipping,
    is_size,
    line_of,
    recorded_sides,
)
from tapekit.sweeps.slivers.passes import Passes
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph

_STEP = 1e-3
_GROWTH = 30
"""In a loop that converges, the step changes the last residual by far less than this factor."""
_COMPARISONS = INEQUALITIES | {"equal", "not_equal"}
_BASES = {"log": np.e, "log2": 2.0, "log10": 10.0}


class Band(NamedTuple):
    """A guard that holds the slot `small` below the slot `tolerance`."""

    guard: int
    small: int
    tolerance: int
    scale: float
    """The largest value that the line has tested, as in a loop before it converged."""
    base: float | None
    """The base of the logarithm, if the test takes one."""

    def sizes(self, values: dict[int, float]) -> Sides:
        return _undone((values[self.small], values[self.tolerance]), self.base)


def _undone(sides: Sides, base: float | None) -> Sides:
    if base is None:
        return sides
    with np.errstate(all="ignore"):
        return np.power(base, sides[0]), np.power(base, sides[1])


def suspects(subgraph: Subgraph, guards: Guards) -> list[Band]:
    graph, found = subgraph.graph, []
    largest: dict[Hashable, float] = defaultdict(float)
    for guard, (tests, _) in guards.items():
        for node in tests:
            operands = graph.wiring.inputs[node]
            if graph.label(node) not in _COMPARISONS or any(graph.spec(s).shape for s in operands):
                continue
            sides, line = recorded_sides(graph, node), line_of(graph, node)
            if graph.label(node) not in INEQUALITIES and any(sides):
                continue
            for (small, tolerance), pair in (operands, sides), (operands[::-1], sides[::-1]):
                if graph.variables[small] is not None and graph.spec(small).continuous:
                    maker = graph.wiring.producer[small]
                    base = None if maker == LEAF else _BASES.get(graph.label(maker))
                    own, other = _undone(pair, base)
                    key = line, small == operands[0]
                    largest[key] = max(largest[key], own)
                    if _is_within(graph, small, tolerance, own, other):
                        found.append((Band(guard, small, tolerance, 0.0, base), key))
    return [band._replace(scale=largest[key]) for band, key in found]


def _is_within(graph: Graph, small: int, tolerance: int, own: float, other: float) -> bool:
    if own != other:
        return abs(own) < other and (other <= TOLERANCE or 0 < abs(own) < SLIVER * other)
    # An inequality at its tie is no sliver, but `abs(a) > 0` and `r <= 1e-8 * b` at zero are.
    if graph.variables[tolerance] is None:
        return not own and is_size(graph, small)
    node = graph.wiring.producer[tolerance]
    is_product = node != LEAF and graph.label(node) == "multiply"
    return not own and is_product and any(_is_number(graph, s) for s in graph.wiring.inputs[node])


def _is_number(graph: Graph, slot: int) -> bool:
    return graph.variables[slot] is None and not graph.spec(slot).shape


def judge(store: Store, subgraph: Subgraph, bands: list[Band], passes: Passes) -> bool:
    """Raise for a sliver. False says that the point may have hidden one."""
    graph, wiring = subgraph.graph, subgraph.graph.wiring
    constant = wiring.written_by(n for n, op in enumerate(graph.ops) if op is STOP_GRADIENT)
    nodes = between(subgraph, _slots(bands), constant)
    if nodes is None:
        return True
    nearby, here = Nearby(store, subgraph, nodes), {s: float(read(store, s)) for s in _slots(bands)}

    def at(step: float) -> dict[int, float]:
        wanted, node = _slots(bands), LEAF
        values = {s: value + step * nearby.direction.get(s, 0) for s, value in here.items()}
        try:
            for node, value in nearby.run(step):
                if (slot := wiring.outputs[node][0]) in wanted:
                    values[slot] = float(value)
        except FAILURES:
            values.update(dict.fromkeys([s for s in wanted if wiring.producer[s] > node], np.nan))
        return values

    def leaves(band: Band, there: dict[int, float]) -> bool:
        own, tolerance = band.sizes(there)
        if not own > max(_GROWTH * abs(band.sizes(here)[0]), NEGLIGIBLE * _STEP * band.scale):
            return False
        return own * (SLIVER if _goes_on(subgraph, band) else 1) / _STEP > tolerance

    for step in _STEP, -_STEP:
        there = at(step)
        is_hidden = any(not band.sizes(there)[0] for band in bands)
        if not (bands := [band for band in bands if leaves(band, there)]):
            return not is_hidden
    closer = at(-_STEP / 100)
    for band in bands:
        # Rounding errors do not shrink with the step. Nor does a quotient, but that is far larger.
        own, tolerance = band.sizes(closer)
        is_real = 0 < 20 * own < band.sizes(there)[0] or own > 1e4 * tolerance > 0
        if is_real and not passes.excuse(band.guard):
            raise flipping(graph, band.guard)
    return True


def _slots(bands: Iterable[Band]) -> set[int]:
    return {slot for band in bands for slot in (band.small, band.tolerance)}


def _goes_on(subgraph: Subgraph, band: Band) -> bool:
    """Whether the branch computes with the small value, as a series does, and so has its slope."""
    wiring, node = subgraph.graph.wiring, subgraph.graph.wiring.producer[band.small]
    slots = [band.small, *(wiring.inputs[node] if is_size(subgraph.graph, band.small) else ())]
    readers = (reader for slot in slots for reader in wiring.consumers[slot] if reader > band.guard)
    return not subgraph.active.isdisjoint(wiring.written_by(readers))
