"""Recorded calls of functionals and transforms, where they hold a tape or a user's function."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tapekit.pickling import objects, traces
from tapekit.pickling.recordings import SavedPath
from tapekit.tape.compiling import compiled
from tapekit.tape.path import Path
from tapekit.tape.tape import Tape
from tapekit.transforms.cuts import OnTape
from tapekit.transforms.functionals import Retraced
from tapekit.transforms.ops import Evaluate


def reduce(memo: dict[int, Any] | None, value: Any) -> objects.Reduced:
    """Further rules for `objects.dumps`. `memo` is that of `deepcopy`, and None for a pickle."""
    if type(value) is Evaluate:  # Its graph is to be that of the new cut.
        return Evaluate, (value.cut, value.name)
    if type(value) is Retraced:
        return _reduce_retraced(value, memo)
    if type(value) is OnTape:
        return _reduce_on_tape(value, memo)
    return None


def _reduce_retraced(cut: Any, memo: dict[int, Any] | None) -> objects.Reduced:
    retracer, closed_over = cut._record.args
    function = traces.function_for_a_copy(retracer, bool(closed_over), memo)
    record = partial(cut._record.func, retracer._replace(function=function), [])
    return Retraced, (cut._branches[0][0], record)


def _reduce_on_tape(cut: OnTape, memo: dict[int, Any] | None) -> objects.Reduced:
    path, others = cut.path, cut.slots[len(cut.path.inputs) :]
    # Each visit sets all inputs.
    unset = {
        s: np.broadcast_to(np.zeros((), x.dtype), x.shape)[()]
        for s, x in zip(cut.slots, cut.inputs)
    }
    with path.store.turns.lock:
        recording = SavedPath.of(cut.tape, path, unset, others)
        return _on_tape, objects.dumps(recording, path.store, partial(reduce, memo))


def _on_tape(data: bytes, outside: list[Any]) -> OnTape:
    tape = Tape()
    store = tape._recorder.store
    recording = objects.loads(data, outside, store)
    recording.fill(tape)
    path = Path(store, recording.inputs, recording.outputs)
    path = compiled(path) if recording.is_compiled else path
    return OnTape(tape, path, recording.others, (), is_shared=False)
