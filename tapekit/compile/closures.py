"""Runs a function that an operation holds, such as a residual, as machine code.

Each step of a time loop records its own. Those of one structure share their code, and what differs
between them is data. Where kernels meet a NaN, a tie or a failed check, the interpreter answers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, compress

import numpy as np

from tapekit.ad.masking import has_nan
from tapekit.ad.stages import Stages
from tapekit.backends.native.linker import Program
from tapekit.backends.native.memory import Memory
from tapekit.backends.native.scripts import GuardFailure, Kernels
from tapekit.compile.jacobians import JacobianWriter
from tapekit.compile.segmenting import obstacles, segmented
from tapekit.graph.repeats import identity
from tapekit.ir.builder import Builder, mask_of, spread
from tapekit.ir.function import Function, memoised
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Mask, Value, Values, is_continuous
from tapekit.ops.base import Matrix, total
from tapekit.ops.sparse_pattern import Pattern, split
from tapekit.sweeps.closure import Closure, Evaluation
from tapekit.sweeps.jacobians.cellwise import assemblies_of
from tapekit.sweeps.jacobians.colouring import probe
from tapekit.sweeps.jacobians.repeated import agrees, colouring_of
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import function_of

_MOST_CODE, _CODE_OF_A_FAMILY = 2500, 100
"""In nodes. They bound the time that compiling takes."""
_MOST_PATTERNS, _MOST_VARIANTS = 4, 4


class Closures:
    """The closures of one functional. After the last `add`, `finish` groups them into families."""

    def __init__(self) -> None:
        self.memory = Memory()
        self.families: list[ClosureFamily] = []
        self.reasons: list[tuple[int, str]] = []
        """How many stay in the interpreter, and why."""
        self._groups: dict[Hashable, list[_Member]] = defaultdict(list)

    @cached_property
    def kernels(self) -> Kernels:
        return Kernels()

    def add(self, closure: Closure) -> Closure:
        """The same function, which runs as kernels if it can."""
        compiled = _CompiledClosure(closure)
        for output in range(len(closure.outputs)):
            member = compiled.members[output] = _Member(closure, output)
            self._groups[member.structure()].append(member)
        return compiled

    def finish(self) -> None:
        code, rare = 0, sum(len(members) <= 2 for members in self._groups.values())
        left = Counter[str]()
        for members in sorted(self._groups.values(), key=len, reverse=True):
            function = members[0].function
            reasons, cost = obstacles(function), len(function.nodes) + _CODE_OF_A_FAMILY
            if len(members) <= 2 and rare > _MOST_VARIANTS:
                reasons.append("its blocks or its constant matrices differ from solve to solve")
            if code + cost > _MOST_CODE:
                reasons.append("it runs too seldom to repay the time to compile it")
            if reasons:
                left[reasons[0]] += len(members)
            elif function.nodes and members[0].closure.graph.spec(members[0].output).size:
                self.families.append(ClosureFamily(self, members))
                code += cost
        self.reasons = [(count, reason) for reason, count in left.most_common()]
        self._groups.clear()


class _Member:
    """One output of one closure."""

    family: ClosureFamily | None = None
    sources: list[tuple[int | None, Value]]
    """For each input of the family: its position among the closure's inputs, or else its value."""

    def __init__(self, closure: Closure, output: int) -> None:
        self.closure, self.output = closure, closure.outputs[output]
        # This settles the slope of each abs at zero.
        closure.between((True,) * len(closure.inputs), (self.output,))
        nodes = range(len(closure.graph.ops))
        self.function = function = pruned(function_of(closure.graph, nodes, (), [self.output]))
        self.own = {closure.inputs[0], *function.computed}
        self.leaves = [s for node in function.nodes for s in node.inputs if s not in self.own]
        """One for each use, so that two which happen to be equal in one step make no difference."""

    def structure(self) -> Hashable:
        specs, numbers = self.function.specs, {self.closure.inputs[0]: 0}
        parts: list[Hashable] = [specs[self.closure.inputs[0]]]
        for op, inputs, (output,), _ in self.function.nodes:
            parts.append((identity(op), *[numbers.get(slot, specs[slot]) for slot in inputs]))
            numbers[output] = len(numbers)
        return tuple(parts)

    def source(self, slot: int) -> tuple[int | None, Value]:
        closure = self.closure
        if slot in closure.inputs:
            return closure.inputs.index(slot), None
        return None, closure.store.values[slot]


