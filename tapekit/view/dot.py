"""Writes a picture for Graphviz."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import suppress
from html import escape
from textwrap import wrap

import graphviz

from tapekit.errors import bytes_text
from tapekit.view.files import ExportError
from tapekit.view.outline import Outline, is_plain_statement
from tapekit.view.picture import NO_BADGE, Alarm, Badge, Group, GroupKind, Node, Role
from tapekit.view.words import (
    alarm_text,
    line_text,
    readable,
    shape_text,
    shapes_text,
    signature_text,
)

_SHORT, _LONG = 300, 1500
"""Total lengths of the edges, past which a layout is rougher, and past which scopes close."""
_WIDTH = 60
"""Of a label, in characters."""
_FONT = "Helvetica"
_INK, _FAINT = "#1f2933", "#66727f"
_COLOURS = {  # Fill and outline.
    Role.UNUSED: ("#ffc9c9", "#c92a2a"),
    Role.STOP: ("#ffd8a8", "#d9480f"),
    Role.CONTROL: ("#b2f2bb", "#2b8a3e"),
    Role.OUTPUT: ("#e5dbff", "#5f3dc4"),
    Role.PATH: ("#d0ebff", "#1864ab"),
    Role.BLOCK: ("#d0ebff", "#1864ab"),
    Role.PRUNED: ("#f8f9fa", "#adb5bd"),
    Role.INPUT: ("#fff9db", "#8a7a33"),
    Role.VALUE: ("#fff9db", "#8a7a33"),
}
_ALARMS = {
    Alarm.NAN: ("#ff8787", "#a51111"),
    Alarm.INFINITY: ("#ff8787", "#a51111"),
    Alarm.NO_SLOPE: ("#faa2c1", "#a61e4d"),
    Alarm.BLOWS_UP: ("#ffa94d", "#b34700"),
    Alarm.DIES: ("#ffe066", "#343a40"),
}
_CLUSTERS = {
    GroupKind.SCOPE: {"style": "rounded", "color": "#868e96"},
    GroupKind.CALL: {"style": "rounded,filled", "color": "#0c8599", "fillcolor": "#0c85990a"},
    GroupKind.STATEMENT: {"style": "rounded,dashed", "color": "#868e96"},
    GroupKind.SUB_TAPE: {"style": "rounded,bold", "color": "#495057"},
    GroupKind.BLOCK: {"style": "rounded,filled", "color": "#1864ab", "fillcolor": "#f5faff"},
    GroupKind.LOOP: {"style": "rounded,bold,filled", "color": "#9c36b5", "fillcolor": "#fdf8ff"},
    GroupKind.RANGE: {"style": "rounded,dotted", "color": "#adb5bd"},
}
_CARRIED = "#9c36b5"
_HUB = {"color": _CARRIED, "fontcolor": _CARRIED, "fontsize": "9", "margin": "0.03"}


def render(outline: Outline, ending: str) -> bytes:
    """The contents of a file with that ending: dot, svg, pdf or png."""
    # Layout takes minutes with many long edges, and nobody could follow them.
    while (draft := _Drawing(outline)).is_tangled and outline.close_some():
        pass
    drawing = draft.graph
    if ending == "dot":
        return str(drawing.source).encode()
    try:
        with suppress(graphviz.CalledProcessError):
            return bytes(drawing.pipe(format=ending, quiet=True))
        drawing.attr(splines="line")  # Its router of curves gives up on some tangles.
        return bytes(drawing.pipe(format=ending, quiet=True))
    except graphviz.ExecutableNotFound:
        raise ExportError(
            f"A .{ending} picture needs Graphviz's program `dot`. Install it with `apt install "
            f"graphviz`, `brew install graphviz` or `conda install graphviz`, or write a .dot "
            f"file or a TensorBoard log, which need no program."
        ) from None
    except graphviz.CalledProcessError as error:
        raise ExportError(f"Graphviz failed: {error}. Try a smaller depth=.") from error


class _Drawing:
    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        # Names are never ids: a colon in one would be read as a port.
        self.ids = {item: f"n{number}" for number, (item, _) in enumerate(outline.rows())}
        self.parents = {child: group for group in outline.opened for child in group.children}
        self.homes = {child: group for group in outline.root.groups() for child in group.children}
        self.boxes = {
            node: item
            for item in self.parents
            if item not in outline.opened
            for node in ([item] if isinstance(item, Node) else item.nodes())
        }
        """What each node is drawn as: itself, or a closed group."""
        self.boxes.update(_copies(outline.root))
        self.clusters = {g: graphviz.Digraph(f"cluster_{self.ids[g]}") for g in outline.opened}
        self.graph = self.clusters[outline.root] = graphviz.Digraph(
            "tape",
            graph_attr={"fontname": _FONT, "ranksep": "0.25", "nodesep": "0.2", "newrank": "true"},
            node_attr={"fontname": _FONT, "fontsize": "11", "fontcolor": _INK, "height": "0.3"},
            edge_attr={"fontname": _FONT, "fontsize": "9", "fontcolor": _FAINT, "arrowsize": "0.7"},
        )
        self.edges: dict[tuple[str, str], dict[str, str]] = {}
        self.back_edges: list[tuple[str, str]] = []
        self._add_edges()
        self._add_carried()
        self._add_boxes()
        length = self._length()
        self.is_tangled = length > (_LONG if outline.depth is None else 3 * _LONG)
        if length > _SHORT:
            self.graph.attr(nslimit="2", splines="line" if self.is_tangled else "true")
        for ends, style in self.edges.items():
            if length > _SHORT and "label" in style:
                style["xlabel"] = style.pop("label")  # It takes no row of its own.
            self.graph.edge(*ends, **style)
        # Drawn from the reader, which so stays above. `dot` often fails on an edge that goes up.
        for start, reader in self.back_edges:
            self.graph.edge(reader, start, color=_CARRIED, style="dashed", dir="back")
        self.graph.attr(label=_legend(outline, bool(self.back_edges)), labelloc="b", fontsize="10")

    def _length(self) -> int:
        """About how many rows the edges cross, which is what a layout costs."""
        rows: Counter[str] = Counter()
        for start, end in self.edges:
            rows[end] = max(rows[end], rows[start] + 1)
        return sum(abs(rows[end] - rows[start]) for start, end in (*self.edges, *self.back_edges))

    def _add_boxes(self) -> None:
        outline, clusters = self.outline, self.clusters
        for group, cluster in reversed(clusters.items()):
            if group is not outline.root:
                label = _label(_title(group), _facts(outline, group), group.note, beside=True)
                cluster.attr(label=label, labeljust="l", labelloc="t", **_CLUSTERS[group.kind])
            for child in group.children:
                badge = outline.badges.get(child, NO_BADGE)
                if isinstance(child, Node):
                    if self.boxes[child] is child:
                        cluster.node(self.ids[child], **_badged(_node(child), badge))
                elif child in clusters:
                    cluster.subgraph(clusters[child])
                else:
                    cluster.node(self.ids[child], **_badged(_closed(outline, child), badge))

    def _add_edges(self) -> None:
        for node, box in self.boxes.items():
            for maker, port in node.inputs:
                start, look = self.boxes[maker], maker.look
                style = {"color": _INK}
                if Role.PRUNED in (look.role, node.look.role):
                    style = {"color": _COLOURS[Role.PRUNED][1]}
                elif look.role is Role.STOP:
                    style = {"color": _COLOURS[Role.STOP][1], "style": "dotted"}
                # A node shows the shape of its one result itself.
                words = self._variable(maker, box)
                is_shown = isinstance(start, Node) or is_plain_statement(start)
                if (
                    is_shown
                    and isinstance(start, Group)
                    and words == ", ".join(start.heading.names)
                ):
                    words = ""
                if not words and (not is_shown or len(look.results) > 1):
                    words = shape_text(look.results[min(port, len(look.results) - 1)])
                if words:
                    style["label"] = f"< {_text(words)}>"
                ends = self.ids[start], self.ids[box]
                if start is not box and self.edges.get(ends, {}).get("color") != _INK:
                    self.edges[ends] = style

    def _variable(self, maker: Node, end: Node | Group) -> str:
        """What the box `end` calls a value, which may have come out of functions."""
        around = {end}
        while end in self.homes:
            around.add(end := self.homes[end])
        item: Node | Group = maker
        names: tuple[str, ...] = ()
        while (item := self.homes[item]) not in around:
            if item.kind in (GroupKind.CALL, GroupKind.STATEMENT):
                names = tuple(n for n in names if n in item.heading.names) or item.heading.names
        return readable(", ".join(names), 25) if names else ""

    def _add_carried(self) -> None:
        """What many boxes read from an earlier step goes back once, and fans out from there."""
        readers: dict[Node | Group, dict[Node | Group, None]] = defaultdict(dict)
        makers: dict[Node | Group, Node] = {}
        for node, box in self.boxes.items():
            for maker, _ in node.carried:
                if (start := self.boxes[maker]) is not box or not _has_loop(box):
                    readers[start][box], makers[start] = None, maker
        room = self.outline.room - len(set(self.boxes.values()))
        for start, boxes in readers.items():
            ends = [self.ids[box] for box in boxes]
            if len(ends) > 2 and (room := room - 1) >= 0:
                hub = f"{self.ids[start]}_earlier"
                name = self._variable(makers[start], self.outline.root) or "state"
                self.clusters[self._around([start, *boxes])].node(hub, f"<{_text(name)}>", **_HUB)
                self.edges.update({(hub, end): {"color": _CARRIED} for end in ends})
                self._start_through(hub, list(boxes))
                ends = [hub]
            self.back_edges += [(self.ids[start], end) for end in ends]

    def _start_through(self, hub: str, readers: list[Node | Group]) -> None:
        """Route the loop's initial state through `hub` too, if all `readers` read it."""
        starts: list[set[Node | Group]] = []
        for reader in readers:
            nodes = [reader] if isinstance(reader, Node) else reader.nodes()
            read = [
                (self.boxes[maker], _is_start(maker, n)) for n in nodes for maker, _ in n.inputs
            ]
            starts.append({box for box, _ in read} - {box for box, first in read if not first})
        for start in sorted(self.ids[box] for box in set.intersection(*starts))[:1]:
            ends = [(start, self.ids[reader]) for reader in readers]
            if all(pair in self.edges for pair in ends):
                self.edges[start, hub] = [self.edges.pop(pair) for pair in ends][-1]

    def _around(self, items: list[Node | Group]) -> Group:
        """The innermost group that holds them all."""
        groups, levels = {self.parents[item] for item in items}, self.outline.opened
        while len(groups) > 1:
            groups.remove(deepest := max(groups, key=levels.__getitem__))
            groups.add(self.parents[deepest])
        return groups.pop()


