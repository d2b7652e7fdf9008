"""`scipy.spatial.distance`, for taped points."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.spatial.distance as _scipy

from tapekit.arrays.functions.support import in_doubles, take_flat
from tapekit.arrays.recording import data_of
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.base import numbered
from tapekit.scipy._mirror import Mirror

_taped = Mirror(_scipy, globals()).taped


def _minkowski(u: Any, v: Any, p: Any = 2) -> Any:
    if not p > 0:
        raise InputError("p must be greater than 0")
    return np.linalg.norm(u - v, p, axis=-1)


def _cosine(u: Any, v: Any) -> Any:
    return 1 - np.sum(u * v, -1) / np.sqrt(np.sum(u * u, -1) * np.sum(v * v, -1))


_METRICS: dict[str, Callable[..., Any]] = {
    "euclidean": lambda u, v: _minkowski(u, v),
    "sqeuclidean": lambda u, v: np.sum(np.square(u - v), -1),
    "cityblock": lambda u, v: _minkowski(u, v, 1),
    "chebyshev": lambda u, v: _minkowski(u, v, np.inf),
    "minkowski": _minkowski,
    "cosine": _cosine,
}


def _points(given: Any, name: str) -> Any:
    points = in_doubles(given)
    if points.ndim != 2:
        raise InputError(f"{name} must be a 2-dimensional array.")
    if points.dtype.kind == "c":
        raise UnsupportedError(f"{name} must be real.")
    return points


def _distances(u: Any, v: Any, metric: Any, options: dict[str, Any]) -> Any:
    """Between the points along the last axes, which broadcast."""
    if callable(metric):
        u, v = np.broadcast_arrays(u, v)
        found = [metric(u[pair], v[pair], **options) for pair in np.ndindex(u.shape[:-1])]
        return np.reshape(in_doubles(found), u.shape[:-1])
    name = metric.lower()
    if name not in _METRICS or options.keys() - ({"p"} if name == "minkowski" else set()):
        raise UnsupportedError(
            f"Distances are recorded without weights, for the metrics {', '.join(_METRICS)}. "
            f"Scale the points first, or pass a function of two points as the metric."
        )
    return _METRICS[name](u, v, **options)


@_taped
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", **kwargs: Any) -> Any:
    a, b = _points(XA, "XA"), _points(XB, "XB")
    if a.shape[1] != b.shape[1]:
        raise InputError("XA and XB must have the same number of columns.")
    return _distances(a[:, None], b[None], metric, kwargs)


@_taped
def pdist(X: Any, metric: Any = "euclidean", **kwargs: Any) -> Any:
    points = _points(X, "X")
    first, second = np.triu_indices(len(points), 1)
    return _distances(points[first], points[second], metric, kwargs)


@_taped
def squareform(X: Any, force: str = "no", checks: bool = True) -> Any:
    x = in_doubles(X)
    _scipy.squareform(data_of(x), force, checks)  # For its checks.
    places = _scipy.squareform(numbered(x.shape) + 1, checks=False)
    return take_flat(np.concatenate([[0.0], np.ravel(x)]), places)
