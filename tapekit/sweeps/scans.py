"""The nodes of a recorded scan: one runs it, and one for each output carries the derivatives."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import compress
from math import inf
from typing import Any, NamedTuple, cast
from weakref import ref

import numpy as np

from tapekit.ad.batches import largest_size
from tapekit.ad.scans import linearised, scan_rule
from tapekit.ad.variants import Change, OfScan, nodes_in, varied, watching
from tapekit.backends.interpreter import executable
from tapekit.backends.looping import Body, looping
from tapekit.ir.builder import Builder, Tangents, Var
from tapekit.ir.function import Function, Node, memoised
from tapekit.ir.op import Op
from tapekit.ir.scan import Bound, Scan
from tapekit.ir.types import SCALAR, Mask, Slots, Value, Values
from tapekit.ops.base import Discrete
from tapekit.ops.discrete import Guard
from tapekit.sweeps.closure import Closure
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import function_of

_SMALL = 2**16
"""Under a schedule, a block of iterations may always save this many bytes."""
_ONE_PATH = (
    "The step of a scan is recorded once, so every turn has to take the same path. Choose with "
    "np.where, and not with `if`. Index arrays of tapekit.numpy, and in one go: "
    "np.asarray(table)[i], u[i + np.arange(3)], u[i, j] = x. Or write a Python loop."
)


class Form(NamedTuple):
    """As in `Scan`."""

    fixed: int
    carries: int
    length: int
    reverse: bool


class Run:
    """A scan at a point: its outputs, and what it has saved for its derivatives, by position."""

    shape, dtype = (1,), np.dtype(object)

    def __init__(self, scan: Scan, values: dict[int, Value]) -> None:
        self.scan, self.values = scan, values

    @property
    def nbytes(self) -> int:
        return _bytes(list(self.values.values()))


def _bytes(value: Value) -> int:
    return sum(map(_bytes, value)) if type(value) is list else getattr(value, "nbytes", 0)


def _outputs(scan: Scan, positions: Iterable[int], operands: Values) -> dict[int, Value]:
    """Run `scan`, and return at least the outputs at these positions."""
    places = range(len(scan.specs))
    op, taken, given = scan.narrowed(tuple(map(set(positions).__contains__, places)))
    return dict(zip(compress(places, given), _looping(op)([operands[k] for k in taken])))


@memoised
def _looping(scan: Scan) -> Body:
    return looping(scan, executable)


class Loop(Discrete):
    """The node that runs a scan, within the memory bound of `store`. Its value is a `Run`.

    `step` takes a placeholder, the carries, the rows, and then the fixed operands. `active` says
    which operands are taped.
    """

    name = "scan"
    guesses = range(sys.maxsize)  # A `Result` reads the operands too.
    has_own_steps = True

    def __init__(self, step: Closure, form: Form, active: Mask, store: Store) -> None:
        self.step, self.form, self.active, self._store = step, form, active, ref(store)
        self.inner = step.graph
        self.repeatable = all(node.op.repeatable for node in step.nodes)

    @property
    def checkpointing(self) -> Any:
        store = self._store()
        return store and store.checkpointing

    def apply(self, *xs: Value) -> Value:
        scan, stored = self.saving(self.checkpointing)
        return Run(scan, _outputs(scan, stored, xs))

    @cached_property
    def inputs(self) -> Slots:
        """The step's inputs, in the order of the operands."""
        inputs, end = self.step.inputs, len(self.step.inputs) - self.form.fixed
        return inputs[end:] + inputs[1:end]

    @cached_property
    def checked(self) -> Slots:
        """The step's guards, and the values whose errors it would catch."""
        return *self.step.guards, *sorted(self.inner.wiring.written_by(self.inner.tried))

    @cached_property
    def flat(self) -> Function:
        """The step, with its constants and with guards that always run."""
        step, builder = self.step, Builder(self.step)
        builder.constants.update({slot: step.store.values[slot] for slot in step.captured})
        for node in function_of(step.graph, range(len(step.graph.ops))).nodes:
            op = Guard(node.op.use, _ONE_PATH) if type(node.op) is Guard else node.op
            builder.nodes.append(node._replace(op=op))
        return builder.finish(()).replace(inputs=self.inputs, outputs=step.outputs)

    def of(self, body: Function, bound: Bound | None) -> Scan:
        """The scan of `body`, which is some form of the step. Its guards are kept from pruning."""
        builder = Builder(body)
        builder.nodes += body.nodes
        if guards := [Var(builder, slot) for slot in self.checked if slot in body.computed]:
            builder.add(_CHECKED, SCALAR, guards)
        body = builder.finish_as(body)
        return Scan(body, *self.form, (False,) * len(body.outputs), bound, inner=self.inner)

    @memoised
    def scan(self, checkpointing: Any) -> Scan:
        flat, builder, runs = self.flat, Builder(self.flat), Runs(self.flat.nodes)
        for node in flat.nodes:
            if isinstance(node.op, Loop):
                builder.nodes.append(runs.replaced(node, node.op.scan(checkpointing), builder))
            elif not runs.has(node):
                builder.nodes.append(node)
        body = builder.finish_as(flat)
        return self.of(body, self.bound(checkpointing))

    def bound(self, checkpointing: Any) -> Bound | None:
        """The memory bound, or None if saving every iteration takes no more room than snapshots."""
        if checkpointing is None:
            return None
        scan, stored = self.saving(None)
        state = sum(spec.size * spec.dtype.itemsize for spec in scan.specs[: scan.carries])
        saved = [scan.specs[k] for k in stored if scan.saved[k]]
        size = sum(inf if x.dtype.hasobject else x.size * x.dtype.itemsize for x in saved)
        # A Hessian holds snapshots with tangents beside those of the gradient.
        most: int | None = checkpointing.inner_snapshots(2 * state)
        if most is None:
            return None
        room = max(most * max(state, 1), 0 if checkpointing.budget else _SMALL)
        turns = int(scan.length * room / max(size, 1))
        return None if 4 * turns >= scan.length else Bound(most, max(1, turns))

    @memoised
    def saving(self, checkpointing: Any) -> tuple[Scan, Slots]:
        """The scan that also gives all values that its rules name, and the positions to store.

        Those are the outputs, and what a first derivative reads.
        """
        scan = self.scan(checkpointing)
        count, first = len(scan.specs), 2 * len(self.active)
        rule = scan_rule(scan, self.active, (True,) * count)
        taken = rule.linear.narrowed((True,) * len(rule.linear.specs))[1]
        read = {rule.sources[k] - first for k in taken if rule.sources[k] >= first}
        return rule.primal, tuple(sorted(read.union(range(count))))

    @cached_property
    def varying(self) -> Mask:
        """The operands that have tangents in some iteration."""
        scan = self.scan(None)
        return scan_rule(scan, self.active, (True,) * len(scan.specs)).active

    @cached_property
    def sizes(self) -> tuple[int, int]:
        """The `inner_sizes` of its results."""
        scan, stored = self.saving(None)
        return largest_size(self.flat), sum(scan.specs[k].size for k in stored)

    @memoised
    def varied(self, scan: Scan, change: Change) -> Scan:
        return varied(scan, change)


