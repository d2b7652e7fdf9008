"""Dense Jacobians: the tangent or the adjoint sweep, on a batch of unit vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from tapekit.errors import require_memory
from tapekit.graph.graph import Graph
from tapekit.ops.base import Shape, Value
from tapekit.sweeps.foreign import has_matrix_method
from tapekit.sweeps.foreign_values import from_batch, shape_of, to_batch
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.runner import Runner

_BATCH_ENTRIES = 2**23
"""A batch is split where one of its tangents would be larger."""

_CACHED_ENTRIES = 2**17
"""Larger batches of tangents fall out of the processor's cache."""


def require_room(rows: int, columns: int) -> None:
    require_memory(
        8 * rows * columns,
        f"A dense Jacobian of {rows:,} by {columns:,}",
        "Use jacobian(sparse=True) if it is sparse, or its products with vectors: tlm() and "
        "derivative(adj_input=...).",
    )


def spans(shapes: Sequence[Shape]) -> list[slice]:
    """Where values of these shapes lie in a vector that holds them side by side."""
    return [slice(*ends) for ends in pairwise(accumulate(map(prod, shapes), initial=0))]


def batch_width(entries_each: int) -> int:
    return max(1, _BATCH_ENTRIES // max(1, entries_each))


def width_in_cache(plan: Plan) -> int:
    """The batch width for a short plan that runs many times."""
    return max(1, _CACHED_ENTRIES // max(1, plan.steps(largest_size, lambda: largest_size(plan))))


def largest_size(plan: Plan) -> int:
    specs = map(plan.graph.specs.__getitem__, plan.active)
    return max((spec.size for spec in specs if spec is not None), default=1)


def unit_seeds(
    graph: Graph, slots: Sequence[int], shapes: Sequence[Shape], start: int, stop: int
) -> dict[int, Value]:
    """Rows `start` to `stop` of the identity over all entries of `slots`."""
    seeds: dict[int, Value] = {}
    for slot, shape, span in zip(slots, shapes, spans(shapes)):
        if span.start < stop and start < span.stop:
            rows = np.eye(stop - start, prod(shape), start - span.start).reshape(-1, *shape)
            seeds[slot] = seeds[slot] + rows if slot in seeds else rows
    return {slot: from_batch(graph, slot, rows) for slot, rows in seeds.items()}


def column_blocks(runner: Runner) -> Iterator[Value]:
    """The Jacobian over all entries of the outputs and inputs, some columns at a time."""
    plan, graph = runner.plan, runner.plan.graph
    shapes = [shape_of(graph, slot) for slot in plan.inputs]
    sizes = [prod(shape_of(graph, slot)) for slot in plan.outputs]
    total = sum(map(prod, shapes))
    width = batch_width(largest_size(plan))
    # A block's matrix method is promised each input whole.
    whole = any(has_matrix_method(graph.blocks[node]) for node in plan.foreign)
    if whole:
        require_room(largest_size(plan), width := max(total, 1))
    for start in range(0, total, width):
        count = min(width, total - start)
        seeds = unit_seeds(graph, plan.inputs, shapes, start, start + count)
        tangents = runner.tangent(seeds, shapes if whole else [(count,)])
        yield _side_by_side(graph, plan.outputs, tangents, sizes, count).T


def pushed(runner: Runner, directions: Value) -> Value:
    """The Jacobian times each row of `directions`. No input or output is of a foreign type."""
    plan, graph, count = runner.plan, runner.plan.graph, len(directions)
    specs = list(map(graph.spec, plan.inputs))
    seeds = {
        slot: directions[:, span].reshape(count, *spec.shape).astype(spec.dtype, copy=False)
        for slot, spec, span in zip(plan.inputs, specs, spans([spec.shape for spec in specs]))
    }
    sizes = [graph.spec(slot).size for slot in plan.outputs]
    return _side_by_side(graph, plan.outputs, runner.tangent(seeds), sizes, count)


def _side_by_side(
    graph: Graph, slots: Sequence[int], batches: Sequence[Value], sizes: Sequence[int], count: int
) -> Value:
    parts = [
        np.zeros((count, size)) if b is None else to_batch(graph, slot, b).reshape(count, size)
        for slot, b, size in zip(slots, batches, sizes)
    ]
    return parts[0] if len(parts) == 1 else np.hstack(parts)


def run(runner: Runner) -> Value:
    """One matrix, with a row for each entry of the outputs and a column for each of the inputs."""
    plan, graph = runner.plan, runner.plan.graph
    shapes = [shape_of(graph, slot) for slot in plan.outputs]
    sizes = [prod(shape_of(graph, slot)) for slot in plan.inputs]
    rows, columns = sum(map(prod, shapes)), sum(sizes)
    require_room(rows, columns)
    result = np.empty((rows, columns))
    all_stored = None not in map(graph.specs.__getitem__, plan.inputs + plan.outputs)
    if rows < columns and all_stored and not plan.foreign:
        width = batch_width(largest_size(plan))
        for start in range(0, rows, width):
            stop = min(start + width, rows)
            adjoints = runner.gradient(unit_seeds(graph, plan.outputs, shapes, start, stop))
            result[start:stop] = _side_by_side(graph, plan.inputs, adjoints, sizes, stop - start)
        return result
    start = 0
    for block in column_blocks(runner):
        result[:, start : start + block.shape[1]] = block
        start += block.shape[1]
    return result
