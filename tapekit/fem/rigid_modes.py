"""The rigid motions of a vector element, which multigrid needs on its coarse levels."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np
import skfem

from tapekit.fem.fields import known_bases
from tapekit.ir.types import Value


def rigid_modes(size: int, dofs: Any) -> Value:
    """A column for each motion, or None if a system of this size is not of a vector element.

    A matrix does not know its basis. The fixed `dofs` may, and otherwise the last basis of that
    size to have been assembled on stands in. A wrong guess costs iterations, and no accuracy.
    """
    views = dofs.values() if isinstance(dofs, dict) else [dofs]
    owners = [(view.obj, view.doflocs) for view in views if hasattr(view, "doflocs")]
    owners += [(b.dofs, getattr(b, "doflocs", None)) for b in known_bases() if hasattr(b, "dofs")]
    for numbering, places in owners:
        if size == numbering.N and places is not None:
            element = numbering.element
            is_vector = isinstance(element, skfem.ElementVector)
            return _motions(places, element.dim) if is_vector else None
    return None


def _motions(places: Value, components: int) -> Value:
    """Components alternate. Bubbles have no place, and take no part in a rigid motion."""
    has_place = np.isfinite(places).all(axis=0)
    if not has_place.any():
        return None
    places = places - places[:, has_place].mean(axis=1, keepdims=True)
    places = np.nan_to_num(places / (np.abs(places[:, has_place]).max() or 1))
    along = [has_place * (np.arange(len(has_place)) % components == k) for k in range(components)]
    planes = combinations(range(components if len(places) == components else 0), 2)
    turns = [along[i] * places[j] - along[j] * places[i] for i, j in planes]
    return np.stack([*along, *turns], axis=1, dtype=float)
