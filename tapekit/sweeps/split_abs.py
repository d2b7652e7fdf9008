"""Makes `abs` split its tie, as `maximum` does, on a path that has other kinks.

A gradient is linear in the slope of each kink, so it is exact for a smooth function if all of them
take the mean of their sides. A slope of 1 would leave `abs(x) - abs(-x)` with a slope at zero, and
the stable softplus, `maximum(x, 0) + log1p(exp(-abs(x)))`, with none.
"""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from tapekit.graph.columns import gathered
from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ir.op import Op
from tapekit.ops.elementwise import Elementwise, elementwise
from tapekit.ops.ufuncs import ONE_SIDED, SPLIT_ABS
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph

_REACH = 32
"""How many nodes before and after an `abs` count as its formula."""
_BOUNDS = {"greater_equal": 1, "less": 1, "less_equal": 0, "greater": 0}
"""The comparisons that count zero as positive, if the operand at this position is zero."""
_SIGNS = "copysign", "sign", "signbit"


def with_split_abs(
    store: Store, subgraph: Subgraph, is_one_block: bool = False, repeats: bool = False
) -> Subgraph:
    """Replace each `abs` on a new subgraph that has to split its tie. It changes the graph.

    If the subgraph `is_one_block`, the nodes around that stand for the path. If it `repeats`, as
    the step of a scan does, the kinks of the other iterations are on the path too.
    """
    graph, numbers = subgraph.graph, np.asarray(subgraph.selection)
    kinds = gathered(graph.kinds.codes, numbers)
    ops = {kind: op for kind in set(kinds.tolist()) if (op := graph.ops.table[kind])}
    sided = [k for k, op in ops.items() if isinstance(op, Elementwise) and op.name in SPLIT_ABS]
    if not sided:
        return subgraph
    found, others = numbers[np.isin(kinds, sided)].tolist(), list(ops.values())
    if is_one_block:
        others = list(filter(None, map(graph.ops.__getitem__, _formula(graph, found[0]))))
    is_one = not repeats and len({graph.wiring.inputs[node] for node in found}) == 1
    if not is_one or any(op.splits for op in others):
        first, last = _formula(graph, found[0]), _formula(graph, found[-1])
        tests = [n for n in range(first.start, last.stop) if _is_test(graph.ops[n])]
        for node in found:
            op = graph.ops[node]
            if isinstance(op, Elementwise) and not _follows_a_test(store, node, tests):
                graph.replace(node, elementwise(SPLIT_ABS[op.name], op.shapes))
    return subgraph


def _formula(graph: Graph, node: int) -> range:
    return range(max(node - _REACH, 0), min(node + _REACH, len(graph.ops)))


def _follows_a_test(store: Store, node: int, tests: list[int]) -> bool:
    """Whether an `abs` goes with a test of a sign, as in the stable sigmoid, and must not split.

    If a `maximum` is in the formula too, the `abs` goes with what its result meets first.
    """
    graph, wiring = store.graph, store.graph.wiring
    formula = _formula(graph, node)
    near = tests[bisect_left(tests, formula.start) : bisect_left(tests, formula.stop)]
    if not (tests := [n for n in near if _tests_a_sign(store, n, node)]):
        return False
    own, tested, split = set(wiring.outputs[node]), set[int](), set[int]()
    for n in formula:
        op, ins, outs = graph.ops[n], wiring.inputs[n], wiring.outputs[n]
        if n in tests:
            tested.update(outs)
        elif op and op.splits and op.name not in SPLIT_ABS:
            split.update(outs)
        for reached in own, tested, split:
            if not reached.isdisjoint(ins):
                reached.update(outs)
            if n <= node and not reached.isdisjoint(wiring.inputs[node]):
                reached.clear()  # What led to the operand is part of that.
        if not own.isdisjoint(outs) and (outs[0] in tested or outs[0] in split):
            return outs[0] not in split
    return bool(tested)


def _is_test(op: Op | None) -> bool:
    """Whether `op` tests a sign, as the lower bound of a `clip` does too."""
    return isinstance(op, Elementwise) and (
        op.name in _BOUNDS or op.name in _SIGNS or op.rule is ONE_SIDED["maximum", 1]
    )


def _tests_a_sign(store: Store, test: int, node: int) -> bool:
    """Whether `test` is like `x >= 0`, or like `a >= b` for the `abs(k * (a - b))` at `node`."""
    graph, wiring, name = store.graph, store.graph.wiring, store.graph.op(test).name
    if name in _SIGNS:
        return True
    bound = wiring.inputs[test][_BOUNDS.get(name, 1)]
    if graph.is_constant(bound) and not np.count_nonzero(store.values[bound]):
        return True
    makers = [node]
    for _ in range(2):
        makers += [n for m in makers for s in wiring.inputs[m] if (n := wiring.producer[s]) != LEAF]
    shifts = [n for n in makers if (op := graph.ops[n]) and op.name in ("add", "subtract")]
    return not wiring.read_by(shifts).isdisjoint(wiring.inputs[test])
