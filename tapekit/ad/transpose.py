"""Transposes a linear function: the cotangents of its inputs, from those of its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from tapekit.ir.builder import Builder, Tangents, Var, mask_of, spread
from tapekit.ir.calls import Call
from tapekit.ir.function import ZERO, Function, Node, memoised
from tapekit.ir.pruning import pruned
from tapekit.ir.scan import Scan
from tapekit.ir.types import SCALAR, Mask, Slots
from tapekit.ops.arithmetic import add, cast_to, is_mixed, zeros


def transpose(linear: Function, given: Mask | None = None, summed: Mask | None = None) -> Function:
    """The transpose of `linear`. It captures what `linear` does.

    Its inputs are the cotangents of the `given` outputs, and then a sum so far for each of the
    `summed` inputs, to which it adds.
    """
    builder = Builder(linear)
    specs, sums = builder.specs, dict[int, Var | None]()
    weighted = linear.outputs if given is None else compress(linear.outputs, given)
    for slot in [*weighted, *compress(linear.inputs, summed or ())]:
        if slot == ZERO:
            builder.input(SCALAR)  # Nothing reads it.
        else:
            sums[slot] = add(sums.get(slot), builder.input(specs[slot]))
    varying, nodes, factors = set(linear.inputs), [], dict[int, Node]()
    for node in linear.nodes:
        if varying.isdisjoint(node.inputs):
            factors.update(dict.fromkeys(node.outputs, node))
        else:
            varying.update(node.outputs)
            nodes.append(node)
    for node in reversed(nodes):
        gs = [sums.pop(slot, None) for slot in node.outputs]
        if any(gs):
            if factors and not factors.keys().isdisjoint(node.inputs):
                _compute(builder, factors, node.inputs)
            builder.origin = node.origin
            _transpose_node(builder, node, gs, tuple(map(varying.__contains__, node.inputs)), sums)
    return builder.finish(map(sums.get, linear.inputs))


def _compute(builder: Builder, factors: dict[int, Node], slots: Slots) -> None:
    """Add the nonlinear nodes behind `slots`. Waiting until they are needed saves memory."""
    todo = [slot for slot in slots if slot in factors]
    while todo:
        node = factors.get(todo[-1])
        if node is not None and (earlier := [slot for slot in node.inputs if slot in factors]):
            todo += earlier
            continue
        todo.pop()
        if node is not None:
            builder.nodes.append(node)
            for slot in node.outputs:
                del factors[slot]


def _transpose_node(
    builder: Builder, node: Node, gs: Tangents, linear: Mask, sums: dict[int, Var | None]
) -> None:
    op, inputs, outputs, _ = node
    xs, g = [Var(builder, slot) for slot in inputs], gs if op.is_multiple else gs[0]
    is_mixed_here = builder.has_complex and is_mixed(builder.specs, inputs + outputs)
    if isinstance(op, Call):
        parts = _of_call(builder, op, node, gs, xs, sums)
        is_mixed_here = False
    elif isinstance(op, Scan):
        from tapekit.ad.scans import transposed

        parts, is_mixed_here = transposed(op, gs, xs, linear), False
    else:
        if op.accumulates and not is_mixed_here and _are_distinct(list(compress(inputs, linear))):
            totals = op.accumulated([sums.get(slot) for slot in inputs], g, xs, linear)
            if totals is not None:
                sums.update(compress(zip(inputs, totals), linear))
                return
        parts = op.transposed(g, xs, linear)
    for slot, part, is_linear in zip(inputs, parts, linear):
        if part is not None and is_linear:
            part = cast_to(part, builder.specs[slot]) if is_mixed_here else part
            sums[slot] = add(sums[slot], part) if slot in sums else part


def _are_distinct(slots: list[int]) -> bool:
    return len(set(slots)) == len(slots)


def _of_call(
    builder: Builder,
    op: Call,
    node: Node,
    gs: Tangents,
    xs: Sequence[Var],
    sums: dict[int, Var | None],
) -> Tangents:
    """Transpose a call.

    It takes the sums so far, so that a gather in a loop adds into one array.
    """
    specs, inputs = builder.specs, node.inputs[: len(op.body.inputs)]
    firsts = dict(zip(reversed(inputs), reversed(range(len(inputs)))))
    has_sum = tuple([firsts[s] == k and sums.get(s) is not None for k, s in enumerate(inputs)])
    given, summed = op.shared.transposed_signature(mask_of(gs), has_sum)
    reverse, sources, reached = call_transposed(op.shared, given, summed)
    operands = [g or zeros(builder, specs[s]) for g, s, on in zip(gs, node.outputs, given) if on]
    operands += [sums.pop(s, None) or zeros(builder, specs[s]) for s in compress(inputs, summed)]
    results = builder.add_multiple(
        op.like(reverse),
        [specs[slot] for slot in compress(inputs, reached)],
        [*operands, *[xs[k] for k in sources]],
    )
    return spread(results, reached)


@memoised
def call_transposed(op: Call, given: Mask, summed: Mask) -> tuple[Call, list[int], Mask]:
    """The transposed call, the positions of the operands it captures, and the inputs it reaches."""
    body = transpose(op.body, given, summed)
    reached = tuple([slot != ZERO for slot in body.outputs])
    body = pruned(body.replace(outputs=compress(body.outputs, reached)), is_final=False)
    positions = {slot: k for k, slot in enumerate(op.body.arguments)}
    return op.derived(body, "transposed"), [positions[slot] for slot in body.captured], reached
