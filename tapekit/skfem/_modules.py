"""Makes `tapekit.skfem.NAME` for each module `skfem.NAME`, when it is first imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from inspect import isfunction
from types import ModuleType
from typing import Any

from pyadjoint import annotate_tape

from tapekit.arrays.buffers import as_buffer
from tapekit.errors import UnsupportedError
from tapekit.fem.skfem_helpers import serve_working_tape
from tapekit.scipy._plain import is_recorded
from tapekit.skfem._drawing import showing
from tapekit.skfem._standins import OURS, adopted, subclass

_MAKING = "skfem.io.", "skfem.models.", "skfem.supermeshing"
"""Their functions give meshes and forms."""
_SHOWING = "skfem.visuals.", "skfem.io.meshio.to_", "skfem.io.json.to_"
_STACKING = {f"skfem.helpers.{name}" for name in ("cross", "curl", "eye", "identity")}


class _Finder:
    """A finder and loader for the public names below the package."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("tapekit.skfem.") or "._" in name:
            return None
        if (own := find_spec(name.removeprefix("tapekit."))) is None:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=own.submodule_search_locations is not None)

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        _mirror(module)


def mirror_package(package: ModuleType) -> None:
    sys.meta_path.insert(0, _Finder())
    _mirror(package)


def _mirror(module: ModuleType) -> None:
    own = import_module(module.__name__.removeprefix("tapekit."))
    public = [name for name in vars(own) if not name.startswith("_")]
    vars(module).update(
        __doc__=module.__doc__ or own.__doc__,
        __all__=list(getattr(own, "__all__", public)),
        __dir__=partial(dir, own),
        __getattr__=partial(_attribute, module, own),
    )


def _attribute(module: ModuleType, own: ModuleType, name: str) -> Any:
    if name in ("__file__", "__path__"):
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    value = getattr(own, name)
    if id(value) in OURS:
        value = OURS[id(value)]
    elif name == "NonlinearForm":  # Importing it brings JAX.
        value = subclass(value, _assemble=_refusing_taped(value._assemble))
    elif isinstance(value, ModuleType) and value.__name__.startswith("skfem."):
        value = import_module(f"tapekit.{value.__name__}")
    else:
        value = _function(value) if isfunction(value) else adopted(value)
    setattr(module, name, value)
    return value


def _refusing_taped(own: Callable[..., Any]) -> Callable[..., Any]:
    def assemble(*args: Any, **kwargs: Any) -> Any:
        if is_recorded(*args, *kwargs.values()):
            raise UnsupportedError(
                "A NonlinearForm runs in JAX, and takes no taped values. Write the residual as a "
                "LinearForm, and pass it to tapekit.solve_nonlinear, which derives its tangent."
            )
        return own(*args, **kwargs)

    return assemble


@cache
def _function(own: Callable[..., Any]) -> Callable[..., Any]:
    name = f"{own.__module__}.{own.__name__}"
    if name.startswith(_SHOWING):
        return showing(own)
    if name not in _STACKING and not name.startswith(_MAKING):
        return own

    @wraps(own)
    def function(*args: Any, **kwargs: Any) -> Any:
        serve_working_tape()
        result = own(*args, **kwargs)
        return as_buffer(result) if name in _STACKING and annotate_tape() else adopted(result)

    function.__module__ = f"tapekit.{own.__module__}"
    return function
