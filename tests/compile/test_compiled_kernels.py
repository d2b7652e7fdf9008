"""Real machine code: against an adjoint by hand, on threads, and through the cache."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoint_schedules import MultistageCheckpointSchedule
from comparing import assert_close, check, executable, functional

import tapekit as tk
from benchmarks import workloads
from tapekit.backends.native.codegen import cache, driver
from tapekit.backends.native.functions import FUNCTIONS
from tapekit.backends.native.threads import ThreadTuner, thread_count


def wave(n, n_steps, **options):
    model, c = workloads.wave(n, n_steps)
    return functional(lambda c, np, steps: model(c, steps), c, **options).compile(), c


def test_wave_equals_the_adjoint_by_hand_on_any_number_of_threads(monkeypatch):
    (f, c), results = wave(160, 60), []
    for threads in "123":
        monkeypatch.setenv("TAPEKIT_NUM_THREADS", threads)
        results.append((f(1.1 * c), f.derivative()))
    for found, *others, expected in zip(*results, workloads.wave_by_hand(1.1 * c, 60)):
        assert_close(found, expected, 1e-12)
        np.testing.assert_array_equal([found, found], others)


def test_the_environment_sets_the_number_of_threads(monkeypatch):
    monkeypatch.delenv("TAPEKIT_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1,4")
    assert thread_count() == 1
    monkeypatch.setenv("TAPEKIT_NUM_THREADS", "3")
    assert thread_count() == 3
    monkeypatch.setenv("TAPEKIT_NUM_THREADS", "0")
    with pytest.raises(ValueError, match="TAPEKIT_NUM_THREADS to a positive integer"):
        thread_count()


def test_threads_are_used_while_they_pay():
    tuner = ThreadTuner()

    def runs_on_threads(seconds):
        count = 0
        for _ in range(100):
            threads = tuner.choose(4)
            tuner.note(threads, seconds[threads])
            count += threads == 4
        return count

    assert runs_on_threads({1: 2.0, 4: 1.0}) >= 90
    assert runs_on_threads({1: 2.0, 4: 5.0}) <= 10
    assert runs_on_threads({1: 2.0, 4: 1.0}) >= 60


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"marked": False},
        {"checkpointing": {"schedule": MultistageCheckpointSchedule(90, 3, 0)}},
    ],
)
def test_more_steps_need_few_or_no_more_kernels(options):
    wave(160, 60)
    known = len(cache._LOADED)
    f, c = wave(160, 90, **options)
    assert len(cache._LOADED) - known <= (0 if not options else 10)
    f(0.9 * c)
    assert_close(f.derivative(), workloads.wave_by_hand(0.9 * c, 90)[1], 1e-12)


def test_a_small_system_runs_its_whole_loop_in_one_call():
    model, x0 = workloads.lorenz96(50, dt=0.01)
    f = check(lambda x, np, steps: model(x), x0, second_order=False)
    assert "run 50 times" in f.summary()
    batches = executable(f).link(executable(f).first).script._actions
    assert sum(isinstance(action, driver.Batch) for action in batches) == 1


def test_every_function_agrees_with_numpy():
    import scipy.special

    from tapekit.backends.native.codegen.printing import OPERATORS

    names = [name for name in FUNCTIONS if name not in OPERATORS and name != "where"]
    lines = [
        "def kernel(table, first, last):",
        "    a = array(table, 0)",
        "    b = array(table, 1)",
    ]
    lines += ["    y = array(table, 2)", "    for i in range(last):"]
    for k, name in enumerate(names):
        operands = ["load(a, i)", "load(b, i)"][: len(FUNCTIONS[name].operands)]
        lines.append(f"        store(y, {k} * last + i, {name}({', '.join(operands)}))")
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 5e-324, 1e-310, 1e308, 709.7, 710.4, -745]
    sizes = np.concatenate([10 ** rng.uniform(-300, 300, 500), 10 ** rng.uniform(-3, 3, 3000)])
    a = np.concatenate([np.repeat(special, len(special)), sizes * rng.choice([-1, 1], len(sizes))])
    a = np.concatenate([a, 1 + 10 ** rng.uniform(-16, 0, 300) * rng.choice([-1, 1], 300)])
    b = np.concatenate([np.tile(special, len(special)), rng.normal(size=len(sizes) + 300)])
    y = np.empty((len(names), len(a)))
    table = np.array([x.ctypes.data for x in (a, b, y)])
    cache.KERNEL(cache.address_of("\n".join(lines)))(table.ctypes.data, 0, len(a))
    for name, found in zip(names, y):
        function = getattr(np, name, None) or getattr(scipy.special, name)
        with np.errstate(all="ignore"):
            expected = function(*(a, b)[: function.nin])
        tolerance = 1e-12 if name == "erfc" else 1e-15
        np.testing.assert_allclose(found, expected, tolerance, 3e-308, err_msg=name)


@pytest.mark.parametrize("name", ["tanh", "expit"])
def test_a_sigmoid_and_its_slope_keep_their_digits_in_the_tails(name):
    import scipy.special

    function = getattr(np, name, scipy.special.expit)
    x = np.r_[0, 1e-300, 1e-9, np.geomspace(1e-3, 340, 5000), 800, 1e300]
    x = np.r_[x, -x]
    f = functional(lambda x, np, steps: function(x), 0 * x).compile()
    np.testing.assert_allclose(f(x), function(x), 1e-15)
    with np.errstate(over="ignore"):
        slope = 1 / np.cosh(x) ** 2 if name == "tanh" else 0.25 / np.cosh(x / 2) ** 2
    np.testing.assert_allclose(f.derivative(adj_input=np.ones(x.size)), slope, 2e-15)
    assert executable(f).retries == 0


def test_a_quotient_rounds_as_numpys_whatever_its_divisor():
    def model(x, np, steps):
        return np.stack([x / d for d in (2, -0.25, 3, 0.1, 2.0**-1060, 2.0**1023)])

    x = np.r_[np.geomspace(5e-324, 1e308, 300), 0, -0.0, np.inf]
    with np.errstate(over="ignore"):
        f = functional(model, np.zeros(x.size)).compile()
        assert f(x).tobytes() == model(x, np, None).tobytes()
    assert executable(f).outputs_epoch == f._path.store.epoch


def test_a_remainder_is_exact_beside_a_multiple_of_its_divisor():
    rng = np.random.default_rng(0)
    b = rng.normal(size=999)
    a = np.rint(rng.normal(size=999) * 10 ** rng.uniform(0, 18, 999)) * b
    f = functional(lambda a, np, steps: np.stack([a % b, np.fmod(a, b), -a % b]), a).compile()
    for x in (a, np.nextafter(a, 0), np.nextafter(a, np.inf)):
        np.testing.assert_array_equal(f(x), [x % b, np.fmod(x, b), -x % b])
    assert executable(f).outputs_epoch == f._path.store.epoch


def test_a_trace_that_records_again_reuses_its_kernels():
    def model(x):
        gain = 0.9 if x[0] > 0 else 0.5
        for _ in range(30):
            x = gain * x + 0.1 * np.roll(x, 1) ** 2
        return np.sum(x)

    x0 = np.array([0.3, 0.2, 0.1])
    f = tk.trace(model, tk.Control(tk.array(x0))).compile()
    known = len(cache._LOADED)
    assert_close(f(-x0), model(-x0))
    assert len(cache._LOADED) == known
    assert "fused" in f.summary()


_PROGRAM = """
import numpy as np, tapekit as tk
with tk.push_tape():
    x = tk.array([1.0, 2.0], name="\\nimport os")
    y = np.sum(x * x * x)
