"""Dense Jacobians: the tangent or the adjoint sweep, on a batch of unit vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise, product
from math import prod

import numpy as np

from tapekit.ad.batches import batch_width, hessian_width, largest_size, require_room
from tapekit.clients.vectors import adjoint_with
from tapekit.errors import MissingRuleError
from tapekit.graph.graph import Graph
from tapekit.ir.types import Shape, Value
from tapekit.sweeps.foreign_calls import has_matrix_method
from tapekit.sweeps.foreign_vectors import from_batch, shape_of, to_batch
from tapekit.sweeps.point import Point


def spans(shapes: Sequence[Shape]) -> list[slice]:
    """Where values of these shapes lie in a vector that holds them side by side."""
    return [slice(*ends) for ends in pairwise(accumulate(map(prod, shapes), initial=0))]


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


def column_blocks(point: Point) -> Iterator[Value]:
    """The Jacobian over all entries of the outputs and inputs, some columns at a time."""
    subgraph, graph = point.function, point.function.graph
    shapes = [shape_of(graph, slot) for slot in subgraph.inputs]
    sizes = [prod(shape_of(graph, slot)) for slot in subgraph.outputs]
    total = sum(map(prod, shapes))
    width = batch_width(largest_size(subgraph))
    # A block's matrix method is promised each input whole.
    whole = any(has_matrix_method(graph.blocks[node]) for node in subgraph.foreign)
    if whole:
        require_room(largest_size(subgraph), width := max(total, 1))
    for start in range(0, total, width):
        count = min(width, total - start)
        seeds = unit_seeds(graph, subgraph.inputs, shapes, start, start + count)
        tangents = point.tangent(seeds, shapes if whole else [(count,)])
        yield _side_by_side(graph, subgraph.outputs, tangents, sizes, count).T


def jacobian_times(point: Point, directions: Value) -> Value:
    """The Jacobian times each row of `directions`. No input or output is of a foreign type."""
    subgraph, graph, count = point.function, point.function.graph, len(directions)
    specs = list(map(graph.spec, subgraph.inputs))
    seeds = {
        slot: directions[:, span].reshape(count, *spec.shape).astype(spec.dtype, copy=False)
        for slot, spec, span in zip(subgraph.inputs, specs, spans([spec.shape for spec in specs]))
    }
    sizes = [graph.spec(slot).size for slot in subgraph.outputs]
    return _side_by_side(graph, subgraph.outputs, point.tangent(seeds), sizes, count)


def _side_by_side(
    graph: Graph, slots: Sequence[int], batches: Sequence[Value], sizes: Sequence[int], count: int
) -> Value:
    parts = [
        np.zeros((count, size)) if b is None else to_batch(graph, slot, b).reshape(count, size)
        for slot, b, size in zip(slots, batches, sizes)
    ]
    return parts[0] if len(parts) == 1 else np.hstack(parts)


def run(point: Point) -> Value:
    """One matrix, with a row for each entry of the outputs and a column for each of the inputs."""
    subgraph, graph = point.function, point.function.graph
    shapes = [shape_of(graph, slot) for slot in subgraph.outputs]
    sizes = [prod(shape_of(graph, slot)) for slot in subgraph.inputs]
    rows, columns = sum(map(prod, shapes)), sum(sizes)
    require_room(rows, columns)
    result = np.empty((rows, columns))
    if rows < columns and subgraph.is_stored_throughout:
        width = batch_width(largest_size(subgraph))
        for start in range(0, rows, width):
            stop = min(start + width, rows)
            adjoints = point.gradient(unit_seeds(graph, subgraph.outputs, shapes, start, stop))
            result[start:stop] = _side_by_side(
                graph, subgraph.inputs, adjoints, sizes, stop - start
            )
        return result
    if rows < columns and not any(has_matrix_method(graph.blocks[n]) for n in subgraph.foreign):
        with suppress(MissingRuleError):  # A block may have a tangent and no adjoint.
            for row in range(rows):
                adjoints = point.gradient(_unit_weights(graph, subgraph.outputs, shapes, row))
                batches = [_as_batch(graph, *pair) for pair in zip(subgraph.inputs, adjoints)]
                result[row] = _side_by_side(graph, subgraph.inputs, batches, sizes, 1)
            return result
    start = 0
    for block in column_blocks(point):
        result[:, start : start + block.shape[1]] = block
        start += block.shape[1]
    return result


def _unit_weights(
    graph: Graph, slots: Sequence[int], shapes: Sequence[Shape], row: int
) -> dict[int, Value]:
    """One row of the identity, without a batch axis, which foreign adjoints do not take."""
    places = zip(slots, shapes, spans(shapes))
    slot, shape, span = next(place for place in places if row < place[2].stop)
    unit = np.eye(1, prod(shape), row - span.start).reshape(shape)[()]
    return {slot: unit if graph.specs[slot] else adjoint_with(graph.variables[slot].output, unit)}


def _as_batch(graph: Graph, slot: int, value: Value) -> Value:
    return value if value is None else np.asarray(value)[None] if graph.specs[slot] else [value]


def hessians(point: Point) -> Value:
    """For each entry of the outputs, its Hessian by all entries of the inputs."""
    subgraph, graph = point.function, point.function.graph
    inputs, outputs = subgraph.inputs, subgraph.outputs
    shapes, ends = ([shape_of(graph, slot) for slot in slots] for slots in (inputs, outputs))
    sizes = list(map(prod, shapes))
    rows, columns = sum(map(prod, ends)), sum(sizes)
    require_room(rows * columns, columns)
    result = np.zeros((rows, columns, columns))
    # A memory budget allows for one direction, and so do the rules of foreign blocks.
    is_batched = subgraph.is_stored_throughout and point.store.checkpointing is None
    width = hessian_width(subgraph) if is_batched else 1
    for row, start in product(range(rows), range(0, columns, width)):
        stop = min(start + width, columns)
        weights = _unit_weights(graph, outputs, ends, row)
        seeds = unit_seeds(graph, inputs, shapes, start, stop)
        if width == 1:
            actions = point.hessian(weights, {slot: t[0] for slot, t in seeds.items()}, {})
            actions = [_as_batch(graph, *pair) for pair in zip(inputs, actions)]
        else:
            actions = point.hessian(weights, seeds, {})
        result[row, start:stop] = _side_by_side(graph, inputs, actions, sizes, stop - start)
    return result
