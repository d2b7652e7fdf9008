"""The four methods of a client's block, on forms that are built once and factors that are kept."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from pyadjoint import AdjFloat

from tapekit.clients.adapters import Adapter, SolveAdapter, System
from tapekit.clients.lagrangians import Lagrangians
from tapekit.clients.operators import Operators, Solver, digest_of, is_direct, same_factors, solved
from tapekit.clients.vectors import conformed
from tapekit.ir.types import Value


class Shortcuts:
    """The shortcuts of one tape's blocks, and what they share."""

    def __init__(self, adapter_of: Callable[[Any], Any]) -> None:
        self._adapter_of = adapter_of
        self.lagrangians, self.operators = Lagrangians(), Operators()
        self.constraints: dict[int, Value] = {}
        """By the id of a boundary condition: the indices that it fixes."""
        self.factorised: dict[int, Hashable] = {}
        """By the id of a replay's matrix: its state then, and the system that it held."""
        self.transposes: dict[Hashable, bool] = {}
        """By family and options: whether one solver serves the tangent and the adjoint."""
        self._by_block: dict[Any, Any] = {}

    def method(self, block: Any, name: str) -> Callable[[], None] | None:
        """What runs in place of a block's method, or None if its present state needs the method."""
        if block not in self._by_block:
            self._by_block[block] = self._made(self._adapter_of(block))
        shortcut = self._by_block[block]
        if shortcut is None or not shortcut.can_run(name):
            return None
        method: Callable[[], None] = getattr(shortcut, name)
        return method

    def _made(self, client: Any) -> Any:
        """The shortcut for an adapter. For a block without a form, the client gives one or None."""
        if not isinstance(client, Adapter):
            return client
        if not client.is_known():
            return None
        return Solve(client, self) if isinstance(client, SolveAdapter) else Integral(client, self)


class _Shortcut:
    def __init__(self, client: Adapter, shared: Shortcuts) -> None:
        self.client, self.shared, self.block = client, shared, client.block
        self.lagrangian, functions = shared.lagrangians.of(client)
        self.functions = dict(enumerate(functions, 2 * len(client.unknowns)))
        by_output = {id(variable.output): variable for variable in self.block.get_dependencies()}
        self.inputs = {k: by_output[id(f)] for k, f in self.functions.items() if id(f) in by_output}
        """The block variables of the coefficients, by their numbers in the Lagrangian."""
        self.boundaries = [by_output.get(id(condition)) for condition in client.conditions]
        known = set(map(id, (*functions, *client.conditions, *client.unknowns)))
        self.others = [variable for key, variable in by_output.items() if key not in known]
        """The other dependencies, such as the mesh."""

    def can_run(self, name: str) -> bool:
        if name == "recompute":
            return True
        if name not in ("evaluate_tlm", "evaluate_adj", "evaluate_hessian"):
            return False
        return not any(v.is_control_dependent for v in self.others) and all(
            self._fits(variable, "tlm_value") for variable in self.inputs.values()
        )

    def _fits(self, variable: Any, name: str) -> bool:
        value = getattr(variable, name)
        return value is None or self.client.fits(value, variable.output, name != "tlm_value")

    def _load(self) -> None:
        """Give the placeholders the block's inputs."""
        for variable in self.others:
            _ = variable.saved_output  # That moves a mesh to where it was.
        client, variables = self.client, self.lagrangian.variables
        for k, function in self.functions.items():
            value = self.inputs[k].saved_output if k in self.inputs else function
            client.fill(variables[k].value, client.entries(conformed(function, value)))

    def _load_directions(self) -> list[int]:
        """Give the placeholders the inputs' tangents.

        Returns the numbers of those that have one.
        """
        client, variables = self.client, self.lagrangian.variables
        moving = [k for k, variable in self.inputs.items() if variable.tlm_value is not None]
        for k in moving:
            client.fill(variables[k].direction, client.entries(self.inputs[k].tlm_value))
        return moving

    def _active(self) -> list[tuple[int, Any]]:
        return [(k, v) for k, v in self.inputs.items() if v.is_control_dependent]


