"""Checks that a user's function reads the same numbers in a worker as in the sending process.

`pickle` sends a function by its name, so it reads the worker's own modules. A spawned worker has
not run what stands under `if __name__ == "__main__":`, and a pool may be older than a setting.
"""

from __future__ import annotations

import dis
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from tapekit.arrays.array import Array, is_taped
from tapekit.errors import TapeError
from tapekit.ops.custom import Rules
from tapekit.pickling import users
from tapekit.scans.surroundings import Surroundings
from tapekit.transforms.api import Transform

_RUN = os.urandom(8)
_STORES = "STORE_GLOBAL", "STORE_ATTR"
_WRITTEN: set[tuple[str, str]] = set()
"""By owner: the variables that a call was seen to change here, such as work arrays and counters."""

Checksums = dict[tuple[str, str], float]
"""By the name of a variable, and the way from the function to one value in it."""


class ModuleState:
    """The numbers, arrays and texts that `function` can read in this process, as checksums.

    The functions of one `owner` may share work arrays.
    """

    def __init__(self, function: Any, owner: str) -> None:
        self.process, self.owner = (_RUN, os.getpid()), owner
        self.checksums = _checksums(function)

    @property
    def is_from_here(self) -> bool:
        return self.process == (_RUN, os.getpid())

    def tried(self, function: Any, call: Callable[[], Any]) -> tuple[Any, str | None]:
        """The result of `call`, which runs `function`, and a variable that differs here, if any.

        What the call itself changes is no setting, and may differ.
        """
        before = _checksums(function)
        result = call()
        differing = [
            key[0]
            for key, checksum in before.items()
            if not np.isclose(checksum, self.checksums.get(key, checksum), 1e-9, 0, equal_nan=True)
        ]
        changes = before.items() ^ _checksums(function).items()
        _WRITTEN.update((self.owner, name) for (name, _), _ in changes)
        return result, next((n for n in differing if (self.owner, n) not in _WRITTEN), None)


Sent = tuple[Rules, dict[str, ModuleState]]
"""The rules of a primitive, and by field what each of them read in the sending process."""


class SentRules(Rules):
    """The rules of a primitive in another process. Each is checked at its first call."""

    sent: Sent


def sent(rules: Rules) -> Sent:
    functions = ((field, rule) for field, rule in rules._asdict().items() if callable(rule))
    return rules, {field: ModuleState(rule, rules.name) for field, rule in functions}


def received(rules: Rules, states: dict[str, ModuleState]) -> Rules:
    """Unpickles rules. An error here would break a pool, so the checks wait for the calls."""
    if all(state.is_from_here or not state.checksums for state in states.values()):
        return rules
    checked = {field: _Checked(getattr(rules, field), state) for field, state in states.items()}
    found = SentRules._make((rules._asdict() | checked).values())
    found.sent = rules, states
    return found


class _Checked:
    def __init__(self, function: Callable[..., Any], state: ModuleState) -> None:
        self.function, self.state, self.has_passed = function, state, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.has_passed:
            return self.function(*args, **kwargs)
        result, name = self.state.tried(self.function, lambda: self.function(*args, **kwargs))
        if name is not None:
            raise TapeError(
                f"The primitive {self.state.owner!r} reads {name!r}, which has another value in "
                f"this process than in the one that sent the functional. Pass it to the primitive "
                f"as an argument, or set it in each worker, as in the pool's initializer."
            )
        self.has_passed = True
        return result


def _checksums(function: Any) -> Checksums:
    found, functions = {}, [function]
    for number, each in enumerate(functions):
        surroundings = Surroundings(each, None)
        steps = (step for code in surroundings.codes for step in dis.get_instructions(code))
        assigned = {step.argval for step in steps if step.opname in _STORES}
        for path, value in _in_users_modules(surroundings.values):
            name = next(key for key in reversed(path) if isinstance(key, str))
            if issubclass(type(value), Transform) and all(value.fun is not f for f in functions):
                functions.append(value.fun)
            is_setting = name not in assigned and not name.startswith("__")
            if is_setting and (checksum := _checksum(value)) is not None:
                found[name, repr((number, path))] = checksum
    return found


def _in_users_modules(values: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """A library's own state, such as `sys.argv`, is each process's own."""
    skipped = set()
    for path, value in values.items():
        is_library = type(value) is ModuleType and not users.is_users_module(value.__name__)
        if is_library or path[:-1] in skipped:
            skipped.add(path)
        else:
            yield path, value


def _checksum(value: Any) -> float | None:
    """Rounding hardly changes it: a worker may have computed the array with other threads."""
    kind = type(value)
    if value is None:
        return -1.0
    if kind is str:  # Each process may have a folder of its own.
        value = None if os.sep in value else list(value.encode())
    elif issubclass(kind, Array):
        value = None if is_taped(value) else value._current()
    elif kind.__module__.startswith("scipy.sparse."):
        value = getattr(value, "data", None)
    elif not issubclass(kind, int | float | complex | np.generic | np.ndarray):
        return None
    entries = np.ravel(np.asarray(value))
    if entries.dtype.kind not in "biufc":
        return None
    parts = np.concatenate([entries.real, entries.imag] if np.iscomplexobj(entries) else [entries])
    sizes = np.nan_to_num(np.abs(parts.astype(float)) * np.where(parts < 0, np.e, 1), posinf=np.pi)
    return float(sizes @ np.random.default_rng(0).uniform(1, 2, parts.size))
