"""Applies an operation to arrays, and puts it on the working tape."""

from __future__ import annotations

import sys
from typing import Any
from weakref import ref

import numpy as np
import pyadjoint
from pyadjoint import annotate_tape
from pyadjoint.placeholder import Placeholder

from tapekit.arrays import callers, origins, paused, unread_controls, views
from tapekit.arrays.array import Array, is_live, is_taped, root_of, wrap
from tapekit.arrays.variable import ArrayVariable, Flaw
from tapekit.context import LOCK, locked
from tapekit.errors import InputError, TapeError, UnsupportedError, locate
from tapekit.graph.calls import current_site, current_source
from tapekit.graph.origins import Origin
from tapekit.ir.op import OUTPUT, Op
from tapekit.ir.types import Value, make_spec
from tapekit.ops.discrete import INTEGER, STOP_GRADIENT, Failure, Guard, Success
from tapekit.ops.elementwise import elementwise
from tapekit.ops.indexing import slicing
from tapekit.ops.rules import Rule
from tapekit.sweeps.slivers import margins
from tapekit.tape.blocks import OpBlock
from tapekit.tape.mishaps import Mishap
from tapekit.tape.recorder import Recorder
from tapekit.tape.working import add_node, recorder_of, working_tape

_PARTIAL = {"divide", "reciprocal", "power", "sqrt", "exp", "expm1", "sinh", "cosh"}
_PARTIAL |= {"log", "log2", "log10", "log1p", "arcsin", "arccos", "arccosh", "arctanh"}
"""What programs guard with `np.errstate`. Asking for its state at every node would cost a fifth."""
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
    if not any(map(is_live, operands)):
        return _unrecorded(op, operands)
    node = Node(operands)
    if op.in_place:
        node.values[0] = np.array(node.values[0])
    result = node.apply(op)
    if op.name in _PARTIAL and node.recorder.is_stricter():
        node.variable(Success(op), np.True_, depth=1)
    return node.result(op, result)


def apply_rule(rule: Rule, *operands: Any) -> Any:
    """An elementwise rule, on lifted operands."""
    if rule.real and any(operand.dtype.kind == "c" for operand in operands):
        library = "np" if hasattr(np, rule.name) else "scipy.special"
        raise UnsupportedError(
            f"{library}.{rule.name} has no derivative for complex values. "
            f"Apply it to .real or abs()."
        )
    try:
        op = elementwise(rule, tuple([operand.shape for operand in operands]))
    except ValueError:
        shapes = " ".join(str(operand.shape) for operand in operands)
        raise InputError(f"operands could not be broadcast together with shapes {shapes}") from None
    return record(op, *operands)


def guarded(array: Any, guard: Guard) -> Value:
    """The plain value of something that steers the program. A replay that changes it raises."""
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
    """What was computed off the tape. It stays an `Array` if a taped value may be written in."""
    is_array = type(result) is np.ndarray
    if not (is_array or isinstance(result, np.generic)) or result.dtype.kind not in "fc":
        return result
    return wrap(result, taped) if taped or (is_array and result.ndim) else result


def note_constants(operands: Any) -> None:
    """These are read as constants. The working tape remembers, in case one becomes a control."""
    origins.note_conversion(operands)
    if annotate_tape():
        homes = recorder_of(working_tape()).homes
        for operand in operands:
            is_constant = isinstance(operand, Array) and not root_of(operand)._taped
            if is_constant and homes[0] not in root_of(operand)._read_as_constant:
                root_of(operand)._read_as_constant = homes


