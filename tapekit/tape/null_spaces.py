"""Refuses a result that depends on which solution a singular system was given.

Each value and derivative is computed twice, with different solutions, and has to come out the same.
The tolerance is how far the result moves under noise a little above rounding. No fixed one would
suit both a gradient at an optimum and one far from it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tapekit.errors import SolveError, locate
from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ir.op import Op
from tapekit.ir.types import Slots, Value, Values, is_continuous
from tapekit.ops.null_spaces import (
    ALIVE,
    FELT,
    FOREIGN,
    INCONSISTENT,
    NO_DERIVATIVE,
    VARIATION,
    Variation,
)
from tapekit.sweeps.nearby import FAILURES, Nearby, random_direction
from tapekit.sweeps.point import Point
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.replay import read
from tapekit.sweeps.slivers import margins
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph

if TYPE_CHECKING:
    from tapekit.tape.path import Path

_EQUAL, _EQUAL_BESIDE_OTHERS, _NUDGE = 1e-9, 1e-12, 1e-13
_NOISY_RUNS, _MARGIN = 4, 100
_LOOSEST, _FAINT = 1e-2, 1e-3

Nudge = Callable[[Value], Value]
Run = Callable[[Nudge | None, Nudge | None], Values]
"""Computes the results afresh. Its arguments add noise to the seeds, and to the point."""


def singular_nodes(graph: Graph) -> list[int]:
    """The nodes that solve with a singular matrix, themselves or in a recording that they run."""
    if not ALIVE:
        return []
    found = {op for op in set(graph.ops) if op is not None and _is_singular(op)}
    return [node for node, op in enumerate(graph.ops) if op in found] if found else []


def _is_singular(op: Op) -> bool:
    return op in ALIVE or (op.inner is not None and bool(singular_nodes(op.inner)))


def rounding_of(store: Store, slot: int) -> Value:
    """How far a value moves when all that it is computed from moves by a little over rounding."""
    graph, wiring = store.graph, store.graph.wiring
    nodes = wiring.upstream([slot])
    leaves = [
        s
        for s in wiring.read_by(nodes)
        if wiring.producer[s] == LEAF and graph.variables[s] and is_continuous(graph.specs[s])
    ]
    if not nodes or not all(graph.ops[node] for node in nodes):
        return 0.0
    nearby, last = Nearby(store, Subgraph(graph, leaves, [slot]), nodes), wiring.producer[slot]
    with suppress(*FAILURES):
        there, here = (
            next(np.array(value) for node, value in nearby.run(step) if node == last)
            for step in (_NUDGE, 0.0)
        )
        return np.abs(there - here)
    return 0.0


def agreed(
    run: Run, graph: Graph, node: int, is_derivative: bool, ends_as_usual: bool = False
) -> Values:
    """The results of `run`, if other solutions give the same. Otherwise an error names `node`.

    With `ends_as_usual`, the last call of `run` has the usual solutions.
    """

    def varied(variation: Variation | None, *nudges: Nudge | None) -> Values | None:
        token = VARIATION.set(variation)
        try:
            return [_kept(x) for x in run(*(nudges or (None, None)))]
        except FAILURES as error:
            if variation is None:
                raise
            if variation.shifts == 1 and _is_of_a_tolerance(error, graph):
                return varied(variation._replace(shifts=_FAINT))
            return None
        finally:
            VARIATION.reset(token)

    both = Variation(shifts=1, spreads=True)
    other = varied(both) if ends_as_usual else None
    results = cast(Values, varied(None))
    other = other if ends_as_usual else varied(both)
    allowed = [_EQUAL * size + _EQUAL_BESIDE_OTHERS * _largest(size) for size in _gaps(results)]
    quiet = cache(partial(varied, Variation()))
    for seed in range(1, _NOISY_RUNS + 2):
        if _is_within(results, other, allowed):
            return cast(Values, varied(None)) if ends_as_usual and seed > 1 else results
        if seed <= _NOISY_RUNS:
            # A point that moves needs new factors, so the first of these runs leaves it.
            nudge = partial(_nudged, np.random.default_rng(seed))
            noisy = varied(Variation(noise=seed), nudge, nudge if seed > 1 else None)
            if noisy and (base := quiet()):
                allowed = list(map(_widened, allowed, _gaps(base, noisy)))
    if is_derivative:
        error = SolveError(NO_DERIVATIVE)
    else:
        is_felt = not _is_within(results, varied(Variation(shifts=1)), allowed)
        error = SolveError(FELT if is_felt else INCONSISTENT)
    locate(error, graph.describe(node))
    raise error


def _is_of_a_tolerance(error: Exception, graph: Graph) -> bool:
    """Whether `error` says that a test such as `norm(step) < 1e-8` has flipped.

    With other solutions, a loop may take one more iteration and still converge to the same.
    """
    slot = getattr(guard := getattr(error, "guard", None), "slot", len(graph.specs))
    if slot >= len(graph.specs) or graph.variables[slot] is not guard:
        return False

    def is_tolerance(node: int) -> bool:
        sides = zip(graph.wiring.inputs[node], margins.recorded_sides(graph, node)[::-1])
        bounds = [bound for side, bound in sides if margins.is_size(graph, side)]
        return graph.label(node) == "allclose" or any(0 < bound <= _LOOSEST for bound in bounds)

    tests = margins.tests_of(graph, graph.wiring.producer[slot])[0]
    return bool(tests) and all(map(is_tolerance, tests))


def _widened(allowed: Value, gaps: Value) -> Value:
    """`allowed`, widened by the `gaps` of a noisy run. Every entry gets the largest gap."""
    return np.fmax(allowed, _MARGIN * gaps + _largest(gaps))


def _kept(result: Value) -> Value:
    """A copy of an array, since the next run may write where this one did."""
    return result.copy() if type(result) is np.ndarray else result


def _nudged(random: np.random.Generator, value: Value) -> Value:
    if not isinstance(value, np.ndarray | np.inexact | float):
        return value
    if np.result_type(value).kind not in "fc":
        return value
    return value + _NUDGE * random_direction(value, random)


def _largest(sizes: Value) -> Value:
    return np.max(sizes, initial=0, where=np.isfinite(sizes))


@np.errstate(all="ignore")
def _gaps(results: Values, others: Values | None = None) -> list[Value]:
    pairs = zip(results, others or [None] * len(results))
    return [np.abs(_entries(one) - _entries(other)) for one, other in pairs]


def _entries(result: Value) -> Value:
    if hasattr(result, "nnz"):  # A random sum stands for each row of a sparse matrix.
        return result @ np.random.default_rng(0).uniform(1, 2, result.shape[1])
    return np.float64(0) if result is None else 1.0 * result


def _is_within(results: Values, others: Values | None, allowed: Values) -> bool:
    if others is None:
        return False
    for result, gap, limit in zip(results, _gaps(results, others), allowed):
        if not np.all((gap <= limit) | ~np.isfinite(_entries(result))):
            return False
    return True


class _Plan:
    """What the audits of one path share."""

    def __init__(self, path: Path) -> None:
        graph, self.outputs = path.store.graph, path.outputs or ()
        self.nodes, self.passed_at = singular_nodes(graph), -1
        if self.nodes and path.outputs is not None:
            ends, free = path.outputs + path.guards(), path.inputs + path.frozen
            self.nodes = sorted(set(self.nodes).intersection(graph.wiring.upstream(ends, free)))
        elif self.nodes:  # Without stated outputs, all that nothing reads stands for them.
            subgraph = path.subgraph()
            unread = set(subgraph.active).difference(graph.wiring.read_by(subgraph.numbers))
            self.outputs = tuple(sorted(unread))


class Audit:
    """Replays and derivatives of a path that has singular solves."""

    def __init__(self, path: Path, plan: _Plan) -> None:
        self.path, self.plan, self.nodes, self.outputs = path, plan, plan.nodes, plan.outputs

    @staticmethod
    def of(path: Path) -> Audit | None:
        if not ALIVE or path.store.is_running:  # The enclosing sweep has an audit of its own.
            return None
        key = Audit, frozenset(path.inputs + path.frozen), path.outputs, path.within, path.end
        plan = path.store.planned(key, partial(_Plan, path), lasts=path.outputs is not None)
        return Audit(path, plan) if plan.nodes else None

    def replay(self, progress: Progress) -> None:
        path, store = self.path, self.path.store
        if not all(map(store.graph.specs.__getitem__, path.inputs + self.outputs)):
            error = SolveError(FOREIGN)
            locate(error, store.graph.describe(self.nodes[0]))
            raise error

        def run(_: Nudge | None, nudge: Nudge | None) -> Values:
            with self._afresh(nudge):
                path.replay_once(silent if VARIATION.get() else progress)
                with path.showing_outputs():
                    return [_kept(read(store, slot)) for slot in self.outputs]

        agreed(run, store.graph, self.nodes[0], False, ends_as_usual=True)
        self.plan.passed_at = store.moves

    def point(self, progress: Progress) -> Point:
        if self.plan.passed_at != self.path.store.moves:
            self.replay(progress)
        return cast(Point, _AuditedPoint(self, progress))

    def derivative(self, progress: Progress, method: str, *arguments: Any) -> Values:
        """The last of `arguments` may be the slots that are wanted."""
        path, is_tangent = self.path, method == "tangent" or arguments[0] is None
        ends, wanted = self.outputs if is_tangent else path.inputs, arguments[-1]
        results: Values = []

        def run(nudge_seeds: Nudge | None, nudge: Nudge | None) -> Values:
            nonlocal results
            is_varied = VARIATION.get() is not None
            with self._afresh(nudge):
                point = path.point_once(silent if is_varied else progress)
                found = getattr(point, method)(*[_seeds(x, nudge_seeds) for x in arguments])
                results = results if is_varied else list(map(_kept, found))
                # The values on the way may well depend on the solution that is taken.
                return [_kept(x) for x, slot in zip(found, wanted or ends) if slot in ends]

        agreed(run, path.store.graph, self.nodes[0], True)
        return results

    @contextmanager
    def _afresh(self, nudge: Nudge | None) -> Iterator[None]:
        """Lets a varied run compute all singular solves again, and drops its values afterwards."""
        if VARIATION.get() is None:
            yield
            return
        store, free = self.path.store, self.path.inputs + self.path.frozen
        leaves = tuple([s for s in free if nudge and store.graph.wiring.producer[s] == LEAF])
        point = [store.values[slot] for slot in leaves]
        try:
            self._set(leaves, list(map(nudge, point)) if nudge else [])
            yield
        finally:
            self._set(leaves, point)

    def _set(self, leaves: Slots, values: Values) -> None:
        store = self.path.store
        store.invalidate(self.nodes)
        if leaves:
            store.invalidate_all_after(leaves)
        for slot, value in zip(leaves, values):
            store.values[slot] = value


def _seeds(argument: Any, nudge: Nudge | None) -> Any:
    if nudge and isinstance(argument, Mapping):
        return {slot: nudge(seed) for slot, seed in argument.items()}
    return [_seeds(x, nudge) for x in argument] if type(argument) is list else argument


class _AuditedPoint:
    """A `Point` whose derivatives are audited."""

    def __init__(self, audit: Audit, progress: Progress) -> None:
        self.store, self.function = audit.path.store, audit.path.subgraph()
        self._usual = partial(audit.path.point_once, progress)
        self._audited = partial(audit.derivative, progress)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual(), name)

    def gradient(self, weights: Any, wanted: Slots | None = None) -> Values:
        return self._audited("gradient", weights, wanted)

    def tangent(self, directions: Any, columns: Any = None, wanted: Slots | None = None) -> Values:
        return self._audited("tangent", directions, columns, wanted)

    def hessian(
        self, weights: Any, directions: Any, seeds: Any, wanted: Slots | None = None
    ) -> Values:
        return self._audited("hessian", weights, directions, seeds, wanted)

    def derivative(
        self, weights: Any, directions: Sequence[Any], wanted: Slots | None = None
    ) -> Values:
        return self._audited("derivative", weights, list(directions), wanted)

    def sparse(self, weights: Any, directions: Any, wanted: Slots) -> Values:
        return self._audited("sparse", weights, directions, wanted)
