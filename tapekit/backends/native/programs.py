"""A function that Python calls many times, such as a residual."""

from __future__ import annotations

from typing import cast

from tapekit.backends.native.linker import Linker, nothing_else
from tapekit.backends.native.memory import Memory
from tapekit.backends.native.scripts import Kernels, Script
from tapekit.ir.function import Function
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Spec, Value, Values


class Program:
    """It copies its inputs in and its outputs out, so programs can share one `memory`."""

    def __init__(self, function: Function, memory: Memory, kernels: Kernels) -> None:
        function = pruned(function)
        linker = Linker(function, Script(memory, kernels), {}, nothing_else)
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
