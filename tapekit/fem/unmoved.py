"""Keeps a form on moved points from reading fields that have stayed on the old mesh."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from inspect import getclosurevars, isfunction
from typing import Any

from skfem import DiscreteField

from tapekit.fem.fields import DERIVATIVES, MESH_MOVES, Field, derivatives_of, left_behind

_CARRIERS = "skfem.element.", "skfem.assembly.basis.", "tapekit.fem."
"""Modules that read derivatives only to pass them on."""


class _Watched:
    """An attribute of scikit-fem's fields, for as long as such a form runs."""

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
def refusing_unmoved(form: Callable[..., Any]) -> Iterator[None]:
    _check_values(form)
    added = [name for name in DERIVATIVES if name not in vars(DiscreteField)]
    token = MESH_MOVES.set(True)
    try:
        for name in added:
            setattr(DiscreteField, name, _Watched(name))
        yield
    finally:
        MESH_MOVES.reset(token)
        for name in added:
            delattr(DiscreteField, name)


def _check_values(form: Callable[..., Any]) -> None:
    """In H(div) and H(curl) the values move too, and reading those asks for no attribute."""
    named = []
    with suppress(ValueError):  # A variable of the closure is not yet assigned.
        if isfunction(form):
            found = getclosurevars(form)
            named = [*found.nonlocals.values(), *found.globals.values()]
    for field in named:
        is_old = isinstance(field, Field | DiscreteField) and not getattr(field, "_is_moved", False)
        if is_old and derivatives_of(field).keys() & {"div", "curl"}:
            raise left_behind("values")
