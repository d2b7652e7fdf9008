"""Generated programs give on the tape what they give plain, away from the recorded point."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoint_schedules import MultistageCheckpointSchedule
from programs import assert_third_order, generate

import tapekit as tk
import tapekit.numpy as tnp
from tapekit.errors import BranchError


def check(program, at_start=False):
    """Returns how many of its points took the recorded path."""
    with tk.push_tape() as tape:
        x = tk.array(program.x0)
        J = program.model(x, tnp, tape.timestepper)
    f = tk.ReducedFunctional(J, tk.Control(x))
    assert J.value == pytest.approx(program.model(program.x0), rel=1e-12), program.source
    v, replayed = program.point(9) - program.x0, 0
    for seed, distance in enumerate([0.0, 0.5, 0.1, 0.002][0 if at_start else 1 :]):
        point = program.point(seed, distance)
        if program.path(point) != program.path(program.x0):
            with pytest.raises(BranchError, match=r"<program>:\d+"):
                f(point)
            continue
        replayed += 1
        assert f(point) == pytest.approx(program.model(point), rel=1e-11), program.source
        gradient, action = f.derivative(), f.hessian(v)
        slope = np.vdot(gradient, v)
        assert slope == pytest.approx(program.slope(point, v), rel=2e-6, abs=1e-7), program.source
        assert f.tlm(v) == pytest.approx(slope, abs=1e-11), program.source
        assert f.jacobian() == pytest.approx(gradient, abs=1e-11), program.source
        ahead, behind = ((f(point + h * v), f.derivative())[1] for h in (1e-6, -1e-6))
        assert action == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-6), program.source
        assert_third_order(f, point, v, program.point(8) - program.x0, program.source)
    return replayed


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_views_writes_and_branches(first):
    replayed = sum(check(generate(seed)) for seed in range(first, first + 50))
    assert 75 < replayed < 150, "both sides of the guards have to be tried"


@pytest.mark.parametrize("branches", [False, True])
def test_time_loops(branches):
    programs = [generate(seed, 8, n_steps=4, branches=branches) for seed in range(25)]
    replayed = sum(map(check, programs))
    assert 25 < replayed < 75 if branches else replayed == 75


@pytest.mark.parametrize("seed", range(12))
def test_third_order_under_checkpointing(seed):
    program = generate(600 + seed, 8, n_steps=5, branches=False)
    with tk.push_tape() as tape:
        tape.enable_checkpointing(MultistageCheckpointSchedule(5, 1, seed % 2))
        x = tk.array(program.x0)
        f = tk.ReducedFunctional(program.model(x, tnp, tape.timestepper), tk.Control(x))
    u, v = (program.point(k) - program.x0 for k in (8, 9))
    assert_third_order(f, program.point(1, 0.1), u, v, program.source)


@pytest.mark.parametrize("start", [0.0, 0.7])
def test_recorded_at_zero_or_a_constant(start):
    programs = [generate(seed, 8, n_steps=seed % 3, start=start) for seed in range(300, 325)]
    assert 50 < sum(check(program, at_start=True) for program in programs) < 100


def test_programs_that_end_in_a_branch():
    programs = [generate(seed, 8, branches=False, ending=True) for seed in range(400, 440)]
    assert 50 < sum(map(check, programs)) < 110


def test_recorded_from_several_threads():
    programs = [generate(seed, 8, n_steps=seed % 3, ending=seed % 2) for seed in range(500, 540)]
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(check, programs)) > 30


@pytest.mark.parametrize("taped_input", [False, True])
def test_the_same_values_while_recording_is_off(taped_input):
    for seed in range(200, 300):
        program = generate(seed)
        x = (tk.array if taped_input else tnp.array)(program.x0)
        assert float(program.model(x, tnp)) == program.model(program.x0), program.source
