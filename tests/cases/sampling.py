import numpy as np
from checker import between, case

from tapekit.scipy import fftpack, integrate, linalg, ndimage

MODES = "constant grid-constant nearest mirror reflect wrap grid-wrap"
RULES = integrate.trapezoid, integrate.cumulative_trapezoid, integrate.simpson


def rules(y, x):
    x = np.cumsum(x, 0)
    return [rule(y[:n], x=x[:n], axis=0) for rule in RULES for n in (2, 3, 4, 5, 6)]


def resampled(order):
    return lambda image, points: [
        ndimage.map_coordinates(image, points, order=order, mode=mode, cval=0.3)
        for mode in MODES.split()
    ]


def transforms(names, *options):
    return lambda a: [getattr(fftpack, name)(a, *options) for name in names.split()]


CASES = [
    case(
        lambda a, b: [
            linalg.toeplitz(a),
            linalg.toeplitz(a, None),
            linalg.toeplitz(a, r=b),
            linalg.circulant(a),
        ],
        (3,),
        (2,),
        skip="0-d empty broadcast views",
    ),
    case(
        lambda a, b: [linalg.hankel(a), linalg.hankel(a, b), linalg.block_diag(a, [[1], [2]], b)],
        (3,),
        (2,),
        skip="0-d empty broadcast views",
    ),
    case(rules, (6, 2), between(0.2, 1, (6,)), skip="0-d empty broadcast"),
    case(lambda y, dx: [rule(y, dx=dx) for rule in RULES], (2, 4), (), skip="empty broadcast"),
    *(
        case(
            resampled(n),
            (3, 4),
            between(-2, 5, (2, 5)),
            name=f"sampling:{n}",
            skip="0-d empty broadcast complex",
        )
        for n in (1, 2, 3)
    ),
    case(transforms("fft ifft fft2 ifft2 fftn ifftn"), (2, 3), skip="0-d"),
    case(transforms("dct idct dst idst dctn idctn dstn idstn", 3), (2, 3), skip="0-d"),
]
