"""What a check found."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from tapekit.graph.graph import Graph
from tapekit.graph.place import file_and_line
from tapekit.view.words import counted, line_text, node_label, position, readable


@dataclass(frozen=True)
class Finding:
    """One fault of one line of code. If many blocks have it, the place is that of the first."""

    problem: str
    """Such as "wrong adjoint", "missing tangent" or "NaN"."""
    detail: str
    block: str
    scope: str
    step: int | None
    file: str | None
    line: int | None
    count: int = 1
    _where: str = ""

    @property
    def place(self) -> str:
        others = f", and {self.count - 1:,} more from that line" if self.count > 1 else ""
        return self._where + others

    def __str__(self) -> str:
        return f"{self.problem}: {self.place}\n    {self.detail}"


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
        notes = [f"Note: {note}" for note in self.notes]
        return "\n".join([f"{self._verdict()}.", *map(str, self), *notes])

    def __repr__(self) -> str:
        return f"<Report: {self._verdict()}>"


class Findings:
    """Collects findings, and counts those of a loop as one."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.found: dict[Hashable, tuple[int, Finding]] = {}

    def add(self, node: int, problem: str, detail: str) -> None:
        graph = self.graph
        place, source, label = graph.places[node], graph.sources[node], node_label(graph, node)
        key = problem, label, position(source)
        if key in self.found:
            node, first = self.found[key]
            self.found[key] = node, replace(first, count=first.count + 1)
            return
        scope = "/".join(scope.name for scope in place.scope.path()) if place.scope else ""
        step = place.iteration.number if place.iteration else place.timestep or None
        where = [
            f"block '{readable(label)}'",
            f"in scope '{readable(scope, 200)}'" if scope else "at the top level",
            "" if step is None else f"at step {step}",
            f"({line_text(source, whole_path=True)})" if source else "",
        ]
        file, line = file_and_line(source) if source else (None, None)
        text = " ".join(filter(None, where))
        self.found[key] = node, Finding(problem, detail, label, scope, step, file, line, 1, text)

    def in_order(self) -> list[Finding]:
        return [finding for _, finding in sorted(self.found.values(), key=lambda pair: pair[0])]
