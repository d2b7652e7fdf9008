"""Sparse Jacobians: a tangent sweep whose tangents are CSR arrays.

An entry that is zero only at this point stays stored, though SciPy's sums and products drop it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate
from math import prod
from operator import add, matmul
from typing import Protocol

import numpy as np
from scipy import sparse

from tapekit.errors import fits_in_memory, require_memory
from tapekit.graph.graph import Spec
from tapekit.ops.base import Matrix, Op, Value, Values
from tapekit.ops.complex_parts import ComplexPart
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.ownership import take
from tapekit.ops.sparse_pattern import Pattern, split
from tapekit.sweeps.foreign_values import shape_of
from tapekit.sweeps.jacobians.colouring import Colouring
from tapekit.sweeps.jacobians.dense import batch_width, column_blocks, pushed, require_room
from tapekit.sweeps.plan import Plan, State
from tapekit.sweeps.runner import Runner
from tapekit.sweeps.store import Store
from tapekit.sweeps.sweep import Steps, Sweep, as_type

_BYTES_AN_ENTRY = 40
"""In a tangent and in the temporary arrays of one step."""


class Shortcut(Protocol):
    """Gives the derivatives of a node's output by slots further back than its operands."""

    inputs: tuple[int, ...]

    def jacobians(self, store: Store) -> list[Matrix]: ...


def run(runner: Runner, shortcuts: Mapping[int, Shortcut] | None = None) -> Matrix:
    """One CSR array, laid out as a dense one is. `shortcuts` go by node."""
    plan, graph = runner.plan, runner.plan.graph
    heights = [prod(shape_of(graph, slot)) for slot in plan.outputs]
    if plan.foreign or None in map(graph.specs.__getitem__, plan.inputs + plan.outputs):
        blocks = [
            sparse.csr_array((sum(heights), 0)),
            *map(sparse.csr_array, column_blocks(runner)),
        ]
        return sparse.hstack(blocks, format="csr")
    sizes = [graph.spec(slot).size for slot in plan.inputs]
    width, state = sum(sizes), plan.new_state()
    for slot, size, offset in zip(plan.inputs, sizes, accumulate(sizes, initial=0)):
        entries = np.ones(size), np.arange(offset, offset + size), np.arange(size + 1)
        state[slot] = sparse.csr_array(entries, shape=(size, width))
    steps = plan.steps(("sparse", *(shortcuts or ())), lambda: _steps(plan, shortcuts or {}))
    runner.forward("Jacobian", steps, state)
    rows = [
        sparse.csr_array((height, width)) if state[slot] is None else state[slot]
        for slot, height in zip(plan.outputs, heights)
    ]
    whole = sparse.vstack(rows, format="csr").copy()
    whole.sum_duplicates()
    if np.isnan(whole.data).any():
        _mend_nan(runner, whole)
    return whole


def _mend_nan(runner: Runner, whole: Matrix) -> None:
    """Take the entries that are NaN from dense tangents, which leave out what cannot matter."""
    pattern, spoilt = split(whole)[0], np.isnan(whole.data)
    columns = np.zeros(whole.shape[1], bool)
    columns[whole.indices[spoilt]] = True
    # A row with a true NaN is past mending, and a long one would take a colour for each entry.
    rows = ~np.isnan(pushed(runner, columns[None].astype(float))[0])
    rows &= np.bincount(pattern.rows[spoilt], minlength=len(rows)) > 0
    chosen = rows[pattern.rows] & columns[whole.indices]
    if chosen.any():
        indptr = np.concatenate([[0], np.cumsum(chosen)])[whole.indptr]
        colouring = Colouring(Pattern(whole.shape, indptr, whole.indices[chosen]), skip_empty=True)
        whole.data[chosen] = colouring.tangents(runner).take(colouring.positions)


def _steps(plan: Plan, shortcuts: Mapping[int, Shortcut]) -> Steps:
    graph, wiring = plan.graph, plan.graph.wiring
    last_reader: dict[int, int | None] = dict.fromkeys(plan.outputs)

    def step(sweep: Sweep, state: State, out: int, ins: tuple[int, ...]) -> None:
        node, values = wiring.producer[out], sweep.values
        ts, specs = [state[slot] for slot in ins], [graph.spec(slot) for slot in (*ins, out)]
        if any(t is not None for t in ts):
            if node in shortcuts:
                t = _chained(shortcuts[node].jacobians(sweep.store), ts)
            else:
                t = _push(graph.op(node), ts, values[out], [values[slot] for slot in ins], specs)
            state[out] = _with_data(t, as_type(t.data, specs[-1].dtype.kind == "c"))
        for slot in ins:
            if last_reader[slot] == node:
                state[slot] = None

    steps = []
    for node in reversed(plan.nodes):
        if not shortcuts or wiring.outputs[node][0] in last_reader:
            ins = shortcuts[node].inputs if node in shortcuts else wiring.inputs[node]
            steps.append((step, wiring.outputs[node][0], ins))
            for slot in ins:
                last_reader.setdefault(slot, node)
    return steps[::-1]


