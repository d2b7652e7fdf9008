"""`scipy.optimize`. Its root finders are taped, and its other functions refuse taped objectives."""

from collections.abc import Callable as _Callable
from functools import cache as _cache
from inspect import isfunction as _isfunction
from typing import Any as _Any

import scipy.optimize as _scipy

from tapekit.scipy._mirror import Mirror as _Mirror
from tapekit.scipy._objectives import refusing_taped as _refusing_taped
from tapekit.scipy._roots import finder as _finder

_Mirror(_scipy, globals())
_own: _Callable[[str], _Any] = globals()["__getattr__"]

fsolve, root, newton = map(_finder, (_scipy.fsolve, _scipy.root, _scipy.newton))
bisect, brenth, brentq = map(_finder, (_scipy.bisect, _scipy.brenth, _scipy.brentq))
ridder, toms748, root_scalar = map(_finder, (_scipy.ridder, _scipy.toms748, _scipy.root_scalar))
broyden1, broyden2, anderson = map(_finder, (_scipy.broyden1, _scipy.broyden2, _scipy.anderson))
fixed_point, newton_krylov = map(_finder, (_scipy.fixed_point, _scipy.newton_krylov))
diagbroyden, linearmixing = map(_finder, (_scipy.diagbroyden, _scipy.linearmixing))
excitingmixing = _finder(_scipy.excitingmixing)


@_cache
def __getattr__(name: str) -> _Any:
    own = _own(name)
    return _refusing_taped(own) if _isfunction(own) else own
