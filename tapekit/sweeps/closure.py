"""A recorded function that an operation runs inside itself, such as a residual."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from itertools import chain, compress

from tapekit.ir.builder import mask_of, spread
from tapekit.ir.function import Function, memoised
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Mask, Slots, Value, Values
from tapekit.ops.base import Matrix
from tapekit.sweeps.point import Point
from tapekit.sweeps.runner import run_on
from tapekit.sweeps.slivers.search import Search
from tapekit.sweeps.split_abs import with_split_abs
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph, function_of


class Closure(Function):
    """Its inputs are its arguments, and then what it closed over. `arrays.capture` makes one.

    Its `store` holds only its constants, so it serves any number of points at once.
    """

    def __init__(self, store: Store, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        graph = store.graph
        nodes, specs = function_of(graph, range(len(graph.ops))).nodes, graph.specs
        super().__init__(nodes, inputs, outputs, specs, len(specs), {}, graph.has_complex)
        self.store, self.graph = store, graph
        self.guards = tuple(graph.wiring.outputs[node][0] for node in graph.guards)

    def at(self, inputs: Values, output: int = 0) -> Evaluation:
        """One output at a point, with its derivatives there. Guards are not checked."""
        slot = self.outputs[output]
        return Evaluation(self, self.frame_at(inputs, (slot,)), slot)

    def values_at(self, inputs: Values, slots: Slots | None = None) -> list[Value]:
        """All outputs at a point, or these slots, from one run."""
        return self._run(self._computing(self.outputs if slots is None else slots, False), inputs)

    def check_guards(self, inputs: Values) -> None:
        """Raise `BranchError` if the function would take another path at this point."""
        if self.guards:
            self.values_at(inputs, self.guards)

    def frame_at(self, inputs: Values, results: Slots) -> Store:
        """A store with `results`, and all that their derivatives read."""
        function = self._computing(results, True)
        return self.frame_of(inputs, dict(zip(function.outputs, self._run(function, inputs))))

    def frame_of(self, inputs: Values, computed: Mapping[int, Value]) -> Store:
        frame = copy(self.store)
        frame.values, frame.stale = values, _ = list(frame.values), bytearray(frame.stale)
        for slot, value in chain(zip(self.inputs, inputs, strict=True), computed.items()):
            values[slot] = value
        return frame

    def bytes_in(self, frame: Store) -> int:
        """The size of what it has computed there, and keeps."""
        return sum(getattr(frame.values[slot], "nbytes", 0) for slot in self.computed)

    @memoised
    def between(self, active: Mask, outputs: Slots) -> Subgraph:
        """The part that derivatives cross from the `active` inputs."""
        inputs = list(compress(self.inputs, active))
        return with_split_abs(self.store, Subgraph(self.graph, inputs, outputs))

    @memoised
    def has_suspect_guards(self, active: Mask) -> bool:
        """Whether its path may hold only on a sliver of the `active` inputs, at some point."""
        return bool(self.guards) and Search(
            self.between(active, self.outputs), self.guards
        ).has_suspects(self.store)

    @memoised
    def _computing(self, results: Slots, with_kept: bool) -> Function:
        function = pruned(self.replace(outputs=results))
        kept = [slot for slot in sorted(function.computed) if with_kept and self.store.kept[slot]]
        return function.replace(outputs=[*results, *kept])

    def _run(self, function: Function, inputs: Values) -> list[Value]:
        constants = map(self.store.values.__getitem__, function.captured)
        return run_on(self.store, "functional", function, [*inputs, *constants])


class Evaluation:
    """An output's `value`, and all that its derivatives read.

    Its rules are those of an `Opaque`, with an entry in `ts` and `active` for each input.
    """

    def __init__(self, function: Closure, frame: Store, slot: int) -> None:
        self.function, self.frame, self.slot = function, frame, slot
        self.value: Value = frame.values[slot]

    @property
    def nbytes(self) -> int:
        return self.function.bytes_in(self.frame)

    def refuse_slivers(self, guards: Sequence[int] = ()) -> None:
        """Raise if these `guards`, or else any, hold only on a sliver around this point."""
        function = self.function
        if function.guards:
            inputs = [self.frame.values[slot] for slot in function.inputs]
            frame = function.frame_at(inputs, (*function.guards, self.slot))
            whole = function.between((True,) * len(inputs), (self.slot,))
            Search(whole, guards or function.guards).run(frame, partial(Point, frame))

    def tangent(self, ts: Values) -> Value:
        return self.point(mask_of(ts)).tangent(self._seeds(ts))[0]

    def cotangent(self, g: Value, active: Mask) -> list[Value]:
        return spread(self.point(active).gradient({self.slot: g}), active)

    def second_order(self, g: Value, ts: Values, active: Mask, h: Value = None) -> list[Value]:
        """Each of `ts` must be active."""
        seeds = {} if h is None else {self.slot: h}
        return spread(self.point(active).hessian({self.slot: g}, self._seeds(ts), seeds), active)

    def higher_order(self, g: Value, directions: Sequence[Values], active: Mask) -> Value:
        active = tuple(map(any, zip(active, *map(mask_of, directions))))
        weights, seeds = None if g is None else {self.slot: g}, list(map(self._seeds, directions))
        found = self.point(active).derivative(weights, seeds)
        return found[0] if g is None else spread(found, active)

    def jacobian(self, position: int) -> Matrix:
        """The derivative by one input, as a CSR array whose indices may be read-only."""
        from tapekit.sweeps.jacobians.repeated import repeated_jacobian

        point = self.point(tuple(k == position for k in range(len(self.function.inputs))))
        return repeated_jacobian(point)

    def point(self, active: Mask) -> Point:
        return Point(self.frame, self.function.between(active, (self.slot,)))

    def _seeds(self, ts: Values) -> dict[int, Value]:
        return {slot: t for slot, t in zip(self.function.inputs, ts) if t is not None}
