"""Turns the body of a compiled call into terms, and those into a routine."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import cached_property, reduce
from typing import Any, cast

from tapekit.backends.native.loops.routines import Routine
from tapekit.backends.native.primitives import LinearPrimitive, Part, Place, Primitive, update_at
from tapekit.backends.native.procedures import MatrixProduct
from tapekit.backends.native.symbols import formula_term
from tapekit.backends.native.terms import Term, TermKind, Terms, selection_suits
from tapekit.backends.native.windows import Window, broadcasting
from tapekit.ir.builder import spread
from tapekit.ir.calls import Call
from tapekit.ir.function import Function, Node
from tapekit.ir.op import Op
from tapekit.ir.types import Shape, Spec
from tapekit.ops.arithmetic import Add, Negate, Scale, Untied, Widen, Zeros
from tapekit.ops.discrete import StopGradient
from tapekit.ops.elementwise import Bend, Elementwise, Times
from tapekit.ops.linear import LinearMap, Transposed
from tapekit.ops.rules import Partial


class Compiled(Call):
    """A call that runs as kernels. `parameters` are the offsets that its windows leave open."""

    parameters: Sequence[int] = ()
    spent: Container[int] = ()
    """The arguments that are best overwritten by results."""

    @cached_property
    def lowered(self) -> Lowering:
        return Lowering(self.body)

    @cached_property
    def routine(self) -> Routine:
        lowered = self.lowered
        pairs = zip(self.body.arguments, lowered.arguments)
        spent = [term for slot, term in pairs if slot in self.spent]
        return Routine(*lowered.ends(), spent + [lowered.earlier_failures] * lowered.watches)


class Lowering:
    """Runs a function on terms. A sum waits as a list of parts until it is read."""

    def __init__(self, function: Function) -> None:
        self.terms = terms = Terms()
        self._specs = function.specs
        self.failures = self.earlier_failures = terms.input(())
        """Counts the entries at which a check has failed, here and in earlier calls."""
        self.arguments = [terms.input(self._shape(slot)) for slot in function.arguments]
        self._values: dict[int, Term | list[Part]] = dict(zip(function.arguments, self.arguments))
        self._values.update({slot: terms.fill((), c) for slot, c in function.constants.items()})
        for node in function.nodes:
            self._values.update(zip(node.outputs, self._lowered(node)))
        self.outputs = list(map(self.term, function.outputs))
        self.watches = self.failures is not self.earlier_failures

    def ends(self) -> tuple[list[Term], list[Term]]:
        """What is known and what is wanted. Each begins with the failures, if there is a check."""
        count = self.watches
        return [self.earlier_failures] * count + self.arguments, [
            self.failures
        ] * count + self.outputs

    def term(self, slot: int) -> Term:
        value = self._values[slot]
        if isinstance(value, list):
            value = self._values[slot] = self._total(self._shape(slot), value)
        return value

    def _shape(self, slot: int) -> Shape:
        return cast(Spec, self._specs[slot]).shape

    def _parts(self, slot: int) -> list[Part]:
        value = self._values[slot]
        return value if isinstance(value, list) else [Part(value)]

    def _lowered(self, node: Node) -> Sequence[Term | list[Part]]:
        op, terms, shape = node.op, self.terms, self._shape(node.outputs[0])
        if isinstance(op, Add):
            first, second = node.inputs
            if op.subtracts:
                return [[*self._parts(first), Part(self._negated(self.term(second)))]]
            return [self._parts(first) + self._parts(second)]
        xs = list(map(self.term, node.inputs[: op.arity]))
        if isinstance(op, Transposed):
            parts = cast(LinearPrimitive, op.op).back(terms, *xs)
            return [[parts[position]] for position in op.varying]
        if isinstance(op, LinearMap):
            own, count = cast(LinearPrimitive, op.op), len(op.varying)
            ts = (t or terms.fill(s, 0) for t, s in zip(spread(xs, op.active), own.shapes))
            return [own.forward(terms, *ts, *xs[count:])]
        if isinstance(op, Primitive | LinearPrimitive | MatrixProduct):
            value = op.value(terms, *xs)
            return [self._watched(value) if op.has_effect else value]
        if isinstance(op, Untied):
            return [self._watched(self._ties(op.kink, xs))]
        return [self._entrywise(op, shape, [terms.broadcast(x, shape) for x in xs])]

    def _entrywise(self, op: Op, shape: Shape, xs: list[Term]) -> Term:
        terms = self.terms
        if isinstance(op, Elementwise):
            return formula_term(terms, op.rule.function, xs)
        if isinstance(op, Zeros):
            return terms.fill(shape, 0)
        if isinstance(op, Negate):
            return self._negated(xs[0])
        if isinstance(op, Scale):
            return self._product(*xs)
        if isinstance(op, Times):
            return self._times(xs[0], op.partial, xs[1:], op.op)
        if isinstance(op, Bend):
            g, t, *values = xs
            if op.partial.cofactor is not None:
                t = self._scaled(t, formula_term(terms, op.partial.cofactor, values))
            return self._product(self._times(g, op.partial, values, op.op), t)
        assert isinstance(op, Widen | StopGradient)
        return xs[0]

    def _watched(self, failed: Term) -> Term:
        self.failures = self.terms.update(
            self.failures, failed, broadcasting((), failed.shape), True
        )
        return self.terms.fill((), 1)

    def _ties(self, kink: Any, values: Sequence[Term]) -> Term:
        if not isinstance(kink, Elementwise):
            return cast(Term, kink.ties(self.terms, *values))
        other = values[1] if kink.rule.selects else self.terms.fill(values[0].shape, 0)
        return self.terms.apply("equal", values[0], other)

    # A selection moves outward through a derivative, and so also discards the NaN that a later
    # factor would make of its zeros, as in `where(b > 0, a / b, 0)`.

    def _times(self, t: Term, partial: Partial, values: list[Term], op: Elementwise) -> Term:
        terms = self.terms
        if not partial.positions:
            return self._scaled(t, terms.fill(t.shape, partial.constant))
        factor = (
            values[0] if partial.formula is None else formula_term(terms, partial.formula, values)
        )
        if not op.rule.selects:
            return self._scaled(t, factor)
        if partial.splits:
            shares = (terms.fill(t.shape, share) for share in (0.5, 1))
            t = self._scaled(t, terms.apply("where", self._ties(op, values), *shares))
        return self._masked(*_unmasked(t), factor)

    def _scaled(self, t: Term, factor: Term) -> Term:
        value, mask = _unmasked(t)
        return self._masked(self.terms.apply("multiply", value, factor), mask)

    def _negated(self, t: Term) -> Term:
        return self._scaled(t, self.terms.fill(t.shape, -1))

    def _product(self, a: Term, b: Term) -> Term:
        (x, first), (y, second) = _unmasked(a), _unmasked(b)
        return self._masked(self.terms.apply("multiply", x, y), first, second)

    def _masked(self, value: Term, *masks: Term | None) -> Term:
        given = [mask for mask in dict.fromkeys(masks) if mask is not None]
        if not given:
            return value
        mask = reduce(lambda a, b: self.terms.apply("logical_and", a, b), given)
        return self.terms.apply("where", mask, value, self.terms.fill(value.shape, 0))

    def _plus(self, a: Term | None, b: Term) -> Term:
        if a is None:
            return b
        (x, first), (y, second) = _unmasked(a), _unmasked(b)
        if first is None or second is None:
            return self.terms.add(a, b)
        if first is second:
            return self._masked(self.terms.add(x, y), first)
        return self._masked(self.terms.add(a, b), self.terms.apply("logical_or", first, second))

    def _total(self, shape: Shape, parts: Sequence[Part]) -> Term:
        """What covers most of the array comes first, and fuses. The rest is patched on to that."""
        by_place: dict[Place | None, Term] = {}
        for term, place in parts:
            by_place[place] = self._plus(by_place.get(place), term)
        total = by_place.pop(None, None) or self.terms.fill(shape, 0)
        for place in sorted(by_place, key=_is_patched):
            assert place is not None
            total = update_at(self.terms, total, by_place[place], place, True)
        return total


def _unmasked(term: Term) -> tuple[Term, Term | None]:
    if term.kind is TermKind.APPLY and term.data == "where" and term.operands[2].is_fill(0):
        return term.operands[1], term.operands[0]
    return term, None


def _is_patched(place: Place | None) -> bool:
    return not (isinstance(place, Window) and (selection_suits(place) or place.inverse()))
