"""Gives plain values to scikit-fem's functions that only draw or save them."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any

import numpy as np
import skfem
from pyadjoint import stop_annotating

from tapekit.arrays import nests
from tapekit.arrays.array import Array
from tapekit.arrays.recording import data_of


def at_rest(mesh: Any) -> Any:
    """A copy with plain points, of scikit-fem's own class, by which that finds file formats."""
    rest = copy(mesh)
    rest.__class__ = next(k for k in type(mesh).__mro__ if k.__module__.startswith("skfem."))
    if isinstance(mesh.doflocs, Array):
        rest.doflocs = np.array(data_of(mesh.doflocs), float, order="C")
        vars(rest).pop("_cached_mapping", None)
    return rest


def _shown(value: Any) -> Any:
    if isinstance(value, Array):
        return np.array(value)[()]
    if isinstance(value, skfem.Mesh):
        return at_rest(value)
    return getattr(value, "_rest", value)


def showing(own: Callable[..., Any]) -> Callable[..., Any]:
    """`own`, called with plain arrays and meshes."""

    @wraps(own)
    def show(*args: Any, **kwargs: Any) -> Any:
        with stop_annotating():
            return own(*nests.mapped(_shown, args), **nests.mapped(_shown, kwargs))

    return show
