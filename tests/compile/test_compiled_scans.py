"""Scans as machine code, against the Python loop in the interpreter."""

import pickle

import numpy
import pytest
from checkpoint_schedules import Revolve
from comparing import assert_close, assert_same_sweeps, build, executable
from scan_models import ELSEWHERE, MODELS, TABLE, python_scan, recorded

import tapekit as tk
import tapekit.numpy as np
from tapekit.backends.native import scripts
from tapekit.compile import families
from tapekit.errors import BranchError
from tapekit.ir.scan import Bound
from tapekit.sweeps.scans import Loop

MIXED = {"with_solves", "with_roots", "in_a_residual", "over_shots", "descent"}


@pytest.mark.parametrize("bound", [None, Bound(2, 2)])
@pytest.mark.parametrize("name", MODELS)
def test_every_sweep_agrees_with_the_python_loop(emulated, monkeypatch, name, bound):
    monkeypatch.setattr(Loop, "bound", lambda self, on: on and bound)
    f = recorded(MODELS[name], **({"memory": "1 GB"} if bound else {})).compile()
    assert_same_sweeps(f, recorded(MODELS[name], python_scan), ELSEWHERE)
    if name not in MIXED:
        assert not any(step.layout.reasons for step, _ in list(build(f).fused.parts())[1:])
        assert executable(f).retries == 0
        assert executable(f).outputs_epoch == f._path.store.epoch, "the interpreter answered"


def waves(length, n=6):
    def model(scan, m):
        speed = np.tile(m, n)

        def step(carry, _):
            old, u = carry
            p = scan(lambda p, _: ((np.roll(p, 1) + np.sin(u)) / 2, None), old, length=3)[0]
            return (u, 0.5 * u + 0.1 * speed * p), np.mean(u * p)

        (_, u), sums = scan(step, (speed, speed), length=length)
        return u + np.sum(sums)

    return model


def test_neither_kernels_nor_calls_grow_with_the_length(emulated, monkeypatch):
    batches, make = [], scripts.Batch
    monkeypatch.setattr(scripts, "Batch", lambda *a: batches.append(len(a[0])) or make(*a))

    def linked(length):
        batches.clear()
        f = recorded(waves(length)).compile()
        actions = [len(each.script._actions) for each in executable(f)._linked.values()]
        return list(batches), actions, executable(f).kernels.origins.total()

    assert linked(5) == linked(500)


@pytest.mark.parametrize("length", [1, 2, 7, 12])
def test_python_gets_its_turn_in_a_long_run(emulated, monkeypatch, length):
    monkeypatch.setattr(scripts, "_BATCH_WORK", 6000)
    f = recorded(waves(length)).compile()
    assert_same_sweeps(f, recorded(waves(length), python_scan), ELSEWHERE)
    assert length < 7 or len(executable(f).link(executable(f).first).script._actions) > 2


def test_threads_share_the_turns_of_machine_code(monkeypatch):
    monkeypatch.setenv("TAPEKIT_NUM_THREADS", "2")
    f, loop = recorded(waves(12, 20_000)).compile(), recorded(waves(12, 20_000))
    assert any(
        getattr(x, "_tuner", None) for x in executable(f).link(executable(f).first)[0]._actions
    )
    for _ in range(3):
        assert_same_sweeps(f, loop, ELSEWHERE, second_order=False)


def test_a_guard_in_a_turn_raises_with_its_line(emulated):
    def model(scan, m):
        return scan(lambda u, _: (u * m if u[0] < 1 else u, None), m, length=4)[0]

    f = recorded(model).compile()
    assert_close(f(ELSEWHERE), numpy.sin(ELSEWHERE**5).sum())
    with pytest.raises(BranchError, match=r"turn 0 of a scan.*test_compiled_scans\.py"):
        f(2 * ELSEWHERE)


def test_an_output_that_nothing_reads_costs_no_nan(emulated):
    def model(scan, m):
        return scan(
            lambda c, x: ((c[0] * x * m, np.sqrt(0 * c[0])), np.sqrt(0 * c[0])), (m, m), TABLE
        )[0][0]

    f = recorded(model).compile()
    assert_same_sweeps(f, recorded(model, python_scan), ELSEWHERE)
    assert executable(f).retries == 0


