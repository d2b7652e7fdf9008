"""The operations of a compiled body other than the elementwise ones. Each builds its own terms."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tapekit.backends.native.terms import Planes, Term, Terms
from tapekit.backends.native.windows import Window
from tapekit.ir.builder import Tangents, Var, emit
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Shape, Value
from tapekit.ops.base import Discrete
from tapekit.ops.linear import Flat

Place = Window | Term
"""A part of an array: a window, or flat positions."""


class Part(NamedTuple):
    """A term of a sum. It is added at `place`, or to the whole."""

    term: Term
    place: Place | None = None


class KernelOp(Op):
    """Exists only in compiled bodies: it is lowered to terms, and never interpreted."""

    name = "primitive"

    def apply(self, *xs: Value) -> Value:
        raise NotImplementedError


class Primitive(KernelOp, Discrete):
    """An operation without a derivative, whose term is `value(terms, *operands)`.

    If it `is_check`, that term is a mask of the entries that fail the check.
    """

    def __init__(self, value: Callable[..., Term], is_check: bool = False) -> None:
        self.value, self.has_effect = value, is_check


class LinearPrimitive(KernelOp, Flat):
    """Linear in its first operands, which have `shapes`. Indices, masks and tables follow them.

    `forward` builds its term, and `back` the parts of its transpose. One with a `value` of its own
    is only locally linear, as a maximum is, and `ties` finds its ties.
    """

    def __init__(
        self,
        shapes: Sequence[Shape],
        forward: Callable[..., Term],
        back: Callable[..., Sequence[Part]],
        value: Callable[..., Term] | None = None,
        ties: Callable[..., Term] | None = None,
    ) -> None:
        self.shapes, self.forward, self.back = shapes, forward, back
        self.value, self.ties, self.splits = value or forward, ties, ties is not None

    linear_map = transposed_map = KernelOp.apply  # type: ignore[assignment]

    def reads(self, active: Mask) -> Iterable[int]:
        return range(len(self.shapes), len(active))

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        own = [*ts[: len(self.shapes)], *[None] * (len(ts) - len(self.shapes))]
        return super().jvp(own, y, xs) if any(own) else None


PlanarFunction = Callable[..., Planes]


class PlanarMap(KernelOp):
    """A map that mixes the real and imaginary planes of its first operand, linear over the reals.

    Constant tables follow that operand. As everywhere, the transpose `back` does not conjugate.
    """

    def __init__(self, forward: PlanarFunction, back: PlanarFunction) -> None:
        self.forward, self.back = forward, back

    def reads(self, active: Mask) -> Iterable[int]:
        return range(1, len(active))

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        return ts[0] and emit(self, y.spec, ts[0], *xs[1:])

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        back = emit(PlanarMap(self.back, self.forward), xs[0].spec, g, *xs[1:])
        return [back, *[None] * (len(xs) - 1)]


def both_planes(terms: Terms, z: Planes) -> Planes:
    return z if len(z) == 2 else (z[0], terms.fill(z[0].shape, 0))


def _same(terms: Terms, z: Planes) -> Planes:
    return z


def _times_i(terms: Terms, z: Planes) -> Planes:
    real, imaginary = both_planes(terms, z)
    return terms.apply("negative", imaginary), real


def _conjugated(terms: Terms, z: Planes) -> Planes:
    return z[0], terms.apply("negative", z[1])


CONVERSION, TIMES_I = PlanarMap(_same, _same), PlanarMap(_times_i, _times_i)
"""The type of a node's output says whether it has a second plane."""
CONJUGATION = PlanarMap(_conjugated, _conjugated)
IMAGINARY_PART = PlanarMap(
    lambda terms, z: z[1:], lambda terms, g: _conjugated(terms, (terms.fill(g[0].shape, 0), g[0]))
)


def read_at(terms: Terms, x: Term, place: Place) -> Term:
    return terms.read(x, place) if isinstance(place, Window) else terms.take(x, place)


def update_at(
    terms: Terms, base: Term, x: Term, place: Place, adds: bool, selects: bool | None = None
) -> Term:
    if isinstance(place, Window):
        return terms.update(base, x, place, adds, selects)
    return terms.scatter(base, x, place, adds)
