"""A functional that records its model again when a branch flips."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from inspect import Parameter, signature
from typing import Any, NamedTuple, Self

import numpy as np
from pyadjoint import Control, OverloadedType, stop_annotating
from pyadjoint.enlisting import Enlist

from tapekit import trees
from tapekit.arrays import lifting, recording
from tapekit.arrays.array import Array, carrier, is_taped
from tapekit.errors import InputError, UnsupportedError
from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Value, is_continuous
from tapekit.named import NamedFunctional
from tapekit.ops.moves import Copy
from tapekit.scans.surroundings import Surroundings, name_of
from tapekit.sweeps.replay import needs_new_recording
from tapekit.sweeps.store import Store
from tapekit.tape import calls
from tapekit.tape.functional import OPTIONS, ReducedFunctional
from tapekit.tape.null_spaces import singular_nodes
from tapekit.tape.variables import StoredVariable, variable_of
from tapekit.tape.working import push_tape
from tapekit.transforms.methods import note_taken


def trace(function: Callable[..., Any], controls: Any, **options: Any) -> ReducedFunctional:
    """`function` as a functional, which records it again wherever it would take another path.

    Args:
        function: It gets an `Array` for each control, and returns a value or a list of them.
        controls: A `Control` or a first value, or a list with one for each argument. An argument
            may also be a dict, a tuple, a named tuple or a dataclass of those, nested.
        options: Those of `ReducedFunctional`.

    Returns:
        A `ReducedFunctional`, whose points, directions and gradients have that structure.

    >>> import tapekit as tk
    >>> f = tk.trace(lambda x: x**2 if x > 0 else -x, 2.0)
    >>> f(-3.0), f.derivative()
    (3.0, -1.0)
    >>> tk.trace(lambda p: p["a"] * p["b"], {"a": 2.0, "b": 3.0}).derivative()
    {'a': 3.0, 'b': 2.0}
    """
    if "tape" in options:
        raise InputError("trace makes its own tapes. Leave out tape=.")
    parameters = _positional(function)
    is_spread = _has_one_for_each(controls, parameters)
    arguments = list(controls) if is_spread else [controls]
    if not arguments:
        raise InputError("A functional needs at least one control.")
    is_tree = [_is_tree(x) if is_spread else trees.is_container(x) for x in arguments]
    if not any(is_tree):
        made = Enlist(controls).delist(list(map(_control, arguments)))
        return _starting_from(arguments, _Traced(function, made, options))
    names = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL]
    names += [f"args[{i}]" for i in range(len(arguments))]
    if not is_spread and type(controls) not in (list, tuple):
        names = [""]  # The keys and fields say all.
    parts = [
        trees.flatten(x, name, None if is_one else lambda _: True)
        for x, name, is_one in zip(arguments, names, is_tree)
    ]
    leaves, structure = [leaf for part in parts for leaf in part[0]], parts[0][1]
    if not leaves:
        raise InputError("A functional needs at least one control: a number or an array.")
    if is_spread:
        structure = trees.Structure(list, "", {i: part[1] for i, part in enumerate(parts)})
    integers = [path for path, leaf in zip(structure.paths, leaves) if type(leaf) is int]
    of_leaves = partial(_call, function, structure, is_spread, integers)
    flat = _Traced(of_leaves, list(map(_named_control, leaves, structure.paths)), options)
    return NamedFunctional(_starting_from(leaves, flat), structure)


def _starting_from(given: list[Any], functional: _Traced) -> _Traced:
    """A new control that copies a computed value goes on depending on it, until it is set."""
    values = [each.control if isinstance(each, Control) else each for each in given]
    pairs = zip(values, functional.controls)
    note_taken(functional, [None if value is new.control else value for value, new in pairs])
    return functional


def _positional(function: Callable[..., Any]) -> list[Parameter]:
    try:
        parameters = signature(function).parameters.values()
    except (TypeError, ValueError):  # A compiled function may have no signature.
        return [Parameter("args", Parameter.VAR_POSITIONAL)]
    return [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]


def _has_one_for_each(controls: Any, parameters: list[Parameter]) -> bool:
    """Whether `controls` lists the function's arguments, and is not its only one."""
    if not isinstance(controls, list | tuple):
        return False
    if not parameters or any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return True
    if sum(p.default is p.empty for p in parameters) > 1:
        return True
    fields = getattr(controls, "_fields", None)
    return len(controls) <= len(parameters) and (not fields or fields[0] == parameters[0].name)


