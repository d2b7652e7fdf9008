"""Plain matrices that turn into taped ones when a taped value is written into them.

While recording, a plain matrix is a *buffer*: of a subclass of SciPy's class, which adds only that.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from pyadjoint import annotate_tape
from scipy import sparse

from tapekit.arrays.sparse import SparseMatrix
from tapekit.arrays.sparse.entries import of_scipy
from tapekit.arrays.sparse.layout import constant
from tapekit.arrays.sparse.matrix import FORMATS
from tapekit.arrays.sparse.rearranging import Kind
from tapekit.arrays.sparse.storage import Storage
from tapekit.errors import UnsupportedError
from tapekit.ir.ownership import is_unshared
from tapekit.scipy._plain import call_scipy, is_recorded, needs_taped_matrix, standing_for

_SCALINGS = "__imul__", "__itruediv__"
_WRITES = "__setitem__", "setdiag", *_SCALINGS


def constructing(original: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    """`standing_for`, where the plain result is a buffer."""

    @wraps(original)
    def make(*args: Any, **kwargs: Any) -> Any:
        return as_sparse_buffer(original(*args, **kwargs))

    return standing_for(make, needs_taped_matrix)


def as_sparse_buffer(result: Any) -> Any:
    if not (annotate_tape() and sparse.issparse(result)) or isinstance(result, _Buffer):
        return result
    return _buffer_class(result.format, isinstance(result, sparse.sparray))(result)


class _Buffer:
    """As the first base, it gives a class the memory layout of a taped matrix."""


class _TapedDict(SparseMatrix, dict[Any, Any]):  # type: ignore[misc]
    """Python lets an object change only to a class with the same layout, and dok's are dicts."""

    __module__ = SparseMatrix.__module__

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(
            "A dok matrix with taped entries is no dictionary. Index it, or read it with tocoo()."
        )

    # The dict's own would find it empty.
    keys = values = items = get = pop = popitem = setdefault = update = clear = _refuse
    __len__ = __contains__ = __delitem__ = _refuse


@cache
def _buffer_class(format: str, is_array: bool) -> type:
    original = getattr(sparse, Kind(format, is_array).name)
    namespace: dict[str, Any] = {
        name: _writing(getattr(original, name), name in _SCALINGS)
        for name in _WRITES
        if hasattr(original, name)
    }
    for other in FORMATS:
        # SciPy takes the classes of its results from these, so `(2 * A).tolil()` is a buffer too.
        namespace[f"_{other}_container"] = property(
            lambda self, other=other: _buffer_class(other, is_array)  # type: ignore[misc]
        )
    namespace["__module__"] = original.__module__
    namespace["__deepcopy__"] = lambda self, memo: self.copy()
    namespace["__reduce_ex__"] = lambda self, protocol: (original, (original(self),))
    return type(original.__name__, (_Buffer, original), namespace)


def _writing(own: Callable[..., Any], is_scaling: bool) -> Callable[..., Any]:
    def assigned(self: Any, *args: Any, **kwargs: Any) -> Any:
        own(self, *args, **kwargs)
        return self  # As the result, it gets the origins of what was written.

    @wraps(own)
    def write(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_recorded(*args, *kwargs.values()):
            result = call_scipy(own if is_scaling else assigned, (self, *args), kwargs)
            return result if is_scaling else None
        if is_scaling and getattr(args[0], "shape", None):
            return NotImplemented  # Only a scalar changes a matrix in place.
        _start_taping(self)
        return getattr(self, own.__name__)(*args, **kwargs)

    return write


def _start_taping(buffer: Any) -> None:
    if buffer.dtype.kind not in "fc":
        raise UnsupportedError(
            f"A matrix of {buffer.dtype} would round a taped value that is written into it. "
            f"Convert it with A = A.astype(float) first."
        )
    if buffer.format not in ("lil", "dok") and not is_unshared(vars(buffer), "data"):
        raise UnsupportedError(
            "This plain matrix cannot take in a taped value in place, because another matrix or "
            "array shares its data and would keep the old entries. Write `A = A.copy()` first."
        )
    storage, kind = Storage(of_scipy(buffer), constant(buffer)), Kind.of(buffer)
    buffer.__class__ = _TapedDict if isinstance(buffer, dict) else SparseMatrix
    buffer.__dict__ = {}
    SparseMatrix.__init__(buffer, storage, kind)
