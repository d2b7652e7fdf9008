"""Draws what a block runs inside itself: `tf_get_blocks()`, or an operation's own recording."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tapekit.errors import InputError
from tapekit.graph.calls import source_key
from tapekit.graph.graph import Graph
from tapekit.ir.op import Op
from tapekit.view.headings import Headings
from tapekit.view.picture import Edge, Group, GroupKind, Look, Node, Role
from tapekit.view.places import Places
from tapekit.view.words import block_label, form_of, node_label, readable, value_name

NodeFinder = Callable[[Any], tuple[Graph, int] | None]


class Insides:
    def __init__(
        self, origin: NodeFinder, outer_edge: Callable[[Any], Edge | None], headings: Headings
    ) -> None:
        self.origin, self.outer_edge, self.headings = origin, outer_edge, headings
        self.edges: dict[Any, Edge] = {}
        """By block variable: the node and the port that give it."""
        self.blocks: list[Node] = []
        self.open: set[int] = set()
        """The ids of the blocks that are being drawn. One may list itself among its parts."""
        self.looks: dict[Any, Look] = {}
        self.top, self.role = Group("", GroupKind.BLOCK), Role.BLOCK
        """The group and the role of the block that is being drawn."""

    def around(self, node: Node, op: Op | None, block: Any) -> Node | Group:
        """`node` in a scope with its parts, which lead up to it, or alone if it has none."""
        if op is None and not hasattr(block, "tf_get_blocks"):
            return node
        self.edges, self.blocks, self.role = {}, [], node.look.role
        group = self.top = Group(node.look.label, GroupKind.BLOCK)
        if op is None:
            self._add_parts(group, block, block.tf_get_blocks())
        else:
            self._add_graph(group, op.inner)
        if not self.blocks:
            return node
        read = {source for part in self.blocks for source, _ in part.inputs}
        node.inputs += [(p, 0) for p in self.blocks if p not in read and p.look.results]
        group.children.append(node)
        return group

    def _add_graph(self, group: Group, graph: Graph) -> None:
        places = Places(group, [(graph, range(len(graph.ops)))], self.headings)
        for index, block in enumerate(graph.blocks):
            self._add_block(places.group(graph, index), block, (graph, index))
        places.finish()

    def _add_parts(self, group: Group, owner: Any, parts: Any) -> None:
        self.open.add(id(owner))
        todo, found = _entries(owner, parts)[::-1], []
        while todo:
            block, inner = todo.pop()
            if id(block) in self.open:
                todo += _entries(block, inner or ())[::-1]
                continue
            if inner is None and hasattr(block, "_members") and self._is_recorded(block):
                todo += _entries(block, block._members)[::-1]  # Their places name the sub-tape.
                continue
            origin = None if hasattr(block, "_members") else self.origin(block)
            found.append((block, inner, origin))
        places = Places(group, [(at[0], at[1:]) for *_, at in found if at], self.headings)
        for block, inner, origin in found:
            parent = places.group(*origin) if origin else group
            if inner is None and hasattr(block, "tf_get_blocks"):
                inner = block.tf_get_blocks()
            scope = Group(readable(block_label(block)), GroupKind.BLOCK)
            if inner is not None:
                self._add_parts(scope, block, inner)
            if scope.children:
                parent.children.append(scope)
            if not hasattr(block, "_members"):
                self._add_block(scope if scope.children else parent, block, origin)
        places.finish()
        self.open.remove(id(owner))

    def _is_recorded(self, block: Any) -> bool:
        while getattr(block, "_members", None):
            block = block._members[0]
        return self.origin(block) is not None

    def _add_block(self, group: Group, block: Any, origin: tuple[Graph, int] | None) -> None:
        label, operation, source, op = block_label(block), type(block).__name__, None, None
        if origin is not None:
            graph, index = origin
            label, source, op = node_label(graph, index), graph.sources[index], graph.ops[index]
            operation = operation if op is None else op.name
        if op is not None and op.inner is not None:
            group.children.append(group := Group(readable(label), GroupKind.BLOCK))
            self._add_graph(group, op.inner)
        dependencies, outputs = block.get_dependencies(), block.get_outputs()
        inputs = [self._edge(group, variable) for variable in dependencies]
        forms = tuple(map(form_of, dependencies)), tuple(map(form_of, outputs))
        key = label, operation, self.role, forms, source_key(source)
        if key not in self.looks:
            look = Look(readable(label), readable(operation), self.role, "", *forms, source)
            self.looks[key] = look
        node = Node(self.looks[key], inputs)
        self.edges.update({variable: (node, port) for port, variable in enumerate(outputs)})
        self.blocks.append(node)
        group.children.append(node)

    def _edge(self, group: Group, variable: Any) -> Edge:
        edge = self.edges.get(variable) or self.outer_edge(variable)
        if edge is None:
            name = value_name(variable)
            look = Look("input", None, Role.INPUT, results=(form_of(variable),))
            node = Node(look if name is None else replace(look, label=readable(name)), [])
            if name is not None or not self.edges:
                self.top.children.insert(0, node)
            else:
                group.children.append(node)
            edge = self.edges[variable] = node, 0
        return edge


def _entries(owner: Any, parts: Any) -> list[tuple[Any, Any]]:
    """What `tf_get_blocks` gave, as pairs of a block and its parts, or None if it names none."""
    if parts is None:
        return []
    if _is_block(parts):
        return [(parts, None)]
    if isinstance(parts, tuple) and len(parts) == 2 and _is_block(parts[0]):  # noqa: SIM102
        if not _is_block(parts[1]):
            return [parts]
    if isinstance(parts, Iterable) and not isinstance(parts, str):
        return [entry for part in parts for entry in _entries(owner, part)]
    raise InputError(
        f"tf_get_blocks() of {type(owner).__name__} gave a {type(parts).__name__}. Return a "
        f"block, a pair (block, sub_blocks), or a list of those."
    )


def _is_block(thing: Any) -> bool:
    return hasattr(thing, "get_dependencies")
