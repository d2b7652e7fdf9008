"""Measures the time and the memory of each block, in each sweep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from tapekit.backends.interpreter import Step
from tapekit.console import printable
from tapekit.errors import MissingRuleError, bytes_text
from tapekit.ir.function import Location, first_origin
from tapekit.ir.function import Node as FunctionNode
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.linear import Flat
from tapekit.ops.multilinear import Bilinear
from tapekit.sweeps.point import Point
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph
from tapekit.view.memory import size_of
from tapekit.view.outline import Outline
from tapekit.view.picture import Group, Node
from tapekit.view.spaces import OpaqueError, random_seeds
from tapekit.view.text import table, title
from tapekit.view.words import line_text, seconds_text

_BAR = 10


@dataclass
class Measurements:
    """Seconds and bytes: by sweep, and then by node of the graph."""

    seconds: dict[str, Counter[int]] = field(default_factory=dict)
    sizes: dict[str, Counter[int]] = field(default_factory=dict)
    """The bytes that a sweep keeps for a node, beside the values in the store."""
    notes: list[str] = field(default_factory=list)


def measure(
    store: Store, subgraph: Subgraph, replay: Callable[[], None], point: Callable[[], Point]
) -> Measurements:
    """Runs each sweep once, at the current point."""

    def weights() -> Any:
        return random_seeds(store, subgraph.outputs, dual=True)

    def directions() -> Any:
        return random_seeds(store, subgraph.inputs, dual=False)

    sweeps: dict[str, Callable[[], object]] = {
        "replay": replay,
        "adjoint": lambda: point().gradient(weights()),
        "tangent": lambda: point().tangent(directions()),
        "hessian": lambda: point().hessian(weights(), directions(), {}),
    }
    result = Measurements()
    for name, sweep in sweeps.items():
        store.observer = clock = _Clock()
        store.left = {}
        try:
            sweep()
        except (MissingRuleError, OpaqueError) as error:
            result.notes.append(f"No {name} sweep: {error}")
        else:
            result.seconds[name] = clock.seconds
            result.sizes[name] = _second_order_bytes(subgraph) if name == "hessian" else Counter()
        finally:
            store.observer, store.left = None, {}
    return result


class _Clock:
    """Charges each moment to the innermost node that is running."""

    def __init__(self) -> None:
        self.seconds: Counter[int] = Counter()
        self.charged = 0.0

    def __call__(self, steps: Sequence[Step], origins: Sequence[Location]) -> Iterator[Step]:
        for step, origin in zip(steps, origins):
            before, start = self.charged, perf_counter()
            yield step
            own = perf_counter() - start - (self.charged - before)
            if (node := first_origin(origin)) is not None:
                self.seconds[node] += own  # type: ignore[assignment]
            self.charged += own


def _second_order_bytes(subgraph: Subgraph) -> Counter[int]:
    """By node: the cotangents of nonlinear blocks and their tangents, which a Hessian holds."""
    graph, sizes = subgraph.graph, Counter[int]()
    curved = [node for node in subgraph.nodes if _is_curved(node, subgraph.active)]
    held = Counter({slot for node in curved for slot in node.inputs})
    held.update(slot for node in curved for slot in node.outputs)
    for slot in subgraph.computed.intersection(held):
        spec = graph.specs[slot]
        size = spec.size * spec.dtype.itemsize if spec else size_of(graph.variables[slot].output)
        sizes[graph.wiring.producer[slot]] += size * held[slot]
    return sizes


def _is_curved(node: FunctionNode, active: set[int]) -> bool:
    """Whether its derivative reads a value that varies."""
    slots = (*node.inputs, *node.outputs[:1])
    read = node.op.kept(tuple(map(active.__contains__, node.inputs)))
    return not isinstance(node.op, Flat | Elementwise | Bilinear) or any(
        slots[k] in active for k in read
    )


@dataclass(frozen=True)
class Row:
    """A scope or a block, with all its repetitions."""

    name: str
    """Its title in the table."""
    depth: int
    """Its level in the tree, from 0 for the whole functional."""
    line: str
    """The file and the line that recorded it."""
    seconds: dict[str, float]
    """Its time, by the name of each sweep."""
    kept: int
    """The bytes that the tape holds for it."""
    kept_for_hessian: int
    """The further bytes that a Hessian action holds."""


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
            line = line_text(item.look.source) if isinstance(item, Node) else item.heading.line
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
        self._text = "\n".join([lines, *map(printable, measured.notes)])

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        whole = self.rows[0]
        times = ", ".join(f"{name} {seconds_text(time)}" for name, time in whole.seconds.items())
        return printable(f"<Profile: {times}, {bytes_text(whole.kept)} kept>")


def _sums(root: Group, costs: list[Counter[int]]) -> dict[Node | Group, list[float]]:
    sums: dict[Node | Group, list[float]] = {}
    for group in reversed(root.groups()):
        for node in group.children:
            if isinstance(node, Node):
                sums[node] = [sum(cost[member.index] for member in node.members) for cost in costs]
        sums[group] = [sum(sums[child][i] for child in group.children) for i in range(len(costs))]
    return sums
