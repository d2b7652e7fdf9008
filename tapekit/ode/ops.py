"""The two nodes of an integration: one runs it, and one carries the derivatives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from weakref import ref

import numpy as np

from tapekit.ir.types import Mask, Value, Values
from tapekit.ode.right_side import Branch, RightSide
from tapekit.ode.steps import Jet
from tapekit.ode.sweeps import Sweep
from tapekit.ode.trajectory import Problem, Trajectory
from tapekit.ops.base import Discrete, batch_of
from tapekit.ops.opaque import Opaque
from tapekit.sweeps.store import Store


def most_states(store: Store | None, y: Value) -> int | None:
    """How many states like `y` the checkpointing of `store` lets a trajectory keep."""
    checkpointing = None if store is None else store.checkpointing
    return None if checkpointing is None else checkpointing.inner_snapshots(y.nbytes)


class Integrate(Discrete):
    """The `Trajectory` from a first state and the parameters, within the memory of `store`."""

    name = "integrate"
    has_own_steps = True

    def __init__(self, problem: Problem, branches: list[Branch], store: Store) -> None:
        self.problem, self.branches, self._store = problem, branches, ref(store)
        self.inner = branches[0].function.graph

    def apply(self, *xs: Value) -> Value:
        f = RightSide(self.branches, xs[1:])
        return Trajectory(self.problem, f, xs[0], most_states(self._store(), xs[0]))


class Solution(Opaque):
    """A trajectory's outputs, as a function of the first state and the parameters after it."""

    name = "solution"

    def apply(self, *xs: Value) -> Value:
        return xs[0].outputs

    def reads(self, active: Mask) -> Iterable[int]:
        return (0,)

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        return self.higher_order(None, [ts], y, xs, ())

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        return _cotangents(xs[0], g, None, [], active)

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        return _cotangents(xs[0], g, h, [ts], active)

    def higher_order(
        self, g: Value, directions: Sequence[Values], y: Value, xs: Values, active: Mask
    ) -> Value:
        if g is not None:
            return _cotangents(xs[0], g, None, directions, active)
        return Sweep(xs[0], [ts[2:] for ts in directions]).tangent(_first_jet(xs[0], directions))


def _cotangents(
    trajectory: Trajectory, g: Value, h: Value, directions: Sequence[Values], active: Mask
) -> Values:
    """The derivative of the VJP of `g` along the directions, plus the VJP of `h`."""
    first, dtype = _first_jet(trajectory, directions), trajectory.outputs.dtype
    rest = np.zeros((), dtype) if h is None else h.astype(dtype)
    seeds = [np.broadcast_to(rest, dy.shape[:-1] + g.shape) for dy in first[1:]]
    sweep = Sweep(trajectory, [ts[2:] for ts in directions], active[2:])
    of_state, of_parameters = sweep.cotangent(first, [g.astype(dtype, copy=False), *seeds])
    return [None, of_state, *map(of_parameters.get, range(len(active) - 2))]


def _first_jet(trajectory: Trajectory, directions: Sequence[Values]) -> Jet:
    jet = [trajectory.snapshots.states.get(0)]
    for ts in directions:
        dy = _first_tangent(trajectory, ts)
        jet += [dy, *[np.zeros_like(dy)] * (len(jet) - 1)]
    return jet


def _first_tangent(trajectory: Trajectory, ts: Values) -> Value:
    outputs = trajectory.outputs
    if ts[1] is not None:
        return ts[1].astype(outputs.dtype, copy=False)
    pairs = zip(ts[2:], trajectory.f.parameters)
    batch = next(batch_of(t, parameter.shape) for t, parameter in pairs if t is not None)
    return np.zeros(batch + outputs.shape[1:], outputs.dtype)


SOLUTION = Solution()
