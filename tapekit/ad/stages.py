"""The functions that a back end runs for the derivatives of one function at a point."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tapekit.ad.jvp import along, gradient, linearize
from tapekit.ir.builder import for_keeping
from tapekit.ir.function import Function, Node, memoised
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Slots


@dataclass(frozen=True, eq=False)
class Stage:
    """A function to run, which captures values at the point and what an earlier stage has left.

    That earlier stage is `after`, and its inputs are the first inputs of this one.
    """

    title: str
    function: Function
    results: int
    """How many of its outputs are results. The others are left for later stages."""
    after: Stage | None = None
    is_first: bool = False
    """Whether it leaves values for a later stage."""
    is_used_up: bool = False
    """Whether the later stage consumes those values, so that they serve only once."""


def stage(
    title: str,
    function: Function,
    after: Stage | None = None,
    leaves: Iterable[int] | None = None,
    is_used_up: bool = False,
) -> Stage:
    final = for_keeping(pruned(function.replace(outputs=[*function.outputs, *(leaves or ())])))
    return Stage(title, final, len(function.outputs), after, leaves is not None, is_used_up)


class Stages:
    """The stages for a point at which all values of `function` are known. Arguments are slots."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.known = len(function.nodes)
        """The number of nodes at the start whose values are at hand. The others are computed."""

    def forward(self) -> Stage | None:
        """What has to run before the known values are at hand."""
        return None

    @memoised
    def tangent(self, active: Slots, wanted: Slots) -> Stage:
        linear = linearize(self.function, active, wanted, self._repeats(self.function)).linear
        return stage("TLM", linear, self.forward())

    def whole(self, weighted: Slots, wanted: Slots) -> Function:
        """The function and its gradient."""
        return gradient(self.function, weighted, wanted)

    @memoised
    def gradient(self, weighted: Slots, wanted: Slots) -> Stage:
        whole = self.whole(weighted, wanted)
        return stage("adjoint", whole.replace(whole.nodes[self.known :]), self.forward())

    @memoised
    def hessian(self, weighted: Slots, wanted: Slots, active: Slots, seeded: Slots) -> Stage:
        """The JVP of the gradient. It takes the weights, the directions and the weights' tangents.

        What depends on the weights alone is a stage of its own, whose results are the gradient.
        """
        whole = self.whole(weighted, wanted)
        seeds = [whole.inputs[weighted.index(slot)] for slot in seeded]
        primal, linear = linearize(whole, [*active, *seeds], whole.outputs, self._repeats(whole))
        action = pruned(linear.replace(inputs=whole.inputs + linear.inputs))
        first = primal.replace(primal.nodes[self.known :])
        if all(map(self._repeats(whole), first.nodes)):
            return stage("Hessian", action, self.forward())
        leaves = [slot for slot in action.captured if slot in first.computed]
        return stage("Hessian", action, stage("adjoint", first, self.forward(), leaves))

    @memoised
    def higher(self, weighted: Slots | None, wanted: Slots, active: tuple[Slots, ...]) -> Stage:
        """The derivative along several directions: of the gradient, or else of the `wanted` slots.

        It captures only the function's arguments.
        """
        function = self.function.replace(inputs=(), outputs=wanted)
        base = function if weighted is None else self.whole(weighted, wanted)
        return stage("derivative", along(base, active))

    def _repeats(self, function: Function) -> Callable[[Node], bool]:
        """Which nodes of `function` its tangent computes again."""
        return lambda node: False
