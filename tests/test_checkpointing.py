"""Checkpointing: the faults of other tapes, the schedules' own counts, memory, and failures."""

import gc
import resource
import signal
import tempfile
import tracemalloc
from collections import Counter
from typing import ClassVar

import numpy as np
import pyadjoint
import pytest
from checkpoint_schedules import (
    DiskRevolve,
    EndReverse,
    Forward,
    HRevolve,
    MixedCheckpointSchedule,
    MultistageCheckpointSchedule,
    NoneCheckpointSchedule,
    Revolve,
    SingleDiskStorageSchedule,
    SingleMemoryStorageSchedule,
    StorageType,
    TwoLevelCheckpointSchedule,
)
from numpy.testing import assert_allclose
from pyadjoint.placeholder import Placeholder

import tapekit as tk
from benchmarks import workloads

SCHEDULES = {
    "revolve": lambda n: Revolve(n, 2),
    "multistage": lambda n: MultistageCheckpointSchedule(n, 1, 2),
    "mixed": lambda n: MixedCheckpointSchedule(n, 2, storage=StorageType.RAM),
    "mixed on disk": lambda n: MixedCheckpointSchedule(n, 3),
    "h-revolve": lambda n: HRevolve(n, 1, 2, uf=10, ub=10, wd=1, rd=1),
    "disk revolve": lambda n: DiskRevolve(n, 1, uf=10),
    "two levels": lambda n: TwoLevelCheckpointSchedule(3, 1),
    "memory": lambda n: SingleMemoryStorageSchedule(),
    "disk": lambda n: SingleDiskStorageSchedule(),
    "disk, moved": lambda n: SingleDiskStorageSchedule(move_data=True),
}
every_schedule = pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)


def record(model, x0, schedule=None, make=tk.array, kind=tk.ReducedFunctional, **budget):
    with tk.push_tape() as tape:
        if schedule is not None or budget:
            tape.enable_checkpointing(schedule, **budget)
        x = make(x0)
        return kind(model(x, tape.timestepper), tk.Control(x))


def fifth_power(x, steps):
    u = x
    for _ in steps(range(4)):
        u = u * x
    return np.sum(u) if isinstance(u, tk.Array) else u


class Sine(tk.Block):
    """A foreign block that counts its replays, and can be told to fail in one."""

    calls: ClassVar = Counter()
    interrupt_at = None

    def recompute_component(self, inputs, block_variable, idx, prepared):
        Sine.calls["replay"] += 1
        if Sine.calls["replay"] == Sine.interrupt_at:
            raise KeyboardInterrupt
        return np.sin(inputs[0].value)

    def evaluate_tlm_component(self, inputs, tlm_inputs, block_variable, idx, prepared=None):
        return np.cos(inputs[0].value) * tlm_inputs[0]

    def evaluate_adj_component(self, inputs, adj_inputs, block_variable, idx, prepared=None):
        return np.cos(inputs[0].value) * adj_inputs[0]

    def evaluate_hessian_component(self, inputs, hessians, adjoints, variable, *rest):
        x = inputs[0].value
        return np.cos(x) * hessians[0] - np.sin(x) * adjoints[0] * variable.tlm_value


def sine(x):
    block, y = Sine(), tk.array(np.sin(x.value))
    block.add_dependency(x)
    tk.get_working_tape().add_block(block)
    block.add_output(y.create_block_variable())
    return y


def pendulum(n, sin=sine):
    def model(x, steps):
        u = x
        for _ in steps(range(n)):
            u = u + 0.3 * sin(u) * x
        return np.sum(u**3)

    return model


X0, X1, V = np.array([0.3, 0.7, 1.1]), np.array([0.5, -0.2, 0.9]), np.array([1.0, -2.0, 0.5])


def assert_same(f, reference, x=X1, v=V):
    assert_allclose(f(x), reference(x), rtol=1e-12)
    assert_allclose(f.derivative(), reference.derivative(), rtol=1e-12, equal_nan=False)
    assert_allclose(f.hessian(v), reference.hessian(v), rtol=1e-12, equal_nan=False)
    assert_allclose(f.tlm(v), reference.tlm(v), rtol=1e-12, equal_nan=False)


