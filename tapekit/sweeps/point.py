"""The derivatives of a recorded function at one point, also where it has NaN, ties or kinks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from tapekit.ad.masking import has_nan, marked, masked, unmarked
from tapekit.ad.showing import See, shown
from tapekit.ad.stages import Stage, Stages
from tapekit.ad.variants import seeded, sided, steadied
from tapekit.errors import MissingRuleError, SolveError
from tapekit.graph.graph import Graph
from tapekit.ir.function import Function, memoised
from tapekit.ir.op import Op
from tapekit.ir.types import Shape, Slots, Value, is_complex
from tapekit.ops import kinks
from tapekit.ops.arithmetic import TieError
from tapekit.ops.base import total
from tapekit.sweeps.foreign import COLUMNS
from tapekit.sweeps.periods import rolled_recording
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.replay import read, refresh
from tapekit.sweeps.runner import Interpreter, Runner
from tapekit.sweeps.steady_zeros import SteadyZeros, had_zeros, steady_zeros
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Seeds, Subgraph
from tapekit.sweeps.tie_sides import Sides, undecided_sides

Lookup = Callable[[int], Value]


class Request(NamedTuple):
    """A derivative to compute: of the gradient for some `weights`, or else of the outputs.

    It is taken along each of the `directions`. `wanted` are the slots of the results, and `seeds`
    are the tangents of the weights.
    """

    weights: Seeds | None
    directions: Sequence[Seeds]
    wanted: Slots
    seeds: Seeds
    see: See | None = None
    """If given, it gets each result as soon as that is complete, and only the inputs' are
    returned."""


class Point:
    """The derivatives of `function`, whose values have to be up to date in `store`.

    Seeds and results may belong to any slots of the function. A result is None where it is zero,
    and may be a view of a seed or of another result.
    """

    def __init__(self, store: Store, function: Subgraph, progress: Progress = silent) -> None:
        self.store, self.function, self.progress = store, function, progress

    def gradient(self, weights: Seeds, wanted: Slots | None = None) -> list[Value]:
        """The cotangent of each input."""
        wanted = self.function.inputs if wanted is None else wanted
        return self._mended(Request(weights, (), wanted, {}))

    def tangent(
        self, directions: Seeds, columns: Sequence[Shape] | None = None, wanted: Slots | None = None
    ) -> list[Value]:
        """The tangent of each output. With a batch axis, foreign blocks need its `columns`."""
        request = Request(
            None, [directions], self.function.outputs if wanted is None else wanted, {}
        )
        token = COLUMNS.set(columns)
        try:
            with kinks.watched() as met:
                found = self._mended(request)
        finally:
            COLUMNS.reset(token)
        if met:
            self._refuse_kinks()
            found = self._blanked(dict(zip(request.wanted, found)), met) if wanted else found
        return found

    def hessian(
        self, weights: Seeds, directions: Seeds, seeds: Seeds, wanted: Slots | None = None
    ) -> list[Value]:
        """The derivative of `gradient(weights)` along `directions`, plus `gradient(seeds)`."""
        inputs, specs = self.function.inputs, self.function.specs
        missing = {slot: specs[slot] for slot in seeds if slot not in weights}
        zeros = {
            slot: spec and np.zeros(spec.shape, spec.dtype)[()] for slot, spec in missing.items()
        }
        request = Request({**weights, **zeros}, [directions], wanted or inputs, seeds)
        if (found := self._without_ties(request)) is not None:
            return found
        sides = self._sides(request)
        if not seeds or not all(map(specs.__getitem__, request.wanted)):
            return self._mended(request, sides)
        # The seeds meet the slopes of a gradient, so that a solve's Hessian stays symmetric.
        bends = self._mended(request._replace(seeds={}), sides)
        return list(map(total, zip(bends, self.gradient(seeds, wanted))))

    def derivative(
        self, weights: Seeds | None, directions: Sequence[Seeds], wanted: Slots | None = None
    ) -> list[Value]:
        """The derivative along all `directions`: of `gradient(weights)`, or else of the outputs.

        At orders that the other methods do not have, no seed may have a batch axis.
        """
        if weights is not None and len(directions) < 2:
            if not directions:
                return self.gradient(weights, wanted)
            return self.hessian(weights, directions[0], {}, wanted)
        if weights is not None:
            return self._decided(Request(weights, directions, wanted or self.function.inputs, {}))
        if len(directions) == 1:
            return self.tangent(directions[0], None, wanted)
        outputs = wanted or self.function.outputs
        with suppress(MissingRuleError), kinks.watched() as met:
            found = self._decided(Request(None, directions, outputs, {}))
            if not met:
                return found
        return [self._entry_by_entry(slot, directions) for slot in outputs]

    def sparse(self, weights: Seeds | None, directions: Seeds, wanted: Slots) -> list[Value]:
        """`tangent` or `hessian`, for directions that are the columns of sparse matrices."""
        from tapekit.ad.sparsity import sparsified

        request = Request(weights, [directions], wanted, {})
        with kinks.watched() as met:
            try:
                found = self._run(request, change=sparsified)
            except TieError:
                found = self._run(request, self._sides(request), change=sparsified)
        if met and weights is None:
            self._refuse_kinks()
        return found

    def one_sided(self, directions: Seeds, wanted: Slots) -> list[Value]:
        """`tangent`, where each tie that splits takes the side that `directions` lead to."""
        sides, _ = undecided_sides(self.store, self.function, directions)
        return self._run(Request(None, [directions], wanted, {}), sides)

    def watch(
        self,
        directions: Seeds,
        places: Sequence[tuple[int, Slots]],
        see: Callable[[Lookup, Lookup], None],
    ) -> None:
        """Run a tangent, and call `see(value, tangent)` for each of the `places` in order.

        A place is a node, and the slots that `see` looks up there.
        """
        refresh(self.store, self.function.outputs)
        tangents = self._run(Request(None, [directions], self.function.outputs, {}))
        for _ in places:
            see(partial(read, self.store), dict(zip(self.function.outputs, tangents)).get)

    def watch_gradient(self, weights: Seeds, see: See) -> None:
        """Run a gradient, which shows `see` the cotangent of each slot and keeps none.

        If a NaN makes it run again, the last call for a slot counts.
        """
        own = self.function
        wanted = (*own.inputs, *sorted(own.active - own.free))
        self._mended(Request(weights, (), wanted, {}, see))

    def reachable(self, by_tangents: bool) -> Slots:
        """All slots whose tangents, or else cotangents, can be `wanted` at once."""
        return tuple(self.function.active)

    # What another way to run has of its own

    def _whole(self) -> Function:
        return self.function

    def _stages(self, function: Function) -> Stages:
        return _stages_of(function, self.store.graph)

    def _runner(self, extras: Mapping[int, Value], change: Change | None) -> Runner:
        return Interpreter(self.store, self.progress, len(self.function.nodes), extras, change)

    # One run

    def _run(
        self,
        request: Request,
        sides: Sides | None = None,
        zeros: SteadyZeros | None = None,
        change: Change | None = None,
    ) -> list[Value]:
        (weights, directions, wanted, seeds, see), own = request, self.function
        function, extras = self._whole(), dict[int, Value]()
        if zeros or sides:
            function, extras = _with_extras(function, sides, zeros)
        directions = [{s: t for s, t in each.items() if own.is_active(s)} for each in directions]
        ends = [*(() if weights is None else wanted), *chain.from_iterable(directions)]
        if not own.free.issuperset(ends):
            function, new = _seeded(function, frozenset(filter(own.is_active, ends)) - own.free)
            directions = [{new.get(s, s): t for s, t in each.items()} for each in directions]
            wanted = wanted if weights is None else tuple([new.get(s, s) for s in wanted])
        stages, slots = self._stages(function), tuple(map(tuple, directions))
        if weights is None and len(slots) == 1:
            stage = stages.tangent(slots[0], wanted)
        elif weights is not None and not slots:
            stage = self._gradient_stage(stages, tuple(weights), wanted)
        elif weights is not None and len(slots) == 1:
            stage = stages.hessian(tuple(weights), wanted, slots[0], tuple(seeds))
        else:
            stage = stages.higher(None if weights is None else tuple(weights), wanted, slots)
            refresh(self.store, [s for s in stage.function.captured if s not in extras])
        if see is not None:
            stage = shown(stage, request.wanted, len(own.inputs), see)
        given = [value for each in (weights or {}, *directions, seeds) for value in each.values()]
        if change is masked:
            return list(
                map(unmarked, self._runner(extras, change).run(stage, [*map(marked, given)]))
            )
        return self._runner(extras, change).run(stage, given)

    def _gradient_stage(self, stages: Stages, weighted: Slots, wanted: Slots) -> Stage:
        if self.function.foreign and wanted == self.function.inputs:
            # Their cotangents are dear, and optimisers ask for a gradient before a Hessian action.
            return stages.hessian(weighted, wanted, wanted, ()).after or stages.gradient(
                weighted, wanted
            )
        return stages.gradient(weighted, wanted)

    # NaN that cannot matter

    def _mended(self, request: Request, sides: Sides | None = None) -> list[Value]:
        """Run a request. If that gives a NaN, try again without the entries that cannot matter."""
        found = self._run(request, sides)
        if self.function.foreign or not has_nan(found):
            return found
        for zeros, change in self._further_attempts():
            found = self._run(request, sides, zeros, change)
            if not has_nan(found):
                break
        return found

    def _further_attempts(self) -> Iterator[tuple[SteadyZeros | None, Change | None]]:
        store, function = self.store, self.function
        if had_zeros(function) and (zeros := steady_zeros(store, function)):
            yield zeros, None
        yield None, masked
        if zeros := steady_zeros(store, function):
            yield zeros, masked

    # Ties

    def _without_ties(self, request: Request) -> list[Value] | None:
        """The results, or None if the point has a tie, which needs its `_sides`."""
        if self._known_sides() is None:
            with suppress(TieError):
                return self._mended(request)
        return None

    def _decided(self, request: Request) -> list[Value]:
        found = self._without_ties(request)
        return self._mended(request, self._sides(request)) if found is None else found

    def _known_sides(self) -> Sides | None:
        last = self.store.last_sides
        return last[2] if last and last[:2] == (self.function, self.store.epoch) else None

    def _sides(self, request: Request) -> Sides:
        if (sides := self._known_sides()) is None:
            store, function = self.store, self.function
            sides, directions = undecided_sides(store, function, request.directions[0])
            ends = tuple(dict.fromkeys([*function.outputs, *(request.weights or ())]))
            self._run(Request(None, [directions], ends, {}), sides)
            store.last_sides = function, store.epoch, (sides := sides._replace(is_probe=False))
        return sides

    # Repeated eigenvalues

    def _refuse_kinks(self) -> None:
        """Raise if the outputs feel a kink that a tangent has met. A gradient tells that.

        Without outputs, the last result stands for them.
        """
        function, wiring = self.function, self.store.graph.wiring
        ends = function.outputs or wiring.outputs[function.numbers[-1]]
        if not all(map(function.specs.__getitem__, ends)):
            # No weights can be made up for a foreign type, so what leads to it stands in.
            ends += tuple(wiring.read_by(function.foreign) & function.active)
        self._probe(ends)

    def _probe(self, slots: Sequence[int]) -> None:
        """Raise if a kink reaches these slots."""
        random, specs = np.random.default_rng(0), self.function.specs
        self.gradient(
            {
                slot: random.uniform(1, 2, spec.shape).astype(spec.dtype)[()]
                for slot in slots
                if (spec := specs[slot])
            }
        )

    def _blanked(self, tangents: dict[int, Value], met: set[Op]) -> list[Value]:
        """`tangents` with NaN for each intermediate value that has no derivative at a kink."""
        kinked = set[int]()
        for op, inputs, outputs, _ in self.function.nodes:
            for slot in outputs if op in met or not kinked.isdisjoint(inputs) else ():
                if tangents.get(slot) is None or self.function.specs[slot] is None:
                    kinked.add(slot)
                    continue
                try:
                    self._probe([slot])
                except SolveError:
                    kinked.add(slot)
                    tangents[slot] = np.nan * tangents[slot]
        return list(tangents.values())

    def _entry_by_entry(self, output: int, directions: Sequence[Seeds]) -> Value:
        """A higher tangent from gradients, for blocks that have only those to that order."""
        spec, (*others, last) = self.store.graph.spec(output), directions
        result = np.zeros(spec.size, spec.dtype)
        for k, unit in product(range(spec.size), (1, -1j) if is_complex(spec) else (1,)):
            weight = (unit * np.eye(1, spec.size, k, spec.dtype)).reshape(spec.shape)[()]
            parts = zip(self.derivative({output: weight}, others, tuple(last)), last.values())
            entry = sum(np.sum(part * t).real for part, t in parts if part is not None)
            result[k] += entry * np.conjugate(unit)
        return result.reshape(spec.shape)[()]


Change = Callable[[Function], Function]


@memoised
def _stages_of(function: Function, graph: Graph) -> Stages:
    return Stages(rolled_recording(function, graph))


_seeded, _sided, _steadied = memoised(seeded), memoised(sided), memoised(steadied)


def _with_extras(
    function: Function, sides: Sides | None, zeros: SteadyZeros | None
) -> tuple[Function, dict[int, Value]]:
    extras: dict[int, Value] = {}
    if zeros:
        function, slots = _steadied(function, zeros.watched)
        extras.update({slot: zeros.masks.get(output) for output, slot in slots.items()})
    if sides:
        function, slots = _sided(function, sides.is_probe)
        extras.update({slot: sides.by_output.get(output) for output, slot in slots.items()})
    return function, extras
