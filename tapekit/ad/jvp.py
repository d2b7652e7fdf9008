"""Linearises a function. With `transpose`, that gives its derivatives of every order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress
from typing import NamedTuple

from tapekit.ad.transpose import transpose
from tapekit.ir.builder import Builder, Tangents, Var, mask_of, present, spread, traced
from tapekit.ir.calls import Call
from tapekit.ir.function import ZERO, Function, Node, memoised
from tapekit.ir.op import Op
from tapekit.ir.pruning import needed_by, pruned
from tapekit.ir.scan import Scan
from tapekit.ir.types import Mask, Spec, is_continuous
from tapekit.ops.arithmetic import added, cast_to, is_mixed, zeros
from tapekit.ops.tensors import Tensor


class Linearisation(NamedTuple):
    primal: Function
    """The function itself. Its calls also give the values that `linear` captures."""
    linear: Function
    """From tangents to tangents."""


def _never(node: Node) -> bool:
    return False


def linearize(
    function: Function,
    active: Sequence[int],
    wanted: Sequence[int],
    recomputes: Callable[[Node], bool] = _never,
) -> Linearisation:
    """The tangents of the `wanted` slots, from those of the `active` ones.

    The linear function captures the values that its rules read, unless it `recomputes` their nodes.
    """
    builder, needed = Builder(function), needed_by(function, wanted)
    tangents = {slot: builder.input(function.specs[slot]) for slot in active}
    primal: list[Node] = []
    for node in function.nodes:
        op, inputs, outputs, builder.origin = node
        is_repeated = recomputes(node)
        ts = [tangents.get(slot) for slot in inputs]
        results: Tangents = ()
        if op.differentiable and any(ts) and not needed.isdisjoint(outputs):
            if isinstance(op, Call):
                wants = tuple(map(needed.__contains__, outputs))
                node, results = _of_call(builder, op, node, ts, wants, is_repeated)
            elif isinstance(op, Scan):
                from tapekit.ad.scans import linearised

                wants = tuple(map(needed.__contains__, outputs))
                node, results = linearised(builder, node, ts, wants, is_repeated)
            else:
                builder.nodes += [node] * is_repeated
                results = _of_node(builder, node, ts)
        elif is_repeated:
            builder.nodes.append(node)
        primal.append(node)
        for slot, t in zip(outputs, results):
            if t is not None:
                tangents[slot] = t
    linear = builder.finish(map(tangents.get, wanted))
    return Linearisation(linear.replace(primal, function.inputs, function.outputs), linear)


def jvp(function: Function, active: Sequence[int], with_values: bool = False) -> Function:
    """The function from the tangents of the `active` slots to those of the outputs.

    The tangents follow the function's own inputs. It computes all values again, and `with_values`
    it returns them before the tangents.
    """
    linear = linearize(function, active, function.outputs, lambda node: True).linear
    outputs = function.outputs * with_values + linear.outputs
    return linear.replace(inputs=function.inputs + linear.inputs, outputs=outputs)


def gradient(function: Function, weighted: Sequence[int], wanted: Sequence[int]) -> Function:
    """The function from the cotangents of the `weighted` slots to those of the `wanted` ones.

    It begins with a node for each of the function's own, and captures the function's arguments.
    """
    primal, linear = linearize(function, wanted, weighted)
    back = transpose(linear)
    return back.replace([*primal.nodes, *back.nodes])


def along(function: Function, directions: Iterable[Sequence[int]]) -> Function:
    """One JVP for each set of slots in `directions`. Their tangents follow the inputs."""
    for slots in directions:
        function = pruned(jvp(function, slots), is_final=False)
    return function


def _of_node(builder: Builder, node: Node, ts: Tangents) -> Tangents:
    op, inputs, outputs, _ = node
    xs = [Var(builder, slot) for slot in inputs]
    if op.is_multiple:
        ys = [Var(builder, slot) for slot in outputs]
        results = by_expansion(op, ts, xs) if op.is_composite else op.jvp(ts, ys, xs)
    elif not is_continuous(builder.specs[outputs[0]]):
        return ()
    elif op.is_composite:
        results = by_expansion(op, ts, xs)
    else:
        results = [op.jvp(ts, Var(builder, outputs[0]), xs)]
    if builder.has_complex and not op.converts and is_mixed(builder.specs, inputs + outputs):
        results = [t and cast_to(t, builder.specs[slot]) for t, slot in zip(results, outputs)]
    return results


def by_expansion(op: Op, ts: Tangents, xs: Sequence[Var]) -> Tangents:
    """The JVP of a composite operation, from that of its expansion."""

    def write(*operands: Var) -> Tangents:
        if isinstance(op, Tensor):
            return _expanded_tensor(op, operands)
        result = op.expanded(*operands)
        return result if op.is_multiple else [result]

    expansion = traced(write, [x.spec for x in xs])
    tangents = jvp(expansion, list(compress(expansion.inputs, ts)))
    return xs[0].builder.inline(pruned(tangents, is_final=False), [*xs, *present(ts)])


def _expanded_tensor(tensor: Tensor, operands: Sequence[Var]) -> Tangents:
    """The derivative that `tensor` stands for, taken of its operation's expansion."""
    site, (g, h, _, directions) = tensor.site(operands), tensor.parted(operands)
    function = traced(lambda *xs: [tensor.op.expanded(*xs)], tensor.xs)
    inputs, function = function.inputs, function.replace(inputs=())
    if tensor.wanted is not None:
        function = gradient(function, function.outputs, list(compress(inputs, tensor.wanted)))

    def derivative(g: Var | None, directions: Sequence[Tangents]) -> Tangents:
        derived = along(function, [list(compress(inputs, ts)) for ts in directions])
        given = present([g, *chain.from_iterable(directions)])
        return site.y.builder.inline(derived, [*given, *[site.xs[s] for s in derived.captured]])

    terms = [derivative(g, directions), *([derivative(h, [])] if h else [])]
    return list(map(added, zip(*terms)))


