"""Sparse Jacobians of one subgraph at many points, from a few dense tangents each.

A `colouring` is many times faster than the sparse sweep. So that sweep only finds the pattern, and
steps in where the pattern fails. Finite-element forms have a faster way still, in `cellwise`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.ops.sparse_pattern import Pattern, split, with_data
from tapekit.sweeps.jacobians import sparse
from tapekit.sweeps.jacobians.cellwise import Assembled, assemblies_of
from tapekit.sweeps.jacobians.colouring import Colouring, probe
from tapekit.sweeps.jacobians.dense import jacobian_times
from tapekit.sweeps.point import Point
from tapekit.sweeps.subgraph import Subgraph

_LONGEST_ROW = 400
"""A row needs a colour for each of its entries. Past this, the sparse sweep is the faster way."""
_MANY_ENTRIES, _LONG_ROW = 50_000, 24
_AGREEMENT = 1e-11

_BY_OUTLINE: WeakValueDictionary[Hashable, Pattern] = WeakValueDictionary()
"""Patterns to try first, since the steps of a time loop record the same function again and
again."""

_PATTERNS: WeakKeyDictionary[Subgraph, dict[Hashable, Pattern]] = WeakKeyDictionary()
"""The Jacobian's pattern by function, and then by the patterns of the function's assemblies."""


def repeated_jacobian(point: Point) -> Matrix:
    """The Jacobian of a function with one input and one output.

    Its pattern is settled at the first point, so that the same point always gives the same bits.
    """
    subgraph = point.function
    if assemblies_of(subgraph):
        cells = Assembled(point.store, subgraph)
        key = tuple([split(matrix)[0] for each in cells.matrices.values() for matrix in each])
        sweep = partial(sparse.swept, cells, None, subgraph.inputs, subgraph.outputs)
        found = sweep() if any(map(_is_heavy, key)) else _jacobian(cells, key, sweep)
        direction = probe(found.shape[1])
        if agrees(found, direction, jacobian_times(point, direction[None])[0]):
            return found
    return _jacobian(point, (), lambda: sparse.run(point))


def _is_heavy(assembled: Pattern) -> bool:
    """Whether a product with it for each colour would cost more than the sparse sweep."""
    return assembled.nnz > max(_MANY_ENTRIES, _LONG_ROW * assembled.shape[0])


def _jacobian(point: Point, key: Hashable, sweep: Callable[[], Matrix]) -> Matrix:
    patterns = _PATTERNS.setdefault(point.function, {})
    if key in patterns:
        found = _coloured(point, patterns[key])
        return sweep() if found is None else found
    outline = key, _outline(point.function)
    likely = _BY_OUTLINE.get(outline)
    if likely is not None and (found := _coloured(point, likely)) is not None:
        patterns[key] = likely
        return found
    whole = sweep()
    pattern = patterns[key] = _BY_OUTLINE[outline] = split(whole)[0]
    found = _coloured(point, pattern)
    return whole if found is None else found


def _outline(subgraph: Subgraph) -> Hashable:
    graph, wiring = subgraph.graph, subgraph.graph.wiring
    ends = [graph.specs[slot] for slot in subgraph.inputs + subgraph.outputs]
    nodes = [(graph.op(n).name, wiring.inputs[n], graph.sources[n]) for n in subgraph.numbers]
    return *ends, *nodes


def colouring_of(pattern: Pattern) -> Colouring | None:
    if Colouring not in pattern.notes:
        is_sparse = np.diff(pattern.indptr).max(initial=0) <= _LONGEST_ROW
        pattern.notes[Colouring] = Colouring(pattern) if is_sparse else None
    colouring: Colouring | None = pattern.notes[Colouring]
    return colouring


def _coloured(point: Point, pattern: Pattern) -> Matrix | None:
    """The Jacobian by colouring, or None if an entry is outside `pattern` or is not finite."""
    if (colouring := colouring_of(pattern)) is None:
        return None
    tangents = colouring.tangents(point)
    data = tangents.take(colouring.positions)
    if np.count_nonzero(data) != np.count_nonzero(tangents[:-1]) or not np.isfinite(data).all():
        return None
    # A stray entry may also hide in another of its colour and row.
    matrix = pattern.matrix(data)
    return matrix if agrees(matrix, colouring.probe, tangents[-1]) else None


def agrees(matrix: Matrix, direction: Value, tangent: Value) -> bool:
    """Whether `matrix @ direction` is `tangent`, up to rounding."""
    terms = with_data(matrix, np.abs(matrix.data)) @ direction
    errors = np.abs(matrix @ direction - tangent)
    if (errors <= _AGREEMENT * terms).all():
        return bool(np.isfinite(terms).all())
    # A row whose terms cancel has rounding errors that its own entries do not bound.
    return bool((errors <= _AGREEMENT * (terms + 1e-3 * np.median(terms))).all())
