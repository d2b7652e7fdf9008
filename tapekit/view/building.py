"""Draws a recording as a picture, with one node for each block."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from tapekit.graph.calls import source_key
from tapekit.graph.wiring import LEAF
from tapekit.sweeps.subgraph import Subgraph
from tapekit.view.headings import Headings, argument_names, assigned_name
from tapekit.view.insides import Insides
from tapekit.view.memory import kept_bytes
from tapekit.view.picture import Edge, Form, Group, GroupKind, Look, Node, Role
from tapekit.view.places import Places, group_by_timestep
from tapekit.view.roles import Marking, block_markings, value_markings
from tapekit.view.subject import Subject
from tapekit.view.words import block_label, form_of, readable, value_name

_TOP_INPUTS, _TOP_OUTPUTS = 10, 5
"""The most that are drawn at the top level. If there are more, each is where it is used or made."""


def build(subject: Subject) -> Group:
    return _Builder(subject).run()


class _Builder:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.graph, self.subgraph = subject, subject.store.graph, subject.subgraph
        graph = self.graph
        self.root = Group("functional" if self.subgraph else "tape", GroupKind.SCOPE)
        self.marked = value_markings(self.subgraph) if self.subgraph else {}
        self.sizes = kept_bytes(subject.store)
        self.forms: list[Form] = [
            form_of(variable) if spec is None else spec.shape
            for variable, spec in zip(graph.variables, graph.specs)
        ]
        self.names = {
            slot: name
            for slot, (variable, spec) in enumerate(zip(graph.variables, graph.specs))
            if variable is not None and (name := value_name(variable, bool(spec))) is not None
        }
        self.edges: list[Edge | None] = [None] * len(graph.specs)
        """By slot: the node and the port that its readers are joined to."""
        self.looks: dict[Hashable, Look] = {}
        self.headings = Headings()
        self.places = Places(self.root, [(graph, subject.nodes)], self.headings)
        self.variables = self._variables(self.subgraph) if self.subgraph else {}
        self.numbers = {
            slot: number
            for slots in ((self.subgraph.outputs, self.subgraph.inputs) if self.subgraph else ())
            for number, slot in enumerate(slots)
            if len(slots) > 1
        }

    def run(self) -> Group:
        graph, root = self.graph, self.root
        first = [self._value(slot) for slot in self._top_inputs()]
        last = self._add_blocks()
        self.places.finish()
        if any(p.timestep for p in graph.places.items[-1:]) and not any(
            p.iteration for p in graph.places.items
        ):
            group_by_timestep(root, list(graph.places))
        root.children = [*first, *root.children, *last]
        return root

    def _variables(self, subgraph: Subgraph) -> dict[int, str]:
        """By slot: what the program calls the outputs and the controls."""
        graph, found = self.graph, dict[int, str]()
        for position, slots in enumerate([subgraph.outputs, subgraph.inputs]):
            names = argument_names(self.headings.sites, self.subject.made_at, position, len(slots))
            found.update(zip(slots, names))
        first = range(min(len(subgraph.inputs), len(graph.ops)))
        copied = [graph.wiring.inputs[node][0] for node in first if graph.is_argument(node)]
        if tuple(copied) == subgraph.inputs and (traced := self.places.levels.root):
            parameters = traced.code.co_varnames[: traced.code.co_argcount]
            found.update(zip(copied, [name for name in parameters if name != "self"]))
        return found

    def _name(self, slot: int) -> str | None:
        made_at = getattr(self.graph.variables[slot], "made_at", None)
        if slot in self.names:
            return self.names[slot]
        return assigned_name(self.headings.sites, made_at) or self.variables.get(slot)

    def _top_inputs(self) -> list[int]:
        wiring, variables, nodes = self.graph.wiring, self.graph.variables, self.subject.nodes
        read = wiring.read_by(nodes)
        outside = read.union(self.marked) - wiring.written_by(nodes)
        inputs = sorted(slot for slot in outside if variables[slot] is not None)
        controls = [slot for slot in inputs if slot in self.marked]
        named = [slot for slot in inputs if slot in self.marked or self._name(slot)]
        for slots in (inputs, named, controls):
            if len(slots) <= _TOP_INPUTS:
                return slots
        return [s for s in controls if s not in read or self.marked[s][0] is Role.UNUSED]

    def _add_blocks(self) -> list[Node]:
        """Add a node for each block. Returns the outputs that are drawn at the top level."""
        graph, wiring, edges, sizes = self.graph, self.graph.wiring, self.edges, self.sizes
        outputs = set(self.subgraph.outputs if self.subgraph else ())
        on_top = outputs if len(outputs) <= _TOP_OUTPUTS else ()
        shown, last = self.marked.keys() | self.names.keys(), list[Node]()
        places, insides = self.places, Insides(self.subject.origin, self._edge_of, self.headings)
        for index, marking in block_markings(self.subject).items():
            siblings = places.group(graph, index).children
            inputs, kept = [], 0
            for slot in wiring.inputs[index]:
                if edges[slot] is None and graph.variables[slot] is not None:
                    if slot in shown:
                        places.add_value(self._value(slot), is_read=True)
                    else:
                        siblings.append(self._value(slot))
                if (edge := edges[slot]) is not None:
                    inputs.append(edge)
                elif wiring.producer[slot] == LEAF:
                    # A constant counts for the first block that reads it.
                    kept, sizes[slot] = kept + sizes[slot], 0
            node = Node(self._look(index, marking), inputs, index, kept)
            op = graph.ops[index]
            if op is None or op.inner is not None:
                siblings.append(insides.around(node, op, graph.blocks[index]))
            elif op.is_derivative:
                of = graph.label(wiring.producer[wiring.inputs[index][0]])
                siblings.append(Group(readable(f"{op.name} of {of}"), GroupKind.BLOCK, [node]))
            else:
                siblings.append(node)
            for port, slot in enumerate(wiring.outputs[index]):
                node.kept += sizes[slot]
                edges[slot] = node, port
                if slot in on_top:
                    last.append(self._value(slot))
                elif slot in shown:
                    places.add_value(self._value(slot), is_read=False)
        return last

    def _edge_of(self, variable: Any) -> Edge | None:
        """Where a block inside a block gets a variable of this recording from."""
        slot = getattr(variable, "slot", -1)
        if not (0 <= slot < len(self.edges) and self.graph.variables[slot] is variable):
            readers = getattr(variable, "readers", ())
            slot = next((s for home, s in readers if home.wiring is self.graph.wiring), -1)
        return self.edges[slot] if slot >= 0 and self.graph.variables[slot] is variable else None

    def _look(self, index: int, marking: Marking) -> Look:
        graph, form = self.graph, self.forms.__getitem__
        op, source = graph.ops[index], graph.sources[index]
        label = block_label(graph.blocks[index]) if op is None else op.name
        operands = tuple(map(form, graph.wiring.inputs[index]))
        results = tuple(map(form, graph.wiring.outputs[index]))
        # Code objects and enums are slow to hash.
        key = label, id(marking), operands, results, source_key(source)
        look = self.looks.get(key)
        if look is None:
            operation = type(graph.blocks[index]).__name__ if op is None else op.name
            look = Look(readable(label), readable(operation), *marking, operands, results, source)
            self.looks[key] = look
        return look

    def _value(self, slot: int) -> Node:
        """A node for a value, from which all that follows reads it."""
        made = self.edges[slot]
        role, note = self.marked.get(slot) or (Role.VALUE if made else Role.INPUT, "")
        label = self._name(slot)
        if label is None:
            label = Role.CONTROL.value if role is Role.UNUSED else role.value
            label += f" {self.numbers[slot]}" if slot in self.numbers else ""
        key = label, role, note, self.forms[slot]
        look = self.looks.get(key)
        if look is None:
            look = self.looks[key] = Look(readable(label), None, role, note, (), key[-1:])
        node = Node(look, [made] if made else [], kept=0 if made else self.sizes[slot])
        self.edges[slot], node.slot = (node, 0), slot
        return node
