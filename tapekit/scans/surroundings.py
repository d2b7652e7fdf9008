"""The Python state that a step can reach. If a call changes it, a later turn may differ.

It follows closures, defaults, containers, and the globals and attributes that the user's code
names. Of libraries it sees only random generators, iterators, sparse matrices and networks.
"""

from __future__ import annotations

import dis
import random
import re
import sys
import zlib
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import chain, product, starmap
from numbers import Number
from operator import length_hint
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from pyadjoint import AdjFloat, OverloadedType, Tape

from tapekit.arrays.array import Array, root_of
from tapekit.arrays.callers import is_installed
from tapekit.arrays.nests import is_scipy_sparse
from tapekit.arrays.python_functions import cells_of, code_within, names_in
from tapekit.errors import UnsupportedError

REMEDY = (
    "A scan records its step once, for all turns. Put a counter or a clock into the carry, draw "
    "random numbers beforehand and pass them as xs, and return as y what is to be collected. Or "
    "write a Python loop."
)
_MOST_OBJECTS = 100_000
_NUMBERS = {int, float, np.float64, np.int64}
_GROWING = {"append", "appendleft", "add", "extend"}
_NO_READS = "LOAD_CONST", "LOAD_CLOSURE"
_ADDING = r"LOAD_(CONST|SMALL_INT) BINARY_OP (SWAP )*"
_COUNTING = re.compile(
    rf"{_ADDING}STORE_\w+:name|LOAD_(CONST|SMALL_INT)\S* COPY COPY BINARY_\w+ {_ADDING}STORE_SUBSCR"
)
"""The instructions after the read in `name += 1`, and in `name[0] += 1`."""

Path = tuple[Hashable, ...]
Part = tuple[Hashable, Any]
"""A key and a value. A key that is a text is the name of a variable or an attribute."""


class Surroundings:
    """A snapshot of that state. `settings` are the parts of the step's arguments that are no
    arrays."""

    def __init__(self, step: Any, settings: Any) -> None:
        self.may_be_taped = False
        self._marks: dict[Path, Hashable] = {}
        self.values: dict[Path, Any] = {}
        """All that it has reached, each after its container."""
        self.codes: list[CodeType] = []
        self._names = {"__call__"}
        self._package = _package(getattr(step, "func", step))
        self._namespaces: list[tuple[Path, dict[str, Any]]] = []
        """What no code has named so far."""
        self._seen: dict[int, tuple[Path, Any]] = {}
        self._aliases: dict[Path, list[Path]] = defaultdict(list)
        """The other ways to each object."""
        todo: deque[tuple[Path, Any]] = deque([(("step",), step), (("carry",), settings)])
        while todo:
            while todo and len(self._marks) < _MOST_OBJECTS:
                path, value = todo.popleft()
                todo += [((*path, key), part) for key, part in self._visit(path, value)]
            self.may_be_taped |= bool(todo)
            todo = deque(
                ((*path, name), namespace.pop(name))
                for path, namespace in self._namespaces
                for name in sorted(self._names.intersection(namespace))
            )

    def require_unchanged(self, later: Surroundings) -> None:
        """Raise if `later` differs, but for a count or a list that the code only adds to."""
        for path, mark in later._marks.items():
            if mark != self._marks.get(path, mark):
                name, uses = name_of(path), product(later.codes, later._names_of(path))
                if not (type(mark) is int and all(starmap(_only_adds, uses))):
                    raise UnsupportedError(
                        f"The step changes `{name}`, so a later turn may differ from the first. "
                        f"{REMEDY}"
                    )

    def fingerprint(self) -> dict[Path, Hashable]:
        """What a later one equals if nothing has changed. It keeps none of the values alive."""
        return {path: id(value) for path, value in self.values.items()} | self._marks

    def _names_of(self, path: Path) -> set[str]:
        """Those of the variables that hold the value, or a container of it."""
        last = max(k for k, key in enumerate(path) if isinstance(key, str))
        others = (self._aliases.get(path[: k + 1], ()) for k in range(last, len(path)))
        return set(map(name_of, chain([path], *others)))

    def _visit(self, path: Path, value: Any) -> Iterable[Part]:
        """Notes the value's mark, and gives its parts."""
        kind, self.values[path] = type(value), value
        if value is None or (issubclass(kind, Number | str | bytes) and kind is not AdjFloat):
            self._marks[path] = value if kind is int else repr(value)
            return ()
        if id(value) in self._seen:
            self._aliases[self._seen[id(value)][0]].append(path)
            return ()
        self._seen[id(value)] = path, value
        if (mark := _mark(value)) is not None:
            self._marks[path] = mark
        if issubclass(kind, Array):
            self.may_be_taped |= root_of(value)._taped
        elif issubclass(kind, list | tuple | deque):
            if len(value) <= 64 or not set(map(type, value)) <= _NUMBERS:
                return enumerate(value)
            self._marks[(*path, -len(value))] = (hash(tuple(value)),)
        elif issubclass(kind, dict):
            return [((key,), item) for key, item in value.items()]
        elif kind is np.ndarray and value.dtype.hasobject:
            return enumerate(value.flat)
        elif issubclass(kind, OverloadedType) or _package(kind) == "tapekit":
            self.may_be_taped |= not issubclass(kind, Tape)
        else:
            return self._of_code(path, value)
        return ()

    def _of_code(self, path: Path, value: Any) -> Iterable[Part]:
        kind = type(value)
        if kind is FunctionType and self._is_users(value):
            self.codes += code_within(value.__code__)
            self._names |= names_in(value.__code__)
            self._add_namespace(path, value.__globals__)
            self._add_namespace(path, vars(value))
            return [*cells_of(value).items(), (0, value.__defaults__), (1, value.__kwdefaults__)]
        if kind is GeneratorType and value.gi_frame is not None:
            return value.gi_frame.f_locals.items()  # type: ignore[no-any-return]
        if kind is partial:
            return enumerate([value.func, value.args, value.keywords])
        if issubclass(kind, ModuleType):
            self._add_namespace(path, vars(np if value.__name__ == "tapekit.numpy" else value))
        elif issubclass(kind, type):
            for base in filter(self._is_users, value.__mro__):
                self._add_namespace(path, vars(base))
        elif kind is SimpleNamespace or self._is_users(kind):
            slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
            self._add_namespace(path, getattr(value, "__dict__", slots))
            return [(0, kind)]
        elif kind in (MethodType, BuiltinMethodType, property, staticmethod, classmethod):
            return enumerate(getattr(value, x, None) for x in ("__func__", "__self__", "fget"))
        elif type(owner := getattr(value, "__self__", None)) is np.random.RandomState:
            return [(0, owner)]
        return ()

    def _is_users(self, code: Any) -> bool:
        """Of a function or a class. The package that the step is in may be installed."""
        package = _package(code)
        if package in ("tapekit", "builtins"):
            return False
        file = getattr(sys.modules.get(package), "__file__", None)
        is_built_in = package in sys.stdlib_module_names
        return package == self._package or not (is_built_in or (file and is_installed(file)))

    def _add_namespace(self, path: Path, namespace: Any) -> None:
        if type(namespace) is not dict or id(namespace) not in self._seen:
            self._seen[id(namespace)] = path, namespace
            self._namespaces.append((path, dict(namespace)))


