"""The code that segments of one structure share: a routine for each sweep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from tapekit.compile.algebra.calculus import Derivatives, Flow, Variable
from tapekit.compile.algebra.form import Form, Starts
from tapekit.compile.algebra.terms import Kind, Term, ancestors
from tapekit.compile.algebra.windows import keeping
from tapekit.compile.loops.fusion import Fusion
from tapekit.compile.loops.routines import Routine
from tapekit.compile.segments.saving import choose_saved
from tapekit.ops.base import Shape


class Input(NamedTuple):
    shape: Shape
    active: bool
    share: float
    """What saving it costs, as a share of its size: it may be there anyway."""
    accumulates: bool
    """Whether it may have an adjoint already, from a later reader."""
    order: tuple[int, ...] | None
    """The axes of a constant as they lie in memory, if it is a transpose."""
    below: int | None
    """For constants that could be positions: more than the greatest."""


class Statement(NamedTuple):
    """Operands count the template's values: its inputs, its literals, and then its statements."""

    form: Form
    operands: tuple[int, ...]
    shape: Shape
    starts: Starts
    continuous: bool


class Template:
    """The known terms of its routines, and their results, are in these orders:

    - `forward`: the alarm, the inputs and the `tables` give the alarm, the outputs and `saved`.
    - `tangent`: `saved` and the tangents of active inputs give those of active outputs, and then
      the saved tangents.
    - `adjoint`: `saved`, the adjoints of active outputs, and the adjoints so far of `accumulating`
      inputs give the adjoints of `reached` inputs.
    - `hessian`: the same after `saved` and the saved tangents, for first and then second order.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        literals: Sequence[tuple[Shape, float]],
        statements: Sequence[Statement],
        outputs: Mapping[int, bool],
    ) -> None:
        """`outputs` says for each statement that others read whether they want its derivatives."""
        self._flow = flow = Flow()
        self.orders = [x.order for x in inputs]
        shapes = (tuple(x.shape[k] for k in x.order) if x.order else x.shape for x in inputs)
        self._inputs = [Variable(flow.terms.input(s), x.active) for s, x in zip(shapes, inputs)]
        flow.below = {x.term: given.below for x, given in zip(self._inputs, inputs) if given.below}
        values = [
            flow.read(x, keeping(x.shape, given.shape, given.order)) if given.order else x
            for x, given in zip(self._inputs, inputs)
        ]
        values += [flow.constant(*literal) for literal in literals]
        first = len(values)
        for form, operands, shape, starts, continuous in statements:
            made = form.build(flow, [values[k] for k in operands], shape, starts, *form.details)
            values.append(made if continuous or not made.active else Variable(made.term))
        self._outputs = [values[first + k] for k in outputs]
        self._last_primal = len(flow.terms)
        self._shares = {x.term: given.share for x, given in zip(self._inputs, inputs)}
        self._shares.update(dict.fromkeys(flow.tables, 0.0))
        self.tables = list(flow.tables.values())
        self.watches = flow.alarm is not flow.earlier_alarm
        self.active_inputs = [k for k, x in enumerate(inputs) if x.active]
        wanted = zip(self._outputs, outputs.values())
        self.active_outputs = [k for k, (y, wants) in enumerate(wanted) if wants and y.active]
        self._differentiate([k for k in self.active_inputs if inputs[k].accumulates])

    def _differentiate(self, accumulating: list[int]) -> None:
        flow, xs = self._flow, self._inputs
        seeds = {xs[k]: flow.terms.input(xs[k].shape) for k in self.active_inputs}
        tangents = flow.tangents(seeds)
        self._directions = list(seeds.values())
        self._tangents = [tangents[self._outputs[k]] for k in self.active_outputs]
        self._tangent_terms = set(ancestors(tangents.values()))
        # A trial shows which inputs an adjoint reaches.
        trial = self._reverse([], None)[1]
        self.reached = [k for k in self.active_inputs if xs[k] in trial]
        self.accumulating = [k for k in accumulating if k in self.reached]
        self._first_seeds, first = self._reverse(self.accumulating, None)
        self._second_seeds, second = self._reverse(self.accumulating, (first, tangents))
        self._first, self._second = ([g[xs[k]] for k in self.reached] for g in (first, second))

    def _reverse(
        self, accumulating: list[int], first_order: tuple[Derivatives, Derivatives] | None
    ) -> tuple[list[Term], Derivatives]:
        seeded = [self._outputs[k] for k in self.active_outputs]
        seeded += [self._inputs[k] for k in accumulating]
        seeds = [self._flow.terms.input(variable.shape) for variable in seeded]
        return seeds, self._flow.adjoints(list(zip(seeded, seeds)), self._inputs, first_order)

    @cached_property
    def _primal(self) -> tuple[list[Term], list[Term]]:
        flow = self._flow
        known = [flow.earlier_alarm] * self.watches + [x.term for x in self._inputs]
        known += flow.tables
        return known, [flow.alarm] * self.watches + [y.term for y in self._outputs]

    @cached_property
    def _saved(self) -> list[Term]:
        derived = ancestors(
            [*self._tangents, *self._first, *self._second], _Before(self._last_primal)
        )
        needed = {term for term in derived if term.serial < self._last_primal}
        return choose_saved(needed, Fusion(*self._primal).stored, self._shares)

    @cached_property
    def _saved_tangents(self) -> list[Term]:
        """Chosen like the saved values, among the terms that depend on the direction."""
        varying = set(self._directions)
        for term in sorted(self._tangent_terms, key=lambda term: term.serial):
            if not varying.isdisjoint(term.operands):
                varying.add(term)
        needed = varying.intersection(ancestors(self._second, varying.union(self._saved)))
        stored = Fusion([*self._saved, *self._directions], self._tangents).stored
        active = (self._inputs[k].term for k in self.active_inputs)
        shares = {t: self._shares[x] for t, x in zip(self._directions, active)}
        return choose_saved(needed, stored, shares, among=varying)

    @cached_property
    def forward(self) -> Routine:
        known, wanted = self._primal
        return Routine(known, wanted + self._saved, known[: self.watches])

    @cached_property
    def tangent(self) -> Routine:
        return Routine(self._saved + self._directions, self._tangents + self._saved_tangents)

    @cached_property
    def adjoint(self) -> Routine:
        return Routine(self._saved + self._first_seeds, self._first, self._first_seeds)

    @cached_property
    def hessian(self) -> Routine:
        seeds = self._first_seeds + self._second_seeds
        return Routine(
            self._saved + self._saved_tangents + seeds, self._first + self._second, seeds
        )

    @property
    def saved_size(self) -> int:
        """The entries that each segment leaves for the derivatives."""
        return sum(term.size for term in self._saved if self._shares.get(term, 1) >= 0.25)


class _Before:
    """The terms that were made before a moment."""

    def __init__(self, serial: int) -> None:
        self.serial = serial

    def __contains__(self, term: object) -> bool:
        return isinstance(term, Term) and (term.serial < self.serial or term.kind is Kind.INPUT)
