"""`scipy.integrate` for taped values, which a right-hand side may also close over."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import wraps
from typing import Any

import numpy as np
import scipy.integrate as _scipy
from pyadjoint import annotate_tape
from scipy.optimize import OptimizeResult

from tapekit.arrays.buffers import as_buffer
from tapekit.arrays.lifting import lift
from tapekit.errors import InputError, TapeError, UnsupportedError
from tapekit.ode.recording import integrated
from tapekit.ode.trajectory import METHODS, Problem
from tapekit.scipy import _quadrature
from tapekit.scipy._mentions import mentions_taped
from tapekit.scipy._mirror import Mirror
from tapekit.scipy._plain import call_scipy, has_taped, untaped
from tapekit.tape.working import push_tape

_taped = Mirror(_scipy, globals()).taped
trapezoid, simpson = _taped(_quadrature.trapezoid), _taped(_quadrature.simpson)
cumulative_trapezoid = _taped(_quadrature.cumulative_trapezoid)

_STEP_OPTIONS = "rtol", "atol", "first_step", "max_step"
_JACOBIAN_HINTS = "jac", "jac_sparsity", "lband", "uband"
"""They have no effect: the recording gives the exact, sparse Jacobian."""
_ODEINT_TOLERANCE = 1.49012e-8


class _MetTapedValue(Exception): ...


def _plain_unless_taped(original: Any, keyword: str) -> Callable[[Any], Any]:
    """SciPy runs until the function, its first argument, shows that it uses a taped value."""

    def decorate(taped: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original, assigned=("__name__", "__qualname__", "__doc__"))
        def either(*args: Any, **kwargs: Any) -> Any:
            if not annotate_tape():
                return call_scipy(original, args, kwargs)
            if not has_taped((args, *kwargs.values())) and (args or keyword in kwargs):
                function, *rest = args or [kwargs[keyword]]
                others = {name: value for name, value in kwargs.items() if name != keyword}
                try:
                    with push_tape() as trial:
                        result = call_scipy(original, (_watched(function, trial), *rest), others)
                    if not (mentions_taped(function) and _gives_taped(taped, args, kwargs)):
                        return result
                except _MetTapedValue:
                    pass
            return taped(*args, **kwargs)

        return either

    return decorate


def _gives_taped(taped: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """SciPy's steps may pass over the only window of time in which a taped value is used."""
    with suppress(Exception), push_tape():
        result = taped(*args, **kwargs)
        return has_taped(result.y if isinstance(result, OptimizeResult) else result)
    return False


def _watched(function: Callable[..., Any], trial: Any) -> Callable[..., Any]:
    is_first = True

    def call(*args: Any) -> Any:
        nonlocal is_first
        slope = None
        if is_first:
            is_first = False
            # An AdjFloat shows only if it meets a buffer. Compiled functions take none.
            with suppress(Exception):
                slope = function(*as_buffer(deepcopy(args[:2])), *args[2:])
        try:
            slope = function(*args) if slope is None else slope
        except (TapeError, ValueError):  # Such as a taped value written into np.zeros_like(y).
            raise _MetTapedValue from None
        if has_taped(slope) or trial.get_blocks():
            raise _MetTapedValue
        return untaped(slope)

    return call


def _times(given: Any, name: str) -> Any:
    if has_taped(given):
        raise UnsupportedError(
            f"{name} cannot be taped. For a taped duration T, integrate T * f(T * s, y) over s "
            f"from 0 to 1."
        )
    times = np.array(given, float)
    if times.ndim != 1 or not np.isfinite(times).all():
        raise InputError(f"{name} must be a sequence of finite times.")
    return times


def _first_state(y0: Any) -> Any:
    if (y0 := lift(y0)).ndim != 1:
        raise InputError(f"y0 must be 1-dimensional, and has the shape {y0.shape}.")
    return y0


def _refuse(function: str, **given: Any) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        raise UnsupportedError(
            f"{function} cannot be recorded with {', '.join(names)}. It takes output times, args "
            f"and tolerances. Split the interval where something happens at a known time."
        )


def _step_options(options: dict[str, Any]) -> dict[str, Any]:
    if has_taped(list(options.values())):
        raise UnsupportedError("Tolerances and step sizes are not differentiated. Pass x.value.")
    given = {name: value for name, value in options.items() if value is not None}
    return {name: np.array(value, float)[()] for name, value in given.items()}


@_plain_unless_taped(_scipy.solve_ivp, "fun")
def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: Any = "RK45",
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    **options: Any,
) -> Any:
    unknown = {name: True for name in options if name not in _STEP_OPTIONS + _JACOBIAN_HINTS}
    _refuse("solve_ivp", dense_output=dense_output, events=events is not None, **unknown)
    name = next((name for name in METHODS if method in (name, getattr(_scipy, name))), None)
    if name is None:
        raise UnsupportedError(f"solve_ivp records the methods {', '.join(METHODS)}, not {method}.")
    span, times = _times(t_span, "t_span"), None if t_eval is None else _times(t_eval, "t_eval")
    if len(span) != 2:
        raise InputError("t_span must be a pair of times.")
    if times is not None and np.any((times < span.min()) | (times > span.max())):
        raise InputError("Values in `t_eval` are not within `t_span`.")
    if times is not None and np.any(np.diff(times) * (span[1] - span[0]) <= 0):
        raise InputError("Values in `t_eval` are not properly sorted.")
    chosen = _step_options({key: options[key] for key in _STEP_OPTIONS if key in options})
    extra = () if args is None else args
    rows, trajectory = integrated(
        "solve_ivp",
        lambda t, y: fun(t, y[:, None] if vectorized else y, *extra),
        _first_state(y0),
        Problem(tuple(span.tolist()), times, name, chosen),
    )
    return OptimizeResult(
        t=trajectory.times.copy(),
        y=rows.T,
        **dict.fromkeys(["sol", "t_events", "y_events"]),
        **trajectory.counts,
        status=0,
        message="The solver successfully reached the end of the integration interval.",
        success=True,
    )


# fmt: off
@_plain_unless_taped(_scipy.odeint, "func")
def odeint(func: Callable[..., Any], y0: Any, t: Any, args: Any = (), Dfun: Any = None,
           col_deriv: Any = 0, full_output: Any = 0, ml: Any = None, mu: Any = None,
           rtol: Any = None, atol: Any = None, tcrit: Any = None, h0: Any = 0.0, hmax: Any = 0.0,
           hmin: Any = 0.0, ixpr: Any = 0, mxstep: Any = 0, mxhnil: Any = 0, mxordn: Any = 12,
           mxords: Any = 5, printmessg: Any = 0, tfirst: bool = False) -> Any:
    _refuse("odeint", full_output=full_output, tcrit=tcrit is not None, hmin=hmin,
            mxordn=mxordn != 12, mxords=mxords != 5)
    times = _times(t, "t")
    if not times.size or (np.any(np.diff(times) < 0) and np.any(np.diff(times) > 0)):
        raise InputError("The values in t must be monotonically increasing or decreasing.")
    options = {
        "rtol": _ODEINT_TOLERANCE if rtol is None else rtol,
        "atol": _ODEINT_TOLERANCE if atol is None else atol,
        "first_step": abs(h0) or None,
        "max_step": hmax or None,
    }
    problem = Problem((times[0], times[-1]), times, "LSODA", _step_options(options))
    extra = args if isinstance(args, tuple) else (args,)
    function = (lambda t, y: func(t, y, *extra)) if tfirst else lambda t, y: func(y, t, *extra)
    return integrated("odeint", function, _first_state(np.atleast_1d(lift(y0))), problem)[0]
# fmt: on
