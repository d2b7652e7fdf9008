"""Puts readings on a picture. What stands for many nodes shows the worst of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from math import inf, isfinite, isnan

from tapekit.view.picture import Alarm, Badge, Badges, Group, Node
from tapekit.view.values.alarms import Raised
from tapekit.view.values.readings import Readings
from tapekit.view.values.states import Timeline
from tapekit.view.words import line_text

_URGENCY = {None: 0} | {alarm: len(Alarm) - k for k, alarm in enumerate(Alarm)}
_FLAWS = Alarm.NAN, Alarm.INFINITY


class BadgeMaker:
    def __init__(self, readings: Readings, timeline: Timeline, alarms: Iterable[Raised]) -> None:
        self.readings, self.timeline, self.graph = readings, timeline, readings.graph
        self.alarms: dict[int, tuple[Alarm, str]] = {}
        """By node."""
        for node, alarm, why in alarms:
            self.alarms.setdefault(node, (alarm, why))
        flawed = (node for node, (alarm, _) in self.alarms.items() if alarm in _FLAWS)
        self.worst_step = timeline.steps.get(min(flawed, default=-1))
        """Where a value first stops being finite. All nodes of that loop show that step."""

    def __call__(self, root: Group) -> Badges:
        badges: dict[Node | Group, Badge] = {}
        for group in reversed(root.groups()):
            for child in group.children:
                if isinstance(child, Node) and (badge := self._of_node(child)):
                    badges[child] = badge
            if inside := [badges[child] for child in group.children if child in badges]:
                result = next((badge for badge in reversed(inside) if badge.adjoint), inside[-1])
                worst = max(inside, key=lambda badge: _URGENCY[badge.alarm])
                badges[group] = Badge(result.value, result.adjoint, worst.remark, worst.alarm)
        return badges

    def _of_node(self, node: Node) -> Badge | None:
        members, outputs, alarms = node.members or [node], self.graph.wiring.outputs, self.alarms
        if raised := [member.index for member in members if member.index in alarms]:
            return self._alarmed(raised, len(members))
        if self.worst_step and len(members) > 1:
            then = [m for m in members if self.timeline.steps.get(m.index) == self.worst_step]
        else:
            then = []
        slots = [
            slot
            for member in then or members
            for slot in (outputs[member.index] if member.index >= 0 else [member.slot])
            if slot in self.readings.ranges or slot in self.readings.adjoints
        ]
        if not slots:
            return None
        slot = slots[0] if len(slots) == 1 else max(sorted(slots), key=self._badness)
        badge, step = self._of_slot(slot), len(members) > 1 and self.timeline.step_text(slot)
        return replace(badge, value=f"{badge.value} in {step}") if step and badge.value else badge

    def _badness(self, slot: int) -> tuple[float, ...]:
        """The first value that is not finite is the worst. Else it is the largest adjoint."""
        size, adjoint = self.readings.size(slot), self.readings.adjoints.get(slot, 0.0)
        if not isfinite(size):
            return (inf, inf)
        return (adjoint, size) if isfinite(adjoint) else (inf, 0.0)

    def _alarmed(self, nodes: list[int], among: int) -> Badge:
        node = max(sorted(nodes), key=lambda node: _URGENCY[self.alarms[node][0]])
        (alarm, why), slot = (
            self.alarms[node],
            max(self.graph.wiring.outputs[node], key=self._badness),
        )
        step = self.timeline.step_text(slot)
        if len(nodes) > 1:
            step = f"{len(nodes):,} of {among:,} times" + (step and f", from {step}")
        where = ", ".join(filter(None, [line_text(self.graph.sources[node]), step]))
        remark = f"{why} ({where})" if why and where else why or where
        return replace(self._of_slot(slot), remark=remark, alarm=alarm)

    def _of_slot(self, slot: int) -> Badge:
        ends, adjoint = self.readings.ranges.get(slot), self.readings.adjoints.get(slot)
        value, spec = "" if ends is None else _range_text(*ends), self.graph.specs[slot]
        if value and spec and spec.dtype.kind == "c":
            value = f"modulus {value}"
        return Badge(value, "" if adjoint is None else _number_text(adjoint))


def _number_text(number: float) -> str:
    return "NaN" if isnan(number) else f"{number + 0.0:.3g}"


def _range_text(low: float, high: float) -> str:
    one, other = _number_text(low), _number_text(high)
    return one if one == other else f"{one} … {other}"
