"""The convolution of two vectors."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from tapekit.ir.types import Value, Values
from tapekit.ops.multilinear import Bilinear


class Convolve(Bilinear):
    """`np.convolve`: `length` entries of the full convolution, from `start` on."""

    name = "convolve"

    def __init__(self, lengths: tuple[int, int], mode: Value) -> None:
        self.lengths, self.mode = lengths, mode
        short, long = sorted(lengths)
        self.full = short + long - 1
        self.length = {"full": self.full, "same": long, "valid": long - short + 1}[mode]
        self.start = (self.full - self.length) // 2

    def product(self, xs: Values) -> Value:
        return _row_by_row(lambda a, v: np.convolve(a, v, self.mode), xs[0], xs[1], self.length)

    def transpose(self, position: int, g: Value, xs: Values) -> Value:
        full = np.zeros((*g.shape[:-1], self.full), g.dtype)
        full[..., self.start : self.start + self.length] = g
        other, length = xs[1 - position][..., ::-1], self.lengths[position]
        return _row_by_row(lambda a, v: np.convolve(a, v, "valid"), full, other, length)

    def terms(self) -> Sequence[Value]:
        rows = np.add.outer(*map(np.arange, self.lengths)) - self.start
        left, right = np.nonzero((rows >= 0) & (rows < self.length))
        return left, right, rows[left, right]


convolving = lru_cache(maxsize=1024)(Convolve)


def _row_by_row(function: Callable[..., Value], a: Value, v: Value, length: int) -> Value:
    if a.ndim == v.ndim:
        return function(a, v)
    rows = [function(row, v) for row in a] if a.ndim == 2 else [function(a, row) for row in v]
    return np.array(rows).reshape(len(rows), length)
