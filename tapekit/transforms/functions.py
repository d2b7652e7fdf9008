"""Records a Python function on a tape of its own, and cuts it from that."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyadjoint

from tapekit.arrays.array import carrier, is_live
from tapekit.arrays.capture import HoistingTape, argument
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import Node, data_of, record
from tapekit.context import THREAD
from tapekit.graph.calls import source_key
from tapekit.graph.origins import Origin
from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Slots, Value, Values
from tapekit.ops import moves
from tapekit.sweeps.closure import Closure
from tapekit.tape.extraction import extracted
from tapekit.tape.path import Path
from tapekit.tape.working import foreign_nodes, pushed, recorder_of, working_tape
from tapekit.transforms.cuts import Alone, Cut, Frame, OnTape
from tapekit.transforms.evaluation import Evaluation

_LEAKED = (
    "This value was computed inside a function that tapekit.grad or its kin differentiate, and is "
    "used outside it or by a later call. Return it from that function, with has_aux=True. If it "
    "is a buffer from outside, let the function write into a copy."
)

_CUTS: WeakValueDictionary[Hashable, Alone] = WeakValueDictionary()
"""Equal cuts are shared, since the steps of a time loop record the same function again and
again."""


class OwnTape(HoistingTape):
    """The tape of one call. It is a whole tape, so foreign blocks and checkpointing work on it."""

    def __init__(self) -> None:
        super().__init__(working_tape() if THREAD.context._annotation_enabled else None)
        if self.enclosing is not None:
            outer, own = recorder_of(self.enclosing), self._recorder
            own.homes, own.store.constants = own.homes + outer.homes, outer.store.constants


def is_recording(operands: Sequence[Any]) -> bool:
    """Whether this thread records. A worker does if an operand belongs to an open tape."""
    context = THREAD.context
    if context._annotation_enabled is None:
        return any(map(is_live, operands)) or context.borrowed_tape() is not None
    return context._annotation_enabled


def is_recording_elsewhere() -> bool:
    """Whether this is a worker, and the main thread records other than inside a transform."""
    tape = pyadjoint.tape._working_tape
    is_on = THREAD.context._annotation_enabled is None and pyadjoint.tape._annotation_enabled
    return bool(is_on) and not isinstance(tape, OwnTape)


def evaluated(
    function: Callable[..., Sequence[Any]], arguments: Sequence[Any], name: str
) -> Evaluation:
    """Record `function` on taped copies of `arguments`. It returns a list of lifted values."""
    is_recording(arguments)  # A worker joins their tape.
    tape = OwnTape()
    recorder = tape._recorder
    with pushed(tape):
        leaves = [argument(recorder, np.asarray(data_of(x), float)) for x in arguments]
        for leaf in leaves:  # With an origin, it shows at once that nothing has left the tape.
            leaf._variable._origin = Origin(leaf._variable)
        results = function(*[record(moves.copy(x.shape, x.dtype, name="array"), x) for x in leaves])
        node = Node([leaves[0], *results])  # The first draws the others in.
    recorder.settle(final=True)
    store, outputs = recorder.store, tuple(node.slots[1:])
    for slot, value in zip(outputs, node.values[1:]):
        recorder.keep(slot, value)
    path = Path(store, tuple([leaf._variable.slot for leaf in leaves]), outputs)
    path.vet()
    nodes, closed_over, lost = behind(path)
    values = [store.values[slot] for slot in path.inputs + closed_over]
    others = [operand_of(store.graph.variables[s], store.values[s]) for s in closed_over]
    operands = [*lifted(arguments), *others]
    is_recorded = is_recording(arguments) and any(map(is_live, operands))
    if is_recorded and store.checkpointing is None and not store.graph.foreign:
        cut, frame = _alone(path, nodes, closed_over, values)
    else:
        cut = OnTape(tape, path, closed_over, foreign_nodes(tape), is_shared=False)
        frame = cut.at(values)
    found = Evaluation(cut, operands, frame)
    found.lost = lost if is_recording(arguments) else []
    if is_recorded:
        found.record(name)
        recorder.home.wiring.refusal = _LEAKED
    return found


def lifted(values: Sequence[Any]) -> list[Any]:
    """Each value as an operand in double precision. None stays None."""
    arrays = [None if value is None else lift(value) for value in values]
    return [x if x is None or x.dtype == float else x.astype(float) for x in arrays]


def behind(path: Path) -> tuple[set[int], Slots, list[Origin]]:
    """The nodes of a path, the other taped leaves that they read, and the foreign ones' origins."""
    graph, wiring = path.store.graph, path.store.graph.wiring
    ends = [*(path.outputs or ()), *path.guards()]
    nodes = wiring.upstream(ends, path.inputs)
    read = sorted(wiring.read_by(nodes).union(ends).difference(path.inputs))
    leaves = [s for s in read if wiring.producer[s] == LEAF and graph.variables[s] is not None]
    lost = [wiring.origins[s] for s in leaves if graph.specs[s] is None and s in wiring.origins]
    return nodes, tuple([slot for slot in leaves if graph.specs[slot] is not None]), lost


def operand_of(variable: Any, value: Value) -> Any:
    """A taped array that reads `variable`, and holds its stored `value`."""
    return carrier(variable, np.float64(value) if type(value) is float else value)


def cut_alone(path: Path, nodes: set[int], others: Slots) -> tuple[Alone, dict[int, int]]:
    """The `nodes` of a path as a function of its inputs and `others`, and the new slots."""
    function, slots = extracted(path.store, nodes, path.inputs + others, path.outputs or ())
    return Alone(function, tuple([slots[slot] for slot in path.guards()])), slots


def _alone(path: Path, nodes: set[int], closed_over: Slots, values: Values) -> tuple[Cut, Frame]:
    old, outputs = path.store, path.outputs or ()
    cut, slots = cut_alone(path, nodes, closed_over)
    function = cut.function
    if not function.graph.has_tests:  # Those remember their sides as they were recorded.
        cut = _CUTS.setdefault((_outline(function), cut.guards), cut)
    known = {
        slots[s]: old.values[s] for s in slots if function.store.kept[slots[s]] or s in outputs
    }
    is_whole = all(value is not None for value in known.values())
    return cut, cut.at(values, known if is_whole else None)


def _outline(function: Closure) -> Hashable:
    """A key that is equal for equal functions. Equal constant arrays are one object already."""
    graph = function.graph
    values = [id(x) if np.ndim(x) else repr(x) for x in function.store.values if x is not None]
    lines = [source_key(source) for source in graph.sources]
    parts = graph.ops, graph.wiring.inputs, graph.specs, function.outputs, values, lines
    return len(function.inputs), *[(*part,) for part in parts]
