"""NumPy, except that the float and complex arrays that it makes can take in taped values.

Such an array is a constant: it records nothing, and converts to an ndarray freely, until a taped
value is written into it. Common functions also take lists of taped values. Every other name is
NumPy's own.
"""

import sys as _sys
from contextlib import suppress as _suppress
from functools import wraps as _wraps
from types import FunctionType as _FunctionType
from types import ModuleType as _ModuleType
from typing import Any as _Any

import numpy as _np

from tapekit.arrays import buffers as _buffers
from tapekit.arrays import masked as _masked
from tapekit.arrays.adapting import adapt_libraries as _adapt_libraries
from tapekit.arrays.array import Array as _Array
from tapekit.arrays.constructors import made_of as _made_of
from tapekit.arrays.constructors import matrix
from tapekit.arrays.files import reading as _reading
from tapekit.arrays.lifting import holds_overloaded as _holds_overloaded
from tapekit.arrays.lifting import lift as _lift
from tapekit.arrays.matrices import MATRICES as _MATRICES
from tapekit.arrays.nests import holds_taped as _holds_taped
from tapekit.arrays.registry import CONSTRUCTORS as _CONSTRUCTORS
from tapekit.errors import UnsupportedError as _UnsupportedError
from tapekit.scipy._fallback import lend as _lend

# What programs build their first arrays with, from numbers, lists, masks, indices or files.
_BUILDERS = """append bincount block choose column_stack concatenate copy diag diagflat dstack eye
    frombuffer fromfile fromfunction fromstring genfromtxt geomspace hstack identity insert interp
    kron linspace load loadtxt logspace meshgrid ones outer pad repeat resize select
    stack tile tri tril triu vander vstack where zeros
    bartlett blackman hamming hanning kaiser"""
# What programs hand the lists that they have collected.
_READERS = """amax amin argmax argmin atleast_1d atleast_2d average cross cumsum diff dot max mean
    median min polyval prod std sum trapezoid var
    cumprod gradient nanmax nanmean nanmin nansum ndim ptp ravel shape size squeeze transpose"""
_SAMPLERS = """beta chisquare choice exponential gamma laplace lognormal multivariate_normal normal
    permutation rand randn random random_sample ranf sample standard_normal uniform"""

__all__ = list(_np.__all__)

globals().update({name: _buffers.buffering(getattr(_np, name)) for name in _BUILDERS.split()})
globals().update({name: _buffers.taking_lists(getattr(_np, name)) for name in _READERS.split()})
globals().update({own.__name__: ours for own, ours in _CONSTRUCTORS.items()})
apply_along_axis = _buffers.calling_back(_np.apply_along_axis, "func1d")
piecewise = _buffers.calling_back(_np.piecewise, "funclist")
globals().update({name: _reading(globals()[name]) for name in ("genfromtxt", "load", "loadtxt")})
indices = _buffers.buffering(_np.indices, indices=True)


for _name in vars(_np).keys() & globals().keys():
    if isinstance(globals()[_name], _FunctionType) and not _name.startswith("_"):
        globals()[_name].__module__ = __name__  # Pickling looks a function up there.


def asmatrix(data: _Any, dtype: _Any = None) -> _Any:
    """As NumPy's, also for a taped value or a buffer."""
    return matrix(data, dtype, copy=False)


def ndenumerate(arr: _Any) -> _Any:
    """As NumPy's, also for a taped value."""
    if not _holds_taped([arr]):
        return _np.ndenumerate(arr)
    array = _lift(arr)
    return ((index, array[index]) for index in _np.ndindex(array.shape))


class vectorize(_np.vectorize):
    """As NumPy's. With taped arguments it is a loop over their entries, as NumPy's is inside."""

    def __call__(self, *args: _Any, **kwargs: _Any) -> _Any:
        if self.signature or self.excluded or not callable(self.pyfunc):
            return _made_of((args, kwargs), super().__call__(*args, **kwargs))
        if not _holds_taped((args, kwargs)):
            plain = _np.vectorize(_buffers.watched(self.pyfunc), self.otypes, cache=self.cache)
            with _suppress(_buffers.MetTapedValue):
                return _made_of((args, kwargs), plain(*args, **kwargs))
        arrays = _np.broadcast_arrays(*map(_lift, (*args, *kwargs.values())))
        results = [
            self.pyfunc(*entries[: len(args)], **dict(zip(kwargs, entries[len(args) :])))
            for entries in zip(*(array.ravel() for array in arrays))
        ]
        is_tuple = len(results) > 0 and isinstance(results[0], tuple)
        columns = list(zip(*results)) if is_tuple else [results]
        outputs = [
            _CONSTRUCTORS[_np.array](column, dtype).reshape(arrays[0].shape)
            for column, dtype in zip(columns, self.otypes or map(_first_type, columns))
        ]
        return tuple(outputs) if is_tuple else outputs[0]


