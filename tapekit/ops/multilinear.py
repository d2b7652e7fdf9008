"""Products. Each gives itself and its two transposes, on plain arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from tapekit.ir.builder import Tangents, Var, emit
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Shape, Spec, Value, Values
from tapekit.ops.arithmetic import Derived, add
from tapekit.ops.base import Matrix, sparse_map

PRODUCT = 2
"""The place of the output, after those of the two factors."""


class Product(ABC):
    """Linear in each of two factors. In each call, one argument at most has a batch axis."""

    stack: Shape | None = None

    @abstractmethod
    def product(self, xs: Values) -> Value: ...

    @abstractmethod
    def transpose(self, position: int, g: Value, xs: Values) -> Value:
        """The transpose of the map of one factor, which itself is not looked at."""

    def terms(self) -> Sequence[Value] | None:
        """For each multiplication, its flat positions in the factors and in the output.

        They broadcast. None says that they are too many.
        """
        return None

    def jacobian(
        self, rows: int, columns: int, fixed: Value, size: tuple[int, int]
    ) -> Matrix | None:
        """The map from one of the three places to another, with `fixed` at the third."""
        terms = self.terms()
        if terms is None:
            return None
        weights = 1.0 * np.ravel(fixed).take(terms[3 - rows - columns])
        return sparse_map(terms[rows], terms[columns], weights, size)


class Bilinear(Op, Product):
    can_fail = False

    def apply(self, *xs: Value) -> Value:
        return self.product(xs)

    def reads(self, active: Mask) -> Iterable[int]:
        return [position for position in (0, 1) if active[1 - position]]

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        return _product_rule(self, PRODUCT, ts, y, xs)


class Form(Derived):
    """A product seen as a trilinear form in its two factors and its output's cotangent.

    It takes two of these places and returns the `open` one. So its transposes and its derivatives
    are such forms too.
    """

    selects = False

    def __init__(self, product: Product, open: int, sizes: Sequence[int]) -> None:
        self.product, self.open, self.sizes, self.stack = product, open, sizes, product.stack
        self.places = [place for place in range(3) if place != open]

    def apply(self, *xs: Value) -> Value:
        if self.open == PRODUCT:
            return self.product.product(xs)
        return self.product.transpose(self.open, xs[1], (xs[0], xs[0]))

    def matrix(self, position: int, xs: Values, output: int) -> Matrix | None:
        place = self.places[position]
        size = self.sizes[self.open], self.sizes[place]
        return self.product.jacobian(self.open, place, xs[1 - position], size)

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        return _product_rule(self.product, self.open, ts, y, xs)

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        k = linear.index(True)
        given = {self.open: g, self.places[1 - k]: xs[1 - k]}
        part = form(
            self.product, self.places[k], xs[k].spec, *map(given.__getitem__, sorted(given))
        )
        return (None, part) if k else (part, None)


def form(product: Product, open: int, spec: Spec, a: Var, b: Var) -> Var:
    """`a` and `b` fill the other two places, in their order."""
    sizes = [a.spec.size, b.spec.size]
    sizes.insert(open, spec.size)
    return emit(Form(product, open, sizes), spec, a, b)


def _product_rule(
    product: Product, open: int, ts: Tangents, y: Var, xs: Sequence[Var]
) -> Var | None:
    return add(
        ts[0] and form(product, open, y.spec, ts[0], xs[1]),
        ts[1] and form(product, open, y.spec, xs[0], ts[1]),
    )
