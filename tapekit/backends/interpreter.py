"""Runs a function with NumPy, and drops each value as soon as it is dead.

For a function that runs often, as the body of a loop does, it generates Python source.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tapekit.backends.looping import looping
from tapekit.ir.calls import Call
from tapekit.ir.function import ZERO, Function, Location, Node, memoised, note_origin
from tapekit.ir.ownership import owns, take
from tapekit.ir.pruning import deaths
from tapekit.ir.scan import Scan
from tapekit.ir.types import Slots, Specs, Value

BINARY, UNARY, GENERAL, MOVING, MULTIPLE = range(5)
"""How a step is called. `MOVING` and `MULTIPLE` steps get their operands in a list, which they
empty, so that they can write into a dead one. A `MULTIPLE` step returns a list."""

_HOT, _LONGEST_PRINTED = 30, 5000
"""Source is generated after so many runs, which repay it, for up to so many nodes."""

WORTH_REUSING = 2**14
"""Entries. A smaller result comes from the allocator's own heap, which is quicker than a check."""


Step = tuple[int, Callable[..., Value], Any, Slots, Slots]
"""Its kind, what it calls, its output or outputs, its inputs, and what dies at it.

A named tuple would unpack more slowly.
"""


Watch = Callable[[Sequence[Step], Sequence[Location]], Iterable[Step]]
"""Given steps and their origins, it yields the steps, and so sees each of them run."""


def step_of(node: Node, dead: Slots, specs: Specs) -> Step:
    """How to run a node. The values in `dead` are not needed after it."""
    op, inputs, outputs, _ = node
    output: Any = outputs
    run: Callable[..., Value]
    if isinstance(op, Call):
        kind, run = MULTIPLE, executable(op.body).__call__
    elif isinstance(op, Scan):
        kind, run = MULTIPLE, looping(op, executable)
    elif op.is_multiple:
        kind, run = MULTIPLE, partial(_in_place if op.in_place else _unpacking, op.run)
    elif op.in_place:
        kind, run, (output,) = MOVING, partial(_in_place, op.run), outputs
    else:
        count, run, (output,) = len(inputs), op.run, outputs
        kind = BINARY if count == 2 else UNARY if count == 1 else GENERAL
        if dead and (spec := specs[output]) and spec.size >= WORTH_REUSING:
            spare = (k for k, slot in enumerate(inputs) if slot in dead and specs[slot] == spec)
            if ways := [(k, into) for k in spare if (into := op.overwriting(k))]:
                kind, run = MOVING, partial(_reusing, run, ways)
    return kind, run, output, inputs, dead


def _unpacking(run: Callable[..., Value], operands: list[Value]) -> Value:
    result = run(*operands)
    operands.clear()
    return result


def _in_place(run: Callable[..., Value], operands: list[Value]) -> Value:
    operands[0] = take(operands, 0)
    return _unpacking(run, operands)


def _reusing(
    run: Callable[..., Value], ways: list[tuple[int, Callable[..., Value]]], operands: list[Value]
) -> Value:
    """Writes the result into a dead operand, if nothing else refers to one and the result fits."""
    for position, into in ways:
        if owns(operands, position):
            target = operands[position]
            if all(_fits(operand, target) for operand in operands):
                return _unpacking(partial(into, target), operands)
            del target
    return _unpacking(run, operands)


def _fits(operand: Value, target: np.ndarray[Any, Any]) -> bool:
    if not isinstance(operand, np.ndarray | np.generic):
        return True
    return operand.ndim <= target.ndim and (operand.dtype.kind != "c" or target.dtype.kind == "c")


class Executable:
    """A pruned function, ready to be called on values."""

    def __init__(self, function: Function) -> None:
        self._arguments, self._outputs = function.arguments, function.outputs
        self._constants = {**function.constants, ZERO: None}
        nodes, specs = function.nodes, function.specs
        pairs = zip(nodes, deaths(nodes, [*function.outputs, *self._constants]))
        self.steps = [step_of(node, dead, specs) for node, dead in pairs]
        self._origins = [node.origin for node in nodes]
        self._runs = 0
        self._printed: Callable[[list[Value]], list[Value]] | None = None

    def __call__(self, arguments: list[Value], watch: Watch | None = None) -> list[Value]:
        """The outputs. It empties `arguments`, and may write into those that nothing else sees."""
        if watch is None:
            if self._printed is not None:
                return self._printed(arguments)
            self._runs += 1
            if self._runs == _HOT and len(self.steps) <= _LONGEST_PRINTED:
                self._printed = self._print()
        values = dict(zip(self._arguments, arguments))
        values.update(self._constants)
        arguments.clear()
        steps, step = watch(self.steps, self._origins) if watch else self.steps, None
        try:
            for step in steps:
                kind, run, output, inputs, dead = step
                if kind == BINARY:
                    values[output] = run(values[inputs[0]], values[inputs[1]])
                elif kind == UNARY:
                    values[output] = run(values[inputs[0]])
                elif kind == GENERAL:
                    values[output] = run(*[values[slot] for slot in inputs])
                else:
                    operands = [values[slot] for slot in inputs]
                    for slot in dead:
                        values[slot] = None
                    if kind == MOVING:
                        values[output] = run(operands)
                    else:
                        values.update(zip(output, run(operands)))
                for slot in dead:
                    del values[slot]
        except BaseException as error:
            values.clear()  # The traceback would keep them.
            ran = (origin for own, origin in zip(self.steps, self._origins) if own is step)
            note_origin(error, next(ran, None))
            raise
        return [values[slot] for slot in self._outputs]

    def _print(self) -> Callable[[list[Value]], list[Value]]:
        """Generates the function as Python source.

        Each step is one line, so an error's line names it.
        """

        def names(slots: Iterable[int]) -> str:
            return "".join(f"v{slot + 1}, " for slot in slots)

        lines = ["def run(x):", f" [{names(self._arguments)}] = x; x.clear()", " try:"]
        for k, (kind, _, output, inputs, dead) in enumerate(self.steps):
            written = set(output) if kind == MULTIPLE else {output}
            target = f"[{names(output)}]" if kind == MULTIPLE else f"v{output + 1}"
            early = [slot for slot in dead if kind >= MOVING and slot not in written]
            late = [slot for slot in dead if kind < MOVING or slot in written]
            if kind < MOVING:
                line = f"{target} = f{k}({names(inputs)})"
            else:
                line = f"x = [{names(inputs)}]; del [{names(early)}]; {target} = f{k}(x)"
            lines.append(f"  {line}; del [{names(late)}]")
        lines += [f"  return [{names(self._outputs)}]", " except Exception as e: note(e); raise"]
        origins = self._origins
        scope: dict[str, Any] = {f"f{k}": step[1] for k, step in enumerate(self.steps)}
        scope.update({f"v{slot + 1}": value for slot, value in self._constants.items()})
        scope["note"] = lambda error: note_origin(error, origins[error.__traceback__.tb_lineno - 4])
        exec(compile("\n".join(lines), __file__ + " (printed)", "exec"), scope)
        printed: Callable[[list[Value]], list[Value]] = scope.pop("run")
        return printed


@memoised
def executable(function: Function) -> Executable:
    return Executable(function)
