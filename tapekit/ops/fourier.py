"""Fourier, cosine and sine transforms. Their axes count from the end, so batches pass through."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from types import ModuleType

import numpy as np

from tapekit.ir.types import Shape, Value
from tapekit.ops.base import along
from tapekit.ops.linear import Linear

OPPOSITE_NORM = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


def _bound(
    library: ModuleType, name: str, lengths: Shape, axes: Shape, **options: Value
) -> Callable[[Value], Value]:
    if len(axes) == 1:  # The functions of one axis start faster.
        return partial(getattr(library, name), n=lengths[0], axis=axes[0], **options)
    return partial(getattr(library, name + "n"), s=lengths, axes=axes, **options)


class Fourier(Linear):
    """`fft`, `ifft`, `rfft` or `irfft`, from NumPy's or SciPy's module, without padding.

    `lengths` are those of the signal, not of a half spectrum. `is_complex` is said of the operand.
    """

    is_light = True

    def __init__(
        self,
        library: ModuleType,
        name: str,
        lengths: Shape,
        axes: Shape,
        norm: str,
        is_complex: bool,
    ) -> None:
        self.name, self.is_complex = name, is_complex
        self.lengths, self.axes, self.norm = lengths, axes, norm
        self._forward = self._back = _bound(library, name, lengths, axes, norm=norm)
        if "r" in name:
            inverse = "irfft" if name == "rfft" else "rfft"
            self._back = _bound(library, inverse, lengths, axes, norm=OPPOSITE_NORM[norm])
            # An entry of a half spectrum stands for two, unless it is its own mirror image.
            frequencies = np.arange(lengths[-1] // 2 + 1)
            counts = np.where(2 * frequencies % lengths[-1], 2.0, 1.0)
            self._counts = counts.reshape(-1, *[1] * (-axes[-1] - 1))
            self._shares = 1 / self._counts

    def forward(self, x: Value) -> Value:
        return self._forward(x)

    def transpose(self, g: Value) -> Value:
        if self.name == "rfft":
            return self._back(g.conj() * self._shares)
        if self.name == "irfft":
            spectrum = self._back(g)
            spectrum *= self._counts
            return np.conjugate(spectrum, out=spectrum) if self.is_complex else spectrum.real
        return self._back(g)


# The entries that `orthogonalize` scales by the root of two: those of the input, and of the output.
ENDS = {
    ("dct", 1): ([0, -1], [0, -1]),
    ("dct", 2): ([], [0]),
    ("dct", 3): ([0], []),
    ("dst", 2): ([], [-1]),
    ("dst", 3): ([-1], []),
}


class Trigonometric(Linear):
    """`dct` or `dst`. Its transpose is its inverse, but for a factor and weights at its ends."""

    def __init__(
        self, name: str, kind: int, lengths: Shape, axes: Shape, norm: str, orthogonal: bool
    ) -> None:
        from scipy import fft

        self.name, self.kind, self.lengths, self.axes = name, kind, lengths, axes
        self.norm, self.orthogonal = norm, orthogonal
        options = {"type": kind, "orthogonalize": orthogonal}
        self._forward = _bound(fft, name, lengths, axes, norm=norm, **options)
        self._back = _bound(fft, "i" + name, lengths, axes, norm=OPPOSITE_NORM[norm], **options)
        inputs, outputs = ([], []) if orthogonal else ENDS.get((name, kind), ([], []))
        self._halved, self._doubled = (
            [along(axis, end) for axis in axes for end in ends] for ends in (inputs, outputs)
        )

    def forward(self, x: Value) -> Value:
        return self._forward(x)

    def transpose(self, g: Value) -> Value:
        if self._doubled:
            g = np.array(g)
        for end in self._doubled:
            g[end] *= 2
        result = self._back(g)
        for end in self._halved:
            result[end] /= 2
        return result


fourier = lru_cache(maxsize=256)(Fourier)
trigonometric = lru_cache(maxsize=256)(Trigonometric)
