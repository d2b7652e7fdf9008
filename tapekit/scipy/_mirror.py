"""Makes a module stand in for one of SciPy's, whose functions do not dispatch on an `Array`."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from tapekit.arrays.dispatch import array_function
from tapekit.arrays.lifting import holds_overloaded
from tapekit.arrays.registry import implements
from tapekit.scipy._fallback import lent

AnyFunction = Callable[..., Any]


class Mirror:
    """Fills the `namespace` of a module. Each name without a taped version is `library`'s own."""

    def __init__(self, library: ModuleType, namespace: dict[str, Any]) -> None:
        self.library, self.namespace = library, namespace
        namespace.update(
            __all__=list(library.__all__), __getattr__=self._own, __dir__=lambda: library.__all__
        )
        namespace.setdefault("__path__", [])  # So that the library's submodules can be imported.

    def _own(self, name: str) -> Any:
        path = self.namespace["__path__"]
        # An import asks for a submodule as an attribute, before it looks for the file.
        if name.startswith("__") or (name[0] == "_" and PathFinder.find_spec(name, path)):
            raise AttributeError(f"module {self.namespace['__name__']!r} has no attribute {name!r}")
        return lent(getattr(self.library, name))

    def taped(self, version: AnyFunction, name: str | None = None) -> AnyFunction:
        """Add the library's function of that name, which runs `version` for taped arguments."""
        own = getattr(self.library, name or version.__name__)
        implements(own)(version)

        @wraps(own)
        def function(*args: Any, **kwargs: Any) -> Any:
            if holds_overloaded((*args, *kwargs.values())):
                return array_function(own, args, kwargs)
            return own(*args, **kwargs)

        function.__module__ = self.namespace["__name__"]
        self.namespace[name or version.__name__] = function
        return function
