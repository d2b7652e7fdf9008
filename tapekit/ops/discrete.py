"""Operations that a replay runs and a derivative does not cross."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from tapekit.errors import BranchError
from tapekit.ir.op import Op
from tapekit.ir.types import Value
from tapekit.ops.base import Discrete


class StopGradient(Discrete):
    name = "stop_gradient"
    guesses, can_fail = (0,), False

    def apply(self, *xs: Value) -> Value:
        return xs[0]


class Query(Discrete):
    """A piecewise constant function of fixed output shape, such as `argmax` or `any`."""

    can_fail = False

    def __init__(self, function: Callable[..., Any], name: str | None = None, **options: Any):
        self.function, self.options = function, options
        self.name = name or function.__name__

    def apply(self, *xs: Value) -> Value:
        return np.asarray(self.function(*xs, **self.options))[()]


class Guard(Discrete):
    """Checks that a value which steered the program is still the recorded one, its 2nd operand."""

    name = "guard"
    is_guard = True

    def __init__(self, use: str, remedy: str = "") -> None:
        self.use, self.remedy = use, remedy

    def apply(self, *xs: Value) -> Value:
        now, recorded = xs
        if np.any(now != recorded):
            change = "has changed" if np.ndim(now) else f"was {recorded} and is now {now}"
            remedy = self.remedy or (
                "Use np.where, which chooses again on each replay, or tapekit.trace, which "
                "records again."
            )
            raise BranchError(
                f"At this point the program would take another path than the recorded one: "
                f"{self.use} {change}. {remedy}"
            )
        return np.True_


class Failure(Discrete):
    """Checks that an operation still raises, since the program caught its error and went on."""

    name = "guard"
    is_guard = True
    is_void = False
    """Set if the error turns out not to have steered the program."""

    def __init__(self, op: Op, error: Exception) -> None:
        self.op, self.kind, self.errstate = op, type(error), np.geterr()

    def apply(self, *xs: Value) -> Value:
        if self.is_void:
            return np.True_
        strict = issubclass(self.kind, Warning)
        try:
            with (
                np.errstate(**self.errstate),
                warnings.catch_warnings(action="error") if strict else nullcontext(),
            ):
                self.op.apply(np.array(xs[0]) if self.op.in_place else xs[0], *xs[1:])
        except self.kind:
            return np.True_
        raise BranchError(
            f"At this point the program would take another path than the recorded one: it caught "
            f"a {self.kind.__name__} from {self.op.name}, which now succeeds. Use tapekit.trace, "
            f"which records again."
        )


def strictness() -> Any:
    """NumPy's error state, in which a warning that is filtered to an error counts as raising."""
    state: Any = np.geterr()
    for action, message, category, module, _ in warnings.filters:
        if message is module is None and issubclass(RuntimeWarning, category):
            if action == "error":
                return {kind: "raise" if mode == "warn" else mode for kind, mode in state.items()}
            break
    return state


class Success(Discrete):
    """Checks that an operation still passes the `np.errstate` under which the program ran it."""

    name = "guard"
    is_guard = True

    def __init__(self, op: Op) -> None:
        self.op, self.errstate = op, strictness()

    def apply(self, *xs: Value) -> Value:
        try:
            with np.errstate(**self.errstate):
                self.op.apply(*xs)
        except FloatingPointError as error:
            raise BranchError(
                f"At this point the program would meet a floating-point error, which it may catch: "
                f"{error}. Use tapekit.trace, which records again."
            ) from None
        return np.True_


STOP_GRADIENT = StopGradient()
BRANCH = Guard("the condition of a branch")
INTEGER = Guard("an integer that Python read")
MASK = Guard("a mask that sets the shape of a result")
