"""The two nodes of an integration: one runs it, and one carries the derivatives."""

from __future__ import annotations

from collections.abc import Iterable
from weakref import ref

import numpy as np

from tapekit.ir.types import Mask, Value, Values
from tapekit.ode.right_side import Branch, RightSide, Shares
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
        return Sweep(xs[0], ts[2:]).tangent(_first_tangent(xs[0], ts))

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        g = g.astype(xs[0].outputs.dtype, copy=False)
        return _by_operand(*Sweep(xs[0], (), active[2:]).adjoint(g), active)

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        dtype, sweep = xs[0].outputs.dtype, Sweep(xs[0], ts[2:], active[2:])
        first = _first_tangent(xs[0], ts)
        h = np.zeros((), dtype) if h is None else h.astype(dtype)
        h = np.broadcast_to(h, first.shape[:-1] + g.shape)
        return _by_operand(*sweep.second_order(g.astype(dtype), h, first), active)


def _first_tangent(trajectory: Trajectory, ts: Values) -> Value:
    outputs = trajectory.outputs
    if ts[1] is not None:
        return ts[1].astype(outputs.dtype, copy=False)
    pairs = zip(ts[2:], trajectory.f.parameters)
    batch = next(batch_of(t, parameter.shape) for t, parameter in pairs if t is not None)
    return np.zeros(batch + outputs.shape[1:], outputs.dtype)


def _by_operand(of_state: Value, shares: Shares, active: Mask) -> Values:
    return [None, of_state, *map(shares.get, range(len(active) - 2))]


SOLUTION = Solution()
