"""The values of one slot as flat vectors, whatever their type, to make and compare derivatives."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np

from tapekit.errors import MissingRuleError, TapeError
from tapekit.ir.types import Value, is_continuous
from tapekit.ops.clients import as_adjoint, borrows_from
from tapekit.ops.foreign_values import with_entries
from tapekit.sweeps.foreign_vectors import from_vector, to_vector
from tapekit.sweeps.store import Store

Vector = np.ndarray[Any, Any]


class OpaqueError(TapeError):
    """A foreign type does not give its entries."""


class ComplexDerivativeError(TapeError):
    """A real value has a complex derivative, which goes wrong at the next complex product."""


def space_of(store: Store, slot: int) -> Space:
    if store.graph.specs[slot] is not None:
        return Space(store, slot)
    with _reading(store.graph.variables[slot]):
        try:
            return _Entries(store, slot)
        except MissingRuleError:
            return _Line(store, slot)


class Space:
    """Converts between flat vectors and the values of one slot, here an array or a float."""

    def __init__(self, store: Store, slot: int) -> None:
        self.store, self.slot, self.spec = store, slot, store.graph.spec(slot)
        self.size, self.is_complex = self.spec.size, self.spec.dtype.kind == "c"

    def vector(self, value: Value) -> Vector:
        """The entries of a value, a tangent or an adjoint. None is zero."""
        kind = complex if self.is_complex else float
        if kind is float and np.iscomplexobj(value):
            raise ComplexDerivativeError("A real value has a complex derivative.")
        return np.zeros(self.size, kind) if value is None else np.array(value, kind).ravel()

    def tangent(self, vector: Vector) -> Value:
        return vector.reshape(self.spec.shape).copy()[()]

    def adjoint(self, vector: Vector) -> Value:
        return self.tangent(vector)

    def get(self) -> Vector:
        return self.vector(self.store.values[self.slot])

    def shift(self, point: Vector, step: Vector) -> None:
        """Move the value, which is at `point`, without telling the store."""
        value, is_float = self.tangent(point + step), type(self.store.values[self.slot]) is float
        self.store.values[self.slot] = float(value) if is_float else value

    def random(self, rng: np.random.Generator) -> Vector:
        """A random vector with no entry near zero, where it would hide a fault."""
        parts = rng.uniform(0.5, 1.5, (1 + self.is_complex, self.size))
        parts[rng.random(parts.shape) < 0.5] *= -1
        vector: Vector = parts[0] + 1j * parts[1] if self.is_complex else parts[0]
        return vector


class _Entries(Space):
    """The space of a foreign type with `_ad_to_list` and `_ad_assign_numpy`."""

    is_complex = False

    def __init__(self, store: Store, slot: int) -> None:
        self.store, self.slot, self.variable = store, slot, store.graph.variables[slot]
        self.size = len(self._entries(self.variable.output))
        self._value(np.zeros(self.size))

    def _entries(self, value: Value) -> Vector:
        return np.ravel(to_vector(self.variable, value))

    def _value(self, vector: Vector) -> Value:
        return from_vector(self.variable, vector.copy())

    def vector(self, value: Value) -> Vector:
        if value is None:
            return np.zeros(self.size)
        with _reading(self.variable):
            is_plain = type(value) is np.ndarray or isinstance(value, Number)
            return super().vector(value).reshape(self.size) if is_plain else self._entries(value)

    def tangent(self, vector: Vector) -> Value:
        with _reading(self.variable):
            return self._value(vector)

    def adjoint(self, vector: Vector) -> Value:
        output = self.variable.output
        with _reading(self.variable):
            try:
                zero = output._ad_init_zero(dual=True)
            except NotImplementedError:
                return as_adjoint(self._value(vector))
            return with_entries(zero, vector.copy())

    def get(self) -> Vector:
        with _reading(self.variable):
            return self.vector(self.variable.saved_output)

    def shift(self, point: Vector, step: Vector) -> None:
        graph = self.store.graph
        for slot in graph.wiring.written_by(graph.wiring.consumers[self.slot]):
            if borrows_from(copy := graph.variables[slot], self.variable):
                copy.raw = copy.saved_output._ad_create_checkpoint()  # It is not to move too.
        self.variable.raw = self.tangent(point + step)._ad_create_checkpoint()


class _Line(_Entries):
    """A foreign type with only `_ad_mul`, `_ad_add` and `_ad_dot`: the line through its value."""

    def __init__(self, store: Store, slot: int) -> None:
        self.store, self.slot, self.variable = store, slot, store.graph.variables[slot]
        value = self.variable.output
        self.size, self.unit = 1, value._ad_mul(float(value._ad_dot(value)) ** -0.5)

    def _entries(self, value: Value) -> Vector:
        return np.array([float(self.unit._ad_dot(value))])

    def _value(self, vector: Vector) -> Value:
        return self.unit._ad_mul(float(vector[0]))

    def adjoint(self, vector: Vector) -> Value:
        return self.tangent(vector)

    def shift(self, point: Vector, step: Vector) -> None:
        with _reading(self.variable):
            value = self.variable.saved_output
            self.variable.raw = value._ad_add(self._value(step))._ad_create_checkpoint()


@contextmanager
def _reading(variable: Any) -> Iterator[None]:
    try:
        yield
    except OpaqueError:
        raise
    except Exception as error:
        raise OpaqueError(
            f"the entries of a {type(variable.output).__name__} cannot be read or set "
            f"({error!r}). Give that type _ad_to_list, _ad_assign_numpy and _ad_copy"
        ) from error


def random_seeds(store: Store, slots: tuple[int, ...], dual: bool) -> dict[int, Value]:
    """Directions for the controls in `slots`, or if `dual` weights for the outputs."""
    rng, spaces = np.random.default_rng(0), _spaces_of(store, slots)
    return {s.slot: (s.adjoint if dual else s.tangent)(s.random(rng)) for s in spaces}


def unit_weights(store: Store, outputs: tuple[int, ...]) -> dict[int, Value]:
    """The weights that `derivative()` takes by default."""
    spaces = _spaces_of(store, outputs)
    return {s.slot: s.adjoint(np.ones(s.size, complex if s.is_complex else float)) for s in spaces}


def _spaces_of(store: Store, slots: tuple[int, ...]) -> list[Space]:
    return [space_of(store, slot) for slot in slots if is_continuous(store.graph.specs[slot])]
