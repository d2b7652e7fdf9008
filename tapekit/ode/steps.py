"""A Runge-Kutta step as a `Function`, and its derivatives of every order, which `ad/` makes.

Along `k` directions a value has a *jet* of `2**k` components. Component `c` is its derivative along
the directions whose bits are set in `c`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, compress
from typing import NamedTuple, TypeAlias

import numpy as np

from tapekit.ad.jvp import gradient, jvp
from tapekit.backends.interpreter import executable
from tapekit.ir.builder import Builder, Var, emit, mask_of, spread
from tapekit.ir.function import Function, memoised
from tapekit.ir.pruning import pruned
from tapekit.ir.types import OBJECT, SCALAR, Mask, Slots, Spec, Value, Values, make_spec
from tapekit.ode.methods import Method
from tapekit.ode.radau import Iteration, collocated
from tapekit.ode.right_side import Stage
from tapekit.ode.schedule import Stretch
from tapekit.ode.step_ops import ONE, SLOPE, Evaluate, Interpolate, combination

Jet: TypeAlias = Sequence[Value]
Contributions: TypeAlias = dict[int, Value]
"""To the cotangents of parameters, by position."""


class Tangent(NamedTuple):
    ends: Value
    """Of the outputs inside the step, and then of its end."""
    slopes: Value
    """Of each stage's `f`."""


class Cotangent(NamedTuple):
    """By stage: what it adds to that of the step's first state, and to those of the parameters."""

    state: Value
    parameters: Contributions


class StepFunction:
    """Each stage has inputs of its own for the first state and for the parameters of its branch,
    since the error control reads their cotangents. Without a `method`, no stage feeds another."""

    def __init__(self, method: Method | None, state: Spec, branches: Sequence[Sequence[Spec]]):
        builder = Builder()
        table, weights = (builder.input(make_spec((), state.dtype)) for _ in range(2))
        iteration, h, t, f, z = map(builder.input, (OBJECT, SCALAR, SCALAR, OBJECT, OBJECT))
        y, *starts = map(builder.input, [state] * (1 + len(branches)))
        parameters = [list(map(builder.input, specs)) for specs in branches]
        stages: list[Var] = []
        slopes: list[Var] = []
        if method and method.is_implicit:
            stages, slopes = collocated(method, table, [iteration, h, t, f, z], starts, parameters)
        for i in range(len(stages), len(starts)):
            earlier = [(k, slopes[j]) for j, k in method.entries(i)] if method else []
            point = combination(table, [(ONE, starts[i]), *earlier])
            stages.append(emit(Evaluate(method.c[i] if method else 0), OBJECT, f, t, h, point))
            slopes.append(emit(SLOPE, state, stages[i], point, *parameters[i]))
        ends = emit(Interpolate(False), state, y, *slopes, weights)
        self.function, self.is_coupled = builder.finish([ends, *slopes]), method is not None
        self.stages = tuple([stage.slot for stage in stages])
        self.states = tuple([x.slot for x in (y, *starts)])
        self.parameters = tuple([x.slot for x in chain.from_iterable(parameters)])
        self.fixed = table.slot, weights.slot, iteration.slot, h.slot, *self.stages
        """All that its derivatives read."""

    def _given(self, count: int) -> Function:
        """It captures the first `count` stages."""
        known = set(self.stages[:count])
        return self.function.replace([n for n in self.function.nodes if n.outputs[0] not in known])

    @memoised
    def primal(self, known: int) -> Function:
        """The stages, from the inputs and the first few of them."""
        inputs = self.function.inputs + self.stages[:known]
        return pruned(self._given(known).replace(inputs=inputs, outputs=self.stages))

    @memoised
    def end(self) -> Function:
        """From the `fixed` values and the states."""
        function = self._given(len(self.stages))
        return pruned(function.replace(None, self.fixed + self.states, function.outputs[:1]))

    @memoised
    def derivative(self, moving: tuple[Mask, ...], wanted: Mask | None) -> _Derivative:
        """Along directions in which these parameters move. With `wanted`, of the VJP too."""
        function = self._given(len(self.stages)).replace(inputs=())
        outputs, seed = function.outputs, Slots()
        if wanted is not None:
            inputs = *self.states, *compress(self.parameters, wanted)
            function = gradient(function, outputs[:1], inputs)
            seed, by_stage = function.inputs, function.outputs[1:]
            function = function.replace(outputs=outputs + by_stage)
        width, always = len(function.outputs), (*self.states, *seed)
        components, parameters = [always], []
        for mask in moving:
            active = *chain.from_iterable(components), *compress(self.parameters, mask)
            function = pruned(jvp(function, active, with_values=True), is_final=False)
            new = iter(function.inputs[-len(active) :])
            components += [tuple([next(new) for _ in always]) for _ in components]
            parameters.append(spread(new, mask))
        rows = [function.outputs[k : k + width] for k in range(0, len(function.outputs), width)]
        groups = [row[: len(outputs)] for row in rows[1:] if wanted is None or self.is_coupled]
        groups += [row[len(outputs) :] for row in rows if wanted is not None]
        return _Derivative(_in_parts(function, groups), components, parameters)


class _Derivative(NamedTuple):
    parts: list[Function]
    """One for each tangent of a jet, and then one for each of its cotangents."""
    components: list[Slots]
    """The slots of the states, and of the cotangent of the ends."""
    parameters: list[list[int | None]]
    """Those of their tangents, by direction."""


