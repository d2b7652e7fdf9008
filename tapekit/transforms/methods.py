"""Puts the results of a functional's own methods on the working tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from pyadjoint import get_working_tape, stop_annotating
from pyadjoint.enlisting import Enlist

from tapekit.arrays import nests
from tapekit.arrays.array import Array, carrier, is_live, is_taped
from tapekit.arrays.lifting import as_float, lift
from tapekit.arrays.recording import current_variable
from tapekit.arrays.variable import ArrayVariable
from tapekit.context import THREAD
from tapekit.graph.origins import Origin
from tapekit.ir.types import Slots
from tapekit.sweeps.store import Store
from tapekit.tape import results
from tapekit.tape.arguments import one_each, one_weight_each
from tapekit.tape.working import recorder_of
from tapekit.transforms.evaluation import Evaluation
from tapekit.transforms.functionals import Piece, can_be_cut, inside, operand_at, piece_of, whole
from tapekit.transforms.functions import is_recording, lifted


class _SetFrom(list[Origin]):
    """The origins of a control that was set from the taped value `operand`."""

    operand: Any


def _recorded(f: Any, method: str, result: Any, args: Any, kwargs: Any) -> Any:
    """`result` as taped values. None if it is a constant, or if it cannot be recorded."""
    if get_working_tape() is None or not can_be_cut(f):
        return None
    return _METHODS[method](f, result, *args, **kwargs)


def note_taken(f: Any, values: Sequence[Any]) -> None:
    """The controls of `f` are at `values`, so its results depend on what is taped among those."""
    store, is_outside = f._path.store, get_working_tape() is None or not _is_inside(f)
    for slot, value in zip(f._path.inputs, values):
        if found := results.Origins.of(value):
            store.set_from[slot] = taken = _SetFrom(found)
            is_operand = is_outside and is_taped(value := lift(value))
            taken.operand = _snapshot(value) if is_operand else None


def taped_point(f: Any) -> list[Any]:
    """The controls at the point. Those that the working tape has computed are taped."""
    path, homes = f._path, recorder_of(get_working_tape()).homes

    def value(slot: int, variable: Any, plain: Any) -> Any:
        if slot not in path.store.set_from and variable.home in homes:
            return operand_at(path, slot)
        return plain if (taken := _taken(f, slot)) is None else taken

    with stop_annotating():
        point = [np.asarray(control, float) for control in f._point()]
    return list(map(value, path.inputs, f._control_variables, point))


def _call(f: Any, result: Any, values: Any) -> Any:
    if not results.Origins.of(values) or _is_inside(f):  # Its own tape has just moved.
        return None
    given = lifted(one_each(values, f._control_variables, "control"))
    if not any(map(is_live, given)):
        return None
    piece = piece_of(f, whole)
    with f._path.store.turns.lock:
        if f._path.store.turns.mover == THREAD.context.key:
            note_taken(f, given)
    found = _on_the_tape(f, piece, [*given, *[operand_at(piece.path, s) for s in piece.others]])
    return _like_outputs(f, found.values(_all(f), _listed(f._functionals, result)))


def _derivative(f: Any, result: Any, adj_input: Any = 1.0, apply_riesz: bool = False) -> Any:
    if f._alters_derivatives or (found := _evaluation(f, adj_input)) is None:
        return None
    known = _listed(f.controls, result)
    return like_controls(
        f, found.action(_all(f), _wanted(f, found), _weights(f, adj_input), None, known)
    )


def _tlm(f: Any, result: Any, m_dot: Any) -> Any:
    if (found := _evaluation(f, m_dot)) is None:
        return None
    known = _listed(f._functionals, result)
    return _like_outputs(f, found.action(_all(f), None, (), _along(f, found, m_dot), known))


def _hessian(
    f: Any,
    result: Any,
    m_dot: Any,
    hessian_input: Any = None,
    evaluate_tlm: bool = True,
    apply_riesz: bool = False,
    *,
    adj_input: Any = None,
) -> Any:
    m_dot = f._last_direction if m_dot is None else m_dot
    adj_input = f._last_weights if adj_input is None else adj_input
    found = _evaluation(f, m_dot, hessian_input, adj_input)
    if found is None:
        return None
    weights, along, wanted = _weights(f, adj_input), _along(f, found, m_dot), _wanted(f, found)
    known = _listed(f.controls, result) if hessian_input is None else None
    parts = found.action(_all(f), wanted, weights, along, known)
    if hessian_input is not None:
        parts = list(map(np.add, parts, found.action(_all(f), wanted, _weights(f, hessian_input))))
    return like_controls(f, parts)


def _jacobian(f: Any, result: Any, sparse: bool = False) -> Any:
    if sparse or (found := _evaluation(f)) is None:
        return None
    known = chain.from_iterable(_listed(f.controls, row) for row in _listed(f._functionals, result))
    blocks = iter(found.blocks(_all(f), _wanted(f, found), 1, list(known)))
    rows = [f.controls.delist([next(blocks) for _ in f.controls]) for _ in f._outputs]
    return f._functionals.delist(rows)


_METHODS: dict[str, Callable[..., Any]] = {
    "__call__": _call,
    "derivative": _derivative,
    "tlm": _tlm,
    "hessian": _hessian,
    "jacobian": _jacobian,
}


def _evaluation(f: Any, *seeds: Any) -> Evaluation | None:
    """The recorded evaluation at the point, or None if no control and no seed is taped."""
    path, store = f._path, f._path.store
    given = list(filter(nests.is_recording, _flat(seeds)))
    is_set = [slot in store.set_from and _taken(f, slot) is None for slot in path.inputs]
    if all(is_set) and not given:
        return None
    piece = piece_of(f, inside if (is_inside := _is_inside(f)) else whole)
    if piece is None or (is_inside and _follows_a_move(f, piece.others)):
        return None
    with store.turns.lock:
        store.turns.refuse_overtaken()
        operands = [
            operand_at(path, slot) if (taken := _taken(f, slot)) is None else taken
            for slot in path.inputs + piece.others
        ]
    return _on_the_tape(f, piece, operands) if is_recording(given) else None


def _on_the_tape(f: Any, piece: Piece, operands: list[Any]) -> Evaluation:
    found = Evaluation(piece.cut, operands, scale=float(f.scale))
    found.lost = piece.lost
    found.record("functional")
    found.allow_looks(any(_taken(f, slot) is not None for slot in f._path.inputs))
    return found


def _like_outputs(f: Any, parts: list[Any]) -> Any:
    return f._functionals.delist(list(map(_like, f._output_variables, parts)))


def like_controls(f: Any, parts: list[Any]) -> Any:
    return f.controls.delist(list(map(_like, f._control_variables, parts)))


def _like(variable: Any, part: Any) -> Any:
    return part if isinstance(variable, ArrayVariable) else as_float(part)


def _is_inside(f: Any) -> bool:
    return f._recorder.home in recorder_of(get_working_tape()).homes


def _follows_a_move(f: Any, others: Slots) -> bool:
    """Whether a computed operand differs at the point from the value that is being recorded."""
    store, wiring = f._path.store, f._path.store.graph.wiring
    slots = [s for s in f._path.inputs + others if s not in store.set_from]
    moved = store.set_from.keys()
    return bool(moved) and not moved.isdisjoint(wiring.read_by(wiring.upstream(slots)))


def _taken(f: Any, slot: int) -> Any:
    """The taped value that an input was set from, if the working tape can still read that."""
    operand = getattr(f._path.store.set_from.get(slot), "operand", None)
    if operand is None or operand._variable.home is None:
        return operand
    return operand if operand._variable.home in recorder_of(get_working_tape()).homes else None


def _flat(seeds: Any) -> Any:
    for seed in seeds:
        if isinstance(seed, list | tuple):
            yield from _flat(seed)
        elif results.Origins.of(seed):
            yield seed


def _all(f: Any) -> Slots:
    return tuple(range(len(f._outputs)))


def _wanted(f: Any, found: Evaluation) -> tuple[bool, ...]:
    return tuple([k < len(f.controls) for k in range(len(found.operands))])


def _listed(like: Enlist, result: Any) -> list[Any]:
    return list(result) if like.listed else [result]


def _weights(f: Any, given: Any) -> list[Any]:
    variables = f._output_variables
    each = lifted([0.0 if w is None else w for w in one_weight_each(given, variables)])
    shapes = [variable.spec.shape for variable in variables]
    return [w if w.shape == shape else w * np.ones(shape) for w, shape in zip(each, shapes)]


def _along(f: Any, found: Evaluation, given: Any) -> list[Any]:
    each = lifted(one_each(given, f._control_variables, "control"))
    if all(direction is None for direction in each):
        each[0] = np.zeros(f._control_variables[0].spec.shape)[()]
    return [*each, *[None] * (len(found.operands) - len(each))]


def _callers(functional: Any) -> list[Store]:
    """The stores that are being recorded, but for the functional's own."""
    tapes = filter(None, [get_working_tape(), *THREAD.context.open_tapes()])
    recorders = (home.recorder() for tape in tapes for home in recorder_of(tape).homes)
    own = getattr(functional, "_recorder", None)
    return [each.store for each in recorders if own and each and each is not own]


def _snapshot(value: Any) -> Any:
    if is_taped(value):
        return carrier(current_variable(value), value._current())
    if isinstance(value, Array) and (found := results.Origins.of(value)):
        return results.Origins.marked(np.array(value._current()), found, "")
    return None


results.Recording.of, results.Recording.snapshot = _recorded, _snapshot
results.Recording.callers = _callers
