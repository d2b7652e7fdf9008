"""Lets `import tapekit.scipy.cluster` give SciPy's own module, where tapekit has none."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _Lender:
    """An import finder that gives the library's module for a name that `package` lacks."""

    def __init__(self, package: str) -> None:
        self.prefix = f"{package}."

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(self.prefix):
            return None
        parent = sys.modules[name.rpartition(".")[0]]
        if parent.__name__.startswith("tapekit.") and PathFinder.find_spec(name, path):
            return None
        loader: Any = self
        return ModuleSpec(name, loader) if find_spec(name.removeprefix("tapekit.")) else None

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = lent(import_module(module.__name__.removeprefix("tapekit.")))


def lent(value: Any) -> Any:
    """`value`, unless it is a deprecated module such as `scipy.ndimage.filters`.

    That has the names of the package above it, and so gets their taped versions.
    """
    if not isinstance(value, ModuleType) or "_sub_module_deprecation" not in vars(value):
        return value
    ours = vars(import_module(f"tapekit.{value.__package__}"))
    module = ModuleType(f"tapekit.{value.__name__}")
    vars(module).update({name: ours[name] for name in value.__all__ if name in ours})
    vars(module).update(__all__=value.__all__, __getattr__=partial(getattr, value))
    return module


def lend(package: str) -> None:
    """Let `package`, such as `tapekit.scipy`, fall back on the submodules of its library."""
    # It comes first, or a submodule of a lent package would be loaded a second time.
    sys.meta_path.insert(0, _Lender(package))