def _is_tree(argument: Any) -> bool:
    """Of one in a list of arguments. There, a list or a tuple that forms an array is one."""
    if not isinstance(argument, list | tuple) or trees.has_names(argument):
        return trees.is_container(argument)
    try:
        with stop_annotating():
            lifting.lift(argument)
    except (TypeError, ValueError):
        return True
    return False


def _call(
    function: Callable[..., Any],
    structure: trees.Structure,
    is_spread: bool,
    integers: list[str],
    *leaves: Array,
) -> Any:
    try:
        tree = structure.rebuild(leaves)
        return function(*tree) if is_spread else function(tree)
    except TypeError as error:
        if integers and "integer" in str(error):
            error.add_note(
                f"tapekit: these integers became real controls: {', '.join(integers)}. Close over "
                f"a count, or make it a dataclass field that is declared int."
            )
        raise


def _named_control(given: Any, name: str) -> Control:
    control = _control(given)
    variable = variable_of(control)
    if getattr(variable, "tf_name", None) is None:
        variable.tf_name = name
    return control


def _control(given: Any) -> Control:
    """A control that no tape computes, so that every recording can share it."""
    control = given if isinstance(given, Control) else None
    if control is None and isinstance(given, OverloadedType):
        control = Control(given)
    if control is not None:
        variable = variable_of(control)
        if not isinstance(variable, StoredVariable):
            raise UnsupportedError(
                f"trace takes arrays and floats as controls, and got a "
                f"{type(control.control).__name__}. Record it with push_tape()."
            )
        if variable.home is None:
            return control
        given = variable.own_value()
    with stop_annotating():
        return Control(lifting.array(given))


def _recording_again(method: Callable[..., Any]) -> Any:
    def attempt(self: _Traced, *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, *arguments, **options)
        except Exception as error:
            if not needs_new_recording(error):
                raise
        self._record()  # In the handler, the traceback would keep the old tape alive.
        return method(self, *arguments, **options)

    attempt.__doc__ = method.__doc__
    return attempt


class _Traced(ReducedFunctional):
    _is_compiled = False
    _singular_replays: int | None = None
    """Since it went from regular solves to singular ones, as at a wild trial point."""
    _sample: tuple[list[Value], list[Value]]
    _read: tuple[dict[Any, Any], dict[Any, Value]] | None = None
    """At the last recording: the function's surroundings, and the inputs that had been set."""

    def __init__(self, function: Callable[..., Any], controls: Any, options: Any) -> None:
        self._function, self._given = function, controls
        self._start(options, [variable_of(control).own_value() for control in Enlist(controls)], {})

    def _start(self, options: dict[str, Any], point: list[Value], others: dict[Any, Value]) -> None:
        with _showing(others), push_tape() as tape:
            result = self._function(*map(_argument, Enlist(self._given), point))
            outputs = Enlist(result)
            functional = outputs.delist(list(map(_output, outputs)))
        # Half of a new functional would not work, so the old one stays until all is ready.
        with _showing(others):
            fresh = ReducedFunctional(functional, self._given, tape=tape, **options)
        recorded = [variable.own_value() for variable in fresh._output_variables]
        self.__dict__.update(vars(fresh), _sample=(point, recorded))
        self._read = self._surroundings(), others

    def _surroundings(self) -> dict[Any, Any]:
        with suppress(Exception):  # An object that cannot be looked into is no reason to refuse.
            return Surroundings(self._function, None).fingerprint()
        return {}

    def _require_same_function(self) -> None:
        """A replay has the old values of what the function reads, and a recording the new ones."""
        if self._read is None:
            return
        (before, others), (point, outputs) = self._read, self._sample
        now = self._surroundings()
        changed = [path for path in before if now.get(path, before[path]) != before[path]]
        if not changed:
            return
        # It may be a log or a cache, so the function has to show it.
        again = self._retracer()(point, others)
        ours, theirs = (_constants(each._path.store) for each in (self, again))
        if not are_alike(outputs, again._sample[1]) or (
            list(map(np.shape, ours)) == list(map(np.shape, theirs)) and not are_alike(ours, theirs)
        ):
            names = ", ".join(dict.fromkeys(f"`{name_of(path)}`" for path in changed))
            raise InputError(
                f"trace has to record its function again here, and that now computes something "
                f"else than at the last recording. Changed since then: {names}. Bind a loop's "
                f"variable with functools.partial, make data that changes a control, or trace the "
                f"function anew."
            )

    @calls.alone()
    def _record(self) -> None:
        """At the point, which includes the inputs that the function closes over."""
        self._require_same_function()
        old, remembered = self._path.store, (self._last_weights, self._last_direction)
        options = {name: getattr(self, name) for name in OPTIONS}
        point = [old.values[slot] for slot in self._path.inputs]
        moved = {old.graph.variables[slot]: slot for slot in old.set_from}
        others = {
            v: old.values[s] for v, s in moved.items() if s not in self._path.inputs and v.spec
        }
        self._start({**options, "prune_replay": self._prune_replay}, point, others)
        new, find = self._path.store, self._recorder.find
        new.turns = old.turns
        new.turns.missed = None
        for variable, slot in moved.items():
            if (there := find(variable)) is not None:
                if variable in others and not np.array_equal(new.values[there], others[variable]):
                    new.set_leaf(there, others[variable])
                new.set_from[there] = old.set_from[slot]
        self._last_weights, self._last_direction = remembered
        if not singular_nodes(new.graph):
            self._singular_replays = None
        elif not singular_nodes(old.graph):
            self._singular_replays = -1  # The replay that failed comes again.
        if self._is_compiled:
            self.compile()

    def _retracer(self) -> Retracer:
        return Retracer(self._function, self._sample)

    def compile(self) -> Self:
        """Compile this recording, and each later one."""
        super().compile()
        self._is_compiled = True
        return self

    @_recording_again
    def _replay(self) -> None:
        """Singular solves are slow, so it tries for regular ones again, less and less often."""
        if self._singular_replays is not None:
            self._singular_replays += 1
            if self._singular_replays.bit_count() == 1:
                self._record()
        super()._replay()

    _refresh = _recording_again(ReducedFunctional._refresh)
    derivative = _recording_again(ReducedFunctional.derivative)
    tlm = _recording_again(ReducedFunctional.tlm)
    hessian = _recording_again(ReducedFunctional.hessian)
    jacobian = _recording_again(ReducedFunctional.jacobian)


