"""One Runge-Kutta step, with its derivatives. Arrays over stages have that axis first."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapekit.ir.types import Mask, Value, Values
from tapekit.ode.methods import Method
from tapekit.ode.right_side import Shares, Stage
from tapekit.ode.schedule import Stretch


def mix(weights: Value, rows: Value) -> Value:
    """`weights @ rows`, whatever the shape of a row."""
    if rows.ndim == 2:
        return weights @ rows
    return np.tensordot(weights, rows, 1)


class Pushed(NamedTuple):
    ends: Value
    """The tangents of the outputs inside the step, and then of its end."""
    points: Values
    """Of each stage's state."""
    slopes: Value
    """Of each stage's `f`, times the step size."""


class Pulled(NamedTuple):
    weights: Values
    """The adjoint of each stage's `f`."""
    parts: Value
    """What each stage hands to the state at the step's start."""
    shares: Shares
    """Of each parameter, by stage."""


def by_parameter(stages: Sequence[Shares]) -> Shares:
    some = {i: share for shares in stages for i, share in shares.items()}
    return {i: np.array([s[i] if i in s else 0 * like for s in stages]) for i, like in some.items()}


class Bend(NamedTuple):
    """The first-order derivatives that a second-order adjoint reads."""

    weights: Values
    points: Values
    ts: Values
    seed: Value
    """The adjoint of the step's end."""


class Step(ABC):
    """From `y`, by `h`. `rows` weights its stages: for each output inside it, and for its end."""

    stages: list[Stage]

    def __init__(self, method: Method, h: float, y: Value, rows: Value) -> None:
        self.method, self.h, self.y, self.rows = method, h, y, rows

    @abstractmethod
    def end(self) -> Value: ...

    @abstractmethod
    def push(self, dy: Value, ts: Values) -> Pushed: ...

    @abstractmethod
    def pull(self, seeds: Value, active: Mask, bend: Bend | None = None) -> Pulled:
        """`seeds` are the adjoints of the last of `rows`. With `bend` they are of second order."""

    def integrands(self, seeds: Value, active: Mask, bend: Bend | None) -> Pulled:
        """What each stage with a weight hands on from a seed of its own, without the others."""
        parts, shares = np.zeros_like(seeds), [Shares()] * len(seeds)
        for i in np.flatnonzero(self.method.b).tolist():
            if bend is None:
                parts[i], shares[i] = self.stages[i].pull(self.h * seeds[i], active)
            else:
                first = self.h * bend.seed, bend.points[i], bend.ts
                parts[i], shares[i] = self.stages[i].curvature(*first, active, self.h * seeds[i])
        return Pulled([], parts, by_parameter(shares))

    def smoothed(self, x: Value, transposed: bool) -> Value:
        """`x` without what this step damps, as the equation does, but does not resolve."""
        return x


class ExplicitStep(Step):
    """`known` has those of its first stages that need not be computed."""

    def __init__(
        self, method: Method, f: Stretch, t: float, h: float, y: Value, rows: Value, known: Values
    ) -> None:
        super().__init__(method, h, y, rows)
        count = rows.shape[1]
        self.a, self.stages = h * method.a[:count, :count], list(known[:count])
        if len(known) < count:
            self.slopes = slopes = np.empty((count, len(y)), y.dtype)
            for i in range(count):
                if i >= len(known):
                    point = y + self.a[i, :i] @ slopes[:i] if i else y
                    self.stages.append(f.at(t + method.c[i] * h, point))
                slopes[i] = self.stages[i].value

    @cached_property
    def slopes(self) -> Value:
        return np.array([stage.value for stage in self.stages])

    def end(self) -> Value:
        return self.y + self.h * self.rows[-1] @ self.slopes

    def push(self, dy: Value, ts: Values) -> Pushed:
        slopes, points = np.empty((len(self.stages), *dy.shape), dy.dtype), []
        for i, stage in enumerate(self.stages):
            points.append(dy + mix(self.method.a[i, :i], slopes[:i]) if i else dy)
            np.multiply(stage.push(points[i], ts), self.h, out=slopes[i])
        return Pushed(dy + mix(self.rows, slopes), points, slopes)

    def pull(self, seeds: Value, active: Mask, bend: Bend | None = None) -> Pulled:
        count = len(self.stages) if len(seeds) > 1 else len(self.method.b)
        # With the seeds below the stages' parts, each stage's adjoint is one product.
        known = np.empty((count + len(seeds), *seeds.shape[1:]), seeds.dtype)
        known[count:] = seeds
        table = np.concatenate([self.a[:count], self.h * self.rows[-len(seeds) :]]).T.copy()
        weights: list[Value] = [None] * count
        shares: list[Shares] = [{}] * count
        for i in reversed(range(count)):
            stage, weights[i] = self.stages[i], mix(table[i, i + 1 :], known[i + 1 :])
            if bend is None:
                known[i], shares[i] = stage.pull(weights[i], active)
            else:
                first = bend.weights[i], bend.points[i], bend.ts
                known[i], shares[i] = stage.curvature(*first, active, weights[i])
        return Pulled(weights, known[:count], by_parameter(shares))
