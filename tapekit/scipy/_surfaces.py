"""Splines on a rectangle, whose data or arguments may be taped."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.interpolate as _scipy

from tapekit.arrays.functions.support import in_doubles, pick
from tapekit.arrays.origins import added_to
from tapekit.arrays.recording import data_of
from tapekit.errors import InputError, UnsupportedError
from tapekit.scipy._splines import Interpolant, Spline, interval, plain_knots
from tapekit.scipy.sparse._solves import spsolve


class Surface(Interpolant):
    """As SciPy's `RectBivariateSpline`: `c[i, j]` multiplies a product of two B-splines."""

    _original = _scipy.RectBivariateSpline

    def __init__(self, knots: Any, c: Any, degrees: Any) -> None:
        self._knots, self.degrees = tuple(knots), tuple(degrees)
        self._c = np.reshape(c, [len(t) - k - 1 for t, k in zip(knots, degrees)])
        # A point meets k + 1 B-splines in a row, so those that are k + 1 apart can share a column.
        self._bases = [
            Spline(t, np.eye(k + 1)[np.arange(count) % (k + 1)], k)
            for t, k, count in zip(knots, degrees, self._c.shape)
        ]

    tck = property(lambda self: (*self._knots, self.get_coeffs()))

    @staticmethod
    def of(spline: Any) -> Surface:
        """From one of SciPy's own objects."""
        return Surface(spline.tck[:2], spline.tck[2], spline.degrees)

    def get_knots(self) -> Any:
        return self._knots

    def get_coeffs(self) -> Any:
        return np.ravel(self._c)

    def _local(self, axis: int, x: Any, order: int) -> tuple[Any, Any]:
        """The B-splines that do not vanish at `x`, along a new last axis, and their numbers."""
        t, k = self._knots[axis], self.degrees[axis]
        if not 0 <= order < max(k, 1):
            raise InputError("The order of a derivative must be below the degree of the spline.")
        x = np.clip(x, t[k], t[-k - 1])  # Outside, FITPACK holds the value at the edge.
        first = interval(t[k : len(t) - k], x)[..., None]
        return self._bases[axis](x, order), first + (np.arange(k + 1) - first) % (k + 1)

    def __call__(self, x: Any, y: Any, dx: int = 0, dy: int = 0, grid: bool = True) -> Any:
        x, y = in_doubles(x), in_doubles(y)
        if not grid:
            x, y = np.broadcast_arrays(x, y)
            (u, i), (v, j) = self._local(0, x, dx), self._local(1, y, dy)
            patches = pick(self._c, i[..., :, None], j[..., None, :])
            return np.einsum("...ij,...i,...j->...", patches, u, v)
        x, y = np.ravel(x), np.ravel(y)
        if any((np.diff(data_of(line)) < 0).any() for line in (x, y)):
            raise InputError("x and y must be increasing when `grid` is True.")
        (u, i), (v, j) = self._local(0, x, dx), self._local(1, y, dy)
        lines = np.einsum("pim,pi->mp", pick(self._c, i), u)
        return np.einsum("qjp,qj->pq", pick(lines, j), v)

    def ev(self, xi: Any, yi: Any, dx: int = 0, dy: int = 0) -> Any:
        return self(xi, yi, dx, dy, grid=False)

    def integral(self, xa: Any, xb: Any, ya: Any, yb: Any) -> Any:
        (tx, ty), (kx, ky) = self._knots, self.degrees
        return Spline(ty, Spline(tx, self._c, kx, False).integrate(xa, xb), ky, False).integrate(
            ya, yb
        )


# fmt: off
def surface_through(x: Any, y: Any, z: Any, bbox: Any = (None,) * 4, kx: int = 3, ky: int = 3,
                    s: Any = 0, maxit: int = 20) -> Surface:
    # fmt: on
    z = added_to(in_doubles(z), [x, y])
    x, y = np.ravel(plain_knots(x)), np.ravel(plain_knots(y))
    if s or z.dtype.kind == "c":
        raise UnsupportedError(
            "RectBivariateSpline is recorded through real taped data, with s=0: smoothing chooses "
            "its knots by the values. Smooth them first, as with ndimage.gaussian_filter."
        )
    own = _scipy.RectBivariateSpline(x, y, np.zeros(z.shape), bbox, kx, ky)
    for points, t, k in zip((x, y), own.get_knots(), own.degrees):
        matrix = _scipy.BSpline.design_matrix(points, t, k)
        z = np.transpose(spsolve(matrix, z))
    return Surface(own.get_knots(), z, own.degrees)
