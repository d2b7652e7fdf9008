"""Gives functionals their methods for `pickle` and `copy`."""

from __future__ import annotations

from copy import deepcopy
from functools import cache, partial
from typing import Any

from pyadjoint import AdjFloat, Control, stop_annotating

from tapekit.errors import PicklingError
from tapekit.ir.collector import building
from tapekit.named import NamedFunctional
from tapekit.pickling import cuts, objects, traces, users, versions
from tapekit.pickling.points import SavedFunctional
from tapekit.pickling.recordings import IN_EACH_WORKER
from tapekit.sweeps.store import Store
from tapekit.tape.functional import OPTIONS, ReducedFunctional
from tapekit.tape.tape import Tape
from tapekit.tracing import _Traced

State = tuple[bytes, list[Any], dict[str, Any]]
"""The bytes and the user's objects from `objects.dumps`, and the attributes that are the user's."""

_REMEDY = (
    "Define the functions and classes in it at the top level of a module, or use joblib or Dask, "
    "which send lambdas too."
)


def reduce(functional: ReducedFunctional) -> tuple[Any, ...]:
    """`__reduce__`. The state comes after the instance, as a callback may refer to that."""
    return versions.blank, (versions.Stamp(), type(functional)), _state(functional, None)


def deep_copy(functional: ReducedFunctional, memo: dict[int, Any]) -> ReducedFunctional:
    copy = memo[id(functional)] = object.__new__(type(functional))
    with stop_annotating():
        restore(copy, deepcopy(_state(functional, memo), memo))
    return copy


@building
def restore(functional: Any, state: State) -> None:
    data, outside, attributes = state
    if isinstance(functional, NamedFunctional):
        functional.__dict__.update(attributes)
        return
    with stop_annotating():
        tape = Tape()
        saved, ours = objects.loads(data, outside, tape._recorder.store)
        fresh = saved.functional(tape)
    vars(functional).update(vars(fresh) | attributes)
    functional._recorder.functionals.add(functional)
    for name, value in ours.items():
        setattr(functional, name, value)
    if isinstance(functional, _Traced):
        functional._given = functional.controls.delist(list(functional.controls))


@building
def _state(functional: ReducedFunctional, memo: dict[int, Any] | None) -> State:
    if isinstance(functional, NamedFunctional):
        return b"", [], functional.__dict__
    with functional._path.store.turns.lock, stop_annotating():
        attributes = _attributes(functional)
        ours = {name: getattr(functional, name) for name in ("_last_weights", "_last_direction")}
        if isinstance(functional, _Traced):
            del attributes["_given"], attributes["_function"]
            attributes.pop("_read", None)
            closes_over = traces.closes_over_the_point(functional._path)
            function = traces.function_for_a_copy(functional._retracer(), closes_over, memo)
            ours.update(_function=function, _sample=attributes.pop("_sample"))
        saved, store = SavedFunctional.of(functional), functional._path.store
        try:
            data, outside = objects.dumps((saved, ours), store, partial(cuts.reduce, memo))
        except Exception:
            _blame_a_block(store, saved, memo)
            raise
        if memo is None and outside and users.failure_of(outside):
            _blame_a_block(store, saved, memo)
        for name, value in attributes.items() if memo is None else ():
            if error := users.failure_of(value):
                raise _refusal(name, error, _REMEDY) from error
    return data, outside, attributes


def _attributes(functional: ReducedFunctional) -> dict[str, Any]:
    """Its options, and what a subclass or the user has added."""
    attributes = objects.without_caches(type(functional), functional.__dict__)
    return {name: value for name, value in attributes.items() if name not in _made_anew()}


@cache
def _made_anew() -> set[str]:
    x = AdjFloat(0.0)
    return vars(ReducedFunctional(x, Control(x), tape=Tape())).keys() - {*OPTIONS, "_prune_replay"}


def _blame_a_block(store: Store, saved: SavedFunctional, memo: dict[int, Any] | None) -> None:
    """Raise for the first operation that does not pickle."""
    ops = set(saved.recording.graph.ops)
    for node, op in enumerate(store.graph.ops):
        if op in ops:
            ops.remove(op)
            try:
                outside = objects.dumps(op, store, partial(cuts.reduce, memo))[1]
            except PicklingError:
                raise  # It names a block inside this one.
            except Exception as error:
                remedy = f"{IN_EACH_WORKER.capitalize()}."
                raise _refusal(store.graph.describe(node), error, remedy) from error
            if memo is None and (failure := users.failure_of(outside)):
                raise _refusal(store.graph.describe(node), failure, _REMEDY) from failure


def _refusal(culprit: str, error: Exception, remedy: str) -> PicklingError:
    return PicklingError(
        f"This functional cannot be pickled, because of its {culprit}: {error}. {remedy}"
    )
