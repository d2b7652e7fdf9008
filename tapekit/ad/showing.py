"""A stage that hands each result to a callback as it arises, and so need not hold them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from tapekit.ad.masking import unmarked
from tapekit.ad.stages import Stage
from tapekit.ir.function import ZERO, Node
from tapekit.ir.op import Op
from tapekit.ir.types import Slots, Value

See = Callable[[Sequence[int], Value], None]
"""Gets the names of some results that are one array, and that array, which it must not keep."""


def shown(stage: Stage, names: Slots, kept: int, see: See) -> Stage:
    """`stage`, calling `see` on each result, by its name in `names`.

    It returns the first `kept`.
    """
    function, waiting = stage.function, defaultdict[int, list[int]](list)
    for name, slot in zip(names, function.outputs):
        if slot != ZERO:
            waiting[slot].append(name)

    def show(slots: Sequence[int]) -> list[Node]:
        ready = tuple([slot for slot in slots if slot in waiting])
        op = _Show([waiting.pop(slot) for slot in ready], see)
        return [Node(op, ready, (), None)] if ready else []

    nodes = show([slot for slot in waiting if slot not in function.computed])
    for node in function.nodes:
        nodes += [node, *show(node.outputs)]
    outputs = function.outputs[:kept] + function.outputs[stage.results :]
    return replace(stage, function=function.replace(nodes, outputs=outputs), results=kept)


class _Show(Op):
    name = "show"
    is_multiple = has_effect = True

    def __init__(self, names: list[list[int]], see: See) -> None:
        self.names, self.see = names, see

    def apply(self, *xs: Value) -> Value:
        # A call gives one array for all the terms of a sum.
        same: dict[int, tuple[list[int], Value]] = {}
        for names, x in zip(self.names, xs):
            same.setdefault(id(x), ([], x))[0].extend(names)
        for names, x in same.values():
            self.see(names, unmarked(x))
        return ()
