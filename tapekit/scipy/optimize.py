"""The root finders of `scipy.optimize`, for functions of taped values. The rest is SciPy's own.

SciPy finds the root on plain values, so it is the one that the plain program finds. That root is
then recorded as a nonlinear solve, and replays follow it by Newton's method.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

import numpy as np
import scipy.optimize as _scipy
from pyadjoint import annotate_tape, stop_annotating

from tapekit.arrays.buffers import as_buffer
from tapekit.errors import SolveError, UnsupportedError
from tapekit.nonlinear import solve_nonlinear
from tapekit.scipy._mirror import Mirror
from tapekit.scipy._plain import has_taped, untaped
from tapekit.tape.working import push_tape

Mirror(_scipy, globals())


def _on_plain_values(function: Callable[..., Any]) -> Callable[..., Any]:
    """SciPy gets plain values from `function`, which gets buffers for SciPy's arrays."""
    return lambda x, *args: untaped(function(_as_buffer(x), *args))


def _as_buffer(x: Any) -> Any:
    return as_buffer(np.array(x)) if np.ndim(x) else x


def _finder(name: str) -> Callable[..., Any]:
    own = getattr(_scipy, name)
    parameters = signature(own)
    first, start = list(parameters.parameters)[:2]

    @wraps(own)
    def find(*args: Any, **kwargs: Any) -> Any:
        given = parameters.bind(*args, **kwargs).arguments
        function, extra = given[first], given.get("args", ())
        extra = extra if isinstance(extra, tuple) else (extra,)
        with stop_annotating():
            plain = {
                k: _on_plain_values(v) if callable(v) else untaped(v) for k, v in given.items()
            }
            result = own(**plain | {"args": extra})
        if not annotate_tape():
            return result
        root = result.x if name == "root" else result[0] if isinstance(result, tuple) else result

        def residual(x: Any) -> Any:
            values = function(x, *extra)
            return values[0] if given.get("jac") is True else values

        with push_tape():
            if not has_taped(residual(_as_buffer(root))):
                return result
        if isinstance(result, tuple):
            raise UnsupportedError(f"scipy.optimize.{name} is recorded without full_output=.")
        solution = solve_nonlinear(residual, root)
        if "b" in given and (solution - given[start]) * (solution - given["b"]) > 0:
            raise SolveError(f"The root that {name} found is not between the ends it was given.")
        solution = np.copy(solution)  # A replay checks only the guards before its last output.
        if name == "root":
            result.x = solution
        return result if name == "root" else solution

    return find


fsolve, root, newton = map(_finder, ("fsolve", "root", "newton"))
bisect, brenth, brentq, ridder = map(_finder, ("bisect", "brenth", "brentq", "ridder"))
