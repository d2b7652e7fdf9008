"""A functional on flat vectors, as SciPy's solvers want it. Any of pyadjoint's will do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from inspect import signature
from math import prod
from typing import Any

import numpy as np
from pyadjoint import stop_annotating
from pyadjoint.enlisting import Enlist
from pyadjoint.reduced_functional import AbstractReducedFunctional

from tapekit.clients.vectors import adjoint_with
from tapekit.errors import MissingRuleError, UnsupportedError
from tapekit.ir.types import Shape, Value
from tapekit.sweeps.foreign_vectors import from_vector, to_vector
from tapekit.sweeps.jacobians.dense import spans
from tapekit.tape.variables import StoredVariable, variables_of


class Layout:
    """Values side by side in one vector, each in C order."""

    def __init__(self, things: Any) -> None:
        self.listed: bool = getattr(things, "listed", isinstance(things, list | tuple))
        self.variables = variables_of(things)
        self.shapes: list[Shape] = [
            v.spec.shape if isinstance(v, StoredVariable) else to_vector(v, v.output).shape
            for v in self.variables
        ]
        self.ranges, self.size = spans(self.shapes), sum(map(prod, self.shapes))

    def delist(self, values: list[Any]) -> Any:
        return values if self.listed else values[0]

    def flatten(self, values: Any) -> Value:
        with stop_annotating():
            parts = [
                np.asarray(value, float) if variable.spec else to_vector(variable, value)
                for variable, value in zip(self.variables, values if self.listed else [values])
            ]
        return np.concatenate([part.ravel() for part in parts])

    def arguments(self, vector: Value) -> Any:
        """Overloaded values, which every kind of functional takes."""
        return self._split(vector, "wrapped")

    def results(self, vector: Value) -> Any:
        return self._split(vector, "result")

    def weights(self, vector: Value) -> Any:
        """Weights for the outputs. Those of a client's function are of its dual type."""
        return self._split(vector, "wrapped", is_dual=True)

    def _split(self, vector: Value, form: str, is_dual: bool = False) -> Any:
        vector = np.array(vector, float).ravel()
        with stop_annotating():
            values = [
                getattr(variable, form)(vector[span].reshape(shape)[()])
                if variable.spec
                else adjoint_with(variable.output, vector[span])
                if is_dual
                else from_vector(variable, vector[span])
                for variable, span, shape in zip(self.variables, self.ranges, self.shapes)
            ]
        return self.delist(values)


def weighted_hessian(functional: Any, weights: Any, *arguments: Any) -> Any:
    """`functional.hessian(*arguments, adj_input=weights)`, also where it has no such keyword."""
    if "adj_input" in signature(functional.hessian).parameters:
        return functional.hessian(*arguments, adj_input=weights)
    functional.derivative(weights)  # pyadjoint's Hessian reads what the last gradient left.
    return functional.hessian(*arguments)


def by_products(function: Any, rows: int, columns: int, has_tangents: bool = True) -> Value:
    """A dense Jacobian, from a tangent for each column or else a gradient for each row."""
    if has_tangents and columns < rows:
        with suppress(NotImplementedError):
            return np.column_stack([function.tangent(unit) for unit in np.eye(columns)])
    return np.array([function.gradient(np.eye(1, rows, row)[0]) for row in range(rows)])


class FlatFunctional:
    def __init__(self, functional: Any) -> None:
        if not isinstance(functional, AbstractReducedFunctional):
            raise UnsupportedError(
                f"Expected a ReducedFunctional, and got a {type(functional).__name__}."
            )
        self.functional = functional
        self.controls, self.outputs = Layout(functional.controls), Layout(functional.functional)
        self.varies = np.ones(self.controls.size, bool)
        """The entries in `derivative_components`. Every product leaves the others out, as
        `derivative` does."""
        if components := getattr(functional, "derivative_components", None):
            for number, span in enumerate(self.controls.ranges):
                self.varies[span] = number in components

    def point(self) -> Value:
        point = getattr(self.functional, "_point", None)
        values = point() if point else [c.tape_value() for c in Enlist(self.functional.controls)]
        return self.controls.flatten(self.controls.delist(values))

    def __call__(self, x: Value) -> Value:
        return self.outputs.flatten(self.functional(self.controls.arguments(x)))

    def tangent(self, direction: Value) -> Value:
        m_dot = self.controls.arguments(direction * self.varies)
        return self.outputs.flatten(self.functional.tlm(m_dot))

    def gradient(self, weights: Value) -> Value:
        with self._same_default_weights():
            return self.controls.flatten(self.functional.derivative(self._weights(weights)))

    @property
    def alters_derivatives(self) -> bool:
        """Whether `gradient` may differ from the Jacobian's rows, by components or callbacks."""
        return getattr(self.functional, "_alters_derivatives", False)

    def jacobian(self) -> Value:
        """Dense. tapekit's own functionals find it in batched sweeps."""
        rows, columns = self.outputs.size, self.controls.size
        if self.alters_derivatives or not hasattr(self.functional, "jacobian"):
            return by_products(self, rows, columns, not self.alters_derivatives)
        try:
            blocks = self.functional.jacobian()
        except MissingRuleError:
            return by_products(self, rows, columns, False)
        matrix = np.empty((rows, columns))
        for down, row in zip(self.outputs.ranges, blocks if self.outputs.listed else [blocks]):
            for across, block in zip(self.controls.ranges, row if self.controls.listed else [row]):
                matrix[down, across] = np.reshape(block, matrix[down, across].shape)
        return matrix

    def hessian(self, direction: Value, weights: Value) -> Value:
        m_dot = self.controls.arguments(direction * self.varies)
        action = weighted_hessian(self.functional, self._weights(weights), m_dot)
        return np.where(self.varies, self.controls.flatten(action), 0.0)

    def _weights(self, weights: Value) -> Any:
        return float(weights[0]) if self.outputs.shapes == [()] else self.outputs.weights(weights)

    @contextmanager
    def _same_default_weights(self) -> Iterator[None]:
        """Keeps a product from changing the weights that the user's next `hessian` defaults to."""
        weights = getattr(self.functional, "_last_weights", None)
        try:
            yield
        finally:
            if weights is not None:
                self.functional._last_weights = weights

    @contextmanager
    def at(self, x: Value) -> Iterator[None]:
        """Move the point to `x` for a while, unless it is there."""
        before = self.point()
        if np.array_equal(before, x, equal_nan=True):
            yield
            return
        with self._same_default_weights():
            try:
                self(x)
                yield
            finally:
                self.move(before)

    def move(self, x: Value) -> None:
        """Set the point, if possible without a replay, which may be slow or may fail."""
        getattr(self.functional, "_set", self.functional)(self.controls.arguments(x))
