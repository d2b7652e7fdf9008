"""Tests whether a block gives the same outputs from the same inputs."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from tapekit.ir.types import Value
from tapekit.sweeps.store import ELSEWHERE, Store
from tapekit.view.checks import sandbox
from tapekit.view.checks.differences import largest
from tapekit.view.spaces import OpaqueError, Vector, space_of

_TOLERANCE = 1e-7


class Replays:
    def __init__(self, store: Store) -> None:
        self.store, self.graph = store, store.graph
        self.lacks_recording = False
        """Whether some block could be compared only with its last replay."""

    def run(self, node: int, present: Collection[int], twice: bool) -> float | None:
        """Compute a node's outputs, and return their relative error if they differ from before.

        `present` are the outputs that the store has. Without any, it may run `twice` to compare.
        """
        store, graph = self.store, self.graph
        if graph.placeholders and set(graph.wiring.inputs[node]) & {*graph.placeholders}:
            sandbox.run(store, node)  # A Placeholder is read when it is used, and so may differ.
            return None
        expected = vectors(store, present)
        error = self._against_recording(node)
        sandbox.run(store, node)
        if error is not None:
            return error
        if twice and not expected:
            expected = vectors(store, graph.wiring.outputs[node])
            sandbox.run(store, node)
        return _error(store, expected)

    def _against_recording(self, node: int) -> float | None:
        """The error of a foreign block at its recorded inputs, once the point has left those."""
        store, graph = self.store, self.graph
        if graph.ops[node] is not None or not store.moved:
            return None
        ins, outs = graph.wiring.inputs[node], graph.wiring.outputs[node]
        recorded: dict[int, Value] = dict(zip(ins + outs, store.recorded.get(node, ())))
        if not recorded or any(
            value is None or (value is ELSEWHERE and (s in outs or graph.variables[s].moved))
            for s, value in recorded.items()
        ):
            self.lacks_recording = True
            return None
        saved = sandbox.Saved(store, ins + outs)
        try:
            for slot in ins:
                store.values[slot] = recorded[slot]
            sandbox.changed(store)
            sandbox.run(store, node)
            computed = (slot for slot in outs if slot not in store.held)
            return _error(store, {s: space_of(store, s).vector(recorded[s]) for s in computed})
        finally:
            saved.restore()
            sandbox.changed(store)


def vectors(store: Store, slots: Collection[int]) -> dict[int, Vector]:
    """The entries of those values that have any to give."""
    found = {}
    for slot in slots:
        spec = store.graph.specs[slot]
        if spec is None or spec.dtype != object:
            with suppress(OpaqueError):
                found[slot] = space_of(store, slot).get()
    return found


def _error(store: Store, expected: dict[int, Vector]) -> float | None:
    found = vectors(store, expected)
    for slot, one in expected.items():
        other = found[slot]
        if not np.array_equal(one, other, equal_nan=True):
            unequal = (one != other) & ~(np.isnan(one) & np.isnan(other))
            error = float(np.abs(one - other)[unequal].max() / max(largest(one), largest(other)))
            if not error <= _TOLERANCE:
                return error
    return None
