"""A function of the time, a state and fixed inputs, or a derivative of it, on flat vectors.

Along `k` directions a value has a *jet* of `2**k` components, which lie one after the other.
Component `c` is its derivative along the directions whose bits are set in `c`.

A program is called as `program(t, y, g, out)`, where `y` is the jet of the state. It writes the jet
of the outputs into `out`. If it goes back, `g` is the jet of their cotangent, and it writes that of
the state's cotangent, and then the last component of those of the inputs that are wanted.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, compress, takewhile
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tapekit.ad.jvp import gradient, jvp, linearize
from tapekit.ad.masking import marked, masked, unmarked
from tapekit.backends.interpreter import Executable
from tapekit.ir.builder import Builder, Var
from tapekit.ir.function import ZERO, Function, memoised
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Mask, Shape, Slots, Spec, Value, Values, is_complex
from tapekit.ode.scalars import Variant, quickest, unsplit
from tapekit.sweeps.closure import Closure

FEW_TANGENTS = 8


class Request(NamedTuple):
    """Which derivative a program computes. Each mask has an entry for each fixed input."""

    moving: tuple[Mask, ...] = ()
    """For each direction."""
    wanted: Mask | None = None
    """None unless it goes back."""
    batch: Shape = ()
    """That of the last component."""

    @property
    def can_unroll(self) -> bool:
        """Whether it is a few first tangents."""
        return self.wanted is None and len(self.moving) == 1 and 0 < sum(self.batch) <= FEW_TANGENTS

    @property
    def batches(self) -> list[Shape]:
        return [*[()] * (2 ** len(self.moving) - 1), self.batch]

    @property
    def state_batches(self) -> list[Shape]:
        return self.batches if self.moving else [()]


class Piece(NamedTuple):
    """Where an array lies in a flat vector of reals."""

    place: slice
    shape: Shape
    is_complex: bool

    def of(self, flat: Value) -> Value:
        part = flat[self.place]
        return (part.view(complex) if self.is_complex else part).reshape(self.shape)


def pieces(specs: Sequence[Any], batches: Sequence[Shape]) -> list[Piece]:
    found, start = [], 0
    for spec, batch in zip(specs, batches, strict=True):
        stop = start + prod(batch) * spec.size * (1 + is_complex(spec))
        found.append(Piece(slice(start, stop), batch + spec.shape, is_complex(spec)))
        start = stop
    return found


Source = tuple[int, int, Shape | None]
"""Of a fixed value: the direction, or 0 for no tangent, the input, and the index within that."""


class JetFunction:
    """The function for a `Request`. It takes the time, `y`, `g`, and the fixed values that it
    reads.

    If it `unrolls` the batch, each member has nodes of its own.
    """

    def __init__(self, form: Variant, request: Request, unrolls: bool) -> None:
        (time,), state, *fixed = form.inputs
        function, seed, ends = form.function.replace(inputs=()), Slots(), form.function.outputs
        batches, state_batches = request.batches, request.state_batches
        if request.wanted is not None:
            ends = *state, *chain.from_iterable(compress(fixed, request.wanted))
            function = gradient(function, function.outputs, ends)
            seed = function.inputs
        self._sources = _sources(form, 0, [True] * len(fixed))
        if unrolls:
            function, components = self._side_by_side(form, function, request)
            batches = state_batches = [()] * len(components)
        else:
            function, components = self._nested(form, function, request, state + seed)
        # Of the wanted inputs, only the last component is kept.
        count, width, total = len(state if seed else ends), len(ends), len(function.outputs)
        kept = [k for k in range(total) if k % width < count or k >= total - width]
        function = pruned(function.replace(inputs=(), outputs=[function.outputs[k] for k in kept]))
        read = [slot for slot in function.captured if slot in self._sources]
        states = [slot for own in components for slot in own[: len(state)]]
        seeds = [slot for own in components for slot in own[len(state) :]]
        self.function = function.replace(inputs=[time, *states, *seeds, *read])
        self.sources = [self._sources[slot] for slot in read]
        specs = [function.specs[ends[k % width]] for k in kept]
        self.outputs = pieces(specs, [batches[k // width] for k in kept])
        self.states = _of_jet(function, state, state_batches)
        self.seeds = _of_jet(function, form.function.outputs if seed else (), batches)

    def _nested(self, form: Variant, function: Function, request: Request, first: Slots) -> Any:
        components = [first]
        for direction, mask in enumerate(request.moving, 1):
            moved = _sources(form, direction, mask)
            active = *chain.from_iterable(components), *moved
            function = pruned(jvp(function, active, with_values=True), is_final=False)
            new = iter(function.inputs[-len(active) :])
            components += [tuple([next(new) for _ in first]) for _ in components]
            self._sources.update(zip(new, moved.values()))
        return function, components

    def _side_by_side(self, form: Variant, function: Function, request: Request) -> Any:
        state, moved = form.inputs[1], _sources(form, 1, request.moving[0])
        primal, linear = linearize(function, [*state, *moved], function.outputs)
        builder, components, outputs = Builder(linear), [state], list(function.outputs)
        builder.nodes += primal.nodes
        for member in range(request.batch[0]):
            tangents = [builder.input(linear.specs[slot]) for slot in linear.inputs]
            found = builder.inline(linear, tangents + [Var(builder, s) for s in linear.captured])
            outputs += [ZERO if x is None else x.slot for x in found]
            components.append(tuple([x.slot for x in tangents[: len(state)]]))
            for x, (direction, k, index) in zip(tangents[len(state) :], moved.values()):
                self._sources[x.slot] = direction, k, (member, *(index or ()))
        return builder.finish(()).replace(outputs=outputs), components

    def fixed(self, values: Sequence[Values]) -> list[Value]:
        """From the values of all fixed inputs, and then their tangents by direction."""
        return [values[d][k] if at is None else values[d][k][at] for d, k, at in self.sources]


def _sources(form: Variant, direction: int, mask: Sequence[bool]) -> dict[int, Source]:
    return {
        slot: (direction, k, form.entries.get(slot))
        for k, slots in compress(enumerate(form.inputs[2:]), mask)
        for slot in slots
    }


def _of_jet(function: Function, slots: Slots, batches: Sequence[Shape]) -> list[Piece]:
    specs = [function.specs[slot] for slot in slots]
    return pieces(specs * len(batches), [batch for batch in batches for _ in specs])


class _Code:
    def __init__(self, function: Function, request: Request, is_masked: bool) -> None:
        can_split = not is_masked and (request.can_unroll or not request.batch)
        form = quickest(function) if can_split else unsplit(function)
        self.is_split = bool(form.entries)
        self.derived = derived = JetFunction(form, request, self.is_split and request.can_unroll)
        builder = Builder(derived.function)
        zero = builder.constant(0.0).slot
        outputs = [zero if slot == ZERO else slot for slot in derived.function.outputs]
        whole = builder.finish(()).replace(derived.function.nodes, derived.function.inputs, outputs)
        self.run = Executable(masked(whole) if is_masked else whole)
        numbers = takewhile(lambda piece: not (piece.shape or piece.is_complex), derived.outputs)
        self.numbers = len(list(numbers))
        self.arrays = list(enumerate(derived.outputs))[self.numbers :]


_code = memoised(_Code)


class Interpreted:
    """A program that the interpreter runs. An error gives NaN, since the step may be too long."""

    def __init__(self, function: Function, request: Request, is_masked: bool = False) -> None:
        self._code = code = _code(function, request, is_masked)
        self._goes_back, self._derived = request.wanted is not None, code.derived

    def load(self, values: Sequence[Values]) -> None:
        """The fixed inputs, and then their tangents by direction."""
        self._fixed = self._derived.fixed(values)

    def _inputs(self, t: float, y: Value, g: Value) -> list[Value]:
        derived = self._derived
        if self._code.is_split:
            return [np.float64(t), *y, *(g if self._goes_back else ()), *self._fixed]
        jets = [piece.of(y) for piece in derived.states] + [piece.of(g) for piece in derived.seeds]
        return [np.float64(t), *jets, *self._fixed]

    def _results(self, inputs: list[Value]) -> Values:
        return self._code.run(inputs)

    def __call__(self, t: float, y: Value, g: Value, out: Value) -> None:
        code = self._code
        try:
            found = self._results(self._inputs(t, y, g))
        except Exception:
            out[:] = np.nan
            return
        out[: code.numbers] = found[: code.numbers]
        for k, piece in code.arrays:
            piece.of(out)[...] = found[k]


class Masked(Interpreted):
    """A slower program, which masks a NaN from a part of the function that cannot matter."""

    def __init__(self, function: Function, request: Request) -> None:
        super().__init__(function, request, True)

    def _results(self, inputs: list[Value]) -> Values:
        derived = self._derived
        is_linear = [False, False, *[True] * (len(derived.states) + len(derived.seeds) - 1)]
        is_linear += [direction > 0 for direction, _, _ in derived.sources]
        inputs = [marked(x[()]) if on else x for x, on in zip(inputs, is_linear)]
        return list(map(unmarked, self._code.run(inputs)))


class Fallback:
    """A program that differentiates the right-hand side as a functional would.

    So it handles a NaN or a tie, and raises the function's own errors. `fast` is tried first, if
    there is one.
    """

    def __init__(self, closure: Closure, request: Request, fast: Any) -> None:
        self._closure, self._request, self._fast = closure, request, fast
        self._specs: list[Spec] = list(map(closure.graph.spec, closure.inputs))

    def load(self, values: Sequence[Values]) -> None:
        self._parameters, *self._tangents = (own[: len(self._specs) - 2] for own in values)

    def __call__(self, t: float, y: Value, g: Value, out: Value) -> None:
        if self._fast is not None:
            self._fast(t, y, g, out)
            if np.isfinite(out).all():
                return
        request, state = self._request, self._specs[1]
        ys = [piece.of(y).copy() for piece in self._of_jet(request.state_batches)]
        point = self._closure.at([np.float64(t), ys[0], *self._parameters])
        batches, wanted = request.batches, request.wanted
        specs = [state] * len(batches) + list(compress(self._specs[2:], wanted or ()))
        places = pieces(specs, batches + [request.batch] * (len(specs) - len(batches)))
        results, out[:] = [piece.of(out) for piece in places], 0.0
        if wanted is None:
            results[0][:], none = point.value, (False,) * len(self._specs)
            for c in range(1, len(ys)):
                for directions in self._partitions(c, ys):
                    _add(results[c : c + 1], [point.higher_order(None, directions, none)])
            return
        gs, active = [piece.of(g).copy() for piece in places[: len(ys)]], (False, True, *wanted)
        for c, part in [(k, part) for k in range(len(ys)) for part in subsets(k)]:
            for directions in self._partitions(c - part, ys):
                found = point.higher_order(gs[part], directions, active[: len(self._specs)])
                targets = results[c:] if c == len(ys) - 1 else results[c : c + 1]
                _add(targets, list(compress(found, active)))

    def _of_jet(self, batches: Sequence[Shape]) -> list[Piece]:
        return pieces(self._specs[1:2] * len(batches), batches)

    def _partitions(self, component: int, ys: Values) -> Iterator[list[Values]]:
        """The terms of Faà di Bruno's formula, each as the directions of one derivative."""
        if not component:
            yield []
            return
        lowest, blank = component & -component, [None] * len(self._parameters)
        for others in subsets(component - lowest):
            tangents = blank if others else self._tangents[lowest.bit_length() - 1]
            for rest in self._partitions(component - lowest - others, ys):
                yield [[None, ys[lowest + others], *tangents], *rest]


def subsets(bits: int) -> list[int]:
    """The components of a jet whose directions are among those of the component `bits`."""
    return [part for part in range(bits + 1) if part & bits == part]


def _add(targets: Values, terms: Values) -> None:
    for target, found in zip(targets, terms):
        if found is not None:
            target += found
