"""The state of a taped array. It wraps an ndarray, because a subclass falls off the tape silently.

A *root* holds data. A *view* holds a parent and the operation that picks it out, and so sees every
write. The tape may share a taped root's data, which is therefore copied before a write unless
nothing else refers to it. A *constant* root is one that no taped value has been written into: it
behaves as an ndarray.

All methods that compute, write or convert are added to the class by `protocols`.
"""

from __future__ import annotations

import sys
from collections.abc import Container
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pyadjoint import OverloadedType

from tapekit.arrays import callers, plain_types
from tapekit.arrays.scan_steps import step_of
from tapekit.console import printable
from tapekit.context import THREAD
from tapekit.ir.types import Shape, Value, make_spec
from tapekit.tape.variables import Anchor, Home


class Flaw(NamedTuple):
    """A reason to refuse a variable as a control, since its gradient would mislead.

    `text` ends a sentence that begins with the control. `homes` are the recordings on which that
    holds, or None for all.
    """

    text: str
    homes: Container[Home] | None = None


_WRITTEN = Flaw(
    "was written to before the control was made, so it no longer stands for the input. Make the "
    "control first, or work on x.copy()."
)


class Array(OverloadedType):
    """An array whose operations are recorded. `tapekit.array` makes one, as does this class.

    Args:
        values: A number, an array, or a nested list. They are copied.
        name: Its label in pictures and errors.

    >>> import tapekit as tk
    >>> x = tk.Array([1.0, 2.0])
    >>> (2 * x).value
    array([2., 4.])
    """

    _shape: Shape
    _held: Value
    """Of a root: an ndarray, or a NumPy scalar if it has no axes. Not named `_data`, which
    `np.ma` reads from any object that has it."""
    _taped = True
    """Of a root: False for a constant."""
    _version = 0
    """Of a root: how often it was written to. Of a view: that count when `_variable` was made."""
    _parent: Array | None = None
    _root: Array | None = None
    _view: Any = None
    """Of a view: the operation that picks it out of its parent."""
    _writable = True
    _is_zero_dimensional = False
    """Whether it stands for an ndarray without axes, and not for a scalar. See `aliases`."""
    _known: Any = None
    """Its block variable, if that has been made."""
    _home: Home | None = None
    _slot = -1
    """Where an operation computed it. Most such arrays never need a block variable."""
    _tape: Any = None
    """The tape that computed it, which must live as long as it does."""
    _is_input = False
    """Whether `tapekit.array` made it."""
    _made_at: Any = None
    """The user's call of `tapekit.array` that made it."""
    _read_as_constant: tuple[Home, ...] = ()
    """Of a root: the recordings that took its values as constants."""
    _lent = False
    """Whether the data of this constant was handed out as a plain array."""
    _watched: Any = None
    """Of a root: the views that the next write has to store in it. See `views`."""
    _chosen_by: tuple[Array, ...] = ()
    """Of a view: the taped integers that picked it out."""
    _index: Any = None
    """Of such a view in the step of a scan: its index, through which `+=` writes in any turn."""
    _has_views = False
    _depth = 0
    """Of a view: how many views lie between it and the root, itself included."""
    _origin: Any = None
    """Of a root without a variable: what it was computed from off the tape. See `origins`."""
    _thread: int | None = None
    """Of a taped root that no tape computed: the key of the thread that made it."""
    _remains: Any = None
    """Of a root: what a paused tape still knows of it after a write. See `paused`."""
    _leaves: Any = None
    """Of a root: its variables since a write off the tape outdated a control. See `paused`."""
    _placeholder: Any = None
    """Of a root: pyadjoint's `Placeholder`, through which it is read until it is written to."""
    _name: str | None = None

    __array_priority__ = 100.0
    __hash__ = None  # type: ignore[assignment]

    def _current(self) -> Value:
        if self._parent is None:
            return self._held
        return self._view.forward(self._parent._current())

    @property
    def _variable(self) -> Any:
        """Its block variable. None until a tape has read or computed it."""
        if self._known is None and self._home is not None:
            data = self._current()
            self._known = self._home.variable(self._slot, make_spec(data.shape, data.dtype))
            if self._is_input and self._version and self._root is None:
                self._known.flaw = _WRITTEN
        return self._known

    @_variable.setter
    def _variable(self, variable: Any) -> None:
        self._known, self._home = variable, None

    @property
    def value(self) -> np.ndarray[Any, Any]:
        """The value at recording time. It is read-only, and later writes do not change it."""
        caller = sys._getframe(1)
        if callers.strips_units(caller):
            raise AttributeError("'numpy.ndarray' object has no attribute 'value'")
        if step := step_of(root_of(self)):
            step.check_read(by_program=not callers.is_in(caller, "tapekit."))
        data = self._current()
        return read_only(data if is_taped(self) else data.copy())

    @property
    def tf_name(self) -> str | None:
        """Its label in pictures and errors."""
        return self._name

    @tf_name.setter
    def tf_name(self, name: str | None) -> None:
        self._name = name
        if self._variable is not None:
            self._variable.tf_name = name

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._current().dtype
        return dtype

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    __class__ = property(plain_types.plain_class)

    def __str__(self) -> str:
        return str(self._current())

    def __format__(self, spec: str) -> str:
        return format(self._current(), spec)

    def __repr__(self) -> str:
        name = "" if self.tf_name is None else f", name={self.tf_name!r}"
        text = np.array2string(np.asarray(self._current()), separator=", ", prefix="Array(")
        return printable(f"Array({text}{name})")

    @property
    def _tapekit_anchor(self) -> Anchor:
        return Anchor(self._tape)


class Facade(OverloadedType):
    """Wraps an `Array`, and behaves as another of NumPy's types, such as `np.matrix`."""

    array: Array


def wrap(data: Value, taped: bool = True, name: str | None = None) -> Array:
    """A new root that holds `data` without a copy. No tape knows it yet."""
    array = object.__new__(Array)
    array._held, array._shape = data if data.ndim else data[()], data.shape
    if not taped:
        array._taped = False
    else:
        array._thread = THREAD.context.key
    if name is not None:
        array._name = name
    return array


def carrier(variable: Any, data: Value) -> Array:
    """A root that stands for an existing block variable, whose value is `data`."""
    array = object.__new__(Array)
    array._held, array._shape, array._variable = data, data.shape, variable
    return array


def root_of(array: Array) -> Array:
    return array if array._root is None else array._root


def is_taped(value: Any) -> bool:
    """Whether it is an `Array` and no constant. That does not depend on whether recording is on."""
    return isinstance(value, Array) and (value if value._root is None else value._root)._taped


def is_live(value: Any) -> bool:
    """Whether it is taped, and recording is on for it: what is done with it now gets a node."""
    if not (isinstance(value, Array) and (value if value._root is None else value._root)._taped):
        return False
    context = THREAD.context
    if context._annotation_enabled is None:
        return context.joins(root_of(value)._tape, root_of(value)._thread)
    if not context._annotation_enabled and (step := step_of(root_of(value))):
        step.check_read()
    return context._annotation_enabled


def read_only(value: Value) -> np.ndarray[Any, Any]:
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view
