"""A line whose margins shrink while their tangents do not: a bisection, or a golden section."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from tapekit.graph.calls import Source
from tapekit.graph.graph import Graph
from tapekit.graph.logs import Sides
from tapekit.graph.spelling import is_call, subscripts
from tapekit.graph.wiring import LEAF
from tapekit.ops.linear import Gather
from tapekit.sweeps.point import Lookup
from tapekit.sweeps.slivers.margins import (
    CHOICES,
    INEQUALITIES,
    TOLERANCE,
    Suspect,
    is_size,
    refusal,
    samples,
    sides,
)
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph

_FEWEST, _MANY = 5, 12
"""Visits to a line: the fewest that can be told from chance, and enough to judge by margins
alone."""
_ROUNDING = 1e-13
_SOON = 100
"""A Newton step that polishes a bisection's result comes within this many operations."""
SIGNED = INEQUALITIES | CHOICES | {"sign", "signbit"}


def suspects(store: Store, subgraph: Subgraph, nodes: Collection[int]) -> Iterator[Suspect]:
    """The suspects among `nodes`. They need not be guards: `np.where` and `argmin` bisect too."""
    graph, lines = subgraph.graph, defaultdict[Any, list[int]](list)
    for node in nodes:
        if (op := graph.ops[node]) is not None and op.name in SIGNED:
            lines[graph.sources[node]].append(node)
    for source, visits in lines.items():
        visits = sorted(node for node in visits if samples(graph, node))
        if len(visits) < _FEWEST or _is_a_tolerance(graph, visits[0]):
            continue
        if not _searches_a_table(graph, source, visits[0]):
            is_array = bool(graph.spec(graph.wiring.outputs[visits[0]][0]).shape)
            seen = [samples(graph, node) for node in visits]
            for entry in range(len(seen[0])):
                for run in _closing(seen, visits, entry, is_array):
                    if not _is_polished(subgraph, store, run):
                        yield from _Bisection(graph, run, entry).visits()


@dataclass
class _Run:
    """Visits to a line whose margins do not grow."""

    nodes: list[int] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)
    count: int = 0
    """The number of visits, with those whose margin is only rounding error."""
    has_hit: bool = False
    """Whether it went on after such a visit, which then counts as one on the other side."""

    def closes_in(self) -> bool:
        margins, is_two_sided = self.margins, len({m > 0 for m in self.margins[:-1]}) > 1
        if len(margins) < _FEWEST or not (is_two_sided or self.has_hit):
            return False
        if len(margins) >= _MANY and _shrinkage(margins[-_MANY:]) < 0.03:
            return True
        last = margins[-6:]
        above, below = [m for m in last if m > 0], [-m for m in last if m <= 0]
        is_nested = all(side == sorted(side, reverse=True) for side in (above, below))
        return is_nested and (self.steps_shrink_by(0.2, 0.75) or _shrinkage(margins) < 0.02)

    def steps_shrink_by(self, least: float, most: float) -> bool:
        steps = [abs(after - before) for before, after in pairwise(self.margins[-5:])]
        return all(least * before < after < most * before for before, after in pairwise(steps))


def close_in(seen: Sequence[Sequence[Sides]], is_array: bool) -> bool:
    """Whether a test with these samples, one set for each iteration, would be suspect."""
    return any(_closing(seen, range(len(seen)), entry, is_array) for entry in range(len(seen[0])))


def _closing(
    seen: Sequence[Sequence[Sides]], visits: Sequence[int], entry: int, is_array: bool
) -> list[_Run]:
    """The runs that close in. Short ones may be chance, unless they are most of the visits."""
    pairs = [_sampled(each, entry) for each in seen]
    if all(left > right for left, right in pairs) or all(left < right for left, right in pairs):
        return []
    runs = [run := _Run()]
    for node, (left, right), after in zip(visits, pairs, [*pairs[1:], (0, 0)]):
        margin, sizes = left - right, [abs(m) for m in run.margins[-3:]]
        # Only the next margin shows that the first midpoint was the root up to rounding.
        scale = max(map(abs, (left, right, *(run.margins[:1] or [after[0] - after[1]]))))
        if not abs(margin) <= _ROUNDING * scale:
            if sizes and not abs(margin) <= max(sizes) * (1 + 1e-9):
                runs.append(run := _Run())
            run.has_hit |= run.count > len(run.nodes)
            run.nodes.append(node)
            run.margins.append(margin)
        run.count += 1
    closing = [run for run in runs if run.closes_in()]
    if _are_most(closing, visits):
        return closing
    # A search whose bracket holds no root settles too, on an end of it.
    settling = [r for r in runs if len(r.margins) >= _FEWEST and r.steps_shrink_by(0.2, 0.75)]
    if is_array and not _are_most(settling, visits):
        # A wave that passes a limiter's entry closes in too, but not by exact halves.
        closing = [run for run in closing if run.steps_shrink_by(0.45, 0.55)]
    return [run for run in closing if _shrinkage(run.margins[-_MANY:]) < 0.01]


