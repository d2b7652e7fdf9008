"""What the rewritten code of a hooked package runs."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from types import FunctionType, MethodType
from typing import Any

import numpy as np

import tapekit.numpy
from tapekit.arrays import compiled, methods
from tapekit.hook import scalars
from tapekit.hook.rewriting import redirected
from tapekit.hook.type_tests import is_type, is_type_in, typing, typing_to_compare

__all__ = ["adapted", "is_type", "is_type_in", "typing", "typing_to_compare"]


def adapted(function: Any) -> Any:
    """What to call in place of `function`. The program makes the call, so that `super`, `locals`
    and warnings see its own frame."""
    if (version := _VERSIONS.get(id(function))) is not None:
        return version
    kind = type(function)
    if kind is FunctionType or (kind is MethodType and type(function.__func__) is FunctionType):
        return function
    if kind is partial:  # As an Array's methods are.
        version = _METHODS.get(id(function.func))
        return function if version is None else partial(version, *function.args)
    return partial(compiled.call, function) if compiled.is_compiled(function) else function


def _import_module(name: str, package: str | None = None) -> Any:
    return import_module(redirected(name), package)


def _map(function: Any, *iterables: Any, **options: Any) -> Any:
    return map(adapted(function), *iterables, **options)


# NumPy's own functions can still reach a package through another, as `from pylab import *` does.
_OF_NUMPY = {
    own: ours
    for name, ours in vars(tapekit.numpy).copy().items()
    if type(ours) is FunctionType and (own := vars(np).get(name, ours)) is not ours
    if not name.startswith("_")
}
_OF_BUILTINS = {import_module: _import_module, map: _map}
_VERSIONS = {id(own): ours for own, ours in (_OF_NUMPY | scalars.VERSIONS | _OF_BUILTINS).items()}
_METHODS = {
    id(methods.METHODS["item"]): scalars.item,
    id(methods.METHODS["tolist"]): scalars.listed,
}
