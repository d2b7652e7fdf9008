"""Groups the units that can share their code, and chooses the groups that are worth compiling."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tapekit.compile.layout import Layout, Structure, Unit

_MOST_CODE, _MOST_UNREPEATED_CODE, _CODE_OF_A_KERNEL = 2500, 800, 12
"""In nodes. They bound the time that compiling takes."""

_MOST_VARIANTS = 8


@dataclass(eq=False)
class Family:
    structure: Structure
    units: list[Unit]
    live: frozenset[int]
    """The statements whose values later units read."""
    active: frozenset[int]
    """Among those, and among the inputs as `~k`, the ones with derivatives."""

    @property
    def length(self) -> int:
        return len(self.structure.tokens)


def find_families(layout: Layout, active: Collection[int]) -> list[Family]:
    """The families worth compiling. The nodes of the others are left to the interpreter."""
    found: dict[Structure, dict[Hashable, Family]] = defaultdict(dict)
    for unit in layout.runs():
        structure, written = layout.structure(unit), layout.written(unit)
        live = frozenset(k for k, slot in enumerate(written) if layout.outlives(slot, unit))
        varying = [~k for k, slot in enumerate(unit.inputs) if slot in active]
        roles = live, frozenset(varying + [k for k in live if written[k] in active])
        variants = found[structure]
        if roles not in variants:
            variants[roles] = Family(structure, [], *roles)
        variants[roles].units.append(unit)
    merged = (family for variants in found.values() for family in _merged(variants.values()))
    return _affordable(layout, [part for family in merged for part in _by_starts(layout, family)])


def _merged(variants: Iterable[Family]) -> list[Family]:
    """A first or last turn that does less than the others can use their code."""
    kept: list[Family] = []
    for family in sorted(variants, key=lambda f: (-len(f.units), -len(f.live) - len(f.active))):
        host = next((f for f in kept if family.live <= f.live and family.active <= f.active), None)
        if host is None:
            kept.append(family)
        else:
            host.units += family.units
    return kept


def _by_starts(layout: Layout, family: Family) -> Iterator[Family]:
    """Splits a family whose offsets follow a few patterns, as in red-black sweeps.

    Each pattern then gets its own code, with the offsets as constants.
    """
    groups = defaultdict(list)
    for unit in family.units:
        groups[layout.starts(unit)].append(unit)
    if len(groups) > 9 or 4 * len(groups) > len(family.units) or len(groups) * family.length > 200:
        yield family
    else:
        for units in groups.values():
            yield Family(family.structure, units, family.live, family.active)


def _affordable(layout: Layout, families: Sequence[Family]) -> list[Family]:
    graph = layout.graph

    def program_part(family: Family) -> Hashable:
        return graph.sources[layout.nodes[family.units[0].start]]

    def gain(family: Family) -> float:
        sizes = [graph.spec(slot).size for slot in layout.written(family.units[0])]
        return len(family.units) * (2000 + sum(sizes) / len(sizes))

    runs = {family: layout.turns * len(family.units) for family in families}
    rare = Counter(program_part(family) for family in families if runs[family] <= 2)
    chosen, code, unrepeated = [], 0, 0
    for family in sorted(families, key=gain, reverse=True):
        cost, once = family.length + _CODE_OF_A_KERNEL, runs[family] == 1
        if runs[family] <= 2 and rare[program_part(family)] > _MOST_VARIANTS:
            reason = "its shapes or its blocks differ from turn to turn"
        elif code + cost > _MOST_CODE or (once and unrepeated + cost > _MOST_UNREPEATED_CODE):
            reason = "it runs too seldom to repay the time to compile it"
        else:
            chosen.append(family)
            code, unrepeated = code + cost, unrepeated + once * cost
            continue
        for unit in family.units:
            layout.leave(unit, reason)
    return chosen
