"""What happens around each call of a functional."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from pyadjoint import annotate_tape

from tapekit.errors import BranchError
from tapekit.sweeps.turns import Use, in_turn
from tapekit.tape import results
from tapekit.tape.variables import SPARED

F = TypeVar("F", bound=Callable[..., Any])

_LATE = (
    "That test comes after the last output, as does an `if` without `else` that ends a model. If "
    "it does not steer the model, make the functional before it, or test `.value`."
)


def alone(use: Use = Use.OTHER, name: str = "") -> Callable[[F], F]:
    """Decorates a method that runs under its tape's lock, with recording off, safe from Ctrl-C.

    With a `name`, it is also `giving(name)`.
    """

    def decorate(method: F) -> F:
        @wraps(method)
        def call(self: Any, *arguments: Any, **options: Any) -> Any:
            try:
                return in_turn(self._path.store, use, method, self, *arguments, **options)
            except BranchError as error:
                _explain(error, self._path)
                raise

        return giving(name)(cast(F, call)) if name else cast(F, call)

    return decorate


def giving(name: str) -> Callable[[F], F]:
    """Decorates a method whose result depends on the point, and may be used in a recording.

    While a tape records, the result is recorded there, or else marked as a result of `name`.
    """

    def decorate(method: F) -> F:
        @wraps(method)
        def call(self: Any, *arguments: Any, **options: Any) -> Any:
            if not annotate_tape():
                return method(self, *arguments, **options)
            given = [*arguments, *options.values()]
            is_taped_call = method.__name__ == "__call__" and results.Origins.of(given)
            token = SPARED.set(results.Recording.callers(self) if is_taped_call else ())
            try:
                result = method(self, *arguments, **options)
            finally:
                SPARED.reset(token)
            taped = results.Recording.of(self, method.__name__, result, arguments, options)
            if taped is not None:
                return taped
            return results.handed_out(result, name, results.of_point(self), given)

        return cast(F, call)

    return decorate


def _explain(error: BranchError, path: Any) -> None:
    guard, wiring = cast(Any, error.guard), path.store.graph.wiring
    if guard is not None and guard.home.wiring is wiring:
        if guard.slot > max(path.outputs):
            error.args = (f"{error.args[0]}\n{_LATE}",)
        error.guard = None
