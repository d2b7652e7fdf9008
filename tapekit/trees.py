"""Nested dicts, tuples, lists, named tuples and dataclasses, as a list of leaves and a structure.

A *leaf* is a number, an array of numbers, a taped value or a control. All else is a *setting*,
which the structure keeps: a text, None, a bool or a mask, a function, any other object, and a field
that is declared `int` or has `metadata={"static": True}`.

A dataclass is rebuilt without its `__init__`, whose checks and conversions are not meant for
derivatives or taped values. One that *derives* further attributes from its fields is the exception.
Those are no leaves, and its constructor computes them again, so that they follow the fields.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from enum import Enum
from functools import cached_property
from numbers import Integral, Number
from typing import Any

import numpy as np
from pyadjoint import Control, OverloadedType, stop_annotating

from tapekit.errors import InputError

_AROUND_INT = {"class", "typing", "tuple", "Tuple", "list", "List", "Optional", "None"}


class Leaf:
    """The `kind` of a structure that is one leaf."""


class Setting:
    """The `kind` of a structure that is one setting."""


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """All of a tree but its leaves. It pickles if its classes and its settings do."""

    kind: Any
    """The class of a container, or `Leaf`, or `Setting`."""
    path: str
    """Where it lies in the whole, as in "layers[0].weight"."""
    children: dict[Any, Structure] = dataclasses.field(default_factory=dict)
    kept: Any = None
    """A setting itself, or an empty copy of a dict."""
    derived: tuple[str, ...] = ()
    """The attributes that a dataclass computes from its fields."""
    snapshot: Any = None
    """A setting as it was, since the user may write into it."""

    @property
    def paths(self) -> list[str]:
        """The name of each leaf."""
        if self.kind is Leaf:
            return [self.path]
        return [path for child in self.children.values() for path in child.paths]

    def changed_settings(self, other: Structure) -> list[str]:
        """The paths at which the two differ in a setting."""
        mine, theirs = dict(self._settings()), dict(other._settings())
        both = (path for path in mine.keys() & theirs.keys())
        return [
            *mine.keys() ^ theirs.keys(),
            *[p for p in both if not _is_same(theirs[p], mine[p])],
        ]

    def _settings(self) -> Iterator[tuple[str, Any]]:
        if self.kind is Setting:
            yield self.path, self.snapshot
        for child in self.children.values():
            yield from child._settings()

    def rebuild(self, leaves: Iterable[Any], is_point: bool = True) -> Any:
        """The tree with these leaves. Unless they are a point, derived attributes are None."""
        leaves, count = list(leaves), len(self.paths)
        if len(leaves) != count:
            raise InputError(f"Expected {count} values, and got {len(leaves)}.")
        return self._built(iter(leaves), is_point)

    def _built(self, leaves: Iterator[Any], is_point: bool) -> Any:
        if self.kind is Leaf:
            return next(leaves)
        if self.kind is Setting:
            return self.kept
        parts = {key: child._built(leaves, is_point) for key, child in self.children.items()}
        if self.kept is not None:
            tree = copy(self.kept)
            tree.update(parts)
            return tree
        if issubclass(self.kind, list | tuple):
            return getattr(self.kind, "_make", self.kind)(parts.values())
        if self.derived and is_point:
            return self.kind(**parts)
        tree = object.__new__(self.kind)
        for name, part in (parts | dict.fromkeys(self.derived)).items():
            object.__setattr__(tree, name, part)
        return tree

    def leaves_of(
        self, tree: Any, what: str = "value", is_point: bool = True, is_partial: bool = False
    ) -> list[Any]:
        """What `tree` has at the place of each leaf. `what` names it in errors.

        A point has to have the same settings. In a direction or a bound, they are not read. If
        `is_partial`, a number or None stands for all leaves below it, and a missing key for None.
        """
        where = f"The {what} of {self.path}" if self.path else f"The {what}"
        if self.kind is Leaf:
            is_array = _is_leaf(tree) or _is_tensor(tree)
            if is_point and _parts(tree) is None and not is_array:
                raise InputError(f"{where} must be a number or an array, and is {tree!r}.")
            return [tree]
        if self.kind is Setting:
            if is_point and not _is_same(tree, self.snapshot):
                raise InputError(
                    f"{self.path} is a fixed setting. It was {self.snapshot!r}, and is now "
                    f"{tree!r}. Trace the function again with the new one."
                )
            return []
        if is_partial and (tree is None or (_is_leaf(tree) and not np.ndim(tree))):
            return [tree] * len(self.paths)
        parts = self._parts_of(tree)
        if parts is None:
            raise InputError(
                f"{where} must be {self._described()}, and is a {type(tree).__name__}."
            )
        missing = [
            key
            for key, child in self.children.items()
            if key not in parts and (is_point or child.paths)
        ]
        unknown = [key for key in parts if key not in self.children]
        if unknown or (missing and not (is_partial and self.kept is not None)):
            found = f"has the unknown key {unknown[0]!r}" if unknown else f"lacks {missing[0]!r}"
            found = f"has {len(parts)} items" if _is_sequence(self.kind) else found
            raise InputError(f"{where} must be {self._described()}, and {found}.")
        if is_point and self.derived:
            flatten(tree, self.path)  # It refuses derived attributes that are out of date.
        return [
            leaf
            for key, child in self.children.items()
            if key in parts or child.paths
            for leaf in child.leaves_of(parts.get(key), what, is_point, is_partial)
        ]

    def _parts_of(self, tree: Any) -> dict[Any, Any] | None:
        """None for a tree of another kind. Lists, tuples and arrays may stand for each other."""
        if _is_sequence(self.kind):
            fits = isinstance(tree, list | tuple) or (_is_leaf(tree) and np.ndim(tree) > 0)
            return dict(enumerate(tree)) if fits else None
        if self.kept is not None:
            return _parts(tree) if isinstance(tree, Mapping) else None
        if type(tree) is not self.kind:
            return None
        return {name: getattr(tree, name) for name in self.children if hasattr(tree, name)}

    def _described(self) -> str:
        if _is_sequence(self.kind):
            return f"a {self.kind.__name__} of {len(self.children)}"
        if self.kept is not None:
            return f"a dict with the keys {', '.join(map(repr, self.children))}"
        return f"a {self.kind.__name__}"


def flatten(
    tree: Any,
    path: str = "",
    is_leaf: Callable[[Any], bool] | None = None,
    fixes_integers: bool = True,
) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, in the order of its keys and fields, and the rest of it.

    The names of the leaves begin with `path`. `is_leaf` may take further values for leaves.
    Unless it `fixes_integers`, a field that is declared `int` is a leaf too.
    """
    if _is_leaf(tree) or (is_leaf is not None and is_leaf(tree)):
        return [tree], Structure(Leaf, path)
    parts = _parts(tree)
    if parts is None:
        return [], _setting(tree, path)
    leaves, children = [], {}
    for key, part in parts.items():
        below = _joined(path, key)
        if _is_declared_fixed(tree, key, part, fixes_integers):
            children[key] = _setting(part, below)
        else:
            found, children[key] = flatten(part, below, is_leaf, fixes_integers)
            leaves += found
    if isinstance(tree, Mapping):
        empty = copy(tree) if isinstance(tree, dict) else {}
        empty.clear()
        return leaves, Structure(type(empty), path, children, empty)
    structure = Structure(type(tree), path, children, derived=_derived(tree, parts))
    if structure.derived:
        _check_derived(tree, leaves, structure)
    return leaves, structure


