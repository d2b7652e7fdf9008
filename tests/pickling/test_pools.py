"""Functionals in other processes."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.special
import shots
from scipy import sparse

import tapekit as tk
import tapekit.scipy.sparse as taped_sparse
from tapekit.scipy.sparse.linalg import spsolve

SIZE = 6
LAPLACE = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIZE, SIZE))


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as spawned:
        yield spawned


def in_a_worker(pool, f, point):
    return pool.submit(shots.evaluated, pickle.dumps(f), point).result(timeout=120)


def one_shot():
    with tk.push_tape():
        m, data = tk.array(np.ones(SIZE)), tk.array(np.zeros((2, SIZE)))
        u = spsolve((LAPLACE + taped_sparse.diags_array(m)).tocsc(), data[0])
        J = np.sum((u - data[1]) ** 2) / 2
    return tk.ReducedFunctional(J, [tk.Control(m), tk.Control(data)], derivative_components=[0])


def check_eight_shots(mapped):
    random = np.random.default_rng(0)
    m, data, f = random.uniform(1, 2, SIZE), random.normal(size=(8, 2, SIZE)), one_shot()
    values, gradients = zip(*mapped(partial(shots.shot, f, m), data))
    inverse = np.linalg.inv(LAPLACE.toarray() + np.diag(m))
    u = data[:, 0] @ inverse
    assert sum(values) == pytest.approx(np.sum((u - data[:, 1]) ** 2) / 2)
    assert sum(gradients) == pytest.approx(-np.sum((u - data[:, 1]) @ inverse * u, axis=0))
    assert f.controls[0].tape_value().value.tolist() == [1] * SIZE


def test_one_recorded_shot_is_summed_over_eight_by_spawned_processes(pool):
    check_eight_shots(partial(pool.map, timeout=120))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_and_by_forked_ones():
    with multiprocessing.get_context("fork").Pool(2) as forked:
        check_eight_shots(lambda work, data: forked.map_async(work, data).get(120))


def test_a_worker_finds_rules_and_primitives_that_it_has_not_imported(pool):
    f = tk.trace(lambda x: scipy.special.erf(x) + shots.sine(x), 0.0)
    slope = 2 / np.sqrt(np.pi) * np.exp(-1)
    expected = scipy.special.erf(1) + np.sin(1), slope + np.cos(1), -2 * slope - np.sin(1)
    assert in_a_worker(pool, f, 1.0) == pytest.approx(expected)


def test_a_worker_records_an_importable_function_again(pool):
    assert in_a_worker(pool, tk.trace(shots.kinked, 1.0), -2.0) == (8, -12, 12)


def test_a_worker_whose_global_differs_does_not_record_again(pool, monkeypatch):
    monkeypatch.setattr(shots, "SLOPE", 5.0)
    f = tk.trace(shots.kinked, 1.0)
    assert in_a_worker(pool, f, 2.0) == (4, 4, 2)
    assert "the global 'SLOPE' has another value" in in_a_worker(pool, f, -2.0)


def test_nor_does_one_whose_function_gives_other_outputs(pool, monkeypatch):
    pool.submit(int).result(timeout=120)  # Both workers have their environment by now.
    monkeypatch.setenv("SHOTS_SLOPE", "5")
    f = tk.trace(shots.configured, 1.0)
    assert in_a_worker(pool, f, 2.0) == (20, 20, 10)
    assert "gives other outputs" in in_a_worker(pool, f, -2.0)


@pytest.mark.parametrize(
    ("name", "value"), [("SLOPE", 5.0), ("LOAD", np.array([2.0, 0.5])), ("SETTINGS", {"slope": 2})]
)
@pytest.mark.parametrize(
    "model", [shots.sloped, lambda x: tk.solve_nonlinear(lambda u: shots.sloped(u) - x, 1.0)]
)
def test_a_primitive_does_not_run_on_other_globals(pool, monkeypatch, model, name, value):
    assert in_a_worker(pool, tk.trace(model, 0.0), 2.0) == pytest.approx((2, 1, 0))
    f = tk.trace(model, 0.0)
    monkeypatch.setattr(shots, name, value)
    assert f"reads {name!r}, which has another value" in in_a_worker(pool, f, 2.0)
    back = pool.submit(pickle.loads, pickle.dumps(f)).result(timeout=120)
    assert f"reads {name!r}" in in_a_worker(pool, back, 2.0)


def test_work_arrays_counters_and_folders_are_each_workers_own(pool):
    f = tk.trace(shots.untidy, 5.0)
    assert [in_a_worker(pool, f, x) for x in (3.0, 3.0, 3.0)] == [(9, 6, 2)] * 3


def test_a_copy_comes_back_from_a_worker(pool):
    f = pool.submit(pickle.loads, pickle.dumps(tk.trace(shots.kinked, 1.0))).result(timeout=120)
    assert (f.derivative(), f(-2.0), f.derivative()) == (2, 8, -12)
