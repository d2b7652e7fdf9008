"""Lets Numba compile and call the helpers of a program that uses `tapekit.numpy`.

Numba types a function by its bytecode, its globals and its arguments, and knows none of tapekit's
objects. So it is shown the function as the plain program has it, and called with plain arrays.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial, update_wrapper, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from tapekit.arrays import compiled, nests
from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.lifting import holds_overloaded

_MIRRORS = "tapekit.numpy", "tapekit.scipy"
_CALLED = {
    "numba.core.dispatcher": "Dispatcher",
    "numba.np.ufunc.dufunc": "DUFunc",
    "numba.np.ufunc.gufunc": "GUFunc",
    "numba.stencils.stencil": "StencilFunc",
}


def code_within(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of all the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


def _plain_function(function: Any) -> Any:
    if type(function) is not FunctionType:
        return function
    code, scope = function.__code__, function.__globals__
    if hasattr(loader := scope.get("__loader__"), "plain_code"):  # The import hook's.
        code = loader.plain_code(code)
    names = {name for each in code_within(code) for name in each.co_names}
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


def _taking_constants(own: Any) -> Any:
    @wraps(own)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if holds_overloaded((*args, *kwargs.values())):
            return compiled.run(partial(own, self), self, args, kwargs)
        return own(self, *args, **kwargs)

    return call


def _adapt_numba() -> None:
    bytecode: Any = import_module("numba.core.bytecode")
    own = bytecode.get_function_object
    bytecode.get_function_object = lambda function: _plain_function(own(function))
    for module, name in _CALLED.items():
        kind = getattr(import_module(module), name)
        kind.__call__ = _taking_constants(kind.__call__)
        compiled.CLASSES.add(kind)


class _Watcher:
    """Waits for the program to import Numba, which takes too long to be imported in case."""

    is_looking = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "numba" or self.is_looking:
            return None
        self.is_looking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.is_looking = False
        if spec is not None:
            spec.loader.exec_module = partial(self._run, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _run(self, exec_module: Any, module: ModuleType) -> None:
        exec_module(module)
        _adapt_numba()


def support_numba() -> None:
    if sys.modules.get("numba") is not None:
        _adapt_numba()
    else:
        sys.meta_path.insert(0, _Watcher())
