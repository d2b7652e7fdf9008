"""Wraps the few methods of UFL and Firedrake whose effect the clients' blocks leave no trace of."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from pyadjoint import AdjFloat, annotate_tape, get_working_tape

from tapekit.context import THREAD
from tapekit.graph.calls import current_source
from tapekit.graph.place import file_and_line
from tapekit.sweeps.clients.notes import Hidden, noted
from tapekit.sweeps.clients.reads import BY_MASK, NUMBER, TapedLiteral, taped_in

Method = Callable[..., Any]


def watch() -> None:
    """Wrap what has been imported so far."""
    if literal := getattr(sys.modules.get("ufl.constantvalue"), "FloatValue", None):
        _watch_literals(literal)
        if hasattr(firedrake := sys.modules.get("firedrake"), "DirichletBC"):
            _watch_firedrake(firedrake)


@cache
def _watch_literals(kind: Any) -> None:
    make, initialise = kind.__new__, kind.__init__

    def is_taped(value: Any) -> bool:
        return type(value) in (AdjFloat, TapedLiteral) and not THREAD.context.running

    def new(cls: Any, value: Any) -> Any:
        return make(cls, 1.0 if is_taped(value) else value)

    def init(self: Any, value: Any) -> None:
        initialise(self, value)
        if is_taped(value):
            is_new = type(value) is AdjFloat
            self._value = TapedLiteral(value, value.block_variable) if is_new else value

    kind.__new__, kind.__init__ = staticmethod(new), init


@cache
def _watch_firedrake(firedrake: Any) -> None:
    function, condition = firedrake.Function, firedrake.DirichletBC
    function.__init__ = _noting_numbers(function.__init__)
    function.assign = _noting_subsets(function.assign)
    firedrake.Cofunction.assign = _noting_subsets(firedrake.Cofunction.assign)
    for name in "assign", "interpolate", "project":
        setattr(function, name, _saving_first(getattr(function, name)))
    if riesz_map := getattr(firedrake, "RieszMap", None):
        riesz_map.__call__ = _noting_copies(riesz_map.__call__)
    condition.apply = _noting_conditions(condition.apply)
    for name in "add", "sub", "mul", "truediv":
        in_place = getattr(function, f"__i{name}__")
        setattr(function, f"__i{name}__", _as_assignment(in_place, getattr(operator, name)))


def _is_recorded(options: dict[str, Any]) -> bool:
    return bool(annotate_tape(dict(options))) and hasattr(get_working_tape(), "_recorder")


def _here() -> str:
    return "{}:{}".format(*file_and_line(current_source()))


def _as_assignment(in_place: Method, operation: Method) -> Method:
    """Firedrake records `u += v` afterwards, and so may save the new `u` as the old one."""

    @wraps(in_place)
    def wrapper(self: Any, other: Any, **options: Any) -> Any:
        if _is_recorded(options):
            return self.assign(operation(self, other), **options)
        return in_place(self, other, **options)

    return wrapper


def _saving_first(write: Method) -> Method:
    """Firedrake saves the whole of a part, and what `interpolate` reads, only after the write."""

    @wraps(write)
    def wrapper(self: Any, *given: Any, **options: Any) -> Any:
        if _is_recorded(options):
            own, *wholes = (function.block_variable for function in _with_parents(self))
            is_read = write.__name__ == "interpolate" and own in taped_in(given)
            for variable in [own, *wholes] if is_read else wholes:
                variable.save_output(overwrite=False)
        return write(self, *given, **options)

    return wrapper


def _noting_numbers(initialise: Method) -> Method:
    @wraps(initialise)
    def wrapper(self: Any, *given: Any, **options: Any) -> None:
        initialise(self, *given, **options)
        value: Any = given[1] if len(given) > 1 else options.get("val")
        if type(value) is AdjFloat and _is_recorded(options):
            _note(self, [Hidden(value.block_variable, NUMBER)])

    return wrapper


def _noting_copies(riesz_map: Method) -> Method:
    @wraps(riesz_map)
    def wrapper(self: Any, value: Any) -> Any:
        result = riesz_map(self, value)
        if _is_recorded({}) and isinstance(getattr(self, "_inner_product", None), str):
            text = (
                f'reads an "l2" Riesz representation ({_here()}), which is not recorded. Copy the '
                f"entries with tapekit.from_array(tapekit.array(value), like)."
            )
            _note(result, [Hidden(variable, text) for variable in taped_in(value)])
        return result

    return wrapper


def _note(function: Any, hidden: list[Hidden]) -> None:
    """Whatever reads the function as it is now depends on these too."""
    function._tapekit_variable = function.block_variable  # Its own reference is weak.
    noted(function.block_variable).hidden += hidden


def _noting_subsets(assign: Method) -> Method:
    @wraps(assign)
    def wrapper(self: Any, other: Any, *rest: Any, **options: Any) -> Any:
        subset = rest[0] if rest else options.get("subset")
        if not hasattr(subset, "superset") or not _is_recorded(options):
            return assign(self, other, *rest, **options)
        before = [function.block_variable for function in _with_parents(self)]
        result = assign(self, other, *rest, **options)
        text = f"reads an assignment to a subset ({_here()}), which is recorded for all nodes. "
        for function in _with_parents(self):
            _note(function, [Hidden(v, text + BY_MASK) for v in (*before, self.block_variable)])
        return result

    return wrapper


def _noting_conditions(apply: Method) -> Method:
    @wraps(apply)
    def wrapper(self: Any, r: Any, *rest: Any, **options: Any) -> Any:
        if _is_recorded(options) and hasattr(r, "block_variable"):
            text = f"reads what bc.apply changed ({_here()}), and that is not recorded. {BY_MASK}"
            for function in _with_parents(r):
                variable = function.block_variable
                hidden = [Hidden(value, text) for value in taped_in(self._original_arg)]
                if variable.last_use >= 0:  # Otherwise the tape has yet to take its value.
                    hidden.append(Hidden(variable, text, self))
                _note(function, hidden)
        return apply(self, r, *rest, **options)

    return wrapper


def _with_parents(function: Any) -> list[Any]:
    parents = (p for p in function._ad_outputs or () if hasattr(p, "dat"))
    return [function, *(each for parent in parents for each in _with_parents(parent))]
