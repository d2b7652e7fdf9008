"""Finds what a client's block reads without declaring it, from its forms and its conditions."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from pyadjoint import OverloadedType

from tapekit.graph.graph import Graph
from tapekit.ops.clients import (
    client_of,
    conditions_of,
    is_client_function,
    is_first_guess,
    memories_of,
)
from tapekit.sweeps.clients.entries import GROSS, owned, saved_entries
from tapekit.sweeps.clients.notes import Hidden, Notes, Outside, noted, notes_of

BY_MASK = (
    "Write it as u.interpolate(mask * new + (1 - mask) * u), with a function `mask` that is 1 on "
    "those nodes and was set under stop_annotating()."
)
NUMBER = (
    "reads a taped number as a constant: in an expression, a Constant or `val=`. Assign the "
    "number to a function on the real space and use that: Function(R).assign(x), or assign(x, c) "
    "with a dolfinx_adjoint.Constant. If a constant is meant, write float(x)."
)
_BOUNDARY_VALUE = (
    "has a boundary value that follows a control, and the condition does not declare it. "
    "Interpolate the value into a function first, and make a new DirichletBC from that function."
)
_PLAIN_CONDITION = (
    "has a plain dolfinx.fem.dirichletbc whose value follows a control, and no derivative crosses "
    "that. Use dolfinx_adjoint.dirichletbc."
)
_SHARED = (
    "reads entries that were recorded under another function, such as a component w.sub(0) of a "
    "vector, or one that shares its data. Build a vector with w.interpolate(as_vector([...])), and "
    "copy a function with assign."
)
_IN_PLACE = (
    "solves into a coefficient of its own form, whose boundary values Firedrake sets beforehand "
    "without recording it. Solve into another function, and assign that."
)
_ASSIGN = "FunctionAssignBlock"


class TapedLiteral(float):
    """Stands for an `AdjFloat` in a UFL expression. It equals no number, or UFL would drop it."""

    variable: Any

    def __new__(cls, value: float, variable: Any) -> TapedLiteral:
        self = super().__new__(cls, value)
        self.variable = variable
        return self

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, TapedLiteral) and other.variable is self.variable
        return is_alike and float.__eq__(self, other)

    __hash__ = float.__hash__

    def __neg__(self) -> TapedLiteral:
        return TapedLiteral(-float(self), self.variable)

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


class Reads:
    """Finds the undeclared reads of the blocks of one recording."""

    def __init__(self) -> None:
        self._outside: dict[Any, Outside] = {}
        self._writers: dict[int, Any] = {}
        """By the id of what holds entries: the variable that was last written there."""

    def note(self, block: Any, is_as_recorded: bool) -> None:
        """Call it as the block is recorded, while the user's objects hold what it reads."""
        notes, declared = noted(block), block.get_dependencies()
        for variable in declared:
            if not is_first_guess(block, variable):
                notes.hidden += earlier.hidden if (earlier := notes_of(variable)) else ()
                # The blocks on a part are recorded when the whole has been written already.
                if is_as_recorded and not hasattr(block, "sub_idx") and _has_changed(variable):
                    notes.changed.append(variable)
        if not client_of(block):
            return
        names = "lhs", "rhs", "_lhs", "_rhs", "form", "expr"
        for expression in (vars(block).get(name) for name in names):
            self._note_terminals(notes, _constants(expression), declared, NUMBER)
        for condition in conditions_of(block):
            if hasattr(condition, "_original_arg"):
                own = condition.block.get_dependencies() if condition.block else ()
                terminals = _terminals(condition._original_arg)
                self._note_terminals(notes, terminals, own, _BOUNDARY_VALUE)
                if getattr(block, "linear", False):
                    solved = (v for v in declared if v.output is block.func)
                    notes.hidden += [Hidden(v, _IN_PLACE, condition) for v in solved]
            elif hasattr(condition, "dof_indices") and not isinstance(condition, OverloadedType):
                self._note_plain(notes, condition)

    def note_shared(self, graph: Graph, node: int) -> None:
        """Note what a node's block reads through memory that another function has written."""
        block, producer = graph.blocks[node], graph.wiring.producer
        notes, kind = noted(block), type(block).__name__
        for outside, _ in notes.outside:
            for memory in memories_of(getattr(outside.owner, "g", None)):
                writer = self._writers.get(id(memory))
                # Only an assign replays into the user's own function.
                is_live = type(writer and graph.blocks[producer[writer.slot]]).__name__ == _ASSIGN
                outside.writer = writer if is_live else None
                notes.hidden.append(Hidden(writer or memory, _PLAIN_CONDITION, None, is_live))
        if kind not in ("FunctionMergeBlock", "MeshInputBlock"):
            for variable, slot in zip(block.get_dependencies(), graph.wiring.inputs[node]):
                memories = () if is_first_guess(block, variable) else memories_of(variable.output)
                for writer in filter(None, (self._writers.get(id(each)) for each in memories)):
                    if producer[writer.slot] > producer[slot]:
                        notes.hidden.append(Hidden(writer, _SHARED))
        if kind not in ("SubfunctionBlock", "MeshInputBlock"):
            for variable in block.get_outputs():
                self._writers.update(dict.fromkeys(map(id, memories_of(variable.output)), variable))

    def _note_terminals(self, notes: Notes, terminals: list[Any], declared: Any, text: str) -> None:
        for terminal in terminals:
            variable = _variable(terminal)
            if variable in declared:
                continue
            if variable is not None:
                is_function = hasattr(terminal, "function_space") and terminal.function_space()
                notes.hidden.append(Hidden(variable, text if is_function else NUMBER))
            if type(getattr(terminal, "dat", None)).__name__ in ("Global", "Constant"):
                self._note_outside(notes, terminal, lambda t=terminal: t.dat.data)
            elif hasattr(terminal, "_cpp_object"):
                self._note_outside(notes, terminal, lambda t=terminal: t.value)

    def _note_plain(self, notes: Notes, condition: Any) -> None:
        value = getattr(condition.g, "_cpp_object", condition.g)
        if not hasattr(value, "x"):
            self._note_outside(notes, value, lambda: value.value)
            return
        space = getattr(condition.function_space, "_cpp_object", condition.function_space)
        where = condition.dof_indices()[0] if space is value.function_space else ...
        self._note_outside(notes, condition, lambda: value.x.array, where)

    def _note_outside(self, notes: Notes, owner: Any, array: Any, where: Any = ...) -> None:
        outside = self._outside.setdefault(id(owner), Outside(owner, array, where))
        notes.outside.append((outside, outside.read()))