def name_of(path: Path) -> str:
    return next(key for key in reversed(path) if isinstance(key, str))


def _package(code: Any) -> str:
    return str(getattr(code, "__module__", None)).partition(".")[0]


def _mark(value: Any) -> Hashable:
    """A fingerprint of the value, without its parts. Only a count or a length is an integer."""
    kind = type(value)
    if issubclass(kind, Array):
        root = root_of(value)
        if not root._taped:
            return _mark(np.asarray(value._current()))
        home = getattr(root._variable, "home", None)
        # What depends on the step's arguments refuses to be read by a later turn.
        return "the step's" if home and home.wiring.refusal else (id(root), root._version)
    if kind is AdjFloat:
        return (id(value),)
    if kind is np.memmap and value.mode == "r":
        return None  # The program cannot write into it, and it may be huge.
    if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
        return value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if is_scipy_sparse(value) and hasattr(value, "data"):
        return _mark(value.data)
    if _package(kind) == "torch" and hasattr(value, "parameters"):
        return tuple((id(x), x._version) for x in (*value.parameters(), *value.buffers()))
    if issubclass(kind, list | dict | set | deque):
        return len(value)
    if issubclass(kind, np.random.Generator):
        return repr(value.bit_generator.state)
    if issubclass(kind, np.random.RandomState):
        state: Any = value.get_state(legacy=False)
        return repr(state), _mark(np.asarray(state["state"].get("key", 0)))
    if kind is random.Random:
        return value.getstate()  # type: ignore[no-any-return]
    if kind is GeneratorType:
        return (value.gi_frame and value.gi_frame.f_lasti,)
    if issubclass(kind, Iterator) and kind.__module__ in ("builtins", "itertools"):
        return repr(value), length_hint(value)
    return None


def _only_adds(code: CodeType, name: str) -> bool:
    """Whether each use of `name` is like `name += 1`, `name[0] += 1` or `name.append(x)`."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for k, use in enumerate(instructions):
        is_read = use.opname.startswith("LOAD_") and use.opname not in _NO_READS
        if is_read and use.argval == name:
            after = instructions[k + 1 : k + 10]
            text = " ".join(x.opname + ":name" * (x.argval == name) for x in after)
            is_growing = (
                after[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and after[0].argval in _GROWING
            )
            if not (is_growing or _COUNTING.match(text)):
                return False
    return True