def _first_type(results: _Any) -> _Any:
    """NumPy gives all results the type of the first. That matters only for an integer."""
    if not results or (dtype := _lift(results[0]).dtype).kind not in "biu":
        return None
    if _holds_taped([result for result in results if _lift(result).dtype.kind in "fc"]):
        raise _UnsupportedError(
            "The first result of this vectorized function is an integer, so NumPy would truncate "
            "all the others. Pass otypes=[float] to np.vectorize, or return 0.0 in place of 0."
        )
    return dtype


class _Grid:
    def __init__(self, grid: _Any) -> None:
        self._grid = grid

    def __getitem__(self, key: _Any) -> _Any:
        return _buffers.as_buffer(self._grid[key], indices=True)


class _Joiner:
    """`r_` and `c_`."""

    def __init__(self, own: _Any, shaped: _Any) -> None:
        self._own, self._shaped = own, shaped

    def __getitem__(self, key: _Any) -> _Any:
        parts = key if isinstance(key, tuple) else (key,)
        if isinstance(parts[0], str) or not _holds_overloaded(parts):
            return _buffers.as_buffer(self._own[key])
        return _np.concatenate(list(map(self._piece, parts)), self._own.axis)

    def _piece(self, part: _Any) -> _Any:
        if isinstance(part, _MATRICES):
            return part
        return self._shaped(_np.r_[part] if isinstance(part, slice) else _lift(part))


mgrid, ogrid = _Grid(_np.mgrid), _Grid(_np.ogrid)
r_ = _Joiner(_np.r_, _np.atleast_1d)
c_ = _Joiner(_np.c_, lambda a: a if a.ndim > 1 else _np.reshape(a, (-1, 1)))


def _plain(value: _Any) -> _Any:
    return _np.asarray(value) if isinstance(value, _Array) else value


def _samplers(owner: _Any) -> dict[str, _Any]:
    names = [name for name in _SAMPLERS.split() if hasattr(owner, name)]

    def shuffle(*args: _Any, **kwargs: _Any) -> None:
        # NumPy would swap the rows of any other type through views, and so repeat them.
        owner.shuffle(*map(_plain, args), **{name: _plain(a) for name, a in kwargs.items()})

    samplers = {name: _buffers.buffering(getattr(owner, name)) for name in names}
    normal, uniform = samplers["normal"], samplers["uniform"]
    bound = int(isinstance(owner, type))  # Methods get the generator first.

    def scaled(sampler: _Any, names: tuple[str, str], of_unit: _Any) -> _Any:
        """A sample with taped parameters is a function of the same draws."""

        @_wraps(sampler)
        def sample(*args: _Any, **kwargs: _Any) -> _Any:
            if not _holds_taped((args, kwargs)):
                return sampler(*args, **kwargs)
            given = dict(zip((*names, "size"), args[bound:])) | kwargs
            a, b = _lift(given.pop(names[0], 0.0)), _lift(given.pop(names[1], 1.0))
            if given.get("size") is None:
                given["size"] = _np.broadcast_shapes(a.shape, b.shape) or None
            return of_unit(a, b, sampler(*args[:bound], **given))

        return sample

    return samplers | {
        "shuffle": shuffle,
        "normal": scaled(normal, ("loc", "scale"), lambda a, b, unit: a + b * unit),
        "uniform": scaled(uniform, ("low", "high"), lambda a, b, unit: a + (b - a) * unit),
    }


def _sampling(kind: type) -> type:
    return type(kind.__name__, (kind,), {**_samplers(kind), "__module__": f"{__name__}.random"})


def _default_rng(seed: _Any = None) -> _Any:
    return _Generator(_np.random.default_rng(seed).bit_generator)


_Generator = _sampling(_np.random.Generator)
random = _ModuleType(f"{__name__}.random", _np.random.__doc__)
vars(random).update({name: getattr(_np.random, name) for name in _np.random.__all__})
vars(random).update(
    _samplers(_np.random), default_rng=_default_rng, RandomState=_sampling(_np.random.RandomState)
)

fft = _ModuleType(f"{__name__}.fft", _np.fft.__doc__)
vars(fft).update({name: getattr(_np.fft, name) for name in _np.fft.__all__})
vars(fft).update({name: _buffers.buffering(vars(fft)[name]) for name in ("fftfreq", "rfftfreq")})

ma = _masked.namespace(f"{__name__}.ma")

# So that `from tapekit.numpy.linalg import solve` works, as it does for a package.
__path__: list[str] = []
_sys.modules.update({module.__name__: module for module in (random, fft, ma)})
_lend(__name__)
_adapt_libraries()


def __getattr__(name: str) -> _Any:
    # From here on, NumPy's `bool`, `any` or `round` may hide Python's in this module.
    value = globals()[name] = getattr(_np, name)
    return value


def __dir__() -> list[str]:
    return dir(_np)
