"""Each row of the table of NumPy's ufuncs."""

import numpy as np
from checker import between, case, complex_input, positive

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
    case(lambda a: (np.gcd(6 * (a > 0), 4), np.lcm(6 * (a > 0), 4), np.spacing(a)), (2, 3)),
    case(lambda a: (np.emath.sqrt(a), np.emath.log(a), np.emath.sqrt(a**2)), (2, 3), guarded=True),
    case(np.i0, (2, 3)),
    case(np.nextafter, (2, 3), (2, 3)),
    case(lambda a, b: (*np.divmod(a, b), *np.modf(3 * a), *np.frexp(a)), (2, 3), positive()),
    case(lambda a: (np.sinc(a), np.sinc(a / 10), np.angle(a), np.angle(a, deg=True)), (2, 3)),
    case(lambda a: (np.real(a), np.imag(a), a.conj(), a.conjugate()), (2, 3), skip="views"),
    case(lambda a: (abs(a) ** 2, abs(a) ** 3, np.square(abs(a))), complex_input()),
    case(lambda a, b: np.hypot(a, b) ** 2, (2, 3), (2, 3)),
    case(lambda a: (np.unwrap(9 * a), np.unwrap(9 * a, axis=0, period=4)), (2, 3)),
    case(lambda a: np.real_if_close(a + 0j), (2, 3), skip="views"),
    case(lambda a: (a**2, a**3, a**-1, 2**a, a ** np.arange(3)), positive()),
]
