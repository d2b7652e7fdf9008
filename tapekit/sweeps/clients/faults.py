"""Mends or refuses what blocks of Firedrake and DOLFINx would get silently wrong.

Each remedy stays right if the client mends the fault itself.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from pyadjoint import get_working_tape

from tapekit.errors import MissingRuleError
from tapekit.ops.clients import client_of, is_client_function, is_condition, is_dolfinx_vector
from tapekit.sweeps.clients.entries import owned, with_owned
from tapekit.sweeps.clients.notes import Outside, notes_of

ASSEMBLED_LOAD = "Give the solve its load as a form, and not as an assembled Cofunction."


@contextmanager
def mended(block: Any, method: str) -> Iterator[None]:
    """Applies the remedies around one call of a block's method.

    Its variables are set up already.
    """
    with ExitStack() as undo:
        if notes := notes_of(block):
            for outside, entries in notes.outside:
                if outside.has_varied and outside.writer is None:
                    lend_outside(outside, entries, undo)
        for remedy in _REMEDIES.get((client_of(block), type(block).__name__, method), ()):
            remedy(block, undo)
        yield


def lend_outside(outside: Outside, entries: Any, undo: ExitStack) -> None:
    """Until `undo` ends, give a constant the `entries` that it had at the block's time step."""

    def put(values: Any) -> None:
        outside.array()[outside.where] = values

    undo.callback(put, np.array(outside.array()[outside.where]))
    put(entries)


def remedy_for(block: Any, method: str) -> str | None:
    """What to do if this method of a client's block raises an error of its own."""
    if client_of(block) != "firedrake" or method == "recompute":
        return None
    if type(block).__name__ == "DirichletBCBlock":
        return "Give the condition a function as its value. For a number, Function(R).assign(x)."
    return ASSEMBLED_LOAD if is_client_function(getattr(block, "rhs", None)) else None


def announce_point(block: Any, point: object) -> None:
    """Make a Firedrake solver with a constant Jacobian assemble it once at each point.

    It does so only when the working tape has counted exactly one replay since its last solve. That
    fails after a replay that skipped it, and in one that a derivative starts.
    """
    solvers = getattr(block, "_ad_solvers", None)
    if solvers is not None:
        is_new, solvers["tapekit"] = solvers.get("tapekit") != point, point
        solvers["recompute_count"] = get_working_tape().recompute_count - is_new


def _replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _count_ghosts_once(block: Any, undo: ExitStack) -> None:
    """Zero the ghost entries before each assembly.

    The block assembles several forms into one vector, and each time adds the ghosts to their
    owners, also those that only hold copies of the sum so far.
    """
    module = sys.modules[type(block).__module__]
    assemble = module.assemble_compiled_form

    def onto_owned_entries(form: Any, tensor: Any = None) -> Any:
        if is_dolfinx_vector(tensor):
            tensor.array[tensor.index_map.size_local * tensor.block_size :] = 0
        return assemble(form, tensor)

    _replace(undo, module, "assemble_compiled_form", onto_owned_entries)


def _is_uniform(value: Any) -> bool:
    """Whether it is one number, which every rank holds."""
    if isinstance(value, float):
        return True
    return not getattr(value, "ufl_shape", True) and value.ufl_element().family() == "Real"


def _sum_over_ranks(block: Any, undo: ExitStack) -> None:
    """The block's adjoint of a scalar that is spread over a field sums one rank's entries only."""
    target, sources = block.get_outputs()[0].output, block.get_dependencies()
    if getattr(block, "expr", None) is not None or not sources:
        return
    source, space = sources[0].output, target.function_space()
    comm = space.mesh().comm
    if comm.size == 1 or not _is_uniform(source) or space.ufl_element().family() == "Real":
        return
    component = block.evaluate_adj_component

    def summed(inputs: Any, adj_inputs: Any, *rest: Any) -> Any:
        result, fields = component(inputs, adj_inputs, *rest), adj_inputs
        if isinstance(conditions := adj_inputs[0], list):
            fields = [type(source)(block.parent_space) for _ in conditions]
            for condition, field in zip(conditions, fields):
                condition.apply(field)
        total = comm.allreduce(sum(np.sum(part.data_ro) for f in fields for part in f.dat))
        if isinstance(source, float):
            return total
        result.dat.data[...] = total
        return result

    _replace(undo, block, "evaluate_adj_component", summed)


