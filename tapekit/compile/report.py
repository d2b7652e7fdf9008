"""What `summary()` says about a compiled functional."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from tapekit.compile.building import Build
from tapekit.errors import bytes_text
from tapekit.graph.graph import Graph
from tapekit.view.words import counted, line_text

_MOST_LINES = 12


def describe(build: Build) -> Iterator[str]:
    executable, layout, graph = build.executable, build.layout, build.store.graph
    if executable is None and build.segments:
        yield "Compiled: nothing, since the kernels' buffers would exceed the memory budget"
        return
    total = len(layout.nodes)
    head = f"Compiled: {total - len(layout.reasons):,} of {counted(total, 'block')} fused"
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
    fused = [
        f"  fused: {counted(family.length, 'block')}"
        f"{_where(graph, layout.nodes[family.units[0].start], 'from')}, "
        f"run {counted(len(family.units), 'time')}, in {counted(ahead.loops, 'loop')} "
        f"forward and {back.loops} back, saving {8 * segment.saved_size:,} bytes"
        for family, segment in zip(build.families, build.segments)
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
    left = defaultdict(list)
    for position, reason in sorted(layout.reasons.items()):
        left[graph.label(layout.nodes[position]), reason].append(layout.nodes[position])
    not_fused = [
        f"  not fused: {label!r}{_where(graph, nodes[0], 'at')}, "
        f"{counted(len(nodes), 'time')}: {reason}"
        for (label, reason), nodes in sorted(left.items(), key=lambda item: -len(item[1]))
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
