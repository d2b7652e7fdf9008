"""The JVP and the transpose of a scan. Both are scans of the same transform of its body."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import NamedTuple, TypeVar, cast

from tapekit.ad.jvp import linearize
from tapekit.ad.transpose import transpose
from tapekit.ir.builder import Builder, Tangents, Var, emit, mask_of, present, spread
from tapekit.ir.function import ZERO, Function, Node, memoised
from tapekit.ir.pruning import needed_by, pruned
from tapekit.ir.scan import Scan, ZerosLike
from tapekit.ir.types import Mask, Spec

T = TypeVar("T")


def linearised(
    builder: Builder, node: Node, ts: Tangents, wanted: Mask, is_repeated: bool
) -> tuple[Node, Tangents]:
    """Add the JVP of a scan. Returns the node, which now saves residuals, and the tangents."""
    op, specs = cast(Scan, node.op), builder.specs
    xs = [Var(builder, slot) for slot in node.inputs]
    # Snapshots serve a first derivative. Further ones compute their values on the way.
    lacks_values = op.bound and (op.is_derived or any(compress(wanted, op.saved)))
    if lacks_values or (is_repeated and op.fuses):
        fused, active, given = _fused(op, mask_of(ts), wanted)
        operands = _interleaved(op.parted(xs), op.parted(_filled(xs, ts, active)))
        values = node.outputs if is_repeated else [builder.slot(specs[s]) for s in node.outputs]
        results = spread([Var(builder, builder.slot(s)) for s in compress(op.specs, given)], given)
        pairs = [Var(builder, slot) for slot in values], results
        ends = _interleaved(*[(each[: op.carries], each[op.carries :]) for each in pairs])
        builder.nodes.append(Node(fused, _slots(operands), _slots(ends), node.origin))
        return node, results
    rule = scan_rule(op, mask_of(ts), wanted)
    further = map(builder.slot, rule.primal.specs[len(node.outputs) :])
    node = Node(rule.primal, node.inputs, (*node.outputs, *further), node.origin)
    builder.nodes += [node] * is_repeated
    if not any(rule.given):
        return node, ()
    known = [*_filled(xs, ts, rule.active), *xs, *[Var(builder, slot) for slot in node.outputs]]
    operands = present(known[k] for k in rule.sources)
    return node, spread(builder.add_multiple(rule.linear, rule.linear.specs, operands), rule.given)


def _slots(variables: Sequence[Var]) -> tuple[int, ...]:
    return tuple([x.slot for x in variables])


def _interleaved(values: Sequence[Sequence[T]], tangents: Sequence[Sequence[T | None]]) -> list[T]:
    """Each group of values, followed by its tangents."""
    return present(chain.from_iterable(chain.from_iterable(zip(values, tangents))))


def _zeros_like(spec: Spec, like: Var) -> Var:
    return emit(ZerosLike(spec, like.spec), spec, like)


def _filled(xs: Sequence[Var], ts: Tangents, active: Mask) -> Tangents:
    """A tangent for just the `active` operands. A carry may be active and start from zero."""
    like = present(ts)[0]
    return [(t or _zeros_like(x.spec, like)) if on else None for x, t, on in zip(xs, ts, active)]


class _LinearBody(NamedTuple):
    """The linearisation of a body, in which the same carries go in and come out."""

    primal: Function
    linear: Function
    active: Mask
    given: Mask


def _linear_body(op: Scan, active: Mask, wanted: Mask, is_repeated: bool) -> _LinearBody:
    body, first = op.body, op.fixed
    needed = needed_by(body, compress(body.outputs, wanted))
    if (more := op.with_carries(wanted, needed)) != wanted:
        return _linear_body(op, active, more, is_repeated)
    needed.update(compress(op.slots.carries, wanted))
    active = tuple([on and slot in needed for on, slot in zip(active, body.inputs)])
    ends = list(compress(body.inputs, active)), list(compress(body.outputs, wanted))
    primal, linear = linearize(body, *ends, lambda node: is_repeated)
    given = [slot not in (ZERO, None) for slot in spread(linear.outputs, wanted)]
    carried = tuple(map(any, zip(op.parted(active).carries, given)))
    if carried != op.parted(active).carries:
        active = active[:first] + carried + active[first + op.carries :]
        return _linear_body(op, active, wanted, is_repeated)
    given[: op.carries] = carried
    outputs = compress(spread(linear.outputs, wanted), given)
    carries = present(op.parted(spread(linear.inputs, active)).carries)
    return _LinearBody(
        primal, _closed(linear.replace(outputs=outputs), carries), active, tuple(given)
    )


def _closed(linear: Function, carries: Sequence[int]) -> Function:
    """`linear` with explicit zeros where an output that feeds one of the `carries` is `ZERO`."""
    builder, outputs = Builder(linear), list(linear.outputs)
    builder.nodes += linear.nodes
    for k, slot in enumerate(carries):
        if outputs[k] == ZERO:
            carry = Var(builder, slot)
            outputs[k] = _zeros_like(carry.spec, carry).slot
    return builder.finish(()).replace(inputs=linear.inputs, outputs=outputs)


class ScanRule(NamedTuple):
    primal: Scan
    linear: Scan
    active: Mask
    sources: list[int]
    """The operands of `linear`, among the tangents, the operands and the outputs of `primal`."""
    given: Mask


@memoised
def scan_rule(op: Scan, active: Mask, wanted: Mask) -> ScanRule:
    primal, linear, active, given = _linear_body(op, active, wanted, False)
    linear, count, outputs = pruned(linear, is_final=False), len(active), op.body.outputs
    places = {slot: 2 * count + k for k, slot in enumerate(outputs) if k >= op.carries}
    places.update({s: count + k for k, s in enumerate(op.body.inputs) if s not in op.slots.carries})
    further = [slot for slot in linear.captured if slot not in places]
    places.update({slot: k for k, slot in enumerate(further, 2 * count + len(outputs))})
    places.update(zip(linear.inputs, compress(range(count), active)))
    fixed, carries, xs = map(present, op.parted(spread(linear.inputs, active)))
    constant = [slot for slot in linear.captured if slot in op.slots.fixed]
    inputs = [*fixed, *constant, *carries, *xs, *[s for s in linear.captured if s not in constant]]
    tangent = replace(
        op,
        body=linear.replace(inputs=inputs),
        fixed=len(fixed) + len(constant),
        carries=len(carries),
        saved=tuple(compress(op.saved, given)),
        is_derived=True,
    )
    saving = replace(op, body=primal).saving(further)
    return ScanRule(saving if further else op, tangent, active, [places[s] for s in inputs], given)


@memoised
def _fused(op: Scan, active: Mask, wanted: Mask) -> tuple[Scan, Mask, Mask]:
    """A scan of values and tangents together, and the operands and outputs that have tangents."""
    step, body, carries = _linear_body(op, active, wanted, True), op.body, op.carries
    tangents = op.parted(spread(step.linear.inputs, step.active))
    ends = spread(step.linear.outputs, step.given)
    outputs = [*body.outputs[:carries], *ends[:carries], *body.outputs[carries:], *ends[carries:]]
    both = step.linear.replace(None, _interleaved(op.slots, tangents), present(outputs))
    count = sum(step.given[:carries])
    saved = (False,) * count + op.saved + tuple(compress(op.saved[carries:], step.given[carries:]))
    fixed = op.fixed + len(present(tangents.fixed))
    both = pruned(both, is_final=False)
    fused = replace(op, body=both, fixed=fixed, carries=carries + count, saved=saved)
    return replace(fused, is_derived=True), step.active, step.given


def transposed(op: Scan, gs: Tangents, xs: Sequence[Var], linear: Mask) -> Tangents:
    """The cotangents of a linear scan's operands. Its carries are all linear."""
    back, given, reached = _transposed(op, mask_of(gs), linear)
    like, (fixed, _, rows), is_linear = present(gs)[0], op.parted(xs), op.parted(linear)
    seeds = [g or _zeros_like(spec, like) for g, spec in compress(zip(gs, op.specs), given)]
    operands = [
        *_others(fixed, is_linear.fixed),
        *[_zeros_like(x.spec, like) for x in compress(fixed, is_linear.fixed)],
        *seeds,
        *_others(rows, is_linear.xs),
    ]
    return spread(like.builder.add_multiple(back, back.specs, operands), reached)


