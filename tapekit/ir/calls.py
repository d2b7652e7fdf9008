"""A function as an operation. Calls that share a body share its transforms and its code too."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import compress, pairwise
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np

from tapekit.ir.builder import Builder
from tapekit.ir.function import Function, Node, memoised, origin_within
from tapekit.ir.loops import TurnFinder
from tapekit.ir.op import Op
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Mask, Specs, Value

SHORTEST_BODY, _USUAL, _SHORT_FUNCTION = 6, 32, 200
"""Lengths in nodes: of the shortest body worth a call, of one whose call costs next to nothing, and
of the longest function that becomes a single call."""
_FEWEST_TURNS = 3

Derivation = Literal["primal", "linear", "transposed", "fused", "pruned"]

_CALLS: WeakValueDictionary[Hashable, Call] = WeakValueDictionary()
_RECENT: deque[Call] = deque(maxlen=64)
"""Keeps the latest calls and their derivatives alive, for a function that is recorded again."""


class Call(Op):
    """Applies the function `body` to its operands. Back ends run it, and `ad/` has its rules.

    The compiler has a subclass. Its methods limit the variants that the transforms ask for, since
    each one costs machine code.
    """

    name = "call"
    is_multiple = True
    fuses = False
    """Whether its JVP should compute the outputs again, in one body with their tangents."""

    def __init__(self, body: Function) -> None:
        self.body = body
        self.has_effect = any(node.op.has_effect for node in body.nodes)

    def apply(self, *xs: Value) -> Value:
        raise NotImplementedError

    @property
    def shared(self) -> Call:
        """The call whose transforms this one uses, which may be itself."""
        return self

    def like(self, derived: Call) -> Call:
        """`derived`, a transform of `shared`, adapted to this call."""
        return derived

    def derived(self, body: Function, kind: Derivation) -> Call:
        return Call(body)

    def signature(self, active: Mask, wanted: Mask) -> tuple[Mask, Mask]:
        """The operands and outputs that the JVP gives tangents. A subclass may add to them."""
        return active, wanted

    def transposed_signature(self, given: Mask, summed: Mask) -> tuple[Mask, Mask]:
        """The outputs whose cotangents the transpose takes, and the inputs that it adds to."""
        return given, summed

    def recomputes(self, node: Node) -> bool:
        """Whether derivatives compute this node of the body again."""
        return False

    def narrowed(self, wanted: Mask) -> tuple[Op, Sequence[int] | None, Mask]:
        op, taken = self.shared._narrowed(wanted)
        return self.like(op), taken, wanted

    @memoised
    def _narrowed(self, wanted: Mask) -> tuple[Call, list[int]]:
        body = pruned(self.body.replace(inputs=(), outputs=compress(self.body.outputs, wanted)))
        positions = {slot: k for k, slot in enumerate(self.body.arguments)}
        return self.derived(body, "pruned"), [positions[slot] for slot in body.captured]


def outlined(
    function: Function, nodes: Sequence[Node], outputs: Iterable[int] | None = None
) -> Node:
    """Some nodes of `function` as one call, which gives `outputs`, or else all their values."""
    numbers: dict[int, int] = {}
    inputs, computed, wiring = [], [], []
    for _, read, written, _ in nodes:
        for slot in read:
            if slot not in numbers:
                numbers[slot] = len(numbers)
                inputs.append(slot)
            wiring.append(numbers[slot])
        for slot in written:
            numbers[slot] = len(numbers)
            computed.append(slot)
            wiring.append(-1)
    ops, _, _, origins = zip(*nodes)
    specs, results = function.specs, tuple(computed if outputs is None else outputs)
    given = None if outputs is None else tuple([numbers[slot] for slot in results])
    # The body keeps these alive. A key that did could reach its own call through a user's function.
    identities = *map(id, ops), *[id(specs[s]) for s in inputs]
    key = identities, tuple(wiring), given, function.has_complex
    call = _CALLS.get(key)
    if call is None:
        body = _renumbered(nodes, numbers, inputs, results, specs, function.has_complex)
        call = _CALLS[key] = Call(body)
        if len(ops) <= _SHORT_FUNCTION and all(op.is_light for op in ops):
            _RECENT.append(call)
    return Node(call, tuple(inputs), results, origins)


def _renumbered(
    nodes: Sequence[Node],
    numbers: dict[int, int],
    inputs: Sequence[int],
    outputs: Sequence[int],
    specs: Specs,
    has_complex: bool,
) -> Function:
    new = numbers.__getitem__
    body = [
        Node(op, tuple(map(new, read)), tuple(map(new, written)), position)
        for position, (op, read, written, _) in enumerate(nodes)
    ]
    ends = map(new, inputs), map(new, outputs)
    return Function(body, *ends, [specs[slot] for slot in numbers], len(numbers), {}, has_complex)


def rolled(
    function: Function, sites: Callable[[list[Any]], Any], cuts: Sequence[int] | None = None
) -> Function:
    """`function` with the iterations of its loops as calls of shared bodies.

    `sites` maps the origins of nodes to numbers for their places in the program. A call gives all
    the values that it computes. With `cuts`, no call spans those positions, and each gives only
    what is read after it.
    """
    nodes = list(function.nodes)
    if len(nodes) <= _SHORT_FUNCTION and cuts is None:  # It may have been recorded before.
        is_body = len(nodes) >= SHORTEST_BODY and not any(node.op.shares_work for node in nodes)
        return function.replace([outlined(function, nodes)] if is_body else nodes)
    pieces = [nodes[a:b] for a, b in _pieces(nodes, sites([n.origin for n in nodes]), cuts or ())]
    outlines = [tuple([node.op for node in piece]) for piece in pieces]
    counts, read, new = Counter(outlines), set(function.outputs), list[Node]()
    for piece, outline in zip(reversed(pieces), reversed(outlines)):
        if len(piece) < SHORTEST_BODY or counts[outline] < _FEWEST_TURNS:
            new += reversed(piece)
        elif cuts is None:
            new.append(outlined(function, piece))
        else:
            given = [slot for node in piece for slot in node.outputs if slot in read]
            new.append(outlined(function, piece, given))
        if cuts is not None:
            read.update([slot for node in piece for slot in node.inputs])
    return function.replace(new[::-1])


def _pieces(nodes: Sequence[Node], sites: Any, given: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Where the iterations start and stop.

    An operation that differs in each iteration, such as `source[n]`, is a piece by itself.
    """
    count, uses = len(nodes), Counter([node.op for node in nodes])
    rare = [k for k, node in enumerate(nodes) if uses[node.op] < _FEWEST_TURNS]
    fixed = {*rare, *(k + 1 for k in rare), *given, count}
    cuts = [0]
    finder, spans = TurnFinder(sites, np.ones(count + 1)), pairwise([0, *given, count])
    for cut in sorted(fixed.union(*[finder.cuts(*span) for span in spans]) - {0}):
        if cut in fixed or cut - cuts[-1] >= _USUAL:
            cuts.append(cut)
    return pairwise(cuts)