def _constants(store: Store) -> list[Value]:
    graph = store.graph
    leaves = (slot for slot, node in enumerate(graph.wiring.producer) if node == LEAF)
    return [
        store.values[s] for s in leaves if not graph.variables[s] and is_continuous(graph.specs[s])
    ]


def are_alike(ours: list[Value], theirs: list[Value]) -> bool:
    """Up to the tolerance of a solver that starts from its last solution."""
    return list(map(np.shape, ours)) == list(map(np.shape, theirs)) and all(
        a is None or b is None or np.allclose(a, b, 1e-6, 1e-12, True) for a, b in zip(ours, theirs)
    )


class Retracer(NamedTuple):
    function: Callable[..., Any]
    sample: tuple[list[Value], list[Value]]
    """A point and the outputs there, by which another process checks its `function`."""

    def __call__(self, point: list[Value], others: dict[Any, Value]) -> _Traced:
        """A functional of new controls, recorded with these values of what it closes over."""
        with _showing(others):
            return _Traced(self.function, list(map(_control, point)), {})


@contextmanager
def _showing(values: dict[Any, Value]) -> Iterator[None]:
    """Let the arrays of these variables hold these values, which the program's branches read."""
    owners = ((getattr(variable, "owner", None), value) for variable, value in values.items())
    arrays = [(owner(), value) for owner, value in owners if owner and owner() is not None]
    shown = [(array, array._held, value) for array, value in arrays if array._root is None]
    shown = [entry for entry in shown if entry[0]._variable in values]
    try:
        for array, _, value in shown:
            array._held = value
        yield
    finally:
        for array, held, value in shown:
            if array._held is value:
                array._held = held


def _argument(control: Control, value: Value) -> Array:
    """A copy of the control at the point, which the function is free to write into.

    An `AdjFloat` becomes an `Array` too, because its own branches leave no guards.
    """
    source = carrier(variable_of(control), np.asarray(value)[()])
    argument: Array = recording.record(Copy(source.shape, source.dtype, name="array"), source)
    return argument


def _output(value: Any) -> Any:
    """A node of the new tape, even if `value` is plain or comes from outside."""
    if value is None:
        raise InputError("The traced function returned None. Return the value to differentiate.")
    value = lifting.lift(value)
    if not is_taped(value):
        value = lifting.array(value)
    dtype = lifting.working_type(value.dtype)
    return recording.record(Copy(value.shape, dtype, name="output"), value)
