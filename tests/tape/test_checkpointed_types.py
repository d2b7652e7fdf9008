"""A user's own type under checkpointing: what goes to disk, and what a budget counts."""

import tracemalloc

import numpy as np
import pyadjoint
import pytest
from checkpoint_schedules import SingleDiskStorageSchedule
from numpy.testing import assert_allclose
from own_types import Layer, Vector, add_to_tape, layer

import tapekit as tk

X0, STEPS = np.linspace(0, 1, 12_500), 40


class Sine(pyadjoint.Block):
    def recompute_component(self, inputs, block_variable, idx, prepared):
        return Vector(np.sin(inputs[0].values))

    def evaluate_adj_component(self, inputs, adj_inputs, block_variable, idx, prepared=None):
        return Vector(np.cos(inputs[0].values) * adj_inputs[0].values)


def record(in_place, *schedule, **budget):
    with tk.push_tape() as tape:
        if schedule or budget:
            tape.enable_checkpointing(*schedule, **budget)
        x = old = Vector(X0)
        u = Vector(X0)
        for _ in tape.timestepper(range(STEPS)):
            u = u if in_place else Vector(X0)
            u.values[:] = np.sin(old.values)
            (old,) = add_to_tape(Sine(), [old], [u])
        (J,) = layer(Layer([[np.ones((1, X0.size)) / X0.size]], ["float"]), u)
    return tk.ReducedFunctional(J, tk.Control(x))


def test_its_arrays_go_to_disk():
    f, reference = record(True, SingleDiskStorageSchedule()), record(True)
    tracemalloc.start()
    try:
        f(Vector(X0 + 1))
        gradient, (_, peak) = f.derivative(), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    reference(Vector(X0 + 1))
    assert_allclose(gradient.values, reference.derivative().values, rtol=1e-12)
    assert peak < STEPS / 2 * X0.nbytes


def test_a_budget_counts_the_objects_that_blocks_refer_to():
    record(True, memory="2.5 MB").derivative()
    with pytest.raises(tk.TapeError, match="objects that blocks refer to"):
        record(False, memory="2.5 MB").derivative()
