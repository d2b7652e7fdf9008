"""dolfinx-adjoint's blocks, as the shortcuts see them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, la
from dolfinx.fem import petsc
from dolfinx_adjoint import Function
from dolfinx_adjoint.blocks._vector import _vector
from dolfinx_adjoint.blocks.assembly import AssembleBlock
from dolfinx_adjoint.blocks.solvers import LinearProblemBlock, NonlinearProblemBlock
from dolfinx_adjoint.ufl_utils import sum_form
from petsc4py import PETSc
from ufl.domain import extract_domains

from tapekit.clients.adapters import Adapter, SolveAdapter, System
from tapekit.clients.operators import same_factors, solved
from tapekit.ir.types import Value


def _owned(vector: Any) -> Value:
    return vector.array[: vector.index_map.size_local * vector.block_size]


def _filled(value: Any, vector: Value) -> Any:
    value.x.array[: vector.size] = vector
    value.x.scatter_forward()
    return value


class Integral(Adapter):
    sums_terms = False

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self.forms = self._forms()
        self.settings = {
            "jit_options": block._jit_options,
            "form_compiler_options": block._form_compiler_options,
        }

    def _forms(self) -> tuple[Any, ...]:
        return (self.block.form,)

    def is_known(self) -> bool:
        return self._has_plain_forms() and not self.forms[0].arguments()

    def _has_plain_forms(self) -> bool:
        forms = list(map(sum_form, self.forms))
        if self.block._entity_maps or any(type(f) is not ufl.Form or f.empty() for f in forms):
            return False
        return (
            PETSc.ScalarType is np.float64
            and len({mesh for form in forms for mesh in extract_domains(form)}) == 1
            and all(f.x.array.dtype == float for form in forms for f in form.coefficients())
        )

    def form(self, states: Sequence[Any]) -> Any:
        return self.forms[0]

    def space_key(self, function: Any) -> Hashable:
        return id(function.function_space)

    def function(self, like: Any, vector: Value = None) -> Any:
        function = Function(like.function_space)
        return function if vector is None else _filled(function, vector)

    def cofunction(self, like: Any, vector: Value) -> Any:
        space = like.function_space
        return _filled(_vector(space.dofmap.index_map, space.dofmap.index_map_bs, space), vector)

    def argument(self, like: Any, number: int) -> Any:
        return ufl.Argument(like.function_space, number)

    def fits(self, derivative: Any, like: Any, dual: bool) -> bool:
        space = getattr(derivative, "function_space", None)
        return hasattr(derivative, "x") and space is not None and space == like.function_space

    def entries(self, value: Any) -> Value:
        return _owned(value.x)

    def fill(self, function: Any, vector: Value) -> None:
        _filled(function, vector)

    def assembler(self, form: Any, tensor: Any) -> Callable[[], Value]:
        compiled, comm = fem.form(form, **self.settings), self.comm
        if tensor is None:
            return lambda: float(comm.allreduce(fem.assemble_scalar(compiled)))

        def assemble() -> Value:
            tensor.array[:] = 0
            fem.assemble_vector(tensor.array, compiled)
            tensor.scatter_reverse(la.InsertMode.add)
            return _owned(tensor).copy()

        return assemble

    def constants(self, form: Any) -> Sequence[Any]:
        return list(form.constants())

    def surroundings(self, constants: Sequence[Any]) -> list[Value]:
        return [*[constant.value for constant in constants], self._mesh.geometry.x]

    @cached_property
    def _mesh(self) -> Any:
        return sum_form(self.forms[0]).ufl_domains()[0].ufl_cargo()

    @property
    def comm(self) -> Any:
        return self._mesh.comm


class Solve(Integral, SolveAdapter):
    """The block of a linear or a nonlinear problem.

    That keeps its solver, and so replays itself.
    """

    def __init__(self, block: Any) -> None:
        self.is_linear = type(block) is LinearProblemBlock
        super().__init__(block)
        self._is_blocked = isinstance(block._u, list)
        self.unknowns, self.conditions = self._listed(block._u), list(block._bcs)

    def _listed(self, value: Any) -> list[Any]:
        return list(value) if self._is_blocked else [value]

    def _forms(self) -> tuple[Any, ...]:
        block = self.block
        return (block._lhs, block._rhs) if self.is_linear else (block._rhs,)

    def is_known(self) -> bool:
        block = self.block
        if block._preconditioner is not None or not self._has_plain_forms():
            return False
        tests = [each for each in sum_form(self.forms[0]).arguments() if each.number() == 0]
        spaces = {test.part() or 0: test.ufl_function_space() for test in tests}
        return (
            block._kind in (None, "mpi")
            and spaces == {k: u.function_space for k, u in enumerate(self.unknowns)}
            and (not self._is_blocked or all(c in block._bc_block_index for c in self.conditions))
        )

    def form(self, states: Sequence[Any]) -> Any:
        first, *load = map(sum_form, self.forms)
        if not self.is_linear:
            return ufl.replace(first, dict(zip(self.unknowns, states)))
        trials = {each: states[each.part() or 0] for each in first.arguments() if each.number()}
        return ufl.replace(first, trials) - load[0]

    def _part(self, condition: Any) -> int:
        return int(self.block._bc_block_index[condition]) if self._is_blocked else 0

    def constrained(self, condition: Any) -> Value:
        indices, owned = condition.dof_indices()
        earlier = self.unknowns[: self._part(condition)]
        return indices[:owned] + sum(_owned(unknown.x).size for unknown in earlier)

    def apply(self, condition: Any, tangent: Any, functions: Sequence[Any]) -> None:
        tangent.set(functions[self._part(condition)].x.array)

    def reaction(self, condition: Any, vectors: Sequence[Value]) -> Any:
        parts = list(map(self.cofunction, self.unknowns, vectors))
        return self.block._mask_reaction_to_bc(condition, parts if self._is_blocked else parts[0])

    @property
    def adjoints(self) -> Sequence[Any] | None:
        kept = self._listed(self.block._adjoint_solutions)
        return kept if all(isinstance(each, fem.Function) for each in kept) else None

    def keep_adjoints(self, vectors: Sequence[Value]) -> None:
        kept = list(map(self.function, self.unknowns, vectors))
        self.block._adjoint_solutions = kept if self._is_blocked else kept[0]

    def _options(self, is_adjoint: bool) -> dict[str, Any]:
        """The derivative's options. Without any, those of the problem if it has a direct solver."""
        block = self.block
        options = block._adjoint_petsc_options if is_adjoint else block._tlm_petsc_options
        if options is None and (block._petsc_options or {}).get("pc_type") in ("lu", "cholesky"):
            options = block._petsc_options
        return _linear_options(options)

    def _null_spaces(self) -> list[Any]:
        matrix = self.block.get_reference_problem().A
        return [matrix.getNullSpace(), matrix.getTransposeNullSpace(), matrix.getNearNullSpace()]

    def options(self, is_adjoint: bool) -> Hashable:
        options = self._options(is_adjoint)
        prefix = self._prefix(is_adjoint)
        given = sorted(
            item for item in PETSc.Options().getAll().items() if item[0].startswith(prefix)
        )
        handles = [each.handle for each in self._null_spaces()]
        return repr((sorted(options.items()), given, handles))

    def _prefix(self, is_adjoint: bool) -> str:
        return f"{self.block._petsc_options_prefix}{'adjoint' if is_adjoint else 'tlm'}_"

    def solver(self, blocks: list[list[Any]], is_adjoint: bool, transposed: bool) -> _Linear:
        forms = fem.form(blocks if self._is_blocked else blocks[0][0], **self.settings)
        matrix = petsc.create_matrix(forms)
        right, left, near = self._null_spaces()
        left = left if left.handle else right
        setters = matrix.setNullSpace, matrix.setTransposeNullSpace, matrix.setNearNullSpace
        for attach, basis in zip(
            setters, [left, right, near] if transposed else [right, left, near]
        ):
            if basis.handle:
                attach(basis)
        options = self._options(is_adjoint)
        return _Linear(matrix, forms, self.conditions, options, self._prefix(is_adjoint))

    def replay(
        self, residual: Any, states: Sequence[Any], system: System, has_factors: bool
    ) -> None:
        ksp = self.block.get_reference_problem().solver
        with same_factors(ksp) if has_factors else nullcontext():
            self.block.recompute()

    def forward_ksp(self, system: System, is_adjoint: bool) -> Any:
        is_same = self._options(is_adjoint) == _linear_options(self.block._petsc_options)
        return self.block.get_reference_problem().solver if self.is_linear and is_same else None


