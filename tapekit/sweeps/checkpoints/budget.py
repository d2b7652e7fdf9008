"""What a checkpointed sweep holds in memory, and how many snapshots a budget leaves room for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import accumulate

import numpy as np

from tapekit.errors import CheckpointError, bytes_text
from tapekit.graph.wiring import LEAF
from tapekit.ir.pruning import deaths
from tapekit.ir.types import Slots
from tapekit.sweeps.checkpoints.lifetimes import Lifetimes, read_by_derivatives
from tapekit.sweeps.store import ELSEWHERE, Store
from tapekit.sweeps.subgraph import function_of


def too_small(budget: int, needed: int, constants: int, objects: int = 0) -> CheckpointError:
    foreign = f", and {bytes_text(objects)} of objects that blocks refer to" if objects else ""
    return CheckpointError(
        f"The budget of {bytes_text(budget)} is below the {bytes_text(needed)} that one time step "
        f"needs, together with what cannot be computed again ({bytes_text(constants)} of plain "
        f"arrays{foreign}). Enable checkpointing with more memory, or make the time steps "
        f"smaller."
    )


def measured(store: Store, slot: int) -> int:
    """The bytes of a value that is in the store. A foreign one counts 8 for each entry."""
    value = store.values[slot]
    if value is not ELSEWHERE:
        return int(getattr(value, "nbytes", 0))
    output = store.graph.variables[slot].output
    with suppress(NotImplementedError, AttributeError):
        return 8 * int(output._ad_dim())
    with suppress(NotImplementedError, AttributeError):
        return 8 * len(output._ad_to_list(output))
    return 0


class Usage:
    """What the parts of a checkpointed sweep take, in bytes.

    `sizes` has the bytes of the dropped values that are no arrays.
    """

    def __init__(self, store: Store, lifetimes: Lifetimes, sizes: Mapping[int, int]) -> None:
        self._store, self._sizes = store, sizes
        graph, kept = store.graph, store.kept
        slots = [s for s, is_kept in enumerate(kept) if is_kept and not graph.is_constant(s)]
        inputs = self._bytes(s for s in slots if graph.wiring.producer[s] == LEAF)
        self.kept = self._bytes(slots)
        self.objects = self._bytes(
            {
                id(variable.output): slot
                for slot, variable in list(graph.variables.made.items())
                if graph.specs[slot] is None
            }.values()
        )
        """The user's own objects of foreign types, which their block variables keep alive."""
        self.derivatives = inputs + self._bytes(lifetimes.lasting)
        """One derivative of each input and long-lived value."""
        pairs = zip(lifetimes.handed_on, lifetimes.expiring)
        self.snapshot = max(accumulate(self._dropped(a) - self._dropped(b) for a, b in pairs))
        self.all_needs = self.step = self.second_order = 0
        """What the derivatives of all steps read; what one running step takes, with its incoming
        values and their adjoints; and what a Hessian action adds to a step."""
        counted = bytearray(len(kept))
        for nodes, handed_on in zip(
            map(np.ndarray.tolist, lifetimes.by_step()), lifetimes.handed_on
        ):
            needs = read_by_derivatives(graph, nodes)
            self.all_needs += self._dropped(slot for slot in needs if not counted[slot])
            np.frombuffer(counted, bool)[list(needs)] = True
            running = self._dropped(needs) + self._peak(nodes, handed_on) + 2 * self.snapshot
            computed = (slot for slot in needs if graph.wiring.producer[slot] != LEAF)
            bends = sum(self._derivative_bytes(slot) * (1 + kept[slot]) for slot in computed)
            self.step, self.second_order = max(self.step, running), max(self.second_order, bends)
        del self._store

    def _bytes(self, slots: Iterable[int]) -> int:
        store, total = self._store, 0
        for slot in slots:
            if slot in self._sizes:
                total += self._sizes[slot]
            elif store.values[slot] is not None:
                total += measured(store, slot)
            elif (spec := store.graph.specs[slot]) is not None:
                total += spec.size * spec.dtype.itemsize
        return total

    def _derivative_bytes(self, slot: int) -> int:
        """By the spec, since a factorisation or a trajectory is far larger than its derivative."""
        spec = self._store.graph.specs[slot]
        return self._bytes([slot]) if spec is None else spec.size * spec.dtype.itemsize

    def _dropped(self, slots: Iterable[int]) -> int:
        return self._bytes(slot for slot in slots if not self._store.kept[slot])

    def _peak(self, nodes: list[int], handed_on: Slots) -> int:
        function, now, peak = function_of(self._store.graph, nodes), 0, 0
        lasting = [*handed_on, *function.captured]
        for node, dead in zip(function.nodes, deaths(function.nodes, lasting)):
            now += self._dropped(node.outputs)
            peak = max(peak, now)
            now -= self._dropped(dead)
        return peak

    def snapshots_within(self, budget: int, constants: int, lanes: int) -> int | None:
        """How many snapshots fit in `budget`, or None if everything does.

        `lanes` is 1 for a gradient, and 2 if each value has a tangent too.
        """
        needed = constants + self.objects + self.kept + (2 * lanes - 1) * self.derivatives
        needed += lanes * self.step + (lanes > 1) * self.second_order
        if needed > budget:
            raise too_small(budget, needed, constants, self.objects)
        room = (budget - needed) // lanes
        # The snapshot of the first step is empty.
        return None if self.all_needs <= room else 1 + room // max(self.snapshot, 1)
