"""Runs a linear function on sparse matrices: a row for each entry, a column for each direction.

An entry that is zero only at this point stays stored, though SciPy's sums and products drop it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from math import prod
from operator import add, matmul
from typing import cast

import numpy as np
from scipy import sparse

from tapekit.ad.batches import batch_width, require_room
from tapekit.errors import fits_in_memory, require_memory
from tapekit.ir.calls import mapped
from tapekit.ir.function import Function, Node, memoised
from tapekit.ir.op import Op
from tapekit.ir.scan import Scan, Stacking, ZerosLike, restacked
from tapekit.ir.types import Spec, Specs, Value, Values, is_complex
from tapekit.ops.arithmetic import Add, Derived
from tapekit.ops.base import Matrix, numbered, replaced, sparse_map
from tapekit.ops.rules import ONE

_BYTES_AN_ENTRY = 40
"""For each stored entry of a tangent, with the temporary arrays of one step."""


@memoised
def sparsified(function: Function) -> Function:
    """`function` on CSR arrays in place of tangents."""
    return mapped(function, _on_matrices)


def _on_matrices(node: Node, specs: Specs) -> Op:
    if isinstance(node.op, Scan | ZerosLike):
        return restacked(node.op, _SparseStacking(), sparsified)
    return _Sparse(node, specs) if isinstance(node.op, Derived) else node.op


class _SparseStacking(Stacking):
    def rows(self, whole: Value, spec: Spec, length: int) -> Sequence[Value]:
        if not isinstance(whole, sparse.csr_array):
            return super().rows(whole, spec, length)
        return [whole[k * spec.size : (k + 1) * spec.size] for k in range(length)]

    def stacked(self, rows: Values, spec: Spec) -> Value:
        if not isinstance(rows[0], sparse.csr_array):
            return super().stacked(rows, spec)
        return sparse.vstack(rows, format="csr")

    def zeros(self, spec: Spec, like: Value, like_spec: Spec) -> Value:
        if not isinstance(like, sparse.csr_array):
            return super().zeros(spec, like, like_spec)
        return sparse.csr_array((spec.size, like.shape[1]), dtype=spec.dtype)


class _Sparse(Op):
    def __init__(self, node: Node, specs: Specs) -> None:
        self.op = op = cast(Derived, node.op)
        self.name, self.is_multiple = op.name, op.is_multiple
        self.inputs, self.outputs = (
            [cast(Spec, specs[slot]) for slot in slots] for slots in (node.inputs, node.outputs)
        )

    def apply(self, *xs: Value) -> Value:
        op = self.op
        ts = {k: x for k, x in enumerate(xs) if isinstance(x, sparse.csr_array)}
        if not ts:
            return self._run(xs)
        if op.passes_entries:
            return _with_data(xs[0], op.apply(xs[0].data, *xs[1:]))
        if isinstance(op, Add):
            other = _with_data(xs[1], -xs[1].data) if op.subtracts else xs[1]
            return _keeping_zeros(add, xs[0], other)
        results = [self._output(k, ts, xs) for k in range(len(self.outputs))]
        if any(result is None for result in results):
            results = self._densely(ts, xs)
        return results if self.is_multiple else results[0]

    def _run(self, xs: Values) -> Value:
        return self.op.apply(*([np.array(xs[0], order="C"), *xs[1:]] if self.op.in_place else xs))

    def _batched(self, batches: Mapping[int, Value], ts: Collection[int], xs: Values) -> Values:
        """The outputs for dense batches of tangents. A tangent without a batch is zero."""
        count, operands = len(next(iter(batches.values()))), list(xs)
        for k in ts:
            spec = self.inputs[k]
            operands[k] = batches[k] if k in batches else np.zeros((count, *spec.shape), spec.dtype)
            if self.op.ignores(k):
                operands[k] = None
        results = self._run(operands)
        return [
            r.reshape(count, spec.size)
            for r, spec in zip(results if self.is_multiple else [results], self.outputs)
        ]

    def _output(self, output: int, ts: Mapping[int, Matrix], xs: Values) -> Matrix | None:
        terms = []
        for position, t in ts.items():
            if not self.op.ignores(position):
                if (local := self._matrix(position, ts, xs, output)) is None:
                    return None
                terms.append(_product(local, t, self.op.selects))
        return reduce(partial(_keeping_zeros, add), terms)

    def _matrix(self, position: int, ts: Collection[int], xs: Values, output: int) -> Matrix | None:
        op, source, target = self.op, self.inputs[position], self.outputs[output]
        if op.is_entrywise:
            slopes = op.apply(*replaced(xs, position, ONE))
            rows, columns = numbered(target.shape), numbered(source.shape)
            return sparse_map(rows, columns, slopes, (target.size, source.size))
        matrix = op.matrix(position, xs, output)
        return self._blocks(position, ts, xs, output) if matrix is None else matrix

    def _blocks(self, position: int, ts: Collection[int], xs: Values, output: int) -> Matrix | None:
        """The block diagonal of an operation that treats each member of a stack by itself."""
        stack, source = self.op.stack or (), self.inputs[position]
        core, members = source.shape[len(stack) :], prod(stack)
        is_stacked = members > 1 and source.size > 0 and source.shape[: len(stack)] == stack
        # No complex matrix stands for a map that conjugates.
        if not is_stacked or any(map(is_complex, [*self.inputs, *self.outputs])):
            return None
        units = np.eye(prod(core)).reshape(-1, *[1] * len(stack), *core)
        batch = np.broadcast_to(units, (len(units), *source.shape))
        blocks = self._batched({position: batch}, ts, xs)[output].reshape(len(units), members, -1)
        rows, columns = numbered(blocks.shape[1:]), numbered((members, len(units))).T[..., None]
        return sparse_map(rows, columns, blocks, (rows.size, columns.size))

    def _densely(self, ts: Mapping[int, Matrix], xs: Values) -> list[Matrix]:
        """The fallback: each entry of an output depends on each direction in any operand."""
        used = np.unique(np.concatenate([t.indices for t in ts.values()]))
        require_room(sum(spec.size for spec in self.outputs), 2 * used.size)
        kind = np.result_type(*[t.dtype for t in ts.values()], *[s.dtype for s in self.outputs])
        tables = [np.zeros((spec.size, used.size), kind) for spec in self.outputs]
        width = batch_width(max(spec.size for spec in (*self.inputs, *self.outputs)))
        for start in range(0, used.size, width):
            chosen = used[start : start + width]
            batches = {
                k: t[:, chosen].T.toarray().reshape(chosen.size, *self.inputs[k].shape)
                for k, t in ts.items()
            }
            for table, batch in zip(tables, self._batched(batches, ts, xs)):
                table[:, start : start + width] = batch.T
        columns = next(iter(ts.values())).shape[1]
        return [
            sparse.csr_array(
                (table.ravel(), np.tile(used, len(table)), np.arange(len(table) + 1) * used.size),
                shape=(len(table), columns),
            )
            for table in tables
        ]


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
    """Whether `t` is the identity matrix, as the tangent of a sole input is."""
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
