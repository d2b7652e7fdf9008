"""A functional's Jacobian and Hessian as SciPy's linear operators."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from numbers import Real
from operator import call
from typing import Any

import numpy as np
from pyadjoint import stop_annotating
from scipy.sparse.linalg import LinearOperator

from tapekit.ad.batches import hessian_width
from tapekit.errors import InputError
from tapekit.graph.origins import Origin
from tapekit.ir.types import Value
from tapekit.sweeps.point import Point
from tapekit.sweeps.turns import Use, in_turn
from tapekit.tape import results
from tapekit.tape.arguments import one_each
from tapekit.tape.flat import FlatFunctional, Layout
from tapekit.tape.functional import ReducedFunctional
from tapekit.tape.path import Path

_Sweep = Callable[[Point, dict[int, Value]], Sequence[Value]]


def _handing_out(method: Callable[..., Value]) -> Callable[..., Value]:
    @wraps(method)
    def product(self: _Operator, x: Any) -> Any:
        result = method(self, x)
        is_direct = (
            not sys._getframe(1).f_globals.get("__name__", "").startswith(("scipy.", "tapekit."))
        )
        return results.handed_out(result, "an operator", self.origins, x) if is_direct else result

    return product


class _Operator(LinearOperator):
    """SciPy's solvers get plain products. The user's may find their way into a recording."""

    def __init__(self, shape: Any, ahead: Any, back: Any, origins: list[Origin], make: Any) -> None:
        super().__init__(float, shape)
        self.origins, self._ahead, self._back, self._make = origins, ahead, back, make

    def __reduce__(self) -> tuple[Any, ...]:
        return call, (self._make,)

    def _matmat(self, x: Value) -> Value:
        return self._ahead(x)

    def _adjoint(self) -> _Operator:
        make = partial(_Operator._adjoint, self)
        return _Operator(self.shape[::-1], self._back, self._ahead, self.origins, make)

    _transpose = _adjoint


for _name in "matvec", "matmat", "rmatvec", "rmatmat", "dot":
    setattr(_Operator, _name, _handing_out(getattr(LinearOperator, _name)))
for _name in "call", "mul", "matmul", "rmul", "rmatmul":
    setattr(_Operator, f"__{_name}__", _handing_out(getattr(LinearOperator, f"__{_name}__")))


def symmetric_operator(
    size: int, product: Callable[[Value], Value], origins: list[Origin], make: Any
) -> LinearOperator:
    """`product` takes columns, and `make` gives the same operator again, for a pickle."""
    return _Operator((size, size), product, product, origins, make)


class Products:
    """Products with the columns of a matrix, at the point that the functional had at first."""

    def __init__(self, functional: Any) -> None:
        self.flat = FlatFunctional(functional)
        self.point = self.flat.point()
        self.origins = results.of_point(functional)

    def __reduce__(self) -> tuple[Any, ...]:
        return Products, (self.flat.functional,), {"point": self.point}

    def jacobian(self) -> LinearOperator:
        shape = self.flat.outputs.size, self.flat.controls.size
        return self._operator(shape, self._tangents, self._gradients, self.jacobian)

    def gauss_newton(self) -> LinearOperator:
        if self.flat.outputs.shapes == [()]:
            raise InputError(
                "The Gauss-Newton form needs a functional of the residuals, and this one gives a "
                "scalar. For 0.5 * sum(r**2), use ReducedFunctional(r, controls)."
            )

        def product(columns: Value) -> Value:
            return self._gradients(self._tangents(columns))

        return self._operator((self.flat.controls.size,) * 2, product, product, self.gauss_newton)

    def hessian(self, weight: float | None = None) -> LinearOperator:
        """The weights default to those that the functional's own `hessian` would take now."""
        flat = self.flat
        given = flat.functional._last_weights if weight is None else weight
        weights, make = _flat_weights(given, flat.outputs), partial(self.hessian, given)

        def sweep(here: Point, directions: dict[int, Value]) -> Sequence[Value]:
            seeds = flat.functional._weights(flat.outputs.arguments(weights))
            return here.hessian(seeds, directions, {})

        def product(columns: Value) -> Value:
            def single(direction: Value) -> Value:
                return flat.hessian(direction, weights)

            return self._apply(columns, flat.controls, flat.controls, single, sweep, scaled=True)

        return self._operator((flat.controls.size,) * 2, product, product, make)

    def _operator(
        self,
        shape: tuple[int, ...],
        forward: Callable[..., Any],
        backward: Callable[..., Any],
        make: Callable[[], LinearOperator],
    ) -> LinearOperator:
        """`make` gives the same operator again, for a pickle."""

        def at_point(product: Callable[[Value], Value]) -> Callable[[Value], Value]:
            def apply(given: Value) -> Value:
                with stop_annotating(), self.flat.at(self.point):
                    columns = np.asarray(given).reshape(len(given), -1)
                    if np.iscomplexobj(columns):
                        return product(columns.real) + 1j * product(columns.imag)
                    return product(columns.astype(float))

            def alone(given: Value) -> Value:
                return in_turn(self.flat.functional._path.store, Use.OTHER, apply, given)

            return alone if isinstance(self.flat.functional, ReducedFunctional) else apply

        ahead, back = at_point(forward), at_point(backward)
        return _Operator(shape, ahead, back, self.origins, make)

    def _tangents(self, columns: Value) -> Value:
        def sweep(here: Point, directions: dict[int, Value]) -> Sequence[Value]:
            return here.tangent(directions, [(len(next(iter(directions.values()))),)])

        flat = self.flat
        return self._apply(columns, flat.controls, flat.outputs, flat.tangent, sweep)

    def _gradients(self, columns: Value) -> Value:
        flat = self.flat
        return self._apply(columns, flat.outputs, flat.controls, flat.gradient, _gradient)

    def _apply(
        self,
        columns: Value,
        source: Layout,
        target: Layout,
        single: Callable[[Value], Value],
        sweep: _Sweep,
        scaled: bool = False,
    ) -> Value:
        """`scaled` says that `sweep` applies the functional's scale itself."""
        count = columns.shape[1]
        result = np.zeros((target.size, count))
        width = self._width() if count > 1 else 1
        if width == 1:
            for column in range(count):
                result[:, column] = single(columns[:, column])
            return result
        functional = self.flat.functional
        path = functional._path
        slots = path.inputs if source is self.flat.controls else functional._outputs
        for start in range(0, count, width):
            rows, seeds = columns[:, start : start + width].T, dict[int, Value]()
            for slot, span, shape in zip(slots, source.ranges, source.shapes):
                seeds[slot] = seeds.get(slot, 0.0) + rows[:, span].reshape(len(rows), *shape)
            for span, part in zip(target.ranges, sweep(functional._at_point(), seeds)):
                if part is not None:
                    result[span, start : start + width] = part.reshape(len(rows), -1).T
        return result if scaled else result * float(functional.scale)

    def _width(self) -> int:
        """How many columns one sweep takes. Foreign blocks and compiled kernels take one."""
        functional = self.flat.functional
        if not isinstance(functional, ReducedFunctional) or type(functional._path) is not Path:
            return 1
        functional._refresh()
        subgraph, store = functional._path.subgraph(), functional._path.store
        if (
            not subgraph.is_stored_throughout
            or functional.derivative_components
            or store.checkpointing
        ):
            return 1
        return hessian_width(subgraph)


def _gradient(here: Point, weights: dict[int, Value]) -> Sequence[Value]:
    return here.gradient(weights)


def _flat_weights(weights: Any, outputs: Layout) -> Value:
    if isinstance(weights, Real):
        return np.full(outputs.size, float(weights))
    each = one_each(weights, outputs.variables, "output")
    filled = [
        np.broadcast_to(0.0 if weight is None else weight, shape) if variable.spec else weight
        for variable, weight, shape in zip(outputs.variables, each, outputs.shapes)
    ]
    return outputs.flatten(outputs.delist(filled))
