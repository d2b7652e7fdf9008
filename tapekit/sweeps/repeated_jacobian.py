"""Sparse Jacobians of one plan at many points, from a few dense tangents each.

Columns that share no row get one colour, and one tangent gives them all. That is many times faster
than the sparse sweep, which is left to find the pattern, and to serve where that pattern fails.
Finite-element forms have a faster way still, in `cellwise`.
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import pairwise
from weakref import WeakValueDictionary

import numpy as np

from tapekit.ops.base import Matrix, Value
from tapekit.ops.sparse_pattern import Pattern, split, with_data
from tapekit.sweeps import sparse_jacobian
from tapekit.sweeps.cellwise import assemblies, batch_width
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
            assembled = sparse_jacobian.run(runner, self._assemblies)
            probe = _probe(assembled.shape[1])
            if _agrees(assembled, probe, _pushed(runner, probe[None])[0]):
                return assembled
        if self._pattern is not None:
            found = _coloured(runner, self._pattern)
            return sparse_jacobian.run(runner) if found is None else found
        outline = _outline(runner.plan)
        likely = _BY_OUTLINE.get(outline)
        if likely is not None and (found := _coloured(runner, likely)) is not None:
            self._pattern = likely
            return found
        swept = sparse_jacobian.run(runner)
        self._pattern = _BY_OUTLINE[outline] = split(swept)[0]
        found = _coloured(runner, self._pattern)
        return swept if found is None else found


def _outline(plan: Plan) -> Hashable:
    graph, wiring = plan.graph, plan.graph.wiring
    ends = [graph.specs[slot] for slot in plan.inputs + plan.outputs]
    nodes = [(graph.op(n).name, wiring.inputs[n], graph.sources[n]) for n in plan.nodes]
    return *ends, *nodes


class _Colouring:
    def __init__(self, pattern: Pattern) -> None:
        self.colours = _greedy_colours(pattern)
        self.count = int(self.colours.max(initial=-1)) + 1
        self.positions = self.colours[pattern.indices] * pattern.shape[0] + pattern.rows
        """Where each entry lies among the tangents."""
        self.probe = _probe(pattern.shape[1])

    def seeds(self, start: int, stop: int) -> Value:
        """The direction of each colour. One more, at random, follows the last."""
        seeds = (self.colours == np.arange(start, stop)[:, None]).astype(float)
        if stop > self.count:
            seeds[-1] = self.probe
        return seeds


def _greedy_colours(pattern: Pattern) -> Value:
    columns = pattern.matrix(np.ones(pattern.nnz, bool)).tocsc()
    rows, colours = columns.indices.tolist(), []
    taken = [0] * pattern.shape[0]  # For each row, its colours so far as bits.
    for start, stop in pairwise(columns.indptr.tolist()):
        forbidden, own = 0, rows[start:stop]
        for row in own:
            forbidden |= taken[row]
        lowest_free = ~forbidden & (forbidden + 1)
        for row in own:
            taken[row] |= lowest_free
        colours.append(lowest_free.bit_length() - 1)
    return np.array(colours, np.intp)


def _coloured(runner: Runner, pattern: Pattern) -> Matrix | None:
    """None if the Jacobian has an entry outside `pattern`, or one that is not finite."""
    if _Colouring not in pattern.notes:
        is_sparse = np.diff(pattern.indptr).max(initial=0) <= _LONGEST_ROW
        pattern.notes[_Colouring] = _Colouring(pattern) if is_sparse else None
    colouring: _Colouring | None = pattern.notes[_Colouring]
    if colouring is None:
        return None
    tangents = _tangents(runner, colouring)
    data = tangents.take(colouring.positions)
    if np.count_nonzero(data) != np.count_nonzero(tangents[:-1]) or not np.isfinite(data).all():
        return None
    # A stray entry may also hide in another of its colour and row.
    matrix = pattern.matrix(data)
    return matrix if _agrees(matrix, colouring.probe, tangents[-1]) else None


def _probe(size: int) -> Value:
    return np.random.default_rng(0).uniform(0.5, 1.5, size)


def _agrees(matrix: Matrix, probe: Value, tangent: Value) -> bool:
    """Whether `matrix @ probe` is `tangent`, up to rounding."""
    terms = with_data(matrix, np.abs(matrix.data)) @ probe
    # A row whose terms cancel has rounding errors that its own entries do not bound.
    allowed = _AGREEMENT * (terms + 1e-3 * np.median(terms)) if terms.size else 0
    return bool((np.abs(matrix @ probe - tangent) <= allowed).all())


def _tangents(runner: Runner, colouring: _Colouring) -> Value:
    count, width = colouring.count + 1, batch_width(runner.plan)
    batches = (
        colouring.seeds(start, min(start + width, count)) for start in range(0, count, width)
    )
    return np.concatenate([_pushed(runner, seeds) for seeds in batches])


def _pushed(runner: Runner, seeds: Value) -> Value:
    """The flat tangent of each row of `seeds`."""
    plan = runner.plan
    given, output = map(plan.graph.spec, plan.inputs + plan.outputs)
    seeds = seeds.reshape(len(seeds), *given.shape).astype(given.dtype, copy=False)
    (batch,) = runner.tangent({plan.inputs[0]: seeds})
    shape = len(seeds), output.size
    return np.zeros(shape) if batch is None else batch.reshape(shape)
