"""Refuses a path on which a client's block would give a wrong value or a wrong derivative."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tapekit.errors import UnsupportedError
from tapekit.graph.wiring import LEAF
from tapekit.ops.clients import (
    client_label,
    client_name,
    comm_of,
    conditions_of,
    is_client_function,
    is_first_guess,
    is_solve,
    memories_of,
)
from tapekit.sweeps.clients.entries import Vector, owned
from tapekit.sweeps.clients.faults import ASSEMBLED_LOAD
from tapekit.sweeps.clients.notes import Hidden, notes_of
from tapekit.sweeps.clients.samples import Line, Sample
from tapekit.sweeps.clients.trials import has_null_space, replay_fault, slope_fault
from tapekit.sweeps.clients.twins import Twin, undisturbed
from tapekit.sweeps.store import Store

Trial = Callable[[Twin], str | None]

_OFF_THE_TAPE = (
    "by a write to its array, bc.apply, an assignment to a subset, or DOLFINx's own interpolate. "
    "Compute each value with assign, interpolate or solve of the adjoint package. Put new data "
    "into a new function, and set constant data up under stop_annotating()."
)
_STALE_SOLVE = (
    " Make a new DirichletBC from a number or a function for each new boundary value, and declare "
    "a Jacobian constant only if it is."
)
_WRONG_ADJOINT = (
    "If this is a solve, let it and its adjoint converge: give both a direct solver, or tight "
    "tolerances. Otherwise write this step another way, such as with interpolate."
)


class ClientGuard:
    """Checks the clients' blocks from `controls` to `outputs`, or to all values if that is None."""

    def __init__(self, store: Store, controls: Collection[int], outputs: Collection[int] | None):
        self.store, self.graph, self.controls = store, store.graph, controls
        graph, wiring = store.graph, store.graph.wiring
        self.ends = {graph.variables[slot] for slot in outputs or ()}
        nodes = [node for node in graph.foreign if notes_of(graph.blocks[node])]
        if nodes and outputs is not None:
            nodes = sorted(wiring.upstream(outputs, controls).intersection(nodes))
        self.nodes = {graph.blocks[node]: node for node in nodes}
        following = wiring.downstream(controls) if self.nodes else ()
        self.active = wiring.written_by(following).union(controls)
        self._twins: dict[Sample, Twin] = {}

    def check(self, derivative: bool) -> None:
        """Raise before a replay, or before a `derivative`. Each trial runs once."""
        self._check_hidden(derivative)
        excused = self._check_changes(derivative)
        lines: dict[Line, list[int]] = {}
        for block, node in self.nodes.items():
            if (line := block._tapekit_notes.line) and not has_null_space(block):
                lines.setdefault(line, []).append(node)
        latest = {line.site: line for line in sorted(lines, key=lambda line: lines[line][-1])}
        for line, nodes in lines.items():
            if any(self._is_run(node, derivative) for node in nodes):
                for sample in line.samples if line is latest[line.site] else line.samples[:1]:
                    if sample.block not in excused:
                        self._check_replay(sample, derivative)
        tried: set[Hashable] = set()
        for line, nodes in reversed(lines.items()) if derivative else ():
            if line.samples:
                self._check_slopes(line, nodes, tried)

    def _is_run(self, node: int, derivative: bool) -> bool:
        """Whether the sweep runs a node.

        One that follows no control may keep its recorded value.
        """
        store = self.store
        if not self.active.isdisjoint(self.graph.wiring.outputs[node]):
            return True
        is_replay = store.moved or not derivative
        return store.checkpointing is not None or (is_replay and bool(store.side_effects))

    # What the blocks show

    def _check_hidden(self, derivative: bool) -> None:
        readers: list[tuple[Any, int | None]] = list(self.nodes.items())
        readers += [(variable, None) for variable in self.ends if notes_of(variable)]
        for reader, node in readers:
            for hidden in reader._tapekit_notes.hidden:
                if (derivative or not hidden.is_replayed) and self._matters(hidden, node):
                    subject = "functional" if node is None else self._describe(node)
                    raise UnsupportedError(f"The {subject} {hidden.text}")

    def _matters(self, hidden: Hidden, node: int | None) -> bool:
        variable, slot = hidden.variable, self._slot(hidden.variable)
        if not hasattr(variable, "output"):  # The memory behind a plain condition.
            controls = (self.graph.variables[slot].output for slot in self.controls)
            return any(memory is variable for each in controls for memory in memories_of(each))
        if slot is None:
            return bool(variable.is_control)
        if slot not in self.active or (
            node is not None and self.graph.wiring.producer[slot] > node
        ):
            return False
        return hidden.condition is None or not self._obeys(slot, hidden.condition)

    def _obeys(self, slot: int, condition: Any) -> bool:
        """Whether a value always meets a boundary condition, so that applying it is idle."""
        graph, todo, seen = self.graph, [slot], {slot}
        for slot in todo:
            if slot in self.controls:
                return False
            block = graph.blocks[node := graph.wiring.producer[slot]]
            read = [s for s in graph.wiring.inputs[node] if s in self.active]
            if type(block).__name__ == "FunctionAssignBlock":
                todo += set(read) - seen
                seen.update(read)
                continue
            moving = [graph.variables[s].output for s in read]
            if not any(
                (own.function_space(), own.sub_domain)
                == (condition.function_space(), condition.sub_domain)
                for own in conditions_of(block)
                if not any(own is value for value in moving)
            ):
                return False
        return True

    def _check_changes(self, derivative: bool) -> set[Any]:
        """Raise for an input that changed off the tape.

        Returns the blocks where that is harmless.
        """
        excused = set()
        for node, k in self._changes():
            block, slot = self.graph.blocks[node], self.graph.wiring.inputs[node][k]
            variable = self.graph.variables[slot]
            is_set = slot in self.controls and (variable.moved or not derivative)
            # Other blocks than these are recorded when they have written their result already.
            is_early = is_solve(block) and type(block).__name__ != "ProjectBlock"
            is_written = any(output.output is variable.output for output in block.get_outputs())
            if is_set:
                excused.add(block)
            elif self._is_run(node, derivative) and (is_early or not is_written):
                name = client_name(variable.output)
                raise UnsupportedError(
                    f"The tape is not what the program ran. The {self._describe(node)} read "
                    f"{repr(name) if name else 'a function'}, which had changed off the tape since "
                    f"the tape had saved it: {_OFF_THE_TAPE}"
                )
        return excused

    def _changes(self) -> list[tuple[int, int]]:
        """Each node, with the position of an input that had changed off the tape on any rank."""
        groups: list[tuple[Any, list[tuple[int, int]]]] = []
        for block, node in self.nodes.items():
            inputs = block.get_dependencies()
            if functions := [v.output for v in inputs if is_client_function(v.output)]:
                comm = comm_of(functions[0])
                if (found := next((own for each, own in groups if each == comm), None)) is None:
                    groups.append((comm, found := []))
                found += [(node, inputs.index(v)) for v in block._tapekit_notes.changed]
        return sorted(
            {pair for comm, own in groups for rank in comm.allgather(own) for pair in rank}
        )

    def _slot(self, variable: Any) -> int | None:
        places = variable.stores() if hasattr(variable, "stores") else ()
        return next((slot for store, slot in places if store is self.store), None)

    # What trials show

    def _check_replay(self, sample: Sample, derivative: bool) -> None:
        block, outputs = sample.block, dict(self._recorded(sample))
        readers = [(v, reader) for v in outputs for reader in self._readers(v)]
        is_read = any(not is_first_guess(reader, v) for v, reader in readers)
        if not sample.is_as_recorded or len(outputs) < len(block.get_outputs()):
            return
        if not (is_read or any(variable in outputs for variable in self.ends) or not readers):
            return
        # A solve does not read its load under its conditions.
        is_load = all(vars(reader).get("rhs") is v.output for v, reader in readers)
        unread = conditions_of(readers[0][1]) if readers and is_load else []
        trial = partial(replay_fault, outputs, unread)
        if fault := self._fault(sample, ["replay"], trial, self.store.moved or not derivative):
            raise UnsupportedError(
                f"The tape is not what the program ran. At the {self._locate(block)}, {fault}. "
                f"The block has lost an argument, such as a subset. Or a constant was set after "
                f"the recording: then call the functional first. Or a function was changed off "
                f"the tape: {_OFF_THE_TAPE}{_STALE_SOLVE if is_solve(block) else ''}"
            )

    def _recorded(self, sample: Sample) -> Iterator[tuple[Any, Vector]]:
        """The recorded entries of a sample's outputs.

        Unread ones are still in the user's function.
        """
        for variable in sample.block.get_outputs():
            is_fresh = variable in self.ends and not variable.moved and variable.raw is None
            if is_fresh and variable.output.block_variable is variable:
                sample.outputs.setdefault(variable, owned(variable.output))
            if variable in sample.outputs:
                yield variable, sample.outputs[variable]

    def _readers(self, variable: Any) -> list[Any]:
        slot, graph = self._slot(variable), self.graph
        nodes = () if slot is None else graph.wiring.consumers[slot]
        return [graph.blocks[node] for node in nodes if graph.ops[node] is None]

    def _check_slopes(self, line: Line, nodes: list[int], tried: set[Hashable]) -> None:
        sample, wiring = line.samples[-1], self.graph.wiring
        places = {k for n in nodes for k, s in enumerate(wiring.inputs[n]) if s in self.active}
        varying = {
            variable: k
            for k, dependency in enumerate(sample.block.get_dependencies())
            if k in places
            for variable in _behind(sample, dependency)
            if type(sample.inputs.get(variable)) is np.ndarray
        }
        tested = [variable for variable, k in varying.items() if (line.site, k) not in tried]
        tried.update((line.site, k) for k in varying.values())
        trial = partial(slope_fault, varying, tested)
        if fault := self._fault(sample, tested, trial):
            has_load = is_client_function(vars(sample.block).get("rhs"))
            raise UnsupportedError(
                f"The {self._locate(sample.block)} has a wrong derivative by {fault}. "
                f"{ASSEMBLED_LOAD if has_load else _WRONG_ADJOINT}"
            )

    def _fault(
        self, sample: Sample, keys: list[Hashable], trial: Trial, as_read: bool = False
    ) -> str | None:
        """What the trial finds, unless the sample has passed all that `keys` name."""
        if sample.passed.issuperset(keys):
            return None
        store, fault = self.store, None
        if is_solve(sample.block):
            store.left = {}  # DOLFINx's block may lose the adjoint that a Hessian reads.
        with store.sweeping(), undisturbed(sample, as_read), np.errstate(all="ignore"):
            if sample not in self._twins:
                self._twins[sample] = Twin(store, sample)
            # A solve may fail beside its recorded point. A lasting error will show in the sweep.
            with suppress(Exception):
                fault = trial(self._twins[sample])
            self._twins[sample].release()
        if fault is None:
            sample.passed.update(keys)
        return fault

    def _locate(self, block: Any) -> str:
        slot = self._slot(block.get_outputs()[0])
        node = LEAF if slot is None else self.graph.wiring.producer[slot]
        return f"block {client_label(block)!r}" if node == LEAF else self._describe(node)

    def _describe(self, node: int) -> str:
        graph = self.graph
        where = graph.places[node], graph.sources[node], graph.calls[node]
        return graph.describe_new(client_label(graph.blocks[node]) or "", *where)


def _behind(sample: Sample, dependency: Any) -> list[Any]:
    """The values whose derivatives pass through one dependency of the sample's block."""
    for maker in sample.blocks[:-1]:
        if dependency in maker.get_outputs():
            return list(maker.get_dependencies())
    return [] if is_first_guess(sample.block, dependency) else [dependency]
