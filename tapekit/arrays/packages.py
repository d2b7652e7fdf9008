"""The advice that a refusal adds inside a package: to hook it, or why the hook does not help."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from tapekit.arrays import callers


def is_hooked(scope: dict[str, Any]) -> bool:
    """Whether the import hook has loaded the module of these globals."""
    return hasattr(scope.get("__loader__"), "plain_code")


def advice(frame: FrameType, is_write: bool = False) -> str:
    """Sentences to append, each after a space, to a refusal that `frame` has met."""
    scope = callers.library_frames(frame)[1].f_globals
    package = str(scope.get("__name__")).partition(".")[0]
    text = ""
    if is_hooked(scope) and is_write:
        text = (
            f" {package} is hooked, so that array holds integers, or comes from the caller or from "
            f"a package that install_import_hook has to name too."
        )
    elif not is_hooked(scope) and _can_be_hooked(scope, package):
        text = (
            f" This is inside {package}, which is not hooked. To differentiate it unedited, "
            f'import it inside `with tapekit.install_import_hook("{package}"):`.'
        )
    own = (k for k in _subclasses(np.ndarray) if str(k.__module__).partition(".")[0] == package)
    if names := sorted({kind.__name__ for kind in own}):
        text = text * (not is_hooked(scope)) + (
            f" No subclass of ndarray, such as {' or '.join(names)} of {package}, can hold a taped "
            f"value. Keep the array in an attribute of an ordinary class."
        )
    return text


def _can_be_hooked(scope: dict[str, Any], package: str) -> bool:
    if scope.get("__spec__") is None or package in ("__main__", *sys.stdlib_module_names):
        return False
    # A module that imports tapekit is the user's own, and the edit is the simpler remedy.
    modules = (value.__name__ for value in scope.values() if type(value) is type(sys))
    return not callers.converts_arrays(package) and not any(
        name.partition(".")[0] == "tapekit" for name in modules
    )


def _subclasses(kind: type) -> Iterator[type]:
    below: list[type] = type.__subclasses__(kind)
    for each in below:
        yield each
        yield from _subclasses(each)