def _setting(value: Any, path: str) -> Structure:
    is_mutable = isinstance(value, np.ndarray | list | dict | set) or _is_sparse(value)
    return Structure(Setting, path, kept=value, snapshot=value.copy() if is_mutable else value)


def _is_sparse(value: Any) -> bool:
    return hasattr(type(value), "tocsr")


def is_container(value: Any) -> bool:
    """Whether `flatten` looks into it."""
    return _parts(value) is not None


def has_names(tree: Any) -> bool:
    """Whether it is or holds a dict, a named tuple or a dataclass."""
    return any(map(has_names, tree)) if _is_sequence(type(tree)) else is_container(tree)


def _is_sequence(kind: type) -> bool:
    return issubclass(kind, list | tuple) and not hasattr(kind, "_fields")


def _is_tensor(value: Any) -> bool:
    """One of a framework's, which `as_function` takes in place of a leaf."""
    return hasattr(value, "shape") and hasattr(value, "__array__") and type(value) is not np.ndarray


def _is_leaf(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iufc"
    if isinstance(value, bool | Enum):
        return False
    if isinstance(value, OverloadedType | Control | Number):
        return True
    is_foreign_array = hasattr(type(value), "__dlpack__")  # As those of PyTorch and JAX are.
    return is_foreign_array and bool(
        re.search("float|int|complex", str(getattr(value, "dtype", "")))
    )


def _parts(tree: Any) -> dict[Any, Any] | None:
    """By key, position or field. None for what is no container."""
    if isinstance(tree, OverloadedType | type):
        return None
    if isinstance(tree, list | tuple):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree))
    if isinstance(tree, Mapping):
        return None if _is_sparse(tree) else dict(tree)  # SciPy's `dok_array` is a dict.
    if not dataclasses.is_dataclass(tree):
        return None
    is_computing = hasattr(tree, "__post_init__")
    names = [field.name for field in dataclasses.fields(tree) if field.init or not is_computing]
    return {name: getattr(tree, name) for name in names if hasattr(tree, name)}