@pytest.mark.parametrize("kind", [tk.ReducedFunctional, pyadjoint.ReducedFunctional])
@pytest.mark.parametrize("make", [tk.AdjFloat, tk.array, lambda x: tk.array([x])])
def test_every_derivative_is_taken_at_the_new_point(make, kind):
    f = record(fifth_power, 1.0, Revolve(4, 2), make, kind)
    assert float(f(make(2.0))) == 32
    assert_allclose(f.hessian(make(1.0)), 160)
    assert_allclose([f.derivative(), f.derivative()], 80)
    assert_allclose(f.tlm(make(1.0)), 80)


@every_schedule
def test_a_value_of_the_first_step_is_read_much_later(schedule):
    def model(x, steps):
        u = x
        for i in steps(range(7)):
            if i == 0:
                early = np.exp(u)
            u = np.sin(u) * (early if i in (3, 6) else 1.5)
        return np.sum(u * u)

    f = record(model, X0, schedule(7))
    assert_same(f, record(model, X0))
    assert_allclose(f(X1), model(X1, iter), rtol=1e-12)


@every_schedule
def test_forward_steps_equal_the_schedules_own_count(schedule):
    n, own = 11, schedule(11)
    expected = 0
    for action in own:
        if isinstance(action, Forward):
            expected += min(action.n1, n) - action.n0
            if own.max_n is None and action.n1 >= n:
                own.finalize(n)
        elif isinstance(action, EndReverse):
            break
    f = record(pendulum(n), X0, schedule(n))
    for sweep in (lambda: (f(X1), f.derivative()), f.derivative, lambda: f.hessian(V)):
        Sine.calls.clear()
        sweep()
        assert Sine.calls["replay"] == expected
    assert_same(f, record(pendulum(n, np.sin), X0))


def test_wave_equals_its_hand_written_adjoint():
    model, c = workloads.wave(16, 90)
    f = record(model, c, MultistageCheckpointSchedule(90, 3, 2))
    value, gradient = workloads.wave_by_hand(1.05 * c, 90)
    assert_allclose(f(1.05 * c), value, rtol=1e-12)
    assert_allclose(f.derivative(), gradient, rtol=1e-9, atol=1e-14)


def megabyte_steps(x, steps):
    u = x
    for _ in steps(range(100)):
        u = np.sin(u)
    return np.sum(u)


def peak_megabytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"schedule": lambda: Revolve(100, 5)}, 12),
        ({"schedule": SingleDiskStorageSchedule}, 9),
        ({"memory": "16 MB"}, 16),
    ],
)
def test_recording_and_gradient_hold_the_snapshots_and_one_step(options, limit):
    x0, options = np.linspace(0, 1, 125_000), dict(options)
    schedule = options.pop("schedule", lambda: None)()
    record(fifth_power, [1.0], MultistageCheckpointSchedule(4, 2, 0)).derivative()  # Imports.
    peak = peak_megabytes(lambda: record(megabyte_steps, x0, schedule, **options).derivative())
    assert peak < limit


def test_a_budget_also_holds_for_a_hessian_action():
    x0 = np.linspace(0, 1, 12_500)
    f = record(megabyte_steps, x0, memory="3 MB")
    assert_same(f, record(megabyte_steps, x0), x0 + 0.1, x0)
    assert peak_megabytes(lambda: f.hessian(x0)) < 3


def test_a_budget_needs_no_count_and_recomputes_only_if_it_has_to():
    def until_small(x, steps):
        u = x
        for _ in steps(iter(int, 1)):
            u = 0.8 * sine(u)
            if u.value.max() < 1e-3:
                break
        return np.sum(u * u)

    x0 = np.full(1000, 0.5)
    replays = []
    for memory in (250_000, "1 GiB"):
        f = record(until_small, x0, memory=memory)
        Sine.calls.clear()
        f.derivative()
        replays.append(Sine.calls["replay"])
        assert_same(f, record(until_small, x0), x0 + 0.1, x0)
    assert replays[0] > replays[1] == len(f.tape.timesteps)


def test_needless_nan_is_avoided_across_steps():
    def model(x, steps):
        u = x
        for _ in steps(range(5)):
            with np.errstate(invalid="ignore"):
                root = np.sqrt(u)
            u = np.where(u > 0, root, u * u * u)
        return np.sum(u * u)

    with np.errstate(invalid="ignore"):
        assert_same(record(model, X0, Revolve(5, 2)), record(model, X0))