class Node:
    """A node in the making: its operands are in the graph, and its output is not."""

    __slots__ = ("active", "recorder", "slots", "tape", "values")

    def __init__(self, operands: Any, tape: Any = None) -> None:
        tape = working_tape() if tape is None else tape
        if hasattr(tape, "tape_for"):  # See arrays/capture.py.
            tape = tape.tape_for(operands)
        self.tape = tape
        self.values: list[Value] = []
        self.slots: list[int] = []
        self.active: list[bool] = []
        with LOCK:
            self.recorder = recorder = recorder_of(tape)
            try:
                self._read(operands)
            except KeyboardInterrupt:
                recorder.cut_back(len(recorder.store.graph.ops))
                raise

    def _read(self, operands: Any) -> None:
        recorder, store = self.recorder, self.recorder.store
        for operand in operands:
            if isinstance(operand, Array):
                root = operand if operand._root is None else operand._root
                value = operand._current()
                if root._taped:
                    variable = operand._variable
                    if variable is None or root is not operand:
                        variable = _variable(operand, recorder, self.tape)
                    is_own = variable.home is recorder.home
                    self.slots.append(
                        variable.slot if is_own else recorder.slot_of(variable, value)
                    )
                    self.values.append(value)
                    self.active.append(variable.spec.continuous)
                    continue
                root._read_as_constant = recorder.homes
                if root._origin is not None and value.dtype.kind in "fc":
                    self._read_marked(operand, value)
                    continue
                operand = value
            slot = store.constant(operand)
            self.slots.append(slot)
            self.values.append(store.values[slot])
            self.active.append(False)

    def _read_marked(self, constant: Array, value: Value) -> None:
        """A constant that was computed from taped values is a leaf, which can have an origin."""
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
        self.active.append(True)

    def apply(self, op: Op) -> Value:
        try:
            return op.apply(*self.values)
        except Exception as error:
            if isinstance(error, TapeError):
                locate(error, self.recorder.describe(op.name))
            self.failed(op, error)
            raise

    def failed(self, op: Op, error: Exception) -> None:
        """The program may catch the error, and then its path holds only where `op` raises."""
        if self.slots and not isinstance(error, UnsupportedError):
            guard, recorder = Failure(op, error), self.recorder
            self.variable(guard, np.True_, depth=1)
            recorder.mishaps.append(Mishap(error, current_source(), 0, guard))

    def variable(self, op: Op, result: Value, depth: int = 5) -> ArrayVariable:
        """Add the node, and keep what the derivatives of `op` will read."""
        recorder, slots = self.recorder, tuple(self.slots)
        store, graph = recorder.store, recorder.store.graph
        spec = make_spec(result.shape, result.dtype)
        variable = ArrayVariable(spec)
        variable.home = recorder.home
        if op.name in margins.WATCHED and margins.has_sides(op.name, result):
            variable.sides = margins.sides(op, self.values, result)
        # Dropping a scalar would cost more than it saves.
        kept = None if spec.shape else result
        with LOCK:
            node = len(graph.ops)
            try:
                variable.slot = slot = store.add_slot(variable, spec, kept, node)
                block = OpBlock(graph.variables, slots, slot)
                block.op = op
                source, call = current_site(depth)
                graph.add_node(op, block, slots, (slot,), recorder.place, source, call)
            except KeyboardInterrupt:
                recorder.cut_back(node)
                raise
            add_node(self.tape, block)
        for position in op.kept(tuple(self.active)):
            if position == OUTPUT:
                recorder.keep(slot, result)
            elif not store.kept[slots[position]]:
                recorder.keep(slots[position], self.values[position])
        return variable

    def result(self, op: Op, result: Value) -> Array:
        array = object.__new__(Array)
        array._held, array._shape = result, result.shape
        array._variable, array._tape = self.variable(op, result), self.tape
        return array


def view(op: Any, parent: Array, shape: tuple[int, ...], writable: bool = True) -> Array:
    """`op.forward(parent)`, as an alias: each of the two sees what is written into the other."""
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


@locked
def _record_view(array: Array, tape: Any) -> None:
    if array._chosen_by:
        pin(array)
    node = Node([array._parent], tape)
    array._variable = node.variable(array._view, array._view.forward(node.values[0]))
    array._tape, array._version = node.tape, root_of(array)._version


def _variable(array: Array, recorder: Recorder, tape: Any) -> Any:
    """The variable through which `recorder` reads a taped array."""
    variable = array._variable
    if array._root is None:
        if array._placeholder is None:
            return _resumed(array, recorder) or _leaf(array)
        variable = converted(array, array._held)._variable
        recorder_of(tape, final=True)
        return variable
    if hasattr(tape, "tape_for"):
        recorder = recorder_of(tape.tape_for([array]))
    is_current = variable is not None and array._version == array._root._version
    # A variable that was handed out may be a control, and so has to stay.
    if not (is_current and (variable.home is recorder.home or variable.owner)):
        _record_view(array, tape)
    return array._variable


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
    """The block variable, for a control, a functional or a foreign block."""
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
    """An array that reads `source`, whose value is `data` now, through its block variable."""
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
