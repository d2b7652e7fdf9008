"""What an operation is, and the families that build its derivative rules from less.

Every rule takes `y`, the output, and `xs`, the operands, but may look only at those that `reads`
names: the others may have been dropped. So an operation is built with the shapes that it needs.

- A tangent `t` or an adjoint `g` has its value's shape, after one optional leading batch axis.
- `None` is zero. A 0-d value is a NumPy scalar.
- `active` says for each operand whether it varies with the controls. A rule need not give a
  result for the others.
- A rule never writes into its arguments, unless the operation is `in_place`. It may return them,
  or views of them.
- Complex numbers are pairs of reals, paired by `Re(sum(g * t))`. So `pull` is the transpose
  without conjugation.
- A derivative has its value's type. Where real and complex values meet, the sweeps convert the
  results. Elsewhere a rule that gets real derivatives has to give real ones.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cached_property
from math import prod
from typing import Any, TypeAlias

import numpy as np

Value: TypeAlias = Any
Values: TypeAlias = Sequence[Any]
Shape: TypeAlias = tuple[int, ...]
Active: TypeAlias = tuple[bool, ...]
Matrix: TypeAlias = Any
"""A SciPy CSR array."""

OUTPUT = -1
"""The output's position, in `Op.reads`."""


class Op(ABC):
    """One operation with one output. Instances are immutable, and many nodes may share one."""

    name: str
    differentiable = True
    is_guard = False
    guesses: Container[int] = ()
    """The operands that lose no derivative as constants, as a first guess does not."""
    can_fail = True
    """Whether it may raise at one point and not at another, as a factorisation does."""
    repeatable = True
    """False if the output also depends on earlier runs."""
    inner: Any = None
    """The `Graph` of a recording that the operation runs inside itself, for pictures."""
    in_place = False
    """`apply` and `push` write into their first operand, and `pull` into `g`: the caller hands
    over an array that nothing else refers to."""
    splits = False
    """At a tie, its slope is the mean of those of the sides."""

    @abstractmethod
    def apply(self, *xs: Value) -> Value:
        """The output."""

    @abstractmethod
    def reads(self, active: Active) -> Iterable[int]:
        """The positions of the values that the derivative rules look at."""

    @abstractmethod
    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        """The output's tangent. At least one of `ts` is not None."""

    @abstractmethod
    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        """Each operand's share of the adjoint `g`."""

    @abstractmethod
    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        """The derivative of `pull(g)` along `ts`, for a fixed `g` without a batch axis."""

    def kept(self, active: Active) -> tuple[int, ...]:
        """`reads`, remembered: a recording asks at every node."""
        positions = self._kept.get(active)
        if positions is None:
            positions = self._kept[active] = tuple(self.reads(active)) if any(active) else ()
        return positions

    @cached_property
    def _kept(self) -> dict[Active, tuple[int, ...]]:
        return {}

    def is_curved(self, active: Active) -> bool:
        """Whether `curvature` can be anything but zero."""
        return True

    def is_tied(self, xs: Values) -> bool:
        """If it `splits`: whether it does so at these operands."""
        return False

    def sided(self, ts: Values, xs: Values, turns_nearby: Value = False) -> Op:
        """If it `splits`: the same at these operands, with the sides that the tangents lead to.

        Where those are equal, an elementwise one goes by its `turns` at a point nearby.
        """
        return self

    def jacobian(self, position: int, y: Value, xs: Values) -> Matrix | None:
        """The derivative by one operand, of shape (output size, operand size).

        It stores every entry that may be non-zero at another point, even if it is zero now.
        None says that it is dense.
        """
        return None


class Discrete(Op):
    """Replayed, but not differentiated."""

    differentiable = False

    def reads(self, active: Active) -> Iterable[int]:
        return ()

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        return None

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        return [None] * len(xs)

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        return [None] * len(xs)


class Flat(Op):
    """Linear in its continuous operands taken together, at least locally."""

    can_fail = False

    def reads(self, active: Active) -> Iterable[int]:
        return ()

    def is_curved(self, active: Active) -> bool:
        return False

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        return [None] * len(xs)


class Linear(Flat):
    """A linear map of one operand, given with its transpose. Both accept a batch axis."""

    @abstractmethod
    def forward(self, x: Value) -> Value: ...

    @abstractmethod
    def transpose(self, g: Value) -> Value: ...

    def apply(self, *xs: Value) -> Value:
        return self.forward(xs[0])

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        return self.forward(ts[0])

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        return (self.transpose(g),)


class Gather(Flat):
    """Reads a part of its first operand, so its adjoint is best added into an existing array."""

    operand_shape: Shape
    shape: Shape

    @abstractmethod
    def pull_into(self, total: Value, g: Value, xs: Values) -> None:
        """Add the first operand's share of `g` into the C-contiguous `total`."""

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        total = np.zeros(batch_of(g, self.shape) + self.operand_shape, g.dtype)
        self.pull_into(total, g, xs)
        return [total[()], *[None] * (len(xs) - 1)]


