"""Variants of a function with the same values, in which some nodes have one more operand.

That operand changes only the node's derivative. It is a seed, the side to take at a tie, or a mask
of zeros.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import compress
from typing import Any, cast

import numpy as np

from tapekit.ad.jvp import by_expansion
from tapekit.ir.builder import Builder, Tangents, Var, emit, mask_of, present, spread
from tapekit.ir.function import Function, Node
from tapekit.ir.op import Op
from tapekit.ir.scan import Scan
from tapekit.ir.types import OBJECT, Mask, Shape, Spec, Value, Values, make_spec
from tapekit.ops.arithmetic import Kink, add
from tapekit.ops.base import Discrete, packed
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.rules import Rule


def _with_operands(
    function: Function, changed: Callable[[Node], tuple[Op, Spec | None] | None]
) -> tuple[Function, dict[int, int]]:
    """`function` with the nodes replaced for which `changed` gives an operation and a spec.

    Each gets a new operand of that spec. Also returns its slot, by the node's first output.
    """
    builder, slots = Builder(function), {}
    for node in function.nodes:
        if (change := changed(node)) is not None:
            slot = slots[node.outputs[0]] = builder.slot(change[1])
            node = Node(change[0], (*node.inputs, slot), node.outputs, node.origin)
        builder.nodes.append(node)
    return builder.finish_as(function), slots


class _Wrapped(Op):
    """Applies `op` to the first `count` operands, and ignores the others."""

    def __init__(self, op: Op, count: int) -> None:
        self.op, self.name, self.count = op, op.name, count
        self.arity = count if op.arity is None else op.arity
        self.in_place, self.has_effect, self.is_multiple = (
            op.in_place,
            op.has_effect,
            op.is_multiple,
        )

    def apply(self, *xs: Value) -> Value:
        return self.op.apply(*xs)


# Scans


Change = Callable[[Op, int], Op | None]
"""From an operation and its number of operands to a variant that takes one more, or None."""


class OfScan(Op):
    """An output of a recorded scan. All outputs of one scan have the same first operand."""

    scan: Scan

    @abstractmethod
    def varied(self, change: Change) -> Op:
        """A variant with one more operand: a list with the rows of each new operand in the body."""

    @abstractmethod
    def watched(self, chosen: Callable[[Op], bool], see: Callable[..., Any], xs: Values) -> Values:
        """For each chosen node of the body, `see(op, *operands, output)` in each iteration."""


def nodes_in(scan: Scan) -> Iterator[tuple[Op, Shape]]:
    """The operations in a scan and its inner scans, each with the lengths of its loops."""
    for node in scan.body.nodes:
        inner = nodes_in(node.op) if isinstance(node.op, Scan) else [(node.op, ())]
        yield from ((op, (scan.length, *lengths)) for op, lengths in inner)


def varied(scan: Scan, change: Change) -> Scan:
    """`scan` with `change` applied in its body. Each new operand there is a row of a new input."""
    builder, old = Builder(scan.body), scan.body
    for op, inputs, outputs, origin in old.nodes:
        if isinstance(op, Scan):
            op = varied(op, change)
            count = len(op.body.inputs) - len(inputs)
        else:
            new = change(op, len(inputs))
            op, count = new or op, new is not None
        extras = [builder.input(OBJECT).slot for _ in range(count)]
        builder.nodes.append(Node(op, (*inputs, *extras), outputs, origin))
    body = builder.finish(()).replace(inputs=[*old.inputs, *builder.inputs], outputs=old.outputs)
    return replace(scan, body=body)


def watching(scan: Scan, chosen: Callable[[Op], bool], see: Callable[..., Any]) -> Scan:
    """`scan`, which also saves what `see` returns for each chosen node."""
    builder, seen = Builder(scan.body), list[int]()
    for node in scan.body.nodes:
        op, inputs, outputs, origin = node
        if isinstance(op, Scan):
            op = watching(op, chosen, see)
            further = list(map(builder.slot, op.specs[len(outputs) :]))
            builder.nodes.append(Node(op, inputs, (*outputs, *further), origin))
        else:
            further = [builder.slot(OBJECT)] if chosen(op) else []
            looks = [Node(_See(partial(see, op)), inputs + outputs, (s,), origin) for s in further]
            builder.nodes += [node, *looks]
        seen += further
    body = builder.finish_as(scan.body)
    return replace(scan, body=body, bound=None).saving(seen)


class _See(Discrete):
    name = "look"

    def __init__(self, see: Callable[..., Any]) -> None:
        self.see = see

    def apply(self, *xs: Value) -> Value:
        return self.see(*xs)


def _changed(change: Change, node: Node) -> tuple[Op, Spec] | None:
    op = node.op
    new = op.varied(change) if isinstance(op, OfScan) else change(op, len(node.inputs))
    return None if new is None else (new, OBJECT)


# Seeds


def seeded(function: Function, slots: Collection[int]) -> tuple[Function, dict[int, int]]:
    """`function` with a new argument for each of these computed slots.

    The argument's tangent is added to the slot's own, and so its cotangent is the slot's.
    """
    builder, seeds, make = Builder(function), {}, cache(_Seeded)
    for node in function.nodes:
        op, inputs, outputs, origin = node
        if any(chosen := tuple([slot in slots for slot in outputs])):
            new = {slot: builder.slot(function.specs[slot]) for slot in compress(outputs, chosen)}
            node = Node(make(op, len(inputs), chosen), (*inputs, *new.values()), outputs, origin)
            seeds.update(new)
        builder.nodes.append(node)
    return builder.finish_as(function), seeds


class _Seeded(_Wrapped):
    def __init__(self, op: Op, count: int, chosen: Mask) -> None:
        super().__init__(op, count)
        self.chosen = chosen

    def jvp(self, ts: Tangents, y: Any, xs: Sequence[Var]) -> Any:
        own, seeds = ts[: self.count], spread(ts[self.count :], self.chosen)
        found: Any = None
        if any(own) and self.op.is_composite:
            found = by_expansion(self.op, own, xs[: self.count])[0]  # No recorded one is multiple.
        elif any(own):
            found = self.op.jvp(own, y, xs[: self.count])
        if not self.is_multiple:
            return add(found, seeds[0])
        return list(map(add, found or [None] * len(seeds), seeds))


# Ties


class Side:
    """What one node chooses at its ties.

    A second derivative has products of slopes, so their means would give
    `maximum(x, 0)**2 + minimum(x, 0)**2` half its curvature. With the sides that one direction
    leads to, all kinks belong to one smooth piece of the function.
    """

    def __init__(self, turns_nearby: Callable[[], Value]) -> None:
        self.turns_nearby = turns_nearby
        """Gives the side where the tangents are tied too, as they are in `maximum(0, x**2)`."""
        self.choice: Callable[[], Value]


def sided(function: Function, is_probe: bool) -> tuple[Function, dict[int, int]]:
    """`function` with a `Side` for each kink that splits.

    The tangent of a probe sets each side from its direction. Any other derivative follows it.
    """
    make = cache(lambda op, count: _Sided(is_probe, op, count) if op.splits else None)
    return _with_operands(function, lambda node: _changed(make, node) if node.op.splits else None)


class _Sided(_Wrapped):
    def __init__(self, is_probe: bool, op: Op, count: int) -> None:
        super().__init__(op, count)
        self.is_probe = is_probe

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        kink, (*ts, _) = cast(Kink, self.op), ts
        values = [xs[k] for k in sorted(self.op.kept(mask_of(ts)))]
        spec = make_spec(np.broadcast_shapes(*[x.shape for x in values]), np.dtype(bool))
        if self.is_probe:
            choice = emit(_Choose(kink, mask_of(ts)), spec, xs[-1], *present(ts), *values)
        else:
            choice = emit(_CHOSEN, spec, xs[-1])
        return kink.jvp_by(choice, ts, y)


class _Choose(Discrete):
    name = "side"

    def __init__(self, kink: Kink, active: Mask) -> None:
        self.kink, self.active = kink, active

    def apply(self, *xs: Value) -> Value:
        side, *operands = xs
        ts, values = spread(operands, self.active), operands[sum(self.active) :]
        choice = self.kink.choice(ts, values, side.turns_nearby())
        side.choice = packed(choice)
        return choice


class _Chosen(Discrete):
    name = "side"

    def apply(self, *xs: Value) -> Value:
        return xs[0].choice()


_CHOSEN = _Chosen()


# Steady zeros

_REGULAR = np.divide, np.sin, np.tanh
"""Common functions that are often zero, and have a finite derivative there."""


def steadied(function: Function, outputs: Container[int]) -> tuple[Function, dict[int, int]]:
    """The elementwise nodes with these outputs get a packed mask of steady zeros, or None.

    A root has no derivative at zero, and needs none where it is zero at every point nearby.
    """
    make = cache(lambda op, count: _Steady(op.rule, op.shapes) if may_be_singular(op) else None)
    return _with_operands(
        function, lambda node: _changed(make, node) if node.outputs[0] in outputs else None
    )


def may_be_singular(op: Op) -> bool:
    """Whether a derivative of `op`, or of a node in it, may be infinite where the value is zero."""
    if isinstance(op, OfScan):
        return any(may_be_singular(inner) for inner, _ in nodes_in(op.scan))
    return (
        type(op) is Elementwise
        and op.rule.function not in _REGULAR
        and any(partial.formula for partial in op.rule.second.values())
    )


class _Steady(Elementwise):
    def __init__(self, rule: Rule, shapes: tuple[Shape, ...]) -> None:
        super().__init__(rule, shapes)
        self.arity, self.extras = len(shapes), (len(shapes),)

    def mended(self, term: Value, *extras: Value) -> Value:
        if not extras or extras[0] is None:
            return term
        return np.where(extras[0]() & ~np.isfinite(term), 0.0, term)[()]
