"""The sparse Jacobian of a residual, as one compiled function.

It is the way of `sweeps/jacobians/`, written out: a tangent for each basis function of each
assembly, then one for each colour, and a last one by which the caller checks the result.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import cast

import numpy as np

from tapekit.ad.jvp import linearize
from tapekit.compile.body import Body, doubles
from tapekit.compile.matrices import times
from tapekit.compile.segment import Forward
from tapekit.compile.segmenting import SegmentWriter, segmented
from tapekit.ir.builder import Builder, Var
from tapekit.ir.function import Function, Node
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Value
from tapekit.ops.arithmetic import zeros
from tapekit.ops.cells import FromCells, ToCells
from tapekit.ops.sparse_pattern import Pattern
from tapekit.sweeps.jacobians.cellwise import Assembly
from tapekit.sweeps.jacobians.colouring import Colouring


class JacobianWriter:
    """By the first input of `function`. `assemblies` are by the slots of their vectors."""

    def __init__(self, function: Function, assemblies: dict[int, Assembly]) -> None:
        self.function, self.assemblies = function, assemblies

    @cached_property
    def _segments(self) -> Function:
        function = self.function
        return segmented(function, function.inputs[:1], self._labelling())

    def _labelling(self) -> Callable[[Node], Hashable]:
        """What happens inside the cells has segments of its own."""
        parts = [part for each in self.assemblies.values() for part in each.parts]
        starts, inside = {slot for ops, _ in parts for slot in ops}, set[int]()
        for _, subgraph in parts:
            inside |= subgraph.computed

        def label(node: Node) -> Hashable:
            (slot,) = node.outputs
            return slot if slot in self.assemblies else (slot in starts, slot in inside)

        return label

    def written(self, pattern: Pattern, colouring: Colouring) -> Function:
        """It gives the data and then the sum of the entries outside `pattern`, and the tangent
        along the probe."""
        function = self._segments
        whole = Builder(function)
        whole.nodes += function.nodes
        unknown, ends = function.inputs[:1], function.outputs
        (probed,) = _tangents(whole, function, unknown, ends, [[colouring.probe]])
        matrices = {
            slot: [self._matrix(whole, each, ops) for ops, _ in each.parts]
            for slot, each in self.assemblies.items()
        }
        outer = self._with_products(whole, matrices)
        places = np.full(colouring.count * pattern.shape[0], float(pattern.nnz))
        places[colouring.positions] = np.arange(pattern.nnz)
        seeds = [[1.0 * (colouring.colours == k)] for k in range(colouring.count)]
        tangents = _tangents(whole, outer, unknown, ends, seeds)
        data = _collected(whole, tangents, places.reshape(len(seeds), -1), pattern.nnz + 1)
        return whole.finish([data, probed]).replace(inputs=function.inputs)

    def _matrix(
        self, whole: Builder, assembly: Assembly, ops: dict[int, ToCells]
    ) -> tuple[Pattern, Var]:
        source, target = next(iter(ops.values())), cast(FromCells, assembly.sum)
        rows, columns = np.broadcast_arrays(target.dofs, source.dofs[:, None])
        size = target.shape[0], source.size
        pattern, places = Pattern.of_triplets(size, rows.ravel(), columns.ravel())
        seeds = list(zip(*[op.functions for op in ops.values()]))
        tangents = _tangents(whole, self._segments, list(ops), [assembly.entries], seeds)
        return pattern, _collected(whole, tangents, places.reshape(len(seeds), -1), pattern.nnz)

    def _with_products(
        self, whole: Builder, matrices: dict[int, list[tuple[Pattern, Var]]]
    ) -> Function:
        """A function with the same tangent, in which each assembly is a product with its matrix."""
        kept, whole.nodes = whole.nodes, []
        for node in self._segments.nodes:
            if not node.outputs or (slot := node.outputs[0]) not in matrices:
                whole.nodes.append(node)
                continue
            segment, inputs = SegmentWriter(whole), self.assemblies[slot].inputs
            body = segment.body
            products = [
                times(body, pattern, segment.operand(data.slot), segment.operand(x))
                for (pattern, data), x in zip(matrices[slot], inputs)
            ]
            total = body.total(products)
            segment.finish({slot: total}, {slot, *inputs})
        outer, whole.nodes = whole.finish(()), kept
        return outer


def _tangents(
    whole: Builder,
    function: Function,
    active: Sequence[int],
    wanted: Sequence[int],
    seeds: Iterable[Sequence[Value]],
) -> list[Var | None]:
    """Of the one `wanted` slot, for each set of constant seeds. `whole` has the values."""
    linear = pruned(linearize(function, active, wanted).linear, is_final=False)
    values = [Var(whole, slot) for slot in linear.captured]
    return [whole.inline(linear, [*map(whole.constant, each), *values])[0] for each in seeds]


def _collected(whole: Builder, tangents: Sequence[Var | None], places: Value, size: int) -> Var:
    """A vector into which each tangent is added, at its row of `places`."""
    body, spec = Body(), doubles((size,))
    total, part, at = map(body.input, [spec, *[doubles(places.shape[1:])] * 2])
    adding = Forward(body.finish([body.update(total, part, at, True)]), (), (False,), {}, ())
    total = zeros(whole, spec)
    for tangent, own in zip(tangents, places.astype(float)):
        if tangent is not None:
            (total,) = whole.add_multiple(adding, [spec], [total, tangent, whole.constant(own)])
    return total
