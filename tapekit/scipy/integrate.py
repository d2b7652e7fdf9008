"""`scipy.integrate` for taped values, which a right-hand side may also close over."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import wraps
from inspect import signature
from typing import Any

import numpy as np
import scipy.integrate as _scipy
from pyadjoint import annotate_tape
from scipy.optimize import OptimizeResult

from tapekit.arrays.buffers import MetTapedValue, as_buffer
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.errors import InputError, TapeError, UnsupportedError
from tapekit.ode.methods import METHODS
from tapekit.ode.problem import Event, Problem
from tapekit.ode.recording import Integration
from tapekit.ode.results import result
from tapekit.scipy import _quadrature
from tapekit.scipy._mentions import mentions_taped
from tapekit.scipy._mirror import Mirror
from tapekit.scipy._ode_class import ode as ode
from tapekit.scipy._plain import call_scipy, has_taped, untaped
from tapekit.scipy._quad import quad as quad
from tapekit.tape.tape_block import record_tape_block
from tapekit.tape.working import push_tape

_taped = Mirror(_scipy, globals()).taped
trapezoid, simpson = _taped(_quadrature.trapezoid), _taped(_quadrature.simpson)
cumulative_trapezoid = _taped(_quadrature.cumulative_trapezoid)

_STEP_OPTIONS = "rtol", "atol", "first_step", "max_step"
_JACOBIAN_HINTS = "jac", "jac_sparsity", "lband", "uband"
"""They have no effect: the recording gives the exact, sparse Jacobian."""
_ODEINT_TOLERANCE = 1.49012e-8
_LEAST = {"rtol": 100 * np.finfo(float).eps, "atol": 1e-150}


def _plain_unless_taped(original: Any) -> Callable[[Any], Any]:
    """Decorates a taped integrator. SciPy's `original` runs first, until the function or an event
    shows that it uses a taped value."""
    parameters = signature(original)
    first = next(iter(parameters.parameters))

    def decorate(taped: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original, assigned=("__name__", "__qualname__", "__doc__"))
        def either(*args: Any, **kwargs: Any) -> Any:
            if not annotate_tape():
                return call_scipy(original, args, kwargs)
            call = parameters.bind(*args, **kwargs)
            if not has_taped((args, *kwargs.values())):
                functions = [call.arguments[first], *_listed(call.arguments.get("events"))]
                with suppress(MetTapedValue):
                    with push_tape() as trial:
                        call.arguments[first], *events = (_watched(f, trial) for f in functions)
                        call.arguments.update({"events": events} if events else {})
                        found = call_scipy(original, call.args, call.kwargs)
                    if not (mentions_taped(functions) and _gives_taped(taped, args, kwargs)):
                        return found
            return taped(*args, **kwargs)

        return either

    return decorate


def _listed(events: Any) -> list[Any]:
    return [] if events is None else [events] if callable(events) else list(events)


def _gives_taped(taped: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether the taped integrator's result is taped. SciPy's own steps may pass over the only
    window of time in which a taped value is used."""
    with suppress(Exception), push_tape():
        found = taped(*args, **kwargs)
        return has_taped(found.y if isinstance(found, OptimizeResult) else found)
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
            raise MetTapedValue from None
        if has_taped(slope) or trial.get_blocks():
            raise MetTapedValue
        return untaped(slope)

    vars(call).update(
        {name: getattr(function, name) for name in Event._fields if hasattr(function, name)}
    )
    return call


def _times(given: Any, name: str) -> Any:
    times = lift(given)
    if times.ndim != 1 or times.dtype.kind == "c":
        raise InputError(f"{name} must be a sequence of real times.")
    return times.astype(float)


def _first_state(y0: Any) -> Any:
    if (y0 := lift(y0)).ndim != 1:
        raise InputError(f"y0 must be 1-dimensional, and has the shape {y0.shape}.")
    return y0


def _refuse(function: str, **given: Any) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        raise UnsupportedError(
            f"{function} cannot be recorded with {', '.join(names)}. Leave that out."
        )


