"""Words a refusal: what the user called, and what to call instead."""

from __future__ import annotations

import re
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import Any

import numpy as np

from tapekit.arrays import callers, nests
from tapekit.arrays.registry import CONSTRUCTORS, FUNCTIONS
from tapekit.ops.rules import RULES

ON_PURPOSE = "To leave the tape on purpose, use x.value or tapekit.stop_gradient(x)."
_STACK = "Join the list of taped values with np.stack first."
_PRIMITIVE = "give it its rules with tapekit.primitive"

_COMPUTING = "math.", "cmath.", "np.", "scipy."
_OF_MATH = {"pow": "power", "fsum": "sum", "phase": "angle", "lgamma": "gammaln", "dist": "hypot"}
_RECORDED_BY_IMPORT = {
    *(f"np.{name}" for name in ("asmatrix", "c_", "matrix", "ndenumerate", "r_", "vectorize")),
    *(f"np.random.{name}" for name in ("normal", "uniform")),
}
"""`tapekit.numpy` records these, beside its constructors and what has a taped version."""

_NAMESAKES = {
    "np.ma": ("np",),
    "np.lib.scimath": ("np",),
    "scipy.fftpack": ("scipy.fft",),
    "scipy.linalg": ("np.linalg",),
    "scipy.sparse.linalg": ("scipy.linalg",),
    "scipy.special": ("np",),
}
"""For a module, those in which a function of the same name does the same."""

NEAREST = {
    "np.allclose": "assert_allclose assert_almost_equal assert_array_almost_equal",
    "np.array_equal": "assert_array_equal assert_equal",
    "np.histogram": "histogram2d histogramdd",
    "np.interp": "splrep UnivariateSpline InterpolatedUnivariateSpline LinearTriInterpolator",
    "np.lib.stride_tricks.sliding_window_view": "as_strided",
    "np.linalg.eigh": "eig_banded eigh_tridiagonal schur",
    "np.linalg.eigvalsh": "eigvals_banded eigvalsh_tridiagonal",
    "np.linalg.lstsq": "lsq_linear lsqr lsmr nnls chebfit legfit lagfit hermfit hermefit",
    "np.linalg.norm": "euclidean minkowski",
    "np.linalg.pinv": "pinvh",
    "np.linalg.solve": "solve_circulant solve_toeplitz solve_sylvester",
    "np.linalg.svd": "null_space orth polar svds",
    "np.polyfit": "polyfit linregress detrend",
    "np.polyval": "polyval poly1d Polynomial",
    "np.polynomial.chebyshev.chebvander": "chebval",
    "np.polynomial.hermite.hermvander": "hermval",
    "np.polynomial.hermite_e.hermevander": "hermeval",
    "np.polynomial.laguerre.lagvander": "lagval",
    "np.polynomial.legendre.legvander": "legval",
    "np.unique": "unique_all unique_counts unique_inverse unique_values",
    "scipy.fft.rfft": "periodogram welch",
    "scipy.integrate.cumulative_trapezoid": "cumulative_simpson",
    "scipy.integrate.quad": "quad_vec dblquad tplquad nquad tanhsinh cubature",
    "scipy.integrate.simpson": "romb",
    "scipy.integrate.solve_ivp": "RK23 RK45 DOP853 Radau BDF LSODA lsim",
    "scipy.interpolate.RegularGridInterpolator": "griddata",
    "scipy.interpolate.make_interp_spline": "make_splrep make_lsq_spline make_smoothing_spline",
    "scipy.linalg.cholesky": "cholesky_banded ldl",
    "scipy.linalg.expm": "expm_frechet funm",
    "scipy.linalg.lu_factor": "lu",
    "scipy.linalg.solveh_banded": "cho_solve_banded",
    "scipy.linalg.sqrtm": "fractional_matrix_power",
    "scipy.ndimage.map_coordinates": "affine_transform rotate shift zoom",
    "scipy.optimize.brentq": "roots root_scalar toms748",
    "scipy.optimize.fsolve": "fixed_point broyden1 broyden2 newton_krylov anderson solve_bvp",
    "scipy.signal.convolve": "savgol_filter upfirdn",
    "scipy.signal.lfilter": "filtfilt sosfilt sosfiltfilt",
    "scipy.sparse.linalg.eigsh": "lobpcg",
    "scipy.sparse.linalg.gmres": "bicg gcrotmk qmr tfqmr",
    "scipy.special.gammaln": "binom factorial poch",
    "scipy.special.iv": "i0e i1e ive",
    "scipy.special.jv": "jve spherical_jn",
    "scipy.special.kv": "k0e k1e kve",
}
"""For a function that is recorded, those without a taped version that it can often stand in for."""


def _found(name: str) -> Any:
    """The function of a dotted name, or None."""
    module, _, function = re.sub(r"^np\.", "numpy.", name).rpartition(".")
    with suppress(ImportError, ValueError):
        return getattr(import_module(module), function, None)
    return None


def _has_rule(function: Any) -> bool:
    if isinstance(function, np.ufunc):
        import_module("tapekit.arrays.functions.special")
    return callable(function) and (function in FUNCTIONS or function in RULES)


