"""What a check found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from tapekit.console import printable
from tapekit.graph.graph import Graph
from tapekit.graph.place import file_and_line
from tapekit.view.places import steps_of
from tapekit.view.words import counted, line_text, node_label, position, readable


@dataclass(frozen=True)
class Finding:
    """One fault of one line of code. If many blocks have it, the place is that of the first."""

    problem: str
    """Such as "wrong adjoint", "missing tangent" or "NaN"."""
    detail: str
    """What is wrong, in a sentence."""
    block: str
    """The name of the operation."""
    scope: str
    """The scopes that the program opened around it. If there are none, its functions."""
    step: int | None
    """The time step, if it lies in one."""
    file: str | None
    """The source file that recorded it."""
    line: int | None
    """The line in that file."""
    count: int = 1
    """How many blocks from that line have the fault."""
    _where: str = ""

    @property
    def place(self) -> str:
        others = f", and {self.count - 1:,} more from that line" if self.count > 1 else ""
        return self._where + others

    def __str__(self) -> str:
        return printable(f"{self.problem}: {self.place}\n    {self.detail}")


class Report(list[Finding]):
    """The findings, in running order: empty if all is well. `notes` says what was not tested."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.tested = self.blocks = 0

    def _verdict(self) -> str:
        tested = counted(self.blocks, "block")
        if self.tested < self.blocks:
            tested = f"{self.tested:,} of the {tested}"
        return f"{counted(len(self), 'fault') if self else 'No faults'} in {tested} on the path"

    def __str__(self) -> str:
        notes = [printable(f"Note: {note}") for note in self.notes]
        return "\n".join([f"{self._verdict()}.", *map(str, self), *notes])

    def __repr__(self) -> str:
        return f"<Report: {self._verdict()}>"


class Findings:
    """Collects findings, and counts those of a loop as one."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.found: dict[Hashable, tuple[int, str, str]] = {}
        """The first node of each line, with its problem and the detail."""
        self.counts: Counter[Hashable] = Counter()

    def add(self, node: int, problem: str, detail: str) -> None:
        key = problem, node_label(self.graph, node), position(self.graph.sources[node])
        self.found.setdefault(key, (node, problem, detail))
        self.counts[key] += 1

    def in_order(self) -> list[Finding]:
        if not self.found:
            return []
        turns = steps_of(self.graph, [node for node, _, _ in self.found.values()])
        ordered = sorted(self.found.items(), key=lambda item: item[1][0])
        return [self._finding(*first, self.counts[key], turns) for key, first in ordered]

    def _finding(
        self, node: int, problem: str, detail: str, count: int, turns: dict[int, int]
    ) -> Finding:
        graph, label = self.graph, node_label(self.graph, node)
        place, source, call = graph.places[node], graph.sources[node], graph.calls[node]
        scope = graph.levels(call).scope(place, source, call)
        step = place.iteration.number if place.iteration else place.timestep or turns.get(node)
        where = [
            f"block '{readable(label)}'",
            f"in scope '{readable(scope, 200)}'" if scope else "at the top level",
            "" if step is None else f"at step {step}",
            f"({line_text(source, whole_path=True)})" if source else "",
        ]
        file, line = file_and_line(source) if source else (None, None)
        text = " ".join(filter(None, where))
        if place.scope is not None:
            scope = "/".join(explicit.name for explicit in place.scope.path())
        return Finding(problem, detail, label, scope, step, file, line, count, text)
