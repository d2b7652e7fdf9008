"""Replay and gradient of the time-dependent workloads, without the compiler."""

import autograd
from numpy.testing import assert_allclose

from benchmarks import peers, workloads
from benchmarks.harness import Row, best_of, milliseconds, peak_bytes
from benchmarks.recording import on_tapekit


def timing_rows(name, at_most, workload, for_jax, for_autograd, by_hand=None):
    (model, x0), jax = workload, peers.jax_in_double_precision()
    f, x = on_tapekit(model, x0, with_steps=True), 1.01 * x0
    compiled = jax.jit(jax.value_and_grad(for_jax))
    runs = {
        "tapekit": lambda: (f(x), f.derivative()),
        "JAX": lambda: jax.block_until_ready(compiled(x)),
        "autograd": lambda: autograd.value_and_grad(for_autograd)(x),
        **({"by hand": lambda: by_hand(x)} if by_hand else {}),
    }
    gradients = [run()[1] for run in runs.values()]
    for gradient in gradients[1:]:
        assert_allclose(gradient, gradients[0], atol=1e-9 * abs(gradients[0]).max())
    plain, *times = best_of(lambda: model(x), *runs.values(), repeats=3)
    beside = ", ".join(f"{peer} {time / plain:.2g} ×" for peer, time in zip([*runs][1:], times[1:]))
    detail = f"{beside}; {milliseconds(plain=plain)}"
    yield Row(f"`{name}`: replay and gradient", times[0] / plain, "× plain", at_most, detail=detail)


def rows():
    model, c = wave = workloads.wave()
    yield from timing_rows(
        "wave", 5, wave, peers.wave_for_jax(), peers.wave_for_autograd(), workloads.wave_by_hand
    )

    def record_and_differentiate():
        f = on_tapekit(model, c, with_steps=True)
        return f(1.01 * c), f.derivative()

    ours, by_hand = (
        peak_bytes(run) / c.nbytes / 500
        for run in (record_and_differentiate, lambda: workloads.wave_by_hand(c))
    )
    yield Row("`wave`: peak memory", ours, "fields a step", 2, detail=f"by hand {by_hand:.2f}")
    yield from timing_rows(
        "lorenz96", 3, workloads.lorenz96(), peers.lorenz96_for_jax(), peers.lorenz96_for_autograd()
    )
