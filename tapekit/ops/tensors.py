"""The derivatives of an `Opaque` operation, of any order, as operations.

Each is the form `g · Dᵏf(x)[t₁, ..., tₖ]` with one place open: that of `g` for a tangent, or that
of one `t` for a cotangent. So its JVP is a sum of such forms, and so is its transpose.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from tapekit.ir.builder import Tangents, Var, mask_of, present, spread
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Spec, Value, Values
from tapekit.ops.arithmetic import Derived, added
from tapekit.ops.base import Matrix, batch_of, replaced

if TYPE_CHECKING:
    from tapekit.ops.opaque import Opaque


class Site(NamedTuple):
    """A node with an opaque operation."""

    op: Opaque
    y: Var
    xs: Sequence[Var]

    def tangent(self, *directions: Tangents) -> Var | None:
        return self.derivative(None, directions, None)[0]

    def derivative(
        self,
        g: Var | None,
        directions: Sequence[Tangents],
        wanted: Mask | None,
        h: Var | None = None,
        ty: Var | None = None,
    ) -> Tangents:
        """Along `directions`: of the `wanted` cotangents for `g`, or else of the output."""
        if not all(map(any, directions)):
            return [None] * (1 if wanted is None else len(wanted))
        op, y, xs = self
        masks = tuple(map(mask_of, directions))
        tensor = Tensor(op, y.spec, [x.spec for x in xs], masks, wanted, bool(h), bool(ty))
        given = present([g, h, ty, *chain.from_iterable(directions)])
        operands = [*given, *[(*xs, y)[position] for position in tensor.positions], *xs, y]
        slots = [x.slot for x in present([g, h, *chain.from_iterable(directions), *xs])]
        key, known = (op, masks, wanted, bool(h), *slots), y.builder.known
        if key not in known:
            known[key] = y.builder.add_multiple(tensor, tensor.specs, operands)
        results: Tangents = known[key]
        return results if wanted is None else spread(results, wanted)


@dataclass(eq=False)
class Tensor(Derived):
    """Its operands are `g`, `h` and `ty` where it has them, the tangents, the values that `op`
    reads, and then all operands of `op` and its output, for their tangents."""

    op: Opaque
    y: Spec
    xs: Sequence[Spec]
    directions: tuple[Mask, ...]
    wanted: Mask | None
    has_h: bool = False
    has_ty: bool = False

    is_multiple, passes_marks, selects = True, False, False

    def __post_init__(self) -> None:
        op, wanted = self.op, self.wanted
        self.name, self.stack = op.name, op.stack
        self.positions = op.kept((True,) * len(self.xs))
        self.specs = [self.y] if wanted is None else list(compress(self.xs, wanted))
        self._heads = wanted is not None, self.has_h, self.has_ty
        self._count = sum(self._heads) + sum(map(sum, self.directions))
        self.arity = self._count + len(self.positions)
        self.is_composite = op.has_expansion and bool(self.directions)

    def parted(self, operands: Values) -> tuple[Any, Any, Any, list[list[Any]]]:
        given = iter(operands)
        g, h, ty = spread(given, self._heads)
        return g, h, ty, [spread(given, mask) for mask in self.directions]

    def _values(self, operands: Values) -> tuple[Value, Values]:
        values: list[Value] = [None] * (len(self.xs) + 1)
        for position, value in zip(self.positions, operands[self._count :]):
            values[position] = value
        return values.pop(), values

    def site(self, operands: Sequence[Var]) -> Site:
        return Site(self.op, operands[-1], operands[self.arity : -1])

    def apply(self, *operands: Value) -> Value:
        op, wanted, (y, xs) = self.op, self.wanted, self._values(operands)
        g, h, ty, directions = self.parted(operands)
        if wanted is None and len(directions) == 1:
            results = [op.tangent(directions[0], y, xs)]
        elif wanted is None:
            results = [op.higher_order(None, directions, y, xs, self.directions[0])]
        elif not directions:
            results = list(compress(op.cotangent(g, y, xs, wanted), wanted))
        else:
            active = tuple(map(any, zip(wanted, *self.directions)))
            if len(directions) == 1:
                parts = op.second_order(g, directions[0], h, ty, y, xs, active)
            else:
                parts = op.higher_order(g, directions, y, xs, active)
            results = list(compress(parts, wanted))
        pairs = zip(results, self.specs)
        return [self._zeros(spec, operands) if part is None else part for part, spec in pairs]

    def _zeros(self, spec: Spec, operands: Values) -> Value:
        specs = [self.y] * sum(self._heads)
        specs += [x for mask in self.directions for x in compress(self.xs, mask)]
        batch = max(batch_of(value, own.shape) for value, own in zip(operands, specs))
        return np.zeros(batch + spec.shape, spec.dtype)[()]

    def narrowed(self, wanted: Mask) -> tuple[Op, Sequence[int] | None, Mask]:
        if self.wanted is None or all(wanted):
            return super().narrowed(wanted)
        return replace(self, wanted=tuple(map(bool, spread(wanted, self.wanted)))), None, wanted

    def matrix(self, position: int, xs: Values, output: int) -> Matrix | None:
        (g, h, _, directions), values = self.parted(range(self._count)), self._values(xs)
        if self.wanted is None:
            is_first = len(directions) == 1
            return (
                self.op.jacobian(directions[0].index(position), None, None, *values)
                if is_first
                else None
            )
        operand = spread(range(len(self.specs)), self.wanted).index(output)
        if position == (h if directions else g):
            matrix = self.op.jacobian(operand, None, None, *values)
            return None if matrix is None else matrix.T.tocsr()
        if len(directions) == 1 and position in directions[0]:
            return self.op.jacobian(directions[0].index(position), xs[0], operand, *values)
        return None

    def ignores(self, position: int) -> bool:
        return self.has_ty and position == 1 + self.has_h

    def jvp(self, ts: Tangents, y: Any, xs: Sequence[Var]) -> Tangents:
        site, wanted = self.site(xs), self.wanted
        g, h, _, directions = self.parted(xs)
        tg, th, _, changes = self.parted(ts)
        *moves, ty = ts[self.arity :]
        if not directions and any(moves) and self.op.fuses:
            return list(compress(site.derivative(g, [moves], wanted, tg, ty), wanted or ()))
        # With all that moves, it is the same node as in other rules of this site.
        wide = wanted and tuple(map(any, zip(wanted, moves)))
        bends = site.derivative(g, [*directions, moves], wide, ty=None if directions else ty)
        terms = [bends]
        for k, change in enumerate(changes):
            terms.append(site.derivative(g, replaced(directions, k, change), wanted))
        terms += [site.derivative(tg, directions, wanted)] if tg else []
        terms += [site.derivative(th, [], wanted)] if th else []
        terms += [site.derivative(h, [moves], wanted)] if h else []
        return list(compress(map(added, zip(*terms)), wanted or [True]))

    def transposed(self, g: Tangents, xs: Sequence[Var], linear: Mask) -> Tangents:
        """Derivatives commute, so any tangent can trade places with the open one."""
        site, parts = self.site(xs), cast(list[Var | None], [None] * len(xs))
        own, _, _, directions = self.parted(xs)
        weight, seed, _, places = self.parted(range(self._count))
        if self.wanted is None:
            own = g[0]
        else:
            directions.append(spread(g, self.wanted))
        if weight is not None and linear[weight]:
            parts[weight] = site.tangent(*directions)
        if seed is not None and linear[seed]:
            parts[seed] = site.tangent(directions[-1])
        for k, positions in enumerate(places):
            if any(wanted := tuple([p is not None and linear[p] for p in positions])):
                found = site.derivative(own, directions[:k] + directions[k + 1 :], wanted)
                for position, part in compress(zip(positions, found), wanted):
                    parts[position] = part
        return parts
