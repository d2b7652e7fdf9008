"""Matrices as operands: their shapes, their triangles, and what is computed from them once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tapekit.arrays.array import is_live, root_of
from tapekit.arrays.functions.support import conjugated, in_doubles
from tapekit.arrays.recording import data_of, record
from tapekit.errors import SolveError
from tapekit.ops.matrices import FromTriangle
from tapekit.tape.working import recorder_of, working_tape


def matrices(a: Any) -> Any:
    a = in_doubles(a)
    if a.ndim < 2:
        raise SolveError(
            f"{a.ndim}-dimensional array given. Array must be at least two-dimensional"
        )
    return a


def square(a: Any) -> Any:
    a = matrices(a)
    if a.shape[-1] != a.shape[-2]:
        raise SolveError(f"Last 2 dimensions of the array must be square, and not {a.shape[-2:]}")
    return a


def is_complex(x: Any) -> bool:
    return bool(x.dtype.kind == "c")


def adjoint(a: Any) -> Any:
    return np.matrix_transpose(conjugated(a))


def hermitian(a: Any, lower: bool) -> Any:
    return record(FromTriangle(a.shape, is_complex(a), bool(lower)), a)


def _stamp(a: Any) -> tuple[Any, ...]:
    root = root_of(a)
    return recorder_of(working_tape()).home, root._version, root._variable


def remember(a: Any, key: Hashable, found: Any) -> None:
    """Keep `found` on a live array, for as long as it is on this tape and is not written to."""
    vars(a).setdefault("_remembered", {})[key] = _stamp(a), found


def recall(a: Any, key: Hashable) -> Any:
    if not is_live(a):
        return None
    stamp, found = vars(a).get("_remembered", {}).get(key, (None, None))
    return found if stamp == _stamp(a) else None


def once(a: Any, key: Hashable, build: Callable[[], Any]) -> Any:
    """`build()`, recorded only once while `a` is unchanged. So a time loop factorises `a` once."""
    if (found := recall(a, key)) is None:
        found = build()
        if is_live(a):
            remember(a, key, found)
    return found


def of_empty(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """The result for operands without entries, which cannot vary."""
    return function(*map(data_of, operands), **options)
