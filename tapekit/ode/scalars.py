"""Rewrites a function of small arrays on scalars, on which Python is several times faster."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tapekit.ir.builder import Builder, Var
from tapekit.ir.function import Function, Node, memoised
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Shape, Slots, Spec, Value, make_spec
from tapekit.ode.expressions import expression
from tapekit.ops import indexing, moves
from tapekit.ops.elementwise import Elementwise, elementwise
from tapekit.ops.matmul import MatMul
from tapekit.ops.sums import Sum

_LARGEST = 32
_COST_OF_ARRAYS = 7
"""Of one operation, beside one on numbers."""
_MOVES = (
    *(moves.Broadcast, moves.Concatenate, moves.Copy, moves.Reshape, moves.Roll, moves.Stack),
    *(moves.Transpose, indexing.Slice, indexing.SetSlice),
)


class Variant(NamedTuple):
    """A function, with the slots that stand for each input of an original one."""

    function: Function
    inputs: list[Slots]
    entries: dict[int, Shape]
    """The index of each of them that is one entry of an array."""


def unsplit(function: Function) -> Variant:
    return Variant(function, [(slot,) for slot in function.inputs], {})


@memoised
def quickest(function: Function) -> Variant:
    """The cheaper of `function` and its scalar variant, whose state and outputs are all scalars."""
    ends = [function.specs[slot] for slot in (function.inputs[1], *function.outputs)]
    if not all(spec and _is_small(spec) for spec in ends):
        return unsplit(function)
    return min(unsplit(function), _Splitter(function).form, key=_cost)


def _cost(form: Variant) -> int:
    specs = form.function.specs
    shapes = ([specs[s] for s in node.inputs + node.outputs] for node in form.function.nodes)
    return sum(_COST_OF_ARRAYS if any(x and x.shape for x in own) else 1 for own in shapes)


def _is_small(spec: Spec) -> bool:
    return 0 < spec.size <= _LARGEST and spec.dtype.kind in "biuf"


class _Splitter:
    """A value is whole in its own slot, or is an array of the slots of its entries, or both."""

    def __init__(self, function: Function) -> None:
        self._builder = builder = Builder(function)
        self._entries: dict[int, Value] = {}
        self._wholes = set(function.constants)
        inputs = list(map(self._input, function.inputs))
        for node in function.nodes:
            builder.origin = node.origin
            self._add(node)
        outputs = [tuple(self._split(slot).ravel().tolist()) for slot in function.outputs]
        new = builder.finish(()).replace(None, sum(inputs, ()), sum(outputs, ()))
        split = [
            self._entries[slot] for slot, own in zip(function.inputs, inputs) if own != (slot,)
        ]
        entries = {int(slot): index for own in split for index, slot in np.ndenumerate(own)}
        self.form = Variant(pruned(new, is_final=False), inputs, entries)

    def _input(self, slot: int) -> Slots:
        spec = self._builder.specs[slot]
        if spec is None or not spec.shape or not _is_small(spec):
            self._wholes.add(slot)
            return (slot,)
        slots = [self._builder.slot(make_spec((), spec.dtype)) for _ in range(spec.size)]
        self._entries[slot] = np.reshape(slots, spec.shape)
        return tuple(slots)

    def _split(self, slot: int) -> Value:
        if slot not in self._entries:
            x, constant = expression(self._builder, slot), self._builder.constants.get(slot)
            entries = self._entries[slot] = np.full(x.shape, slot)
            for index in np.ndindex(x.shape) if x.shape else ():
                if constant is None:
                    entries[index] = x.through(indexing.slicing(x.shape, index), ()).slot
                else:
                    entries[index] = self._builder.constant(constant[index]).slot
        return self._entries[slot]

    def _whole(self, slot: int) -> int:
        builder = self._builder
        if slot in self._wholes:
            return slot
        entries, spec = self._entries[slot], Var(builder, slot).spec
        if not spec.shape:
            return int(entries)
        flat = builder.slot(make_spec((spec.size,), spec.dtype))
        stack, reshape = moves.stack((), spec.size, 0), moves.reshape((spec.size,), spec.shape)
        builder.nodes.append(Node(stack, tuple(entries.ravel().tolist()), (flat,), builder.origin))
        builder.nodes.append(Node(reshape, (flat,), (slot,), builder.origin))
        self._wholes.add(slot)
        return slot

    def _add(self, node: Node) -> None:
        op, inputs, (output,), _ = node
        specs: Any = [self._builder.specs[slot] for slot in (*inputs, output)]
        entries = None
        if all(spec and _is_small(spec) for spec in specs):
            entries = self._by_entries(op, inputs, specs)
        if entries is None:
            self._builder.nodes.append(node._replace(inputs=tuple(map(self._whole, inputs))))
            self._wholes.add(output)
        else:
            self._entries[output] = np.asarray(entries, int)

    def _by_entries(self, op: Any, inputs: Slots, specs: Sequence[Spec]) -> Value:
        builder, dtype = self._builder, specs[-1].dtype
        if type(op) is Elementwise:
            own, spec = elementwise(op.rule, ((),) * len(inputs)), make_spec((), dtype)
            rows = np.broadcast(*map(self._split, inputs))
            made = [builder.add(own, spec, [Var(builder, int(s)) for s in row]) for row in rows]
            return np.reshape([x.slot for x in made], op.shape)
        if type(op) is indexing.Take and specs[0].dtype == dtype and inputs[1] in builder.constants:
            return op.apply(self._split(inputs[0]), builder.constants[inputs[1]])
        if any(spec.dtype != np.float64 for spec in specs):
            return None
        if type(op) in _MOVES:
            return op.apply(*[self._split(slot).astype(float)[()] for slot in inputs])
        if type(op) is Sum:
            axes = np.moveaxis(self._split(inputs[0]), op.axes, range(-len(op.axes), 0))
            rows = axes.reshape(specs[-1].size, -1).tolist()
            return self._sums(
                [[expression(builder, slot) for slot in row] for row in rows], op.shape
            )
        if type(op) is MatMul and max(len(spec.shape) for spec in specs) <= 2:
            a, b = np.atleast_2d(self._split(inputs[0])), np.atleast_2d(self._split(inputs[1]).T)
            pairs = (zip(row, column) for row in a.tolist() for column in b.tolist())
            products = [
                [expression(builder, i) * expression(builder, j) for i, j in own] for own in pairs
            ]
            return self._sums(products, op.shape)
        return None

    def _sums(self, rows: list[list[Any]], shape: Any) -> Value:
        return np.reshape([reduce(np.add, row).slot for row in rows], shape)