class Integral(_Shortcut):
    _gradients: tuple[Hashable, dict[int, Value]] | None = None
    """From the first Hessian action on: a digest, and the gradients there."""

    def _gradient(self, k: int) -> Value:
        if self.shared.operators.is_checkpointed:
            return self.lagrangian.assembled(k)
        digest = self.lagrangian.digest()
        if self._gradients is None or self._gradients[0] != digest:
            self._gradients = digest, {}
        if k not in (known := self._gradients[1]):
            known[k] = self.lagrangian.assembled(k)
        return known[k]

    def recompute(self) -> None:
        self._load()
        self.block.get_outputs()[0].checkpoint = AdjFloat(self.lagrangian.assembled(None))

    def evaluate_tlm(self) -> None:
        if not (moving := self._load_directions()):
            return
        self._load()
        client, (k, *others) = self.client, moving
        direction = self.lagrangian.variables[k].direction
        if others or self._gradients is None or client.is_replicated(direction):
            tangent = self.lagrangian.assembled(None, moving)
        else:
            tangent = client.comm.allreduce(float(self._gradient(k) @ client.entries(direction)))
        self.block.get_outputs()[0].add_tlm_output(tangent)

    def evaluate_adj(self) -> None:
        if (weight := self.block.get_outputs()[0].adj_value) is None:
            return
        self._load()
        for k, variable in self._active():
            vector = float(weight) * self.lagrangian.assembled(k)
            variable.add_adj_output(self.client.cofunction(variable.output, vector))

    def evaluate_hessian(self) -> None:
        (output,), assembled = self.block.get_outputs(), self.lagrangian.assembled
        if output.hessian_value is None:
            return
        self._load()
        moving, self._gradients = self._load_directions(), self._gradients or (None, {})
        for k, variable in self._active():
            vector = np.zeros(self.client.entries(variable.output).size)
            if moving:
                vector += float(output.adj_value) * assembled(k, moving)
            if output.hessian_value:
                vector += float(output.hessian_value) * self._gradient(k)
            variable.add_hessian_output(self.client.cofunction(variable.output, vector))