def stand_in(name: str) -> str | None:
    """The name under which tapekit has a function that records where the library's does not."""
    ours = re.sub(r"^np\.", "numpy.", name)
    module, _, function = ours.rpartition(".")
    if not module.startswith(("numpy", "scipy.")):
        return None
    with suppress(ImportError):
        own = _found(name)
        if vars(import_module(f"tapekit.{module}")).get(function, own) is own:
            return None
        is_builder = own in CONSTRUCTORS or name in _RECORDED_BY_IMPORT or _has_rule(own)
        if is_builder or module.startswith("scipy."):
            return f"tapekit.{ours}"
    return None


def _recorded_as(name: str) -> str | None:
    has_rule = _has_rule(_found(name))
    if has_rule and name.startswith("np."):  # It dispatches by itself.
        return name
    return stand_in(name) or (name if has_rule else None)


def _nearest(name: str) -> str | None:
    module, _, function = name.rpartition(".")
    for other in _NAMESAKES.get(module, ()):
        if recorded := _recorded_as(f"{other}.{function}"):
            return recorded
    for taped, others in NEAREST.items():
        if name.endswith(tuple(f".{other}" for other in others.split())):
            return _recorded_as(taped) or taped
    return None


def without_rule(name: str) -> str:
    """The remedy for a function that has no taped version."""
    if (nearest := _nearest(name)) is not None:
        return f"Use {nearest} if it serves, or else {_PRIMITIVE}."
    return f"Write it with functions that are taped, or {_PRIMITIVE}."


def replacement(name: str) -> str | None:
    """What does the same as the function `name` and is recorded, as a sentence."""
    module, _, function = name.rpartition(".")
    if module.startswith("skfem"):
        return "Import scikit-fem's names from tapekit.skfem, or use tapekit.install_import_hook."
    if module in ("math", "cmath"):
        function = re.sub("^a(?=sin|cos|tan)", "arc", _OF_MATH.get(function, function))
        names = (f"{library}.{function}" for library in ("np", "scipy.special"))
        return next((f"Use {each}." for each in names if _has_rule(_found(each))), None)
    if module == "ndarray":
        same = f", or use np.{function}" if _has_rule(_found(f"np.{function}")) else ""
        return f"Make the plain array with tapekit.numpy{same}."
    if name in ("np.float64", "np.complex128"):
        return "Leave it out: taped values are in double precision already."
    if module == "np" and function in np.sctypeDict and np.dtype(function).kind in "biufc":
        return f"Use x.astype({name})."
    if module == "scipy.stats.norm":
        return "Use tapekit.scipy.stats.norm."
    return None if (ours := stand_in(name)) is None else f"Use {ours}."


def for_conversion(caller: FrameType, target: str) -> str:
    """Why a taped value is not given to `caller` as `target`, and what to do."""
    name = callers.called_function(caller)
    frames, user = callers.library_frames(caller)
    frames = [frame for frame in frames if not callers.is_in(frame, "tapekit.arrays")]
    remedy = _remedy(name, frames, user, target)
    outer = callers.outside_packages(user)
    if outer is not None and outer is not user and (called := callers.callee(outer)) is not None:
        place = f"{user.f_globals.get('__name__')}, line {user.f_lineno}"
        remedy = f"Either {_PRIMITIVE}, or edit {place}. There: {remedy}"
        name = callers.public_name(called)
    return (
        f"{name or 'This line'} would turn a taped value into {target}, and lose its derivative. "
        f"{remedy} {ON_PURPOSE}"
    )


def _remedy(name: str | None, frames: list[FrameType], user: FrameType, target: str) -> str:
    ours = name and stand_in(name)
    is_ours = (ours and callers.callee(user) is _found(ours)) or (
        frames and callers.is_in(frames[-1], "tapekit.")
    )
    advice = None if name is None or is_ours else replacement(name)
    is_taped = name is not None and _recorded_as(name) is not None
    if is_taped and _gets_list(name, frames):
        return _STACK if advice is None else f"{advice[:-1]}, or {_STACK[0].lower()}{_STACK[1:]}"
    if advice is not None:
        return advice
    if frames and callers.is_in(frames[-1], "scipy.sparse._") and not is_taped:
        return (
            "SciPy's own matrices and functions cannot take in a taped value. With `from "
            "tapekit.scipy import sparse`, assign into a copy `sparse.lil_matrix(A)` made while "
            "recording, and write `sparse.csr_array(A) * x` for A.multiply(x)."
        )
    if frames and callers.is_in(frames[-1], "numpy.ma.") and not (name and _nearest(name)):
        return "Masked arrays are not recorded. Use np.where, or to draw one, tapekit.numpy.ma."
    if is_taped:
        return f"It is recorded, but not by this argument. Pass a plain one, or {_PRIMITIVE}."
    if name is None and not frames and callers.is_operating(user):
        return _STACK  # An operator hands a taped operand itself over to the tape.
    if target == "a Python number" and not frames and not (name or "").startswith(_COMPUTING):
        return "Go on with the Array itself, which computes as a number does."
    return without_rule(name or "")


def _gets_list(name: Any, frames: list[FrameType]) -> bool:
    """Whether the function that the user called has its taped values in a list."""
    if not frames:  # A compiled one that dispatches would have found any other.
        function = _found(name)
        return isinstance(function, np.ufunc) or hasattr(function, "_implementation")
    code, arguments = frames[-1].f_code, frames[-1].f_locals
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    is_function = callers.is_in(frames[-1], "numpy") and "self" not in names
    return is_function and any(
        isinstance(value, list | tuple) and nests.holds_taped(value)
        for value in map(arguments.get, names)
    )
