"""Gradients, Jacobians and Hessian actions of PDE solves, on a tape that you can look at."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from pyadjoint import (
    AdjFloat,
    Control,
    continue_annotation,
    get_working_tape,
    pause_annotation,
    set_working_tape,
    stop_annotating,
)

from tapekit import pickling as _pickling  # noqa: F401
from tapekit.arrays.array import Array
from tapekit.arrays.functions.arithmetic import stop_gradient
from tapekit.arrays.lifting import array, from_array
from tapekit.errors import TapeError
from tapekit.named import taylor_test
from tapekit.tape.blocks import Block
from tapekit.tape.drivers import (
    compute_derivative,
    compute_gradient,
    compute_hessian,
    compute_jacobian,
    compute_tlm,
)
from tapekit.tape.functional import ReducedFunctional
from tapekit.tape.tape import Tape
from tapekit.tape.tape_block import TapeBlock, record_tape_block
from tapekit.tape.working import push_tape
from tapekit.transforms import grad, hessian, jacobian, value_and_grad

if TYPE_CHECKING:
    from tapekit.arrays.primitive import primitive
    from tapekit.hook import install_import_hook
    from tapekit.inverse.matrices import bilaplacian
    from tapekit.inverse.optimum import minimize
    from tapekit.inverse.posterior import laplace
    from tapekit.nonlinear import solve_nonlinear
    from tapekit.scans import scan
    from tapekit.tracing import trace

__version__ = "0.1.0"

__all__ = [
    "AdjFloat",
    "Array",
    "Block",
    "Control",
    "ReducedFunctional",
    "Tape",
    "TapeBlock",
    "TapeError",
    "array",
    "bilaplacian",
    "compute_derivative",
    "compute_gradient",
    "compute_hessian",
    "compute_jacobian",
    "compute_tlm",
    "continue_annotation",
    "from_array",
    "get_working_tape",
    "grad",
    "hessian",
    "install_import_hook",
    "jacobian",
    "laplace",
    "minimize",
    "pause_annotation",
    "primitive",
    "push_tape",
    "record_tape_block",
    "scan",
    "set_working_tape",
    "solve_nonlinear",
    "stop_annotating",
    "stop_gradient",
    "taylor_test",
    "trace",
    "value_and_grad",
]

# These load at their first use, with the libraries behind them.
_LAZY = {
    "bilaplacian": "inverse.matrices",
    "install_import_hook": "hook",
    "laplace": "inverse.posterior",
    "minimize": "inverse.optimum",
    "primitive": "arrays.primitive",
    "scan": "scans",
    "solve_nonlinear": "nonlinear",
    "trace": "tracing",
}
_SUBMODULES = {
    "clients",
    "errors",
    "fem",
    "jax",
    "mpi",
    "numpy",
    "scipy",
    "solvers",
    "tensorflow",
    "torch",
}


def __dir__() -> list[str]:
    return sorted({"__version__", *__all__, *_SUBMODULES})


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return _import_module(f"tapekit.{name}")
    if name in _LAZY:
        return getattr(_import_module(f"tapekit.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'tapekit' has no attribute {name!r}")