def _has_changed(variable: Any) -> bool:
    if not is_client_function(variable.output) or not hasattr(variable, "raw") or variable.moved:
        return False
    saved, now = saved_entries(variable), owned(variable.output)
    if saved is None or np.array_equal(saved, now):
        return False
    return bool(np.abs(now - saved).max() > GROSS * np.abs([now, saved]).max())


def taped_in(expression: Any) -> list[Any]:
    """The block variables of all terminals of a UFL expression."""
    return [v for terminal in _terminals(expression) if (v := _variable(terminal)) is not None]


def _variable(terminal: Any) -> Any:
    if isinstance(terminal, OverloadedType):
        return terminal.block_variable
    return getattr(getattr(terminal, "_value", None), "variable", None)


def _terminals(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [terminal for part in value for terminal in _terminals(part)]
    if isinstance(value, OverloadedType):
        return [value]
    return _extracted(value, "Coefficient", "ConstantValue")


def _constants(form: Any) -> list[Any]:
    if isinstance(form, list | tuple):
        return [terminal for part in form for terminal in _constants(part)]
    cache = getattr(form, "_cache", {})  # A time loop solves with one form again and again.
    if "tapekit" not in cache:
        cache["tapekit"] = _extracted(form, "Constant", "ConstantValue")
    constants: list[Any] = cache["tapekit"]
    return constants


def _extracted(expression: Any, *kinds: str) -> list[Any]:
    classes = sys.modules["ufl.classes"]
    is_slate = type(expression).__module__.startswith("firedrake.slate")
    if is_slate or not isinstance(expression, classes.Expr | classes.BaseForm):
        return []
    extract = sys.modules["ufl.algorithms.analysis"].extract_type
    return list(extract(expression, tuple(getattr(classes, kind) for kind in kinds)))
