"""What `summary()` says about a compiled functional."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tapekit.compile.building import Build
from tapekit.compile.families import Family
from tapekit.compile.layout import Layout
from tapekit.errors import bytes_text
from tapekit.graph.graph import Graph
from tapekit.view.words import counted, line_text

_MOST_LINES = 12


def describe(build: Build) -> Iterator[str]:
    executable, parts = build.executable, list(build.fused.parts())
    if executable is None and build.segments:
        yield "Compiled: nothing, since the kernels' buffers would exceed the memory budget"
        return
    total = sum(len(part.layout.nodes) for part, _ in parts) + build.layout.gaps.size
    others = sum(len(part.layout.reasons) for part, _ in parts)
    head = f"Compiled: {total - others:,} of {counted(total, 'block')} fused"
    if executable is not None:
        origins = ", ".join(f"{n} {origin}" for origin, n in executable.kernels.origins.items())
        head += f"; kernels: {origins or 'none'}; buffers: {bytes_text(executable.memory.nbytes)}"
    yield head
    if executable is not None and executable.retries:
        yield (
            f"  {counted(executable.retries, 'derivative')} held a NaN and ran again in the "
            f"interpreter. A root or a quotient at zero is the usual cause: add a small constant. "
            f"A Hessian does so too where a maximum, a minimum or an abs is at a tie."
        )

    def runs(layout: Layout, family: Family) -> int:
        rolled = build.turns if layout is build.layout else {}
        return sum(rolled.get(layout.nodes[unit.start], 1) for unit in family.units)

    fused = [
        f"  fused: {counted(family.length, 'block')}"
        f"{_where(part.layout.graph, part.layout.nodes[family.units[0].start], 'from')}, "
        f"run {counted(turns * runs(part.layout, family), 'time')}, "
        f"in {counted(ahead.loops, 'loop')} forward and {back.loops} back, "
        f"saving {8 * segment.saved_size:,} bytes"
        for part, turns in parts
        for family, segment in zip(part.families, part.segments)
        for ahead, back in [segment.routines]
    ]
    fused += [
        f"  fused: a residual of {counted(len(family.function.nodes), 'block')} with its "
        f"derivatives, for {counted(family.count, 'solve')}"
        + f"; the interpreter answered {counted(family.retries, 'time')}"
        * bool(family.retries)
        for family in build.closures.families
    ]
    yield from _shortened(fused)
    left, places = Counter[tuple[str, str]](), dict[tuple[str, str], str]()
    for part, turns in parts:
        graph, nodes = part.layout.graph, part.layout.nodes
        for position, reason in sorted(part.layout.reasons.items()):
            reason = ((op := graph.ops[nodes[position]]) and op.own_code()) or reason
            left[key := (graph.label(nodes[position]), reason)] += turns
            if key not in places:
                places[key] = _where(graph, nodes[position], "at")
    not_fused = [
        f"  not fused: {label!r}{places[label, reason]}, {counted(count, 'time')}: {reason}"
        for (label, reason), count in left.most_common()
    ]
    not_fused += [
        f"  not fused: the residual of {counted(count, 'solve')}: {reason}"
        for count, reason in build.closures.reasons
    ]
    yield from _shortened(not_fused)


def _where(graph: Graph, node: int, preposition: str) -> str:
    source = graph.sources[node]
    return "" if source is None else f" {preposition} {line_text(source)}"


def _shortened(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LINES
    return lines if rest <= 1 else [*lines[:_MOST_LINES], f"  and {rest:,} more such lines"]
