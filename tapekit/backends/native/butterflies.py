"""Writes the arithmetic of a short Fourier transform as straight-line source."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from math import cos, sin, sqrt, tau

Pair = tuple[str, str]
"""The names of a real and an imaginary part."""

PRIMES = 2, 3, 5, 7, 11, 13
"""The factors that have a butterfly."""


def radices(length: int) -> list[int] | None:
    """Odd ones come first, so that the Nyquist frequency of a real signal stays exactly real."""
    found = []
    for prime in reversed(PRIMES):
        while length % prime == 0:
            found.append(prime)
            length //= prime
    if length > 1:
        return None
    twos = found.count(2)
    passes = -(-twos // 3)
    powers = [2 ** ((twos + k) // passes) for k in reversed(range(passes))]
    return found[: len(found) - twos] + powers or [1]


class Butterflies:
    """Collects assignments, numbered from `first` on. A value may be a number, or lanes of them."""

    def __init__(self, first: int) -> None:
        self.lines: list[str] = []
        self._names = (f"v{number}" for number in count(first))

    def let(self, expression: str) -> str:
        name = next(self._names)
        self.lines.append(f"{name} = {expression}")
        return name

    def pair(self, real: str, imaginary: str) -> Pair:
        return self.let(real), self.let(imaginary)

    def times(self, z: Pair, w: Pair) -> Pair:
        (a, b), (c, d) = z, w
        return self.pair(f"{a} * {c} - {b} * {d}", f"{a} * {d} + {b} * {c}")

    def transform(self, zs: Sequence[Pair]) -> list[Pair]:
        """Unscaled, with a negative exponent. The length is odd, or else 2, 4 or 8."""
        length = len(zs)
        if length % 2:
            return self._odd(zs) if length > 1 else list(zs)
        ends = []
        for k, (z, w) in enumerate(zip(self.transform(zs[::2]), self.transform(zs[1::2]))):
            eighths = 8 * k // length
            if eighths % 2:
                (a, b), half = w, sqrt(0.5)
                w = self.pair(f"({a} + {b}) * {half!r}", f"({b} - {a}) * {half!r}")
            ends.append(self._crossed(z, w, eighths >= 2))
        return [end[k] for k in (0, 1) for end in ends]

    def _crossed(self, z: Pair, w: Pair, turns: bool) -> tuple[Pair, Pair]:
        """`z + w` and `z - w`. With `turns`, `w` is multiplied by `-1j` first."""
        (a, b), (c, d) = z, w
        if turns:
            return self.pair(f"{a} + {d}", f"{b} - {c}"), self.pair(f"{a} - {d}", f"{b} + {c}")
        return self.pair(f"{a} + {c}", f"{b} + {d}"), self.pair(f"{a} - {c}", f"{b} - {d}")

    def _odd(self, zs: Sequence[Pair]) -> list[Pair]:
        """Entries and frequencies pair up with their mirror images, which halves the work."""
        length, first = len(zs), zs[0]
        half = range(1, length // 2 + 1)
        sums, differences = zip(*(self._crossed(zs[j], zs[-j], False) for j in half))

        def combined(weights: Sequence[float], values: Sequence[Pair]) -> Pair:
            terms = [[f"{w!r} * {z[k]}" for w, z in zip(weights, values)] for k in (0, 1)]
            return self.pair(*map(" + ".join, terms))

        out = [combined([1.0] * (len(half) + 1), [first, *sums])] * length
        for k in half:
            angles = [tau * (j * k % length) / length for j in half]
            even = combined([1.0, *map(cos, angles)], [first, *sums])
            odd = combined([*map(sin, angles)], differences)
            out[k], out[-k] = self._crossed(even, odd, True)
        return out
