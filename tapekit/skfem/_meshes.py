"""Meshes whose points may be taped. scikit-fem's own methods compute with those."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import wraps
from inspect import getattr_static
from typing import Any

import numpy as np
import skfem
import skfem.mesh
from skfem.generic_utils import OrientedBoundary
from skfem.mesh.mesh_dg import MeshDG

from tapekit.arrays.buffers import as_buffer
from tapekit.arrays.functions.support import in_doubles
from tapekit.arrays.origins import as_taped
from tapekit.arrays.recording import data_of
from tapekit.errors import UnsupportedError
from tapekit.scipy._plain import has_taped, untaped
from tapekit.skfem._drawing import showing
from tapekit.skfem._standins import OURS, adopted, coordinates, rebound, subclass


def _initialising(own: Any) -> Any:
    def initialise(self: Any) -> None:
        self.doflocs = as_taped(self.doflocs)
        points = in_doubles(self.doflocs) if has_taped(self.doflocs) else None
        self.doflocs = untaped(self.doflocs) if points is None else np.array(data_of(points))
        self.t = untaped(self.t)
        own(self)
        if points is None:
            return
        if not np.array_equal(self.doflocs, data_of(points)):
            raise UnsupportedError("Taped points need a mesh of first order, and finite values.")
        self.doflocs = np.copy(points)

    return initialise


def _moving(own: Any) -> Any:
    """Wraps a method that builds new points, in arrays that have to take in taped values."""
    function = rebound(own)

    @wraps(own)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not has_taped(self.doflocs):
            self = copy(self)
            self.doflocs = as_buffer(self.doflocs.copy())
        return function(self, *args, **kwargs)

    return method


def _choosing(own: Any) -> Any:
    """Wraps a method whose test may read taped values. A replay checks that it chooses the same."""

    @wraps(own)
    def method(self: Any, test: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        found = own(self, lambda x: np.asarray(test(x)), *args, **kwargs)
        return found if isinstance(found, OrientedBoundary) else np.asarray(found)

    return method


def _making(own: Any) -> Any:
    """Wraps a method that gives a mesh of another class."""
    function = rebound(own, np=np)
    return wraps(own)(lambda *args, **kwargs: adopted(function(*args, **kwargs)))


def _loading(own: Any) -> Any:
    return classmethod(_making(own.__func__))


def _refining(own: Any) -> Any:
    @wraps(own)
    def refined(self: Any, times_or_ix: Any = 1) -> Any:
        return own(self, untaped(times_or_ix))

    return refined


_METHODS = {
    _initialising: "__post_init__",
    _moving: "_reix mirrored morphed scaled smoothed translated",
    _choosing: "edges_satisfying elements_satisfying facets_satisfying nodes_satisfying",
    _making: "__mul__ to_meshtet to_meshtri",
    _loading: "load",
    _refining: "refined",
    showing: "_repr_svg_ draw plot save save_npz",
}


def _stand_in(own: Any) -> None:
    methods = {
        name: wrapped(getattr_static(own, name))
        for wrapped, names in _METHODS.items()
        for name in names.split()
        if hasattr(own, name)
    }
    if issubclass(own, MeshDG):  # It looks for the mesh that is not periodic among its bases.
        methods["init_tensor"] = staticmethod(lambda *a, **k: adopted(own.init_tensor(*a, **k)))
    subclass(own, p=coordinates("doflocs"), **methods)


for _own in dict.fromkeys(getattr(skfem.mesh, name) for name in skfem.mesh.__all__):
    if isinstance(_own, type):
        _stand_in(_own)


class MeshLineConstructor(skfem.mesh.MeshLineConstructor):
    __call__ = rebound(skfem.mesh.MeshLineConstructor.__call__, np=np)
    __getattr__ = rebound(skfem.mesh.MeshLineConstructor.__getattr__)


OURS[id(skfem.MeshLine)] = _line = MeshLineConstructor()
OURS[id(skfem.MeshLine1)].init_tensor = staticmethod(_line)
