"""Writes a picture as a tree of text."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from unicodedata import combining, east_asian_width

from tapekit.console import printable
from tapekit.errors import bytes_text
from tapekit.view.outline import Outline, is_plain_statement
from tapekit.view.picture import NO_BADGE, Group, GroupKind, Node, Role
from tapekit.view.words import Text, alarm_text, line_text, readable, shapes_text, signature_text

_MARKS = {
    Role.UNUSED: "UNUSED CONTROL",
    Role.STOP: "STOP",
    Role.CONTROL: "control",
    Role.OUTPUT: "output",
    Role.PRUNED: "pruned",
    Role.INPUT: "input",
}


def summary(outline: Outline, remarks: Iterable[str]) -> Text:
    readings = ["value", "|adjoint|"] if outline.badges else []
    rows = [("", "contents", "kept", "line", *readings, "")]
    for item, branch in outline.rows():
        kept = outline.totals[item].kept
        size = bytes_text(kept) if kept else ""
        if isinstance(item, Node):
            look = item.look
            mark = _MARKS.get(look.role, "")
            note = ": ".join(filter(None, [mark if mark != look.label else "", look.note]))
            cells = signature_text(look), size, line_text(look.source), note
        elif is_plain_statement(item) and item not in outline.opened:
            note = outline.note(item)
            if outline.totals[item].roles == {Role.PRUNED}:
                note = f"{_MARKS[Role.PRUNED]}: {note}"
            contents = f"{outline.operations(item)} → {shapes_text(item.nodes()[-1].look.results)}"
            cells = contents, size, item.heading.line, note
        else:
            cells = outline.count_text(item), size, item.heading.line, outline.note(item)
        badge = outline.badges.get(item, NO_BADGE)
        readings = [badge.value, badge.adjoint] if outline.badges else []
        alarm = "" if item in outline.opened else alarm_text(badge)
        last = "; ".join(filter(None, [alarm, cells[-1]]))
        rows.append((branch + title(item), *cells[:-1], *readings, last))
    return Text("\n".join([table(rows, right={2}), *map(printable, remarks)]))


def title(item: Node | Group) -> str:
    if isinstance(item, Node):
        return item.look.label
    if item.kind is GroupKind.STATEMENT:
        return readable(item.heading.text)
    return f"{item.label} (sub-tape)" if item.kind is GroupKind.SUB_TAPE else item.label


def table(rows: Sequence[Sequence[str]], right: Container[int]) -> str:
    """Columns that line up. Those in `right` do so on the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows)]
    lines = []
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths)]
        cells = [g + c if i in right else c + g for i, (c, g) in enumerate(zip(row, gaps))]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)
