"""The scalar functions that kernels know. Every printer has to supply these.

In memory all values are doubles, masks and positions too.
"""

from typing import NamedTuple

REAL, MASK, INDEX = "real", "mask", "index"


class Signature(NamedTuple):
    operands: tuple[str, ...]
    result: str
    cost: int = 1
    """Roughly, in additions."""


EXPENSIVE = 20
"""From this cost on, a result is stored and not computed a second time."""

INLINE = "exp", "expm1", "log", "cosh"
"""The dear functions that call no library."""

_TRANSCENDENTAL = (
    "exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan arcsin arccos arctan "
    "sinh cosh arcsinh arccosh arctanh erf erfc"
)


def _rows(names: str, function: Signature) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), function)


FUNCTIONS = {
    **_rows("negative absolute floor ceil trunc rint", Signature((REAL,), REAL)),
    **_rows("add subtract multiply copysign", Signature((REAL, REAL), REAL)),
    **_rows("maximum minimum", Signature((REAL, REAL), REAL, 2)),
    **_rows("divide", Signature((REAL, REAL), REAL, 6)),
    **_rows("sqrt", Signature((REAL,), REAL, 8)),
    **_rows(_TRANSCENDENTAL, Signature((REAL,), REAL, 2 * EXPENSIVE)),
    **_rows("power arctan2 hypot fmod", Signature((REAL, REAL), REAL, 2 * EXPENSIVE)),
    **_rows("less less_equal greater greater_equal equal not_equal", Signature((REAL, REAL), MASK)),
    **_rows("logical_and logical_or logical_xor", Signature((MASK, MASK), MASK)),
    **_rows("logical_not", Signature((MASK,), MASK)),
    **_rows("where", Signature((MASK, REAL, REAL), REAL)),
}
