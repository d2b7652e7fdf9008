"""Sparse Jacobians: a tangent whose directions are the columns of a sparse identity."""

from __future__ import annotations

from itertools import accumulate
from math import prod

import numpy as np
from scipy import sparse

from tapekit.ir.types import Slots
from tapekit.ops.base import Matrix
from tapekit.ops.sparse_pattern import Pattern, split
from tapekit.sweeps.foreign_vectors import shape_of
from tapekit.sweeps.jacobians.colouring import Colouring
from tapekit.sweeps.jacobians.dense import column_blocks, jacobian_times
from tapekit.sweeps.point import Point
from tapekit.sweeps.subgraph import Seeds


def run(point: Point) -> Matrix:
    """One CSR array, laid out as a dense one is."""
    subgraph, graph = point.function, point.function.graph
    if not subgraph.is_stored_throughout:
        height = sum(prod(shape_of(graph, slot)) for slot in subgraph.outputs)
        blocks = [sparse.csr_array((height, 0)), *map(sparse.csr_array, column_blocks(point))]
        return sparse.hstack(blocks, format="csr")
    whole = swept(point, None, subgraph.inputs, subgraph.outputs)
    if np.isnan(whole.data).any():
        _mend_nan(point, whole)
    return whole


def swept(point: Point, weights: Seeds | None, columns: Slots, rows: Slots) -> Matrix:
    """The derivative by the slots `columns`: of the slots `rows`, or of their cotangents."""
    graph = point.store.graph
    sizes, seeds = [graph.spec(slot).size for slot in columns], {}
    for slot, size, offset in zip(columns, sizes, accumulate(sizes, initial=0)):
        entries = np.ones(size), np.arange(offset, offset + size), np.arange(size + 1)
        seeds[slot] = sparse.csr_array(entries, shape=(size, sum(sizes)))
    parts = [
        sparse.csr_array((graph.spec(slot).size, sum(sizes))) if part is None else part
        for slot, part in zip(rows, point.sparse(weights, seeds, rows))
    ]
    whole = sparse.vstack(parts, format="csr").copy()
    whole.sum_duplicates()
    return whole


def _mend_nan(point: Point, whole: Matrix) -> None:
    """Take the entries that are NaN from dense tangents, which leave out what cannot matter."""
    pattern, spoilt = split(whole)[0], np.isnan(whole.data)
    columns = np.zeros(whole.shape[1], bool)
    columns[whole.indices[spoilt]] = True
    # A row with a true NaN is past mending, and a long one would take a colour for each entry.
    rows = ~np.isnan(jacobian_times(point, columns[None].astype(float))[0])
    rows &= np.bincount(pattern.rows[spoilt], minlength=len(rows)) > 0
    chosen = rows[pattern.rows] & columns[whole.indices]
    if chosen.any():
        indptr = np.concatenate([[0], np.cumsum(chosen)])[whole.indptr]
        colouring = Colouring(Pattern(whole.shape, indptr, whole.indices[chosen]), skip_empty=True)
        whole.data[chosen] = colouring.tangents(point).take(colouring.positions)
