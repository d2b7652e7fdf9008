from itertools import product

import numpy as np
from checker import case, complex_input

from tapekit.scipy import fft

NORMS = None, "ortho", "forward"


def transforms(library, name):
    one, two, many = (getattr(library, name + ending, None) for ending in ("", "2", "n"))

    def function(a):
        results = [one(a), one(a, 5, 0, "ortho"), one(a, n=2, norm="forward")]
        if two is not None:
            results += [two(a), many(a, (2, 5), (1, 0), "ortho"), many(a, axes=[0])]
        return results

    given = (3, 4) if name in ("rfft", "ihfft") else complex_input((3, 2))
    return case(function, given, name=f"fourier:{library.__name__}.{name}")


def trigonometric(name):
    one, many = getattr(fft, name), getattr(fft, name + "n")

    def function(a):
        return [
            (one(a, kind, 4, 0, norm), many(a, kind, norm=norm, orthogonalize=norm == "forward"))
            for kind, norm in product((1, 2, 3, 4), NORMS)
        ]

    return case(function, (3, 2), name=f"fourier:{name}")


CASES = [
    *(
        transforms(library, name)
        for library in (np.fft, fft)
        for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    ),
    *map(trigonometric, ("dct", "idct", "dst", "idst")),
    case(lambda a: (fft.dct(a), fft.idstn(a, norm="ortho")), complex_input((2, 3))),
    case(lambda a: (np.fft.fftshift(a), np.fft.ifftshift(a, 1)), (3, 5)),
    case(lambda a: (fft.fftshift(a, (0,)), fft.ifftshift(a)), (3, 4)),
]
