"""Runs one of SciPy's root finders on recordings of its functions, now and in each replay."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.optimize import NoConvergence

from tapekit.arrays.array import Array
from tapekit.arrays.lifting import lift
from tapekit.errors import BranchError, SolveError, TapeError, UnsupportedError
from tapekit.ir.types import Value, Values
from tapekit.nonlinear.branches import Branches, Parameters
from tapekit.nonlinear.equations import Unknown
from tapekit.nonlinear.newton import Newton, NotConvergedError, largest
from tapekit.nonlinear.system import Point, Solution, System

FAILURES = ValueError, RuntimeError, ArithmeticError, NoConvergence
"""What SciPy raises when it finds no root."""

_POLISH = Newton(rtol=1e-10, atol=0.0, max_iterations=20)
_NEGLIGIBLE = 1e-6
"""A distance, beside the root and the guess, that is put down to the tolerance."""
_NOISE = 1e-3
"""A jump this small, relatively, is put down to an adaptive solver inside the function."""
_SAMPLES = 17
"""At how many points of a bracket the branches are recorded, since replays step elsewhere."""


class LostRootError(BranchError, SolveError):
    """A replay finds no root, so the program would raise or take its path for a failure."""


class Callback:
    """A function that SciPy calls. With `is_update`, the root is its fixed point."""

    def __init__(self, function: Any, parameters: Parameters, is_update: bool = False) -> None:
        self._source: tuple[Any, Parameters] | None = function, parameters
        self._is_update = is_update
        self._args: tuple[Any, ...] = ()
        self._forms: dict[Unknown, Branches] = {}
        """SciPy's iterate may change its shape, or turn complex."""

    def __call__(self, parameters: Values, x: Any, *args: Any) -> Any:
        if self._source is not None:
            self._args = args
        point = self.at(x, parameters, exactly=False)
        results = [np.array(part)[()] for part in point.system.function.values_at(point.inputs)[1:]]
        return tuple(results) if len(results) > 1 else results[0]

    def at(self, x: Any, parameters: Values, exactly: bool = True) -> Point:
        unknown = Unknown.like(x := np.array(x))
        return self.branches(unknown).at(unknown.packed(x), parameters, exactly)

    def branches(self, unknown: Unknown) -> Branches:
        if unknown not in self._forms:
            if self._source is None:
                raise BranchError("At this point the iterates would be of another type or shape.")
            self._forms[unknown] = Branches(partial(self._record, unknown))
        return self._forms[unknown]

    def explore(self, bracket: Any, parameters: Values) -> None:
        """Record the paths across a bracket, since a replay will step elsewhere in it."""
        if any(s.function.guards for form in self._forms.values() for s in form.systems):
            for x in np.linspace(bracket[0], bracket[1], _SAMPLES)[1:-1]:
                with suppress(*FAILURES), np.errstate(all="ignore"):  # The program is not here.
                    self.at(x, parameters)

    def close(self, heading: Any) -> None:
        """Let go of the user's function. `heading` points from the guess to the root."""
        self._source, self._args = None, ()
        for unknown, branches in self._forms.items():
            fits = np.size(heading) == np.prod(unknown.shape) and not unknown.is_complex
            branches.close(np.ravel(np.real(heading)) if fits else np.zeros(()))

    def _record(self, unknown: Unknown, at: Value) -> System:
        assert self._source is not None
        function, parameters = self._source

        def outputs(vector: Array) -> list[Any]:
            """The residual as a vector, and then what SciPy gets."""
            x = unknown.unpacked(vector)
            result = function(x.copy(), *self._args)
            parts = [lift(part) for part in (result if isinstance(result, Parts) else [result])]
            residual = parts[0] - x if self._is_update else parts[0]
            is_complex = unknown.is_complex or residual.dtype.kind == "c"
            return [unknown._replace(is_complex=is_complex).packed(residual), *parts]

        return System(*parameters.capture(outputs, at, "the root finder's function"))


class Parts(tuple[Any, ...]):
    """A function's value, and then its derivatives."""


