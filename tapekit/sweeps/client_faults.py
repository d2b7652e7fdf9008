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
from tapekit.ops.clients import client_of, is_dolfinx_vector


@contextmanager
def mended(block: Any, method: str) -> Iterator[None]:
    """Around a call of a block's method, once its variables hold the sweep's state."""
    with ExitStack() as undo:
        for remedy in _REMEDIES.get((client_of(block), type(block).__name__, method), ()):
            remedy(block, undo)
        yield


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
    """It assembles several forms into one vector, and each time adds the ghost entries to their
    owners, also those that are there only as copies of the sum so far."""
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
    """The adjoint of a scalar that is spread over a field sums only this rank's entries."""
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
    """A part that is overwritten by a value without a tangent would keep its old one."""
    part = block.get_dependencies()[0]
    if part.tlm_value is None:
        part.tlm_value = part.output._ad_init_zero()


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
    ("firedrake", "FunctionAssignBlock", "evaluate_adj"): [_sum_over_ranks],
    ("firedrake", "FunctionAssignBlock", "evaluate_hessian"): [
        _refuse_a_curved_assignment,
        _sum_over_ranks,
    ],
    ("firedrake", "DirichletBCBlock", "evaluate_adj"): [_sum_over_ranks],
    ("firedrake", "DirichletBCBlock", "evaluate_hessian"): [_sum_over_ranks],
    ("firedrake", "FunctionMergeBlock", "evaluate_tlm"): [_zero_the_new_part],
}