def _linear_options(options: dict[str, Any] | None) -> dict[str, Any]:
    """`options` without those of Newton's method, and one that the shortcuts always follow."""
    ignored = "snes_", "ksp_error_if_not_converged"
    return {key: value for key, value in (options or {}).items() if not key.startswith(ignored)}


class _Linear:
    def __init__(
        self,
        matrix: Any,
        forms: Any,
        conditions: Sequence[Any],
        options: dict[str, Any],
        prefix: str,
    ) -> None:
        PETSc.garbage_cleanup(matrix.getComm())
        self._matrix, self._forms, self._conditions = matrix, forms, conditions
        self._options, self._prefix, self._is_assembled = options, prefix, False
        self.ksp = PETSc.KSP().create(matrix.getComm())
        self.ksp.setOperators(matrix)
        self.ksp.setOptionsPrefix(prefix)
        with self._inserted_options():
            self.ksp.setFromOptions()

    @contextmanager
    def _inserted_options(self) -> Iterator[None]:
        """Puts the options into PETSc's database. Inner solvers read theirs only when set up."""
        database = PETSc.Options(self._prefix)
        for key, value in self._options.items():
            database[key] = value
        try:
            yield
        finally:
            for key in self._options:
                del database[key]

    def outdate(self) -> None:
        self._is_assembled = False

    def solve(self, vector: Value, transposed: bool) -> Value:
        if not self._is_assembled:
            self._matrix.zeroEntries()
            petsc.assemble_matrix(self._matrix, self._forms, bcs=self._conditions)
            self._matrix.assemble()
            self._is_assembled = True
        with self._inserted_options():
            return solved(self.ksp, vector, transposed)

    def destroy(self) -> None:
        self.ksp.destroy()
        self._matrix.destroy()


ADAPTERS = {AssembleBlock: Integral, LinearProblemBlock: Solve, NonlinearProblemBlock: Solve}