def _node(node: Node) -> dict[str, str]:
    look = node.look
    fill, line = _COLOURS[look.role]
    style = {"fillcolor": fill, "color": line, "shape": "box", "margin": "0.1,0.04"}
    facts = [shapes_text(look.results), line_text(look.source)]
    if look.operation is None:
        style.update(shape="ellipse", style="filled", margin="0.03")
        if look.role is not Role.VALUE and not look.label.startswith(look.role.value):
            facts.insert(0, look.role.value)
    else:
        style["style"] = "filled,rounded,dashed" if look.role is Role.PRUNED else "filled,rounded"
    if look.role in (Role.UNUSED, Role.STOP):
        style["penwidth"] = "2.5"
    kept = f"{bytes_text(node.kept)} kept" if node.kept else ""
    style["tooltip"] = _tooltip(signature_text(look), kept, line_text(look.source, True))
    return {"label": _label(look.label, " · ".join(filter(None, facts)), look.note), **style}


def _closed(outline: Outline, group: Group) -> dict[str, str]:
    roles = outline.totals[group].roles
    shows = (Role.UNUSED, Role.STOP, Role.PATH, Role.BLOCK, *Role)
    fill, line = _COLOURS[next(role for role in shows if role in roles)]
    style = {"shape": "box3d", "style": "filled", "fillcolor": fill, "color": line}
    title, facts, heading = group.label, _facts(outline, group), group.heading
    if is_plain_statement(group):
        last = group.nodes()[-1].look
        # The text of a statement does not show the name of a block, as it does an operation.
        is_named = last.label != last.operation or not last.label.islower()
        named = outline.operations(group) if is_named else ""
        shape = shapes_text(last.results) if len(heading.names) < 2 else ""
        facts = " · ".join(filter(None, [named, shape, heading.line]))
        dashed = ",dashed" if roles == {Role.PRUNED} else ""
        style.update(shape="box", style=f"filled,rounded{dashed}", margin="0.1,0.04")
    if group.kind is GroupKind.STATEMENT:
        title = readable(heading.text, 3 * _WIDTH)
    if heading.text:
        style["tooltip"] = _tooltip(heading.text, outline.operations(group), heading.line)
    return {"label": _label(title, facts, outline.note(group)), **style}