f = tk.ReducedFunctional(y, tk.Control(x)).compile()
print(f([2.0, 3.0]), f.derivative(), f.summary())
"""


def test_the_cache_serves_other_processes_and_survives_damage(tmp_path):
    def run(folder):
        root = str(Path(tk.__file__).parent.parent)
        env = {**os.environ, "TAPEKIT_CACHE_DIR": str(folder), "PYTHONPATH": root}
        text = subprocess.check_output([sys.executable, "-c", _PROGRAM], env=env, text=True)
        assert text.startswith("35.0 [12. 27.]")
        return text

    assert "2 compiled" in run(tmp_path)
    files = sorted(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    for path, damage in zip(files, (lambda b: b[:100], lambda b: b[:-50] + b"x" * 50)):
        path.write_bytes(damage(path.read_bytes()))
    assert "2 compiled" in run(tmp_path)
    assert "kernels: 2 read from the cache;" in run(tmp_path)
    assert sorted(tmp_path.iterdir()) == sorted(files)


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TAPEKIT_CACHE_DIR", str(tmp_path / "file" / "kernels"))
    check(lambda x, np, steps: np.sum(x * x[::-1] * x), np.arange(1.0, 8), second_order=False)


def test_without_llvm_the_error_names_the_extra(monkeypatch):
    f = functional(lambda x, np, steps: np.sum(x * x), np.ones(2))
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    with pytest.raises(tk.TapeError, match=r"tapekit\[compile\]"):
        f.compile()
    assert f([1.0, 2.0]) == 5
