"""A functional whose controls are the leaves of a dict, a dataclass or another tree."""

from __future__ import annotations

from functools import wraps
from operator import attrgetter
from typing import Any, Self

from tapekit.errors import InputError
from tapekit.tape import taylor
from tapekit.tape.functional import ReducedFunctional
from tapekit.trees import Structure


def _of_flat(name: str) -> Any:
    return property(attrgetter(f"_flat.{name}"), doc=getattr(ReducedFunctional, name).__doc__)


class NamedFunctional(ReducedFunctional):
    """Takes and gives trees, and hands all work to a functional of their leaves."""

    _flat: ReducedFunctional
    _structure: Structure

    def __init__(self, flat: ReducedFunctional, structure: Structure) -> None:
        self.__dict__.update(_flat=flat, _structure=structure)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_flat"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._flat, name, value)

    def __call__(self, values: Any) -> Any:
        return self._flat(self._structure.leaves_of(values))

    def derivative(self, adj_input: Any = 1.0, apply_riesz: bool = False) -> Any:
        return self._tree(self._flat.derivative(adj_input, apply_riesz))

    def tlm(self, m_dot: Any) -> Any:
        return self._flat.tlm(self._along(m_dot))

    def hessian(
        self,
        m_dot: Any,
        hessian_input: Any = None,
        evaluate_tlm: bool = True,
        apply_riesz: bool = False,
        *,
        adj_input: Any = None,
    ) -> Any:
        arguments = self._along(m_dot), hessian_input, evaluate_tlm, apply_riesz
        return self._tree(self._flat.hessian(*arguments, adj_input=adj_input))

    def jacobian(self, sparse: bool = False) -> Any:
        blocks = self._flat.jacobian(sparse)
        has_several = isinstance(self._flat.functional, list | tuple)
        return list(map(self._tree, blocks)) if has_several else self._tree(blocks)

    def compile(self) -> Self:
        self._flat.compile()
        return self

    jacobian_operator, hessian_operator = map(_of_flat, ("jacobian_operator", "hessian_operator"))
    visualise, summary, profile, check = map(_of_flat, ("visualise", "summary", "profile", "check"))

    def _along(self, direction: Any) -> Any:
        if direction is None:
            return None
        return self._structure.leaves_of(direction, "direction", is_point=False)

    def _tree(self, derivatives: Any) -> Any:
        return self._structure.rebuild(derivatives, is_point=False)


def unnamed(functional: Any) -> tuple[Any, Structure | None]:
    """The functional of the leaves, and their structure. That is None for any other functional."""
    if isinstance(functional, NamedFunctional):
        return functional._flat, functional._structure
    return functional, None


def refuse_names(functional: Any, taker: str) -> None:
    if isinstance(functional, NamedFunctional):
        raise InputError(
            f"{taker} takes no functional of named parameters. Trace a function with an argument "
            f"for each of {', '.join(functional._structure.paths)}, and pass them as a list."
        )


@wraps(taylor.taylor_test, assigned=["__doc__"])
def taylor_test(J: Any, m: Any, h: Any, dJdm: Any = None, Hm: Any = 0) -> float:
    if isinstance(J, NamedFunctional):
        J, m, h = J._flat, J._structure.leaves_of(m), J._along(h)
    return taylor.taylor_test(J, m, h, dJdm, Hm)