def _in_parts(function: Function, groups: Sequence[Slots]) -> list[Function]:
    """A function for each group of outputs, so that a step can be rejected early.

    Each also gives what later ones capture of it.
    """
    rest, parts = pruned(function.replace(inputs=(), outputs=chain.from_iterable(groups))), []
    for group in groups:
        part = pruned(rest.replace(outputs=group), is_final=False)
        nodes = [node for node in rest.nodes if node.outputs[0] not in part.computed]
        rest = rest.replace(nodes, outputs=rest.outputs[len(group) :])
        parts.append(part.replace(outputs=[*group, *part.computed.intersection(rest.captured)]))
    return parts


_step_function = lru_cache(maxsize=256)(StepFunction)


class Step(NamedTuple):
    """From `y`, by `h`. `weights` has a row for each output inside it, and one for its end."""

    method: Method
    h: float
    y: Value
    weights: Value
    """Of `y` and the slopes."""
    stages: Sequence[Stage] = ()
    iteration: Iteration | None = None

    def solved(self, f: Stretch, t: float, z: Value) -> Step:
        """With all the stages that its weights need. `z` spares an implicit step its solve."""
        count, known = self.weights.shape[1] - 1, self.stages
        if len(known) < count:
            inputs = [self.method.table(self.h), None, self.iteration, self.h, t, f, z]
            inputs += [*[self.y] * (1 + count), *known]
            known = executable(self._function(count).primal(len(known)))(inputs)
        return Step(*self[:4], known[:count], self.iteration)

    def _function(self, count: int) -> StepFunction:
        return _step_function(self.method, make_spec(self.y.shape, self.y.dtype), ((),) * count)

    def end(self) -> Value:
        inputs = [self.method.table(self.h), self.weights[-1], self.iteration, self.h, *self.stages]
        inputs += [self.y] * (1 + len(self.stages))
        return executable(self._function(len(self.stages)).end())(inputs)[0]

    def to_end(self) -> Step:
        """Without the outputs inside it."""
        count = len(self.method.b)
        return self._replace(weights=self.weights[-1:, : 1 + count], stages=self.stages[:count])


class _Plan(NamedTuple):
    function: StepFunction
    derivative: _Derivative
    tangents: dict[int | None, Value]
    """Those of the parameters, by slot."""
    places: dict[int, list[int | None]]
    """For each parameter: where each stage's contribution is among a part's outputs."""


class Derivatives:
    """Those of the steps of one sweep. Each of `directions` has the tangents of all parameters."""

    def __init__(self, directions: Sequence[Values], active: Mask) -> None:
        self.directions, self.active = directions, active
        self._plans: dict[Hashable, _Plan] = {}

    def of_step(self, step: Step, y: Jet, seeds: Jet = ()) -> Iterator[Value]:
        """A `Tangent` for each component after the first, and then a `Cotangent` for each seed."""
        starts = [[each] * (1 + len(step.stages)) for each in y]
        fixed = step.method.table(step.h), step.weights, step.iteration, step.h
        return self._run(step.method, fixed, step.stages, starts, seeds)

    def of_stages(
        self, stages: Sequence[Stage], states: Sequence[Values], seeds: Jet = ()
    ) -> Iterator[Value]:
        """The tangents of the slopes alone, or with `seeds` their cotangents. Both are by stage."""
        fixed = None, np.eye(len(stages), 1 + len(stages), 1), None, None
        return self._run(None, fixed, stages, [[each[0], *each] for each in states], seeds)

    def _run(
        self,
        method: Method | None,
        fixed: Values,
        stages: Sequence[Stage],
        starts: Sequence[Values],
        seeds: Jet,
    ) -> Iterator[Value]:
        key = method, len(starts), len(seeds), *[stage.function for stage in stages]
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(method, stages, len(starts), bool(seeds))
        function, (parts, components, _), known, places = plan
        known, count = {**known, **dict(zip(function.fixed, (*fixed, *stages)))}, len(stages)
        for k, slots in enumerate(components):
            known.update(zip(slots, (*starts[k], *seeds[k : k + 1])))
        for k, part in enumerate(parts, len(seeds) - len(parts)):
            found = executable(part)([known[slot] for slot in part.captured])
            known.update(zip(part.outputs, found))
            if k < 0:
                yield Tangent(found[0], np.array(found[1 : 1 + count]))
            else:
                by_stage = {i: _stacked(found, where) for i, where in places.items()}
                yield Cotangent(np.array(found[:count]), by_stage)

    def _plan(
        self, method: Method | None, stages: Sequence[Stage], size: int, has_seeds: bool
    ) -> _Plan:
        specs = [tuple(map(s.function.graph.spec, s.function.inputs[1:])) for s in stages]
        function = _step_function(method, specs[0][0], tuple([each[1:] for each in specs]))
        owners = [(k, i) for k, s in enumerate(stages) for i in range(s.own.start, s.own.stop)]
        directions = [[ts[i] for _, i in owners] for ts in self.directions[: size.bit_length() - 1]]
        wanted = tuple([self.active[i] for _, i in owners]) if has_seeds else None
        derivative = function.derivative(tuple(map(mask_of, directions)), wanted)
        places: dict[int, list[int | None]] = {}
        for place, (k, i) in enumerate(compress(owners, wanted or ()), len(stages)):
            places.setdefault(i, [None] * len(stages))[k] = place
        tangents = dict(zip(chain(*derivative.parameters), chain(*directions)))
        return _Plan(function, derivative, tangents, places)


def _stacked(values: Values, places: Sequence[int | None]) -> Value:
    """A stage on another branch contributes zeros."""
    like = values[next(filter(None, places))]
    return np.array([np.zeros_like(like) if k is None else values[k] for k in places])
