"""All that the sweeps of one compiled path have in common."""

from __future__ import annotations

from collections.abc import Collection
from operator import attrgetter

from tapekit.compile.linking.stretches import Stretch
from tapekit.compile.segments.families import find_families
from tapekit.compile.segments.layout import Layout, Unit
from tapekit.compile.segments.specialising import TemplateMaker
from tapekit.sweeps.plan import Plan
from tapekit.sweeps.store import Store


class CompiledProgram:
    """`steps` holds the units of each time step. `lasting` values are computed once and stay."""

    def __init__(
        self,
        store: Store,
        plan: Plan,
        layout: Layout,
        targets: Collection[int],
        count: int = 1,
        lasting: Collection[int] = (),
    ) -> None:
        self.store, self.plan, self.layout = store, plan, layout
        read = store.graph.wiring.read_by(layout.nodes).union(targets).difference(layout.made_at)
        self.boundary = [slot for slot in read if not layout.is_constant(slot)]
        """What the store has to supply, and the guards that only other leaves can flip."""
        self.families = find_families(layout, plan.active)
        maker = TemplateMaker(layout, store.values, self.families)
        self.templates = [maker.make(family) for family in self.families]
        segments = [unit for family in self.families for unit in family.units]
        self.stretches = {unit: Stretch(store, layout, unit, plan) for unit in layout.stretches()}
        self.steps: list[list[Unit]] = [[] for _ in range(count)]
        for unit in sorted([*segments, *self.stretches], key=attrgetter("start")):
            self.steps[unit.step].append(unit)
        self.read_by_kernels = {slot for unit in segments for slot in unit.inputs}
        self.made_by_kernels = {slot for unit in segments for slot in unit.outputs}
        self.lasting = {*lasting, *layout.results, *plan.inputs}
