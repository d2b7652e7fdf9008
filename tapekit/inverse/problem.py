"""An optimisation problem in the coordinates and the scale that SciPy's optimisers work in."""

from __future__ import annotations

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from pyadjoint.reduced_functional import AbstractReducedFunctional
from scipy import optimize, sparse

from tapekit.errors import InputError
from tapekit.inverse.metric import Metric, as_matrix
from tapekit.ops.base import Value
from tapekit.tape.arguments import one_each
from tapekit.tape.flat import FlatFunctional, Layout

_ONE = np.ones(1)


class Constraint(NamedTuple):
    """`lower <= function(x) <= upper`, entry by entry."""

    function: FlatFunctional
    lower: Value
    upper: Value


class Problem:
    """In the coordinates y, the inner product is the Euclidean one."""

    def __init__(self, functional: Any, bounds: Any, constraints: Any, inner_product: Any) -> None:
        self.objective = FlatFunctional(functional)
        layout = self.objective.controls
        if self.objective.outputs.size != 1:
            raise InputError(
                f"minimize needs one scalar output, and this functional has "
                f"{self.objective.outputs.size}. For residuals r, record 0.5 * np.sum(r**2)."
            )
        self._box = _box(bounds, layout)
        self.bounded = bool(np.isfinite(self._box).any())
        matrix = as_matrix(1.0 if inner_product is None else inner_product, layout, "inner_product")
        if self.bounded:
            # Bounds stay bounds under a diagonal only. That of a mass matrix serves as well.
            matrix = sparse.diags_array(matrix.diagonal(), format="csc")
        self.metric = Metric(matrix, "inner_product")
        self.lower, self.upper = map(self.metric.whiten, self._box) if self.bounded else self._box
        self.constraints = [_constraint(given, layout) for given in _listed(constraints)]
        self.start = self.metric.whiten(np.clip(self.objective.point(), *self._box))
        self._values: dict[int, tuple[Value, Value]] = {}

    def controls(self, y: Value) -> Value:
        return np.clip(self.metric.colour(y), *self._box)

    def value(self, function: FlatFunctional, y: Value) -> Value:
        """Leaves the tape of `function` at `y`. It replays only if something has moved."""
        x, known = self.controls(y), self._values.get(id(function))
        if known is None or not all(np.array_equal(x, p) for p in (known[0], function.point())):
            self._values.pop(id(function), None)
            known = self._values[id(function)] = x, function(x)
        return known[1]

    def gradient(self, function: FlatFunctional, y: Value, weights: Value = _ONE) -> Value:
        self.value(function, y)
        return self.metric.whiten_gradient(function.gradient(weights))

    def tangent(self, function: FlatFunctional, y: Value, direction: Value) -> Value:
        self.value(function, y)
        return function.tangent(self.metric.colour(direction))

    def hessian(
        self, function: FlatFunctional, y: Value, direction: Value, weights: Value = _ONE
    ) -> Value:
        self.value(function, y)
        action = function.hessian(self.metric.colour(np.ravel(direction)), weights)
        return self.metric.whiten_gradient(action)

    def projected(self, y: Value, gradient: Value) -> Value:
        """`gradient`, without the entries that push against a bound."""
        blocked = ((y <= self.lower) & (gradient > 0)) | ((y >= self.upper) & (gradient < 0))
        return np.where(blocked, 0.0, gradient)

    def violation(self, y: Value) -> float:
        values = [(c, self.value(c.function, y)) for c in self.constraints]
        return max((np.abs(v - np.clip(v, c.lower, c.upper)).max() for c, v in values), default=0.0)


def _box(bounds: Any, layout: Layout) -> Value:
    """pyadjoint's form: [lower, upper], each a number, a value or None, or one for each control."""
    if isinstance(bounds, optimize.Bounds):
        sides = [np.broadcast_to(side, layout.size) for side in (bounds.lb, bounds.ub)]
    else:
        bounds = (None, None) if bounds is None else bounds
        if not isinstance(bounds, list | tuple | np.ndarray) or len(bounds) != 2:
            raise InputError("bounds must be [lower, upper], or a scipy.optimize.Bounds.")
        sides = [_side(side, absent, layout) for side, absent in zip(bounds, (-np.inf, np.inf))]
    if not (sides[0] <= sides[1]).all():
        raise InputError("A lower bound is above its upper bound, or one of them is NaN.")
    return np.array(sides, float)


def _side(given: Any, absent: float, layout: Layout) -> Value:
    if given is None or isinstance(given, Real):
        return np.full(layout.size, absent if given is None else float(given))
    if len(layout.shapes) == 1 and isinstance(given, list | tuple) and len(given) == 1:
        given = given[0]
    parts = []
    each = one_each(given, layout.variables, "control in a bound")
    for part, variable, shape in zip(each, layout.variables, layout.shapes):
        if part is None or isinstance(part, Real):
            parts.append(np.full(shape, absent if part is None else float(part)).ravel())
        else:
            part = variable.as_derivative(part, "bound") if variable.spec else part
            parts.append(Layout(variable).flatten(part))
    return np.concatenate(parts)


def _listed(constraints: Any) -> list[Any]:
    if constraints is None:
        return []
    return list(constraints) if isinstance(constraints, list | tuple) else [constraints]


def _constraint(given: Any, layout: Layout) -> Constraint:
    function: Any = None
    if isinstance(given, optimize.NonlinearConstraint):
        function, limits = given.fun, (given.lb, given.ub)
    elif isinstance(given, dict) and given.get("type") in ("eq", "ineq"):
        function, limits = given.get("fun"), (0.0, 0.0 if given["type"] == "eq" else np.inf)
    if not isinstance(function, AbstractReducedFunctional):
        raise InputError(
            "A constraint is a functional g in one of SciPy's forms: NonlinearConstraint(g, lower, "
            'upper), {"type": "eq", "fun": g} for g = 0, or {"type": "ineq", "fun": g} for g >= 0.'
        )
    flat = FlatFunctional(function)
    if flat.controls.shapes != layout.shapes:
        raise InputError(
            f"A constraint has controls of shapes {flat.controls.shapes}. Give it those of the "
            f"objective, in the same order: {layout.shapes}."
        )
    lower, upper = (np.broadcast_to(np.ravel(limit), flat.outputs.size) for limit in limits)
    return Constraint(flat, lower.astype(float), upper.astype(float))