class _CallRule(NamedTuple):
    primal: Call
    further: list[Spec | None]
    """The specs of the residuals, which `primal` gives after the outputs."""
    linear: Call
    sources: list[int]
    """Where the values that `linear` captures are, among the operands and results of `primal`."""
    given: Mask
    """The outputs that have tangents."""


def _of_call(
    builder: Builder, op: Call, node: Node, ts: Tangents, wanted: Mask, is_repeated: bool
) -> tuple[Node, Tangents]:
    active, wanted = op.shared.signature(mask_of(ts), wanted)
    specs, inputs = builder.specs, node.inputs
    given = [t or zeros(builder, specs[s]) for t, s, on in zip(ts, inputs, active) if on]
    if is_repeated and op.fuses:
        fused, has_tangent = _fused(op.shared, active, wanted)
        slots = tuple([builder.slot(specs[s]) for s in compress(node.outputs, has_tangent)])
        operands = inputs + tuple([t.slot for t in given])
        builder.nodes.append(Node(op.like(fused), operands, node.outputs + slots, node.origin))
        return node, spread([Var(builder, slot) for slot in slots], has_tangent)
    rule = call_rule(op.shared, active, wanted)
    if rule.further:
        outputs = node.outputs + tuple(map(builder.slot, rule.further))
        node = Node(op.like(rule.primal), inputs, outputs, node.origin)
    builder.nodes += [node] * is_repeated
    known = inputs + node.outputs
    results = builder.add_multiple(
        op.like(rule.linear),
        [specs[slot] for slot in compress(node.outputs, rule.given)],
        [*given, *[Var(builder, known[k]) for k in rule.sources]],
    )
    return node, spread(results, rule.given)


@memoised
def call_rule(op: Call, active: Mask, wanted: Mask) -> _CallRule:
    body = op.body
    varying, results = list(compress(body.arguments, active)), list(compress(body.outputs, wanted))
    primal, linear = linearize(body, varying, results, op.recomputes)
    given = [slot not in (ZERO, None) for slot in spread(linear.outputs, wanted)]
    linear = pruned(linear.replace(outputs=[s for s in linear.outputs if s != ZERO]), False)
    positions = {slot: k for k, slot in enumerate(body.arguments + body.outputs)}
    further = [slot for slot in linear.captured if slot not in positions]
    positions.update({s: k for k, s in enumerate(further, len(body.arguments + body.outputs))})
    primal = primal.replace(inputs=body.arguments, outputs=[*body.outputs, *further])
    return _CallRule(
        op.derived(primal, "primal"),
        [linear.specs[slot] for slot in further],
        op.derived(linear, "linear"),
        [positions[slot] for slot in linear.captured],
        tuple(given),
    )


@memoised
def _fused(op: Call, active: Mask, wanted: Mask) -> tuple[Call, Mask]:
    body = op.body.replace(inputs=op.body.arguments)
    both = jvp(body, list(compress(body.inputs, active)), with_values=True)
    tangents = both.outputs[len(body.outputs) :]
    given = tuple([wants and slot != ZERO for slot, wants in zip(tangents, wanted)])
    both = both.replace(outputs=[*body.outputs, *compress(tangents, given)])
    return op.derived(pruned(both, is_final=False), "fused"), given
