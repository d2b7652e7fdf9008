"""Measures the time and the memory of each block, in each sweep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from tapekit.errors import MissingRuleError, bytes_text
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.runner import Runner
from tapekit.sweeps.store import Store
from tapekit.view.memory import size_of
from tapekit.view.outline import Outline
from tapekit.view.picture import Group, Node
from tapekit.view.spaces import OpaqueError, random_seeds
from tapekit.view.text import table, title
from tapekit.view.words import line_text, seconds_text

_BAR = 10


@dataclass
class Measurements:
    """By sweep, and then by node of the graph."""

    seconds: dict[str, Counter[int]] = field(default_factory=dict)
    sizes: dict[str, Counter[int]] = field(default_factory=dict)
    """The bytes that a sweep keeps for a node, beside the values in the store."""
    notes: list[str] = field(default_factory=list)


def measure(
    store: Store, plan: Plan, replay: Callable[[], None], runner: Callable[[], Runner]
) -> Measurements:
    """Runs each sweep once, at the current point."""

    def weights() -> Any:
        return random_seeds(store, plan.outputs, dual=True)

    def directions() -> Any:
        return random_seeds(store, plan.inputs, dual=False)

    sweeps: dict[str, Callable[[], object]] = {
        "replay": replay,
        "adjoint": lambda: runner().gradient(weights()),
        "tangent": lambda: runner().tangent(directions()),
        "hessian": lambda: runner().hessian(weights(), directions(), {}),
    }
    result = Measurements()
    for name, sweep in sweeps.items():
        store.observer = clock = _Clock(store)
        store.last_adjoint = None
        try:
            sweep()
        except (MissingRuleError, OpaqueError) as error:
            result.notes.append(f"No {name} sweep: {error}")
        else:
            result.seconds[name] = clock.seconds
            result.sizes[name] = _second_order_bytes(plan) if name == "hessian" else Counter()
        finally:
            store.observer = store.last_adjoint = None
    return result


class _Clock:
    """Charges each moment to the innermost node that is running."""

    def __init__(self, store: Store) -> None:
        self.producer = store.graph.wiring.producer
        self.seconds: Counter[int] = Counter()
        self.charged = 0.0

    def __call__(self, title: str, steps: Sequence[Any]) -> Iterator[Any]:
        for step in steps:
            if len(step) == 3:
                node = self.producer[step[1]]
            else:  # A step of a replay names its node if it is foreign, and else its output.
                node = step[2] if step[1] is None else self.producer[step[2]]
            before, start = self.charged, perf_counter()
            yield step
            own = perf_counter() - start - (self.charged - before)
            self.seconds[node] += own  # type: ignore[assignment]
            self.charged += own


def _second_order_bytes(plan: Plan) -> Counter[int]:
    """A Hessian action holds the adjoints and the tangents that curved blocks read."""
    graph, sizes = plan.graph, Counter[int]()
    tangents = plan.second_order_tangents

    def size(slot: int) -> int:
        spec = graph.specs[slot]
        return spec.size * spec.dtype.itemsize if spec else size_of(graph.variables[slot].output)

    for node in plan.nodes:
        for slot in graph.wiring.outputs[node]:
            sizes[node] += size(slot) * ((node in plan.curved) + (slot in tangents))
    return sizes


@dataclass(frozen=True)
class Row:
    """A scope or a block, with all its repetitions."""

    name: str
    depth: int
    line: str
    seconds: dict[str, float]
    """By sweep."""
    kept: int
    kept_for_hessian: int


class Profile:
    """`rows`, from the whole functional downwards. As a string, it is their table."""

    def __init__(self, outline: Outline, measured: Measurements) -> None:
        costs = [*measured.seconds.values(), measured.sizes.get("hessian", Counter())]
        sums = _sums(outline.root, costs)
        self.rows: list[Row] = []
        cells = [["", *measured.seconds, "share of time", "kept", "+ hessian", "line"]]
        whole = sum(sums[outline.root][:-1])
        for item, branch in outline.rows():
            (*times, extra), kept = sums[item], outline.totals[item].kept
            line = line_text(item.look.source) if isinstance(item, Node) else ""
            seconds = dict(zip(measured.seconds, times))
            self.rows.append(Row(title(item), len(branch) // 3, line, seconds, kept, int(extra)))
            share = sum(times) / whole if whole else 0
            cells.append(
                [
                    branch + title(item),
                    *(seconds_text(time) if time else "" for time in times),
                    f"{share:4.0%} {'█' * round(_BAR * share)}" if share >= 0.005 else "",
                    *(bytes_text(size) if size else "" for size in (kept, extra)),
                    line,
                ]
            )
        count = len(measured.seconds)
        lines = table(cells, right={*range(1, count + 1), count + 2, count + 3})
        self._text = "\n".join([lines, *measured.notes])

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        whole = self.rows[0]
        times = ", ".join(f"{name} {seconds_text(time)}" for name, time in whole.seconds.items())
        return f"<Profile: {times}, {bytes_text(whole.kept)} kept>"


def _sums(root: Group, costs: list[Counter[int]]) -> dict[Node | Group, list[float]]:
    sums: dict[Node | Group, list[float]] = {}
    for group in reversed(root.groups()):
        for node in group.children:
            if isinstance(node, Node):
                sums[node] = [sum(cost[member.index] for member in node.members) for cost in costs]
        sums[group] = [sum(sums[child][i] for child in group.children) for i in range(len(costs))]
    return sums