class Solve(_Shortcut):
    client: SolveAdapter

    def __init__(self, client: SolveAdapter, shared: Shortcuts) -> None:
        super().__init__(client, shared)
        self.outputs = self.block.get_outputs()
        self.sizes = [client.entries(unknown).size for unknown in client.unknowns]
        for condition in client.conditions:
            if id(condition) not in shared.constraints:
                shared.constraints[id(condition)] = client.constrained(condition)
        self.constraints = [shared.constraints[id(each)] for each in client.conditions]
        ends = np.array(list(map(len, self.constraints)), int)
        self.family = self.lagrangian, digest_of([ends, *self.constraints], client.comm)

    def can_run(self, name: str) -> bool:
        names = "tlm_value", "adj_value", "hessian_value"
        if name == "evaluate_hessian" and self.client.adjoints is None:
            return False
        return super().can_run(name) and (
            name == "recompute" or all(self._fits(v, n) for v in self.outputs for n in names)
        )

    def recompute(self) -> None:
        client, lagrangian = self.client, self.lagrangian
        self._load()
        digest = lagrangian.digest() if client.is_linear else None
        system = System(self.family, digest, self.shared.operators)
        states = [lagrangian.variables[k].value for k in lagrangian.states]
        client.replay(lagrangian.form, states, system, self._factorised(system, True) is not None)
        for is_adjoint in False, True:
            if (ksp := client.forward_ksp(system, is_adjoint)) is not None:
                matrix = ksp.getOperators()[0]
                self.shared.factorised[matrix.id] = matrix.stateGet(), system

    def _factorised(self, system: System, is_adjoint: bool) -> Any:
        """The direct solver of a replay, if it still holds the factors of this system."""
        ksp = self.client.forward_ksp(system, is_adjoint)
        if ksp is None or not is_direct(ksp):
            return None
        matrix = ksp.getOperators()[0]
        return ksp if self.shared.factorised.get(matrix.id) == (matrix.stateGet(), system) else None

    def evaluate_tlm(self) -> None:
        client, lagrangian = self.client, self.lagrangian
        system, moving = self._linearised(), self._load_directions()
        load = -self._summed(lagrangian.multipliers, [], moving)
        tangent = np.zeros(load.size)
        given = [None if variable is None else variable.tlm_value for variable in self.boundaries]
        if any(each is not None for each in given):
            lifts = [lagrangian.variables[k].direction for k in lagrangian.states]
            self._fill(lagrangian.states, "direction", tangent)
            for condition, indices, each in zip(client.conditions, self.constraints, given):
                if each is not None:
                    client.apply(condition, each, lifts)
                tangent[indices] = 0 if each is None else self._joined(lifts)[indices]
            self._fill(lagrangian.states, "direction", tangent)
            load -= self._summed(lagrangian.multipliers, lagrangian.states, [])
        tangent += self._solved(system, load, is_adjoint=False)
        for variable, part in zip(self.outputs, self._split(tangent)):
            variable.add_tlm_output(client.function(variable.output, part))

    def evaluate_adj(self) -> None:
        lagrangian, system = self.lagrangian, self._linearised()
        load = self._joined([variable.adj_value for variable in self.outputs])
        adjoint = self._solved(system, load, is_adjoint=True)
        self.client.keep_adjoints(self._split(adjoint))
        self._fill(lagrangian.multipliers, "value", adjoint)
        for k, variable in self._active():
            vector = -lagrangian.assembled(k)
            variable.add_adj_output(self.client.cofunction(variable.output, vector))
        self._react(load, (), "add_adj_output")

    def evaluate_hessian(self) -> None:
        lagrangian, system = self.lagrangian, self._linearised()
        states, multipliers = lagrangian.states, lagrangian.multipliers
        moving = self._load_directions()
        self._fill(states, "direction", self._joined([v.tlm_value for v in self.outputs]))
        self._fill(multipliers, "value", self._joined(self.client.adjoints or ()))
        load = self._joined([variable.hessian_value for variable in self.outputs])
        load -= self._summed(states, states, moving)
        self._fill(multipliers, "direction", self._solved(system, load, is_adjoint=True))
        for k, variable in self._active():
            vector = -self._summed([k], [*states, *multipliers], moving)
            variable.add_hessian_output(self.client.cofunction(variable.output, vector))
        self._react(load, multipliers, "add_hessian_output")

    def _react(self, load: Value, along: Sequence[int], add: str) -> None:
        """Give the boundary conditions their adjoints. Where they overlap, the last one holds."""
        if not any(variable and variable.is_control_dependent for variable in self.boundaries):
            return
        lagrangian = self.lagrangian
        rest = load - np.concatenate([lagrangian.assembled(k, along) for k in lagrangian.states])
        for variable, indices in zip(self.boundaries[::-1], self.constraints[::-1]):
            if variable and variable.is_control_dependent:
                getattr(variable, add)(self.client.reaction(variable.output, self._split(rest)))
            rest[indices] = 0

    def _linearised(self) -> System:
        self._load()
        solution = self._joined([variable.saved_output for variable in self.outputs])
        self._fill(self.lagrangian.states, "value", solution)
        return System(self.family, self.lagrangian.digest(), self.shared.operators)

    def _summed(self, rows: Sequence[int], own: Sequence[int], moving: list[int]) -> Value:
        """Second derivatives, along the directions of the solve's `own` variables and inputs."""
        apart = [own, *([k] for k in moving)]
        groups = [[*own, *moving]] if self.lagrangian.sums_terms else apart
        parts = []
        for row in rows:
            part = np.zeros(self.client.entries(self.lagrangian.variables[row].value).size)
            for group in filter(None, groups):
                part += self.lagrangian.assembled(row, group)
            parts.append(part)
        return np.concatenate(parts)

    def _solved(self, system: System, load: Value, is_adjoint: bool) -> Value:
        """The solution of the tangent or the adjoint system, with zero on the boundary."""
        load = load.copy()
        for indices in self.constraints:
            load[indices] = 0
        # A derivative has any size, and absolute tolerances are meant for the solution.
        size = np.max(self.client.comm.allgather(np.abs(load).max(initial=0.0)))
        if size == 0 or not np.isfinite(size):
            return np.full(load.size, size)
        return size * self._solution(system, load / size, is_adjoint)

    def _solution(self, system: System, load: Value, is_adjoint: bool) -> Value:
        client, shared = self.client, self.shared
        if (ksp := self._factorised(system, is_adjoint)) is not None:
            with same_factors(ksp):
                return solved(ksp, load, is_adjoint)
        family = system.family, client.options(is_adjoint)

        def build(transposed: bool) -> Solver:
            return client.solver(self.lagrangian.jacobian(transposed), is_adjoint, transposed)

        fresh = None
        if family not in shared.transposes:
            # Options may also come from the command line, so only a solver can tell.
            fresh = build(False)
            shared.transposes[family] = is_direct(fresh.ksp)
        own = is_adjoint and not shared.transposes[family]
        return shared.operators.use(
            (family, own),
            system.digest,
            lambda: build(own) if own or fresh is None else fresh,
            lambda solver: solver.solve(load, is_adjoint and not own),
        )

    def _joined(self, values: Sequence[Any]) -> Value:
        entries = self.client.entries
        pairs = zip(values, self.sizes)
        return np.concatenate([np.zeros(n) if v is None else entries(v) for v, n in pairs])

    def _split(self, vector: Value) -> list[Value]:
        return np.split(vector, np.cumsum(self.sizes[:-1], dtype=int))

    def _fill(self, numbers: Sequence[int], role: str, vector: Value) -> None:
        for k, part in zip(numbers, self._split(vector)):
            self.client.fill(getattr(self.lagrangian.variables[k], role), part)
