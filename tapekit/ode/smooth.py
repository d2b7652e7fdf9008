"""A branch of the right-hand side with its switches held in their modes, which makes it smooth.

Steps then keep their order, and where a switch leaves its mode can be found afterwards. A switch on
a field is *loose* at first: it acts as it does in the program, since upwinding switches somewhere
in every step. `loose.py` says whether that was good enough.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tapekit.ad.jvp import jvp
from tapekit.backends.interpreter import Executable
from tapekit.ir.builder import Builder, Var
from tapekit.ir.function import Function, Node, memoised
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Mask, Slots
from tapekit.ode import features
from tapekit.ode.expressions import Expression, expression, where
from tapekit.ode.switches import JUMPS, KINKS, Switch, is_extreme, is_switch, numpy_name
from tapekit.ops.contraction import Contraction
from tapekit.ops.discrete import STOP_GRADIENT
from tapekit.ops.extremes import Extreme
from tapekit.ops.matmul import MatMul
from tapekit.sweeps.closure import Closure
from tapekit.sweeps.subgraph import function_of

STATE = 1
"""Its position among the inputs, after the time and before the parameters."""
_FEW = 8
"""The most entries of a switch in the state that are located from the start."""
_SPARE_ENTRIES = 500
"""The same for one in time, beyond two for each number in the parameters."""


class Policy(NamedTuple):
    """Which switches are located."""

    every: bool = False
    idle: frozenset[Any] = frozenset()
    """Recorded nodes that follow rounding errors, and make no jump."""


def _bound(closure: Closure) -> Function:
    """The closure's function with its constants, and with the slope that each `abs` has at zero."""
    closure.between((True,) * len(closure.inputs), closure.outputs)
    graph = closure.graph
    function = function_of(graph, range(len(graph.ops)), closure.inputs, closure.outputs)
    function.constants = {slot: closure.store.values[slot] for slot in function.captured}
    return function.replace(list(function.nodes))


class _Exposure:
    """Writes the function again, with a node of its own for each switch."""

    def __init__(self, closure: Closure, policy: Policy) -> None:
        function, wiring = _bound(closure), closure.graph.wiring
        self.builder, self.policy = Builder(function), policy
        self.moving, self.of_state = set(function.inputs[:2]), {function.inputs[STATE]}
        self.reads = {slot: frozenset([k]) for k, slot in enumerate(function.inputs)}
        self.located: list[Switch] = []
        self.loose: list[Switch] = []
        self.guarded = wiring.upstream(closure.guards)
        sizes = [spec.size for slot in function.inputs[2:] if (spec := function.specs[slot])]
        self._most_in_time, self._names = _SPARE_ENTRIES + 2 * sum(sizes), dict[int, int]()
        self._derived = set[int]()
        """What searches and factorisations give. Their pivots are no switches of the model's."""
        for node in function.nodes:
            self._add(node._replace(inputs=self._renamed(node.inputs)))
        self.outputs = self._renamed(function.outputs)

    def _renamed(self, slots: Slots) -> Slots:
        return tuple([self._names.get(slot, slot) for slot in slots])

    def _add(self, node: Node) -> None:
        builder, (op, inputs, (output,), builder.origin) = self.builder, node
        start, xs, marked = len(builder.nodes), [expression(builder, s) for s in inputs], set[int]()
        moves = any(x.slot in self.moving - self._derived and x.var.spec.continuous for x in xs)
        name, spec = numpy_name(op), Var(builder, output).spec
        is_kink = name in KINKS or is_extreme(op)
        is_located = moves and self._is_located(node, spec.size)

        def mark(x: Expression) -> Expression:
            marked.add(x.slot)
            return x

        form = KINKS.get(name) or JUMPS.get(name)
        if moves and form and self._is_plain(xs):
            result = form(op, mark, *xs)
            if is_kink and not is_located:
                builder.nodes.append(node)
            else:
                self._names[output] = result.slot
        elif isinstance(op, Extreme) and inputs[0] in self.moving and inputs[1] not in self.moving:
            chosen = where(xs[1], xs[0], 0.0).total(op.axes)
            self._names[output] = (chosen / (1.0 * xs[1]).total(op.axes)).slot
        else:
            builder.nodes.append(node)
            if moves and is_switch(op, spec):
                marked.add(output)
            elif not op.differentiable and op is not STOP_GRADIENT and not is_switch(op, spec):
                self._derived.add(output)
        for new in builder.nodes[start:]:
            self._follow(new, new.outputs[0] in marked, is_located, is_kink)

    def _is_plain(self, xs: list[Expression]) -> bool:
        """An infinite bound never acts, and would make a NaN of its share of zero."""
        constants = [self.builder.constants.get(x.slot, 0) for x in xs]
        is_real = all(x.dtype.kind != "c" for x in xs)
        return len(xs) < 3 and is_real and not any(np.isinf(c).all() for c in constants)

    def _is_located(self, node: Node, size: int) -> bool:
        if node.origin in self.guarded:
            return True
        most = self._most_in_time if self.of_state.isdisjoint(node.inputs) else _FEW
        return node.origin not in self.policy.idle and (self.policy.every or size <= most)

    def _follow(self, node: Node, is_marked: bool, is_located: bool, is_kink: bool) -> None:
        (output,) = node.outputs
        reads = frozenset().union(*[self.reads.get(slot, ()) for slot in node.inputs])
        if node.op.differentiable:
            self.reads[output] = reads
        if is_marked and node.origin not in self.policy.idle.difference(self.guarded):
            (self.located if is_located else self.loose).append(Switch(node, is_kink, reads))
        for slots in () if is_marked and is_located else (self.moving, self.of_state):
            if not slots.isdisjoint(node.inputs):
                slots.add(output)


