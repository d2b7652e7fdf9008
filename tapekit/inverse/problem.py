"""An optimisation problem in the coordinates and the scale that SciPy's optimisers work in."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.linalg import norm

from tapekit.inverse.metric import Metric, ScaledMetric
from tapekit.ir.types import Value

FEW = 30
"""For so many entries a whole Hessian or Jacobian is cheap."""
UNEVEN = 1e3
"""Scales that differ by more than this factor are taken for different units."""

_ONE = np.ones(1)


class Function(Protocol):
    """Of flat vectors, as a `FlatFunctional` is. Derivatives are at the point of the last call."""

    def point(self) -> Value: ...

    def __call__(self, x: Value) -> Value: ...

    def tangent(self, direction: Value) -> Value: ...

    def gradient(self, weights: Value) -> Value: ...

    def hessian(self, direction: Value, weights: Value) -> Value: ...


class Constraint(NamedTuple):
    """`lower <= function(x) <= upper`, entry by entry."""

    function: Function
    lower: Value
    upper: Value


class Problem:
    """In the coordinates y, the inner product is the Euclidean one.

    `box` holds the lower and the upper bounds. With any that is finite, `metric` is diagonal.
    `spans` are those of the controls, and `varies` marks the entries that `derivative_components`
    does not fix. `precision` is the rounding error of the functional's numbers.
    """

    whitens_prior = False
    """Whether `metric` is the precision of a prior in the objective."""

    def __init__(
        self,
        objective: Function,
        constraints: list[Constraint],
        box: Value,
        start: Value,
        metric: Metric,
        spans: list[slice],
        varies: Value,
        precision: float,
    ) -> None:
        self.objective, self.constraints, self.box = objective, constraints, box
        self.metric, self.spans, self.precision = metric, spans, precision
        self.bounded = bool(np.isfinite(box).any())
        self.lower, self.upper = map(metric.whiten, box) if self.bounded else box
        self.start = metric.whiten(np.clip(start, *box))
        is_whole = varies.all()
        self.varies = (
            np.ones(start.size, bool) if is_whole else metric.whiten_gradient(1.0 * varies) != 0
        )
        self._values: dict[int, tuple[Value, Value]] = {}

    def rescaled(self, factors: Value, start: Value) -> Problem:
        """With its coordinates multiplied by `factors`, and a `start` in the old ones."""
        metric, start = ScaledMetric(self.metric, factors), self.controls(start)
        other = Problem(
            self.objective,
            self.constraints,
            self.box,
            start,
            metric,
            self.spans,
            _ONE,
            self.precision,
        )
        other.varies, other._values = self.varies, self._values
        return other

    def controls(self, y: Value) -> Value:
        return np.clip(self.metric.colour(y), *self.box)

    def value(self, function: Function, y: Value) -> Value:
        """Leaves the tape of `function` at `y`. It replays only if something has moved."""
        x, known = self.controls(y), self._values.get(id(function))
        if known is None or not all(np.array_equal(x, p) for p in (known[0], function.point())):
            self._values.pop(id(function), None)
            known = self._values[id(function)] = x, function(x)
        return known[1]

    def gradient(self, function: Function, y: Value, weights: Value = _ONE) -> Value:
        self.value(function, y)
        return self.metric.whiten_gradient(function.gradient(weights))

    def tangent(self, function: Function, y: Value, direction: Value) -> Value:
        self.value(function, y)
        return function.tangent(self.metric.colour(direction))

    def jacobian(self, function: Any, y: Value) -> Value:
        """Dense, of a function that has the method `jacobian`."""
        self.value(function, y)
        return self.metric.whiten_gradient(function.jacobian().T).T

    def hessian(
        self, function: Function, y: Value, direction: Value, weights: Value = _ONE
    ) -> Value:
        self.value(function, y)
        action = function.hessian(self.metric.colour(np.ravel(direction)), weights)
        return self.metric.whiten_gradient(action)

    def slopes(self, constraint: Constraint, y: Value) -> Value:
        """How much each entry of a constraint changes over a step of length one.

        All get that of a typical entry, unless they are in different units, as pascals and metres.
        """
        function, lower, upper = constraint
        signs = np.random.default_rng(0).choice([-1.0, 1.0], lower.size)
        typical = norm(self.gradient(function, y, signs)) / np.sqrt(lower.size) or 1.0
        if lower.size > 1:
            with suppress(NotImplementedError):  # There may be no tangents.
                # An entry whose slope happens to vanish here has its distance from its limit.
                values = self.value(function, y)
                gaps = np.minimum(abs(values - lower), abs(values - upper))
                gaps = np.where(np.isfinite(gaps), gaps, 0.0) / (norm(y) or 1.0)
                own = np.maximum(self._row_norms(function, lower.size, y), gaps)
                own = np.where(own > 1e-14 * typical, own, typical)
                if own.max() > UNEVEN * own.min():
                    return own
        return np.full(lower.size, typical)

    def _row_norms(self, function: Function, rows: int, y: Value) -> Value:
        if min(rows, y.size) <= FEW:
            return norm(self.jacobian(function, y), axis=1)
        directions = np.random.default_rng(0).standard_normal((4, y.size))
        return norm([self.tangent(function, y, each) for each in directions], axis=0) / 2

    def clipped(self, y: Value) -> Value:
        return np.clip(y, self.lower, self.upper)

    def projected(self, y: Value, gradient: Value) -> Value:
        """`gradient`, without the entries that push against a bound."""
        blocked = ((y <= self.lower) & (gradient > 0)) | ((y >= self.upper) & (gradient < 0))
        return np.where(blocked, 0.0, gradient)
