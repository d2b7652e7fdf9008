"""Each row of the table of NumPy's ufuncs."""

import numpy as np
from checker import between, case, positive

ANYWHERE = """negative positive square exp exp2 expm1 sin cos arctan sinh cosh tanh arcsinh deg2rad
    radians rad2deg degrees absolute fabs sign floor ceil trunc rint signbit isfinite isinf isnan
    conjugate add subtract multiply logaddexp logaddexp2 arctan2 hypot copysign heaviside maximum
    minimum fmax fmin less less_equal greater greater_equal equal not_equal"""
POSITIVE = """reciprocal sqrt cbrt log log2 log10 log1p divide power float_power remainder fmod
    floor_divide"""
ON_MASKS = (
    "logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert"
)


def rows(names, given, wrap=lambda ufunc: ufunc):
    ufuncs = [getattr(np, name) for name in names.split()]
    return [case(wrap(u), *[given] * u.nin, name=u.__name__) for u in ufuncs]


CASES = [
    *rows(ANYWHERE, (2, 3)),
    *rows(POSITIVE, positive()),
    *rows("tan arcsin arccos arctanh", between(-0.7, 0.7)),
    *rows("arccosh", between(1.3, 3)),
    *rows(ON_MASKS, (2, 3), lambda ufunc: lambda *xs: ufunc(*(x > 0 for x in xs))),
    case(lambda a: np.cbrt(-a), positive()),
    case(lambda a, b: (np.remainder(-a, b), np.fmod(-a, b)), positive(), positive()),
    case(lambda a: np.ldexp(a, [1, -2, 3]), (2, 3)),
    case(lambda a: (np.left_shift(1 * (a > 0), 2), np.right_shift(8 * (a > 0), 2)), (2, 3)),
    case(lambda a: (a**2, a**3, a**-1, 2**a, a ** np.arange(3)), positive()),
]
