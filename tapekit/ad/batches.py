"""How many directions one run of a linear function takes."""

from __future__ import annotations

from itertools import chain

from tapekit.errors import require_memory
from tapekit.ir.function import Function, memoised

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


def batch_width(entries_each: int) -> int:
    return max(1, _BATCH_ENTRIES // max(1, entries_each))


def width_in_cache(function: Function) -> int:
    """The batch width for a short function that runs many times."""
    return max(1, _CACHED_ENTRIES // max(1, largest_size(function)))


@memoised
def largest_size(function: Function) -> int:
    specs = map(function.specs.__getitem__, [*function.inputs, *function.computed])
    inner = (node.op.inner_sizes[0] for node in function.nodes)
    return max(chain((spec.size for spec in specs if spec is not None), inner), default=1)


@memoised
def hessian_width(function: Function) -> int:
    """The batch width for Hessian actions, which hold a tangent of each value that is kept."""
    read = {
        (*node.inputs, *node.outputs)[position]
        for node in function.nodes
        for position in node.op.kept(tuple(map(function.computed.__contains__, node.inputs)))
    }
    specs = map(function.specs.__getitem__, read & function.computed)
    saved = sum(spec.size for spec in specs if spec)
    saved += sum(node.op.inner_sizes[1] for node in function.nodes)
    return batch_width(max(largest_size(function), saved // 4))