def _chained(locals_: Sequence[Matrix], ts: Values) -> Matrix:
    terms = (_product(local, t, False) for local, t in zip(locals_, ts) if t is not None)
    return reduce(partial(_keeping_zeros, add), terms)


def _push(op: Op, ts: Values, y: Value, xs: Values, specs: Sequence[Spec]) -> Matrix:
    if isinstance(op, ComplexPart):
        return _with_data(ts[0], op.forward(ts[0].data))
    selects = not isinstance(op, Elementwise) or op.rule.selects
    result = None
    for position, t in enumerate(ts):
        if t is not None:
            local = op.jacobian(position, y, xs)
            if local is None:
                return _push_densely(op, ts, y, xs, specs)
            term = _product(local, t, selects and not op.is_curved((True,) * len(ts)))
            result = term if result is None else _keeping_zeros(add, result, term)
    return result


def _with_data(matrix: Matrix, data: Value) -> Matrix:
    entries = np.ascontiguousarray(data), matrix.indices, matrix.indptr
    return sparse.csr_array(entries, shape=matrix.shape)


def _product(local: Matrix, t: Matrix, zeros_select: bool) -> Matrix:
    """`local @ t`. With `zeros_select`, a zero in `local` leaves out even a NaN in `t`."""
    if _is_identity(t):
        return local
    _refuse_fill_in(local, t)
    counts = np.diff(local.indptr)
    if counts.size and counts.max() > 1:
        return _keeping_zeros(matmul, local, t)
    # Each row is a multiple of one row of t, or empty.
    rows = t[local.indices]
    lengths = np.diff(rows.indptr)
    weights = np.repeat(local.data, lengths)
    data = np.where(weights == 0, 0, weights * rows.data) if zeros_select else weights * rows.data
    entries = data, rows.indices, rows.indptr[local.indptr]
    return sparse.csr_array(entries, shape=(local.shape[0], t.shape[1]))


def _is_identity(t: Matrix) -> bool:
    """As the tangent of a sole input is."""
    if not t.shape[0] == t.shape[1] == t.nnz:
        return False
    places = np.arange(t.nnz)
    return bool(((t.indices == places) & (t.indptr[:-1] == places) & (t.data == 1)).all())


def _refuse_fill_in(local: Matrix, t: Matrix) -> None:
    """Refuse a product that fills in, as a sum over all entries does where it is used in each."""
    lengths = np.diff(t.indptr).astype(np.int64)
    if fits_in_memory(local.nnz * int(lengths.max(initial=0)) * _BYTES_AN_ENTRY):
        return
    # A row of the product is as long as the longest row that it draws on, at least.
    starts = local.indptr[:-1][np.diff(local.indptr) > 0]
    entries = int(np.maximum.reduceat(lengths[local.indices], starts).sum())
    require_memory(
        entries * _BYTES_AN_ENTRY,
        f"This Jacobian fills in, to at least {entries:,} entries. That",
        "Use its products with vectors. In a residual, make a value that depends on all unknowns "
        "an unknown itself, with an equation of its own.",
    )


def _keeping_zeros(operation: Callable[[Matrix, Matrix], Matrix], a: Matrix, b: Matrix) -> Matrix:
    result = operation(a, b)
    pattern = operation(_with_data(a, np.ones(a.nnz, bool)), _with_data(b, np.ones(b.nnz, bool)))
    if pattern.nnz == result.nnz:
        return result
    pattern.sort_indices()
    data = np.zeros(pattern.nnz, result.dtype)
    data[np.searchsorted(_flat_positions(pattern), _flat_positions(result))] = result.data
    return _with_data(pattern, data)


def _flat_positions(matrix: Matrix) -> Value:
    starts = np.arange(matrix.shape[0], dtype=np.int64) * matrix.shape[1]
    return np.repeat(starts, np.diff(matrix.indptr)) + matrix.indices


def _push_densely(op: Op, ts: Values, y: Value, xs: Values, specs: Sequence[Spec]) -> Matrix:
    """Every entry of the output depends on each input entry that reaches an operand."""
    present = [t for t in ts if t is not None]
    used = np.unique(np.concatenate([t.indices for t in present]))
    size = specs[-1].size
    require_room(size, 2 * used.size)
    data = np.zeros((size, used.size), specs[-1].dtype)
    width = batch_width(max(spec.size for spec in specs))
    for start in range(0, used.size, width):
        chosen = used[start : start + width]
        batches = [
            None if t is None else t[:, chosen].T.toarray().reshape(chosen.size, *spec.shape)
            for t, spec in zip(ts, specs)
        ]
        if op.in_place and batches[0] is not None:
            batches[0] = take(batches, 0)
        if (batch := op.push(batches, y, xs)) is not None:
            batch = as_type(batch, data.dtype.kind == "c")
            data[:, start : start + width] = batch.reshape(chosen.size, size).T
    entries = data.ravel(), np.tile(used, size), np.arange(size + 1) * used.size
    return sparse.csr_array(entries, shape=(size, present[0].shape[1]))
