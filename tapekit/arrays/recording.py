"""Applies an operation to arrays, and puts it on the working tape."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any
from weakref import ref

import numpy as np
import pyadjoint
from pyadjoint import annotate_tape
from pyadjoint.placeholder import Placeholder

from tapekit.arrays import callers, origins, paused, unread_controls, views
from tapekit.arrays.array import Array, Flaw, is_live, is_taped, root_of, wrap
from tapekit.arrays.variable import ArrayVariable
from tapekit.context import LOCK, THREAD
from tapekit.errors import InputError, TapeError, UnsupportedError, locate
from tapekit.graph.calls import current_site, current_source
from tapekit.graph.origins import Origin
from tapekit.ir.op import OUTPUT, Op
from tapekit.ir.types import Mask, Shape, Value, make_spec
from tapekit.ops.discrete import INTEGER, STOP_GRADIENT, Failure, Guard, Success
from tapekit.ops.elementwise import elementwise
from tapekit.ops.indexing import slicing
from tapekit.ops.rules import Rule
from tapekit.sweeps.slivers import margins
from tapekit.tape.mishaps import Mishap
from tapekit.tape.recorder import Recorder
from tapekit.tape.tape import Tape
from tapekit.tape.working import list_block, recorder_of, working_tape

_PARTIAL = {"divide", "reciprocal", "power", "sqrt", "exp", "expm1", "sinh", "cosh"}
_PARTIAL |= {"log", "log2", "log10", "log1p", "arcsin", "arccos", "arccosh", "arctanh"}
"""The operations that programs run under `np.errstate`. Reading it at every node would cost 20%."""
_IS_CONTINUOUS = {kind: (kind in "fc",) for kind in "biufcO"}
_LONG_CHAIN = 8
_READ_AS_CONSTANT = (
    "was used as a constant, or written to, before it was made a control. Make it with "
    "tapekit.array, and make the control first."
)


def data_of(operand: Any) -> Value:
    """The plain value of a lifted operand, not to be written into."""
    return operand._current() if isinstance(operand, Array) else operand


def record(op: Op, *operands: Any) -> Any:
    """`op` of lifted operands, as a new array. It goes on the tape if an operand is live."""
    for operand in operands:
        if is_live(operand):
            return Node(operands).applied(op)
    return _unrecorded(op, operands)


def apply_rule(rule: Rule, *operands: Any) -> Any:
    """An elementwise rule, on lifted operands."""
    if rule.real and any(operand.dtype.kind == "c" for operand in operands):
        library = "np" if hasattr(np, rule.name) else "scipy.special"
        raise UnsupportedError(
            f"{library}.{rule.name} has no derivative for complex values. "
            f"Apply it to .real or abs()."
        )
    return record(operation(rule, tuple([operand.shape for operand in operands])), *operands)


@lru_cache(maxsize=4096)
def operation(rule: Rule, shapes: tuple[Shape, ...]) -> Op:
    try:
        return elementwise(rule, shapes)
    except ValueError:
        listed = " ".join(map(str, shapes))
        raise InputError(f"operands could not be broadcast together with shapes {listed}") from None


def guarded(array: Any, guard: Guard) -> Value:
    """The plain value of an array that steers the program, with a guard that replays check."""
    data = data_of(array)
    if is_live(array) and not callers.is_display(sys._getframe(1)):
        record(guard, array, data)
    return data


def _unrecorded(op: Op, operands: tuple[Any, ...]) -> Any:
    values = list(map(data_of, operands))
    if op.in_place:
        values[0] = np.array(values[0])
    result = op.apply(*values)
    taped = any(map(is_taped, operands))
    if type(result) is np.ndarray and any(np.may_share_memory(result, v) for v in values[:1]):
        result = result.copy()
    note_constants(operands)
    result = wrap_result(result, taped)
    return result if op is STOP_GRADIENT else origins.inherit(result, operands)


def wrap_result(result: Any, taped: bool) -> Any:
    """A result of floats that was computed off the tape, as an `Array`.

    It is `taped`, or else a constant, which can take in taped values. A constant scalar stays
    plain.
    """
    is_array = type(result) is np.ndarray
    if not (is_array or isinstance(result, np.generic)) or result.dtype.kind not in "fc":
        return result
    return wrap(result, taped) if taped or (is_array and result.ndim) else result


def note_constants(operands: Any) -> None:
    """Note that the working tape has read these as constants, in case one becomes a control."""
    origins.note_conversion(operands)
    if annotate_tape():
        homes = recorder_of(working_tape()).homes
        for operand in operands:
            is_constant = isinstance(operand, Array) and not root_of(operand)._taped
            if is_constant and homes[0] not in root_of(operand)._read_as_constant:
                root_of(operand)._read_as_constant = homes


class Node:
    """A node that is being recorded. It reads its operands at once, and `add` completes it."""

    __slots__ = ("active", "recorder", "slots", "tape", "values")

    def __init__(self, operands: Any, tape: Any = None) -> None:
        if tape is None:
            tape = THREAD.context._working_tape or working_tape()
        if type(tape) is not Tape and hasattr(tape, "tape_for"):  # See arrays/capture.py.
            tape = tape.tape_for(operands)
        self.tape = tape
        self.values: list[Value] = []
        self.slots: list[int] = []
        self.active: Mask = ()
        with LOCK:
            self.recorder = recorder = recorder_of(tape)
            try:
                for operand in operands:
                    # Most were computed on this tape, and have not been written to since.
                    if type(operand) is Array and operand._home is recorder.home:
                        root = operand._root
                        if root is None or operand._version == root._version:
                            value = operand._held if root is None else operand._current()
                            self.slots.append(operand._slot)
                            self.values.append(value)
                            self.active += _IS_CONTINUOUS[value.dtype.kind]
                            continue
                    self._read(operand)
            except KeyboardInterrupt:
                recorder.cut_back(len(recorder.store.graph.ops))
                raise

    def _read(self, operand: Any) -> None:
        recorder, store = self.recorder, self.recorder.store
        if isinstance(operand, Array):
            root = operand if operand._root is None else operand._root
            value = operand._current()
            if root._taped:
                self.slots.append(_slot(operand, value, recorder, self.tape))
                self.values.append(value)
                self.active += _IS_CONTINUOUS[value.dtype.kind]
                return
            root._read_as_constant = recorder.homes
            if root._origin is not None and value.dtype.kind in "fc":
                self._read_marked(operand, value)
                return
            operand = value
        slot = store.constant(operand)
        self.slots.append(slot)
        self.values.append(store.values[slot])
        self.active += (False,)

    def _read_marked(self, constant: Array, value: Value) -> None:
        """A constant with an origin is read as a leaf, since only a leaf can carry one."""
        recorder, origin = self.recorder, root_of(constant)._origin
        value = recorder.store.constants.frozen(value) if value.ndim else value
        key = origin, id(value) if value.ndim else value
        variable = recorder.notes.get(key)
        if variable is None:
            variable = recorder.notes[key] = ArrayVariable(make_spec(value.shape, value.dtype))
            variable._checkpoint, variable._origin = value, Origin(variable, [origin])
            if origin.entries is not None:
                variable._origin.entries = origin.entries.flat[views.root_positions(constant)]
        self.slots.append(recorder.slot_of(variable, value))
        self.values.append(value)
        self.active += (True,)

    def applied(self, op: Op) -> Array:
        """Compute `op`, add the node, and give its result."""
        if op.in_place:
            self.values[0] = np.array(self.values[0])
        result = self.apply(op)
        if op.name in _PARTIAL and self.recorder.is_stricter():
            self.add(Success(op), np.True_, depth=1)
        return self.result(op, result)

    def apply(self, op: Op) -> Value:
        try:
            return op.apply(*self.values)
        except Exception as error:
            if isinstance(error, TapeError):
                locate(error, self.recorder.describe(op.name))
            self.failed(op, error)
            raise

    def failed(self, op: Op, error: Exception) -> None:
        """Guard that `op` raises, since the program may catch the error and go on."""
        if self.slots and not isinstance(error, UnsupportedError):
            guard, recorder = Failure(op, error), self.recorder
            self.add(guard, np.True_, depth=1)
            recorder.mishaps.append(Mishap(error, current_source(), 0, guard))

    def add(self, op: Op, result: Value, depth: int = 5) -> int:
        """Add the node, and keep what the derivatives of `op` will read. Gives its slot."""
        recorder, slots, tape = self.recorder, self.slots, self.tape
        store, (source, call) = recorder.store, current_site(depth)
        graph, shape = store.graph, result.shape
        with LOCK:
            kind = graph.kind(op, source, shape, result.dtype, self.active)
            node = len(graph.kinds.codes)
            try:
                # Dropping a scalar would cost more than it saves.
                slot = store.add_result(node, None if shape else result)
                graph.append(kind, slots, slot, recorder.place, call)
                if op.name in margins.WATCHED and margins.has_sides(op, result):
                    graph.sides.add(node, margins.sides(op, self.values, result))
            except KeyboardInterrupt:
                recorder.cut_back(node)
                raise
            if getattr(tape, "_unlisted", None) is None:
                list_block(tape, graph.blocks[node])
        for position in kind.kept:
            if position == OUTPUT:
                recorder.keep(slot, result)
            elif not store.kept[slots[position]]:
                recorder.keep(slots[position], self.values[position])
        return slot

    def variable(self, op: Op, result: Value, depth: int = 5) -> ArrayVariable:
        """As `add`, and gives the block variable."""
        variable: ArrayVariable = self.recorder.store.graph.variables[
            self.add(op, result, depth + 1)
        ]
        return variable

    def result(self, op: Op, result: Value) -> Array:
        """Add the node for a `result` that is already computed, and give it as an array."""
        array = object.__new__(Array)
        array._held, array._shape, array._tape = result, result.shape, self.tape
        array._slot, array._home = self.add(op, result), self.recorder.home
        return array


def view(op: Any, parent: Array, shape: tuple[int, ...], writable: bool = True) -> Array:
    """`op.forward(parent)`, as a view: each of the two sees what is written into the other."""
    if parent._depth >= _LONG_CHAIN:
        parent = _shortened(parent)
    array = object.__new__(Array)
    array._depth, parent._has_views = parent._depth + 1, True
    array._parent, array._root, array._view, array._shape = parent, root_of(parent), op, shape
    if not (writable and parent._writable):
        array._writable = False
    if is_live(parent):
        _record_view(array, working_tape())
    return array


def _shortened(array: Array) -> Array:
    """The same view with fewer between it and the root, as after `u = u.T` in every step."""
    links = [array]
    while (last := links[-1])._parent is not None and views.is_fixed_part(last):
        links.append(last._parent)
    if last._parent is None and (key := views.key_in_root(array)) is not None:
        shorter: Array = view(slicing(last.shape, key), last, array.shape, array._writable)
        return shorter
    layouts = [last._current()]
    for each in reversed(links[:-1]):
        layouts.append(each._view.forward(layouts[-1]))
    wanted = layouts[-1].__array_interface__
    for each, data in zip(reversed(links), layouts):
        if data.__array_interface__ == wanted and each._writable == array._writable:
            return each
    return array


def pin(array: Array) -> None:
    """Guard the taped integers that chose a view, which from now on is a fixed part."""
    for integer in array._chosen_by:
        guarded(integer, INTEGER)
    if annotate_tape():
        array._chosen_by = ()


def _record_view(array: Array, tape: Any) -> None:
    with LOCK:
        if array._chosen_by:
            pin(array)
        node = Node((array._parent,), tape)
        slot = node.add(array._view, array._view.forward(node.values[0]))
        array._known, array._home, array._slot = None, node.recorder.home, slot
        array._tape, array._version = node.tape, array._root._version  # type: ignore[union-attr]


def _slot(array: Array, value: Value, recorder: Recorder, tape: Any) -> int:
    """The slot through which `recorder` reads a taped array."""
    if array._root is not None:
        _renew_view(array, recorder, tape)
    if array._home is recorder.home:
        return array._slot
    variable = array._variable
    if variable is None and array._placeholder is None:
        variable = _resumed(array, recorder) or _leaf(array)
    elif variable is None:
        variable = converted(array, array._held)._variable
        recorder_of(tape, final=True)
    slot: int = (
        variable.slot if variable.home is recorder.home else recorder.slot_of(variable, value)
    )
    return slot


def _renew_view(view: Array, recorder: Recorder, tape: Any) -> None:
    if hasattr(tape, "tape_for"):
        recorder = recorder_of(tape.tape_for([view]))
    variable = view._variable if view._version == root_of(view)._version else None
    # A variable that was handed out may be a control, and so has to stay.
    if variable is None or not (variable.home is recorder.home or variable.owner):
        _record_view(view, tape)


def _resumed(root: Array, recorder: Recorder) -> Any:
    if root._remains is not None and (later := paused.resumed(root, recorder)) is not None:
        root._variable, root._tape = later._variable, later._tape
    return root._variable


def _leaf(array: Array) -> ArrayVariable:
    data = array._current()
    array._variable = variable = ArrayVariable(make_spec(data.shape, data.dtype))
    array._version = root_of(array)._version
    variable._checkpoint, variable.tf_name = data, array.tf_name
    if array._made_at is not None:
        variable.made_at = array._made_at
    root = root_of(array)
    if root._read_as_constant:
        variable.flaw = Flaw(_READ_AS_CONSTANT, root._read_as_constant)
    if root._leaves is not None:
        root._leaves.add(variable)
    if root is not array:
        variable._origin = Origin(variable, origins.of(root))
    elif root._origin is not None:
        variable._origin, root._origin = root._origin, None
        variable._origin.holder = ref(variable)
    unread_controls.note_leaf(variable)
    array._remains = None
    return variable


def hand_out(array: Array) -> Any:
    """Its block variable, for a control, a functional or a foreign block. The array now owns it."""
    with LOCK:
        variable = current_variable(array)
    if isinstance(variable, ArrayVariable):
        variable.owner = ref(array)
        unread_controls.note_handed_out(variable)
    if array._root is not None:
        views.watch(array)
    return variable


def current_variable(array: Array) -> Any:
    """The variable of an array as it is now, with its value. It is made if there is none."""
    root = root_of(array)
    if not root._taped:
        start_taping(root)
    if array._placeholder is not None:
        return array._placeholder
    if root._remains is not None and annotate_tape():
        _resumed(root, recorder_of(working_tape()))
    if root is not array and (array._variable is None or array._version != root._version):
        if annotate_tape() or root._tape is not None:
            _record_view(array, working_tape() if annotate_tape() else root._tape)
        else:
            _leaf(array)
    variable = array._variable or _leaf(array)
    if isinstance(variable, ArrayVariable) and variable._checkpoint is None:
        variable._checkpoint = array._current()
    return variable


def start_taping(root: Array) -> None:
    """Make a constant taped. It gets data of its own, since plain arrays may share the old."""
    root._held, root._taped = root._held.astype(taped_type(root.dtype)), True


def taped_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that a constant takes when it becomes taped: narrow floats widen."""
    return np.promote_types(dtype, float) if dtype.kind in "fc" else dtype


