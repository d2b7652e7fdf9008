"""A call that runs as kernels. Each body and each of its derivatives is compiled only once."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import cast

from tapekit.ad.jvp import call_rule
from tapekit.ad.transpose import call_transposed
from tapekit.backends.native.loops.fusion import Fusion
from tapekit.backends.native.loops.routines import Routine
from tapekit.backends.native.lowering import Compiled, Lowering
from tapekit.backends.native.terms import ancestors
from tapekit.compile.saving import choose_saved
from tapekit.ir.calls import Call, Derivation
from tapekit.ir.function import Function, Node
from tapekit.ir.op import Op
from tapekit.ir.pruning import needed_by, pruned
from tapekit.ir.types import Mask, Spec, is_continuous
from tapekit.ops.arithmetic import Zeros


class Segment(Compiled):
    """A compiled call that always takes a tangent for each argument that is not `inactive`.

    A first or last turn that needs fewer is given zeros, and so shares the code of the others.
    """

    def __init__(self, body: Function, inactive: Container[int]) -> None:
        super().__init__(body)
        self.inactive = inactive
        self.active = tuple([slot not in inactive for slot in body.arguments])
        self.summed: Mask = ()
        """If it is linear: the inputs that may have a cotangent from a later reader."""
        self._shared: Segment | None = None

    @property
    def shared(self) -> Segment:
        return self._shared or self

    def placed(self, parameters: Sequence[int]) -> Segment:
        """The same segment with other offsets. It shares its code with this one."""
        if not parameters:
            return self
        other = object.__new__(Segment)
        other.body, other.has_effect, other.fuses = self.body, self.has_effect, self.fuses
        other._shared, other.parameters = self, parameters
        return other

    def like(self, derived: Call) -> Call:
        return cast(Segment, derived).placed(self.parameters)

    def derived(self, body: Function, kind: Derivation) -> Segment:
        other = Segment(body, self.inactive)
        other.fuses, other.spent = True, self.spent
        if kind == "linear":
            other.summed = self.summed
        elif kind == "transposed":
            other.spent = body.inputs
        elif kind == "fused":
            varying, count = compress(self.body.arguments, self.active), len(self.active)
            pairs = zip(varying, body.inputs[count:])
            other.spent = {s for pair in pairs if pair[0] in self.spent for s in pair}
        return other

    def signature(self, active: Mask, wanted: Mask) -> tuple[Mask, Mask]:
        return self.active, (True,) * len(wanted)

    def transposed_signature(self, given: Mask, summed: Mask) -> tuple[Mask, Mask]:
        return (True,) * len(given), self.summed

    def narrowed(self, wanted: Mask) -> tuple[Op, Sequence[int] | None, Mask]:
        op, taken = self.shared.final
        return self.like(op), taken, (True,) * len(wanted)

    @cached_property
    def final(self) -> tuple[Segment, list[int]]:
        """Without the arguments that its kernels do not read, and the positions of the others."""
        body = pruned(self.body.replace(inputs=self.body.arguments))
        lowered = Lowering(body)
        read = set(ancestors(lowered.ends()[1]))
        taken = [k for k, s in enumerate(body.inputs) if not read.isdisjoint(lowered.planes(s))]
        # Where a read finds what an update has just written, the rest of that array is not needed.
        unread = [slot for slot in body.inputs if read.isdisjoint(lowered.planes(slot))]
        blanks = [Node(Zeros(cast(Spec, body.specs[s])), (), (s,), None) for s in unread]
        final = body.replace([*blanks, *body.nodes], [body.inputs[k] for k in taken])
        return self.derived(final, "pruned"), taken


class Forward(Segment):
    """The segment of a forward run. It returns its own outputs, and then the values that it saves.

    `live` says of each own output whether its derivative is wanted. `shares` has the cost of saving
    each input as a share of its size, which is low if it is kept anyway. The inputs in `summed`
    have later readers too.
    """

    def __init__(
        self,
        body: Function,
        varying: Sequence[int],
        live: Mask,
        shares: Mapping[int, float],
        summed: Container[int],
    ) -> None:
        active = active_slots(body, varying)
        inactive = set(range(body.size)) - active
        useful = needed_by(body, compress(body.outputs, live)) & active
        self.saved, self.saved_size = _saved(body, active, useful, shares)
        further = sorted(self.saved.difference(body.inputs, body.outputs))
        super().__init__(body.replace(outputs=[*body.outputs, *further]), inactive)
        self.summed = tuple([slot in summed for slot in compress(body.inputs, self.active)])
        self._live = live + (False,) * len(further)
        self._all = tuple([slot in useful for slot in self.body.outputs])

    def signature(self, active: Mask, wanted: Mask) -> tuple[Mask, Mask]:
        is_for_curvature = any(map(operator.gt, map(operator.and_, wanted, self._all), self._live))
        return self.active, self._all if is_for_curvature else self._live

    def recomputes(self, node: Node) -> bool:
        return not node.op.has_effect and self.saved.isdisjoint(node.outputs)

    def saves(self, node: Node) -> Iterator[int]:
        """The slots of a node of this segment that its derivatives may read."""
        slots = zip(node.inputs + node.outputs, self.body.inputs + self.body.outputs)
        return (outer for outer, inner in slots if inner in self.saved)

    @property
    def routines(self) -> tuple[Routine, Routine]:
        """Those of the forward run and of the adjoint."""
        linear = cast(Segment, call_rule(self, self.active, self._live).linear)
        back = call_transposed(linear, (True,) * len(linear.body.outputs), linear.summed)[0]
        return self.final[0].routine, cast(Segment, back).final[0].routine


def active_slots(function: Function, varying: Iterable[int]) -> set[int]:
    """The slots that have a derivative if those in `varying` do."""
    active = set(varying)
    for op, inputs, outputs, _ in function.nodes:
        if op.differentiable and not active.isdisjoint(inputs):
            active.update(s for s in outputs if is_continuous(function.specs[s]))
    return active


def _saved(
    body: Function, active: set[int], useful: set[int], shares: Mapping[int, float]
) -> tuple[set[int], int]:
    """The slots to save, and how many entries that adds to each turn."""
    lowered = Lowering(body)
    planes = {slot: lowered.planes(slot) for slot in (*body.inputs, *sorted(body.computed))}
    needed = {
        term
        for op, inputs, outputs, _ in body.nodes
        if op.differentiable and outputs[0] in useful
        for position in op.kept(tuple(map(active.__contains__, inputs)))
        for term in planes[(*inputs, *outputs)[position]]
    }
    prices = {term: share for slot, share in shares.items() for term in planes[slot]}
    among = {term for own in planes.values() for term in own}
    chosen = set(choose_saved(needed, Fusion(*lowered.ends()).stored, prices, among))
    size = sum(term.size for term in chosen if prices.get(term, 1) >= 0.25)
    saved = {slot for slot, own in planes.items() if chosen.issuperset(own)}
    # One plane of a complex value is saved with the other.
    for term in chosen.difference(*[planes[slot] for slot in saved]):
        saved.add(next(slot for slot, own in planes.items() if term in own))
    return saved, size
