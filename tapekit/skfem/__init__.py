"""scikit-fem under its own names, for taped values. Its submodules are here too.

Begin with `_modules`, which mirrors each of its modules, and `_standins`, which has the table of
what replaces a name. `_forms`, `_bases` and `_meshes` hold subclasses of scikit-fem's own, and
`_systems` its solves. Where a value is taped, they call `tapekit.fem`.
"""

import sys as _sys

import tapekit.fem as _fem  # noqa: F401  It says what to install if scikit-fem is missing.
from tapekit.skfem import _bases, _forms, _meshes, _systems  # noqa: F401
from tapekit.skfem._modules import mirror_package as _mirror_package

_mirror_package(_sys.modules[__name__])
