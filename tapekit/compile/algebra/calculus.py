"""The tangents, adjoints and second-order adjoints of a template, as terms.

Only elementwise rules are curved, and their partials are the interpreter's own. All else is a read
or an update, and each of those is the transpose of the other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import nan
from typing import NamedTuple

from tapekit.compile.algebra.symbols import partial_term, traced
from tapekit.compile.algebra.terms import Kind, Term, Terms, selection_suits
from tapekit.compile.algebra.windows import Window, broadcasting, keeping
from tapekit.ops.base import Shape, Value
from tapekit.ops.elementwise import Partial, Rule

Place = Window | Term
"""A part of an array: a window, or flat positions."""


class Share(NamedTuple):
    """A term of an adjoint. It is added at `place`, or to the whole."""

    term: Term
    place: Place | None = None


@dataclass(eq=False)
class Variable:
    """A value. If it is active and no input, it has a rule, or else is linear in its operands."""

    term: Term
    active: bool = False
    operands: tuple[Variable, ...] = ()
    rule: Rule | None = None
    push: Callable[..., Term] = field(default=lambda t: t)
    pull: Callable[[Term], Sequence[Share]] = field(default=lambda g: ())
    ties: Term | None = None
    """Where it splits a tie."""

    @property
    def shape(self) -> Shape:
        return self.term.shape


Derivatives = Mapping[Variable, Term]


class Flow:
    """Builds the terms of a template, and remembers how each variable came about."""

    def __init__(self) -> None:
        self.terms = Terms()
        self._made: dict[Hashable, Variable] = {}
        self.alarm = self.earlier_alarm = self.terms.input(())
        """Counts the entries at which a check has failed, here and in earlier segments."""
        self.tables: dict[Term, Value] = {}
        """Constant arrays that belong to operations, and have no slot."""
        self.below: dict[Term, int] = {}
        """Inputs that are known to hold positions, each with a bound."""

    def table(self, values: Value) -> Term:
        known = (term for term, table in self.tables.items() if table is values)
        term = next(known, None) or self.terms.input(values.shape)
        self.tables[term] = values
        return term

    def watch(self, failed: Term) -> None:
        self.alarm = self.terms.update(self.alarm, failed, broadcasting((), failed.shape), True)

    def positions(self, given: Variable, size: int) -> Term:
        """What NumPy would wrap around or refuse sets off the alarm."""
        terms, term = self.terms, given.term
        if self.below.get(term, size + 1) <= size:
            return term
        below = terms.apply("less", term, terms.fill(term.shape, 0))
        above = terms.apply("greater_equal", term, terms.fill(term.shape, size))
        self.watch(terms.apply("logical_or", below, above))
        return term

    def constant(self, shape: Shape, value: float | None) -> Variable:
        return Variable(self.terms.fill(shape, value))

    def elementwise(self, rule: Rule, shape: Shape, *operands: Variable) -> Variable:
        operands = tuple(self.broadcast(x, shape) for x in operands)
        term = traced(self.terms, rule.function, [x.term for x in operands])
        active = any(operands[i].active for i in rule.first)
        made = Variable(term, active, operands, rule)
        if any(partial.splits for partial in rule.first.values()):
            other = operands[1].term if rule.selects else self.terms.fill(shape, 0)
            made.ties = self.terms.apply("equal", operands[0].term, other)
        return self._made.setdefault((rule, operands), made)

    def linear(
        self,
        operands: tuple[Variable, ...],
        push: Callable[..., Term],
        pull: Callable[[Term], Sequence[Share]],
        *key: Hashable,
        value: Term | None = None,
    ) -> Variable:
        """With a `value`, it is linear only near the point."""
        term, active = value or push(*[x.term for x in operands]), any(x.active for x in operands)
        made = Variable(term, active, operands, None, push, pull)
        return self._made.setdefault((operands, *key), made)

    def read(self, x: Variable, place: Place) -> Variable:
        if isinstance(place, Window) and place.is_identity:
            return x
        return self.linear((x,), lambda t: self._read(t, place), lambda g: [Share(g, place)], place)

    def broadcast(self, x: Variable, shape: Shape) -> Variable:
        return self.read(x, broadcasting(x.shape, shape))

    def reshape(self, x: Variable, shape: Shape) -> Variable:
        reshape = self.terms.reshape
        return self.linear(
            (x,), lambda t: reshape(t, shape), lambda g: [Share(reshape(g, x.shape))], shape, None
        )

    def update(
        self, base: Variable, x: Variable, place: Place, adds: bool, selects: bool | None = None
    ) -> Variable:
        """An assignment must reach no entry twice."""

        def push(t_base: Term, t: Term) -> Term:
            return self._update(t_base, t, place, adds, selects)

        def pull(g: Term) -> Sequence[Share]:
            rest = (
                g if adds else self._update(g, self.terms.fill(x.shape, 0), place, False, selects)
            )
            return Share(rest), Share(self._read(g, place))

        return self.linear((base, x), push, pull, place, adds)

    def sum(self, x: Variable, shape: Shape, kept: Sequence[int]) -> Variable:
        return self.update(self.constant(shape, 0), x, keeping(shape, x.shape, kept), True)

    def join(self, parts: Sequence[Variable], windows: Sequence[Window]) -> Variable:
        """An array that the windows tile. A few ghost cells around one large part fuse."""
        terms, selects = self.terms, len(parts) <= 5 and any(map(selection_suits, windows))

        def push(*ts: Term) -> Term:
            whole = terms.fill(windows[0].array, None)
            for t, window in zip(ts, windows):
                whole = terms.update(whole, t, window, False, selects)
            return whole

        def pull(g: Term) -> Sequence[Share]:
            return [Share(terms.read(g, window)) for window in windows]

        return self.linear(tuple(parts), push, pull, tuple(windows), None, None)

    def _read(self, x: Term, place: Place) -> Term:
        return self.terms.read(x, place) if isinstance(place, Window) else self.terms.take(x, place)

    def _update(
        self, base: Term, x: Term, place: Place, adds: bool, selects: bool | None = None
    ) -> Term:
        if isinstance(place, Window):
            return self.terms.update(base, x, place, adds, selects)
        return self.terms.scatter(base, x, place, adds)

    def _times(self, t: Term, partial: Partial, y: Variable) -> Term:
        factor = partial_term(self.terms, partial, y.term, [x.term for x in y.operands])
        value, mask = _unmasked(t)
        if partial.splits and y.ties is not None and len(y.operands) > 1:
            share = self.terms.apply(
                "where", y.ties, *[self.terms.fill(t.shape, s) for s in (0.5, 1)]
            )
            value = self.terms.apply("multiply", value, share)
        if y.rule is not None and y.rule.selects and partial.positions:
            return self._masked(value, mask, factor)
        return self._masked(self.terms.apply("multiply", value, factor), mask)

    def _masked(self, value: Term, *masks: Term | None) -> Term:
        """A selection moves outward through a derivative, and so also discards the NaN that a
        later factor would make of its zeros, as in `where(b > 0, a / b, 0)`."""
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

    def tangents(self, seeds: Derivatives) -> Derivatives:
        """The tangent of each active variable, from those of the active inputs."""
        found = dict(seeds)
        for y in self._made.values():
            if y.active and y.rule is None:
                ts = [found[x] if x.active else self.terms.fill(x.shape, 0) for x in y.operands]
                found[y] = y.push(*ts)
            elif y.active and y.rule is not None:
                for i, partial in y.rule.first.items():
                    if y.operands[i].active:
                        term = self._times(found[y.operands[i]], partial, y)
                        found[y] = self._plus(found.get(y), term)
        return found

    def adjoints(
        self,
        seeds: Sequence[tuple[Variable, Term]],
        inputs: Sequence[Variable],
        first_order: tuple[Derivatives, Derivatives] | None = None,
    ) -> Derivatives:
        """The adjoints that are not zero. With first-order adjoints and tangents, second-order."""
        shares: dict[Variable, list[Share]] = defaultdict(list)
        for variable, seed in seeds:
            shares[variable].append(Share(seed))
        found = {}
        for y in [*reversed(self._made.values()), *inputs]:
            if first_order is not None and y.ties is not None and y in first_order[0]:
                # Only the interpreter can give a tie its side, and a NaN calls for that.
                shares[y].append(Share(self._masked(self.terms.fill(y.shape, nan), y.ties)))
            if not (y.active and shares[y]):
                continue
            g = found[y] = self._total(y.shape, shares[y])
            if y.rule is None:
                for x, share in zip(y.operands, y.pull(g)):
                    shares[x].append(share)
                continue
            for i, partial in y.rule.first.items():
                if y.operands[i].active:
                    shares[y.operands[i]].append(Share(self._times(g, partial, y)))
            if first_order is not None:
                adjoints, tangents = first_order
                for (i, j), partial in y.rule.second.items():
                    if y.operands[i].active and y.operands[j].active:
                        bend, mask = _unmasked(self._times(adjoints[y], partial, y))
                        t, other = _unmasked(
                            self._times(tangents[y.operands[j]], partial.of_tangent, y)
                        )
                        term = self._masked(self.terms.apply("multiply", bend, t), mask, other)
                        shares[y.operands[i]].append(Share(term))
        return found

    def _total(self, shape: Shape, shares: Sequence[Share]) -> Term:
        """What covers most of the array comes first, and fuses. The rest is patched on to that."""
        by_place: dict[Place | None, Term] = {}
        for term, place in shares:
            by_place[place] = self._plus(by_place.get(place), term)
        total = by_place.pop(None, None) or self.terms.fill(shape, 0)
        for place in sorted(by_place, key=_is_patched):
            assert place is not None
            total = self._update(total, by_place[place], place, True)
        return total


def _unmasked(term: Term) -> tuple[Term, Term | None]:
    if term.kind is Kind.APPLY and term.data == "where" and term.operands[2].is_fill(0):
        return term.operands[1], term.operands[0]
    return term, None


def _is_patched(place: Place | None) -> bool:
    return not (isinstance(place, Window) and (selection_suits(place) or place.inverse()))
