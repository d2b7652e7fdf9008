"""A gradient in bounded memory: the same nodes, with time steps repeated as a schedule says.

A snapshot is a value that stays alive, so the result is a function like any other. Its JVP holds
tangents beside the snapshots, and a back end needs to know nothing of schedules.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from checkpoint_schedules import Forward, Move, Reverse, StorageType

from tapekit.ad.disk import FROM_DISK, ToDisk
from tapekit.ad.jvp import gradient
from tapekit.ad.schedules import Actions
from tapekit.ad.stages import Stage, Stages, stage
from tapekit.errors import CheckpointError
from tapekit.ir.builder import Builder, Var
from tapekit.ir.function import Function, Node, first_origin, memoised
from tapekit.ir.op import Op
from tapekit.ir.types import Slots

SET_UP = -1
"""The step of the nodes that run once at each point, such as a factorisation for all steps."""

Known = dict[int, int]
"""Maps slots of the old function to the slots that hold their values in the new one."""


class Steps(NamedTuple):
    """How a function is divided into time steps. Its nodes are in the order of their steps."""

    length: int
    of: Callable[[int], int]
    """The step of a recorded node."""
    lasting: Container[int]
    """The values that pass between steps, and stay alive throughout."""
    end: Callable[[int, bool], Op | None]
    """The operation to run after a step, given its number and whether this is the reverse pass."""


class CheckpointedStages(Stages):
    """Stages for a point at which only the values of the set-up are known.

    `actions(lanes)` gives the schedule for snapshots that hold `lanes` arrays for each value: one
    for a gradient, and two for a Hessian action.
    """

    def __init__(self, function: Function, steps: Steps, actions: Callable[[int], Actions]) -> None:
        super().__init__(function)
        self.steps, self.actions = steps, actions
        self.known = len(_by_step(function.nodes, steps)[SET_UP])

    def _scheduled(self, weighted: Slots, wanted: Slots, lanes: int) -> _Scheduled:
        whole, count = gradient(self.function, weighted, wanted), len(self.function.nodes)
        return _Scheduled(whole, count, self.function.outputs, self.steps, self.actions(lanes))

    def whole(self, weighted: Slots, wanted: Slots) -> Function:
        return self._scheduled(weighted, wanted, 2).whole()

    def replay(self, weighted: Slots, wanted: Slots) -> Stage:
        """The stage that computes the outputs, and leaves the snapshots for this gradient."""
        return self._passes(weighted, wanted)[0]

    def gradient(self, weighted: Slots, wanted: Slots) -> Stage:
        back = self._passes(weighted, wanted)[1]
        if isinstance(back, str):
            raise CheckpointError(back)
        return back

    @memoised
    def _passes(self, weighted: Slots, wanted: Slots) -> tuple[Stage, Stage | str]:
        """The forward stage, and the reverse stage or else the reason why there is none."""
        scheduled = self._scheduled(weighted, wanted, 1)
        forward = scheduled.forward(self.known)
        try:
            back = stage("adjoint", scheduled.backward())
        except CheckpointError as error:
            return stage("functional", forward, None, (), is_used_up=True), str(error)
        leaves = [slot for slot in back.function.captured if slot in forward.computed]
        first = stage("functional", forward, None, leaves, is_used_up=True)
        return first, replace(back, after=first)

    def _repeats(self, function: Function) -> Callable[[Node], bool]:
        set_up = set(map(id, function.nodes[: self.known]))
        return lambda node: id(node) not in set_up


def _by_step(nodes: Iterable[Node], steps: Steps) -> dict[int, list[Node]]:
    found, step = defaultdict(list), steps.length - 1
    for node in nodes:
        origin = first_origin(node.origin)
        step = step if origin is None else steps.of(origin)
        found[step].append(node)
    return found


class _Scheduled:
    """Carries out a schedule's actions on slots, and so writes the checkpointed function.

    `whole` is the gradient without checkpointing. Its first `count` nodes are the forward pass.
    """

    def __init__(
        self, whole: Function, count: int, outputs: Slots, steps: Steps, actions: Actions
    ) -> None:
        self.steps, self.name, self._has_way_back = steps, actions.name, bool(actions.backward)
        self._builder, self._whole, self._outputs = Builder(whole), whole, outputs
        self._ahead = _by_step(whole.nodes[:count], steps)
        self._back = _by_step(whole.nodes[count:], steps)
        self._made_in = {
            slot: step
            for step, nodes in self._ahead.items()
            for node in nodes
            for slot in node.outputs
            if step != SET_UP and slot not in steps.lasting
        }
        self._last_read = {
            s: step for step in range(steps.length) for s in self._read(self._ahead[step])
        }
        self._live: Known = {}
        self._held: dict[tuple[bool, int, Any], Known] = {}
        """The snapshots, by whether they hold what the reverse pass reads, their step and
        storage."""
        self._has_run: set[int] = set()
        self._to_disk = ToDisk()
        self._builder.nodes += self._ahead[SET_UP]
        for action in actions.forward:
            self._do(action)
        self._first_back = len(self._builder.nodes)
        for action in actions.backward:
            self._do(action)
        self._builder.nodes += self._back[SET_UP]

    def _function(self, start: int, stop: int | None, inputs: Slots, outputs: Slots) -> Function:
        if stop is None and not self._has_way_back:
            raise CheckpointError(
                f"A {self.name} has no pass back. Enable checkpointing with another."
            )
        return self._builder.finish(()).replace(self._builder.nodes[start:stop], inputs, outputs)

    def forward(self, start: int) -> Function:
        return self._function(start, self._first_back, (), self._outputs)

    def backward(self) -> Function:
        return self._function(self._first_back, None, self._whole.inputs, self._whole.outputs)

    def whole(self) -> Function:
        return self._function(0, None, self._whole.inputs, self._whole.outputs)

    def _read(self, nodes: Iterable[Node]) -> list[int]:
        return [slot for node in nodes for slot in node.inputs if slot in self._made_in]

    def _do(self, action: Any) -> None:
        if isinstance(action, Forward):
            if action.write_ics:
                self._put(False, action.n0, action.storage, self._live)
            for step in action:
                known = self._advance(step)
                if action.write_adj_deps:
                    needs = {slot: known[slot] for slot in self._read(self._back[step])}
                    self._put(True, step, action.storage, needs)
        elif isinstance(action, Reverse):
            for step in action:
                self._copy(self._back[step], self._held.pop((True, step, StorageType.WORK)), False)
                self._end(step, True)
        else:
            for is_for_back in (False, True):
                if (key := (is_for_back, action.n, action.from_storage)) in self._held:
                    known = self._held.pop(key) if isinstance(action, Move) else self._held[key]
                    if action.from_storage is StorageType.DISK:
                        known = self._through(FROM_DISK, known)
                    if not is_for_back and action.to_storage is StorageType.WORK:
                        self._live = known
                    elif action.to_storage is not StorageType.NONE:
                        self._put(is_for_back, action.n, action.to_storage, known)

    def _advance(self, step: int) -> Known:
        """The first run of a step keeps its slots, and each later one gets new ones."""
        known, is_repeated = dict(self._live), step in self._has_run
        self._has_run.add(step)
        self._copy(self._ahead[step], known, is_repeated)
        known.update({s: s for node in self._ahead[step] for s in node.outputs if not is_repeated})
        self._live = {
            slot: there
            for slot, there in known.items()
            if self._last_read.get(slot, step) > step and slot in self._made_in
        }
        self._end(step, False)
        return known

    def _copy(self, nodes: Iterable[Node], known: Known, renames: bool) -> None:
        builder = self._builder
        for op, inputs, outputs, origin in nodes:
            inputs = tuple([known.get(slot, slot) for slot in inputs])
            if renames:
                new = tuple([builder.slot(builder.specs[slot]) for slot in outputs])
                known.update(zip(outputs, new))
                outputs = new
            builder.nodes.append(Node(op, inputs, outputs, origin))

    def _end(self, step: int, is_back: bool) -> None:
        if (op := self.steps.end(step, is_back)) is not None:
            self._builder.nodes.append(Node(op, (), (), None))

    def _put(self, is_for_back: bool, step: int, storage: Any, known: Known) -> None:
        on_disk = storage is StorageType.DISK
        self._held[is_for_back, step, storage] = (
            self._through(self._to_disk, known) if on_disk else known
        )

    def _through(self, op: Op, known: Known) -> Known:
        builder = self._builder
        return {
            slot: builder.add(
                op, builder.specs[slot] if op is FROM_DISK else None, [Var(builder, s)]
            ).slot
            for slot, s in known.items()
        }
