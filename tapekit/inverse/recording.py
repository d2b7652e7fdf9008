"""An optimum on the tape: a root of its optimality conditions, which a replay finds again.

The problem's functions are recorded as functions of the controls and of all that they close over.
A replay runs the same optimiser on those. Derivatives are those of any root (`nonlinear/ops.py`).
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from pyadjoint import stop_annotating

from tapekit.arrays.array import is_taped
from tapekit.errors import SolveError, TapeError
from tapekit.inverse import optimality
from tapekit.inverse.constraints import Linear
from tapekit.inverse.methods import Method
from tapekit.inverse.monitor import Monitor
from tapekit.inverse.objective import Objective
from tapekit.inverse.problem import Constraint, Problem
from tapekit.inverse.run import Run, is_exact
from tapekit.inverse.statement import Statement
from tapekit.inverse.units import even_factors
from tapekit.ir.types import Value, Values
from tapekit.nonlinear.branches import Parameters
from tapekit.nonlinear.ops import Iterate, record_root
from tapekit.nonlinear.system import Point, Solution, System
from tapekit.sweeps.closure import Closure, Evaluation
from tapekit.tape import looks
from tapekit.tape.flat import FlatFunctional, by_products
from tapekit.tape.working import recorder_of, working_tape
from tapekit.transforms import grad
from tapekit.transforms.ops import Evaluate
from tapekit.transforms.subjects import can_be_recorded, outputs_at

T = TypeVar("T")

_WHAT = "the objective of minimize"


class Settings(NamedTuple):
    method: Method
    tol: float
    options: dict[str, Any]


def is_recordable(statement: Statement) -> bool:
    """Whether each function of the problem can be differentiated by what it closes over."""
    functions = [constraint.function for constraint in statement.constraints]
    return all(isinstance(each, FlatFunctional | Linear) for each in functions) and all(
        can_be_recorded(each) and not each._alters_derivatives for each in statement.functionals
    )


def recorded(statement: Statement, settings: Settings, start: Any, x: Value, doubted: bool) -> Any:
    """The optimum `x` that was found from `start`, taped, and followed by its multipliers.

    It is None if nothing taped has gone in, or if it is `doubted` and proves to be no minimum.
    """
    parameters, limits = Parameters(), statement.limits()
    first: Any = np.concatenate(list(map(np.ravel, start)))
    parameters.add([first, *limits])

    def captured(outputs: Callable[[Any], Any], at: Value = x) -> _Part:
        return _Part(*parameters.capture(lambda x: [outputs(x)], at, _WHAT))

    functions = [statement.misfit, *(c.function for c in statement.constraints)]
    parts = [captured(partial(_outputs, function)) for function in functions]
    prior = captured(partial(_prior_term, statement)) if statement.precision else None
    if not any(map(is_taped, parameters.arrays)):
        return None
    at = np.concatenate([x, np.zeros(len(limits[0]))])
    conditions = captured(grad(lambda unknowns: _lagrangian(statement, limits, unknowns)), at)
    search = _Search(statement, settings, parts, prior, System(*conditions))
    found = search.solution(parameters.values, x)
    if doubted and not found.is_confirmed:
        return None
    solution, unknowns = record_root(Iterate("minimize", search, found), found, parameters.arrays)
    if not hasattr(working_tape(), "tape_for"):
        looks.note_source(recorder_of(working_tape()).store.graph, solution._variable.slot, True)
    return unknowns


def _outputs(function: Any, x: Any) -> Any:
    """Those of one of the user's functions, flat, as taped code."""
    if isinstance(function, Linear):
        return function.matrix @ x
    own = FlatFunctional(function.functional).controls
    x = x[function.inward] if hasattr(function, "inward") else x
    controls = [np.reshape(x[span], shape) for span, shape in zip(own.ranges, own.shapes)]
    return np.concatenate(list(map(np.ravel, outputs_at(function.functional, controls))))


def _prior_term(statement: Statement, x: Any) -> Any:
    assert statement.precision is not None
    offset = x - statement.mean
    return np.reshape(0.5 * offset @ statement.precision.taped_product(offset), 1)


def _lagrangian(statement: Statement, limits: list[Any], unknowns: Any) -> Any:
    """The sign of a multiplier says which limit is held. Solves ignore those that are zero."""
    size, (lower, upper) = statement.misfit.controls.size, limits
    x, multipliers = unknowns[:size], unknowns[size:]
    outputs, objective = _outputs(statement.misfit, x), statement.objective
    prior = _prior_term(statement, x)[0] if statement.precision else 0.0
    value = objective.combined(outputs, prior) if objective else statement.scale * outputs[0]
    values = np.concatenate([x, *(_outputs(c.function, x) for c in statement.constraints)])
    held = np.where(multipliers > 0, upper, np.where(multipliers < 0, lower, 0.0))
    return value + multipliers @ (values - held)


class _Part(NamedTuple):
    """`span` picks what it closed over from the parameters."""

    function: Closure
    span: slice


