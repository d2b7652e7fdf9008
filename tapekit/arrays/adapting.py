"""Patches Numba, PyAMG and SuperLU, which insist on a true ndarray, to take a constant `Array` too.

Each is patched when the program imports it, since importing them all would take seconds.
"""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import BuiltinFunctionType, ModuleType
from typing import Any

from tapekit.arrays import compiled, jitted
from tapekit.arrays.lifting import holds_overloaded

_OF_NUMBA = {
    "numba.core.dispatcher": "Dispatcher",
    "numba.np.ufunc.dufunc": "DUFunc",
    "numba.np.ufunc.gufunc": "GUFunc",
    "numba.stencils.stencil": "StencilFunc",
}


def _taking_constants(own: Any, is_call: bool = False) -> Any:
    """Wraps the compiled function `own`. With `is_call`, it is the `__call__` of an object, and
    errors name that object."""

    @wraps(own)
    def call(*args: Any, **kwargs: Any) -> Any:
        if holds_overloaded((*args, *kwargs.values())):
            return compiled.run(own, args[0] if is_call else own, args, kwargs)
        return own(*args, **kwargs)

    return call


def _adapt_numba(numba: Any) -> None:
    bytecode: Any = import_module("numba.core.bytecode")
    own = bytecode.get_function_object
    bytecode.get_function_object = lambda function: jitted.plain_function(own(function))
    for module, name in _OF_NUMBA.items():
        kind = getattr(import_module(module), name)
        kind.__call__ = _taking_constants(kind.__call__, is_call=True)
        compiled.CLASSES.add(kind)


def _adapt_pyamg(core: Any) -> None:
    for name, own in vars(core).copy().items():
        if isinstance(own, BuiltinFunctionType):
            setattr(core, name, _taking_constants(own))


def _adapt_superlu(linalg: Any) -> None:
    # The type is compiled, so its attributes can only be set in the dictionary behind its proxy.
    (members,) = gc.get_referents(vars(linalg.SuperLU))
    members["solve"] = _taking_constants(members["solve"])
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(linalg.SuperLU))


class _Watcher:
    """An import finder that loads nothing itself, and calls a function after a module's import."""

    def __init__(self, waiting: dict[str, Callable[[Any], None]]) -> None:
        self.waiting = waiting

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if (adapt := self.waiting.pop(name, None)) is None:
            return None
        try:
            spec: Any = find_spec(name)
        finally:
            self.waiting[name] = adapt  # The program may only be asking whether it is installed.
        if spec is not None:
            spec.loader.exec_module = partial(self._run, name, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _run(self, name: str, exec_module: Any, module: ModuleType) -> None:
        exec_module(module)
        if module.__name__ == name and name in self.waiting:
            self.waiting.pop(name)(module)


def adapt_libraries() -> None:
    waiting = {
        "numba": _adapt_numba,
        "pyamg.amg_core": _adapt_pyamg,
        "scipy.sparse.linalg": _adapt_superlu,
    }
    for name in [name for name in waiting if sys.modules.get(name) is not None]:
        waiting.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _Watcher(waiting))
