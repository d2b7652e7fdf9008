"""Finds the modules of the hooked packages, and compiles them from their rewritten source."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, SourceFileLoader
from itertools import accumulate
from types import CodeType, ModuleType
from typing import Any, Self
from weakref import WeakSet

from tapekit.arrays.python_functions import code_within
from tapekit.errors import InputError
from tapekit.hook.rewriting import REDIRECTED, rewritten

_NEVER_HOOKED = {*REDIRECTED, "numba", "pyadjoint", "tapekit"}
_DEPTH = 20_000
"""A generated sum of a thousand terms is a tree of that depth."""


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # The bytecode cache is neither read nor written: it belongs to the plain package.
        self._source = self.get_data(self.path)
        return self._rewritten()

    def _rewritten(self) -> CodeType:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEPTH))
        try:
            return compile(rewritten(self._source, self.path), self.path, "exec", dont_inherit=True)
        finally:
            sys.setrecursionlimit(limit)

    def plain_code(self, code: CodeType) -> CodeType:
        """A function's code as it was written, for compilers that read bytecode."""
        if not hasattr(self, "_plain"):
            plain = compile(self._source, self.path, "exec", dont_inherit=True)
            pairs = zip(code_within(self._rewritten()), code_within(plain))
            self._plain: dict[CodeType, CodeType] = dict(pairs)
        return self._plain.get(code, code)


class _Finder:
    """It stays installed, since a hooked package may import more of itself at any time."""

    def __init__(self) -> None:
        self.hooks: list[ImportHook] = []
        self.hooked: WeakSet[ModuleType] = WeakSet()

    def covers(self, name: str) -> bool:
        return any(
            self.has_hooked(package) or any(package in hook.packages for hook in self.hooks)
            for package in accumulate(name.split("."), "{}.{}".format)
        )

    def has_hooked(self, name: str) -> bool:
        module = sys.modules.get(name)
        return isinstance(module, ModuleType) and module in self.hooked

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not self.covers(name):
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is not None and spec.has_location and str(spec.origin).endswith(".py"):
            loader = _Loader(name, str(spec.origin))
            if hasattr(spec.loader, "get_data"):  # The source may lie in an archive.
                loader.get_data = spec.loader.get_data  # type: ignore[method-assign, union-attr]
            spec.loader = loader
        return spec


_FINDER = _Finder()


class ImportHook:
    """What `install_import_hook` returns."""

    def __init__(self, packages: Iterable[str]) -> None:
        self.packages = frozenset(packages)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()

    def uninstall(self) -> None:
        """End the hook. The packages that it has imported stay hooked, with all their modules."""
        if self in _FINDER.hooks:
            _FINDER.hooks.remove(self)
            modules = map(sys.modules.get, self.packages)
            _FINDER.hooked.update(m for m in modules if isinstance(m, ModuleType))


def install_import_hook(*packages: str | Iterable[str]) -> ImportHook:
    """Give packages tapekit's NumPy, SciPy and scikit-fem, without editing them.

    Inside them, `float`, `math` and `type` treat a taped value as the plain program's number or
    array, and compiled code gets plain arrays for constants.

    Args:
        packages: The names of packages or modules, as they are imported. None of them may have
            been imported without the hook.

    Returns:
        A context manager. It applies to the imports that are made inside it.

    >>> import pathlib, sys, tempfile
    >>> import tapekit as tk
    >>> with tempfile.TemporaryDirectory() as folder, tk.install_import_hook("growth"):
    ...     _ = pathlib.Path(folder, "growth.py").write_text(
    ...         "import math\\ndef size(rate): return math.exp(2 * float(rate))"
    ...     )
    ...     sys.path.append(folder)
    ...     import growth
    >>> float(tk.grad(growth.size)(0.0))
    2.0
    """
    given: Any = packages
    names = [n for each in given for n in (each if isinstance(each, list | tuple) else [each])]
    if not names:
        raise InputError('Name the packages to hook, as in install_import_hook("mymodel").')
    for name in names:
        _check(name)
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    sys.meta_path.insert(0, _FINDER)
    _FINDER.hooks.append(hook := ImportHook(names))
    return hook


def _check(name: Any) -> None:
    if not isinstance(name, str) or not all(name.split(".")):
        raise InputError(
            f'install_import_hook takes the names of packages, such as "mymodel", and got {name!r}.'
        )
    if name.partition(".")[0] in _NEVER_HOOKED:
        raise InputError(
            f"{name} cannot be hooked, and need not be. Name the packages that import it."
        )
    if sys.modules.get(name) is not None and not _FINDER.covers(name):
        raise InputError(
            f"{name} is imported already, with the plain NumPy. Install the hook before the first "
            f"import of it, or of a package that imports it. In a notebook, restart the kernel."
        )
