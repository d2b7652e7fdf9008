"""Results that tapekit itself gives while a tape is recording, such as a gradient.

One that depends on a taped value and cannot be recorded is marked, and a functional that reads it
raises. Looking at one does no harm.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any

from pyadjoint import annotate_tape, get_working_tape

from tapekit.errors import UnsupportedError
from tapekit.graph.origins import Ancestry, Origin, Recorded
from tapekit.tape.path import Path


class Origins:
    """Hooks that `arrays.origins` fills in, since it knows which values can hold an origin."""

    of: Callable[[Any], list[Origin]]
    marked: Callable[[Any, list[Origin], str], Any]


class Recording:
    """Hooks that `transforms.methods` fills in, since it knows how to record a functional."""

    of: Callable[[Any, str, Any, Any, Any], Any]
    callers: Callable[[Any], Container[Any]]
    snapshot: Callable[[Any], Any]
    """A taped array as it is now, which later writes do not reach. None for any other value."""


def of_point(functional: Any) -> list[Origin]:
    """The taped values that the results of a functional at its point depend on."""
    path: Path | None = getattr(functional, "_path", None)
    if path is None:
        return [o for part in getattr(functional, "_parts", ()) for o in of_point(part)]
    set_from = path.store.set_from
    given = frozenset(set_from)
    own = path.store.planned((Origin, path.outputs, given), lambda: _of_path(path, given))
    return [*own, *(origin for origins in set_from.values() for origin in origins)]


def _of_path(path: Path, given: frozenset[int]) -> list[Origin]:
    wiring, outputs = path.store.graph.wiring, path.outputs or ()
    read = wiring.read_by(wiring.upstream(outputs, given)).union(outputs) - given
    # The argument of a captured function is no leaf, and has no node either.
    is_taped = any(wiring.producer[s] < 0 and path.store.graph.variables[s] for s in read)
    return [Origin(None, recorded=Recorded(wiring, outputs, given))] if is_taped else []


def handed_out(result: Any, name: str, point: Iterable[Origin], arguments: Any = ()) -> Any:
    """`result` of the call `name`, marked as depending on a `point` and on `arguments`."""
    if not annotate_tape() or not (parents := [*point, *Origins.of(arguments)]):
        return result
    for parent in parents:
        parent.pruned()
    refuse_capture(name, parents)
    return Origins.marked(result, parents, name)


def refuse_capture(name: str, parents: Iterable[Origin]) -> None:
    """Raise inside a function that is recorded once, which would take the result for a constant."""
    if hasattr(get_working_tape(), "tape_for"):
        ancestry = Ancestry(None)
        for origin in (found for parent in parents for found in ancestry.add(parent)):
            if origin.recorded is not None and origin.recorded.wiring.refusal:
                raise UnsupportedError(
                    f"{name} is not recorded, and here it depends on the argument of a function "
                    f"that is recorded once, such as a residual. Write that part as taped code, "
                    f"with tapekit.grad for a derivative, or as a tapekit.primitive."
                )
