"""The sweeps of a tape that read their seeds from block variables, and leave results there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from tapekit.ad.batches import require_room
from tapekit.errors import InputError
from tapekit.ir.types import Shape, Slots, Value, Values, is_continuous
from tapekit.ops.foreign_values import detached
from tapekit.sweeps.foreign_vectors import from_matrices, shape_of, to_matrices
from tapekit.sweeps.jacobians.dense import unit_seeds
from tapekit.sweeps.point import Point
from tapekit.sweeps.progress import Progress
from tapekit.tape.path import Path
from tapekit.tape.recorder import Recorder


@dataclass
class SeededSweeps:
    """The sweeps between `inputs` and `outputs`. They can be repeated in any order.

    What an earlier sweep left on a variable is no seed. To tell, the recorder's notes hold each
    result and the seed that it replaced, by the attribute's name and the slot.
    """

    recorder: Recorder
    inputs: Slots | None
    outputs: Slots | None
    within: frozenset[int] | None
    progress: Progress

    def adjoint(self) -> None:
        given = self._given("adj_value", self.outputs)
        self.recorder.notes["weights", tuple(given)] = given
        point = self._at_point(self.path(self.sources(), tuple(given)))
        slots = point.reachable(by_tangents=False)
        self._leave("adj_value", slots, point.gradient(self._seeds(given), slots), given)

    def tangent(self) -> None:
        given = self._given("tlm_value", self.inputs)
        point = self._at_point(self._path_from(given, self.outputs))
        slots = point.reachable(by_tangents=True)
        self._leave("tlm_value", slots, point.tangent(self._seeds(given), None, slots), given)

    def hessian(self, default_weights: bool) -> None:
        """It repeats the first-order sweeps from their seeds, as their results may be old."""
        weights = self._given("adj_value", self.outputs)
        if not weights and default_weights and self.outputs:
            remembered = self.recorder.notes.get(("weights", self.outputs))
            weights = remembered or {slot: self._ones(slot) for slot in self.outputs}
        given = self._given("hessian_value", self.outputs)
        if given and not weights:
            raise InputError(
                "A Hessian sweep needs the weights of its outputs. Set adj_value on each output's "
                "block variable, or use ReducedFunctional.hessian."
            )
        directions = self._given("tlm_value", self.inputs)
        point = self._at_point(self.path(self.sources(), tuple({**weights, **given})))
        slots = point.reachable(by_tangents=False)
        g, t, h = map(self._seeds, (weights, directions, given))
        found = point.hessian(g, t, h, slots)
        self._leave("hessian_value", slots, found, given)

    def matrix(self) -> None:
        graph, given = self.recorder.store.graph, self._given("tlm_matrix", self.inputs)
        path = self._path_from(given, self.outputs)
        inputs = () if given else self.inputs or ()
        columns = self._columns(given) if given else [shape_of(graph, slot) for slot in inputs]
        point, width = self._at_point(path), sum(map(prod, columns))
        require_room(sum(prod(shape_of(graph, slot)) for slot in point.function.active), width)
        seeds = {slot: from_matrices(graph, slot, given[slot], columns) for slot in given}
        slots, seeds = point.reachable(True), seeds or unit_seeds(graph, inputs, columns, 0, width)
        found = zip(slots, point.tangent(seeds, columns, slots))
        results = {slot: to_matrices(graph, slot, batch, columns) for slot, batch in found}
        self._record("tlm_matrix", results, given)

    def _columns(self, given: Mapping[int, Any]) -> list[Shape]:
        """The shapes of the inputs that seeded matrices refer to."""
        graph, shapes = self.recorder.store.graph, {}
        for slot, matrices in given.items():
            if not isinstance(matrices, list | tuple):
                raise InputError("A tlm_matrix must be a list, with an entry for each input.")
            for i, matrix in enumerate(matrices):
                if matrix is not None:
                    shapes[i] = np.shape(matrix)[len(shape_of(graph, slot)) :]
        return [shapes.get(i, ()) for i in range(max(map(len, given.values())))]

    def sources(self) -> Slots:
        """The inputs, or else all that the tape reads from outside, and its marked controls."""
        if self.inputs is not None:
            return self.inputs
        store, graph = self.recorder.store, self.recorder.store.graph
        outside: Iterable[int] = self.recorder.leaves.values()
        if self.within is not None:
            outside = graph.wiring.read_by(self.within) - graph.wiring.written_by(self.within)
        marked = [slot for slot in store.given if graph.variables[slot].is_control]
        linked = set(graph.placeholders)
        return tuple(
            slot
            for slot in dict.fromkeys([*outside, *marked])
            if graph.variables[slot] is not None and slot not in linked
            if is_continuous(graph.specs[slot])
        )

    def path(self, inputs: Slots, outputs: Slots | None) -> Path:
        store, has_controls = self.recorder.store, self.inputs is not None
        return Path(store, inputs, outputs, within=self.within, has_controls=has_controls)

    def _path_from(self, given: Mapping[int, Value], outputs: Slots | None) -> Path:
        """The path from the `given` seeds.

        One that follows another is added to the tangent there.
        """
        path = replace(self.path(self.inputs or (), outputs), has_controls=True)
        wiring, missing = self.recorder.store.graph.wiring, set(given).difference(path.inputs)
        while missing:
            first = missing - wiring.written_by(wiring.downstream(missing))
            path = replace(path, inputs=path.inputs + tuple(sorted(first)))
            missing -= path.subgraph().active
        return path

    def _at_point(self, path: Path) -> Point:
        self.hold_controls()
        return path.point(self.progress)

    def hold_controls(self) -> None:
        store = self.recorder.store
        if store.given:
            store.hold_given(self.sources())

    def _ones(self, slot: int) -> Value:
        spec = self.recorder.store.graph.specs[slot]
        return 1.0 if spec is None else np.ones(spec.shape)

    def _given(self, name: str, slots: Slots | None) -> dict[int, Value]:
        graph, left = self.recorder.store.graph, self.recorder.notes.get(name, {})
        candidates: Iterable[int] = sorted(graph.variables.made) if slots is None else slots
        if slots is None and self.within is not None:
            candidates = graph.wiring.read_by(self.within) | graph.wiring.written_by(self.within)
        given = {}
        for slot in candidates:
            value = getattr(graph.variables.made.get(slot), name, None)
            if value is not None:
                result, seed = left.get(slot, (None, None))
                if (value := seed if value is result else value) is not None:
                    given[slot] = value
        return given

    def _seeds(self, given: Mapping[int, Value]) -> dict[int, Value]:
        graph, seeds = self.recorder.store.graph, {}
        for slot, value in given.items():
            if (spec := graph.specs[slot]) is None:
                seeds[slot] = detached(value)
            else:
                value = np.full(spec.shape, value) if isinstance(value, int | float) else value
                seeds[slot] = graph.variables[slot].as_derivative(value, "seed")
        return seeds

    def _leave(self, name: str, slots: Slots, found: Values, given: Mapping[int, Value]) -> None:
        specs, results = map(self.recorder.store.graph.specs.__getitem__, slots), {}
        for slot, spec, value in zip(slots, specs, found):
            results[slot] = np.array(value) if spec and spec.shape and value is not None else value
        self._record(name, results, given)

    def _record(self, name: str, results: Mapping[int, Value], given: Mapping[int, Value]) -> None:
        variables, notes = self.recorder.store.graph.variables, self.recorder.notes
        for slot, (result, seed) in notes.get(name, {}).items():
            if getattr(variables[slot], name) is result:
                setattr(variables[slot], name, seed)
        left = notes[name] = {}
        for slot, result in results.items():
            if result is not None:
                setattr(variables[slot], name, result)
                left[slot] = result, given.get(slot)