def _joined(path: str, key: Any) -> str:
    if isinstance(key, str) and key.isidentifier():
        return f"{path}.{key}" if path else key
    return f"{path}[{key!r}]"


def _is_declared_fixed(tree: Any, name: Any, value: Any, fixes_integers: bool) -> bool:
    """Whether a field is static, or is declared to hold integers and does."""
    field = getattr(type(tree), "__dataclass_fields__", {}).get(name)
    if field is not None and field.metadata.get("static"):
        return True
    if not fixes_integers:
        return False
    declared = field.type if field else getattr(type(tree), "__annotations__", {}).get(name, "")
    words = set(re.findall(r"\w+", str(getattr(declared, "__forward_arg__", declared))))
    return words - _AROUND_INT == {"int"} and all(
        isinstance(leaf, Integral) for leaf in flatten(value)[0]
    )


def _derived(tree: Any, parts: dict[Any, Any]) -> tuple[str, ...]:
    if not dataclasses.is_dataclass(tree):
        return ()
    names = [*(field.name for field in dataclasses.fields(tree)), *getattr(tree, "__dict__", ())]
    return tuple(
        name
        for name in dict.fromkeys(names)
        if name not in parts and not name.startswith("__") and hasattr(tree, name)
        if not isinstance(getattr(type(tree), name, None), cached_property)
    )


def _check_derived(tree: Any, leaves: list[Any], structure: Structure) -> None:
    """The constructor has to give the same numbers again, or the function would get others."""
    kind = structure.kind.__name__
    refusal = (
        f"A {kind} is made again from its fields, so that {', '.join(structure.derived)} can "
        f"follow them. That {{}}. Make each such attribute a property, or an ordinary field."
    )
    with stop_annotating():
        try:
            again = structure.rebuild(map(copy, leaves))
        except TypeError as error:
            raise InputError(refusal.format("fails")) from error
        for name in (*structure.children, *structure.derived):
            old, new = (flatten(getattr(each, name, None))[0] for each in (tree, again))
            if len(old) != len(new) or not all(map(_is_close, old, new)):
                raise InputError(refusal.format(f"changes {_joined(structure.path, name)}"))


def _is_close(old: Any, new: Any) -> bool:
    return np.shape(old) == np.shape(new) and bool(np.allclose(old, new, 1e-6, 0, equal_nan=True))


def _is_same(new: Any, old: Any) -> bool:
    if new is old:
        return True
    if _is_sparse(old):
        return _is_sparse(new) and new.shape == old.shape and not (new != old).nnz
    if (parts := _parts(old)) is not None:
        others = _parts(new) or {}
        return others.keys() == parts.keys() and all(_is_same(others[k], parts[k]) for k in parts)
    return bool(np.array_equal(new, old) if hasattr(old, "shape") else np.all(new == old))
