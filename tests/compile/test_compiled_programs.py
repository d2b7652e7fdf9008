"""Random programs give the same results compiled and interpreted."""

import numpy as np
import programs
import pytest
import stencils
from checkpoint_schedules import (
    MixedCheckpointSchedule,
    MultistageCheckpointSchedule,
    SingleDiskStorageSchedule,
    StorageType,
)
from comparing import assert_same_sweeps, check, executable, functional
from emulation import emulate

import tapekit as tk

STEPS = 6


def checkpointing(seed):
    return [
        None,
        {"schedule": MultistageCheckpointSchedule(STEPS, 1, 1)},
        None,
        {"memory": "1 GB"},
        {"schedule": MixedCheckpointSchedule(STEPS, 2, storage=StorageType.RAM)},
        None,
        {"schedule": SingleDiskStorageSchedule()},
    ][seed % 7]


def check_program(program, seed):
    schedule = checkpointing(seed)
    f = check(program.model, program.x0, schedule, marked=schedule is not None or seed % 3 == 0)
    check_third_order(f, program.x0)


def check_third_order(f, x0):
    u, v = (np.cos(k * np.arange(x0.size)).reshape(x0.shape) for k in (1, 2))
    programs.assert_third_order(f, x0 + 0.01 * u, u, v)
    assert executable(f).retries == 0
    assert any(stage.title == "derivative" for stage in executable(f)._linked)


@pytest.mark.parametrize("seed", range(10))
def test_views_and_writes(monkeypatch, seed):
    emulate(monkeypatch, as_if_large=seed % 2)
    check_program(programs.generate(seed, 10, STEPS, branches=False), seed)


@pytest.mark.parametrize("seed", range(10))
def test_stencils(monkeypatch, seed):
    emulate(monkeypatch, as_if_large=seed % 3)
    check_program(stencils.generate(seed, 4, STEPS), seed)


@pytest.mark.parametrize("seed", range(8))
def test_branches_replay_or_raise(emulated, seed):
    program = programs.generate(100 + seed, 14)
    f, reference = (
        functional(program.model, program.x0).compile(),
        functional(program.model, program.x0),
    )
    for x in (program.point(seed, 1e-4), program.point(seed, 1.0), program.point(seed, 1e-5)):
        if program.path(x) == program.path(program.x0):
            assert_same_sweeps(f, reference, x)
        else:
            with pytest.raises(tk.TapeError, match="another path"):
                f(x)


def test_views_and_writes_in_machine_code():
    program = programs.generate(1, 4, STEPS, branches=False)
    for seed in (0, 1):
        check(program.model, program.x0, checkpointing(seed), second_order=False)


@pytest.mark.parametrize("seed", [0, 1])
def test_third_order_in_machine_code(seed):
    program = programs.generate(1, 4, STEPS, branches=False)
    check_third_order(check(program.model, program.x0, checkpointing(seed)), program.x0)


def test_stencils_in_machine_code():
    program = stencils.generate(0, 2, STEPS, scale=5)
    check(program.model, program.x0, second_order=False)