def test_a_flipped_branch_raises_and_the_next_call_is_right():
    def model(x, steps):
        u = x
        for _ in steps(range(6)):
            u = u * x if u[0] > 0 else -u
        return np.sum(u)

    f = record(model, X0, Revolve(6, 2))
    for call in (lambda: f(-X0), f.derivative, lambda: f.tlm(V)):
        with pytest.raises(tk.TapeError, match="another path"):
            call()
    assert_same(f, record(model, X0))


def test_values_inside_the_loop_can_be_read_and_controlled():
    with tk.push_tape() as tape:
        tape.enable_checkpointing(Revolve(6, 2))
        x = u = tk.array(X0)
        for i in tape.timestepper(range(6)):
            u = u * x
            if i == 2:
                middle = tk.Control(u)
        J = np.sum(u)
    f, g = tk.ReducedFunctional(J, tk.Control(x)), tk.ReducedFunctional(J, middle)
    f(X1)
    assert_allclose(middle.tape_value(), X1**4)
    assert_allclose(g(V), np.sum(V * X1**3))
    assert_allclose(g.derivative(), X1**3)
    assert_allclose(f.derivative(), 7 * X1**6)


def test_steps_may_be_ended_by_hand():
    def model(x, steps):
        u = x
        for _ in range(4):
            u = u * x
            tk.get_working_tape().end_timestep()
        return np.sum(u)

    f = record(model, X0, Revolve(4, 2))
    f(X1)
    assert_allclose(f.derivative(), 5 * X1**4)


def test_a_schedule_for_too_few_steps_is_refused_while_recording():
    with pytest.raises(tk.TapeError, match="for 3 time steps, and the tape has at least 4"):
        record(fifth_power, X0, Revolve(3, 2))


def test_a_schedule_for_too_many_steps_can_be_replaced():
    f = record(fifth_power, X0, Revolve(5, 2))
    with pytest.raises(tk.TapeError, match="for 5 time steps, and the tape has 4"):
        f.derivative()
    f.tape.enable_checkpointing(Revolve(4, 2))
    assert_allclose(f.derivative(), 5 * X0**4)


def test_one_schedule_serves_several_tapes():
    schedule = Revolve(4, 2)
    for x in (X0, X1):
        assert_allclose(record(fifth_power, x, schedule).derivative(), 5 * x**4)


def test_a_budget_below_one_step_is_refused():
    with pytest.raises(tk.TapeError, match=r"budget of 500 kB is below"):
        record(megabyte_steps, np.ones(125_000), memory="500 kB")
    f = record(megabyte_steps, np.ones(1250), memory="30 kB")
    with pytest.raises(tk.TapeError, match="more memory"):
        f.derivative()


def test_plain_arrays_of_each_step_count_against_the_budget():
    def forced(x, steps):
        for i in steps(range(100)):
            x = np.sin(x) + np.linspace(0, i, x.size)
        return np.sum(x)

    with pytest.raises(tk.TapeError, match="of plain arrays"):
        record(forced, np.ones(1250), memory="500 kB")


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"memory": "plenty"},
        {"memory": -1},
        {"memory": float("nan")},
        {"schedule": "2 GB"},
        {"schedule": SingleMemoryStorageSchedule(), "memory": "2 GB"},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(tk.TapeError, match='"2 GB"'):
        tk.Tape().enable_checkpointing(**arguments)


def test_a_schedule_without_a_pass_back_gives_tangents_only():
    f = record(fifth_power, X0, NoneCheckpointSchedule())
    assert_allclose(f.tlm(V), 5 * X0**4 @ V)
    with pytest.raises(tk.TapeError, match="no pass back"):
        f.derivative()


def test_a_placeholder_is_refused():
    def model(x, steps):
        p = tk.AdjFloat(2.0)
        placeholder = Placeholder(p)
        J = fifth_power(x, steps) * p
        placeholder.set_value(J)
        return J

    with pytest.raises(tk.TapeError, match="Placeholder"):
        record(model, 1.0, Revolve(4, 2), tk.AdjFloat)(2.0)


@pytest.mark.parametrize("call", [4, 9, 13, 17])
@pytest.mark.parametrize("sweep", ["derivative", "hessian"])
def test_the_call_after_an_interrupt_is_right(call, sweep, monkeypatch):
    f, reference = record(pendulum(8), X0, Revolve(8, 2)), record(pendulum(8, np.sin), X0)
    Sine.calls.clear()
    monkeypatch.setattr(Sine, "interrupt_at", call)
    with pytest.raises(KeyboardInterrupt):
        f(X1)
        f.derivative() if sweep == "derivative" else f.hessian(V)
    reference(X1)
    assert_allclose(f.derivative(), reference.derivative(), rtol=1e-12)
    assert_allclose(f.hessian(V), reference.hessian(V), rtol=1e-12)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


