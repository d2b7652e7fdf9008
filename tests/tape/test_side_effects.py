"""Blocks that pass data beside the tape, as a DOLFINx `assign` does to a plain condition."""

import numpy as np
import pyadjoint
import pytest
from checkpoint_schedules import Revolve
from own_types import add_to_tape

import tapekit as tk

LOADS = 2.0, 3.0, 5.0, 7.0


class SetLoad(pyadjoint.Block):
    def __init__(self, shared, load):
        super().__init__()
        self.shared, self.load, self.replays = shared, load, 0
        shared["load"] = load

    def recompute_component(self, inputs, block_variable, idx, prepared):
        self.shared["load"], self.replays = self.load, self.replays + 1
        return tk.AdjFloat(self.load)


class AddLoad(pyadjoint.Block):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared

    def recompute_component(self, inputs, block_variable, idx, prepared):
        return inputs[0].value + self.shared["load"]

    def evaluate_adj_component(self, inputs, adj_inputs, *rest):
        return adj_inputs[0]

    def evaluate_tlm_component(self, inputs, tlm_inputs, *rest):
        return tlm_inputs[0]


def record(schedule=None, **options):
    shared, setters = {}, []
    with tk.push_tape() as tape:
        if schedule:
            tape.enable_checkpointing(schedule)
        u = x = tk.array([1.0, 2.0])
        for load in tape.timestepper(LOADS):
            setters.append(SetLoad(shared, load))
            add_to_tape(setters[-1], [], [tk.AdjFloat(load)])
            (u,) = add_to_tape(AddLoad(shared), [u], [tk.array(u.value + load)])
        J = 0.5 * np.sum(u**2)
    return tk.ReducedFunctional(J, tk.Control(x), **options), setters


def by_the_tape(f):
    f.functional.block_variable.adj_value = 1.0
    f.tape.evaluate_adj()
    return f.controls[0].block_variable.adj_value


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("point", [None, [3.0, -4.0]])
@pytest.mark.parametrize(
    "gradient", [lambda f: f.derivative(), lambda f: [f.tlm(v) for v in np.eye(2)], by_the_tape]
)
def test_a_derivative_that_has_to_replay_repeats_them(gradient, point, checkpointed):
    f, _ = record(Revolve(len(LOADS), 2) if checkpointed else None)
    if point:
        f.controls[0].update(np.array(point))
    assert list(gradient(f)) == [x + sum(LOADS) for x in point or [1, 2]]


def test_a_value_that_was_read_without_them_is_computed_again():
    f, _ = record()
    f.controls[0].update(np.array([3.0, -4.0]))
    tk.Control(f.functional).tape_value()
    assert list(f.derivative()) == [3 + sum(LOADS), -4 + sum(LOADS)]


def test_they_are_not_repeated_without_need():
    f, setters = record()
    f.derivative()
    f([3.0, -4.0])
    f.derivative()
    assert [setter.replays for setter in setters] == [1] * len(LOADS)

    f, setters = record(prune_replay=True)
    f.controls[0].update(np.array([3.0, -4.0]))
    f.derivative()
    assert not any(setter.replays for setter in setters)
