"""Firedrake's blocks, as the shortcuts see them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import firedrake as fd
import numpy as np
import ufl
from firedrake.adjoint_utils import blocks
from firedrake.adjoint_utils.blocks.solving import extract_subfunction
from firedrake.adjoint_utils.checkpointing import maybe_disk_checkpoint
from firedrake.assemble import get_assembler
from petsctools import flatten_parameters
from pyadjoint import AdjFloat
from ufl.algorithms.analysis import extract_type
from ufl.domain import extract_domains

from tapekit.clients.adapters import Adapter, SolveAdapter, System
from tapekit.clients.operators import is_direct, solved
from tapekit.clients.vectors import conformed
from tapekit.ir.types import Value
from tapekit.ops.foreign_values import entries_of

_NULL_SPACES = "nullspace", "transpose_nullspace", "near_nullspace"
_KEYWORDS = {"solver_parameters", "options_prefix", *_NULL_SPACES}
# Newton's method makes up for rough linear solves, so a derivative's solve has to as well.
_REFINEMENT = {"snes_type": "newtonls", "snes_linesearch_type": "basic", "snes_rtol": 1e-7}


def _entries(value: Any) -> Value:
    parts = [part.data_ro.reshape(-1) for part in value.dat]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _filled(function: Any, vector: Value) -> Any:
    start = 0
    for part in function.dat:
        data = part.data_wo
        data[...] = vector[start : start + data.size].reshape(data.shape)
        start += data.size
    return function


class Integral(Adapter):
    sums_terms = True

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self.settings, self.forms = {}, self._forms()

    def _forms(self) -> tuple[Any, ...]:
        return (self.block.form,)

    def is_known(self) -> bool:
        return self._has_plain_forms() and not self.forms[0].arguments()

    def _has_plain_forms(self) -> bool:
        if fd.utils.complex_mode or any(type(form) is not ufl.Form for form in self.forms):
            return False
        functions = [each for form in self.forms for each in form.coefficients()]
        return (
            not any(form.empty() or form.base_form_operators() for form in self.forms)
            and len({mesh for form in self.forms for mesh in extract_domains(form)}) == 1
            and all(type(each) is fd.Function for each in functions)
        )

    def form(self, states: Sequence[Any]) -> Any:
        return self.forms[0]

    def space_key(self, function: Any) -> Hashable:
        key: Hashable = function.function_space()
        return key

    def function(self, like: Any, vector: Value = None) -> Any:
        function = fd.Function(like.function_space())
        return function if vector is None else _filled(function, vector)

    def cofunction(self, like: Any, vector: Value) -> Any:
        return _filled(fd.Cofunction(like.function_space().dual()), vector)

    def argument(self, like: Any, number: int) -> Any:
        return fd.Argument(like.function_space(), number)

    def fits(self, derivative: Any, like: Any, dual: bool) -> bool:
        kind, space = (fd.Cofunction if dual else fd.Function), like.function_space()
        return isinstance(derivative, kind) and (
            derivative.function_space() == (space.dual() if dual else space)
        )

    def entries(self, value: Any) -> Value:
        return _entries(value)

    def is_replicated(self, function: Any) -> bool:
        return any(V.ufl_element().family() == "Real" for V in function.function_space())

    def fill(self, function: Any, vector: Value) -> None:
        _filled(function, vector)

    def assembler(self, form: Any, tensor: Any) -> Callable[[], Value]:
        assemble = get_assembler(form).assemble
        if tensor is None:
            return lambda: float(assemble())
        return lambda: np.array(_entries(assemble(tensor=tensor)))

    def constants(self, form: Any) -> Sequence[Any]:
        return sorted(extract_type(form, fd.Constant), key=lambda constant: constant.count())

    def surroundings(self, constants: Sequence[Any]) -> list[Value]:
        return [each.dat.data_ro for each in (*constants, self._mesh.coordinates)]

    @cached_property
    def _mesh(self) -> Any:
        return self.forms[0].ufl_domains()[0]

    @property
    def comm(self) -> Any:
        return self._mesh.comm


class Solve(Integral, SolveAdapter):
    """The block of `solve` or `project`, which make a new solver each time."""

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self.unknowns, self.conditions = [block.func], list(block.bcs)
        self.is_linear = block.linear

    def _forms(self) -> tuple[Any, ...]:
        block = self.block
        return (block.lhs, block.rhs) if block.linear else (block.lhs,)

    def is_known(self) -> bool:
        block, space = self.block, self.block.function_space
        callbacks = block.adj_cb, block.adj_bdy_cb, block.adj2_cb, block.adj2_bdy_cb
        if not self._has_plain_forms() or any(callbacks) or block.forward_args or block.adj_args:
            return False
        arguments, (output, *others) = block.lhs.arguments(), block.get_outputs()
        return (
            {*block.forward_kwargs, *block.adj_kwargs} <= _KEYWORDS
            and output.output is block.func
            and not others
            and len(arguments) == 1 + block.linear
            and all(argument.function_space() == space for argument in arguments)
            and not any(V.boundary_set or V.ufl_element().family() == "Real" for V in space)
            and all(type(each) is fd.DirichletBC for each in self.conditions)
            and all(np.array_equal(a.nodes, b.nodes) for a, b in zip(block.bcs, self._fixing(0)))
            and not (block.linear and any(block.func in f.coefficients() for f in self.forms))
        )

    def _fixing(self, value: Any) -> list[Any]:
        """The boundary conditions, with zero or a function on the whole space for their value."""
        spaces = [each.function_space() for each in self.conditions]
        values = [
            extract_subfunction(value, V) if isinstance(value, fd.Function) else 0 for V in spaces
        ]
        return list(map(fd.DirichletBC, spaces, values, [c.sub_domain for c in self.conditions]))

    def form(self, states: Sequence[Any]) -> Any:
        block = self.block
        if block.linear:
            return ufl.action(block.lhs, states[0]) - block.rhs
        return ufl.replace(block.lhs, {block.func: states[0]})

    def constrained(self, condition: Any) -> Value:
        marker = self.function(self.block.func)
        condition.set(marker, 1)
        return np.flatnonzero(_entries(marker))

    def apply(self, condition: Any, tangent: Any, functions: Sequence[Any]) -> None:
        tangent.apply(functions[0])

    def reaction(self, condition: Any, vectors: Sequence[Value]) -> Any:
        whole = self.function(self.block.func, vectors[0])
        return [condition.reconstruct(g=extract_subfunction(whole, condition.function_space()))]

    @property
    def adjoints(self) -> Sequence[Any] | None:
        return None if self.block.adj_state is None else [self.block.adj_state]

    def keep_adjoints(self, vectors: Sequence[Value]) -> None:
        self.block.adj_state = self.function(self.block.func, vectors[0])

    def options(self, is_adjoint: bool) -> Hashable:
        return _key(self.block.adj_kwargs), self.is_linear

    def solver(self, blocks: list[list[Any]], is_adjoint: bool, transposed: bool) -> _Linear:
        """Firedrake has no options for a tangent, so it takes those of the adjoint."""
        keywords, forward = dict(self.block.adj_kwargs), self.block.forward_kwargs
        options = flatten_parameters(keywords.get("solver_parameters") or {})
        options = {key: value for key, value in options.items() if not key.startswith("snes_")}
        is_exact = options.get("pc_type", "lu") in ("lu", "cholesky") and "mat_type" not in options
        keywords["solver_parameters"] = options | (
            {} if self.is_linear or is_exact else _REFINEMENT
        )
        right, left = (forward.get(name) for name in _NULL_SPACES[:2])
        if not transposed:
            keywords |= {name: forward[name] for name in _NULL_SPACES if name in forward}
        elif left is not None and keywords.get("nullspace") is right:
            keywords |= {"nullspace": left, "transpose_nullspace": right}
        return _Linear(blocks[0][0], self._fixing(0), keywords)

    def replay(
        self, residual: Any, states: Sequence[Any], system: System, has_factors: bool
    ) -> None:
        block, (state,) = self.block, states
        guesses = [v.saved_output for v in block.get_dependencies() if v.output is block.func]
        start = self.function(state, _entries(conformed(state, guesses[0])) if guesses else None)
        for condition in block._recover_bcs():
            condition.apply(start)

        def build() -> _Forward:
            values = self.function(state)
            problem = fd.NonlinearVariationalProblem(
                residual, state, self._fixing(values), is_linear=self.is_linear
            )
            problem._constant_jacobian = self.is_linear
            return _Forward(problem, values, block.forward_kwargs)

        def run(solver: _Forward) -> None:
            _filled(solver.values, _entries(start))
            _filled(state, _entries(start))
            solver.solver.solve()

        system.operators.use(self._forward_family(system), system.digest, build, run)
        block.get_outputs()[0].checkpoint = maybe_disk_checkpoint(_filled(start, _entries(state)))

    def _forward_family(self, system: System) -> Hashable:
        return system.family, _key(self.block.forward_kwargs), "forward", self.is_linear

    def forward_ksp(self, system: System, is_adjoint: bool) -> Any:
        forward = _key(self.block.forward_kwargs)
        if not self.is_linear or forward != _key(self.block.adj_kwargs) or "_lag_" in forward[0]:
            return None
        if (snes := self._replaying_snes(system)) is None:
            return None
        # A solve that starts converged assembles no matrix.
        has_assembled = snes.getType() in ("ksponly", "newtonls") and snes.getIterationNumber()
        return snes.ksp if has_assembled else None

    def _replaying_snes(self, system: System) -> Any:
        kept = system.operators.find(self._forward_family(system), system.digest)
        return kept and kept.solver.snes


class SolverSolve(Solve):
    """The block of a variational solver, which keeps a solver of its own for replays."""

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self._solver = block._ad_solvers["forward_nlvs"]
        problem = self._solver._problem
        self.is_linear = problem.is_linear and problem.u not in problem.J.coefficients()

    def replay(
        self, residual: Any, states: Sequence[Any], system: System, has_factors: bool
    ) -> None:
        self.block.recompute()

    def _replaying_snes(self, system: System) -> Any:
        # A constant Jacobian may be that of an earlier step.
        return None if self._solver._problem._constant_jacobian else self._solver.snes


class ArrayAssignment:
    """`function.assign(array)`, which Firedrake records and cannot differentiate."""

    def __init__(self, block: Any) -> None:
        (self.source,), (self.target,) = block.get_dependencies(), block.get_outputs()

    def can_run(self, name: str) -> bool:
        return name != "recompute"

    def evaluate_tlm(self) -> None:
        function = fd.Function(self.target.output.function_space())
        self.target.add_tlm_output(function.assign(np.asarray(self.source.tlm_value)[()]))

    def evaluate_adj(self) -> None:
        self.source.add_adj_output(self._pulled(self.target.adj_value))

    def evaluate_hessian(self) -> None:
        self.source.add_hessian_output(self._pulled(self.target.hessian_value))

    def _pulled(self, adjoint: Any) -> Value:
        spec = self.source.spec
        entries = entries_of(self.target.output, adjoint)
        return entries.reshape(-1, *spec.shape).sum(axis=0)


def _assignment(block: Any) -> ArrayAssignment | None:
    if block.expr is not None:
        return None
    (source,) = block.get_dependencies()
    is_array = getattr(source, "spec", None) and type(source.output) is not AdjFloat
    return ArrayAssignment(block) if is_array else None


def _key(keywords: dict[str, Any]) -> tuple[str, Hashable]:
    options = flatten_parameters(keywords.get("solver_parameters") or {})
    text = repr((sorted(options.items()), keywords.get("options_prefix")))
    return text, tuple(id(keywords.get(name)) for name in _NULL_SPACES)


class _Kept:
    def __init__(self, problem: Any, keywords: dict[str, Any]) -> None:
        kind = fd.LinearVariationalSolver if problem.is_linear else fd.NonlinearVariationalSolver
        self.solver = kind(problem, **keywords)
        self.ksp, context = self.solver.snes.ksp, self.solver._ctx
        self.ksp.setOperators(context._jac.petscmat, context._pjac.petscmat)

    def outdate(self) -> None:
        self.solver._ctx._jacobian_assembled = False

    def destroy(self) -> None:
        self.ksp.destroy()
        self.solver.snes.destroy()


class _Forward(_Kept):
    def __init__(self, problem: Any, values: Any, keywords: dict[str, Any]) -> None:
        super().__init__(problem, keywords)
        self.values = values


class _Linear(_Kept):
    def __init__(self, form: Any, conditions: list[Any], keywords: dict[str, Any]) -> None:
        space = form.arguments()[0].function_space()
        self._load, self._solution = fd.Cofunction(space.dual()), fd.Function(space)
        problem = fd.LinearVariationalProblem(
            form, self._load, self._solution, conditions, constant_jacobian=True
        )
        super().__init__(problem, keywords)
        self._is_assembled = False

    def outdate(self) -> None:
        super().outdate()
        self._is_assembled = False

    def solve(self, vector: Value, transposed: bool) -> Value:
        if not is_direct(self.ksp):
            _filled(self._load, vector)
            self._solution.dat.zero()
            self.solver.solve()
            return np.array(_entries(self._solution))
        # Factors need no residual, whose assembly would cost as much as the solve.
        context = self.solver._ctx
        hooks = fd.dmhooks.add_hooks(self.ksp.getDM(), self.solver, appctx=context)
        with self.solver.inserted_options(), hooks:
            if not self._is_assembled:
                context._assemble_jac(context._jac)
                self._is_assembled = True
            return solved(self.ksp, vector, transposed)


ADAPTERS = {
    blocks.AssembleBlock: Integral,
    blocks.FunctionAssignBlock: _assignment,
    blocks.SolveVarFormBlock: Solve,
    blocks.ProjectBlock: Solve,
    blocks.NonlinearVariationalSolveBlock: SolverSolve,
}
