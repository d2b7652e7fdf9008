"""What the copy of a traced functional calls, when it has to record again."""

from __future__ import annotations

import pickle
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

from pyadjoint import stop_annotating
from pyadjoint.enlisting import Enlist

from tapekit.arrays import lifting
from tapekit.arrays.recording import data_of
from tapekit.errors import BranchError
from tapekit.pickling import users
from tapekit.pickling.module_state import ModuleState
from tapekit.tape.working import push_tape
from tapekit.tracing import Retracer, are_alike

_UNPICKLED = (
    "its function could not be pickled. Define that at the top level of a module, or choose with "
    "np.where."
)
_CLOSED_OVER = (
    "its function closes over a control, or over an input that had been set. Pass that as an "
    "argument of the function."
)
_DIFFERENT = (
    "{} in this process than in the one that traced it. Set the function's globals in each worker, "
    "as in the pool's initializer, or pass them as controls or with functools.partial."
)


class Missing:
    """Stands for a function that could not be sent, and raises when it is needed."""

    def __init__(self, why: str) -> None:
        self.why = why

    def __call__(self, *arguments: Any) -> Any:
        raise BranchError(
            f"At this point the model takes another path, and this copy of its functional cannot "
            f"record it again: {self.why}"
        )


class Sent:
    """A pickled function, which is loaded at first need.

    In another process it has to read the same globals, and to give the recorded outputs again.
    """

    def __init__(self, data: bytes, retracer: Retracer) -> None:
        self.data, self.state = data, ModuleState(retracer.function, "trace")
        self.point, self.outputs = retracer.sample

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    @cached_property
    def _function(self) -> Any:
        try:
            with stop_annotating():
                function = pickle.loads(self.data)
        except Exception as error:
            return Missing(f"its function cannot be loaded here: {error}.")
        if self.state.is_from_here:
            return function
        is_repeated, name = self.state.tried(function, partial(self._is_repeated_by, function))
        if name is not None:
            return Missing(_DIFFERENT.format(f"the global {name!r} has another value"))
        if not is_repeated:
            return Missing(_DIFFERENT.format("its function gives other outputs"))
        return function

    def _is_repeated_by(self, function: Any) -> bool:
        with push_tape():
            results = Enlist(function(*map(lifting.array, self.point)))
            found = [data_of(lifting.lift(result)) for result in results]
        return are_alike(found, self.outputs)


def function_for_a_copy(retracer: Retracer, closes_over: bool, memo: dict[int, Any] | None) -> Any:
    """What a copy calls to record again. `memo` is that of `deepcopy`, and None for a pickle."""
    function = retracer.function
    if isinstance(function, Missing | Sent):
        return function
    if closes_over:
        return Missing(_CLOSED_OVER)
    if memo is None:
        return Sent(data, retracer) if (data := users.embedded(function)) else Missing(_UNPICKLED)
    with suppress(Exception):  # Its object may hold a file or a lock, and is then shared.
        function = deepcopy(function, trial := dict(memo))
        memo.update(trial)
        memo.setdefault(id(memo), []).append(trial)  # Its id is among the keys, and stays taken.
    return users.Shared(function)


def closes_over_the_point(path: Any) -> bool:
    """Whether the function may read an input of the original, where a copy has its own."""
    store, consumers = path.store, path.store.graph.wiring.consumers
    waiting = (slot for moves in (store.turns.missed or {}).values() for slot in moves)
    is_read_twice = any(len(consumers[slot]) > 1 for slot in path.inputs)
    return is_read_twice or not {*store.set_from, *waiting}.issubset(path.inputs)
