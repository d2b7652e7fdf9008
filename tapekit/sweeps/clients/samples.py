"""Keeps the recorded values of the first and of a late block from each line of the user's code."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from checkpoint_schedules import StorageType
from pyadjoint import AdjFloat, stop_annotating

from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Value
from tapekit.ops.clients import client_of, dolfinx_disk, is_client_function, is_condition, is_solve
from tapekit.sweeps.clients.entries import owned, saved_entries
from tapekit.sweeps.clients.notes import noted
from tapekit.sweeps.clients.reads import Reads
from tapekit.sweeps.clients.watching import watch
from tapekit.sweeps.store import Store

_MOST_FORMS = 8
"""A line whose form holds the time as a number has a new one at each step."""


@dataclass(eq=False)
class Sample:
    """One block with copies of its recorded values, for trials."""

    blocks: list[Any]
    """The blocks that made its boundary conditions, and then the block itself."""
    inputs: dict[Any, Value]
    """By variable: its entries, or the checkpoint of a mesh or a constant."""
    outputs: dict[Any, Value] = field(default_factory=dict)
    """By variable: the entries that the tape has saved, as their first reader found them."""
    is_as_recorded: bool = True
    """False if the values may be those of a replay."""
    passed: set[Hashable] = field(default_factory=set)
    """The trials that have found no fault."""

    @property
    def block(self) -> Any:
        return self.blocks[-1]


@dataclass(eq=False)
class Line:
    """The blocks of one kind from one line, with the same lines before and after them."""

    site: int
    samples: list[Sample] = field(default_factory=list)
    count: int = 0
    sampled_at: int = 0


class Sampler:
    """Takes the samples of one recording. It copies values, since replays overwrite the tape's."""

    def __init__(self) -> None:
        self._reads = Reads()
        self._seen = 0
        self._sites: dict[Hashable, int] = {}
        self._site_of: dict[int, int] = {}
        self._forms = Counter[Hashable]()
        self._lines: dict[Hashable, Line] = {}
        self._waiting: dict[Any, Sample] = {}
        """By an output that no block has read yet."""
        watch()

    def witness(self, block: Any, store: Store, tape: Any, is_as_recorded: bool) -> None:
        """Call it as a block is recorded."""
        if _touches_a_client(block):
            schedule = store.checkpointing and store.checkpointing.schedule
            if (
                client_of(block) == "dolfinx_adjoint"
                and schedule
                and schedule.uses_storage_type(StorageType.DISK)
            ):
                dolfinx_disk(tape)
            watch()
            self._reads.note(block, is_as_recorded and not store.moved)

    def take(self, store: Store) -> None:
        """Call it when blocks have become nodes, before anything moves or is dropped."""
        graph = store.graph
        if self._seen == len(graph.foreign):
            return
        new = [n for n in graph.foreign[self._seen :] if _touches_a_client(graph.blocks[n])]
        self._seen = len(graph.foreign)
        if not new:
            return
        for node in new:
            self._reads.note_shared(graph, node)
        nodes = [node for node in new if client_of(graph.blocks[node])]
        self._site_of.update((node, self._site(graph, node)) for node in nodes)
        found: dict[Line, list[int]] = {}
        for node in nodes:
            line = noted(graph.blocks[node]).line = self._line(graph, node)
            found.setdefault(line, []).append(node)
        with stop_annotating():
            copies = _Copies()
            for line, members in found.items():
                self._renew(store, line, members, copies)
            self._collect(store, copies)

    def _site(self, graph: Graph, node: int) -> int:
        block, call, source = graph.blocks[node], graph.calls[node], graph.sources[node]
        calls = tuple((id(each.code), each.offset) for each in call.path()) if call else ()
        kinds = tuple(type(variable.output) for variable in block.get_dependencies())
        place: Any = calls, source and source[1], type(block), kinds
        key = place
        if is_solve(block) or source is None:
            forms = (vars(block).get(name) for name in ("lhs", "_lhs", "_rhs", "form"))
            signatures = tuple(form.signature() for form in forms if hasattr(form, "integrals"))
            if (place, signatures) in self._sites or self._forms[place] < _MOST_FORMS:
                key = place, signatures
                self._forms[place] += key not in self._sites
        return self._sites.setdefault(key, len(self._sites))

    def _line(self, graph: Graph, node: int) -> Line:
        wiring, site = graph.wiring, self._site_of[node]
        before = tuple(self._site_of.get(wiring.producer[s]) for s in wiring.inputs[node])
        readers = (n for slot in wiring.outputs[node] for n in wiring.consumers[slot])
        key = site, before, frozenset(map(self._site_of.get, readers))
        return self._lines.setdefault(key, Line(site))

    def _renew(self, store: Store, line: Line, nodes: list[int], copies: _Copies) -> None:
        """The late sample is renewed each time that the line's count has doubled."""
        line.count += len(nodes)
        chosen = [] if line.samples else nodes[:1]
        if line.count >= 2 * line.sampled_at and nodes[-1] not in chosen:
            chosen.append(nodes[-1])
        for node in chosen:
            if sample := _sampled(store, node, copies):
                line.samples[1:], line.sampled_at = [sample], line.count
                self._waiting.update(dict.fromkeys(sample.block.get_outputs(), sample))

    def _collect(self, store: Store, copies: _Copies) -> None:
        for variable, sample in list(self._waiting.items()):
            if not store.moved and (value := copies[variable]) is not None:
                sample.outputs[variable] = value
            elif not store.moved and variable.output.block_variable is variable:
                continue
            del self._waiting[variable]


def _touches_a_client(block: Any) -> bool:
    if "ufl" not in sys.modules or not hasattr(block, "__dict__"):
        return False
    variables = *block.get_dependencies(), *block.get_outputs()
    return bool(client_of(block)) or any(is_client_function(v.output) for v in variables)


def _sampled(store: Store, node: int, copies: _Copies) -> Sample | None:
    """None for a block with values that trials do not know."""
    graph, block = store.graph, store.graph.blocks[node]
    outputs = [variable.output for variable in block.get_outputs()]
    if not outputs or not all(type(v) is AdjFloat or is_client_function(v) for v in outputs):
        return None
    blocks, inputs = [], []
    for variable, slot in zip(block.get_dependencies(), graph.wiring.inputs[node]):
        if not is_condition(variable.output):
            inputs.append(variable)
        elif (maker := graph.wiring.producer[slot]) != LEAF:
            blocks.append(graph.blocks[maker])
            inputs += graph.blocks[maker].get_dependencies()
    values = {variable: copies[variable] for variable in inputs}
    if any(value is None for value in values.values()):
        return None
    has_moved = store.moved or any(variable.moved for variable in inputs)
    is_as_recorded = not has_moved and graph.sources[node] is not None
    return Sample([*blocks, block], values, is_as_recorded=is_as_recorded)


class _Copies(dict[Any, Value]):
    """By variable: what `Sample.inputs` holds, or None."""

    def __missing__(self, variable: Any) -> Value:
        self[variable] = value = _copied(variable)
        return value


def _copied(variable: Any) -> Value:
    output, saved = variable.output, getattr(variable, "raw", None)
    if not hasattr(variable, "raw"):
        return None  # A Placeholder.
    if type(output) is AdjFloat:
        return owned(output)
    if not is_client_function(output):
        is_held = type(output).__name__ in ("MeshGeometry", "Constant") and client_of(output)
        return saved if is_held else None
    return saved_entries(variable, from_disk=True)