def _others(items: Sequence[T], mask: Sequence[bool]) -> list[T]:
    return [item for item, on in zip(items, mask) if not on]


@memoised
def _transposed(op: Scan, given: Mask, linear: Mask) -> tuple[Scan, Mask, Mask]:
    """The transposed scan, the outputs whose cotangents it takes, and the operands it reaches.

    It carries the sums of the cotangents of the fixed operands.
    """
    is_linear, count = op.parted(linear), op.carries
    body = op.body.replace(inputs=compress(op.body.inputs, linear))
    sums = sum(is_linear.fixed)
    reverse = transpose(body, given, (True,) * sums)
    found = op.parted([slot not in (ZERO, None) for slot in spread(reverse.outputs, linear)])
    carried = tuple(map(any, zip(found.carries, given)))
    if carried != given[:count]:
        return _transposed(op, carried + given[count:], linear)
    reached = (*is_linear.fixed, *carried, *found.xs)
    seeds, totals = reverse.inputs[: sum(given)], reverse.inputs[sum(given) :]
    carries = [*totals, *seeds[: sum(carried)]]
    reverse = reverse.replace(outputs=compress(spread(reverse.outputs, linear), reached))
    fixed = _others(op.slots.fixed, is_linear.fixed)
    inputs = [*fixed, *totals, *seeds, *_others(op.slots.xs, is_linear.xs)]
    back = replace(
        op,
        body=pruned(_closed(reverse, carries).replace(inputs=inputs), is_final=False),
        fixed=len(fixed),
        carries=len(carries),
        reverse=not op.reverse,
        saved=(False,) * sum(reached),
    )
    return back, given, reached