def _are_most(runs: Sequence[_Run], visits: Sequence[int]) -> bool:
    return 2 * sum(run.count for run in runs) > len(visits)


def _sampled(pairs: Sequence[Sides], entry: int) -> Sides:
    return pairs[min(entry, len(pairs) - 1)]


def _shrinkage(values: Sequence[float]) -> float:
    """The ratio of the last few sizes to the first few. One alone may be small by chance."""
    first = max(map(abs, values[:3]))
    return max(map(abs, values[-2:])) / first if first else 0.0


def _is_a_tolerance(graph: Graph, node: int) -> bool:
    """Whether a test ends a solve. The residuals of many solves may close in on its tolerance."""
    if graph.label(node) not in INEQUALITIES:
        return False
    pairs = zip(graph.wiring.inputs[node], samples(graph, node)[0][::-1])
    return any(is_size(graph, slot) and 0 < other <= TOLERANCE for slot, other in pairs)


def _searches_a_table(graph: Graph, source: Source | None, node: int) -> bool:
    """Whether a test is inside `bisect` or `sorted`, or is written as with `grid[middle]`."""
    operands, wiring = graph.wiring.inputs[node], graph.wiring
    is_scalar = not any(graph.spec(slot).shape for slot in operands)
    if source is None or graph.label(node) not in INEQUALITIES or not is_scalar:
        return False
    producers = [wiring.producer[slot] for slot in operands]
    taped_entries = sum(p != LEAF and isinstance(graph.ops[p], Gather) for p in producers)
    return is_call(source) or subscripts(source) > min(taped_entries, 1)


def _is_polished(subgraph: Subgraph, store: Store, run: _Run) -> bool:
    """Whether a residual within the last margins goes on into the output, as in a Newton step."""
    graph, wiring = subgraph.graph, subgraph.graph.wiring
    width = max(map(abs, run.margins[-3:]))
    start = bisect(subgraph.numbers, run.nodes[-3])
    for node in subgraph.numbers[max(start - 2, 0) : start + _SOON]:
        slot = wiring.outputs[node][0]
        value = store.values[slot]
        if graph.label(node) in ("add", "subtract") and isinstance(value, float):
            readers = {graph.label(reader) for reader in wiring.consumers[slot]}
            if abs(value) <= width and "divide" in readers:
                return True
    return False


class _Bisection:
    def __init__(self, graph: Graph, run: _Run, entry: int) -> None:
        self.graph, self.entry = graph, entry
        self.window, self.margins = run.nodes[-_MANY:], run.margins[-_MANY:]
        self.slopes: list[float] = []

    def visits(self) -> Iterator[Suspect]:
        return (_Visit(self, node) for node in self.window)

    def judge(self) -> None:
        graph, last = self.graph, self.window[-1]
        noise = 1e-9 * max(map(abs, _sampled(samples(graph, last), self.entry)))
        # A product of two margins has a tangent that shrinks as its square root.
        is_steady = _shrinkage(self.slopes) > _shrinkage(self.margins) ** 0.7
        if is_steady and max(map(abs, self.slopes[-2:])) > noise:
            raise refusal(
                graph,
                last,
                "this test closes in on a threshold that moves with the controls, as a bisection "
                "does",
                "Find the root with tapekit.scipy.optimize.brentq or tapekit.solve_nonlinear, or a "
                "place in a table with np.searchsorted.",
            )


class _Visit:
    def __init__(self, bisection: _Bisection, node: int) -> None:
        self.bisection, self.node = bisection, node
        wiring = bisection.graph.wiring
        self.operands, (self.result,) = wiring.inputs[node], wiring.outputs[node]
        self.reads = {*self.operands, self.result}

    def judge(self, value: Lookup, tangent: Lookup) -> bool:
        bisection = self.bisection
        tangents = list(map(tangent, self.operands))
        pairs = sides(bisection.graph.op(self.node), tangents, value(self.result))
        left, right = _sampled(pairs, bisection.entry)
        bisection.slopes.append(left - right)
        if self.node == bisection.window[-1]:
            bisection.judge()
        return True