class _Checked(Discrete):
    name, has_effect = "guard", True

    def apply(self, *xs: Value) -> Value:
        return np.True_


_CHECKED = _Checked()


class Runs:
    """The recorded scans among some nodes. One `Scan` node can replace each with its results."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._results: dict[int, dict[int, int]] = {}
        for op, inputs, outputs, _ in nodes:
            if type(op) is Loop:
                self._results[outputs[0]] = {}
            elif type(op) is Result and inputs[0] in self._results:
                self._results[inputs[0]][op.position] = outputs[0]

    def has(self, node: Node) -> bool:
        slots = node.inputs if type(node.op) is Result else node.outputs
        return bool(slots) and slots[0] in self._results

    def results(self, node: Node) -> dict[int, int]:
        """The slots of a loop's outputs by position, as far as they are read."""
        return self._results[node.outputs[0]]

    def replaced(self, node: Node, scan: Scan, builder: Builder) -> Node:
        known = self.results(node)
        slots = [known[k] if k in known else builder.slot(x) for k, x in enumerate(scan.specs)]
        return node._replace(op=scan, outputs=tuple(slots))


class Result(OfScan):
    """One output of a `Run`, as a function of the scan's operands, which follow that."""

    name = "result"
    can_fail, shares_work = False, True

    def __init__(self, loop: Loop, position: int, changes: Sequence[Change] = ()) -> None:
        self.loop, self.position, self.changes = loop, position, changes
        self.splits = any(op.splits for op, _ in nodes_in(self.scan))

    @property
    def scan(self) -> Scan:  # type: ignore[override]
        return self.loop.scan(None)

    @property
    def inner_sizes(self) -> tuple[int, int]:  # type: ignore[override]
        return self.loop.sizes

    def apply(self, *xs: Value) -> Value:
        return xs[0].values[self.position]

    def reads(self, active: Mask) -> Iterable[int]:
        return range(len(active))

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        scan = base = self.loop.saving(self.loop.checkpointing)[0]
        count = len(xs) - len(self.changes)
        xs, lists = list(xs[:count]), xs[count:]
        for change, extras in zip(self.changes, lists):
            scan = self.loop.varied(scan, change)
            rows = list(map(scan.whole, scan.body.inputs[len(xs) - 1 :]))
            xs += y.builder.add_multiple(_Unpack(len(rows)), rows, [extras])
        ts = [*ts[:count], *[None] * (len(xs) - count)]
        wanted = tuple([not (scan.is_bounded and is_saved) for is_saved in scan.saved])
        return _tangents(base, scan, ts, xs, wanted)[self.position]

    def varied(self, change: Change) -> Op:
        return Result(self.loop, self.position, (*self.changes, change))

    def watched(self, chosen: Callable[[Op], bool], see: Callable[..., Any], xs: Values) -> Values:
        return seen_in(self.scan, chosen, see, xs[1:])


