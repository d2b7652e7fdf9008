"""Finds the step of each node, and the states: what one step of a loop hands to later ones."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from tapekit.graph.graph import Graph
from tapekit.view.picture import Group, GroupKind, Node
from tapekit.view.words import position

Steps = tuple[tuple[Group, int], ...]
"""The loops around a node, from the outside in, each with the number of the step."""


@dataclass
class State:
    """What one place in the program computes in each step of one run of a loop."""

    name: str
    site: Hashable
    outer: tuple[int, ...]
    """The steps of the loops around its own."""
    slots: dict[int, int] = field(default_factory=dict)
    """By step, in order."""


def steps_text(numbers: Iterable[int]) -> str:
    """Such as "step 300", or "step 300 › 2" in an inner loop."""
    return "step " + " › ".join(map(str, numbers))


class Timeline:
    """The steps and the names of the nodes of an unfolded picture."""

    def __init__(self, graph: Graph, root: Group) -> None:
        self.graph = graph
        self.steps: dict[int, Steps] = {}
        """By node, for those in loops."""
        self.names: dict[int, str] = {}
        """By slot: what the picture calls a value."""
        self._parents: dict[int | Group, Group] = {}
        stack: list[tuple[Steps, Group]] = [((), root)]
        for item, depth in root.walk():
            steps, parent = stack[depth]
            self._parents[item if isinstance(item, Group) else item.index] = parent
            if isinstance(item, Group):
                if item.kind is GroupKind.STEP:
                    steps = (*steps, (parent, item.number))
                stack[depth + 1 :] = [(steps, item)]
            else:
                self._note(item, steps)

    def _note(self, node: Node, steps: Steps) -> None:
        if node.slot >= 0:
            self.names[node.slot] = node.look.label
        elif node.index >= 0 and steps:
            self.steps[node.index] = steps

    def step_text(self, slot: int) -> str:
        """The step that computed a slot, in words. It is empty outside loops."""
        steps = self.steps.get(self.graph.wiring.producer[slot])
        return steps_text(number for _, number in steps) if steps else ""

    def states(self) -> list[State]:
        wiring = self.graph.wiring
        found: dict[tuple[Group, Hashable], State] = {}
        seen: Counter[Hashable] = Counter()
        for slot, (loop, step) in sorted(self._carried().items()):
            node = wiring.producer[slot]
            site = self._site(node), wiring.outputs[node].index(slot)
            seen[loop, site, step] += 1  # A function may be called for several states.
            key = site, seen[loop, site, step]
            if (loop, key) not in found:
                outer = self.steps[node][: self.steps[node].index((loop, step))]
                name = self.names.get(slot) or self._variable(node, loop)
                found[loop, key] = State(name, key, tuple(number for _, number in outer))
            found[loop, key].slots[step] = slot
        for (loop, _), state in found.items():
            self._add_last_step(state, loop)
        return [state for state in found.values() if len(state.slots) > 1]

    def _variable(self, node: int, loop: Group) -> str:
        """The name that a node's result is assigned to, in the function nearest to the loop."""
        group = self._parents[node]
        name = group.label if group.kind is GroupKind.STATEMENT else self.graph.label(node)
        while group is not loop:
            blocks = [other.index for other in group.nodes() if other.index >= 0]
            if len(group.heading.names) == 1 and blocks[-1] == node:
                (name,) = group.heading.names
            group = self._parents[group]
        return name

    def _add_last_step(self, state: State, loop: Group) -> None:
        """Add the state of a loop's last step. No step reads that, so its source line tells it."""
        graph, (step, slot) = self.graph, next(reversed(state.slots.items()))
        (number, now), (last, then) = self._ends[loop]
        if step != number:
            return
        maker = graph.wiring.producer[slot]
        now, then = (
            [n for n in nodes if self._site(n) == self._site(maker)] for nodes in (now, then)
        )
        if twin := dict(zip(now[::-1], then[::-1])).get(maker):
            state.slots[last] = graph.wiring.outputs[twin][graph.wiring.outputs[maker].index(slot)]

    def _site(self, node: int) -> Hashable:
        return position(self.graph.sources[node]), (op := self.graph.ops[node]) and op.name

    @cached_property
    def _ends(self) -> dict[Group, list[tuple[int, list[int]]]]:
        """By loop: its last two steps, each with its nodes."""
        loops = defaultdict[Group, dict[int, list[int]]](dict)
        for node, steps in self.steps.items():
            for loop, number in steps:
                loops[loop].setdefault(number, []).append(node)
        return {loop: list(steps.items())[-2:] for loop, steps in loops.items()}

    def _carried(self) -> dict[int, tuple[Group, int]]:
        """By slot: the loop in which a later step reads it, and its own step."""
        wiring, steps = self.graph.wiring, self.steps
        carried = {}
        for node, there in steps.items():
            for slot in wiring.inputs[node]:
                here = steps.get(wiring.producer[slot], there)
                for made, read in zip(here, there) if here is not there else ():
                    if made != read:
                        if made[0] is read[0]:
                            carried[slot] = made
                        break
        return carried
