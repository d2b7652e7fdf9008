"""An optimisation problem in the coordinates and the scale that SciPy's optimisers work in."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np
from scipy import optimize, sparse

from tapekit.errors import InputError
from tapekit.inverse.constraints import Constraint, ConstraintFunction, constraints_of
from tapekit.inverse.metric import Metric, as_matrix
from tapekit.ir.types import Value
from tapekit.tape.arguments import one_each
from tapekit.tape.flat import FlatFunctional, Layout
from tapekit.trees import Structure

_ONE = np.ones(1)
_ABSENT = -np.inf, np.inf


class Problem:
    """In the coordinates y, the inner product is the Euclidean one."""

    def __init__(
        self,
        functional: Any,
        bounds: Any,
        constraints: Any,
        inner_product: Any,
        structure: Structure | None = None,
    ) -> None:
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
        start = np.clip(self.objective.point(), *self._box)
        self.constraints = constraints_of(constraints, layout, start, structure)
        self.start = self.metric.whiten(start)
        self.varies = self.metric.whiten_gradient(1.0 * self.objective.varies) != 0
        """The entries that `derivative_components` does not fix."""
        specs = (v.spec for v in layout.variables + self.objective.outputs.variables if v.spec)
        self.precision = max(float(np.finfo(t).eps) for t in [float, *(s.dtype for s in specs)])
        self._values: dict[int, tuple[Value, Value]] = {}

    def controls(self, y: Value) -> Value:
        return np.clip(self.metric.colour(y), *self._box)

    def value(self, function: ConstraintFunction, y: Value) -> Value:
        """Leaves the tape of `function` at `y`. It replays only if something has moved."""
        x, known = self.controls(y), self._values.get(id(function))
        if known is None or not all(np.array_equal(x, p) for p in (known[0], function.point())):
            self._values.pop(id(function), None)
            known = self._values[id(function)] = x, function(x)
        return known[1]

    def gradient(self, function: ConstraintFunction, y: Value, weights: Value = _ONE) -> Value:
        self.value(function, y)
        return self.metric.whiten_gradient(function.gradient(weights))

    def tangent(self, function: ConstraintFunction, y: Value, direction: Value) -> Value:
        self.value(function, y)
        return function.tangent(self.metric.colour(direction))

    def hessian(
        self, function: ConstraintFunction, y: Value, direction: Value, weights: Value = _ONE
    ) -> Value:
        self.value(function, y)
        action = function.hessian(self.metric.colour(np.ravel(direction)), weights)
        return self.metric.whiten_gradient(action)

    def slope(self, constraint: Constraint, y: Value) -> float:
        """How much a typical entry of a constraint changes over a step of length one."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], constraint.lower.size)
        gradient = self.gradient(constraint.function, y, signs)
        return float(np.linalg.norm(gradient) / np.sqrt(signs.size)) or 1.0

    def clipped(self, y: Value) -> Value:
        return np.clip(y, self.lower, self.upper)

    def projected(self, y: Value, gradient: Value) -> Value:
        """`gradient`, without the entries that push against a bound."""
        blocked = ((y <= self.lower) & (gradient > 0)) | ((y >= self.upper) & (gradient < 0))
        return np.where(blocked, 0.0, gradient)


def _box(bounds: Any, layout: Layout) -> Value:
    """pyadjoint's form: [lower, upper], each a number, a value or None, or one for each control."""
    if isinstance(bounds, optimize.Bounds):
        sides = [np.broadcast_to(side, layout.size) for side in (bounds.lb, bounds.ub)]
    else:
        bounds = (None, None) if bounds is None else bounds
        count = len(bounds) if isinstance(bounds, list | tuple | np.ndarray) else 0
        if count == 2:
            sides = [_side(side, absent, layout) for side, absent in zip(bounds, _ABSENT)]
        elif count == layout.size and all(np.shape(pair) == (2,) for pair in bounds):
            sides = [
                np.array([absent if limit is None else limit for limit in side], float)
                for side, absent in zip(zip(*bounds), _ABSENT)
            ]
        else:
            raise InputError(
                "bounds must be [lower, upper], a scipy.optimize.Bounds, or a pair for each entry."
            )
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
