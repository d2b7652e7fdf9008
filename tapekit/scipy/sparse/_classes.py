"""SciPy's matrix classes, as constructors that also take taped entries."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any

import numpy as np
from scipy import sparse

from tapekit.arrays.array import is_taped
from tapekit.arrays.lifting import array, lift
from tapekit.arrays.sparse import SparseMatrix, matrix_of
from tapekit.arrays.sparse.indexing import plain_indices
from tapekit.arrays.sparse.moving import Kind, moved
from tapekit.arrays.sparse.operands import is_sparse, part_of
from tapekit.arrays.sparse.storage import Storage
from tapekit.errors import InputError
from tapekit.scipy._plain import call_scipy, is_recorded
from tapekit.scipy.sparse._buffers import as_buffer


class _StandIn(ABCMeta):
    """Calling such a class gives a SciPy matrix or a taped one, and both count as instances."""

    kind: Kind

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if "kind" not in vars(cls):
            return super().__call__(*args, **kwargs)  # A user's subclass.
        if is_recorded(*args, *kwargs.values()):
            return _taped(cls.kind, *args, **kwargs)
        return as_buffer(call_scipy(getattr(sparse, cls.kind.name), args, kwargs))

    def __instancecheck__(cls, instance: Any) -> bool:
        if "kind" not in vars(cls):
            return super().__instancecheck__(instance)
        if isinstance(instance, SparseMatrix):
            return instance._kind.name == cls.kind.name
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
        matrix = _from_arrays(kind, arg1, shape, copy)
    elif isinstance(arg1, SparseMatrix):
        same = arg1.asformat(kind.format, copy or kind.format in ("lil", "dok"))
        matrix = SparseMatrix(same._storage, kind._replace(ndim=same.ndim), same._is_transposed)
    else:
        source = arg1 if is_sparse(arg1) else lift(arg1)
        ndim = 1 if kind.is_array and source.ndim == 1 else 2
        matrix = matrix_of(part_of(source).entries, kind._replace(ndim=ndim))
    if shape is not None and tuple(shape) != matrix.shape:
        raise InputError(f"inconsistent shapes: {tuple(shape)} and {matrix.shape}")
    return matrix if dtype is None else matrix.astype(dtype, copy=False)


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
        return matrix_of(entries, kind._replace(ndim=found.ndim))
    try:
        checked = original((np.arange(data.size).reshape(data.shape), *indices), shape)
        if not is_triplets:
            checked.check_format()
    except ValueError as error:
        raise InputError(f"{kind.name}: {error}") from None
    found = checked.tocoo()
    data = array(data) if copy or data.dtype.kind not in "fc" else data
    data = data if found.nnz == data.size else data[: found.nnz]
    return SparseMatrix(Storage.sharing(found.shape, found.row, found.col, data), kind)


def _whole(indices: Any) -> Any:
    """Programs often collect indices in arrays of floats."""
    plain = plain_indices(indices)
    if plain.dtype.kind in "iu":
        return plain
    if plain.dtype.kind == "c" or not (plain % 1 == 0).all():
        raise InputError("The indices of a sparse matrix must be whole numbers.")
    return plain.astype(np.intp)
