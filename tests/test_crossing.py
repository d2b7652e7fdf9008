"""`array` and `from_array` on a type of the user's own. tests/clients has the real clients."""

import numpy as np
import pytest
from pyadjoint import OverloadedType

import tapekit as tk
from tapekit.errors import InputError


class Pair(OverloadedType):
    def __init__(self, entries):
        super().__init__()
        self.entries = np.array(entries, float)

    def _ad_copy(self):
        return Pair(self.entries)

    _ad_create_checkpoint = _ad_copy

    def _ad_restore_at_checkpoint(self, checkpoint):
        return checkpoint

    @classmethod
    def _ad_init_object(cls, other):
        return other

    def __iadd__(self, other):
        self.entries += other.entries
        return self

    @staticmethod
    def _ad_to_list(pair):
        return pair.entries.tolist()

    @staticmethod
    def _ad_assign_numpy(pair, source, offset):
        pair.entries[:] = source[offset : offset + 2]
        return pair, offset + 2


def test_all_sweeps_cross_both_ways():
    with tk.push_tape():
        m = Pair([0, 0])
        there = tk.from_array(tk.array(m) ** 2, m)
        J = np.sum(tk.array(there) ** 2)
    f, x, h = tk.ReducedFunctional(J, tk.Control(m)), np.array([1.0, 2.0]), np.array([3.0, -1.0])
    assert f(Pair(x)) == 17
    assert f.tlm(Pair(h)) == 4 * x**3 @ h
    assert np.array_equal(f.derivative().entries, 4 * x**3)
    assert np.array_equal(f.jacobian(), 4 * x**3)
    assert np.array_equal(f.hessian(Pair(h)).entries, 12 * x**2 * h)


@pytest.mark.parametrize("like", [Pair([0, 0]), tk.array([0, 0]), tk.AdjFloat(0)])
def test_one_number_fills_all_entries(like):
    with tk.push_tape():
        k = tk.array(3.0)
        entries = tk.array(tk.from_array(k, like))
        J = np.sum(entries**2)
    assert tk.compute_gradient(J, tk.Control(k)) == 6 * entries.size


def test_a_later_write_reaches_neither_side():
    with tk.push_tape():
        x = tk.array([1.0, 2.0])
        y = 2 * x
        pair = tk.from_array(y, Pair([0, 0]))
        y[0] = 0
        z = tk.array(pair)
        z[1] = 0
        J = np.sum(tk.array(pair)) + np.sum(z)
    assert np.array_equal(tk.compute_gradient(J, tk.Control(x)), [4, 2])


def test_crossings_before_the_recording_are_refused():
    m, x = Pair([1, 2]), tk.array([1.0, 2.0])
    entries, pair = 2 * tk.array(m), tk.from_array(x, m)
    with tk.push_tape():
        J = np.sum(entries * tk.array(m)) + np.sum(tk.array(pair))
    for control in m, x:
        with pytest.raises(InputError, match="before recording started"):
            tk.compute_gradient(J, tk.Control(control))


def test_data_may_be_written_in_place_and_a_control_may_not():
    m, data = Pair([1, 1]), Pair([0, 0])
    with tk.push_tape():
        J = 0
        for step in 1, 2:
            data.entries[:] = step
            J = J + np.sum(tk.array(m) * tk.array(data))
        m.entries *= 2
        doubled = np.sum(tk.array(m))
    f = tk.ReducedFunctional(J, tk.Control(m), prune_replay=True)
    assert f(Pair([2, 3])) == 15
    assert np.array_equal(f.derivative().entries, [3, 3])
    g = tk.ReducedFunctional(doubled, tk.Control(m))
    for call in g.derivative, lambda: g(Pair([5, 5])):
        with pytest.raises(tk.TapeError, match="changed off the tape"):
            call()


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="takes 2 real entries"):
        tk.from_array([1, 2, 3], Pair([0, 0]))
    with pytest.raises(InputError, match="No derivative passes through a str"):
        tk.from_array(1, "u")
    with pytest.raises(tk.TapeError, match="_ad_to_list"):
        tk.array(OverloadedType())
    with pytest.raises(InputError, match="no amount"):
        tk.clients.set_memory("plenty")