def _event(function: Any) -> Event:
    terminal, direction = (getattr(function, name, None) or 0 for name in ("terminal", "direction"))
    if has_taped((terminal, direction)) or terminal < 0 or terminal % 1:
        raise InputError("The `terminal` of an event must be a boolean or a positive integer.")
    return Event(float(direction), float(terminal or np.inf))


def _problem(name: str, size: int, options: dict[str, Any], **others: Any) -> Problem:
    if has_taped(list(options.values())):
        raise UnsupportedError("Tolerances and step sizes are not differentiated. Pass x.value.")
    given: Any = {key: np.array(x, float)[()] for key, x in options.items() if x is not None}
    for key, x in given.items():
        if key.endswith("tol") and (x.shape not in ((), (size,)) or not np.all(x >= 0)):
            raise InputError(f"`{key}` must be a number or one for each unknown, and not negative.")
        if key.endswith("step") and (x.shape or not x > 0):
            raise InputError(f"`{key}` must be a positive number.")
        given[key] = np.maximum(x, _LEAST[key]) if key in _LEAST else float(x)
    return Problem(name, **given, **others)


@_plain_unless_taped(_scipy.solve_ivp)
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
    _refuse("solve_ivp", **{name: name not in _STEP_OPTIONS + _JACOBIAN_HINTS for name in options})
    name = next((name for name in METHODS if method in (name, getattr(_scipy, name))), None)
    if name is None:
        raise UnsupportedError(f"solve_ivp records the methods {', '.join(METHODS)}, not {method}.")
    with record_tape_block("solve_ivp"):
        span, times = _times(t_span, "t_span"), _times(() if t_eval is None else t_eval, "t_eval")
        if len(span) != 2:
            raise InputError("t_span must be a pair of times.")
        y0, events, extra = _first_state(y0), _listed(events), () if args is None else args
        chosen = {key: options[key] for key in _STEP_OPTIONS if key in options}
        integration = Integration(
            lambda t, y: fun(t, y[:, None] if vectorized else y, *extra),
            [lambda t, y, event=event: event(t, y, *extra) for event in events],
            y0,
            span,
            times,
            _problem(name, y0.size, chosen, events=tuple(map(_event, events))),
        )
        return result(integration, t_eval is not None, dense_output)


# fmt: off
@_plain_unless_taped(_scipy.odeint)
def odeint(func: Callable[..., Any], y0: Any, t: Any, args: Any = (), Dfun: Any = None,
           col_deriv: Any = 0, full_output: Any = 0, ml: Any = None, mu: Any = None,
           rtol: Any = None, atol: Any = None, tcrit: Any = None, h0: Any = 0.0, hmax: Any = 0.0,
           hmin: Any = 0.0, ixpr: Any = 0, mxstep: Any = 0, mxhnil: Any = 0, mxordn: Any = 12,
           mxords: Any = 5, printmessg: Any = 0, tfirst: bool = False) -> Any:
    _refuse("odeint", full_output=full_output, hmin=hmin, mxordn=mxordn != 12, mxords=mxords != 5)
    options = {
        "rtol": _ODEINT_TOLERANCE if rtol is None else rtol,
        "atol": _ODEINT_TOLERANCE if atol is None else atol,
        "first_step": abs(h0) or None,
        "max_step": hmax or None,
    }
    extra = args if isinstance(args, tuple) else (args,)
    function = (lambda t, y: func(t, y, *extra)) if tfirst else lambda t, y: func(y, t, *extra)
    with record_tape_block("odeint"):
        y0, times = _first_state(np.atleast_1d(lift(y0))), _times(t, "t")
        if not len(times):
            raise InputError("t must have at least the first time.")
        # They change no result, so it does not matter if they are taped and move.
        critical = np.array(data_of(lift(() if tcrit is None else tcrit)), float).ravel()
        problem = _problem("LSODA", y0.size, options, critical=tuple(critical.tolist()))
        return Integration(function, (), y0, times[[0, -1]], times, problem).at(times)
# fmt: on