def _has_loop(box: Node | Group) -> bool:
    return isinstance(box, Group) and any(inner.kind is GroupKind.LOOP for inner in box.groups())


def _is_start(maker: Node, reader: Node) -> bool:
    """Whether the usual step reads an earlier step's result in place of `maker`'s."""
    usual = reader.members[len(reader.members) // 2]
    return bool(reader.carried) and not any(made in maker.members for made, _ in usual.inputs)


def _copies(root: Group) -> dict[Node, Node]:
    """The copies that `trace` makes of its controls and outputs, each with that value."""
    nodes = [child for child in root.children if isinstance(child, Node)]
    pairs = [(maker, node) for node in nodes for maker, _ in node.inputs if maker in nodes]
    return {
        copy: value
        for first, second in pairs
        for copy, value, name in [(second, first, "array"), (first, second, "output")]
        if copy.look.operation == name and value.look.operation is None
    }


def _title(group: Group) -> str:
    return readable(group.heading.text) if group.kind is GroupKind.STATEMENT else group.label


def _tooltip(*parts: str) -> str:
    """Graphviz reads the escapes of a tooltip twice."""
    tip = " | ".join(filter(None, parts))
    return graphviz.nohtml(tip.replace("\\", "/").replace("&", "&amp;"))  # type: ignore[no-any-return]


def _badged(style: dict[str, str], badge: Badge) -> dict[str, str]:
    """A box's style, with readings under its label and the colour of their alarm."""
    readings = [badge.value, badge.adjoint and f"|adjoint| {badge.adjoint}"]
    lines = [_text(line) for line in readings if line]
    lines += [f"<b>{_text(line)}</b>" for line in wrap(alarm_text(badge), 44)]
    added = "".join(f'<br/><font point-size="9">{line}</font>' for line in lines)
    style = {**style, "label": f"{style['label'][:-1]}{added}>"}
    if badge.alarm:
        style["fillcolor"], style["color"] = _ALARMS[badge.alarm]
        style["penwidth"] = "2.5"
    return style


def _facts(outline: Outline, group: Group) -> str:
    kept = outline.totals[group].kept
    return outline.count_text(group) + (f" · {bytes_text(kept)}" if kept else "")


def _label(name: str, facts: str, note: str, beside: bool = False) -> str:
    rows = -(-len(name) // _WIDTH)
    parts = wrap(name, len(name) // rows + 10, break_on_hyphens=False) if rows > 1 else [name]
    lines = [f'<font point-size="{13 if beside else 11}"><b>{_text(p)}</b></font>' for p in parts]
    if facts:
        lines.append(f'<font point-size="9" color="{_FAINT}">{_text(facts)}</font>')
    if note:
        lines.append(f'<font point-size="9"><i>{_text(note)}</i></font>')
    end = '<br align="left"/>' if beside else "<br/>"
    return f"<{end.join(lines)}{end if beside else ''}>"


def _text(text: str) -> str:
    """Even inside a label with markup, a backslash starts an escape."""
    return escape(text).replace("\\", "\\\\")


def _legend(outline: Outline, has_loops: bool) -> str:
    roles = outline.totals[outline.root].roles if outline.is_functional else frozenset()
    cells = [
        f'<td bgcolor="{_COLOURS[role][0]}">{role.value}</td>'
        for role in (Role.CONTROL, Role.PATH, Role.OUTPUT, Role.PRUNED, Role.STOP, Role.UNUSED)
        if role in roles
    ]
    if has_loops:
        cells.append(f'<td><font color="{_CARRIED}">- - from an earlier step</font></td>')
    row = "".join(cells)
    return (
        f'<<table border="0" cellpadding="4" cellspacing="6"><tr>{row}</tr></table>>' if row else ""
    )