def mapped(function: Function, change: Callable[[Node, Specs], Op]) -> Function:
    """`function` with the operation that `change` gives at each node, also inside calls."""
    calls: dict[Op, Op] = {}

    def in_body(body: Function) -> Function:
        nodes = []
        for node in body.nodes:
            if isinstance(node.op, Call) and node.op not in calls:
                calls[node.op] = Call(in_body(node.op.body))
            nodes.append(node._replace(op=calls.get(node.op) or change(node, body.specs)))
        return body.replace(nodes)

    return in_body(function)


def flattened(function: Function) -> Function:
    """`function` with all calls inlined."""
    builder = Builder(function)

    def copy(body: Function, slots: dict[int, int], call: Node | None) -> None:
        for op, inputs, outputs, origin in body.nodes:
            origin = origin if call is None else origin_within(call.origin, origin)
            read = tuple([slots.get(slot, slot) for slot in inputs])
            if isinstance(op, Call):
                inner = dict(zip(op.body.arguments, read))
                inner.update({s: builder.constant(c).slot for s, c in op.body.constants.items()})
                copy(op.body, inner, Node(op, inputs, outputs, origin))
                slots.update(zip(outputs, map(inner.__getitem__, op.body.outputs)))
            else:
                slots.update({slot: builder.slot(body.specs[slot]) for slot in outputs})
                builder.nodes.append(Node(op, read, tuple([slots[s] for s in outputs]), origin))

    slots: dict[int, int] = {}
    copy(function, slots, None)
    outputs = [slots.get(slot, slot) for slot in function.outputs]
    return builder.finish(()).replace(inputs=function.inputs, outputs=outputs)
