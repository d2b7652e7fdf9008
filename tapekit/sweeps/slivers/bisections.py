"""A line whose margins shrink while their tangents do not: a bisection, or a golden section."""

from __future__ import annotations

import dis
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from tapekit.graph.graph import Graph
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.slivers.margins import (
    INEQUALITIES,
    Lookup,
    Suspect,
    recorded_sides,
    refusal,
    sides,
)

_FEWEST, _MANY = 5, 12
"""Visits to a line: the fewest that can be told from chance, and enough to need no bracket."""
_ROUNDING = 1e-13
_SIGNED = INEQUALITIES | {"sign", "signbit"}


def suspects(plan: Plan, nodes: Collection[int]) -> Iterator[Suspect]:
    """Among `nodes`. The tests need not be guards: `np.where` bisects as well."""
    graph, lines = plan.graph, defaultdict[Any, list[int]](list)
    for node in nodes:
        if (op := graph.ops[node]) is not None and op.name in _SIGNED:
            lines[graph.sources[node]].append(node)
    for visits in lines.values():
        if len(visits) >= _FEWEST and not _is_in_compiled_code(graph, visits[0]):
            visits = sorted(node for node in visits if recorded_sides(graph, node))
            for window in _windows(graph, visits):
                if not _is_polished(plan, window):
                    yield from _Bisection(graph, window).visits()


def _margin(graph: Graph, node: int) -> float:
    left, right = recorded_sides(graph, node) or (0.0, 0.0)
    return left - right


@dataclass
class _Run:
    """Visits to a line whose margins do not grow."""

    nodes: list[int] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)
    count: int = 0
    """With those whose margin is rounding error."""
    has_hit: bool = False
    """Whether it went on from such a one, which counts as the other side."""

    def closes_in(self) -> bool:
        margins, is_two_sided = self.margins, len({m > 0 for m in self.margins[:-1]}) > 1
        if len(margins) < _FEWEST or not (is_two_sided or self.has_hit):
            return False
        if len(margins) >= _MANY and _shrinkage(margins[-_MANY:]) < 0.03:
            return True
        last = margins[-6:]
        above, below = [m for m in last if m > 0], [-m for m in last if m <= 0]
        is_nested = all(side == sorted(side, reverse=True) for side in (above, below))
        steps = [abs(after - before) for before, after in pairwise(last[-5:])]
        halves = all(0.2 * before < after < 0.75 * before for before, after in pairwise(steps))
        return is_nested and (halves or _shrinkage(margins) < 0.02)


def _windows(graph: Graph, visits: Sequence[int]) -> list[list[int]]:
    """The last visits of each run that closes in, if such runs are most of what the line does."""
    pairs = [recorded_sides(graph, node) or (0.0, 0.0) for node in visits]
    if all(left > right for left, right in pairs) or all(left < right for left, right in pairs):
        return []
    runs = [run := _Run()]
    for node, (left, right) in zip(visits, pairs):
        margin, sizes = left - right, [abs(m) for m in run.margins[-3:]]
        scale = max(map(abs, (left, right, *run.margins[:1])))
        if not abs(margin) <= _ROUNDING * scale:
            if sizes and not abs(margin) <= max(sizes) * (1 + 1e-9):
                runs.append(run := _Run())
            run.has_hit |= run.count > len(run.nodes)
            run.nodes.append(node)
            run.margins.append(margin)
        run.count += 1
    closing = [run for run in runs if run.closes_in()]
    is_most = 2 * sum(run.count for run in closing) > len(visits)
    return [run.nodes[-_MANY:] for run in closing] if is_most else []


def _shrinkage(values: Sequence[float]) -> float:
    """From the first few to the last few. One alone may be small by chance."""
    first = max(map(abs, values[:3]))
    return max(map(abs, values[-2:])) / first if first else 0.0


def _is_in_compiled_code(graph: Graph, node: int) -> bool:
    """`bisect` and `sorted` compare on their own, and what they find is a place in a table."""
    source = graph.sources[node]
    if source is None or graph.op(node).name not in INEQUALITIES:
        return False
    is_scalar = not graph.spec(graph.wiring.outputs[node][0]).shape
    return is_scalar and "CALL" in dis.opname[source[0].co_code[source[1]]]


def _is_polished(plan: Plan, window: Sequence[int]) -> bool:
    """Whether a last margin goes on into the output, as in an interpolation or a Newton step."""
    graph, wiring = plan.graph, plan.graph.wiring
    for node in {_margin(graph, node) > 0: node for node in window}.values():
        operands = wiring.inputs[node]
        is_against_zero = not (recorded_sides(graph, node) or (0, 0))[1]
        for reader in wiring.consumers[operands[0]]:
            if reader > window[-1] and not plan.active.isdisjoint(wiring.outputs[reader]):
                is_margin = graph.label(reader) == "subtract"
                if is_against_zero or (is_margin and set(wiring.inputs[reader]) == set(operands)):
                    return True
    return False


class _Bisection:
    def __init__(self, graph: Graph, window: list[int]) -> None:
        self.graph, self.window = graph, window
        self.slopes: list[float] = []

    def visits(self) -> Iterator[Suspect]:
        return (_Visit(self, node) for node in self.window)

    def judge(self) -> None:
        graph, last = self.graph, self.window[-1]
        margins = _shrinkage([_margin(graph, node) for node in self.window])
        noise = 1e-9 * max(map(abs, recorded_sides(graph, last) or ()))
        # A product of two margins has a tangent that shrinks as its square root.
        if _shrinkage(self.slopes) > margins**0.7 and max(map(abs, self.slopes[-2:])) > noise:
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
        self.reads = set(bisection.graph.wiring.inputs[node])

    def judge(self, value: Lookup, tangent: Lookup) -> bool:
        bisection, graph = self.bisection, self.bisection.graph
        left, right = sides(list(map(tangent, graph.wiring.inputs[self.node])))
        bisection.slopes.append(left - right)
        if self.node == bisection.window[-1]:
            bisection.judge()
        return True
