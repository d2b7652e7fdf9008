"""Turns recorded nodes into calls: of segments, of the interpreter, and scans of the same."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import compress, groupby
from typing import Any, cast

from tapekit.ad.scans import scan_rule
from tapekit.compile.closures import Closures
from tapekit.compile.families import find_families
from tapekit.compile.layout import Layout
from tapekit.compile.segment import Forward
from tapekit.compile.specialising import SegmentMaker
from tapekit.ir.builder import Builder
from tapekit.ir.calls import outlined
from tapekit.ir.function import Function, Node
from tapekit.ir.scan import Scan
from tapekit.sweeps.scans import Loop, Result, Runs
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph


class LayoutWithScans(Layout):
    """A layout in which a scan ends a unit, but does not count as an interpreted node."""

    def _leave_short_runs(self) -> None:
        ops = ((k, self.graph.ops[self.nodes[k]]) for k in list(self.reasons))
        scans = {k: self.reasons.pop(k) for k, op in ops if isinstance(op, Loop | Result)}
        if self.reasons:
            super()._leave_short_runs()
        self.reasons.update(scans)


class Fused:
    """The nodes of `layout`, which are the last of `flat`, as calls.

    `function` computes the same as `flat`. Its derivatives read the slots in `saves`.
    """

    def __init__(
        self,
        store: Store,
        flat: Function,
        layout: Layout,
        active: Collection[int],
        closures: Closures,
        checkpointing: Any,
    ) -> None:
        self.layout, self._active = layout, set(active)
        self._closures, self._checkpointing = closures, checkpointing
        self.families = find_families(layout, active)
        self.segments: list[Forward] = []
        self.steps: list[Fused] = []
        """Those of its scans."""
        self.saves = set[int]()
        whole, known = Builder(flat), len(flat.nodes) - len(layout.nodes)
        nodes, calls = flat.nodes[known:], defaultdict[int, list[Node]](list)
        maker = SegmentMaker(layout, store.values, self.families, whole)
        for family in self.families:
            segment, made = maker.make(family)
            self.segments.append(segment)
            calls.update({unit.start: [node] for unit, node in zip(family.units, made)})
            self.saves.update(slot for node in made for slot in segment.saves(node))
        runs = Runs([nodes[position] for position in sorted(layout.reasons)])
        for unit in layout.interpreted():
            for is_scan, own in groupby(nodes[unit.start : unit.stop], runs.has):
                if is_scan:
                    loops = (node for node in own if isinstance(node.op, Loop))
                    calls[unit.start] += [self._scan(node, runs, whole) for node in loops]
                else:
                    calls[unit.start].append(self._interpreted(flat, list(own)))
        for position in [position for position in layout.reasons if runs.has(nodes[position])]:
            del layout.reasons[position]
        whole.nodes += flat.nodes[:known]
        whole.nodes += [node for start in sorted(calls) for node in calls[start]]
        self.function = whole.finish(()).replace(inputs=flat.inputs, outputs=flat.outputs)

    def parts(self) -> Iterator[tuple[Fused, int]]:
        """Itself and the steps in it, with how often each runs."""
        yield self, self.layout.turns
        for step in self.steps:
            yield from step.parts()

    def _interpreted(self, flat: Function, nodes: Sequence[Node]) -> Node:
        add = self._closures.add
        own = [node._replace(op=node.op.compiled(add)) if node.op.inner else node for node in nodes]
        self.saves |= read_by_rules(own, self._active)
        return outlined(flat, own)

    def _scan(self, node: Node, runs: Runs, whole: Builder) -> Node:
        loop, results = cast(Loop, node.op), runs.results(node)
        step = self._step(loop, node, results)
        self.steps.append(step)
        scan = loop.of(step.function, loop.bound(self._checkpointing))
        inputs, outputs = scan.body.inputs, scan.body.outputs
        saves = step.saves.difference(scan.body.constants)
        at_hand = {*scan.slots.fixed, *scan.slots.xs, *outputs[scan.carries :]}
        scan = scan.saving(sorted(saves - at_hand))
        node = runs.replaced(node, scan, whole)
        rows = zip(node.outputs[scan.carries :], scan.body.outputs[scan.carries :])
        self.saves.update(outer for outer, inner in rows if inner in saves)
        # With snapshots, a further derivative starts from the first carries.
        read = set(inputs) if scan.bound else saves.difference(scan.slots.carries)
        self.saves.update(outer for outer, inner in zip(node.inputs, inputs) if inner in read)
        return node

    def _step(self, loop: Loop, node: Node, results: dict[int, int]) -> Fused:
        """The fused step of a scan.

        Outputs that nothing reads are not computed, and get stand-ins.
        """
        scan: Scan = loop.scan(None)
        flat, graph, positions = loop.flat, loop.step.graph, range(len(scan.specs))
        given = scan.narrowed(tuple(map(results.__contains__, positions)))[2]
        rule = scan_rule(
            scan,
            tuple(map(self._active.__contains__, node.inputs)),
            tuple([results.get(k) in self._active for k in positions]),
        )
        varying = list(compress(flat.inputs, rule.active)), list(compress(flat.outputs, rule.given))
        ends = list(compress(flat.outputs, given))
        numbers = sorted(graph.wiring.upstream([*ends, *loop.checked]))
        # The cotangent of a fixed operand goes on from the sum of the later turns.
        lasting = [*ends, *scan.slots.fixed]
        steps, turns = [0] * len(numbers), self.layout.turns * scan.length
        layout = LayoutWithScans(graph, numbers, steps, flat.inputs, lasting, turns=turns)
        layout.made_at.update(dict.fromkeys(scan.slots.carries, -1))  # It costs room to save them.
        builder = Builder(flat)
        unread = [*scan.slots.carries, *[builder.constant(0.0).slot] * (len(given) - scan.carries)]
        outputs = [slot if on else other for slot, on, other in zip(flat.outputs, given, unread)]
        part = builder.finish(()).replace([flat.nodes[k] for k in numbers], flat.inputs, outputs)
        active = Subgraph(graph, *varying).active
        return Fused(loop.step.store, part, layout, active, self._closures, self._checkpointing)


def read_by_rules(nodes: Iterable[Node], active: set[int]) -> set[int]:
    """The slots whose values the derivative rules of these nodes read."""
    slots = set[int]()
    for op, inputs, outputs, _ in nodes:
        both = inputs + outputs
        if not active.isdisjoint(outputs):
            mask = tuple(map(active.__contains__, inputs))
            slots.update(both if op.is_multiple else [both[k] for k in op.kept(mask)])
    return slots