class Multilinear(Op):
    """Linear in each operand. In each call, one argument at most has a batch axis."""

    can_fail = False

    @abstractmethod
    def product(self, xs: Values) -> Value: ...

    @abstractmethod
    def transpose(self, position: int, g: Value, xs: Values) -> Value:
        """The transpose of the map of one operand, which itself is not looked at."""

    def apply(self, *xs: Value) -> Value:
        return self.product(xs)

    def reads(self, active: Active) -> Iterable[int]:
        return [i for i in range(len(active)) if sum(active) > active[i]]

    def is_curved(self, active: Active) -> bool:
        return sum(active) > 1

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        return total(self.product(replaced(xs, i, t)) for i, t in enumerate(ts) if t is not None)

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        return [self.transpose(i, g, xs) if wanted else None for i, wanted in enumerate(active)]

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        return [
            total(
                self.transpose(i, g, replaced(xs, j, t))
                for j, t in enumerate(ts)
                if wanted and j != i and t is not None
            )
            for i, wanted in enumerate(active)
        ]


class Implicit(Op):
    """An output that solves an equation, so that each rule costs one linear solve.

    `pull` and `curvature` apart would cost three in a Hessian action. `second_order` gives
    their sum with one.
    """

    @abstractmethod
    def multiplier(self, g: Value, y: Value, xs: Values) -> Value:
        """The solution of the adjoint equation for `g`. A Hessian keeps it in place of `g`."""

    @abstractmethod
    def second_order(
        self, h: Value, w: Value, ts: Values, ty: Value, y: Value, xs: Values, active: Active
    ) -> Values:
        """`pull(h) + curvature(g, ts)`, from `w = multiplier(g)` and `ty = push(ts)`.

        `h` may be None; `w` and `ty` are not.
        """

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        w, ty = self.multiplier(g, y, xs), self.push(ts, y, xs)
        return self.second_order(None, w, ts, ty, y, xs, active)


def total(terms: Iterable[Value]) -> Value:
    """The sum of `terms`, where None is zero."""
    result = None
    for term in terms:
        if term is not None:
            result = term if result is None else result + term
    return result


def replaced(xs: Values, position: int, value: Value) -> Values:
    return [*xs[:position], value, *xs[position + 1 :]]


def spread(values: Iterable[Value], present: Iterable[bool]) -> list[Value]:
    """`values` at the places that are `present`, and None at the others."""
    given = iter(values)
    return [next(given) if is_present else None for is_present in present]


def batch_of(t: Value, shape: Shape) -> Shape:
    """The batch axes of `t`, a derivative of a value of `shape`: `()` or `(n,)`."""
    batch: Shape = t.shape[: t.ndim - len(shape)]
    return batch


def flattened(t: Value, shape: Shape) -> Value:
    """`t` with one axis for all of `shape`, after its batch axis."""
    return t.reshape((*batch_of(t, shape), prod(shape)))


def along(axis: int, index: Value) -> tuple[Value, ...]:
    """The index that applies `index` to `axis`, which counts from the end."""
    return (..., index, *[slice(None)] * (-axis - 1))


def aligned(t: Value, shape: Shape, ndim: int) -> Value:
    """`t` with axes inserted after its batch axis, to broadcast against a rank of `ndim`."""
    if len(shape) == ndim or t.ndim == len(shape):
        return t
    return t.reshape(t.shape[:1] + (1,) * (ndim - len(shape)) + shape)


def unbroadcast(g: Value, wide: Shape, shape: Shape) -> Value:
    """Sum `g` over the axes along which `shape` was broadcast to `wide`."""
    if wide == shape:
        return g
    padded = (1,) * (len(wide) - len(shape)) + shape
    axes = tuple(axis for axis in range(-len(wide), 0) if padded[axis] != wide[axis])
    return g.sum(axis=axes).reshape(batch_of(g, wide) + shape)[()]


def sparse_map(rows: Value, columns: Value, weights: Value, shape: tuple[int, int]) -> Matrix:
    """A CSR array in double precision, from triplets that broadcast. Zeros stay stored."""
    from scipy.sparse import csr_array

    rows, columns, weights = (a.ravel() for a in np.broadcast_arrays(rows, columns, weights))
    return csr_array((weights, (rows, columns)), shape, np.result_type(weights, float))


def gathering(positions: Value, operand_shape: Shape) -> Matrix:
    """The Jacobian of `x.flat[positions]`."""
    rows = numbered(np.shape(positions))
    return sparse_map(rows, positions, 1.0, (rows.size, prod(operand_shape)))


def no_dependence(rows: int, columns: int) -> Matrix:
    """A Jacobian without entries."""
    return sparse_map(np.empty(0, int), 0, 0.0, (rows, columns))


def numbered(shape: Shape) -> Value:
    """An array of `shape` that holds each entry's own flat position."""
    return np.arange(prod(shape)).reshape(shape)


def packed(mask: Value) -> Callable[[], Value]:
    """Keeps a mask at a bit for each entry, so that all steps of a long run have room."""
    bits, shape, size = np.packbits(mask), np.shape(mask), np.size(mask)
    return lambda: np.unpackbits(bits, count=size).view(bool).reshape(shape)
