"""Lays out a whole function ahead of time, so that running it takes almost no Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, cast

from tapekit.backends.interpreter import MOVING, MULTIPLE, Step, step_of
from tapekit.backends.looping import looping
from tapekit.backends.native.factors import Handle, is_factor
from tapekit.backends.native.loops.routines import adding
from tapekit.backends.native.lowering import Compiled
from tapekit.backends.native.memory import Buffer, Cell, Lease, Memory, lease_for
from tapekit.backends.native.repeats import Ends, Repeat
from tapekit.backends.native.scripts import GuardFailure, Kernels, Script
from tapekit.ir.function import ZERO, Function, Location, Node, memoised, note_origin
from tapekit.ir.op import Op
from tapekit.ir.pruning import deaths, pruned
from tapekit.ir.scan import Scan, ZerosLike
from tapekit.ir.types import Slots, Spec, Value, Values, is_complex
from tapekit.ops.arithmetic import ADD, Add, Zeros

Leases = dict[int, Lease]


class Linker:
    """Assigns a place to each value of a pruned function, and writes its calls into `script`.

    It runs through the nodes with leases in place of values. `known` has the places of values that
    earlier scripts leave behind. `external(slot, is_for_kernel)` gives the place of any other value
    that the function captures. The values in `fixed` get buffers that are never reused.
    """

    _failures: Lease | None = None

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
            [s for node in nodes if _is_kernel(node.op) for s in node.inputs]
        )
        """How often kernels read each value."""
        for op, inputs, _, _ in nodes:
            if isinstance(op, Scan) and _is_kernel(op):
                self._in_kernels.update(dict.fromkeys(inputs[: op.fixed], op.length - 1))
        known.update({slot: self._new_place(slot) for slot in function.inputs})
        self.inputs = [known[slot].place for slot in function.inputs]
        """Where the caller puts them."""
        for node, dead in zip(nodes, deaths(nodes, function.outputs)):
            self._link(node, dead)
        self._check()
        self.outputs = [None if s == ZERO else self._lease(s, False) for s in function.outputs]
        self._finish()
        known.clear()

    def _finish(self) -> None:
        self.script.end_batch()

    def _link(self, node: Node, dead: Slots) -> None:
        op, inputs, outputs, _ = node
        is_kernel = _is_kernel(op)
        operands = [self._lease(slot, is_kernel) for slot in inputs]
        for slot in dead:
            self._leases.pop(slot, None)
        if is_kernel:
            if isinstance(op, Scan):
                results = self._loop(op, operands, [slot in dead for slot in outputs])
            else:
                results = self._call(cast(Compiled, op), operands)
            if len(results) > len(outputs):
                results = [lease_for(self._specs[s], lambda _: results.pop(0)) for s in outputs]
        elif isinstance(op, Zeros | ZerosLike) and outputs[0] in self._in_kernels:
            results = [lease_for(op.spec, self.script.zeros)]
        elif op is ADD and outputs[0] in self._in_kernels and self._are_buffers(node, operands):
            results = [self._sum(node, operands)]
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
        """Adds the kernels of a call. It returns a lease for each plane of each output."""
        shared = cast(Compiled, op.shared)
        if shared.body.has_complex:
            leases[:] = [plane for lease in leases for plane in lease.planes()]
        if not shared.lowered.has_checks:
            return self.script.call(shared.routine, leases, op.parameters)
        leases.insert(0, self._failures or self.script.zeros(1))
        self._failures = None
        self._failures, *results = self.script.call(shared.routine, leases, op.parameters)
        return results

    def _loop(self, scan: Scan, leases: list[Lease], is_dead: list[bool]) -> list[Lease]:
        """Adds a scan of kernels, with the count of failed checks as one more carry.

        It returns a lease for each plane of each output.
        """
        body, count, numbers = scan.body, scan.carries, dict[tuple[int, int], int]()

        def planes(slots: Sequence[int]) -> list[int]:
            each = ((s, k) for s in slots for k in range(1 + is_complex(body.specs[s])))
            return [numbers.setdefault(plane, len(numbers)) for plane in each]

        groups = [*map(planes, (*scan.slots, body.outputs[:count], body.outputs[count:]))]
        sizes = [scan.row(slot).size for slot, _ in numbers]
        unread = [on for on, s in zip(is_dead, scan.slots.carries) for _ in planes([s])]
        leases[:] = [plane for lease in leases for plane in lease.planes()]
        at = len(groups[0]) + len(groups[1])
        if scan.has_effect:
            groups[1].append(len(sizes))
            groups[3].append(len(sizes) + 1)
            sizes += 1, 1
            leases.insert(at, self._failures or self.script.zeros(1))
            self._failures = None

        def link(script: Script, inputs: list[Lease]) -> list[Lease]:
            failures = [inputs.pop(at)] if scan.has_effect else []
            return _BodyLinker(body, script, inputs, failures).results(len(unread))

        repeat = Repeat(self.script, Ends._make([*groups, sizes]), scan.length, scan.reverse)
        results = repeat.link(leases, link, {k for k, on in enumerate(unread) if on})
        if scan.has_effect:
            self._failures = results.pop(len(unread))
        return results

    def _are_buffers(self, node: Node, leases: list[Lease]) -> bool:
        """Whether the operands are buffers of one shape and type, so that a kernel can add them."""
        specs = {self._specs[slot] for slot in node.inputs + node.outputs}
        return len(specs) == 1 and all(type(lease.place) is Buffer for lease in leases)

    def _sum(self, node: Node, leases: list[Lease]) -> Lease:
        pairs = [list(pair) for pair in zip(*[lease.planes() for lease in leases])]
        leases.clear()
        spec, call = self._specs[node.outputs[0]], self.script.call
        return lease_for(spec, lambda size: call(adding(size), pairs.pop(0))[0])

    def _check(self) -> None:
        if self._failures is not None:
            self.script.python(_check, self._failures.place)
            self._failures = None

    def _interpret(self, node: Node, leases: list[Lease]) -> list[Lease]:
        self._check()
        sources = [(lease.place, self._specs[slot]) for lease, slot in zip(leases, node.inputs)]
        spent = [lease.place for lease in leases if lease.is_sole and isinstance(lease.place, Cell)]
        results = list(map(self._new_place, node.outputs))
        targets = [lease.place for lease in results]
        if isinstance(node.op, Scan) and _has_kernels(node.op):
            prepare = partial(Program, memory=self.script.memory.inner, kernels=self.script.kernels)
            step: Step = MULTIPLE, looping(node.op, prepare), node.outputs, node.inputs, ()
        else:
            step = step_of(node, (), self._specs)
        self.script.python(_interpret, step, node.origin, sources, spent, targets)
        leases.clear()
        return results


class Program:
    """A linked function that Python calls many times, such as a residual.

    It copies its inputs in and its outputs out, so several programs can share one `memory`.
    """

    def __init__(self, function: Function, memory: Memory, kernels: Kernels) -> None:
        function = pruned(function)
        linker = Linker(function, Script(memory, kernels), {}, _nothing_else)
        read = {slot for node in function.nodes for slot in node.inputs}.union(function.outputs)
        pairs = enumerate(zip(function.inputs, linker.inputs))
        self._inputs = [(k, place.put) for k, (slot, place) in pairs if slot in read]
        self._outputs = [
            lease and (lease.place, cast(Spec, function.specs[slot]))
            for lease, slot in zip(linker.outputs, function.outputs)
        ]
        self._script = linker.script

    def __call__(self, inputs: Values) -> list[Value]:
        for position, put in self._inputs:
            put(inputs[position])
        self._script.run(iter)
        return [output and output[0].get(output[1]) for output in self._outputs]


class _BodyLinker(Linker):
    """Links the body of a scan that is all kernels.

    It takes over the leases on the planes of its inputs, and on the count of failed checks.
    """

    def __init__(
        self, body: Function, script: Script, planes: list[Lease], failures: list[Lease]
    ) -> None:
        self._planes, self._failures = planes, failures.pop() if failures else None
        super().__init__(body, script, {}, _nothing_else)

    def results(self, carries: int) -> list[Lease]:
        """The planes of the outputs. The count of failed checks follows the `carries`."""
        planes = [plane for lease in self.outputs if lease for plane in lease.planes()]
        planes[carries:carries] = [self._failures] if self._failures else []
        self.outputs, self._failures = [], None
        return planes

    def _new_place(self, slot: int, is_passing: bool = False) -> Lease:
        return lease_for(self._specs[slot], lambda size: self._planes.pop(0))

    def _interpret(self, node: Node, leases: list[Lease]) -> list[Lease]:
        if isinstance(node.op, Add):
            return [self._sum(node, leases)]
        return [lease_for(self._specs[node.outputs[0]], self.script.zeros)]

    def _check(self) -> None:
        """The failures are a carry, which is checked after the loop."""

    def _finish(self) -> None:
        """The loop ends the batch."""


def _nothing_else(slot: int, is_for_kernel: bool) -> Lease:
    raise AssertionError("This function captures nothing.")


def _is_kernel(op: Op) -> bool:
    return isinstance(op, Compiled) or (isinstance(op, Scan) and _is_all_kernels(op))


@memoised
def _is_all_kernels(scan: Scan) -> bool:
    specs = [*scan.specs, *map(scan.row, scan.slots.xs)]
    if scan.bound or any(spec.dtype.hasobject for spec in specs):
        return False
    ops = (node.op for node in scan.body.nodes)
    return all(_is_kernel(op) or op is ADD or isinstance(op, Zeros | ZerosLike) for op in ops)


def _has_kernels(scan: Scan) -> bool:
    ops = (node.op for node in scan.body.nodes)
    return any(_is_kernel(op) or (isinstance(op, Scan) and _has_kernels(op)) for op in ops)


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
