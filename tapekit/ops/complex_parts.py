"""The operations on complex numbers that are linear over the reals only."""

import numpy as np

from tapekit.ir.types import Value
from tapekit.ops.linear import Linear


class ComplexPart(Linear):
    """Linear over the reals."""

    is_light = True
    passes_entries = True


class Real(ComplexPart):
    name = "real"

    def forward(self, x: Value) -> Value:
        return x.real

    def transpose(self, g: Value) -> Value:
        return g


class Imaginary(ComplexPart):
    name = "imag"

    def forward(self, x: Value) -> Value:
        return x.imag

    def transpose(self, g: Value) -> Value:
        return np.complex128(-1j) * g


class Conjugate(ComplexPart):
    name = "conjugate"

    def forward(self, x: Value) -> Value:
        return np.conjugate(x)

    def transpose(self, g: Value) -> Value:
        return np.conjugate(g)


REAL, IMAGINARY, CONJUGATE = Real(), Imaginary(), Conjugate()
