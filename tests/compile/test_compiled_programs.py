"""Random programs give the same results compiled and interpreted."""

import programs
import pytest
import stencils
from checkpoint_schedules import (
    MixedCheckpointSchedule,
    MultistageCheckpointSchedule,
    SingleDiskStorageSchedule,
    StorageType,
)
from comparing import assert_same_sweeps, check, functional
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
    check(program.model, program.x0, schedule, marked=schedule is not None or seed % 3 == 0)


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


def test_stencils_in_machine_code():
    program = stencils.generate(0, 2, STEPS, scale=5)
    check(program.model, program.x0, second_order=False)
