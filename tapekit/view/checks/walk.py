"""Goes along a functional's path, replays each block, and has its derivatives tested."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress

import numpy as np

from tapekit.ad.variants import OfScan, nodes_in
from tapekit.errors import TapeError
from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ir.op import Op
from tapekit.ops.custom import Custom
from tapekit.ops.dense_solve import DenseSolve
from tapekit.ops.dense_systems import Definite
from tapekit.ops.eigen import Eigenvalues, Eigenvectors
from tapekit.ops.factorisations import Cholesky
from tapekit.sweeps.point import Point
from tapekit.sweeps.progress import Progress
from tapekit.sweeps.replay import refresh
from tapekit.sweeps.store import ELSEWHERE, Store
from tapekit.sweeps.subgraph import Subgraph
from tapekit.view.checks import nonfinite, residuals, sandbox, scans, zero_gradients
from tapekit.view.checks.replays import Replays, vectors
from tapekit.view.checks.report import Finding, Findings, Report
from tapekit.view.checks.ties import Ties, nested_tie
from tapekit.view.checks.trial import UNCERTAIN, Trial, error_text
from tapekit.view.roles import helpers_of, unused_controls
from tapekit.view.spaces import OpaqueError, random_seeds
from tapekit.view.values.alarms import flawed_values
from tapekit.view.values.readings import Readings, last_values, replayed
from tapekit.view.words import position, readable, value_name

_OWN_TRIALS = 1000
"""About how many of tapekit's own blocks have their derivatives tested. Users' all do."""
_AT_A_TIE = (
    "Its two sides are equal, and the other choice changes the gradient by a relative {:.2g}. "
    "Start beside the tie, or use np.maximum and np.minimum, which split it."
)
_NESTED_TIES = (
    "Its tie feeds on another, and their mean slopes do not add up to the slope of the output, "
    "which is smooth here. Start beside the tie, or write the formula without nesting them."
)
_TIE_IN_A_SCAN = (
    "A comparison in this scan is at a tie, and the other choice may change the gradient. Start "
    "beside the tie, or check the model with a Python loop."
)


def check(
    store: Store,
    subgraph: Subgraph,
    ends: Collection[int],
    point: Callable[[], Point],
    progress: Progress,
) -> Report:
    """Test each block that a replay of the slots `ends` runs."""
    nested = None
    try:
        weights, here = random_seeds(store, subgraph.outputs, dual=True), point()
        gradient, failure = here.gradient(weights), None
        suspects = nonfinite.gradient_suspects(store, subgraph, here, weights, gradient)
        zeros = zero_gradients.explained(here, weights, gradient)
        with suppress(TapeError):  # It needs tangents, which the walk tests.
            nested = nested_tie(here)
    except Exception as error:
        suspects, zeros, failure = set(), {}, error
    nodes = replayed(store, ends)
    walk = _Walk(store, subgraph, sorted(nodes), suspects, has_gradient=failure is None)
    with sandbox.sandbox(store) as saved:
        walk.run(saved, progress)
    if walk.ties.found and failure is None and not walk.faults.found:
        walk.try_ties()
    if nested is not None:
        walk.faults.add(nested, "nested ties", _NESTED_TIES)
    if failure and not (walk.faults.found or isinstance(failure, OpaqueError)):
        raise failure  # No block fails by itself, and the sweep's own error says where it did.
    report = Report()
    report += walk.faults.in_order() + (walk.inside or residuals.while_recording(store))
    for node, flaw, _ in walk.origins:
        report += scans.origins_inside(store, node, flaw)
    report.blocks, report.tested = (
        _with_helpers(subgraph, ns) for ns in (subgraph.numbers, walk.tested)
    )
    for slot, why in (unused_controls(subgraph) | zeros).items():
        name = value_name(store.graph.variables[slot])
        label = subgraph.inputs.index(slot) if name is None else f"'{readable(name)}'"
        report.notes.append(f"the derivative by control {label} is zero: {why}.")
    report.notes += map(str, walk.doubts.in_order())
    if walk.replays.lacks_recording:
        report.notes.append(
            "the point has moved, so the replay of some blocks was compared only with the last "
            "replay. Call check() straight after recording to compare it with that."
        )
    return report


def check_values(store: Store, nodes: Collection[int]) -> Report:
    """Look for values that are not finite, on a tape without a functional."""
    readings, findings, report = Readings(store), Findings(store.graph), Report()
    ends = last_values(store, nodes)
    readings.read_values(nodes, ends, set(nodes))
    for origin in (origins := list(flawed_values(readings, ends, "the end of the tape"))):
        findings.add(*origin)
    report += findings.in_order() + residuals.while_recording(store)
    for node, flaw, _ in origins:
        report += scans.origins_inside(store, node, flaw)
    report.blocks = report.tested = len(nodes)
    report.notes = [*readings.notes, "only values were checked. A functional tests derivatives."]
    return report


def _with_helpers(subgraph: Subgraph, nodes: Collection[int]) -> int:
    """The count of these nodes with their factorisations, as the pictures count blocks."""
    helpers = {helper for node in nodes for helper in helpers_of(subgraph.graph, node)}
    inputs = subgraph.graph.wiring.inputs
    return len(nodes) + sum(not subgraph.active.isdisjoint(inputs[helper]) for helper in helpers)


def _is_users(graph: Graph, node: int) -> bool:
    return graph.ops[node] is None or isinstance(graph.ops[node], Custom)


def _needs_symmetry(op: Op) -> bool:
    """Whether the rules of `op` hold only along directions that keep its matrix Hermitian."""
    if isinstance(op, OfScan):
        return any(_needs_symmetry(inner) for inner, _ in nodes_in(op.scan))
    if isinstance(op, DenseSolve):
        return isinstance(op.system, Definite)
    return isinstance(op, Cholesky | Eigenvalues | Eigenvectors)


def _chosen(subgraph: Subgraph) -> set[int]:
    """The nodes to try: all the user's, and of tapekit's some from each line, spread evenly."""
    graph, chosen, lines = subgraph.graph, set(), defaultdict[Hashable, list[int]](list)
    for node in subgraph.numbers:
        if _is_users(graph, node):
            chosen.add(node)
        elif not _needs_symmetry(op := graph.op(node)):
            lines[op.name, position(graph.sources[node])].append(node)
    is_short = sum(map(len, lines.values())) <= _OWN_TRIALS
    for nodes in lines.values():
        count = len(nodes) if is_short else min(len(nodes), max(3, _OWN_TRIALS // len(lines)))
        chosen.update(nodes[round(i)] for i in np.linspace(0, len(nodes) - 1, count))
    return chosen


class _Walk:
    def __init__(
        self,
        store: Store,
        subgraph: Subgraph,
        nodes: list[int],
        suspects: set[int],
        has_gradient: bool,
    ) -> None:
        self.nodes, self.has_gradient = nodes, has_gradient
        self.store, self.graph, self.subgraph, self.suspects = (
            store,
            store.graph,
            subgraph,
            suspects,
        )
        self.faults, self.doubts = Findings(self.graph), Findings(self.graph)
        self.chosen = _chosen(subgraph)
        self.flaws: dict[int, str] = {}
        """By slot, for the values that are not finite."""
        self.last_flawed_adjoint: int | None = None
        self.tested: list[int] = []
        self.inside: list[Finding] = []
        """What is wrong inside the solves whose replay failed."""
        self.replays, self.ties = Replays(store), Ties(store, subgraph, nodes)

    def run(self, saved: sandbox.Saved, progress: Progress) -> None:
        wiring, nodes, ends = self.graph.wiring, self.nodes, self.subgraph.outputs
        last_reader = {
            slot: node
            for node in nodes
            for reader in (*helpers_of(self.graph, node), node)
            for slot in wiring.inputs[reader]
        }
        for slot in last_reader:
            if wiring.producer[slot] == LEAF or slot in self.store.held:
                self._note_flaw(slot)
        spent = defaultdict(list)
        for slot, node in last_reader.items():
            spent[node].append(slot)
        for node in progress("Checking blocks", nodes):
            if not self._visit(node):
                ends = wiring.inputs[node]
                break
            saved.restore(spent.pop(node, ()))
        self.origins = origins = list(nonfinite.origins(self.store, self.flaws, ends))
        for origin in origins:
            self.faults.add(*origin)
        if not origins and self.last_flawed_adjoint is not None:
            detail = "The value is finite, but the gradient is not: this block has no slope here."
            self.faults.add(self.last_flawed_adjoint, "NaN or infinity in the gradient", detail)

    def try_ties(self) -> None:
        why = "the run does not fit in memory without its checkpoints"
        if self.ties.fit_in_memory:
            refresh(self.store, self.subgraph.free)
            try:
                with sandbox.sandbox(self.store) as saved:
                    for node, change in sorted(self.ties.faults(saved).items()):
                        self.faults.add(node, "comparison at a tie", _AT_A_TIE.format(change))
                return
            except Exception as error:
                why = f"the model fails a small step away ({error_text(error)})"
        self.doubts.add(min(self.ties.found), UNCERTAIN, f"It is at a tie, and {why}.")

    def _visit(self, node: int) -> bool:
        """Replay and test one node. Returns whether the walk can go on."""
        store, outputs = self.store, self.graph.wiring.outputs[node]
        present = [s for s in outputs if store.values[s] is not None and not store.stale[s]]
        if present and self.graph.ops[node] and self.graph.spec(outputs[0]).dtype == object:
            return True  # There is no way to compare factorisations.
        before = sandbox.Saved(store, present)
        try:
            differs = self.replays.run(node, present, twice=_is_users(self.graph, node))
        except Exception as error:
            kind = "missing" if isinstance(error, NotImplementedError) else "failing"
            self.faults.add(node, f"{kind} replay", error_text(error))
            self.inside = self.inside or residuals.inside(error)
            before.restore()
            return len(present) == len(outputs)
        if differs is not None:
            detail = f"From the same inputs it gives another output: relative error {differs:.2g}."
            self.faults.add(node, "replay differs", detail)
        self.ties.note(node)
        if node in self.chosen and scans.has_tie(store, node):
            self.doubts.add(node, UNCERTAIN, _TIE_IN_A_SCAN)
        if node in self.chosen or node in self.suspects:
            self._try(node, is_repeatable=differs is None)
        before.restore()  # What follows is judged on what it was computed from.
        for slot in outputs:
            self._note_flaw(slot)
        return True

    def _try(self, node: int, is_repeatable: bool) -> None:
        try:
            trial = Trial(self.store, self.subgraph, node)
            if node in self.suspects and nonfinite.flaw_of(trial.vjp(np.ones_like(trial.y))):
                self.last_flawed_adjoint = node
            if node in self.chosen:
                for problem, detail in trial.problems(is_repeatable):
                    if problem.startswith("failing") and self._is_too_strict(node):
                        self.doubts.add(node, UNCERTAIN, detail)
                    elif problem != UNCERTAIN:
                        self.faults.add(node, problem, detail)
                    elif _is_users(self.graph, node):
                        self.doubts.add(node, problem, detail)
                self.tested.append(node)
        except OpaqueError as error:
            self.doubts.add(node, UNCERTAIN, f"Its derivatives are unknown, since {error}.")
        except Exception as error:
            self.faults.add(node, "failing sweep", error_text(error))

    def _is_too_strict(self, node: int) -> bool:
        """Whether a failure comes only from the random weights, since the real gradient worked."""
        return self.has_gradient and not _is_users(self.graph, node)

    def _note_flaw(self, slot: int) -> None:
        value = self.store.values[slot]
        if value is ELSEWHERE:
            value = vectors(self.store, [slot]).get(slot)
        if flaw := nonfinite.flaw_of(value):
            self.flaws[slot] = flaw
