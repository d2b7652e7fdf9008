"""Compiles a function of its own, such as a residual, whose nodes can all run as kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from itertools import groupby
from typing import cast

import numpy as np

from tapekit.compile.body import Body, Decomposition, doubles
from tapekit.compile.decompositions import decomposition_of
from tapekit.compile.segment import Forward, active_slots
from tapekit.ir.builder import Builder, Var
from tapekit.ir.function import Function, Node
from tapekit.ir.types import Value, is_complex

_LONGEST = 200
"""Nodes in a segment. The time to fuse one grows faster than it does."""


def _decomposed(function: Function, node: Node) -> Decomposition | str:
    specs = function.specs
    return decomposition_of(node.op, [specs[s] for s in node.inputs], specs[node.outputs[0]])


def obstacles(function: Function) -> list[str]:
    """For each node that kernels cannot run: its name, and why."""
    forms = ((node.op.name, _decomposed(function, node)) for node in function.nodes)
    return [f"{name!r}: {form}" for name, form in forms if isinstance(form, str)]


def segmented(
    function: Function, varying: Iterable[int], label: Callable[[Node], Hashable] = lambda _: None
) -> Function:
    """`function` as calls of segments, with derivatives by the `varying` inputs.

    A segment ends where the `label` changes. A value that passes between segments keeps its slot.
    """
    whole, active, stop = Builder(function), active_slots(function, varying), 0
    last_read = {s: k for k, node in enumerate(function.nodes) for s in node.inputs}
    last_read.update(dict.fromkeys(function.outputs, len(function.nodes)))
    for _, group in groupby(function.nodes, label):
        run = list(group)
        for start in range(0, len(run), _LONGEST):
            nodes = run[start : start + _LONGEST]
            stop += len(nodes)
            later = {slot for slot, position in last_read.items() if position >= stop}
            _add_nodes(function, whole, nodes, active, later)
    return whole.finish(()).replace(inputs=function.inputs, outputs=function.outputs)


def _add_nodes(
    function: Function, whole: Builder, nodes: Sequence[Node], active: set[int], later: set[int]
) -> None:
    segment = SegmentWriter(whole)
    body, values = segment.body, dict[int, Var]()
    for node in nodes:
        op, inputs, (output,), whole.origin = node
        xs = [values.get(slot) or segment.operand(slot) for slot in inputs]
        exponent = function.constants.get(inputs[-1]) if op.name.endswith("power") else None
        if exponent is not None and not np.ndim(exponent) and np.isrealobj(exponent):
            xs[-1] = body.filled((), float(exponent))
        form, spec = cast(Decomposition, _decomposed(function, node)), function.specs[output]
        assert spec is not None
        made = form.build(body, xs, spec.shape, form.starts, *form.details)
        values[output] = made if spec.continuous else body.stopped(made)
    segment.finish({slot: x for slot, x in values.items() if slot in later}, active, later)


class SegmentWriter:
    """Makes a `body` from values of `whole`, and adds the node that calls it there."""

    def __init__(self, whole: Builder) -> None:
        self.whole, self.body = whole, Body()
        self._sources: dict[int, int] = {}
        """For each input of the body, its slot outside."""
        self._operands: dict[int, Var] = {}

    def operand(self, slot: int) -> Var:
        if slot not in self._operands:
            constant = self.whole.constants.get(slot)
            self._operands[slot] = self._input(slot) if constant is None else self._fixed(constant)
        return self._operands[slot]

    def _input(self, slot: int) -> Var:
        spec = Var(self.whole, slot).spec
        x = self.body.input(doubles(spec.shape, is_complex(spec)))
        self._sources[x.slot] = slot
        return x

    def _fixed(self, value: Value) -> Var:
        """Entries that repeat along an axis, as those of a shape function do, are stored once."""
        once = value[tuple(slice(None if stride else 1) for stride in value.strides)]
        kind = complex if np.iscomplexobj(value) else float
        own = self._input(self.whole.constant(np.asarray(once, kind, "C")).slot)
        x = self.body.broadcast(own, value.shape)
        if value.dtype.kind in "iu" and value.size:
            self.body.ranges[x.slot] = int(once.min()), int(once.max())
        return x

    def finish(
        self, results: dict[int, Var], active: Collection[int] = (), later: Collection[int] = ()
    ) -> None:
        """`results` are by their slots outside. `later` nodes read those slots too."""
        whole, body, sources = self.whole, self.body, self._sources
        sources.update({slot: whole.constant(table).slot for slot, table in body.tables.items()})
        segment = Forward(
            body.finish(results.values()),
            [slot for slot in body.inputs if sources[slot] in active],
            tuple([slot in active for slot in results]),
            dict.fromkeys(body.inputs, 0.0),
            {slot for slot in body.inputs if sources[slot] in later},
        )
        saved = [whole.slot(segment.body.specs[s]) for s in segment.body.outputs[len(results) :]]
        operands = tuple([sources[slot] for slot in body.inputs])
        whole.nodes.append(Node(segment, operands, (*results, *saved), whole.origin))
