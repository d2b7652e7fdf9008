"""`grad`, `value_and_grad`, `jacobian` and `hessian`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
from pyadjoint.reduced_functional import AbstractReducedFunctional

from tapekit import trees
from tapekit.arrays import origins
from tapekit.console import printable
from tapekit.errors import InputError, UnsupportedError
from tapekit.named import unnamed
from tapekit.pickling import versions
from tapekit.tape.functional import ReducedFunctional
from tapekit.transforms.functionals import can_be_cut
from tapekit.transforms.subjects import Subject, subject_of
from tapekit.transforms.visiting import visited

Argnums = int | Sequence[int]


@dataclass(frozen=True, eq=False)
class Transform:
    """It holds no state, so threads may share it, and it pickles if its function does."""

    fun: Callable[..., Any]
    argnums: Argnums = 0
    has_aux: bool = False
    name: ClassVar[str]

    def __post_init__(self) -> None:
        if not callable(self.fun):
            raise InputError(
                f"{self.name} takes a function or a functional, and got a "
                f"{type(self.fun).__name__}. For a taped value, use compute_gradient."
            )
        numbers = self.argnums if isinstance(self.argnums, tuple | list) else [self.argnums]
        if not numbers or not all(isinstance(k, int | np.integer) for k in numbers):
            raise InputError(
                f"argnums must be an integer or a tuple of them, not {self.argnums!r}."
            )

    @property
    def __name__(self) -> str:
        return f"{self.name}({getattr(self.fun, '__name__', type(self.fun).__name__)})"

    def __repr__(self) -> str:
        return printable(f"<{self.__name__}>")

    def __reduce__(self) -> tuple[Any, ...]:
        return versions.blank, (versions.Stamp(), type(self)), self.__dict__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.fun, AbstractReducedFunctional):
            if self.has_aux or kwargs:
                raise InputError("A functional takes its controls by position, and has no aux.")
            if not can_be_cut(unnamed(self.fun)[0]):
                if len(args) != 1 or self.argnums != 0:
                    raise InputError("This functional takes one argument: what its call takes.")
                return visited(self.fun, args[0], self._by_methods, f"{self.name}()")
        subject = subject_of(self.fun, args, kwargs, self.argnums, self.has_aux)
        result = subject.during(partial(self._of, subject))
        if subject.is_recorded or not origins.of(subject.given):
            return result
        # Off the tape, a result remembers the taped arguments, as any operation's does.
        leaves, structure = trees.flatten(result)
        return structure.rebuild([origins.inherit(x, [x, *subject.given]) for x in leaves], False)

    def _of(self, subject: Subject) -> Any:
        result = self._derivative(subject)
        return (result, subject.aux()) if self.has_aux else result

    def _derivative(self, subject: Subject) -> Any:
        raise NotImplementedError

    def _by_methods(self, value: Any) -> Any:
        """The result from a functional's own methods, at its point, where it has this `value`."""
        raise UnsupportedError(
            f"{self.name} takes a tapekit.ReducedFunctional of numbers and arrays. Call this one "
            f"at the point, and use its own methods, such as hessian() or hessian_operator()."
        )

    def _own_gradient(self, value: Any) -> Any:
        if not isinstance(value, float):
            raise InputError(f"{self.name} needs a functional that gives one real number.")
        return cast(Any, self.fun).derivative()

    def _gradient(self, subject: Subject) -> Any:
        if not subject.is_scalar:
            raise InputError(
                f"{self.name} needs a function that gives one real number, and this one gives "
                f"{subject.described}. Sum it, or use tapekit.jacobian. If only the first of two "
                f"results is meant, pass has_aux=True."
            )
        return subject.by_input(iter(subject.gradient()))

    def _table(self, subject: Subject, order: int) -> Any:
        blocks = iter(subject.blocks(order))
        return subject.by_output(_nested(subject, blocks, order))


