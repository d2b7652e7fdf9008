"""SciPy's modules under their own names, for taped values. Plain input gives SciPy's own result.

Each public module holds the taped versions of one of SciPy's, and `_mirror` fills in its other
names. `_fallback` gives SciPy's own module where there is none here. `_plain` tells whether a call
has to be recorded, and hands the others to SciPy. The other private modules hold longer versions.
"""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec

from tapekit.scipy._fallback import lend as _lend

_lend(__name__)


def __getattr__(name: str) -> object:
    """Submodules load at their first use. A name without a taped version is SciPy's own."""
    if name in ("__all__", "__version__"):
        return getattr(_import_module("scipy"), name)
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _find_spec(f"{__name__}.{name}") is not None:
        return _import_module(f"{__name__}.{name}")
    return getattr(_import_module("scipy"), name)
