"""The recorded right-hand side `f(t, y, parameters)`, with a recording for each of its branches."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

import numpy as np

from tapekit.ad.jvp import gradient, jvp
from tapekit.ad.masking import has_nan
from tapekit.backends.interpreter import Executable
from tapekit.errors import BranchError, UnsupportedError
from tapekit.ir.builder import mask_of, present, spread
from tapekit.ir.function import Function, memoised, take_origin
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Mask, Value, Values
from tapekit.ops.base import Matrix
from tapekit.sweeps.closure import Closure, Evaluation
from tapekit.sweeps.replay import locate_in

_MOST_PATHS = 32


class Branch(NamedTuple):
    function: Closure
    parameters: slice
    """Which of all parameters are its own."""


class Stage:
    """One branch of `f` at one point. Tangents and masks have an entry for each of its inputs.

    It runs the bare functions, at a fraction of the cost of an `Evaluation`. That takes over at a
    NaN, at a tie, and to word an error.
    """

    __slots__ = ("function", "inputs", "own", "value", "values")

    def __init__(self, branch: Branch, inputs: Values) -> None:
        (self.function, self.own), self.inputs = branch, inputs
        try:
            found = _primal(self.function)[1](list(inputs))
        except Exception as error:
            locate_in(self.function.graph, error, take_origin(error), "functional")
            raise
        self.value, self.values = found[0], [*inputs, *found]

    @property
    def evaluation(self) -> Evaluation:
        return self.function.at(self.inputs)

    @property
    def nbytes(self) -> int:
        """The size of its state, and of what it computed and keeps."""
        kept = {id(value): value for value in (self.inputs[1], *self.values[len(self.inputs) :])}
        return sum(getattr(value, "nbytes", 0) for value in kept.values())

    def jvp(self, ts: Values) -> Value:
        found = self._bare(present(ts), None, mask_of(ts), False)
        return self.evaluation.tangent(ts) if found is None else found[0]

    def vjp(self, g: Value, active: Mask) -> Values:
        found = self._bare([g], active, None, False)
        return self.evaluation.cotangent(g, active) if found is None else spread(found, active)

    def second_order(self, g: Value, ts: Values, active: Mask, h: Value) -> Values:
        """The derivative of `vjp(g)` along `ts`, plus `vjp(h)`."""
        found = self._bare(present([g, *ts, h]), active, mask_of(ts), h is not None)
        if found is None:
            return self.evaluation.second_order(g, ts, active, h)
        return spread(found, active)

    def _bare(
        self, seeds: list[Value], wanted: Mask | None, moving: Mask | None, has_h: bool
    ) -> Values | None:
        run, reads = _derivative(self.function, wanted, moving, has_h)
        try:
            found = run(seeds + [self.values[k] for k in reads])
        except Exception:
            return None
        return None if has_nan(found) else found

    def times_jacobian(self, x: Value, transposed: bool = False) -> Value:
        """That by the state."""
        ts = [None, x, *[None] * (len(self.inputs) - 2)]
        product = self.vjp(x, mask_of(ts))[1] if transposed else self.jvp(ts)
        return np.zeros_like(x) if product is None else product

    def jacobian(self) -> Matrix:
        """For a solver's iteration, which an infinite slope at one point must not end."""
        matrix = self.evaluation.jacobian(1).copy()
        matrix.data[~np.isfinite(matrix.data)] = 0
        return matrix


def _with_constants(function: Function, closure: Closure) -> Function:
    given = set(closure.inputs) | closure.computed
    constants = {s: closure.store.values[s] for s in function.captured if s not in given}
    bound = function.replace()
    bound.constants = {**function.constants, **constants}
    return bound


@memoised
def _primal(closure: Closure) -> tuple[dict[int, int], Executable]:
    """It gives the slope and what its derivatives read. With the place of each in a `Stage`."""
    function = pruned(closure)
    kept = [slot for slot in sorted(function.computed) if closure.store.kept[slot]]
    function = _with_constants(function.replace(outputs=[*closure.outputs, *kept]), closure)
    places = {slot: k for k, slot in enumerate(function.inputs + function.outputs)}
    return places, Executable(function)


@memoised
def _derivative(
    closure: Closure, wanted: Mask | None, moving: Mask | None, has_h: bool
) -> tuple[Executable, list[int]]:
    """The JVP, the VJP, or the JVP of that. With the places of the values that follow the seeds."""
    function: Function = closure.between(wanted or moving or (), closure.outputs)
    places, function = _primal(closure)[0], function.replace(inputs=())
    if wanted is not None:
        function = gradient(function, closure.outputs, list(compress(closure.inputs, wanted)))
    if moving is not None:
        function = jvp(function, [*compress(closure.inputs, moving), *function.inputs * has_h])
    nodes = [node for node in function.nodes if not places.keys() >= set(node.outputs)]
    function = _with_constants(pruned(function.replace(nodes)), closure)
    return Executable(function), [places[slot] for slot in function.captured]


class RightSide:
    """`f` for given parameters. `discover`, while recording, adds the branch of a point."""

    def __init__(
        self,
        branches: list[Branch],
        parameters: Values,
        discover: Callable[[float, Value], None] | None = None,
    ) -> None:
        self.branches, self.parameters, self.discover = branches, parameters, discover
        self.new_paths = len(branches)
        """How many were recorded since the last switch in time."""
        self._last = 0

    def at(self, t: float, y: Value) -> Stage:
        time, branch = np.float64(t), self.branches[self._last]
        if branch.function.guards:
            branch = self.branches[self.branch_at(time, y)]
        inputs = [time, y, *self.parameters[branch.parameters]]
        if self.discover is None:
            return Stage(branch, inputs)
        with branch.function.store.sweeping():  # A user's primitive must record nothing.
            return Stage(branch, inputs)

    def branch_at(self, t: float, y: Value) -> int:
        self._last = self._branch_of(np.float64(t), y)
        return self._last

    def _branch_of(self, time: Value, y: Value) -> int:
        count = len(self.branches)
        # Neighbours first: those of a table in time were recorded in order.
        # To record a path again costs less than to try every entry of a long table.
        for i in range(count if self.discover is None else min(count, 2 * _MOST_PATHS)):
            index = (self._last + ((i + 1) // 2 if i % 2 else -i // 2)) % count
            function, own = self.branches[index]
            with suppress(BranchError):
                function.check_guards([time, y, *self.parameters[own]])
                return index
        if self.discover is None:
            function, own = self.branches[self._last]
            function.check_guards([time, y, *self.parameters[own]])
        elif self.new_paths == _MOST_PATHS:
            raise UnsupportedError(
                f"The state leads the right-hand side on over {_MOST_PATHS} paths through its "
                f"branches, masks and integers. Use np.where, and np.interp for a table."
            )
        else:
            self.new_paths += 1
            self.discover(float(time), y)
        return count
