"""Turns the body of a compiled call into terms, and those into a routine."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import cached_property, reduce
from typing import Any, cast

from tapekit.backends.native.contractions import MatrixProduct
from tapekit.backends.native.loops.routines import Routine
from tapekit.backends.native.primitives import (
    LinearPrimitive,
    Part,
    Place,
    PlanarMap,
    Primitive,
    update_at,
)
from tapekit.backends.native.procedures import KernelSolve
from tapekit.backends.native.symbols import formula_planes, formula_term
from tapekit.backends.native.terms import Planes, Term, TermKind, Terms, selection_suits
from tapekit.backends.native.windows import Window, broadcasting
from tapekit.ir.builder import spread
from tapekit.ir.calls import Call
from tapekit.ir.function import Function, Node
from tapekit.ir.op import Op
from tapekit.ir.types import Shape, Spec, is_complex
from tapekit.ops.arithmetic import Add, Cast, Negate, Scale, Untied, Widen, Zeros
from tapekit.ops.discrete import StopGradient
from tapekit.ops.elementwise import Elementwise, Times, TimesSecond
from tapekit.ops.linear import LinearMap, Transposed
from tapekit.ops.rules import Partial


class Compiled(Call):
    """A call that runs as kernels. `parameters` are the offsets of its windows that are data."""

    parameters: Sequence[int] = ()
    spent: Container[int] = ()
    """The arguments that are best overwritten by results."""

    @cached_property
    def lowered(self) -> Lowering:
        return Lowering(self.body)

    @cached_property
    def routine(self) -> Routine:
        lowered = self.lowered
        spent = [x for s in self.body.arguments if s in self.spent for x in lowered.planes(s)]
        return Routine(*lowered.ends(), spent + [lowered.earlier_failures] * lowered.has_checks)


class Lowering:
    """Evaluates a function on terms. A sum stays a list of parts until something reads it.

    The imaginary plane of the value in `slot` is under `~slot`, and its buffer follows the real
    plane's.
    """

    def __init__(self, function: Function) -> None:
        self.terms = terms = Terms()
        self._specs = function.specs
        self.failures = self.earlier_failures = terms.input(())
        """Counts the entries at which a check has failed, here and in earlier calls."""
        slots = [each for slot in function.arguments for each in self._slots(slot)]
        self.arguments = [terms.input(self._shape(slot)) for slot in slots]
        self._values: dict[int, Term | list[Part]] = dict(zip(slots, self.arguments))
        self._values.update({slot: terms.fill((), c) for slot, c in function.constants.items()})
        for node in function.nodes:
            specs = (self._specs[slot] for slot in node.inputs + node.outputs)
            if isinstance(node.op, PlanarMap) or any(map(is_complex, specs)):
                self._lower_complex(node)
            else:
                self._values.update(zip(node.outputs, self._lowered(node)))
        self.outputs = [term for slot in function.outputs for term in self.planes(slot)]
        self.has_checks = self.failures is not self.earlier_failures

    def ends(self) -> tuple[list[Term], list[Term]]:
        """The input and output terms.

        If there are checks, each list begins with the failure count.
        """
        if not self.has_checks:
            return self.arguments, self.outputs
        return [self.earlier_failures, *self.arguments], [self.failures, *self.outputs]

    def term(self, slot: int) -> Term:
        value = self._value(slot)
        if isinstance(value, list):
            value = self._values[slot] = self._total(self._shape(slot), value)
        return value

    def planes(self, slot: int) -> Planes:
        return tuple(map(self.term, self._slots(slot)))

    def _slots(self, slot: int) -> tuple[int, ...]:
        return (slot, ~slot) if is_complex(self._specs[slot]) else (slot,)

    def _shape(self, slot: int) -> Shape:
        return cast(Spec, self._specs[max(slot, ~slot)]).shape

    def _value(self, slot: int) -> Term | list[Part]:
        """The imaginary plane of a real value is an empty sum."""
        return self._values[slot] if slot >= 0 or is_complex(self._specs[~slot]) else []

    def _parts(self, slot: int) -> list[Part]:
        value = self._value(slot)
        return value if isinstance(value, list) else [Part(value)]

    def _lowered(self, node: Node) -> Sequence[Term | list[Part]]:
        op, terms, shape = node.op, self.terms, self._shape(node.outputs[0])
        if isinstance(op, Add):
            first, second = node.inputs
            if op.subtracts:
                return [[*self._parts(first), Part(self._negated(self.term(second)))]]
            return [self._parts(first) + self._parts(second)]
        if isinstance(op, Cast):
            return [self._value(node.inputs[0])]
        xs = list(map(self.term, node.inputs[: op.arity]))
        if isinstance(op, Transposed):
            parts = cast(LinearPrimitive, op.op).back(terms, *xs)
            return [[parts[position]] for position in op.varying]
        if isinstance(op, LinearMap):
            own, count = cast(LinearPrimitive, op.op), len(op.varying)
            ts = (t or terms.fill(s, 0) for t, s in zip(spread(xs, op.active), own.shapes))
            return [own.forward(terms, *ts, *xs[count:])]
        if isinstance(op, Primitive | LinearPrimitive | MatrixProduct | KernelSolve):
            value = op.value(terms, *xs)
            return [self._checked(value) if op.has_effect else value]
        if isinstance(op, Untied):
            return [self._checked(self._ties(op.kink, xs))]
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
        if isinstance(op, TimesSecond):
            g, t, *values = xs
            if op.partial.cofactor is not None:
                t = self._scaled(t, formula_term(terms, op.partial.cofactor, values))
            return self._product(self._times(g, op.partial, values, op.op), t)
        assert isinstance(op, Widen | StopGradient)
        return xs[0]

    def _lower_complex(self, node: Node) -> None:
        op, inputs, outputs, _ = node
        is_choice = isinstance(op, Times) and op.selects
        if isinstance(op, PlanarMap | Elementwise | Scale | Times | TimesSecond) and not is_choice:
            planes = self._mixing(op, self._shape(outputs[0]), inputs[: op.arity])
            self._values[outputs[0]] = planes[0]
            self._values[~outputs[0]] = planes[1] if planes[1:] else []
            return
        # All else has real coefficients. Indices, masks and tables follow its linear operands.
        count = 2 if isinstance(op, Add) else 1
        if isinstance(op, LinearPrimitive | LinearMap):
            count = op.count if isinstance(op, LinearMap) else len(op.shapes)
        twin = node._replace(inputs=(*[~slot for slot in inputs[:count]], *inputs[count:]))
        self._values.update(zip(outputs, self._lowered(node)))
        self._values.update(zip([~slot for slot in outputs], self._lowered(twin)))

    def _mixing(self, op: Op, shape: Shape, slots: Sequence[int]) -> Planes:
        terms, zs = self.terms, list(map(self.planes, slots))
        if isinstance(op, PlanarMap):
            return op.forward(terms, zs[0], *[table for (table,) in zs[1:]])
        zs = [tuple([terms.broadcast(x, shape) for x in z]) for z in zs]
        if isinstance(op, Elementwise):
            return formula_planes(terms, op.rule.function, zs)
        if isinstance(op, Scale):
            return self._complex_product(*zs)
        assert isinstance(op, Times | TimesSecond)
        partial, values = op.partial, zs[1 + isinstance(op, TimesSecond) :]
        factors: list[Planes] = [(terms.fill(shape, partial.constant),)]
        if partial.positions:
            formulas = filter(None, (partial.formula, partial.cofactor))
            factors = [formula_planes(terms, formula, values) for formula in formulas] or values[:1]
        scaled = self._complex_product(zs[0], factors[0])
        if isinstance(op, Times):
            return scaled
        return self._complex_product(scaled, reduce(self._complex_product, factors[1:], zs[1]))

    def _complex_product(self, z: Planes, w: Planes) -> Planes:
        products = [self._product(a, b) for a in z for b in w]
        if len(products) < 4:
            return tuple(products)
        return self._plus(products[0], self._negated(products[3])), self._plus(*products[1:3])

    def _checked(self, failed: Term) -> Term:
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
        """Adds up parts. Those that cover most of the array fuse, and the rest are patched on."""
        by_place: dict[Place | None, Term] = {}
        for term, place in parts:
            by_place[place] = self._plus(by_place.get(place), term)
        total = by_place.pop(None, None) or self.terms.fill(shape, 0)
        for place in sorted(by_place, key=_is_patched):
            assert place is not None
            total = update_at(self.terms, total, by_place[place], place, True)
        return total


def _unmasked(term: Term) -> tuple[Term, Term | None]:
    """Splits `where(mask, value, 0)` into the value and the mask. Any other term has no mask."""
    if term.kind is TermKind.APPLY and term.data == "where" and term.operands[2].is_fill(0):
        return term.operands[1], term.operands[0]
    return term, None


def _is_patched(place: Place | None) -> bool:
    return not (isinstance(place, Window) and (selection_suits(place) or place.inverse()))
