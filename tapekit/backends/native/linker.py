"""Lays out a whole function ahead of time, so that running it takes next to no Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any, cast

from tapekit.backends.interpreter import MOVING, MULTIPLE, Step, step_of
from tapekit.backends.native.factors import Handle, is_factor
from tapekit.backends.native.lowering import Compiled
from tapekit.backends.native.memory import Buffer, Cell, Lease, lease_for
from tapekit.backends.native.scripts import GuardFailure, Script
from tapekit.ir.function import ZERO, Function, Location, Node, note_origin
from tapekit.ir.pruning import deaths
from tapekit.ir.types import Slots
from tapekit.ops.arithmetic import Zeros

Leases = dict[int, Lease]


class Linker:
    """Walks through a pruned function with leases in place of values, and notes calls in `script`.

    `known` has the places of values that earlier scripts leave. For any other that the function
    captures, `external(slot, is_for_kernel)` gives one. The values in `fixed` are never moved over.
    """

    def __init__(
        self,
        function: Function,
        script: Script,
        known: Leases,
        external: Callable[[int, bool], Lease],
        fixed: Container[int] = (),
    ) -> None:
        self.script, self._specs, self._constants = script, function.specs, function.constants
        self._leases, self._external, self._fixed = known, external, fixed
        nodes = function.nodes
        self._in_kernels = Counter(
            [s for node in nodes if isinstance(node.op, Compiled) for s in node.inputs]
        )
        self._failures: Lease | None = None
        known.update({slot: self._new_place(slot) for slot in function.inputs})
        self.inputs = [known[slot].place for slot in function.inputs]
        """Where the caller puts them."""
        for node, dead in zip(nodes, deaths(nodes, function.outputs)):
            self._link(node, dead)
        self._check()
        self.outputs = [None if s == ZERO else self._lease(s, False) for s in function.outputs]
        script.end_batch()
        known.clear()

    def _link(self, node: Node, dead: Slots) -> None:
        op, inputs, outputs, _ = node
        is_kernel = isinstance(op, Compiled)
        operands = [self._lease(slot, is_kernel) for slot in inputs]
        for slot in dead:
            self._leases.pop(slot, None)
        if isinstance(op, Compiled):
            results = self._call(op, operands)
            if len(results) > len(outputs):
                results = [lease_for(self._specs[s], lambda _: results.pop(0)) for s in outputs]
        elif isinstance(op, Zeros) and outputs[0] in self._in_kernels:
            results = [lease_for(op.spec, self.script.zeros)]
        else:
            results = self._interpret(node, operands)
        ended = set(dead)
        self._leases.update({s: lease for s, lease in zip(outputs, results) if s not in ended})

    def _lease(self, slot: int, is_for_kernel: bool) -> Lease:
        memory = self.script.memory
        if slot in self._constants:
            return memory.constant(self._constants[slot])
        if slot not in self._leases:
            return self._external(slot, is_for_kernel)
        lease = self._leases[slot]
        if is_for_kernel and type(lease.place) is Cell:
            buffer = self._new_place(slot, is_passing=True)
            self.script.python(_move, lease.place, buffer.place)
            return buffer
        return lease.share()

    def _new_place(self, slot: int, is_passing: bool = False) -> Lease:
        memory, spec = self.script.memory, self._specs[slot]
        if slot not in self._in_kernels:
            return memory.cell()
        if is_factor(spec):
            return Lease(Handle(self._in_kernels[slot], memory.errors), memory.ended_cells)
        is_fixed = slot in self._fixed and not is_passing
        return lease_for(spec, memory.fixed if is_fixed else memory.buffer)

    def _call(self, op: Compiled, leases: list[Lease]) -> list[Lease]:
        """It gives a lease for each plane."""
        shared = cast(Compiled, op.shared)
        if shared.body.has_complex:
            leases[:] = [plane for lease in leases for plane in lease.planes()]
        if not shared.lowered.watches:
            return self.script.call(shared.routine, leases, op.parameters)
        leases.insert(0, self._failures or self.script.zeros(1))
        self._failures = None
        self._failures, *results = self.script.call(shared.routine, leases, op.parameters)
        return results

    def _check(self) -> None:
        if self._failures is not None:
            self.script.python(_check, self._failures.place)
            self._failures = None

    def _interpret(self, node: Node, leases: list[Lease]) -> list[Lease]:
        self._check()
        sources = [(lease.place, self._specs[slot]) for lease, slot in zip(leases, node.inputs)]
        spent = [lease.place for lease in leases if lease.is_sole and isinstance(lease.place, Cell)]
        results = list(map(self._new_place, node.outputs))
        step, targets = step_of(node, (), self._specs), [lease.place for lease in results]
        self.script.python(_interpret, step, node.origin, sources, spent, targets)
        leases.clear()
        return results


def _move(source: Cell, target: Buffer) -> None:
    target.put(source.value)


def _check(failures: Buffer) -> None:
    if failures.data[0]:
        raise GuardFailure


def _interpret(
    step: Step,
    origin: Location,
    sources: Sequence[tuple[Buffer | Cell, Any]],
    spent: Sequence[Cell],
    targets: Sequence[Buffer | Cell],
) -> None:
    kind, run, *_ = step
    operands = [place.get(spec) for place, spec in sources]
    for cell in spent:
        cell.value = None
    try:
        result = run(*operands) if kind < MOVING else run(operands)
    except Exception as error:
        note_origin(error, origin)
        raise
    for place, value in zip(targets, result if kind == MULTIPLE else [result]):
        place.put(value)
