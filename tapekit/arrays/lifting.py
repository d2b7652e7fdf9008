"""Turns whatever a user passes as an operand into an `Array` or a plain NumPy value."""

from __future__ import annotations

from decimal import Decimal
from fractions import Fraction
from inspect import isfunction
from math import prod
from typing import Any

import numpy as np
from pyadjoint import AdjFloat, OverloadedType, annotate_tape, create_overloaded_object

from tapekit.arrays import crossing, frameworks, origins, recording
from tapekit.arrays.array import Array, Facade, carrier, is_live, wrap
from tapekit.context import LOCK
from tapekit.errors import InputError, UnsupportedError
from tapekit.graph.calls import direct_source
from tapekit.ops.clients import client_of
from tapekit.ops.moves import Copy
from tapekit.tape.variables import Anchor, FloatVariable, track

_FROM_FLOAT = Copy((), np.dtype(float), name="array")


def lift(value: Any) -> Any:
    """An `Array`, an ndarray with axes, or a NumPy scalar. Taped values in lists stay taped."""
    kind = type(value)
    if kind is Array:
        return value
    if kind is float:
        return np.float64(value)
    if kind is np.float64:
        return value
    if kind is int and abs(value) < 2**63:
        return np.int64(value)
    if isinstance(value, Array):
        return value
    if isinstance(value, Facade):
        return lift(value.array)
    if isinstance(value, OverloadedType):
        return _from_overloaded(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return lift(value.tolist())
    if isinstance(value, Fraction | Decimal):
        return np.float64(float(value))
    if isinstance(value, list | tuple) and holds_overloaded(value):
        return np.stack([lift(part) for part in value])
    if isinstance(value, np.ma.MaskedArray):
        raise UnsupportedError("A masked array cannot be recorded. Use np.where with its mask.")
    if kind is not np.ndarray and frameworks.has_derivative(value):
        raise UnsupportedError(frameworks.lost_derivative(value))
    if kind is not np.ndarray and isinstance(value := array_behind(value), Array):
        return value
    plain = np.asarray(value, float if kind is int and abs(value) >= 2**63 else None)
    if plain.dtype.kind not in "biufc":
        raise UnsupportedError(f"Expected numbers or an array of them, and got a {kind.__name__}.")
    if plain.itemsize > (16 if plain.dtype.kind == "c" else 8) or not plain.dtype.isnative:
        plain = plain.astype(working_type(plain.dtype))
    return plain if plain.ndim else plain[()]


def array_behind(value: Any) -> Any:
    """What a program's own object gives for `__array__`, which may be an `Array`. Else `value`."""
    method = getattr(type(value), "__array__", None)
    if not isfunction(method) or isinstance(value, OverloadedType):
        return value
    found = getattr(method, "giving_any_array", method)(value)  # See hook/calls.py.
    return found if isinstance(found, Array) else value


def holds_overloaded(items: Any) -> bool:
    """Whether a nested list has an `Array` or another of pyadjoint's types in it."""
    kinds = set(map(type, items))
    if any(issubclass(kind, OverloadedType) for kind in kinds):
        return True
    if not any(issubclass(kind, list | tuple) for kind in kinds):
        return False
    return any(holds_overloaded(item) for item in items if isinstance(item, list | tuple))


def working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Derivatives are taken in double precision."""
    return np.dtype(complex if dtype.kind == "c" else float)


def _from_overloaded(value: Any) -> Any:
    if not isinstance(value, AdjFloat):
        if not annotate_tape():
            return np.asarray(value)[()]
        raise UnsupportedError(
            f"A {type(value).__name__} cannot meet an Array in one operation, because its own "
            f"derivative would be lost. Take its entries with tapekit.array(value), or give the "
            f"array its type with tapekit.from_array(values, like)."
            + f" {crossing.REAL_SPACES}"
            * bool(client_of(value))
        )
    number = np.float64(float(value))
    if not annotate_tape():
        return origins.inherit(wrap(number), [value])
    variable = track(value.block_variable)
    if not isinstance(variable, FloatVariable):
        return recording.converted(value, number)
    return recording.record(_FROM_FLOAT, carrier(variable, number))


class _ToFloat(Copy):
    def apply(self, *xs: Any) -> Any:
        return float(xs[0])


_TO_FLOAT = _ToFloat((), np.dtype(float), name="AdjFloat")


def as_float(scalar: Array) -> AdjFloat:
    """A live scalar as pyadjoint's own type, which stays connected to it."""
    node, number = recording.Node([scalar]), AdjFloat(float(scalar._current()))
    store, variable = node.recorder.store, track(number.block_variable)
    with LOCK:
        variable.slot = slot = node.add(_TO_FLOAT, node.values[0], depth=1)
        variable.home, store.graph.variables.made[slot] = node.recorder.home, variable
        store.values[slot] = float(number)
    variable.anchor(Anchor(node.tape))
    return number


def array(values: Any, name: str | None = None) -> Array:
    """A taped copy of `values`. While recording, that of a taped value stays connected to it.

    Args:
        values: A number, an array, or a nested list, which may hold taped values. Or a client's
            function, or another of pyadjoint's types: that gives the vector of all its entries.
        name: Its label in pictures and errors.

    Returns:
        An `Array` in double precision.

    >>> import tapekit as tk
    >>> tk.array([1, 2], name="load")
    Array([1., 2.], name='load')
    """
    if type(values).__module__ == "dolfinx.fem.function":
        values = create_overloaded_object(values, suppress_warning=True)
    try:
        source = crossing.entries(values) if _is_foreign(values) else lift(values)
    except ValueError as error:
        raise InputError(f"These values do not form an array: {error}") from None
    dtype = working_type(source.dtype)
    if is_live(source):
        result: Array = recording.record(Copy(source.shape, dtype, name="array"), source)
    else:
        result = origins.inherit(wrap(np.array(recording.data_of(source), dtype)), [source])
    result._is_input, result._made_at = True, direct_source()
    if name is not None:
        result.tf_name = str(name)
    return result


def _is_foreign(value: Any) -> bool:
    if not isinstance(value, OverloadedType) or isinstance(value, Array | Facade | AdjFloat):
        return False
    return annotate_tape() or not isinstance(value, np.ndarray)


def from_array(values: Any, like: Any) -> Any:
    """A new value of the type of `like` that has these entries. It stays connected to them.

    Args:
        values: As many real numbers as `tapekit.array(like)` has, in C order, or one for all.
            Every rank gives the same.
        like: A client's function, or another of pyadjoint's types. It is not changed. A function
            on the real space takes a taped scalar into a form.

    Returns:
        The new value.

    >>> import tapekit as tk
    >>> with tk.push_tape():
    ...     x = tk.array(3.0)
    ...     y = tk.from_array(x, tk.AdjFloat(0)) ** 2
    >>> tk.compute_gradient(y, tk.Control(x))
    6.0
    """
    like = create_overloaded_object(like, suppress_warning=True)
    if not isinstance(like, OverloadedType) or (
        client_of(like) == "firedrake" and type(like).__name__ == "Constant"
    ):
        raise InputError(
            f"No derivative passes through a {type(like).__name__}. Give from_array a function to "
            f"imitate. {crossing.REAL_SPACES}"
        )
    is_own = isinstance(like, Array | Facade | AdjFloat)
    shape = np.shape(like) if is_own else (crossing.count(like),)
    source, size = lift(values), prod(shape)
    if source.dtype.kind == "c" or (source.ndim and source.size != size):
        raise InputError(
            f"This {type(like).__name__} takes {size} real entries, or one number for all, and "
            f"got {source.size} of type {source.dtype}."
        )
    source = 1.0 * source.reshape(shape) if source.ndim else source * np.ones(shape)
    if not is_own:
        return crossing.filled(like, source)
    if not isinstance(like, AdjFloat):
        return array(source)
    if is_live(source):
        return as_float(source)
    return origins.inherit(AdjFloat(float(recording.data_of(source))), [source])
