"""SciPy's matrix classes, as constructors that also take taped entries."""

from __future__ import annotations

from abc import ABCMeta
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from tapekit.arrays.array import is_taped
from tapekit.arrays.functions.support import fixed
from tapekit.arrays.lifting import array, lift
from tapekit.arrays.sparse import SparseMatrix, matrix_of
from tapekit.arrays.sparse.deferred import is_listed_by, reading_of
from tapekit.arrays.sparse.layout import Layout, constant, nonzeros
from tapekit.arrays.sparse.operands import is_sparse, part_of
from tapekit.arrays.sparse.rearranging import Kind, moved
from tapekit.arrays.sparse.storage import LISTED, Storage, Triplets
from tapekit.errors import InputError
from tapekit.scipy._plain import call_scipy, needs_taped_matrix
from tapekit.scipy.sparse._buffers import as_sparse_buffer


class _StandIn(ABCMeta):
    """Calling such a class gives a SciPy matrix or a taped one, and both count as instances."""

    kind: Kind

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if "kind" not in vars(cls):
            return super().__call__(*args, **kwargs)  # A user's subclass.
        if needs_taped_matrix(*args, *kwargs.values()):
            return _taped(cls.kind, *args, **kwargs)
        own = getattr(sparse, cls.kind.name)
        return call_scipy(
            lambda *args, **kwargs: as_sparse_buffer(own(*args, **kwargs)), args, kwargs
        )

    def __instancecheck__(cls, instance: Any) -> bool:
        if "kind" not in vars(cls):
            return super().__instancecheck__(instance)
        if issubclass(type(instance), SparseMatrix):
            return bool(instance._kind.name == cls.kind.name)
        return isinstance(instance, getattr(sparse, cls.kind.name))


def stand_in(format: str, is_array: bool) -> type:
    kind = Kind(format, is_array)
    original = getattr(sparse, kind.name)
    namespace = {"kind": kind, "__doc__": original.__doc__, "__module__": __package__}
    return _StandIn(kind.name, (original,), namespace)


def _taped(
    kind: Kind,
    arg1: Any,
    shape: Any = None,
    dtype: Any = None,
    copy: bool = False,
    blocksize: Any = None,
) -> Any:
    if isinstance(arg1, tuple):
        matrix = _rebuilt(kind, arg1, shape, copy)
        matrix = _from_arrays(kind, arg1, shape, copy) if matrix is None else matrix
    elif isinstance(arg1, SparseMatrix):
        same = arg1._converted(kind.format, copy, blocksize)
        kind = kind._replace(ndim=same.ndim)
        if same is arg1:
            matrix = arg1._sharing(kind, arg1._is_transposed)
        else:
            matrix = SparseMatrix(same._storage, kind, same._is_transposed)
    else:
        source = arg1 if is_sparse(arg1) else lift(arg1)
        entries = part_of(source).entries
        kind = kind._replace(ndim=1 if kind.is_array and source.ndim == 1 else 2)
        options = {} if blocksize is None else {"blocksize": tuple(blocksize)}
        if is_sparse(source):
            layout = Layout(partial(getattr(sparse, kind.name), **options), constant(source))
        else:
            layout = nonzeros(entries, kind, **options)
        matrix = matrix_of(entries, kind, layout)
    if shape is not None and tuple(shape) != matrix.shape:
        raise InputError(f"inconsistent shapes: {tuple(shape)} and {matrix.shape}")
    return matrix if dtype is None else matrix.astype(dtype, copy=False)


def _rebuilt(kind: Kind, arrays: Any, shape: Any, copy: bool) -> Any:
    """For `csr_array((A.data, A.indices, A.indptr), shape)` and the like, with deferred arrays: a
    matrix that shares the entries of `A`, without settling them. Otherwise None."""
    data, *rest = arrays
    is_triplets = len(rest) == 1 and isinstance(rest[0], tuple | list)
    readings = [reading_of(indices) for indices in (rest[0] if is_triplets else rest)]
    if len(readings) != 2 or readings[0] is None or readings[1] is None or shape is None:
        return None
    first, second = readings[0], readings[1]
    format, axis = "coo" if is_triplets else kind.format, first.axis
    names = [("row", "col"), ("col", "row")] if is_triplets else [("indices", "indptr")]
    if (
        (first.name, second.name) not in names
        or second.position is not None
        or format not in LISTED
    ):
        return None
    if not (
        is_listed_by(data, first.layout) and second.layout is first.layout and second.axis != axis
    ):
        return None
    source = SparseMatrix(
        data._origin, kind._replace(format=format), (axis == 1) != (format == "csr")
    )
    return source.asformat(kind.format, copy) if tuple(shape) == source.shape else None


def _from_arrays(kind: Kind, arrays: Any, shape: Any, copy: bool) -> Any:
    original = getattr(sparse, kind.name)
    data, *rest = arrays
    data = lift(data)
    is_triplets = len(rest) == 1 and kind.format != "dia"
    indices: Any = (tuple(map(_whole, rest[0])),) if is_triplets else tuple(map(_whole, rest))
    if not is_taped(data):
        return call_scipy(original, ((data, *indices), shape), {})
    shape = None if shape is None else tuple(shape)
    is_shared = kind.format == "coo" or (kind.format in ("csr", "csc") and not is_triplets)
    if not is_shared or (is_triplets and len(indices[0]) != 2):
        # The compressed classes would sum repeated entries, and so their numbers.
        build = sparse.coo_array if is_triplets else original
        entries, found = moved(
            "sparse", (kind, indices, shape), lambda d: build((d, *indices), shape), data
        )
        indices, size = deepcopy(indices), data.shape
        layout = Layout(lambda: original((np.ones(size), *indices), shape))
        layout = layout.canonical() if is_triplets and kind.format != "coo" else layout
        matrix = matrix_of(entries, kind._replace(ndim=found.ndim), layout)
        if not (copy or (is_triplets and kind.format != "coo")):
            matrix._storage.shares_with(data)
        return matrix
    try:
        checked = original((np.arange(data.size).reshape(data.shape), *indices), shape)
        if not is_triplets:
            checked.check_format()
    except ValueError as error:
        raise InputError(f"{kind.name}: {error}") from None
    found = checked.tocoo()
    data = array(data) if copy or data.dtype.kind not in "fc" else data
    data = data if found.nnz == data.size else data[: found.nnz]
    storage = Storage.of_triplets(
        Triplets(found.shape, found.row, found.col, data), constant(checked)
    )
    return SparseMatrix(storage, kind)


def _whole(indices: Any) -> Any:
    """Programs often collect indices in arrays of floats."""
    plain = fixed(indices)
    if plain.dtype.kind in "iu":
        return plain
    if plain.dtype.kind == "c" or not (plain % 1 == 0).all():
        raise InputError("The indices of a sparse matrix must be whole numbers.")
    return plain.astype(np.intp)
