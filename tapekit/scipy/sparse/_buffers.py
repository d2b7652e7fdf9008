"""Plain matrices that turn into taped ones when a taped value is written into them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from pyadjoint import annotate_tape
from scipy import sparse

from tapekit.arrays.sparse import SparseMatrix, matrix_of
from tapekit.arrays.sparse.entries import of_scipy
from tapekit.arrays.sparse.moving import Kind
from tapekit.scipy._plain import call_scipy, is_recorded, standing_for

_WRITES = "__setitem__", "setdiag", "__iadd__", "__isub__", "__imul__", "__itruediv__"
_BUILDERS = sparse.lil_array, sparse.lil_matrix, sparse.dok_array, sparse.dok_matrix


def constructing(original: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    """`standing_for`, where the plain result is a buffer."""

    @wraps(original)
    def make(*args: Any, **kwargs: Any) -> Any:
        return as_buffer(original(*args, **kwargs))

    return standing_for(make)


def as_buffer(result: Any) -> Any:
    """While recording, a matrix in a format for building is made ready for taped entries."""
    kind: Any = type(result)
    return _buffer_class(kind)(result) if kind in _BUILDERS and annotate_tape() else result


class _Buffer:
    """As the first base, it gives a class the layout of a taped matrix."""


@cache
def _buffer_class(original: Any) -> type:
    """A SciPy class for building matrices, whose objects turn into taped matrices when a taped
    value is written into them."""
    # Python lets an object change only to a class with the same layout, and dok's are dicts.
    bases = (SparseMatrix, dict) if issubclass(original, dict) else (SparseMatrix,)
    taped_class = type(SparseMatrix.__name__, bases, {})

    def writing(name: str) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_recorded(*args, *kwargs.values()):
                return call_scipy(getattr(original, name), (self, *args), kwargs)
            taped = matrix_of(of_scipy(self), Kind.of(self))
            vars(self).clear()
            vars(self).update(vars(taped))
            self.__class__ = taped_class
            return getattr(self, name)(*args, **kwargs)

        return method

    def reading(name: str) -> Any:
        def method(self: Any, *args: Any) -> Any:
            part = call_scipy(getattr(original, name), (self, *args), {})
            return type(self)(part) if type(part) is original else part  # For `A[block] += x`.

        return method

    namespace = {name: writing(name) for name in _WRITES}
    namespace.update({name: reading(name) for name in ("__getitem__", "copy")})
    namespace["__reduce_ex__"] = lambda self, protocol: (original, (self.tocoo(),))
    return type(original.__name__, (_Buffer, original), namespace)
