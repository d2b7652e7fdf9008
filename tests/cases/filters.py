import numpy as np
from checker import between, case

from tapekit.scipy import ndimage, signal

EDGES = "reflect", "mirror", "nearest", "wrap", "constant"
MODES = "full", "same", "valid"


def into_output(a):
    output = np.zeros_like(a)
    ndimage.laplace(a, output)
    return output


def planar(function):
    return lambda a, b: [
        function(a, b, mode, boundary) for mode in MODES for boundary in ("fill", "wrap", "symm")
    ]


CASES = [
    case(lambda a, w: [ndimage.convolve(a, w, mode=edge) for edge in EDGES], (3, 4), (2, 3)),
    case(lambda a, w: [ndimage.correlate(a, w, mode=edge) for edge in EDGES], (3, 4), (3, 2)),
    case(lambda a, w: [ndimage.correlate1d(a, w, 0, mode=edge) for edge in EDGES], (2, 2), (7,)),
    case(lambda a, w: ndimage.convolve1d(a, w, origin=-2), (2, 5), (4,)),
    case(lambda a, w: ndimage.correlate(a, w, origin=(-1, 1), axes=(0, 2)), (3, 2, 3), (2, 3)),
    case(lambda a, c: ndimage.convolve(a, [[1, 2, 4]], None, "constant", c), (2, 3), ()),
    case(lambda a: ndimage.gaussian_filter(a, (0.7, 1.2), (0, 1), mode=EDGES[1:3]), (3, 4)),
    case(lambda a, s: ndimage.gaussian_filter(a, 1.0 * s, radius=2), (3, 4), between(0.5, 1.5, ())),
    case(
        lambda a, s: ndimage.gaussian_filter1d(a, 1.0 * s, 0, 3),
        (4, 2),
        between(0.9, 1.1, ()),
        guarded=True,
    ),
    case(lambda a: ndimage.gaussian_laplace(a, 0.8, mode="wrap"), (3, 4)),
    case(lambda a: (ndimage.uniform_filter(a, (2, 3)), ndimage.uniform_filter1d(a, 4)), (3, 4)),
    case(lambda a: [ndimage.laplace(a, mode=edge, cval=0.5) for edge in EDGES], (3, 4)),
    case(lambda a: (ndimage.sobel(a, 0), ndimage.prewitt(a, mode="nearest")), (3, 4)),
    case(lambda a: ndimage.laplace(a, mode=("wrap", "mirror")), (3, 4), skip="0-d"),
    case(into_output, (3, 3), skip="0-d"),
    case(lambda a, b: [signal.convolve(a, b, mode) for mode in MODES], (3, 4), (2, 3)),
    case(lambda a, b: [signal.convolve(a, b, mode, "fft") for mode in MODES], (2,), (5,)),
    case(lambda a, b: [signal.correlate(a, b, mode) for mode in MODES], (4,), (7,)),
    case(lambda a, b: [signal.correlate(a, b, mode) for mode in MODES], (2, 2, 3), (2, 1, 2)),
    case(lambda a, b: [signal.fftconvolve(a, b, mode) for mode in MODES], (3, 4), (2, 1)),
    case(
        lambda a, b: [signal.oaconvolve(a, b, mode, axes=1) for mode in MODES],
        (2, 4),
        (2, 3),
        skip="0-d",
    ),
    # SciPy crashes on empty arrays here.
    case(planar(signal.convolve2d), (3, 4), (2, 3), skip="empty"),
    case(planar(signal.correlate2d), (3, 3), (2, 2), skip="empty"),
    case(planar(signal.correlate2d), (2, 2), (3, 4), skip="empty"),
    case(
        lambda a, c: signal.convolve2d(a, np.eye(3), "same", fillvalue=c), (2, 3), (), skip="empty"
    ),
]