def _nested(subject: Subject, blocks: Iterator[Any], depth: int) -> Iterator[Any]:
    """The blocks in trees of the inputs' structure, nested `depth` times."""
    while True:
        yield subject.by_input(_nested(subject, blocks, depth - 1)) if depth else next(blocks)


class Grad(Transform):
    name = "grad"
    _derivative, _by_methods = Transform._gradient, Transform._own_gradient


class ValueAndGrad(Transform):
    name = "value_and_grad"

    def _of(self, subject: Subject) -> Any:
        (value, *_), gradient = subject.values(), self._gradient(subject)
        return ((value, subject.aux()) if self.has_aux else value), gradient

    def _by_methods(self, value: Any) -> Any:
        return value, self._own_gradient(value)


class Jacobian(Transform):
    name = "jacobian"

    def _derivative(self, subject: Subject) -> Any:
        return self._table(subject, 1)

    def _by_methods(self, value: Any) -> Any:
        is_own = isinstance(self.fun, ReducedFunctional)
        return cast(Any, self.fun).jacobian() if is_own else super()._by_methods(value)


class Hessian(Transform):
    name = "hessian"

    def _derivative(self, subject: Subject) -> Any:
        return self._table(subject, 2)


def grad(fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Grad:
    """The gradient of a function with one real result, as a function of the same arguments.

    A Python function is recorded at each call. A functional keeps its point. While recording, the
    result is taped if an argument is, or anything that `fun` closes over.

    Args:
        fun: A Python function of taped code, or a functional.
        argnums: The position of the argument to differentiate by, or a tuple of positions. Each may
            be a number, an array, or a dict, list, tuple, named tuple or dataclass of those.
        has_aux: Whether `fun` returns a pair, whose second part is only passed on.

    Returns:
        A function that gives the gradient, with the structure of that argument, or a tuple of them.
        With `has_aux` it gives `(gradient, aux)`.

    >>> import tapekit as tk
    >>> tk.grad(lambda x: x**3)(2.0), tk.grad(tk.grad(lambda x: x**3))(2.0)
    (12.0, 12.0)
    >>> tk.grad(lambda p: p["a"] * p["b"])({"a": 2.0, "b": 3.0})
    {'a': 3.0, 'b': 2.0}
    """
    return Grad(fun, argnums, has_aux)


def value_and_grad(
    fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> ValueAndGrad:
    """`fun` and its `grad` from one run, as `scipy.optimize.minimize(..., jac=True)` takes them.

    Args:
        fun, argnums, has_aux: As for `grad`.

    Returns:
        A function that gives `(value, gradient)`, or with `has_aux` `((value, aux), gradient)`.

    >>> import tapekit as tk
    >>> tk.value_and_grad(lambda x: x**3)(2.0)
    (8.0, 12.0)
    """
    return ValueAndGrad(fun, argnums, has_aux)


def jacobian(fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Jacobian:
    """The derivative of each entry of the results by each entry of an argument.

    Args:
        fun, argnums, has_aux: As for `grad`. The results of `fun` may be arrays, in any structure.

    Returns:
        A function that gives an array of shape `result.shape + argument.shape`. Structures nest,
        with that of the results outside.

    >>> import numpy as np
    >>> import tapekit as tk
    >>> tk.jacobian(lambda x: x**2)(np.array([1.0, 3.0])).tolist()
    [[2.0, 0.0], [0.0, 6.0]]
    """
    return Jacobian(fun, argnums, has_aux)


def hessian(fun: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Hessian:
    """The `jacobian` of the `jacobian`, from sweeps that take many directions at once.

    Args:
        fun, argnums, has_aux: As for `jacobian`.

    Returns:
        A function that gives an array of shape `result.shape + argument.shape + argument.shape`.

    >>> import numpy as np
    >>> import tapekit as tk
    >>> tk.hessian(lambda x: x[0] ** 2 * x[1])(np.array([1.0, 3.0])).tolist()
    [[6.0, 2.0], [2.0, 0.0]]
    """
    return Hessian(fun, argnums, has_aux)
