"""The integral of a recorded function of one variable, as an operation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, pairwise
from typing import Any

import numpy as np
from scipy.integrate import quad

from tapekit.errors import BranchError, SolveError, UnsupportedError
from tapekit.ir.builder import mask_of, spread
from tapekit.ir.types import Mask, Value, Values
from tapekit.ops.base import batch_of
from tapekit.ops.unbatched import Unbatched
from tapekit.scipy._gauss import Gauss
from tapekit.sweeps.closure import Closure

Path = tuple[Closure, slice]
"""A recording of one way through the integrand, and where its parameters are among all."""

_FAR = 100.0
"""Further out on an infinite range, an overflow is taken for a tail that has died away."""
_NUDGE = 1e-6


class Integral(Unbatched):
    """From the first of `ends` to the last. `record(t)` records a new path, until it is None.

    The value is QUADPACK's. A derivative is the integral of the integrand's derivative.
    """

    name = "quad"

    def __init__(
        self, record: Callable[[float], Path], ends: Sequence[float], options: dict[str, Any]
    ) -> None:
        self.record: Any = record
        self.ends, self.options = ends, options
        self.paths: list[Path] = []

    def path_at(self, xs: Values, t: float) -> int:
        refusal = None
        for k, (function, own) in enumerate(self.paths):
            try:
                function.check_guards([np.float64(t), *xs[own]])
            except BranchError as error:
                refusal = error
            else:
                return k
        if self.record is None and refusal is not None:
            raise refusal
        self.paths.append(self.record(t))
        return len(self.paths) - 1

    def integrand(self, xs: Values, t: float) -> Value:
        function, own = self.paths[self.path_at(xs, t)]
        return function.values_at([np.float64(t), *xs[own]])[0]

    def quad(self, xs: Values, full_output: Any = 0) -> Any:
        (first, *points, last), function = self.ends, partial(self.integrand, xs)
        return quad(function, first, last, (), full_output, points=points or None, **self.options)

    def apply(self, *xs: Value) -> Value:
        return np.float64(self.quad(xs)[0])

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        return self.higher_order(None, [ts], y, xs, ())  # One gradient serves a batch.

    def higher_order(
        self, g: Value, directions: Sequence[Values], y: Value, xs: Values, active: Mask
    ) -> Value:
        masks = [*map(mask_of, directions), *([] if g is None else [active])]
        along = directions[:-1] if g is None else directions
        gradient = _Gradient(self, xs, along, tuple(map(any, zip(*masks)))).integrated(y)
        if g is None:
            return _paired(gradient, directions[-1])
        return [None if part is None else g * part for part in gradient]


def _paired(gradient: Values, ts: Values) -> Value:
    pairs = [(g, t) for g, t in zip(gradient, ts) if g is not None and t is not None]
    terms = [(g * t).real.reshape((*batch_of(t, np.shape(g)), -1)).sum(-1) for g, t in pairs]
    return sum(terms, np.float64(0))


class _Gradient:
    """The integrand's gradient by the `active` parameters, differentiated along `directions`."""

    def __init__(self, op: Integral, xs: Values, directions: Sequence[Values], active: Mask):
        self.op, self.xs, self.directions, self.active = op, xs, directions, active
        self.varying = list(compress(xs, active))
        self.scales = [abs(x).max(initial=0) or 1.0 for x in self.varying]
        """They give all entries the units of the value."""
        self.visits: dict[int, list[float]] = defaultdict(list)

    def sample(self, xs: Values, t: float) -> Value:
        """The value, its derivatives along ever more directions, and then the gradient."""
        function, own = self.op.paths[k := self.op.path_at(xs, t)]
        self.visits[k].append(t)
        at, wanted = function.at([np.float64(t), *xs[own]]), (False, *self.active[own])
        seeds, lower = [[None, *ts[own]] for ts in self.directions], [at.value]
        for order in range(len(seeds) + 1):
            parts: list[Value] = [None] * len(xs)
            if any(wanted) and all(any(mask_of(ts)) for ts in seeds[:order]):
                rule: Any = (at.cotangent, at.second_order, at.higher_order)[min(order, 2)]
                given = seeds[:order] if order < 2 else [seeds[:order]]
                parts[own] = rule(np.float64(1), *given, wanted)[1:]
            lower += [_paired(parts, ts) for ts in self.directions[order : order + 1]]
        entries = [
            np.zeros(x.size) if part is None else scale * np.ravel(part)
            for part, x, scale in zip(compress(parts, self.active), self.varying, self.scales)
        ]
        vector = np.concatenate([lower, *entries])
        return np.zeros(len(vector)) if abs(t) > _FAR and not np.isfinite(vector).all() else vector

    def integrated(self, y: Value) -> Values:
        count = len(self.directions) + 1
        with np.errstate(all="ignore"):
            sample = partial(self.sample, self.xs)
            rules = [Gauss(sample, *piece) for piece in pairwise(self.op.ends)]
            self._refuse_slivers()
            for rule in rules:
                for jump in rule.jumps(count):
                    self._refuse_if_moving(*jump)
        total, size, error = np.sum([(r.integral, r.size, r.error) for r in rules], 0)
        # QUADPACK may have found a narrow peak that these samples have missed, or the reverse.
        slack = 1e-3 * size[0].real + 10 * self.op.options["epsabs"]
        has_converged = np.all(error.real <= 1e-5 * size.real) and abs(total[0] - y) <= slack
        if np.isfinite(y) and not (has_converged and np.isfinite(size).all()):
            raise SolveError(
                "The integral of this derivative of quad's function does not converge. If the "
                "function has a narrow peak or a kink, give that place in points=, where it may be "
                "taped. Remove a singularity that moves by a change of variable."
            )
        parts = np.split(total[count:], np.cumsum([x.size for x in self.varying])[:-1])
        found = [
            (part if x.dtype.kind == "c" else part.real).reshape(x.shape)[()] / scale
            for part, x, scale in zip(parts, self.varying, self.scales)
        ]
        return spread(found, self.active)

    def _refuse_slivers(self) -> None:
        """A path that is taken at single places, as for `x == 0`, adds nothing to the integral."""
        for k, places in self.visits.items():
            function, own = self.op.paths[k]
            if function.guards and len(places) > 3:
                function.at([np.float64(places[2]), *self.xs[own]]).refuse_slivers()

    def _refuse_if_moving(self, left: float, right: float, entry: int) -> None:
        """A jump that moves adds a term to the next derivative, which no integrand holds."""
        draw = np.random.default_rng(0).uniform
        steps = [_NUDGE * s * draw(0.5, 1, x.shape) for x, s in zip(self.varying, self.scales)]
        pairs = zip(self.xs, spread(steps, self.active))
        nudged = [x if step is None else x + step for x, step in pairs]
        here, there = (
            self.sample(xs, right)[entry] - self.sample(xs, left)[entry] for xs in (self.xs, nudged)
        )
        if abs(there) < abs(here) / 2:
            what = "a kink, so this order of derivative" if entry else "a jump, so the derivative"
            raise UnsupportedError(
                f"At a place that moves with the controls or against the limits, quad's function "
                f"has {what} would lack a term. Give that place in points=, where it may be taped, "
                f"or split the range there."
            )
