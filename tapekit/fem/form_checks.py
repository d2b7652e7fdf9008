"""Keeps a form on moved points from reading fields and arrays that have stayed on the old mesh."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from inspect import getclosurevars, isfunction
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from skfem import DiscreteField

from tapekit.arrays.array import Array, is_taped
from tapekit.errors import UnsupportedError
from tapekit.fem.fields import DERIVATIVES, MESH_MOVES, Field, derivatives_of, left_behind

_CARRIERS = "skfem.element.", "skfem.assembly.basis.", "tapekit.fem."
"""Modules that read derivatives only to pass them on."""

_DERIVATIVES: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""Those of the plain fields that were interpolated without `points=`, by the id of their memory."""


class _Watched:
    """Replaces `grad` or the like on scikit-fem's fields while a form runs on moved points, and
    refuses to be read from a field that has not moved."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, field: Any, value: Any) -> None:
        vars(field)[self.name] = value

    def __get__(self, field: Any, owner: type | None = None) -> Any:
        if field is None:
            return self
        value = vars(field).get(self.name)
        is_old = value is not None and MESH_MOVES.get() and not getattr(field, "_is_moved", False)
        if is_old and not sys._getframe(1).f_globals.get("__name__", "").startswith(_CARRIERS):
            raise left_behind(self.name)
        return value


@contextmanager
def calling(
    form: Callable[..., Any], basis: Any, keywords: Mapping[str, Any], moves: bool
) -> Iterator[None]:
    """Around the calls of a form on `basis`, which `moves` if the assembly has `points=`."""
    if moves:
        closure = _closure(form)
        _check_values(closure)
        _check_arrays({**closure, **keywords}, basis)
    added = [name for name in DERIVATIVES if moves and name not in vars(DiscreteField)]
    token = MESH_MOVES.set(moves)
    try:
        for name in added:
            setattr(DiscreteField, name, _Watched(name))
        yield
    finally:
        MESH_MOVES.reset(token)
        for name in added:
            delattr(DiscreteField, name)


def _closure(form: Callable[..., Any]) -> dict[str, Any]:
    with suppress(ValueError):  # A variable of the closure is not yet assigned.
        if isfunction(form):
            found = getclosurevars(form)
            return {**found.nonlocals, **found.globals}
    return {}


def _check_values(closure: Mapping[str, Any]) -> None:
    """In H(div) and H(curl) the values move too, and reading those asks for no attribute."""
    for field in closure.values():
        is_old = isinstance(field, Field | DiscreteField) and not getattr(field, "_is_moved", False)
        if is_old and derivatives_of(field).keys() & {"div", "curl"}:
            raise left_behind("values")


def note_derivatives(fields: tuple[Any, ...]) -> None:
    for field in fields:
        if type(field) is DiscreteField:
            for derivative in derivatives_of(field).values():
                _DERIVATIVES[id(_memory(derivative))] = _memory(derivative)


def _memory(array: Any) -> Any:
    return array if array.base is None else array.base


def _check_arrays(named: Mapping[str, Any], basis: Any) -> None:
    """Refuse the plain arrays that are known to be from the old mesh, by their memory or values."""
    old = None
    for name, value in named.items():
        is_constant = isinstance(value, Array | np.ndarray) and not is_taped(value)
        if not is_constant or value.shape[-2:] != basis.dx.shape:
            continue
        if getattr(value, "_basis", None) is not None or getattr(value, "grad", None) is not None:
            continue  # A field of coefficients, which moves with the mesh.
        value, old = np.asarray(value), old or _old_geometry(basis)
        if id(_memory(value)) in _DERIVATIVES:
            raise UnsupportedError(
                f"The form's {name!r} is a derivative on the old mesh, and has not moved with "
                f"points=. Pass the field itself to assemble, or interpolate it with points=."
            )
        for spelling, array in old.items():
            if np.array_equal(value, array):
                raise UnsupportedError(
                    f"The form's {name!r} is {spelling} of the old mesh, and has not moved with "
                    f"points=. Use {spelling}. If the old one is meant, pass it as a keyword "
                    f"through tapekit.array."
                )


def _old_geometry(basis: Any) -> dict[str, Any]:
    parts = {f"w.{name}": np.asarray(part) for name, part in basis.default_parameters().items()}
    # On a straight boundary, a coordinate is just a number.
    return parts | {f"w.x[{i}]": x for i, x in enumerate(parts["w.x"]) if x.size and np.ptp(x)}