class ClosureFamily:
    """Closures of one structure, and the programs that they share.

    Its `function` has the slots of the first member, and new ones for inputs and constants.
    """

    def __init__(self, closures: Closures, members: Sequence[_Member]) -> None:
        self.closures, self.count, self._first = closures, len(members), members[0]
        first, builder = self._first, Builder(members[0].function)
        builder.inputs.append(first.closure.inputs[0])
        columns: list[Sequence[tuple[int | None, Value]]] = [[(0, None)] * len(members)]
        slots, leaves = dict[Hashable, int](), []
        uses = zip(*[map(member.source, member.leaves) for member in members])
        for slot, column in zip(first.leaves, uses):
            key = tuple([_key(*source) for source in column])
            if key not in slots:
                if column[0][0] is None and len(set(key)) == 1:
                    slots[key] = builder.constant(column[0][1]).slot
                else:
                    slots[key] = builder.input(builder.specs[slot]).slot
                    columns.append(column)
            leaves.append(slots[key])
        new = iter(leaves)
        for node in first.function.nodes:
            inputs = tuple([slot if slot in first.own else next(new) for slot in node.inputs])
            builder.nodes.append(node._replace(inputs=inputs))
        self.function = builder.finish(()).replace(outputs=[first.output])
        self._can_vary = [
            any(k is not None for k, _ in column) and is_continuous(builder.specs[slot])
            for slot, column in zip(builder.inputs, columns)
        ]
        for member, sources in zip(members, zip(*columns)):
            member.family, member.sources = self, list(sources)
        self.retries = 0
        """How often the interpreter had to answer."""
        self._jacobian: tuple[Pattern, Program] | None = None
        self._patterns_left = _MOST_PATTERNS

    def program(self, function: Function) -> Program:
        return Program(function, self.closures.memory, self.closures.kernels)

    @cached_property
    def value(self) -> Program:
        return self.program(segmented(self.function, ()))

    def widened(self, member: _Member, active: Mask) -> Mask:
        """`active`, by the family's inputs. A member's constant counts if it varies in other
        members.

        So a first time step, which has constants where later ones have inputs, shares their code.
        """
        pairs = zip(member.sources, self._can_vary)
        return tuple([can_vary if k is None else active[k] for (k, _), can_vary in pairs])

    @memoised
    def _stages(self, varying: Mask) -> Stages:
        function = segmented(self.function, compress(self.function.inputs, varying))
        return Stages(function.replace(inputs=()))

    @memoised
    def derivative(self, wanted: Mask | None, *directions: Mask) -> Program:
        """The program for a derivative along `directions`: of the output, or of its gradient by
        `wanted`.

        It takes the weight if there is one, the directions, and the point.
        """
        inputs, outputs = self.function.inputs, self.function.outputs
        stages = self._stages(tuple(map(any, zip(*filter(None, (wanted, *directions))))))
        along = tuple([tuple(compress(inputs, mask)) for mask in directions])
        results = outputs if wanted is None else tuple(compress(inputs, wanted))
        derived = stages.higher(None if wanted is None else outputs, results, along).function
        return self.program(derived.replace(inputs=derived.inputs + inputs))

    @property
    def has_jacobian(self) -> bool:
        return self._jacobian is not None

    def jacobian(self, point: Values) -> Matrix | None:
        """The Jacobian by the first input. None if it has entries outside the known pattern."""
        if self._jacobian is None:
            return None
        pattern, program = self._jacobian
        data, probed = program(point)
        matrix, is_inside = pattern.matrix(data[:-1]), probed is not None and data[-1] == 0
        return matrix if is_inside and agrees(matrix, probe(pattern.shape[1]), probed) else None

    def learn(self, jacobian: Matrix) -> None:
        """Widens the known pattern to hold these entries, and compiles the Jacobian for it."""
        if not self._patterns_left or not np.isfinite(jacobian.data).all():
            return
        pattern = split(jacobian)[0]
        if self._jacobian is not None:
            marks = [p.matrix(np.ones(p.nnz)) for p in (pattern, self._jacobian[0])]
            if (pattern := split(marks[0] + marks[1])[0]) is self._jacobian[0]:
                return
        self._patterns_left -= 1
        if colouring := colouring_of(pattern):
            self._jacobian = pattern, self.program(self._writer.written(pattern, colouring))

    @cached_property
    def _writer(self) -> JacobianWriter:
        closure = self._first.closure
        active = tuple([k == 0 for k in range(len(closure.inputs))])
        subgraph = closure.between(active, (self._first.output,))
        return JacobianWriter(self.function, assemblies_of(subgraph))