def _zero_the_new_part(block: Any, undo: ExitStack) -> None:
    """A part that is overwritten by a value without a tangent would keep its old tangent."""
    part = block.get_dependencies()[0]
    if part.tlm_value is None:
        part.tlm_value = part.output._ad_init_zero()


def _spread_a_float(block: Any, undo: ExitStack) -> None:
    """The tangent of a function that was set to a float would be a float, which no block takes."""
    if not any(isinstance(variable.output, float) for variable in block.get_dependencies()):
        return
    component = block.evaluate_tlm_component

    def spread(inputs: Any, tangents: Any, variable: Any, *rest: Any) -> Any:
        tangent, like = component(inputs, tangents, variable, *rest), variable.output
        is_float = isinstance(tangent, float)
        return with_owned(like, np.full(owned(like).size, float(tangent))) if is_float else tangent

    _replace(undo, block, "evaluate_tlm_component", spread)


def _lend_boundary_values(block: Any, undo: ExitStack) -> None:
    """A solver object replays with the user's own conditions, and so with their latest values."""
    for variable in block.get_dependencies():
        if is_condition(condition := variable.output):
            saved = variable.saved_output
            if saved is not condition:
                _replace(undo, condition, "_function_arg", saved.function_arg)
                _replace(undo, condition, "_function_arg_update", lambda: None)


def _refuse_a_curved_assignment(block: Any, undo: ExitStack) -> None:
    varying = {id(v.output) for v in block.get_dependencies() if v.is_control_dependent}

    def degree(expression: Any) -> int:
        kind, degrees = type(expression).__name__, list(map(degree, expression.ufl_operands))
        if not degrees:
            return int(id(expression) in varying)
        if kind == "Product":
            return sum(degrees)
        if kind == "Division":
            return degrees[0] + 2 * degrees[1]
        return max(degrees) * (2 if kind == "Power" else 1)

    if block.expr is not None and degree(block.expr) > 1:
        raise MissingRuleError(
            "This assign is not linear in what depends on the controls, and its block leaves the "
            "second derivative out. Use interpolate for this expression."
        )


_REMEDIES: dict[tuple[str | None, str, str], list[Callable[[Any, ExitStack], None]]] = {
    ("dolfinx_adjoint", "LinearProblemBlock", "evaluate_hessian"): [_count_ghosts_once],
    ("dolfinx_adjoint", "NonlinearProblemBlock", "evaluate_hessian"): [_count_ghosts_once],
    ("dolfinx_adjoint", "FunctionAssignBlock", "evaluate_hessian"): [_refuse_a_curved_assignment],
    ("dolfinx_adjoint", "FunctionAssignBlock", "evaluate_tlm"): [_spread_a_float],
    ("firedrake", "FunctionAssignBlock", "evaluate_tlm"): [_spread_a_float],
    ("firedrake", "FunctionAssignBlock", "evaluate_adj"): [_sum_over_ranks],
    ("firedrake", "FunctionAssignBlock", "evaluate_hessian"): [
        _refuse_a_curved_assignment,
        _sum_over_ranks,
    ],
    ("firedrake", "DirichletBCBlock", "evaluate_adj"): [_sum_over_ranks],
    ("firedrake", "DirichletBCBlock", "evaluate_hessian"): [_sum_over_ranks],
    ("firedrake", "NonlinearVariationalSolveBlock", "recompute"): [_lend_boundary_values],
    ("firedrake", "FunctionMergeBlock", "evaluate_tlm"): [_zero_the_new_part],
}
