"""A cut and its derivatives as nodes of another recording.

One node evaluates the cut. The others take that `Frame`, and then the cut's operands, for their
tangents. A node has one output, so several results lie flat in it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import chain, compress
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from tapekit.ir.builder import Tangents, Var, emit, mask_of, spread
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Slots, Spec, Value, Values, make_spec
from tapekit.ops import moves
from tapekit.ops.arithmetic import zeros
from tapekit.ops.base import Discrete, Matrix, batch_of, flattened, total
from tapekit.ops.opaque import Opaque
from tapekit.ops.tensors import Site
from tapekit.sweeps.jacobians import dense
from tapekit.sweeps.point import Point
from tapekit.transforms.cuts import Cut, T


class Packing:
    """Values side by side in one vector. A single value stays as it is."""

    def __init__(self, specs: Iterable[Spec]) -> None:
        self.specs = list(specs)
        self.spans = dense.spans([spec.shape for spec in self.specs])
        self.is_single, size = len(self.specs) == 1, self.spans[-1].stop
        self.spec = self.specs[0] if self.is_single else make_spec((size,), np.dtype(float))

    def packed(self, parts: Values) -> Value:
        """None is zero. The parts may have a batch axis."""
        if self.is_single and parts[0] is not None:
            return parts[0]
        given = [(p, s, span) for p, s, span in zip(parts, self.specs, self.spans) if p is not None]
        batch = max((batch_of(np.asarray(part), s.shape) for part, s, _ in given), default=())
        whole = np.zeros(batch + self.spec.shape)
        for part, spec, span in given:
            whole[..., span] = flattened(np.asarray(part), spec.shape)
        return whole[()]

    def parts(self, whole: Value) -> list[Value]:
        if self.is_single:
            return [whole]
        pairs, batch = zip(self.specs, self.spans), whole.shape[:-1]
        return [whole[..., span].reshape(batch + spec.shape)[()] for spec, span in pairs]

    def joined(self, parts: Sequence[Var]) -> Var:
        """`packed`, for the variables of a function that is being built."""
        if self.is_single:
            return parts[0]
        flat = [_reshaped(part, (part.spec.size,)) for part in parts]
        return emit(moves.concatenate(tuple([x.shape for x in flat]), 0), self.spec, *flat)


def _reshaped(x: Var, shape: tuple[int, ...]) -> Var:
    return emit(moves.reshape(x.shape, shape), make_spec(shape, x.dtype), x)


class Evaluate(Discrete):
    guesses = range(sys.maxsize)  # The nodes that take the frame read the operands too.

    def __init__(self, cut: Cut, name: str) -> None:
        self.cut, self.name, self.inner = cut, name, cut.graph

    def apply(self, *xs: Value) -> Value:
        return self.cut.at(xs)


class Holds(Discrete):
    """The guards of a frame, as one guard of the enclosing recording."""

    name = "guard"
    is_guard = True

    def apply(self, *xs: Value) -> Value:
        xs[0].check()
        return np.True_


HOLDS = Holds()


class Outputs(Opaque):
    """The outputs of a cut at the `chosen` positions."""

    name = "value"

    def __init__(self, cut: Cut, chosen: Slots) -> None:
        self.cut, self.chosen = cut, chosen
        self.packing = Packing(cut.outputs[k] for k in chosen)

    def apply(self, *xs: Value) -> Value:
        outputs = xs[0].outputs()
        return self.packing.packed([np.array(outputs[k])[()] for k in self.chosen])

    def reads(self, active: Mask) -> Iterable[int]:
        return (0,)

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        return self.higher_order(None, [ts], y, xs, mask_of(ts))

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        return list(self.higher_order(g, [], y, xs, active))

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        return [
            None,
            *xs[0].sweep(active[1:], self.chosen, partial(self._swept, g, [ts], h, active)),
        ]

    def higher_order(
        self, g: Value, directions: Sequence[Values], y: Value, xs: Values, active: Mask
    ) -> Value:
        active = tuple(map(any, zip(active, *map(mask_of, directions))))
        work = partial(self._swept, g, directions, None, active)
        found = xs[0].sweep(active[1:], self.chosen, work)
        if g is not None:
            return [None, *found]
        return self.packing.packed(found) if any(mask_of(found)) else None

    def _swept(
        self, g: Value, directions: Sequence[Values], h: Value, active: Mask, point: Point
    ) -> list[Value]:
        """A tangent for each output, or with `g` a cotangent for each input."""
        slots = spread(point.function.inputs, active)
        seeds = [{s: t for s, t in zip(slots, ts) if t is not None} for ts in directions]
        found = _derivative(point, self.weights(point, g), seeds, self.weights(point, h) or {})
        return found if g is None else spread(found, active[1:])

    def weights(self, point: Point, g: Value) -> dict[int, Value] | None:
        if g is None:
            return None
        weights: dict[int, Value] = {}
        for slot, part in zip(point.function.outputs, self.packing.parts(g)):
            weights[slot] = total([weights.get(slot), part])
        return weights

    def jacobian(
        self, position: int, g: Value, output: int | None, y: Value, xs: Values
    ) -> Matrix | None:
        from tapekit.sweeps.jacobians import sparse

        active = tuple([k in (position, output) for k in range(len(xs))])

        def work(point: Point) -> Matrix | None:
            if output is None:
                return sparse.run(point)
            if not point.function.is_stored_throughout:
                return None
            slots = spread(point.function.inputs, active)
            return sparse.swept(point, self.weights(point, g), (slots[position],), (slots[output],))

        return xs[0].sweep(active[1:], self.chosen, work)

    def site(self, xs: Sequence[Var]) -> Site:
        """For building derivatives. The rules do not read the output, so zeros stand for it."""
        return Site(self, zeros(xs[0].builder, self.packing.spec), xs[: 1 + len(self.cut.inputs)])


def _derivative(point: Point, weights: Any, directions: list[Any], seeds: Any) -> list[Value]:
    """`Point.derivative`, where any of the arguments may have a batch axis."""
    groups, spec = [weights or {}, *directions, seeds], point.function.graph.spec
    widths = [
        max((len(t) for slot, t in group.items() if t.ndim > len(spec(slot).shape)), default=None)
        for group in groups
    ]
    width = next((width for width in widths if width is not None), None)
    order = len(directions) + (weights is not None)
    if weights is None and order == 1:
        return point.tangent(directions[0], None if width is None else [(width,)])
    is_even = order == 1 or (order == 2 and weights is not None and widths[0] is None)
    is_even &= not seeds or widths[1] == widths[2]
    if width is None or (is_even and point.function.is_stored_throughout):
        if seeds:
            return point.hessian(weights, directions[0], seeds)
        return point.derivative(weights, directions)
    ends = point.function.outputs if weights is None else point.function.inputs
    found = [np.zeros((width, *spec(slot).shape), spec(slot).dtype) for slot in ends]
    for k in range(width):
        own, *along, more = (
            {slot: t[k] if t.ndim > len(spec(slot).shape) else t for slot, t in group.items()}
            for group in groups
        )
        for rows, row in zip(found, _derivative(point, weights and own, along, more)):
            rows[k] = 0 if row is None else row
    return found


class _Derivative(Op):
    """A derivative of `Outputs`. It is differentiated through its expansion into their rules."""

    is_derivative = True
    is_composite = True

    def __init__(self, outputs: Outputs) -> None:
        self.outputs, self.count = outputs, 1 + len(outputs.cut.inputs)

    def reads(self, active: Mask) -> Iterable[int]:
        return 0, *range(self.count, len(active))


class Action(_Derivative):
    """A gradient by the `wanted` inputs, a tangent, or a Hessian action.

    Its last operands are the weights, if it has `wanted`, and the tangents of the `moved` inputs.
    """

    def __init__(self, outputs: Outputs, wanted: Mask | None, moved: Mask | None) -> None:
        super().__init__(outputs)
        self.name = "tlm" if wanted is None else "gradient" if moved is None else "Hessian action"
        self.wanted, self.moved = wanted and (False, *wanted), moved and (False, *moved)
        self.packing = Packing(compress(outputs.cut.inputs, wanted)) if wanted else outputs.packing

    def _parted(self, xs: Values) -> tuple[Any, list[list[Any]]]:
        given = iter(xs[self.count :])
        return self.wanted and next(given), [spread(given, self.moved)] if self.moved else []

    def apply(self, *xs: Value) -> Value:
        g, directions = self._parted(xs)
        found = self.outputs.higher_order(g, directions, None, xs, self.wanted or self.moved or ())
        if self.wanted:
            return np.array(self.packing.packed(list(compress(found, self.wanted))))[()]
        return np.array(np.zeros(self.packing.spec.shape) if found is None else found)[()]

    def expanded(self, *xs: Var) -> Var:
        g, directions = self._parted(xs)
        found: Any = self.outputs.site(xs).derivative(g, directions, self.wanted)
        return self.packing.joined([*compress(found, self.wanted)]) if self.wanted else found[0]


class Table(_Derivative):
    """A whole Jacobian or Hessian, by all entries of the `wanted` inputs, from batched sweeps."""

    def __init__(self, outputs: Outputs, wanted: Mask, order: int) -> None:
        super().__init__(outputs)
        self.name, self.wanted, self.order = ("Jacobian", "Hessian")[order - 1], wanted, order
        self.rows, self.columns = outputs.packing, Packing(compress(outputs.cut.inputs, wanted))
        self.spec = make_spec(
            (self.rows.spec.size, *[self.columns.spec.size] * order), np.dtype(float)
        )

    def apply(self, *xs: Value) -> Value:
        work: Callable[[Point], Value] = dense.run if self.order == 1 else dense.hessians
        return xs[0].sweep(self.wanted, self.outputs.chosen, work)

    def expanded(self, *xs: Var) -> Var:
        site, wanted, constant = (
            self.outputs.site(xs),
            (False, *self.wanted),
            xs[0].builder.constant,
        )
        rows, columns = self.rows.spec, self.columns.spec
        if not self.spec.size:
            return zeros(xs[0].builder, self.spec)

        def along(unit: Value) -> Tangents:
            parts = [constant(part) if part.any() else None for part in self.columns.parts(unit)]
            return spread(parts, wanted)

        def back(unit: Value, *directions: Tangents) -> Var:
            found: Any = site.derivative(constant(unit), directions, wanted)
            return self.columns.joined(list(compress(found, wanted)))

        if self.order == 2:
            moves_ = list(map(along, _units(columns)))
            parts = chain.from_iterable([back(g, t) for t in moves_] for g in _units(rows))
            return _stacked(list(parts), 0, self.spec)
        if rows.size < columns.size:
            return _stacked(list(map(back, _units(rows))), 0, self.spec)
        tangents: Any = [site.tangent(along(unit)) for unit in _units(columns)]
        return _stacked(tangents, len(rows.shape), self.spec)


def _units(spec: Spec) -> Value:
    return np.eye(spec.size).reshape(spec.size, *spec.shape)


def _stacked(parts: Sequence[Var], axis: int, spec: Spec) -> Var:
    op = moves.stack(parts[0].shape, len(parts), axis)
    return _reshaped(emit(op, make_spec(op.shape, spec.dtype), *parts), spec.shape)


_SHARED: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


def shared(kind: Callable[..., T], owner: object, *options: Hashable) -> T:
    """`kind(owner, *options)`, made once, so that steps with one cut share its transforms."""
    key = kind, id(owner), options  # The operation keeps its owner alive.
    return cast(T, _SHARED.get(key) or _SHARED.setdefault(key, kind(owner, *options)))
