"""Finds the long stretches of nodes that a recording repeats exactly, with array operations.

Each kind of stretch becomes one body, which is differentiated once. Its repeats take almost no
memory.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple, cast

import numpy as np

from tapekit.graph.columns import gathered
from tapekit.graph.graph import Graph
from tapekit.ir.calls import SHORTEST_BODY, Call, outlined, rolled
from tapekit.ir.function import Function, Node
from tapekit.ir.packed import Packed, packed
from tapekit.ir.types import Indices, Slots
from tapekit.sweeps.subgraph import RecordedNodes

_SHORTEST, _LONGEST = 384, 2**16
"""The lengths of a stretch, in nodes. It holds several iterations of a short loop."""
_SHORTEST_INTERRUPTED, _FEWEST = 24, 3


class Stretch(NamedTuple):
    start: int
    stop: int
    """Its span in the list of nodes."""
    inputs: Slots
    """What it reads from outside, in the order of first use."""
    form: Hashable
    """A key that is equal for stretches that differ only in their `inputs`."""


class Period(NamedTuple):
    """Nodes of the same kinds, `repeats` times in a row."""

    start: int
    length: int
    repeats: int


def periods(graph: Graph, numbers: Indices, marks: Indices | bool = False) -> Iterator[Period]:
    """The periods from left to right, each as short as can be. The `marks` have to repeat too."""
    tokens = 2 * _tokens(graph, numbers) + marks
    text, width, start, stride = tokens.tobytes(), tokens.itemsize, 0, _SHORTEST // 4
    while (room := (len(tokens) - start) // _FEWEST) >= _SHORTEST:
        window = tokens[start + _SHORTEST : start + min(room, _LONGEST) + 1]
        lengths = (window == tokens[start]).nonzero()[0] + _SHORTEST
        for k in 1, 7, _SHORTEST // 3, _SHORTEST - 1:
            lengths = lengths[tokens[start + k + lengths] == tokens[start + k]]
        for length in lengths.tolist():
            first, count = memoryview(text)[width * start : width * (start + length)], 1
            while text.startswith(first, width * (start + count * length)):
                count += 1
            if count >= _FEWEST:
                yield Period(start, length, count)
                start, stride = start + count * length, _SHORTEST // 4
                break
        else:
            start, stride = start + stride, min(2 * stride, 8 * _SHORTEST)


def _with_interrupted(graph: Graph, numbers: Indices) -> Iterator[Period]:
    """`periods`, and the stretches between nodes that differ in each iteration.

    The write in `traces[n] = u` is such a node.
    """
    tokens, done = _tokens(graph, numbers), 0
    _, which, counts = np.unique(tokens, return_inverse=True, return_counts=True)
    rare = (counts[which] < _FEWEST).nonzero()[0]
    for period in [*periods(graph, numbers), Period(len(numbers), 0, 0)]:
        own = rare[slice(*rare.searchsorted([done, period.start]))].tolist()
        for before, after in pairwise(own):
            if _SHORTEST_INTERRUPTED <= after - before - 1 <= _LONGEST:
                yield Period(before + 1, after - before - 1, 1)
        if period.repeats:
            yield period
        done = period.start + period.length * period.repeats


def equal_spans(graph: Graph, numbers: Indices, cuts: Sequence[int]) -> Iterator[Period]:
    """The periods that the spans between the `cuts` form."""
    tokens, start = _tokens(graph, numbers), cuts[0]
    spans = (tokens[a:b].tobytes() for a, b in pairwise([*cuts, len(numbers)]))
    for kinds, group in groupby(spans):
        length, count = len(kinds) // tokens.itemsize, len(list(group))
        if length >= SHORTEST_BODY:
            yield Period(start, length, count)
        start += length * count


def _tokens(graph: Graph, numbers: Indices) -> Indices:
    """The kind of each node. Each foreign node gets a token of its own."""
    tokens = gathered(graph.kinds.codes, numbers)
    if graph.foreign:
        is_foreign = np.isin(numbers, graph.foreign)
        tokens[is_foreign] = ~numbers[is_foreign]
    return tokens


def stretches(graph: Graph, numbers: Indices, period: Period) -> Iterator[Stretch]:
    start, length, count = period
    own, spec_of = numbers[start : start + count * length], graph.specs.__getitem__
    slots = graph.wiring.inputs.flat(own)[0].reshape(count, -1)
    written = gathered(graph.wiring.outputs.first, own)
    makers = np.minimum(written.searchsorted(slots), len(own) - 1)
    makers = np.where(written[makers] == slots, makers, -1) - length * np.arange(count)[:, None]
    kinds = _tokens(graph, own[:length]).tobytes()
    for at, row, inner in zip(range(start, len(numbers), length), slots, np.maximum(makers, -1)):
        uses = row[inner < 0].tolist()
        inputs = dict(zip(dict.fromkeys(uses), range(len(uses))))
        outer = (*map(inputs.__getitem__, uses),), (*map(spec_of, inputs),)
        yield Stretch(at, at + length, packed([*inputs]), (kinds, inner.tobytes(), outer))


def in_calls(
    function: Function, nodes: RecordedNodes, repeating: Iterable[Period] | None = None
) -> list[Node | list[Node]]:
    """Each stretch as a call that gives all its values, and lists of the nodes in between."""
    if repeating is None and len(nodes) < _FEWEST * _SHORTEST:
        return [list(nodes)]
    graph, numbers, forms = nodes.graph, np.asarray(nodes.numbers), dict[Hashable, int]()
    found = [
        stretch._replace(form=forms.setdefault(stretch.form, len(forms)))
        for period in (_with_interrupted(graph, numbers) if repeating is None else repeating)
        for stretch in stretches(graph, numbers, period)
    ]
    counts, shared = Counter(stretch.form for stretch in found), dict[bytes, "array[int]"]()

    def shifted(each: Indices) -> Slots:
        offsets = (each - each[0]).astype(np.intc).tobytes()
        return cast(Slots, Packed(shared.setdefault(offsets, array("i", offsets)), int(each[0])))

    calls, parts, done = dict[Hashable, Call](), list[Node | list[Node]](), 0
    for start, stop, inputs, form in found:
        if counts[form] > 1:
            own = numbers[start:stop]
            if form not in calls:
                calls[form] = _call(function, list(nodes.at(own.tolist())), graph, own)
            if done < start:
                parts.append(list(nodes.at(numbers[done:start].tolist())))
            outputs, done = shifted(gathered(graph.wiring.outputs.first, own)), stop
            parts.append(Node(calls[form], inputs, outputs, shifted(own)))
    return [*parts, list(nodes.at(numbers[done:].tolist()))]


def _call(function: Function, nodes: list[Node], graph: Graph, numbers: Indices) -> Call:
    call = cast(Call, outlined(function, nodes).op)
    if len(nodes) < _SHORTEST:
        return call
    return Call(rolled(call.body, lambda positions: graph.sites(numbers[positions])))


def rolled_recording(function: Function, graph: Graph) -> Function:
    """`rolled`, for nodes that come from `graph`."""
    own, nodes = function.nodes, list[Node]()
    parts = in_calls(function, own) if isinstance(own, RecordedNodes) else [list(own)]
    for part in parts:
        if isinstance(part, Node):
            nodes.append(part)
        elif len(parts) > 1 and len(part) < _SHORTEST:
            nodes += part
        else:
            nodes += rolled(function.replace(part), graph.sites).nodes
    return function.replace(nodes)
