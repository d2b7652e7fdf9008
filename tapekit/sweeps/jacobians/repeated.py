"""Sparse Jacobians of one plan at many points, from a few dense tangents each.

A `colouring` is many times faster than the sparse sweep, which is left to find the pattern, and to
serve where that pattern fails. Finite-element forms have a faster way still, in `cellwise`.
"""

from __future__ import annotations

from collections.abc import Hashable
from weakref import WeakValueDictionary

import numpy as np

from tapekit.ops.base import Matrix, Value
from tapekit.ops.sparse_pattern import Pattern, split, with_data
from tapekit.sweeps.jacobians import sparse
from tapekit.sweeps.jacobians.cellwise import assemblies
from tapekit.sweeps.jacobians.colouring import Colouring, probe
from tapekit.sweeps.jacobians.dense import pushed
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.runner import Runner

_LONGEST_ROW = 400
"""A row needs a colour for each of its entries. Past this, the sparse sweep is the faster way."""
_AGREEMENT = 1e-11

_BY_OUTLINE: WeakValueDictionary[Hashable, Pattern] = WeakValueDictionary()
"""The steps of a time loop record the same function again and again."""


class RepeatedJacobian:
    """For a plan with one input and one output.

    The pattern is settled at the first point, so that the same point always gives the same bits.
    """

    def __init__(self, plan: Plan) -> None:
        self._pattern: Pattern | None = None
        self._assemblies = assemblies(plan)

    def at(self, runner: Runner) -> Matrix:
        if self._assemblies:
            assembled = sparse.run(runner, self._assemblies)
            direction = probe(assembled.shape[1])
            if _agrees(assembled, direction, pushed(runner, direction[None])[0]):
                return assembled
        if self._pattern is not None:
            found = _coloured(runner, self._pattern)
            return sparse.run(runner) if found is None else found
        outline = _outline(runner.plan)
        likely = _BY_OUTLINE.get(outline)
        if likely is not None and (found := _coloured(runner, likely)) is not None:
            self._pattern = likely
            return found
        swept = sparse.run(runner)
        self._pattern = _BY_OUTLINE[outline] = split(swept)[0]
        found = _coloured(runner, self._pattern)
        return swept if found is None else found


def _outline(plan: Plan) -> Hashable:
    graph, wiring = plan.graph, plan.graph.wiring
    ends = [graph.specs[slot] for slot in plan.inputs + plan.outputs]
    nodes = [(graph.op(n).name, wiring.inputs[n], graph.sources[n]) for n in plan.nodes]
    return *ends, *nodes


def _coloured(runner: Runner, pattern: Pattern) -> Matrix | None:
    """None if the Jacobian has an entry outside `pattern`, or one that is not finite."""
    if Colouring not in pattern.notes:
        is_sparse = np.diff(pattern.indptr).max(initial=0) <= _LONGEST_ROW
        pattern.notes[Colouring] = Colouring(pattern) if is_sparse else None
    colouring: Colouring | None = pattern.notes[Colouring]
    if colouring is None:
        return None
    tangents = colouring.tangents(runner)
    data = tangents.take(colouring.positions)
    if np.count_nonzero(data) != np.count_nonzero(tangents[:-1]) or not np.isfinite(data).all():
        return None
    # A stray entry may also hide in another of its colour and row.
    matrix = pattern.matrix(data)
    return matrix if _agrees(matrix, colouring.probe, tangents[-1]) else None


def _agrees(matrix: Matrix, direction: Value, tangent: Value) -> bool:
    """Whether `matrix @ direction` is `tangent`, up to rounding."""
    terms = with_data(matrix, np.abs(matrix.data)) @ direction
    # A row whose terms cancel has rounding errors that its own entries do not bound.
    allowed = _AGREEMENT * (terms + 1e-3 * np.median(terms)) if terms.size else 0
    return bool((np.abs(matrix @ direction - tangent) <= allowed).all())
