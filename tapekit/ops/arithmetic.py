"""The arithmetic of derivatives: sums, products, and conversions. No recording holds these."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any, Protocol

import numpy as np

from tapekit.ir.builder import Builder, Tangents, Var, emit
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Shape, Slots, Spec, Specs, Value, Values, is_complex, make_spec
from tapekit.ops.base import Matrix, broadcast_batch, gathering, numbered, unbroadcast
from tapekit.ops.foreign_values import detached, summed


class Derived(Op):
    """An operation that a derivative rule makes. Its linear operands may have a batch axis."""

    name = "derivative"
    can_fail = False
    is_entrywise = False
    """It multiplies each entry of a linear operand by a number."""
    passes_entries = False
    """It does one and the same thing to each entry of its first operand."""
    passes_marks = True
    """Its linear operands may be NaN, and then just the entries that those reach are NaN."""
    selects = True
    """A zero in its matrix leaves an entry out, even a NaN."""
    stack: Shape | None = None
    """Leading axes of all operands and outputs, along which it treats each member by itself."""

    def matrix(self, position: int, xs: Values, output: int) -> Matrix | None:
        """An output as a sparse map of the linear operand at `position`. None if that is dense.

        It stores every entry that may be non-zero at another point, even if it is zero now.
        """
        return None

    def ignores(self, position: int) -> bool:
        """Whether an operand only saves work, and is no term of the result."""
        return False

    def absent(self, xs: Values) -> Value:
        """If it `is_entrywise`: a mask of the entries whose factor stays zero nearby."""
        return False


class Unary(Derived):
    """Linear in its first operand, and its own transpose.

    Its other operands have no derivatives.
    """

    passes_entries = True

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        return ts[0] and emit(self, y.spec, ts[0], *xs[1:])

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        return [emit(self, g.spec, g, *xs[1:]), *[None] * (len(xs) - 1)]


class Negate(Unary):
    run = staticmethod(operator.neg)

    def apply(self, *xs: Value) -> Value:
        return -xs[0]

    def overwriting(self, position: int) -> Callable[..., Value]:
        return lambda out, x: np.negative(x, out)

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        return ts[0] and negative(ts[0])

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        return [negative(g)]


class Cast(Unary):
    """Gives a derivative the type of its value."""

    def __init__(self, to_complex: bool) -> None:
        self.to_complex = to_complex

    def apply(self, *xs: Value) -> Value:
        return xs[0].astype(complex, copy=False) if self.to_complex else xs[0].real

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        return [g]  # Cotangents are converted too.


class TieError(Exception):
    """A second derivative has met a tie that is split. `ad.variants` gives it a side."""


class Untied(Derived):
    """Checks that the operation `kink` is at no tie. Its operands are what that reads."""

    name = "tie"
    has_effect, differentiable = True, False

    def __init__(self, kink: Kink) -> None:
        self.kink = kink

    def apply(self, *xs: Value) -> Value:
        if self.kink.is_tied(xs):
            raise TieError
        return np.True_


def require_untied(kink: Any, values: Sequence[Var]) -> None:
    emit(Untied(kink), make_spec((), np.dtype(bool)), *values)


class Kink(Protocol):
    """An operation that splits ties. Its methods get the values that it `reads`."""

    def is_tied(self, values: Values) -> bool: ...

    def choice(self, ts: Values, values: Values, turns_nearby: Value) -> Value:
        """A mask of the sides that these tangents lead to."""

    def jvp_by(self, choice: Var, ts: Tangents, y: Var) -> Var | None:
        """The tangent on the sides of a `choice`."""


class Add(Derived):
    def __init__(self, subtracts: bool) -> None:
        self.subtracts = subtracts

    @property
    def run(self) -> Callable[..., Value]:
        return operator.sub if self.subtracts else operator.add

    def apply(self, *xs: Value) -> Value:
        return self.run(*xs)

    def overwriting(self, position: int) -> Callable[..., Value]:
        ufunc = np.subtract if self.subtracts else np.add
        return lambda out, a, b: ufunc(a, b, out)

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        return add(ts[0], ts[1] and negative(ts[1]) if self.subtracts else ts[1])

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        return g, negative(g) if self.subtracts else g


class AddForeign(Add):
    """Adds values of a type that is not tapekit's. None is zero, and a batch is a list."""

    run = property(lambda self: self.apply)

    def apply(self, *xs: Value) -> Value:
        if all(type(x) is list for x in xs):
            return list(map(self.apply, *xs))
        return summed(detached(xs[0]), xs[1])


