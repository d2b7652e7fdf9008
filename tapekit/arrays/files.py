"""Remembers the origins of taped values that a recording saves to a file, so that a functional
raises if the recording loads them again as constants."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
from pyadjoint import annotate_tape, get_working_tape

from tapekit.arrays import nests, origins
from tapekit.graph.origins import Origin
from tapekit.tape.working import recorder_of

WRITERS = {np.save: ".npy", np.savez: ".npz", np.savez_compressed: ".npz", np.savetxt: ""}
"""With the ending that each gives a name that lacks it."""

_SAVED: WeakKeyDictionary[Any, dict[Any, list[Origin]]] = WeakKeyDictionary()
"""For each recorder, what its files were written from."""


def _key(args: Any, kwargs: Any, ending: str = "") -> Any:
    file = args[0] if args else kwargs.get("file", kwargs.get("fname"))
    if not isinstance(file, str | os.PathLike):
        if not isinstance(getattr(file, "name", None), str):
            return ref(file) if hasattr(file, "seek") else None
        file, ending = file.name, ""
    return os.path.realpath(file).removesuffix(ending) + ending


def note_saved(writer: Any, args: Any, kwargs: Any) -> None:
    saved = _SAVED.setdefault(recorder_of(get_working_tape()), {})
    sources = origins.of(list(nests.leaves((args, kwargs))))
    saved.setdefault(_key(args, kwargs, WRITERS[writer]), []).extend(sources)


def reading(load: Callable[..., Any]) -> Callable[..., Any]:
    """`load`, whose results a functional refuses if they were saved from its controls."""

    @wraps(load)
    def read(*args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        saved = annotate_tape() and _SAVED and _SAVED.get(recorder_of(get_working_tape()))
        if not (saved and (sources := saved.get(_key(args, kwargs)))):
            return result
        if isinstance(result, np.lib.npyio.NpzFile):
            result.__class__, vars(result)["_sources"] = _Archive, list(sources)
            return result
        return origins.marked(result, sources, f"np.{load.__name__}")

    return read


class _Archive(np.lib.npyio.NpzFile[Any]):
    _sources: list[Origin]

    def __getitem__(self, key: str) -> Any:
        return origins.marked(super().__getitem__(key), self._sources, "np.load")