def seen_in(
    scan: Scan, chosen: Callable[[Op], bool], see: Callable[..., Any], operands: Values
) -> Values:
    """As in `OfScan.watched`."""
    watched = watching(scan, chosen, see)
    positions = range(len(scan.specs), len(watched.specs))
    found = _outputs(watched, positions, operands) if positions else {}
    return [np.array(found[k], object) for k in positions]


class _Unpack(Discrete):
    """The items of a list. If the list is None, so is each item."""

    name, is_multiple = "derivative", True

    def __init__(self, count: int) -> None:
        self.count = count

    def apply(self, *xs: Value) -> Value:
        return xs[0] or [None] * self.count


def _tangents(base: Scan, scan: Scan, ts: Tangents, xs: Sequence[Var], wanted: Mask) -> Tangents:
    """The tangents of all outputs of `scan`, which all results of one run share.

    The values come from the run `xs[0]`, if that is a run of `base`.
    """
    builder = xs[0].builder
    key = scan, wanted, xs[0].slot, *[t and t.slot for t in ts]
    if key not in builder.known:
        slots, at = tuple([x.slot for x in xs]), len(builder.nodes)
        node = Node(scan, slots[1:], tuple(map(builder.slot, scan.specs)), builder.origin)
        node, found = linearised(builder, node, ts[1:], wanted, False)
        builder.nodes.insert(at, node._replace(op=_Saved(base, cast(Scan, node.op)), inputs=slots))
        builder.known[key] = found or [None] * len(wanted)
    tangents: Tangents = builder.known[key]
    return tangents


class _Saved(Op):
    """The outputs of `scan`. The first come from a run of `base`, and missing ones are computed."""

    name, is_multiple, converts = "scan", True, True

    def __init__(self, base: Scan, scan: Scan, positions: Iterable[int] | None = None) -> None:
        self.base, self.scan = base, scan
        self.positions = list(range(len(scan.specs)) if positions is None else positions)

    def narrowed(self, wanted: Mask) -> tuple[Op, None, Mask]:
        return _Saved(self.base, self.scan, compress(self.positions, wanted)), None, wanted

    def apply(self, *xs: Value) -> Value:
        run, *operands = xs
        if run.scan is not self.base:  # Checkpointing has changed since.
            run = Run(self.base, {})
        count, values = len(self.base.specs), run.values
        if missing := [k for k in self.positions if k not in values and k < count]:
            values.update(_outputs(self.base, missing, operands) | values)
        if further := [k for k in self.positions if k >= count]:
            values = _outputs(self.scan, further, operands) | values
        return [values[k] for k in self.positions]

    def jvp(self, ts: Tangents, y: Any, xs: Sequence[Var]) -> Tangents:
        return _tangents(self.base, self.scan, ts, xs, (True,) * len(y))
