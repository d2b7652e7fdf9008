"""A recorded function that an operation runs inside itself, such as a residual."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy

from tapekit.graph.wiring import LEAF
from tapekit.ops.base import Active, Matrix, Value, Values, spread
from tapekit.sweeps.jacobians.repeated import RepeatedJacobian
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.replay import Program
from tapekit.sweeps.runner import Runner
from tapekit.sweeps.slivers.search import Search
from tapekit.sweeps.split_abs import with_split_abs
from tapekit.sweeps.store import Store


class RecordedFunction:
    """Its inputs are its arguments, and then what it closed over. `arrays.capture` makes one.

    It holds no value that depends on the inputs, so it serves any number of points at once.
    """

    def __init__(self, store: Store, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self.store, self.graph = store, store.graph
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        wiring = self.graph.wiring
        self.guards = tuple(wiring.outputs[node][0] for node in self.graph.guards)

    def at(self, inputs: Values, output: int = 0) -> Evaluation:
        """One output at a point, with its derivatives there. Guards are not checked."""
        slot = self.outputs[output]
        return Evaluation(self, self._run(inputs, (slot,)), slot)

    def values_at(self, inputs: Values) -> list[Value]:
        """All outputs at a point, from one run."""
        values = self._run(inputs, self.outputs).values
        return [values[slot] for slot in self.outputs]

    def check_guards(self, inputs: Values) -> None:
        """Raise `BranchError` if the function would take another path at this point."""
        if self.guards:
            self._run(inputs, self.guards)

    def plan(self, active: Active, output: int) -> Plan:
        """The derivatives of the slot `output` by the `active` inputs."""
        slots = [slot for slot, wanted in zip(self.inputs, active) if wanted]
        return self.store.planned(
            (Plan, active, output),
            lambda: with_split_abs(self.store, Plan(self.graph, slots, [output])),
        )

    def _run(self, inputs: Values, results: tuple[int, ...]) -> Store:
        store = self.store
        program = store.planned(
            (Program, results), lambda: Program(store, self.graph.wiring.upstream(results), results)
        )
        frame = copy(store)
        frame.values, frame.stale = list(store.values), bytearray(store.stale)
        for slot, value in zip(self.inputs, inputs, strict=True):
            frame.values[slot] = value
        program.run(frame)
        return frame


class Evaluation:
    """An output's `value`, and all that its derivatives read.

    The rules are those of an `Op`, with one entry in `ts` and `active` for each input.
    """

    def __init__(self, function: RecordedFunction, frame: Store, slot: int) -> None:
        self.function, self.frame, self.slot = function, frame, slot
        self.value: Value = frame.values[slot]

    @property
    def nbytes(self) -> int:
        """The size of what it computed and keeps."""
        pairs = zip(self.frame.values, self.function.graph.wiring.producer)
        return sum(getattr(value, "nbytes", 0) for value, producer in pairs if producer != LEAF)

    def refuse_slivers(self) -> None:
        """Raise if the recorded path holds only on a sliver around this point."""
        function, frame = self.function, self.frame
        if function.guards:
            plan = function.plan((True,) * len(function.inputs), self.slot)
            frame = function._run(
                [frame.values[s] for s in function.inputs], (*function.guards, self.slot)
            )
            Search(plan, function.guards).run(frame, lambda watched: Runner(frame, watched))

    def push(self, ts: Values) -> Value:
        return self._runner(tuple(t is not None for t in ts)).tangent(self._seeds(ts))[0]

    def pull(self, g: Value, active: Active) -> list[Value]:
        return spread(self._runner(active).gradient({self.slot: g}), active)

    def curvature(self, g: Value, ts: Values, active: Active, h: Value = None) -> list[Value]:
        """The derivative of `pull(g)` along `ts`, plus `pull(h)`. Each of `ts` must be active."""
        seeds = {} if h is None else {self.slot: h}
        return spread(self._runner(active).hessian({self.slot: g}, self._seeds(ts), seeds), active)

    def jacobian(self, position: int) -> Matrix:
        """The derivative by one input, as a CSR array whose indices may be read-only."""
        runner = self._runner(tuple(i == position for i in range(len(self.function.inputs))))
        return runner.plan.steps(RepeatedJacobian, lambda: RepeatedJacobian(runner.plan)).at(runner)

    def _runner(self, active: Active) -> Runner:
        return Runner(self.frame, self.function.plan(active, self.slot))

    def _seeds(self, ts: Values) -> dict[int, Value]:
        return {slot: t for slot, t in zip(self.function.inputs, ts) if t is not None}