class _Bound:
    """A part at some values of the parameters, as a `Function` of the controls."""

    _at: Evaluation

    def __init__(self, part: _Part, parameters: Values) -> None:
        self._function, self._given = part.function, parameters[part.span]
        self._others = [None] * len(self._given)
        self._active, self._x = (True, *[False] * len(self._given)), np.zeros(0)

    def point(self) -> Value:
        return self._x

    def __call__(self, x: Value) -> Value:
        function, (slot,) = self._function, self._function.outputs
        frame = function.frame_at([x, *self._given], (*function.guards, slot))
        self._x, self._at = x, Evaluation(function, frame, slot)
        return self._at.value

    def tangent(self, direction: Value) -> Value:
        return _or_zeros(self._at.tangent([direction, *self._others]), self._at.value)

    def gradient(self, weights: Value) -> Value:
        return _or_zeros(self._at.cotangent(weights, self._active)[0], self._x)

    def jacobian(self) -> Value:
        return by_products(self, self._at.value.size, self._x.size)

    def hessian(self, direction: Value, weights: Value) -> Value:
        found = self._at.second_order(weights, [direction, *self._others], self._active)
        return _or_zeros(found[0], self._x)


def _or_zeros(derivative: Value | None, like: Value) -> Value:
    return np.zeros(like.shape) if derivative is None else derivative


class _Search:
    """The problem as a function of the parameters: its start, its limits, and then the rest."""

    def __init__(
        self,
        statement: Statement,
        settings: Settings,
        parts: list[_Part],
        prior: _Part | None,
        conditions: System,
    ) -> None:
        self.settings, self.parts, self.prior, self.conditions = settings, parts, prior, conditions
        problem, objective = statement.problem, statement.objective
        self.scale, self.precision = statement.scale, problem.precision
        self.metric, self.spans = problem.metric, problem.spans
        self.whitens_prior = problem.whitens_prior
        self.ends = np.cumsum([self.metric.size, *(c.lower.size for c in problem.constraints)])
        self.form = objective and (
            objective.scale,
            objective.is_squared,
            objective.is_gauss_newton,
            objective.is_dense,
        )

    def problem(self, parameters: Values) -> Problem:
        start, lower, upper = parameters[:3]
        if not (lower <= upper).all():
            raise SolveError("minimize has a lower limit above its upper one at this point.")
        box, *limits = np.split(np.array([lower, upper]), self.ends[:-1], axis=1)
        misfit, *functions = (_Bound(part, parameters) for part in self.parts)
        prior = self.prior and _Bound(self.prior, parameters)
        problem = Problem(
            Objective(misfit, prior, *self.form) if self.form else misfit,
            [Constraint(function, *sides) for function, sides in zip(functions, limits)],
            box,
            start,
            self.metric,
            self.spans,
            np.ones(start.size, bool),
            self.precision,
        )
        problem.whitens_prior = self.whitens_prior
        return problem

    def apart(self, work: Callable[[], T]) -> T:
        """A compiled or checkpointed functional goes back to its own point only after `work`."""
        ops = [op for part in self.parts for op in part.function.graph.ops]
        for cut in {op.cut for op in ops if isinstance(op, Evaluate)}:
            work = partial(cut.lent, work)
        with stop_annotating():
            return work()

    def __call__(self, parameters: Values) -> Solution:
        problem = self.problem(parameters)
        run = Run(problem, self.scale, Monitor(None, "", False, None), None)
        complaint = self.apart(partial(run.finish, *self.settings))
        if not run.was_cut_short:
            found = self.solution(parameters, run.x, problem)
            if complaint is None or found.is_confirmed:
                return found
        raise SolveError(f"At this point, the recorded minimize fails: {complaint}")

    def solution(self, parameters: Values, x: Value, problem: Problem | None = None) -> _Optimum:
        problem = copy(problem or self.problem(parameters))
        if isinstance(problem.objective, Objective):
            problem.objective = copy(problem.objective)
            problem.objective.is_gauss_newton = False
        return _Optimum(self, problem, parameters, x)


class _Optimum(Solution):
    """An exact search ends with Newton steps, so that its result is a smooth function of the
    parameters. Any other takes them only for a derivative, and keeps the optimiser's result."""

    def __init__(self, search: _Search, problem: Problem, parameters: Values, x: Value) -> None:
        self._search, self._problem, self._parameters, self._x = search, problem, parameters, x
        unknowns = np.concatenate([x, np.zeros(len(parameters[1]))])
        self.is_confirmed = False
        """Newton's method has converged from it. Line searches can fail at a minimum."""
        if is_exact(search.settings.tol, search.settings.options):
            with suppress(TapeError):  # It may be that nobody asks for a derivative.
                unknowns, self.is_confirmed = self._minimum.unknowns(), True
        super().__init__(Point(search.conditions, unknowns, parameters))

    @cached_property
    def _minimum(self) -> optimality.Minimum:
        search, problem, x = self._search, self._problem, self._x

        def refine() -> optimality.Minimum:
            factors = even_factors(problem, problem.metric.whiten(x))
            return optimality.refined(problem.rescaled(factors, problem.start), search.scale, x)

        return search.apart(refine)

    @cached_property
    def linearised(self) -> Point:
        search, minimum = self._search, self._minimum
        point = Point(search.conditions, minimum.unknowns(), self._parameters)
        point.factor = cast(Any, _Solver(search, minimum))
        search.apart(minimum.check_smooth)
        return point


class _Solver(NamedTuple):
    """In place of the factorisation of a root's Jacobian."""

    search: _Search
    minimum: optimality.Minimum

    def solve(self, loads: Value) -> Value:
        self.search.apart(self.minimum.check_regular)
        return self.solve_transposed(loads)

    def solve_transposed(self, loads: Value) -> Value:
        """An adjoint's load shows by itself whether it feels a flat direction."""
        return self.search.apart(partial(np.apply_along_axis, self.minimum.solve, 0, loads))
