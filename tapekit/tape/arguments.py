"""Converts between a functional's arguments and results, and the values of the sweeps."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from numbers import Number, Real
from typing import Any

import numpy as np
from pyadjoint import OverloadedType, create_overloaded_object, set_working_tape

from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.clients import as_adjoint
from tapekit.ops.foreign_values import detached, scaled, summed, zero_of
from tapekit.tape.results import Recording
from tapekit.tape.variables import StoredVariable


def one_each(given: Any, variables: Sequence[Any], what: str) -> list[Any]:
    """A list with an entry for each variable. For one variable, a list may also be its entries."""
    is_list = isinstance(given, list | tuple)
    if len(variables) == 1:
        spec = variables[0].spec
        if not is_list or (spec and spec.shape and not _wraps_one(given, len(spec.shape))):
            return [given]
    elif isinstance(given, np.ndarray) and given.ndim == 1:
        is_list = all(variable.spec and not variable.spec.shape for variable in variables)
    if not is_list or len(given) != len(variables):
        count = len(given) if is_list else f"one {type(given).__name__}"
        raise InputError(
            f"Expected a list of {len(variables)}, one for each {what}, and got {count}."
        )
    return list(given)


def one_weight_each(given: Any, outputs: Sequence[Any]) -> list[Any]:
    """`one_each`, where a number stands for the weights of all outputs."""
    is_for_all = len(outputs) > 1 and isinstance(given, Real)
    return [given] * len(outputs) if is_for_all else one_each(given, outputs, "output")


def _wraps_one(given: Sequence[Any], ndim: int) -> bool:
    return len(given) == 1 and np.ndim(given[0]) == ndim


def as_value(variable: Any, value: Any) -> Value:
    """What a control's checkpoint is set to."""
    if isinstance(variable, StoredVariable):
        return variable.as_value(value)
    kind = type(variable.output)
    if not isinstance(value, OverloadedType):
        value = create_overloaded_object(value, suppress_warning=True)
    if not isinstance(value, kind) and isinstance(value, Number) and issubclass(kind, Number):
        value = variable.output._ad_init_object(value)
    if not isinstance(value, kind):
        raise UnsupportedError(
            f"A control of type {kind.__name__} needs a value of that type, and got a "
            f"{type(value).__name__}."
        )
    _check_size(variable, value, "value")
    # Clients that write their checkpoints to disk find the file on the working tape.
    tapes = [store.tape for store, _ in variable.stores() if store.tape is not None]
    with set_working_tape(tapes[-1]) if tapes else nullcontext():
        return value._ad_create_checkpoint()


def _check_size(variable: Any, value: Any, what: str) -> None:
    """Raise if a foreign value has another size. Its type need not know one."""
    like = variable.output
    with suppress(NotImplementedError):
        if isinstance(value, type(like)) and value._ad_dim() != like._ad_dim():
            raise InputError(
                f"The {what} of a {type(like).__name__} has {value._ad_dim()} entries. Give it "
                f"the size that was recorded, {like._ad_dim()}, or record the model again."
            )


def as_direction(variable: Any, value: Any) -> Value:
    if value is None or not isinstance(variable, StoredVariable):
        _check_size(variable, value, "direction")
        return detached(value)
    return variable.as_derivative(value, "direction")


def as_weight(variable: Any, value: Any, scale: float) -> Value:
    """The cotangent of an output, times `scale`. A number weighs all entries alike."""
    if value is None:
        return None
    if not isinstance(variable, StoredVariable):
        return scaled(as_adjoint(value), scale)
    if variable.spec.shape and not isinstance(value, list | tuple) and np.ndim(value) == 0:
        value = np.full(variable.spec.shape, value)
    return variable.as_derivative(value, "weight") * scale


def remembered(given: Any) -> Any:
    """A copy of an argument, which the user may go on to change."""
    if isinstance(given, list | tuple):
        return list(map(remembered, given))
    taped = Recording.snapshot(given)
    return detached(given) if taped is None else taped


def by_slot(slots: Sequence[int], values: Sequence[Value]) -> dict[int, Value]:
    """`values` as seeds by slot. Those of a slot that is named twice add up."""
    seeds: dict[int, Value] = {}
    for slot, value in zip(slots, values):
        if value is not None:
            seeds[slot] = summed(seeds[slot], value) if slot in seeds else value
    return seeds


def stored_result(variable: StoredVariable, value: Value, scale: float = 1.0) -> Value:
    if value is None:
        value = np.zeros(variable.spec.shape)
    return variable.result(value if scale == 1 else value * scale)


def control_result(control: Any, value: Value, apply_riesz: bool) -> Value:
    """A gradient or a Hessian action, in the form that the user gets."""
    variable, like = control.block_variable, control.control
    if isinstance(variable, StoredVariable):
        if apply_riesz and control.riesz_map not in (None, "l2"):
            raise InputError(f"An array has no Riesz map {control.riesz_map!r}. Leave it out.")
        return stored_result(variable, value)
    if value is None:
        return zero_of(like, dual=not apply_riesz)
    if apply_riesz:
        return like._ad_convert_riesz(detached(value), riesz_map=control.riesz_map)
    return like._ad_init_object(detached(value))


def tangent_result(variable: Any, value: Value, scale: float) -> Value:
    if isinstance(variable, StoredVariable):
        return stored_result(variable, value, scale)
    if value is None:
        return zero_of(variable.output)
    return variable.output._ad_init_object(scaled(value, scale))
