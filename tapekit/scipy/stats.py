"""`scipy.stats`, whose normal distribution takes taped values."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import scipy.stats as _scipy
from scipy.special import log_ndtr, ndtr, ndtri

from tapekit.arrays.functions.support import in_doubles
from tapekit.arrays.recording import data_of
from tapekit.scipy._mirror import Mirror
from tapekit.scipy._plain import call_scipy, is_recorded

Mirror(_scipy, globals())

_Own: Any = type(_scipy.norm)
_LOG_ROOT = 0.5 * np.log(2 * np.pi)


def _method(name: str, taped: Callable[..., Any]) -> Callable[..., Any]:
    own = getattr(_Own, name)

    @wraps(own)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_recorded(*args, *kwargs.values()):
            return taped(self, *args, **kwargs)
        return call_scipy(own, (self, *args), kwargs)

    return method


def _parameters(loc: Any, scale: Any) -> tuple[Any, Any]:
    """As in SciPy, a scale that is not positive makes each result NaN."""
    scale = in_doubles(scale)
    return in_doubles(loc), np.where(scale > 0, scale, np.nan)[()]


def _of_point(name: str, formula: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def taped(self: Any, x: Any, loc: Any = 0, scale: Any = 1) -> Any:
        loc, scale = _parameters(loc, scale)
        return formula((in_doubles(x) - loc) / scale, scale)

    return _method(name, taped)


def _quantile(name: str, sign: int) -> Callable[..., Any]:
    def taped(self: Any, q: Any, loc: Any = 0, scale: Any = 1) -> Any:
        loc, scale = _parameters(loc, scale)
        return loc + sign * scale * ndtri(in_doubles(q))

    return _method(name, taped)


def _statistic(name: str, formula: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def taped(self: Any, loc: Any = 0, scale: Any = 1) -> Any:
        loc, scale = _parameters(loc, scale)
        return formula(loc, scale) + 0 * (loc + scale)

    return _method(name, taped)


def _interval(self: Any, confidence: Any, loc: Any = 0, scale: Any = 1) -> Any:
    tail = (1 - in_doubles(confidence)) / 2
    return self.ppf(tail, loc, scale), self.isf(tail, loc, scale)


def _samples(
    self: Any, loc: Any = 0, scale: Any = 1, size: Any = None, random_state: Any = None
) -> Any:
    loc, scale = in_doubles(loc), in_doubles(scale)
    is_negative = data_of(scale) < 0  # For SciPy's own checks.
    unit = np.zeros(loc.shape), np.where(is_negative, -1.0, 1.0)
    draws = self.rvs(*unit, size=size, random_state=random_state)
    return loc + scale * draws


class _Normal(_Own):
    __doc__ = _Own.__doc__

    pdf = _of_point("pdf", lambda z, scale: np.exp(-0.5 * z * z - _LOG_ROOT) / scale)
    logpdf = _of_point("logpdf", lambda z, scale: -0.5 * z * z - _LOG_ROOT - np.log(scale))
    cdf = _of_point("cdf", lambda z, scale: ndtr(z))
    logcdf = _of_point("logcdf", lambda z, scale: log_ndtr(z))
    sf = _of_point("sf", lambda z, scale: ndtr(-z))
    logsf = _of_point("logsf", lambda z, scale: log_ndtr(-z))
    ppf, isf = _quantile("ppf", 1), _quantile("isf", -1)
    mean = _statistic("mean", lambda loc, scale: loc)
    median = _statistic("median", lambda loc, scale: loc)
    std = _statistic("std", lambda loc, scale: scale)
    var = _statistic("var", lambda loc, scale: scale * scale)
    entropy = _statistic("entropy", lambda loc, scale: 0.5 + _LOG_ROOT + np.log(scale))
    interval, rvs = _method("interval", _interval), _method("rvs", _samples)

    # SciPy keeps tables by distribution, such as that of the estimators in `goodness_of_fit`.
    def __eq__(self, other: object) -> bool:
        return other is self or other is _scipy.norm

    def __hash__(self) -> int:
        return hash(_scipy.norm)


norm = _Normal(name="norm")