def _key(position: int | None, value: Value) -> Hashable:
    """Identifies a source.

    An array's id will do, since a recording holds equal arrays only once.
    """
    if position is not None:
        return position
    return (id(value),) if np.ndim(value) else (value.dtype, value.tobytes())


class _CompiledClosure(Closure):
    def __init__(self, closure: Closure) -> None:
        vars(self).update(vars(closure))
        self.members: dict[int, _Member] = {}

    def at(self, inputs: Values, output: int = 0) -> Evaluation:
        member = self.members[output]
        if member.family is not None:
            with suppress(GuardFailure):
                return _CompiledEvaluation(member, member.family, inputs)
            member.family.retries += 1
        return member.closure.at(inputs, output)


class _CompiledEvaluation(Evaluation):
    """Keeps only the value. Recomputing the rest in kernels costs less than storing it."""

    def __init__(self, member: _Member, family: ClosureFamily, inputs: Values) -> None:
        self.function, self.slot = member.closure, member.output
        self._member, self._family, self._inputs = member, family, inputs
        self._point = [value if k is None else inputs[k] for k, value in member.sources]
        (self.value,) = family.value(self._point)

    @cached_property
    def frame(self) -> Store:  # type: ignore[override]
        return self.function.frame_at(self._inputs, (self.slot,))

    @property
    def nbytes(self) -> int:
        return super().nbytes if "frame" in vars(self) else int(self.value.nbytes)

    def refuse_slivers(self, guards: Sequence[int] = ()) -> None:
        if self.function.guards:
            self.function.at(self._inputs).refuse_slivers(guards)

    def tangent(self, ts: Values) -> Value:
        return self.higher_order(None, [ts], (False,) * len(ts))

    def higher_order(self, g: Value, directions: Sequence[Values], active: Mask) -> Value:
        seeds = [(g, self.value), *chain.from_iterable(zip(ts, self._inputs) for ts in directions)]
        # The interpreter takes a batch all at once.
        if all(seed is None or np.shape(seed) == np.shape(like) for seed, like in seeds):
            with suppress(GuardFailure):
                found = self._natively(g, directions, active)
                if not has_nan([found] if g is None else found):
                    return found
            self._family.retries += 1
        return super().higher_order(g, directions, active)

    def _natively(self, g: Value, directions: Sequence[Values], active: Mask) -> Value:
        member, family = self._member, self._family
        masks = [family.widened(member, mask_of(ts)) for ts in directions]
        wanted = None if g is None else family.widened(member, active)
        if not all(map(any, masks)) or not (wanted is None or any(wanted)):
            return None if g is None else [None] * len(active)
        seeds = [
            0.0 if k is None else ts[k]
            for ts, mask in zip(directions, masks)
            for k, _ in compress(member.sources, mask)
        ]
        found = family.derivative(wanted, *masks)([*[g] * (g is not None), *seeds, *self._point])
        if wanted is None:
            return found[0]
        parts = defaultdict(list)
        for (k, _), part in zip(member.sources, spread(found, wanted)):
            parts[k].append(part)
        return [total(parts[k]) for k in range(len(active))]

    def jacobian(self, position: int) -> Matrix:
        if position:
            return super().jacobian(position)
        family = self._family
        with suppress(GuardFailure):
            if (found := family.jacobian(self._point)) is not None:
                return found
        family.retries += family.has_jacobian
        family.learn(found := super().jacobian(position))
        return found
