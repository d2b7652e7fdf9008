"""Holds a program's functional against differences of the program itself, which no tape sees."""

import numpy as np
import pyadjoint
import pytest
from comparisons import entries, recording

import tapekit as tk


def recorded(program, start, tape=None, library=tk):
    with recording(tape or tk.Tape()) as tape:
        control = pyadjoint.Control(m := start._ad_copy())
        return library.ReducedFunctional(program(m), control, tape=tape)


def assert_right(program, start, point, direction, tolerance=1e-4, **options):
    """The gradient where it was recorded, and then the value and the gradient elsewhere."""
    f = recorded(program, start, **options)
    with pyadjoint.set_working_tape(f.tape), pyadjoint.stop_annotating():
        found = [entries(f.derivative()) @ entries(direction), float(f(point))]
        found.append(entries(f.derivative()) @ entries(direction))
    with pyadjoint.stop_annotating():

        def at(m, step):
            return float(program(m._ad_add(direction._ad_mul(step))))

        slopes = [(at(m, 1e-4) - at(m, -1e-4)) / 2e-4 for m in (start, point)]
        expected = [slopes[0], at(point, 0), slopes[1]]
    np.testing.assert_allclose(found, expected, tolerance, 1e-6 * np.max(np.abs(expected)))


def assert_refused(program, start, words, point=None, **options):
    """By the gradient or, given a `point`, by the replay. Asking again changes nothing."""
    f = recorded(program, start, **options)
    for _ in range(2):
        with pytest.raises(tk.TapeError, match=words) as caught:
            f.derivative() if point is None else f(point)
    return str(caught.value)