def rebind(array: Array, variable: Any) -> None:
    """Give an array another variable, as foreign blocks and Placeholders do."""
    if array._root is not None:
        raise UnsupportedError("A view cannot get a block variable of its own. Use x.copy().")
    if not array._taped:
        start_taping(array)
    is_placeholder = isinstance(variable, Placeholder)
    array._variable, array._placeholder = (None, variable) if is_placeholder else (variable, None)
    array._read_as_constant, array._remains, array._origin = (), None, None
    array._version += 1


def converted(source: Any, data: Value) -> Array:
    """An array that reads `source`, whose value is `data` now, through a pyadjoint block."""
    block, result = _Conversion(), wrap(data)
    block.add_dependency(source)
    working_tape().add_block(block)
    block.add_output(result.block_variable)
    return result


class _Conversion(pyadjoint.Block):
    """Reads a value that the store does not hold, such as a Placeholder's."""

    tf_name = "array"

    def recompute_component(self, inputs: Any, *rest: Any) -> Any:
        return inputs[0]

    def evaluate_tlm_component(self, inputs: Any, tlm_inputs: Any, *rest: Any) -> Any:
        return tlm_inputs[0]

    def evaluate_adj_component(self, inputs: Any, adj_inputs: Any, *rest: Any) -> Any:
        return adj_inputs[0]

    def evaluate_hessian_component(self, inputs: Any, hessian_inputs: Any, *rest: Any) -> Any:
        return hessian_inputs[0]