class Smooth:
    """One branch with its switches held, and the functions that the integrator needs of it.

    They take the time, the state, the parameters, and then the *settings*: the modes, and what
    follows from them alone. The last modes are the signs of the events.
    """

    def __init__(self, closure: Closure, policy: Policy) -> None:
        self.closure, exposure = closure, _Exposure(closure, policy)
        builder, self.switches, self.loose = exposure.builder, exposure.located, exposure.loose
        self.guarded = exposure.guarded
        self._slope, *self.events = exposure.outputs
        signs = [np.sign(expression(builder, slot)) for slot in self.events]
        sign_nodes = builder.nodes[len(builder.nodes) - len(signs) :]
        steering = [switch.node for switch in self.switches] + sign_nodes
        self.modes = tuple([node.outputs[0] for node in steering])
        self.live = builder.finish(()).replace(list(builder.nodes), closure.inputs, self.modes)
        """With all switches free."""
        self.moving = exposure.moving.difference(self.modes)
        fresh = {slot: builder.slot(builder.specs[slot]) for slot in self.modes}
        builder.nodes[:] = [
            node._replace(outputs=(fresh[node.outputs[0]],)) if node.outputs[0] in fresh else node
            for node in builder.nodes
        ]
        self._now = tuple(fresh.values())
        self.steep_reads: frozenset[int] = frozenset()
        """The inputs that a smooth feature moves with."""
        groups = self._watched(builder, steering, exposure)
        self.counts: Any = tuple([sum(x.var.spec.size for x in group) for group in groups])
        self._watch = [x.slot for group in groups for x in group]
        self._whole, self._settings = self._hoisted(builder.finish(()))

    def _watched(self, builder: Builder, steering: list[Node], exposure: _Exposure) -> Any:
        """Flags, margins and phases."""
        flags, margins, phases = list[Any](), list[Any](), list[Any]()
        used = pruned(self.live.replace(outputs=[*exposure.outputs, *self.modes])).computed
        for op, inputs, (output,), origin in list(builder.nodes):
            builder.origin = origin
            xs, moves = [expression(builder, s) for s in inputs], [s in self.moving for s in inputs]
            if op.is_guard and any(moves):
                flags.append(np.logical_not(expression(builder, output)))
            elif any(moves) and output in used:
                is_field = output in exposure.of_state and Var(builder, output).spec.size > _FEW
                if not is_field or op.name in features.SATURATING:
                    own = features.phases(op, xs, moves, builder.constants.get(inputs[-1]))
                    tips = features.tips(op, xs, builder.constants) if moves[0] else []
                    phases, margins = phases + own, margins + tips
                    if own or tips:
                        self.steep_reads |= exposure.reads.get(output, frozenset())
        for (op, inputs, (mode,), builder.origin), now in zip(steering, self._now):
            xs = [expression(builder, slot) for slot in inputs]
            has_left, own = features.exits(
                op, xs, expression(builder, mode), expression(builder, now)
            )
            flags, margins = [*flags, has_left], margins + own
        return flags, margins, phases

    def _hoisted(self, whole: Function) -> tuple[Function, Function]:
        whole = pruned(whole.replace(outputs=self._ends()), is_final=False)
        known, early, late = {*self.modes, *whole.constants}, list[Node](), list[Node]()
        for node in whole.nodes:
            is_known = known.issuperset(node.inputs) and not node.op.has_effect
            (early if is_known else late).append(node)
            known.update(node.outputs if is_known else ())
        rest = whole.replace(late, self.closure.inputs)
        return (
            rest.replace(inputs=rest.arguments),
            whole.replace(early, self.modes, rest.captured),
        )

    def _ends(self) -> list[int]:
        operands = [slot for switch in self.switches for slot in switch.node.inputs]
        loose = [switch.node.outputs[0] for switch in self.loose]
        return [self._slope, *self.events, *self._now, *self._watch, *operands, *loose]

    @memoised
    def part(self, outputs: Slots) -> Function:
        """The function of some values on the way. It can be differentiated."""
        return pruned(self._whole.replace(outputs=outputs), is_final=False)

    @property
    def slope(self) -> Function:
        return self.part((self._slope,))

    @property
    def watch(self) -> Function:
        """What a `StepMonitor` reads."""
        return self.part(tuple(self._watch))

    @cached_property
    def widest(self) -> int:
        """The size of the largest value on the way to the slope."""
        slots = self.slope.inputs[STATE], *self.slope.computed
        return max(spec.size for slot in slots if (spec := self.slope.specs[slot]))

    @cached_property
    def has_dense_products(self) -> bool:
        return any(isinstance(node.op, MatMul | Contraction) for node in self.slope.nodes)

    @cached_property
    def slope_at(self) -> Executable:
        return Executable(pruned(self.slope))

    @cached_property
    def modes_at(self) -> Executable:
        """From the time, the state and the parameters."""
        return Executable(pruned(self.live))

    @cached_property
    def settings_of(self) -> Executable:
        """From the modes."""
        return Executable(pruned(self._settings))

    @cached_property
    def next_modes(self) -> Executable:
        """The value of each switch, if those before it stay in their modes."""
        return Executable(pruned(self.part(self._now)))

    @memoised
    def operands_with_tangents(self, switches: Slots, varying: Mask) -> Executable:
        """After its own inputs, it takes tangents of the time, the state and these parameters."""
        slots = [slot for k in switches for slot in self.switches[k].node.inputs]
        function = self.part(tuple(slots))
        active = [slot for slot, on in zip(function.inputs, (True, True, *varying)) if on]
        return Executable(pruned(jvp(function, active, with_values=True)))

    def describe(self, switches: Iterable[Switch]) -> str:
        """The first of these, as errors name it."""
        origin: Any = next(iter(switches)).node.origin
        return self.closure.graph.describe(origin)


def can_move(reads: Collection[int], varying: Mask) -> bool:
    """Whether what `reads` these inputs has a derivative, given the `varying` parameters."""
    return any(k == STATE or (k > STATE and varying[k - 2]) for k in reads)


smooth = memoised(Smooth)
