"""SciPy's root finders, for functions of taped values and for taped guesses and brackets."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial, wraps
from inspect import Parameter, signature
from typing import Any

import numpy as np
from pyadjoint import annotate_tape
from scipy.optimize import OptimizeResult

from tapekit.arrays.buffers import MetTapedValue, as_buffer
from tapekit.arrays.lifting import lift
from tapekit.arrays.nests import rebuilt
from tapekit.arrays.origins import inherit
from tapekit.arrays.recording import data_of, record
from tapekit.errors import BranchError, InputError, TapeError
from tapekit.ir.types import Value
from tapekit.nonlinear.branches import Parameters
from tapekit.nonlinear.equations import Unknown
from tapekit.nonlinear.finders import (
    FAILURES,
    Callback,
    Derivative,
    Finder,
    Found,
    LostRootError,
    Parts,
    root_in,
)
from tapekit.nonlinear.ops import Iterate, guard_failure, record_root
from tapekit.ops.discrete import Guard, Query
from tapekit.scipy._plain import has_taped, is_recorded, untaped
from tapekit.tape.tape_block import record_tape_block
from tapekit.tape.working import recorder_of, working_tape

_DERIVATIVES = "fprime", "fprime2", "jac"
_ONCE = "args", "callback"
"""These are used while the functions are recorded, and not by replays."""


def finder(own: Callable[..., Any]) -> Callable[..., Any]:
    """The taped version of the root finder `own`.

    SciPy runs on plain values until a function gives a taped one. Then the search starts again, on
    recordings of the functions.
    """
    parameters = signature(own)
    first = next(iter(parameters.parameters))
    rest = [p.name for p in parameters.parameters.values() if p.kind is Parameter.VAR_KEYWORD]

    @wraps(own)
    def find(*args: Any, **kwargs: Any) -> Any:
        given = parameters.bind(*args, **kwargs).arguments
        for name in rest:
            given |= given.pop(name, {})
        functions = [name for name in (first, *_DERIVATIVES) if callable(given.get(name))]
        if first not in functions or not is_recorded(*given.values()):
            plain = {k: v if k in _ONCE else untaped(v) for k, v in given.items()}
            last: dict[Any, Any] = {}
            plain |= {name: partial(plainly, given[name], last) for name in functions}
            with suppress(MetTapedValue):
                return inherit(own(**plain), last.values())
        with record_tape_block(own.__name__):
            return _recorded(own, given, functions)

    find.__module__ = "tapekit.scipy.optimize"  # For pickle.
    return find


def plainly(function: Callable[..., Any], last: dict[Any, Any], x: Any, *args: Any) -> Any:
    """SciPy gets plain values from `function`, which gets buffers for SciPy's arrays.

    `last` keeps its latest result, which tells what it was computed from off the tape.
    """
    before = _count_guards()
    if annotate_tape() and np.ndim(x) and x.dtype.kind in "iu":
        x = x.astype(float)  # SciPy's first call, where `zeros_like(x)` would round taped values.
    result = last[id(function)] = function(as_buffer(np.array(x)) if np.ndim(x) else x, *args)
    if is_recorded(result) or _count_guards() > before:
        raise MetTapedValue
    return untaped(result)


def _count_guards() -> int:
    homes = recorder_of(working_tape()).homes if annotate_tape() else ()
    return sum(len(recorder.store.graph.guards) for home in homes if (recorder := home.recorder()))


def _recorded(own: Callable[..., Any], given: dict[str, Any], functions: list[str]) -> Any:
    parameters, name = Parameters(), own.__name__
    # With these options SciPy would hide a failure, so it is asked for its full output.
    is_silent = "disp" in given and not given["disp"] and not given.get("full_output")
    finder = _finder(
        own, given | ({"full_output": True} if is_silent else {}), functions, parameters
    )
    values, operands = parameters.values, parameters.arrays
    try:
        result = finder.run(values, **{k: given[k] for k in _ONCE if k in given})
    except FAILURES as error:
        if not isinstance(error, TapeError) and has_taped(operands):
            finder.close(0.0)
            guard_failure(name, finder.run, operands, error)
        raise
    found, starts, root = Found(finder, result, values), finder.starts(values), root_in(result)
    if len(starts) == 2:
        finder.function.explore(starts, values)
    finder.close(np.ravel(root) - np.ravel(starts[0]))
    if found.point.residual.shape != found.shape:
        raise InputError(
            f"The function of {name} gives {found.point.residual.size} real values for "
            f"{found.u.size} unknowns. A root is recorded only with one equation for each unknown."
        )
    if not has_taped(operands):
        return root if is_silent else result
    solution, u = record_root(Iterate(name, finder, found), found, operands)
    root = Unknown.like(np.asarray(root)).unpacked(u)
    if is_silent or not isinstance(result, tuple | dict):
        return root
    return _with_root(result, root, partial(_guard_outcome, solution))


def _finder(
    own: Callable[..., Any], given: dict[str, Any], functions: list[str], parameters: Parameters
) -> Finder:
    constants, places = {}, {}
    for name, value in given.items():
        if name in _ONCE or name in functions:
            continue
        if has_taped(value):
            places[name] = parameters.add([lift(value)]).start
        else:  # The program may go on to write into its guess.
            value = untaped(value)
            constants[name] = deepcopy(value) if isinstance(value, np.ndarray | list) else value
    function = given[functions[0]]
    if any(name not in functions and given.get(name) for name in _DERIVATIVES):
        function = partial(_in_parts, function)
    main = Callback(function, parameters, is_update=own.__name__ == "fixed_point")
    callbacks: dict[str, Any] = {functions[0]: main}
    by_columns = given.get("col_deriv") or (given.get("options") or {}).get("col_deriv")
    form = partial(_as_matrix, by_columns) if own.__name__ in ("fsolve", "root") else _as_slopes
    for name in functions[1:]:
        callback = Callback(given[name], parameters)
        callbacks[name] = callback if name == "fprime2" else Derivative(callback, main, form)
    return Finder(own, constants, places, callbacks)


def _in_parts(function: Callable[..., Any], *args: Any) -> Parts:
    return Parts(function(*args))


def _as_matrix(by_columns: Any, jacobian: Any, x: Any) -> Value:
    return (jacobian.T if by_columns else jacobian).toarray()


def _as_slopes(jacobian: Any, x: Any) -> Value:
    return jacobian.diagonal().reshape(np.shape(x))[()]


def _with_root(result: Any, root: Any, guard_outcome: Callable[[], None]) -> Any:
    """SciPy's `result`, with a taped root. Its counts and its residuals are only a report."""
    if isinstance(result, dict) and "x" in result:
        return _Result(result | {"x": root}, guard_outcome)
    guard_outcome()
    for part in result if isinstance(result, tuple) else [result]:
        if isinstance(part, dict) and "root" in part:
            part["root"] = root
    if isinstance(result, dict):
        return result
    return rebuilt(result, [root, *result[1:]])


class _Result(OptimizeResult):
    """`root` often reports failure at a root, so its success is guarded only if the program reads
    it."""

    def __init__(self, entries: dict[str, Any], guard_outcome: Callable[[], None]) -> None:
        super().__init__(entries)
        object.__setattr__(self, "_guard_outcome", guard_outcome)

    def __getitem__(self, name: str) -> Any:
        if name in ("success", "status"):
            self._guard_outcome()
        return super().__getitem__(name)

    def __reduce__(self) -> Any:
        return OptimizeResult, (dict(self),)


def _guard_outcome(solution: Any) -> None:
    if annotate_tape():
        converged = record(_CONVERGED, solution)
        record(_OUTCOME, converged, data_of(converged))


class _Outcome(Guard):
    def apply(self, *xs: Value) -> Value:
        try:
            return super().apply(*xs)
        except BranchError as error:
            raise LostRootError(*error.args) from None


_CONVERGED = Query(lambda found: found.converged, "converged")
_OUTCOME = _Outcome("the root finder's report of success")
