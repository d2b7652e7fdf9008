"""Shows Numba a function as the plain program has it.

Numba types a function by its bytecode and its globals, and knows none of tapekit's objects.
"""

from __future__ import annotations

from functools import partial, update_wrapper
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any

from tapekit.arrays import compiled, nests, packages
from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.python_functions import names_in

_MIRRORS = "tapekit.numpy", "tapekit.scipy"


def plain_function(function: Any) -> Any:
    """`function` itself, unless it has something of tapekit's in it."""
    if type(function) is not FunctionType:
        return function
    code, scope = function.__code__, function.__globals__
    if packages.is_hooked(scope):
        code = scope["__loader__"].plain_code(code)
    names = names_in(code)
    plain = partial(_plain_global, function=function, names=names)
    changed = _changed(scope, plain, names)
    cells = tuple(_plain_cell(cell, plain) for cell in function.__closure__ or ())
    is_same = all(a is b for a, b in zip(cells, function.__closure__ or ()))
    if is_same and not changed and code is function.__code__:
        return function
    twin = FunctionType(code, scope | changed, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    del update_wrapper(twin, function).__wrapped__
    return twin


def _changed(scope: dict[str, Any], plain: Any, names: set[str]) -> dict[str, Any]:
    found = {name: plain(scope[name]) for name in names if name in scope}
    return {name: value for name, value in found.items() if value is not scope[name]}


def _plain_cell(cell: CellType, plain: Any) -> CellType:
    try:
        value = cell.cell_contents
    except ValueError:  # It is still empty.
        return cell
    return cell if (new := plain(value)) is value else CellType(new)


def _plain_global(value: Any, function: Any, names: set[str]) -> Any:
    if isinstance(value, ModuleType):
        if value.__name__ == "tapekit":  # As in `tapekit.numpy.sum`.
            vars(twin := ModuleType("tapekit")).update(vars(value), numpy=import_module("numpy"))
            return twin
        if value.__name__.startswith(_MIRRORS):
            return import_module(value.__name__.removeprefix("tapekit."))
        # A module of parameters, as in `settings.weights`.
        inner = partial(_plain_global, function=function, names=names)
        scope = {k: v for k, v in vars(value).items() if not isinstance(v, ModuleType)}
        if not (changed := _changed(scope, inner, names)):
            return value
        vars(twin := ModuleType(value.__name__)).update(vars(value) | changed)
        return twin
    if type(value) is FunctionType:
        is_ours = value.__globals__.get("__name__", "").startswith("tapekit.")
        return getattr(value, "__wrapped__", value) if is_ours else value
    if isinstance(value, Array | tuple) and any(map(is_taped, nests.leaves([value]))):
        raise compiled.refusal(compiled.name_of(function))  # Numba would freeze it for good.
    return compiled.plain(value, function) if isinstance(value, Array | tuple) else value