class Scale(Derived):
    """A product, entry by entry. The second factor broadcasts to the first."""

    is_entrywise, selects = True, False
    run = staticmethod(operator.mul)

    def __init__(self, is_constant: bool) -> None:
        self.is_constant = is_constant
        """Whether the second factor is the same at all points nearby."""

    def apply(self, *xs: Value) -> Value:
        return xs[0] * xs[1]

    def overwriting(self, position: int) -> Callable[..., Value]:
        return lambda out, a, b: np.multiply(a, b, out)

    def absent(self, xs: Values) -> Value:
        return self.is_constant and xs[1] == 0

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        t, u = ts
        return add(
            t and emit(SCALE[self.is_constant and u is None], y.spec, t, xs[1]),
            u and emit(SCALE[False], y.spec, widened(u, y.shape), xs[0]),
        )

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        if linear[0]:
            return emit(self, g.spec, g, xs[1]), None
        return None, emit(SCALE[False], g.spec, g, xs[0])


class Zeros(Derived):
    """An explicit zero, for a call that always takes a derivative."""

    differentiable = False

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def apply(self, *xs: Value) -> Value:
        return np.zeros(self.spec.shape, self.spec.dtype)[()]


NEGATE, ADD, SUBTRACT, ADD_FOREIGN = Negate(), Add(False), Add(True), AddForeign(False)
SCALE, CAST = (Scale(False), Scale(True)), (Cast(False), Cast(True))


def negative(x: Var) -> Var:
    if x.negates is not None:
        return x.negates
    result = emit(NEGATE, x.spec, x)
    result.negates = x
    return result


def add(a: Var | None, b: Var | None) -> Var | None:
    """The sum of two variables of one shape, where None is zero."""
    if a is None or b is None:
        return a or b
    if a.builder.specs[a.slot] is None:
        return emit(ADD_FOREIGN, None, a, b)
    spec = b.spec if a.builder.has_complex and is_complex(b.spec) else a.spec
    if b.negates is not None:
        return emit(SUBTRACT, spec, a, b.negates)
    return emit(SUBTRACT, spec, b, a.negates) if a.negates else emit(ADD, spec, a, b)


def added(terms: Iterable[Var | None]) -> Var | None:
    return reduce(add, terms, None)


def is_mixed(specs: Specs, slots: Slots) -> bool:
    """Whether real and complex values meet."""
    return len({is_complex(specs[slot]) for slot in slots}) > 1


def cast_to(x: Var, spec: Spec | None) -> Var:
    return x if spec is None else emit(CAST[is_complex(spec)], spec, x)


def zeros(builder: Builder, spec: Spec | None) -> Var:
    assert spec is not None
    return builder.add(Zeros(spec), spec, ())


class Widen(Derived):
    """Broadcasts from `narrow` to `wide`, or with `sums` is the transpose of that."""

    def __init__(self, narrow: Shape, wide: Shape, sums: bool) -> None:
        self.narrow, self.wide, self.sums = narrow, wide, sums

    def apply(self, *xs: Value) -> Value:
        if self.sums:
            return unbroadcast(xs[0], self.wide, self.narrow)
        return broadcast_batch(xs[0], self.narrow, self.wide)

    def matrix(self, position: int, xs: Values, output: int) -> Matrix:
        matrix = gathering(
            broadcast_batch(numbered(self.narrow), self.narrow, self.wide), self.narrow
        )
        return matrix.T.tocsr() if self.sums else matrix

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        return ts[0] and emit(self, y.spec, ts[0])

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        return [emit(_widen(self.narrow, self.wide, not self.sums), xs[0].spec, g)]


_widen = lru_cache(maxsize=4096)(Widen)


def widened(t: Var, shape: Shape) -> Var:
    if t.shape == shape:
        return t
    return emit(_widen(t.shape, shape, False), make_spec(shape, t.dtype), t)
