import numpy as np
from checker import case

import tapekit as tk


def product_and_sum(a, b):
    return a * b * b, np.sum(a)


def to_shape(share, like):
    """Undo the broadcasting of `like`."""
    share = np.sum(share, axis=tuple(range(np.ndim(share) - np.ndim(like))))
    return np.sum(share, axis=tuple(np.flatnonzero(np.equal(np.shape(like), 1))), keepdims=True)


own = tk.primitive(
    product_and_sum,
    vjp=lambda g, y, a, b: (to_shape(g[0] * b * b, a) + g[1], to_shape(2 * g[0] * a * b, b)),
    jvp=lambda t, y, a, b: (t[0] * b * b + 2 * a * b * t[1], np.sum(t[0])),
    hvp=lambda g, t, y, a, b: (
        to_shape(2 * g[0] * b * t[1], a),
        to_shape(2 * g[0] * (t[0] * b + a * t[1]), b),
    ),
)

CASES = [case(own, (2, 3), (2, 3), plain=product_and_sum, name="primitive", skip="third")]