class Trap:
    sprung = False

    def __reduce__(self):
        return setattr, (Trap, "sprung", True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        lambda path: np.savez(path, **{"0 1": np.array([Trap()])}),
    ],
    ids=["missing", "empty", "cut", "pickled"],
)
def test_a_lost_snapshot_file_raises_and_the_next_call_is_right(folder, damage):
    f = record(fifth_power, X0, SingleDiskStorageSchedule())
    f(X1)
    for path in folder.glob("*/*"):
        damage(path)
    with pytest.raises(tk.TapeError, match="missing or damaged"):
        f.derivative()
    assert not Trap.sprung
    assert_allclose(f.derivative(), 5 * X1**4)


def test_a_disk_that_takes_no_more_raises_and_the_next_call_is_right(folder):
    x = np.linspace(0, 1, 10_000)
    f = record(fifth_power, x, SingleDiskStorageSchedule())
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(tk.TapeError, match="could not be written"):
            f(2 * x)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(folder.iterdir())
    assert_allclose(f.derivative(), 80 * x**4)


def test_snapshot_files_are_private_and_go_with_their_tape(folder):
    f, g = (record(fifth_power, X0, SingleDiskStorageSchedule()) for _ in range(2))
    f(X1), g(2 * X1)
    assert [path.stat().st_mode & 0o077 for path in folder.iterdir()] == [0, 0]
    gc.disable()
    try:
        del f
        assert len(list(folder.iterdir())) == 1
    finally:
        gc.enable()
    assert_allclose(g.derivative(), 80 * X1**4)
    assert not list(folder.iterdir())


def test_progress_counts_time_steps():
    seen = Counter()

    class Bar:
        def __init__(self, title):
            self.title = title

        def iter(self, items):
            for item in items:
                seen[self.title] += 1
                yield item

    f = record(pendulum(9, np.sin), X0, Revolve(9, 2))
    f.tape.progress_bar = Bar
    f(X1), f.derivative()
    assert seen == {"Evaluating functional": 9, "Evaluating adjoint": 9}


def linear_steps(x, steps):
    J = 0
    for _ in steps(range(60)):
        x = x + 1e-3 * np.roll(x, 1)
        J = J + np.sum(x[5:9] ** 2)
    return J


def long_set_up(x, steps):
    for _ in range(25):
        x = np.sin(x)
    for _ in steps(range(60)):
        x = np.sin(x)
    return np.sum(x)


@pytest.mark.parametrize(("model", "megabytes"), [(linear_steps, 6), (long_set_up, 24)])
def test_a_budget_counts_what_a_hessian_action_adds(model, megabytes):
    x0 = np.linspace(0, 1, 25_000)
    assert peak_megabytes(lambda: record(model, x0, memory=megabytes * 1e6).hessian(x0)) < megabytes


def test_forcing_that_is_made_before_the_loop_is_in_no_snapshot():
    def model(x, steps):
        for force in steps([np.cos(i * x) for i in range(60)]):
            x = np.sin(x + force)
        return np.sum(x)

    x0 = np.linspace(0, 0.1, 125)
    f = record(model, x0, MultistageCheckpointSchedule(60, 3, 0))
    assert_same(f, record(model, x0), x0 + 0.01, x0)
    assert "of up to 9 kB each" in f.summary()  # The state, and the forces of eight steps.


@pytest.mark.parametrize("seeded", range(4))
def test_a_hessian_sweep_takes_a_tangent_seed_inside_the_graph(seeded):
    with tk.push_tape() as tape:
        tape.enable_checkpointing(Revolve(4, 2))
        x = tk.array([1.0, 0.0])
        states = [x]
        for _ in tape.timestepper(range(4)):
            states.append(2 * states[-1])
        J = np.sum(states[-1] ** 3)
    J.block_variable.adj_value = 1.0
    states[seeded + 1].block_variable.tlm_value = np.ones(2)
    tape.evaluate_hessian()
    # J = sum((16 x)**3), and the seed moves 16 x by 2**(3 - seeded).
    assert_allclose(x.block_variable.hessian_value, [6 * 16 * 16 * 2 ** (3 - seeded), 0])
