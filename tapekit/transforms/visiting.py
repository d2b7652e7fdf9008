"""Takes a functional that cannot be cut, such as one of a client's, to another point and back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from threading import RLock
from typing import Any

from pyadjoint import stop_annotating

from tapekit.ops.foreign_values import detached
from tapekit.sweeps.turns import Use, in_turn
from tapekit.tape import results
from tapekit.tape.functional import ReducedFunctional

_OTHERS = RLock()
"""The lock for functionals that have none of their own."""


def visited(functional: Any, values: Any, work: Callable[[Any], Any], name: str) -> Any:
    """`work(functional(values))`, after which the point is the old one. It is not recorded."""
    if isinstance(functional, ReducedFunctional):
        store = functional._path.store
        result = in_turn(store, Use.OTHER, _own_visit, functional, values, work)
    else:
        with _OTHERS, stop_annotating():
            before = [detached(control.tape_value()) for control in functional.controls]
            result = _visit(functional, values, work, partial(functional, before))
    return results.handed_out(result, name, results.of_point(functional), [values])


def _own_visit(functional: ReducedFunctional, values: Any, work: Callable[[Any], Any]) -> Any:
    store, before = functional._path.store, list(map(detached, functional._point()))
    weights, set_from = functional._last_weights, dict(store.set_from)
    turns = store.turns.mover, set(store.turns.overtaken)
    try:
        back = partial(functional._set, functional.controls.delist(before))
        return _visit(functional, values, work, back)
    finally:
        functional._last_weights, store.set_from = weights, set_from
        store.turns.mover, store.turns.overtaken = turns


def _visit(
    functional: Any, values: Any, work: Callable[[Any], Any], back: Callable[[], Any]
) -> Any:
    try:
        return work(functional(values))
    finally:
        back()
