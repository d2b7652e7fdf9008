"""`quad`, for a function of taped values and for taped limits."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from inspect import signature
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.integrate as _scipy

from tapekit.arrays.buffers import MetTapedValue
from tapekit.arrays.functions.support import in_doubles, pick
from tapekit.arrays.origins import inherit
from tapekit.arrays.recording import data_of, guarded, record
from tapekit.errors import InputError, UnsupportedError
from tapekit.nonlinear.branches import Parameters
from tapekit.ops.discrete import BRANCH
from tapekit.scipy._gauss import Gauss
from tapekit.scipy._integrals import Integral
from tapekit.scipy._plain import has_taped, is_recorded, untaped
from tapekit.scipy._roots import plainly
from tapekit.tape.tape_block import record_tape_block

_SIGNATURE = signature(_scipy.quad)


@wraps(_scipy.quad, assigned=("__name__", "__qualname__", "__doc__"))
def quad(*args: Any, **kwargs: Any) -> Any:
    bound = _SIGNATURE.bind(*args, **kwargs)
    given = bound.arguments
    if not is_recorded(*given.values()):
        last: dict[Any, Any] = {}
        plain = {name: value if name == "args" else untaped(value) for name, value in given.items()}
        if callable(given["func"]):
            plain["func"] = partial(plainly, given["func"], last)
        with suppress(MetTapedValue):
            return inherit(_scipy.quad(**plain), [*last.values(), given["a"], given["b"]])
    bound.apply_defaults()
    with record_tape_block("quad"):
        return _recorded(**bound.arguments)


def _recorded(func: Any, args: Any, complex_func: bool, **given: Any) -> Any:
    if given["weight"] is not None or not callable(func):
        raise UnsupportedError(
            "quad is recorded for a Python function without weight=. Multiply the function by its "
            "weight, and raise limit= if it oscillates."
        )
    extra = args if isinstance(args, tuple) else (args,)
    if not complex_func:
        return _real(lambda x: func(x, *extra), given)
    real = _real(lambda x: np.real(func(x, *extra)), given)
    imag = _real(lambda x: np.imag(func(x, *extra)), given)
    report = [{"real": real[2:], "imag": imag[2:]}] if given["full_output"] else []
    return real[0] + 1j * imag[0], real[1] + 1j * imag[1], *report


def _real(function: Callable[[Any], Any], given: dict[str, Any]) -> Any:
    ends, placed = _substitution(given["a"], given["b"], given["points"])
    options = {name: untaped(given[name]) for name in ("epsabs", "epsrel", "limit")}
    parameters = Parameters()

    def outputs(t: Any) -> list[Any]:
        x, slope = placed(t)
        value = in_doubles(function(x))
        if value.size != 1 or value.dtype.kind == "c":
            raise InputError(
                "quad's function must return one real number, or a complex one with "
                "complex_func=True."
            )
        return [np.reshape(value, ()) * slope]

    op = Integral(lambda t: parameters.capture(outputs, t, "quad's function"), ends, options)
    found = op.quad(parameters.values, given["full_output"])
    if any(function.guards for function, _ in op.paths):  # Derivatives sample other places.
        with np.errstate(all="ignore"):
            for piece in pairwise(ends):
                Gauss(lambda t: np.atleast_1d(op.integrand(parameters.values, t)), *piece)
    op.record, op.inner = None, op.paths[0][0].graph
    value = record(op, *parameters.arrays) if has_taped(parameters.arrays) else found[0]
    return value, *found[1:]


def _substitution(a: Any, b: Any, points: Any) -> tuple[list[float], Callable[[Any], Any]]:
    """The ends of the pieces of a variable `t`, and a function that gives `x` and `dx / dt`.

    The ends are fixed, so limits and points are parameters of the integrand like any other.
    """
    a, b = (np.reshape(in_doubles(limit), ()) for limit in (a, b))
    is_open = [bool(np.isinf(data_of(limit))) for limit in (a, b)]
    for limit in filter(has_taped, (a, b)):
        guarded(np.isinf(limit), BRANCH)
    if any(is_open):
        if points is not None:
            raise InputError("Infinity inputs cannot be used with break points.")
        below, above = (np.sign(limit) for limit in (a, b))
        if all(is_open):
            return [-np.inf, np.inf], lambda t: (t, (above - below) / 2)
        start, side, slope = (b, below, -below) if is_open[0] else (a, above, above)
        return [0.0, np.inf], lambda t: (start + side * t, slope)
    width = b - a
    if points is None or not len(points):
        return [0.0, 1.0], lambda t: (a + width * t, width)
    inner = np.sort(np.clip(np.ravel(in_doubles(points)), np.minimum(a, b), np.maximum(a, b)))
    ends = np.concatenate([a[None], np.where(width < 0, inner[::-1], inner), b[None]])
    widths = np.diff(ends)

    def placed(t: Any) -> tuple[Any, Any]:
        piece = np.clip(t.astype(int), 0, len(inner))
        slope = pick(widths, piece)
        return pick(ends, piece) + slope * (t - piece), slope

    return list(np.arange(len(inner) + 2.0)), placed
