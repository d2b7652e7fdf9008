"""`pickle` and `copy` of functionals. Importing it gives `ReducedFunctional` their methods.

Begin with `functionals`. It cuts the path out of its tape with `points`, `recordings` and `graphs`.
`objects` turns that into bytes, with `names` for shared objects and `cuts` for recorded calls.

What is the user's goes to the caller's own pickler, which may be cloudpickle: see `users`, and
`traces` for traced functions. A worker checks the `versions`, and the `module_state` that the
user's functions read.
"""

from importlib import import_module
from typing import Any

from tapekit.tape.functional import ReducedFunctional


def _functionals() -> Any:
    return import_module("tapekit.pickling.functionals")


def _shallow_copy(self: ReducedFunctional) -> ReducedFunctional:
    """It shares the tape, and so the point."""
    copy = object.__new__(type(self))
    copy.__dict__.update(self.__dict__)
    return copy


for _name, _method in {
    "__reduce__": lambda self: _functionals().reduce(self),
    "__setstate__": lambda self, state: _functionals().restore(self, state),
    "__deepcopy__": lambda self, memo: _functionals().deep_copy(self, memo),
    "__copy__": _shallow_copy,
}.items():
    setattr(ReducedFunctional, _name, _method)
