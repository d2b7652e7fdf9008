"""Tracks what is computed off the tape, so that a functional can tell when it has lost a path.

An `Origin` lists the values that an array was computed from. It is kept on the array's root, or on
its variable once it has one. A result that would be an ndarray, but was computed from a taped
value, is a constant `Array` with an origin. It converts to an ndarray freely.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from functools import cache, wraps
from inspect import isfunction
from typing import Any, TypeVar, cast

import numpy as np
from pyadjoint import OverloadedType, get_working_tape

from tapekit.arrays import callers, nests, views
from tapekit.arrays.array import Array, is_live, is_taped, root_of, wrap
from tapekit.context import THREAD, Pause
from tapekit.graph.origins import CONVERTED, Origin
from tapekit.ops.indexing import Slice
from tapekit.tape import results
from tapekit.tape.variables import variable_of
from tapekit.tape.working import recorder_of

F = TypeVar("F", bound=Callable[..., Any])

_DENSE = {float, np.float64, np.complex128, np.ndarray}
_PLAIN = {int, float, np.float64, np.ndarray}
_OPERATORS = "add", "sub", "mul", "matmul", "truediv", "pow"
_SPECIAL = {f"__{r}{name}__" for r in ("", "r") for name in _OPERATORS}
_SPECIAL |= {"__neg__", "__abs__", "__getitem__"}


def of(value: Any) -> list[Origin]:
    """The origins of any value, or of those in a list. A plain one has none."""
    if isinstance(value, Array):
        root = value if value._root is None else value._root
        if not root._taped:
            origin = root._origin
            return [] if origin is None or not _has_marks(origin, value) else [origin]
        if root._variable is None and root._origin is None:
            root._origin = Origin(root)
        if root is value and root._variable is None:
            return [root._origin]
        found = [getattr(root._variable, "origin", root._origin)]
        if root is not value and getattr(value._variable, "owner", None):
            found.append(value._variable.origin)  # The view may be a control.
        return [origin for origin in found if origin is not None]
    if type(value) in _PLAIN:
        return []
    if isinstance(value, list | tuple):
        is_plain = set(map(type, value)) <= _PLAIN
        return [] if is_plain else [origin for item in value for origin in of(item)]
    if isinstance(value, OverloadedType):
        return [origin] if (origin := getattr(variable_of(value), "origin", None)) else []
    origin = getattr(value, "_origin", None) if nests.is_scipy_sparse(value) else None
    return [] if origin is None else [origin]


def _has_marks(origin: Origin, array: Array) -> bool:
    """Whether the array has any of the entries that the origin is about."""
    if origin.entries is None:
        return True
    is_root = array._root is None
    return bool(
        (origin.entries if is_root else origin.entries.flat[views.root_positions(array)]).any()
    )


def is_tracking() -> bool:
    """Whether origins are tracked now. Inside `stop_annotating` and sweeps, a constant is meant."""
    context = THREAD.context
    if context._annotation_enabled is False:
        return not context.running and context.mode.pause in (Pause.NONE, Pause.OPEN)
    return True


def inherit(result: Any, operands: Iterable[Any]) -> Any:
    """`result`, which is on no tape, with the origins of its `operands`."""
    parents = []
    for operand in operands:
        parents += of(operand)
    if parents and is_tracking():
        return marked(result, [origin.pruned() for origin in parents])
    return result


def depends_on_taped(value: Any) -> bool:
    """Whether it is a taped array, or a constant that was computed from one off the tape.

    Code that takes a shortcut for constants asks this, since their plain data have no origin.
    """
    return is_taped(value) or (bool(of(value)) and is_tracking())


def as_taped(value: Any) -> Any:
    """`value`, or a taped copy if it is a constant `Array` with an origin."""
    if not isinstance(value, Array) or is_taped(value) or not depends_on_taped(value):
        return value
    return inherit(wrap(np.array(value._current(), np.result_type(value.dtype, float))), [value])


def added_to(result: Any, sources: Iterable[Any]) -> Any:
    """`inherit` for a result that may be on a tape. It then reads a zero with those origins."""
    zero = inherit(np.float64(0), sources)
    return result + zero if isinstance(zero, Array) else result


def marked(result: Any, parents: list[Origin], result_of: str = "") -> Any:
    """`result` with an origin of these `parents`. A plain array of floats becomes a constant.

    Integers and masks stay as they are, since they have no derivative to lose. `result_of` names
    the call of tapekit's that gave the result, for errors.
    """
    if type(result) is not Array:
        if type(result) is list or isinstance(result, tuple):
            parts = [marked(part, parents, result_of) for part in result]
            return nests.rebuilt(result, parts)
        if nests.is_scipy_sparse(result):
            result = _following(result)
        elif isinstance(result, dict):  # SciPy's bunches of results
            result.update({key: marked(part, parents, result_of) for key, part in result.items()})
            return result
        elif type(result) in _DENSE and (data := np.asarray(result)).dtype.kind in "fc":
            result = wrap(data, taped=False)
        elif not isinstance(result, OverloadedType):
            return result
    elif result._root is not None:
        return result
    origin, context = Origin(result, parents), THREAD.context
    origin.result_of = result_of or origin.result_of
    if context.mode.pause is Pause.OPEN and not context._annotation_enabled:
        origin.meant_for = (tape := get_working_tape()) and recorder_of(tape).home.wiring
    result._origin = origin
    return result


def _following(matrix: Any) -> Any:
    """Changes the class of a SciPy matrix to a subclass whose methods pass its origin on."""
    if not hasattr(matrix, "_origin"):
        kind: Any = type(matrix)
        matrix.__class__ = _class_for(kind)
    return matrix


def _inheriting(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        is_ours = callers.is_in(sys._getframe(1), ("scipy.sparse._", "tapekit."))
        is_kept = result is self or is_live(result) or (is_ours and method.__name__ != "transpose")
        return result if is_kept else inherit(result, (self, *args))

    return call


@cache
def _class_for(original: Any) -> type:
    namespace: dict[str, Any] = {
        name: _inheriting(method)
        for name in dir(original)
        if (name in _SPECIAL or not name.startswith("_"))
        and isfunction(method := getattr(original, name, None))
    }

    def reduce(self: Any, protocol: int) -> Any:
        state = {name: value for name, value in vars(self).items() if name != "_origin"}
        return object.__new__, (original,), state

    namespace.update(_origin=None, __module__=original.__module__, __slots__=())
    if not issubclass(original, dict):
        namespace["__reduce_ex__"] = reduce
    return type(original)(original.__name__, (original,), namespace)  # type: ignore[no-any-return]


def of_entry(constant: Array, key: Any) -> Any:
    """`constant[key]`, a number, with an origin if that entry has one."""
    entry, origin = constant._current()[key], root_of(constant)._origin
    if origin is None:
        return entry
    if origin.entries is not None and not origin.entries.flat[views.root_positions(constant)[key]]:
        return entry
    return inherit(entry, (constant,))


def note_write(target: Array, sources: Iterable[Any], index: Any) -> None:
    """Before `sources` are written at `index`, off the tape."""
    root = root_of(target)
    new = [origin.pruned() for x in sources for origin in of(x)] if is_tracking() else []
    old = [origin.pruned() for origin in of(root)]
    root._origin = root._origin if old else None
    if not (new or old):
        return
    entries = old[0].entries if old else None
    if entries is None:
        entries = np.full(root.shape, bool(old))
    elif old[0] is not root._origin:
        entries = entries.copy()
    if target is root:
        entries[index] = bool(new)
    elif index is ... and target._parent is root and type(target._view) is Slice:
        entries[target._view.index] = bool(new)
    else:
        np.put(entries, views.root_positions(target)[index], bool(new))
    marked(root, [*new, *old])._origin.entries = entries


def note_conversion(value: Any) -> None:
    """`value` is about to become plain. A call that is `passing_on` collects its origins."""
    if (converted := CONVERTED.get()) is not None and (found := of(value)):
        converted.parents += tuple(found)
        converted.parents = tuple(dict.fromkeys(converted.pruned().parents))


def passing_on(function: F) -> F:
    """Decorates `function`: a result that is not recorded gets the origins of the arguments, and of
    all else that the call has made plain."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        token = CONVERTED.set(converted := Origin(None))
        try:
            note_conversion([*args, *kwargs.values()])
            result = function(*args, **kwargs)
        finally:
            CONVERTED.reset(token)
        if not converted.parents or not is_tracking() or is_live(result):
            return result
        return marked(result, [*converted.parents, *of(result)])

    return cast(F, call)


results.Origins.of, results.Origins.marked = of, marked
