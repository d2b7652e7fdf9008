"""Pickles what operations are made of, by general rules, so that no operation needs its own.

- What is compared by identity goes by its name, or through the constructor that shares it.
- Memos and cached properties stay behind.
- tapekit's own lambdas go as bytecode, which the same version can read.
- What is the user's is set aside for the caller's pickler.
"""

from __future__ import annotations

import marshal
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from importlib import import_module
from io import BytesIO
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from tapekit.graph.calls import Call
from tapekit.graph.graph import Graph
from tapekit.ir.function import MEMO
from tapekit.ir.types import Spec, Value, make_spec
from tapekit.ops.custom import Rules
from tapekit.ops.elementwise import Elementwise, elementwise
from tapekit.pickling import module_state, users
from tapekit.pickling.graphs import FlatGraph
from tapekit.pickling.names import is_importable, named, singletons
from tapekit.sweeps.constants import unbroadcast
from tapekit.sweeps.store import Store

Reduced = Any
Reducer = Callable[[Any], Reduced]

_PROTOCOL = 5


def dumps(value: Any, store: Store, further: Reducer) -> tuple[bytes, list[Any]]:
    """The bytes, and the user's objects. `store` is that of the tape that `value` comes from.

    `further` reduces what these rules do not know, and gives None for all else.
    """
    pickler = _Pickler(file := BytesIO(), store, further)
    pickler.dump(value)
    return file.getvalue(), pickler.outside[1:]


def loads(data: bytes, outside: Sequence[Any], store: Store) -> Any:
    """`store` takes the place of the one that `dumps` was given."""
    return _Unpickler(BytesIO(data), [store, *outside]).load()


def _outside(index: int) -> Any:
    """Stands for one of the user's objects. `_Unpickler` replaces it with a look-up."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BytesIO, outside: list[Any]) -> None:
        super().__init__(file)
        self.outside = outside

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.outside.__getitem__ if found is _outside else found


class _Pickler(pickle.Pickler):
    def __init__(self, file: BytesIO, store: Store, further: Reducer) -> None:
        super().__init__(file, _PROTOCOL)
        self.store, self.further, self.singletons = store, further, singletons()
        self.outside: list[Any] = [store]
        self.outermost = (root := store.graph.levels().root) and root.caller
        """The callers of this call are left out: they show in no picture, and their code is
        large."""

    def reducer_override(self, value: Any) -> Reduced:
        kind = type(value)
        if known := self.singletons.get(id(value)):
            return named, known[0]
        if value is self.store:
            return _outside, (0,)
        if isinstance(value, Call) and value is self.outermost:
            return Call, (value.code, None, 0, False)
        if kind is Rules:
            return _reduce_rules(module_state.sent(value))
        if kind is module_state.SentRules:
            return _reduce_rules(value.sent)
        if kind is _Call:
            return value.reduced
        if users.is_users(value):
            self.outside.append(value)
            return _outside, (len(self.outside) - 1,)
        if kind is ref and type(store := value()) in (Store, type(None)):
            return ref, (store if store is self.store else Store(),)
        if reduce := _REDUCERS.get(kind):
            return reduce(value)
        if kind.__name__ == "SuperLU":
            from tapekit.solvers.triangles import Triangles

            return Triangles, (value.L, value.U, value.perm_r, value.perm_c)
        is_ours = kind.__module__.startswith("tapekit.") and not isinstance(value, type)
        if is_ours and hasattr(value, "__dict__"):
            return self.further(value) or _reduce_instance(value)
        return NotImplemented


def _reduce_instance(value: Any) -> Reduced:
    reduced = value.__reduce_ex__(_PROTOCOL)
    if isinstance(reduced, str) or len(reduced) < 3 or type(reduced[2]) is not dict:
        return reduced
    return *reduced[:2], without_caches(type(value), reduced[2]), *reduced[3:]


def without_caches(kind: type, state: dict[str, Any]) -> dict[str, Any]:
    cached = _cached_properties(kind)
    return {k: v for k, v in state.items() if k not in cached and not k.startswith(MEMO)}


@cache
def _cached_properties(kind: type) -> set[str]:
    return {name for name in dir(kind) if isinstance(getattr(kind, name, None), cached_property)}


# Functions


class _Call(NamedTuple):
    """It is unpickled as the result of a call, which `reduced` describes."""

    reduced: Reduced


def _reduce_rules(sent: module_state.Sent) -> Reduced:
    rules, states = sent
    primitive = users.by_name(rules)
    own = (getattr, (primitive, "rules")) if primitive else (Rules, (*rules,))
    return module_state.received, (_Call(own), states)


def _reduce_function(function: FunctionType) -> Reduced:
    if is_importable(function):
        return NotImplemented
    # The second format is the last whose bytes do not depend on reference counts.
    parts = marshal.dumps(function.__code__, 2), function.__globals__["__name__"]
    names = "__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__"
    state = None, {name: getattr(function, name) for name in names}
    return _function, (*parts, function.__closure__), state


def _function(code: bytes, module: str, cells: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(marshal.loads(code), vars(import_module(module)), closure=cells)


def _reduce_cell(cell: CellType) -> Reduced:
    with suppress(ValueError):
        return _cell, (), (None, {"cell_contents": cell.cell_contents})
    return _cell, ()


def _cell() -> CellType:
    return CellType()


def _reduce_cached(function: Any) -> Reduced:
    if is_importable(function):
        return NotImplemented
    return _cached, (function.__wrapped__, function.cache_parameters())


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _reduce_source(code: CodeType) -> Reduced:
    """The code of a source line, without its literals, since it is read and never run."""
    hollow = code.replace(co_consts=(None,) * len(code.co_consts))
    return marshal.loads, (marshal.dumps(hollow, 2),)


# Recordings inside operations


def _reduce_graph(graph: Graph) -> Reduced:
    slots = {slot: slot for slot in range(len(graph.specs))}
    flat = FlatGraph.of(graph, range(len(graph.ops)), slots)
    return Graph, (), flat, None, None, _fill_graph


def _fill_graph(graph: Graph, flat: FlatGraph) -> None:
    flat.fill(graph)


def _reduce_store(store: Store) -> Reduced:
    names = "graph", "values", "kept", "stale"
    return Store, (), {name: getattr(store, name) for name in names}


# Values


def _reduce_array(array: Value) -> Reduced:
    """NumPy would write out each repeat of a broadcast."""
    if 0 not in array.strides or array.size < 2:
        return NotImplemented
    return np.broadcast_to, (unbroadcast(array), array.shape)


_REDUCERS: dict[type, Reducer] = {
    FunctionType: _reduce_function,
    CellType: _reduce_cell,
    type(cache(int)): _reduce_cached,
    CodeType: _reduce_source,
    ModuleType: lambda module: (import_module, (module.__name__,)),
    Graph: _reduce_graph,
    Store: _reduce_store,
    np.ndarray: _reduce_array,
    Spec: lambda spec: (make_spec, (spec.shape, spec.dtype)),
    Elementwise: lambda op: (elementwise, (op.rule, op.shapes)),
}