class Derivative:
    """The user's derivative of `of`. It only steers, so if it cannot be recorded, the derived one
    takes its place. `form` gives that the layout which SciPy expects."""

    def __init__(self, given: Callback, of: Callback, form: Callable[[Any, Any], Value]) -> None:
        self.close = given.close
        self._given: Callback | None = given
        self._of, self._form = of, form

    def __call__(self, parameters: Values, x: Any, *args: Any) -> Any:
        if self._given is not None:
            try:
                return self._given(parameters, x, *args)
            except (TypeError, ValueError) as error:
                is_refusal = any(isinstance(e, UnsupportedError) for e in (error, error.__cause__))
                if not is_refusal or np.iscomplexobj(x):
                    raise
            self._given = None
        return self._form(self._of.at(x, parameters, exactly=False).jacobian(), x)


class Finder:
    """`method(**constants)`, with `callbacks` and with the arguments at `places` among the
    parameters. The first callback is the function itself."""

    def __init__(
        self,
        method: Callable[..., Any],
        constants: dict[str, Any],
        places: dict[str, int],
        callbacks: dict[str, Any],
    ) -> None:
        self.method, self.constants = method, constants
        self.places, self.callbacks = places, callbacks
        self.function: Callback = next(iter(callbacks.values()))

    def arguments(self, parameters: Values) -> dict[str, Any]:
        moved = {name: np.array(parameters[place])[()] for name, place in self.places.items()}
        return self.constants | moved

    def starts(self, parameters: Values) -> list[Any]:
        """The ends of the bracket, or else the guess."""
        given = self.arguments(parameters)
        if given.get("bracket") is not None:
            return list(given["bracket"][:2])
        return [given[name] for name in ("a", "b", "x0", "xin") if given.get(name) is not None]

    def run(self, parameters: Values, **once: Any) -> Any:
        functions = {name: partial(f, parameters) for name, f in self.callbacks.items()}
        return self.method(**self.arguments(parameters), **functions, **once)

    def __call__(self, parameters: Values) -> Found:
        try:
            result = self.run(parameters)
        except FAILURES as error:
            if isinstance(error, TapeError):
                raise
            raise LostRootError(
                f"At this point {self.method.__name__} finds no root: {error}"
            ) from None
        return Found(self, result, parameters)

    def close(self, heading: Value) -> None:
        for callback in self.callbacks.values():
            callback.close(heading)


def root_in(result: Any) -> Any:
    """The root, in any of the forms of SciPy's results."""
    if isinstance(result, dict):
        return result["x" if "x" in result else "root"]
    return result[0] if isinstance(result, tuple) else result


def has_converged(result: Any) -> Any:
    """What a result says of that. One that is only the root says nothing."""
    if isinstance(result, dict):
        return result["success" if "success" in result else "converged"]
    if not isinstance(result, tuple):
        return True
    if isinstance(result[1], np.ndarray):  # From `newton`, for each entry.
        return result[1]
    return result[2] == 1 if len(result) == 4 else has_converged(result[1])


class Found(Solution):
    """A root that SciPy found. Its value is SciPy's own, and its derivatives are those of the exact
    root beside it."""

    def __init__(self, finder: Finder, result: Any, parameters: Values) -> None:
        root = np.asarray(root_in(result))
        super().__init__(finder.function.at(root, parameters))
        self.converged = np.array(has_converged(result), bool)[()]
        self._finder, self._parameters = finder, parameters

    @cached_property
    def linearised(self) -> Point:
        with np.errstate(all="ignore"):
            step = -self.point.factor.solve(self.point.residual)
        if not largest(step) <= _POLISH.rtol * largest(self.u):
            self.point = self._polished(step)
        self.point.check_simple()
        return self.point

    def _polished(self, step: Value) -> Point:
        system, finder = self.point.system, self._finder
        at = partial(Point, system, parameters=self._parameters)
        size = max(map(largest, (self.u, *finder.starts(self._parameters))))
        slack = _NEGLIGIBLE * size or _NEGLIGIBLE**2
        with suppress(NotConvergedError):
            point = at(_POLISH.solve(at, system.factor, self.u))
            # From a pole, a jump or a failed search, Newton's method goes to some other root.
            is_near = largest(point.u - self.u - step) <= largest(step) / 2 + slack
            is_sure = np.all(self.converged) and point.keeps_branches()
            if is_near and (is_sure or largest(step) <= slack):
                return point
        if np.all(self.converged) and largest(step) <= _NOISE * largest(self.u):
            return self.point
        raise SolveError(
            f"The result of {finder.method.__name__} has no derivative: it is not at a simple "
            f"root. The search may have failed, or ended on a pole, a jump or a double root. Give "
            f"it another guess or bracket, more iterations or a tighter tolerance."
        )
