"""What the copy of a traced functional calls, when it has to record again."""

from __future__ import annotations

import dis
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
from pyadjoint import stop_annotating
from pyadjoint.enlisting import Enlist

from tapekit.arrays import lifting
from tapekit.arrays.recording import data_of
from tapekit.errors import BranchError
from tapekit.pickling import users
from tapekit.tape.working import push_tape
from tapekit.tracing import Retracer
from tapekit.transforms.api import Transform

_RUN = os.urandom(8)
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
    def __init__(self, why: str) -> None:
        self.why = why

    def __call__(self, *arguments: Any) -> Any:
        raise BranchError(
            f"At this point the model takes another path, and this copy of its functional cannot "
            f"record it again: {self.why}"
        )


class Sent:
    """The function, which is loaded at first need. A worker's globals need not be the program's,
    so there it has to read the same numbers, and to give the recorded outputs once more."""

    def __init__(self, data: bytes, retracer: Retracer) -> None:
        self.data, self.process = data, (_RUN, os.getpid())
        self.point, self.outputs = retracer.sample
        self.numbers = _global_numbers(retracer.function)

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    @cached_property
    def _function(self) -> Any:
        try:
            with stop_annotating():
                function = pickle.loads(self.data)
        except Exception as error:
            return Missing(f"its function cannot be loaded here: {error}.")
        if self.process == (_RUN, os.getpid()):
            return function
        here = _global_numbers(function)
        for name, number in self.numbers.items():
            if name not in here or not np.isclose(here[name], number, 1e-9, 0):
                return Missing(_DIFFERENT.format(f"the global {name[1]!r} has another value"))
        if not self._is_repeated_by(function):
            return Missing(_DIFFERENT.format("its function gives other outputs"))
        return function

    def _is_repeated_by(self, function: Any) -> bool:
        with push_tape():
            results = Enlist(function(*map(lifting.array, self.point)))
            found = [data_of(lifting.lift(result)) for result in results]
        return list(map(np.shape, found)) == list(map(np.shape, self.outputs)) and all(
            np.allclose(a, b, rtol=1e-6, atol=1e-12, equal_nan=True)
            for a, b in zip(found, self.outputs)
        )


def function_for_a_copy(retracer: Retracer, closes_over: bool, memo: dict[int, Any] | None) -> Any:
    """`memo` is that of `deepcopy`, and None for a pickle."""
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
    """The function would read the original's input, where the copy has one of its own."""
    store, consumers = path.store, path.store.graph.wiring.consumers
    waiting = (slot for moves in (store.turns.missed or {}).values() for slot in moves)
    is_read_twice = any(len(consumers[slot]) > 1 for slot in path.inputs)
    return is_read_twice or not {*store.set_from, *waiting}.issubset(path.inputs)


def _global_numbers(function: Any) -> dict[tuple[str, str], float]:
    """A checksum of each global number or array that a function or its helpers only read."""
    found, written, todo = {}, set(), [function]
    for each in todo:
        parts: list[Any] = []
        if isinstance(each, Transform):
            parts = [each.fun]
        elif isinstance(each, partial | MethodType):
            parts = [each.func, *each.args] if isinstance(each, partial) else [each.__func__]
        elif isinstance(each, FunctionType) and users.is_users(each):
            for step in _instructions(each.__code__):
                name = each.__module__.replace("__mp_main__", "__main__"), step.argval
                if step.opname == "STORE_GLOBAL":
                    written.add(name)
                elif step.opname == "LOAD_GLOBAL" and not step.argval.startswith("__"):
                    parts.append(value := each.__globals__.get(step.argval))
                    if (checksum := _checksum(value)) is not None:
                        found[name] = checksum
        todo += [part for part in parts if callable(part) and all(part is not f for f in todo)]
    return {name: checksum for name, checksum in found.items() if name not in written}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _checksum(value: Any) -> float | None:
    """Rounding hardly changes it: a worker may have computed the array with other threads."""
    if type(value) is str:
        value = list(value.encode())
    elif not issubclass(type(value), int | float | complex | np.generic | np.ndarray):
        return None
    entries = np.ravel(np.asarray(value))
    if entries.dtype.kind not in "biufc":
        return None
    parts = np.array([entries.real, entries.imag], float)
    sizes = np.nan_to_num(np.abs(parts) * (1 + (parts < 0)), posinf=1.0)
    return float(np.sum(sizes * np.linspace(1, 2, parts.size).reshape(parts.shape)))