def test_ties_and_batches_and_copies(emulated):
    def model(scan, m):
        return scan(
            lambda u, _: (u + np.maximum(m - ELSEWHERE + 0 * u, 0) ** 2, None), m, length=3
        )[0]

    f, loop = recorded(model).compile(), recorded(model, python_scan)
    assert_same_sweeps(f, loop, ELSEWHERE)
    assert_same_sweeps(pickle.loads(pickle.dumps(f)), loop, ELSEWHERE + 0.1)
    f, loop = (recorded(waves(4), scan, is_scalar=False) for scan in (tk.scan, python_scan))
    assert_close(f.compile().jacobian(), loop.jacobian())


def test_scans_within_time_steps(emulated):
    def model(scan, m):
        u = m
        for _ in tk.get_working_tape().timestepper(range(5)):
            u = scan(lambda u, x: (np.sin(u * m + x), None), u, TABLE[:3])[0]
        return u

    f = recorded(model, schedule=Revolve(5, 2)).compile()
    assert_same_sweeps(f, recorded(model, python_scan), ELSEWHERE)


def random_model(seed):
    """Its carries are passed on, swapped, shared, saved and written into, in scans within scans."""

    def loop(scan, m, known, seed, depth):
        random = numpy.random.default_rng(seed)
        count, length, reverse = random.integers(1, 5), random.integers(1, 5), random.random() < 0.4

        def step(carries, x):
            values, random = (
                [*carries, x, m, known[0], TABLE[6]],
                numpy.random.default_rng([seed, 1]),
            )
            for _ in range(random.integers(4)):
                a, b = (values[k] for k in random.integers(len(values), size=2))
                kind = random.integers(4 + (depth < 2))
                if kind == 4:
                    values += loop(scan, m, [a, b], random.integers(10**9), depth + 1)
                elif kind == 3:
                    values.append(a + 0 * m)
                    values[-1][1:3] = b[:2]
                else:
                    values.append([np.tanh(a * b), 0.5 * (a - b), 0.9 * np.roll(a, 1)][kind])
            odds = numpy.arange(len(values)) + 4.0
            ends = [values[k] for k in random.choice(len(values), count + 2, p=odds / odds.sum())]
            return ends[:count], ends[count:]

        init = [known[k] for k in random.integers(len(known), size=count)]
        xs = TABLE[:length] * (known[-1] if random.random() < 0.5 else 1)
        last, ys = scan(step, init, xs, reverse=reverse)
        ends = [*last, *[y[0] + 0.3 * y[-1] for y in ys]]
        return [ends[k] for k in random.integers(len(ends), size=3)]

    def model(scan, m):
        a, b, c = loop(scan, m, [m, np.cos(m), TABLE[5]], seed, 0)
        return a * m + b * c

    return model


@pytest.mark.parametrize("seed", range(25))
def test_random_scans(emulated, monkeypatch, seed):
    def bound(loop, checkpointing):
        return Bound(2, 1 + seed % 3) if seed % 2 and (loop.form.length + seed // 2) % 3 else None

    monkeypatch.setattr(Loop, "bound", bound)
    f, loop = recorded(random_model(seed)), recorded(random_model(seed), python_scan)
    assert_same_sweeps(f, loop, ELSEWHERE)
    assert_close(f.jacobian(sparse=True).toarray()[0], loop.jacobian())
    assert_close(tk.hessian(f)(ELSEWHERE), tk.hessian(loop)(ELSEWHERE))
    assert_same_sweeps(f.compile(), loop, ELSEWHERE + 0.1)
    assert executable(f).retries == 0


def test_a_step_repays_as_much_code_as_the_turn_of_a_python_loop(emulated, monkeypatch):
    monkeypatch.setattr(families, "_MOST_UNREPEATED_CODE", 0)
    _, (step, turns) = build(recorded(MODELS["closed_over"]).compile()).fused.parts()
    assert (step.layout.reasons, turns) == ({}, 9)
