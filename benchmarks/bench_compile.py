"""Compiled functionals against JAX, and the time that compiling takes."""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

import numpy as np
from checkpoint_schedules import MultistageCheckpointSchedule

from benchmarks import peers, stencil_models, workloads
from benchmarks.harness import Row, best_of, milliseconds, seconds
from benchmarks.recording import on_tapekit

MODELS = [
    ("wave", workloads.wave, peers.wave_for_jax, 1.5),
    ("lorenz96", workloads.lorenz96, peers.lorenz96_for_jax, 1),
    *(
        (name, getattr(stencil_models, name), getattr(stencil_models, f"{name}_for_jax"), 1.5)
        for name in ("reaction_diffusion", "heat_3d", "finite_volumes")
    ),
]


def fastest_jax(transform, build, *arguments):
    """The quickest of the ways to write the time loop, compiled and warm, and its name."""
    jax = peers.jax_in_double_precision()
    arguments = [jax.numpy.asarray(argument) for argument in arguments]

    def waiting(function):
        return lambda: jax.block_until_ready(function(*arguments))

    ways = {k: waiting(jax.jit(transform(build(scan=s)))) for k, s in peers.jax_scans().items()}
    times = dict(zip(ways, best_of(*ways.values(), repeats=2)))
    name = min(times, key=times.get)
    return ways[name], name


def race(work, ours, jax_way, target):
    theirs, way = jax_way
    for found, expected in zip(ours(), theirs(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-8 * np.max(np.abs(expected)))
    # JAX's threads spin for a while after a call, so each side has its runs in a row.
    (tapekit,), (jax,) = best_of(ours, repeats=7), best_of(theirs)
    detail = f"{milliseconds(tapekit=tapekit, JAX=jax)} ({way})"
    return Row(work, jax / tapekit, "× JAX's speed", at_least=target, detail=detail)


def speed_rows(name, workload, for_jax, target):
    jax = peers.jax_in_double_precision()
    model, x = workload()
    f = on_tapekit(model, x, with_steps=True).compile()
    way = fastest_jax(jax.value_and_grad, for_jax, x)
    yield race(
        f"`{name}` compiled: value and gradient", lambda: (f(x), f.derivative()), way, target
    )
    if name == "wave":
        v = np.cos(np.arange(x.size)).reshape(x.shape)

        def action(model):
            return lambda x, v: jax.jvp(jax.grad(model), (x,), (v,))[1:]

        def at_a_new_point():
            f(x)
            return [f.hessian(v)]

        way = fastest_jax(action, for_jax, x, v)
        yield race("`wave` compiled: replay and Hessian action", at_a_new_point, way, target)


def time_compiling(n_steps):
    """In a process of its own: the seconds for `compile()`, and for the part that is LLVM's."""

    f = on_tapekit(*workloads.wave(n_steps=n_steps), with_steps=True)
    first = seconds(f.compile)
    twin = type(f)(f.functional, f.controls[0])
    f._path.store.forget_plans()
    print(first, first - seconds(twin.compile))


def compiling(n_steps, cache):
    program = f"from benchmarks.bench_compile import *; time_compiling({n_steps})"
    env = {**os.environ, "TAPEKIT_CACHE_DIR": cache}
    return map(float, subprocess.check_output([sys.executable, "-c", program], env=env).split())


def compiling_rows():
    with TemporaryDirectory() as cache, TemporaryDirectory() as another:
        cold, kernels = compiling(500, cache)
        yield Row("Compiling `wave`", cold, "s", at_most=30)
        warm, _ = compiling(500, cache)
        yield Row("Compiling `wave` from the cache", warm, "s", at_most=2)
        whole, more = compiling(5000, another)
        same = sorted(os.listdir(cache)) == sorted(os.listdir(another))
        detail = milliseconds(kernels=more, reading_the_tape=whole - more, kernels_at_500=kernels)
        yield Row(
            "Compiling `wave` at ten times the steps",
            len(os.listdir(another)) / len(os.listdir(cache)),
            "× the kernels",
            at_most=1,
            detail=f"{'the same' if same else 'other'} kernels; {detail}",
        )


def checkpointed_row(n_steps=2000):
    model, c = workloads.wave(n_steps=n_steps)
    schedule = MultistageCheckpointSchedule(n_steps, 30, 0)
    f = on_tapekit(model, c, with_steps=True, schedule=schedule).compile()
    compiled, plain = best_of(lambda: (f(c), f.derivative()), lambda: model(c), repeats=2)
    return Row(
        f"`wave` compiled, {n_steps:,} steps with 30 snapshots: value and gradient",
        compiled / plain,
        "× plain",
        detail=milliseconds(tapekit=compiled, plain=plain),
    )


def rows():
    with TemporaryDirectory() as cache:
        os.environ["TAPEKIT_CACHE_DIR"] = cache
        for model in MODELS:
            yield from speed_rows(*model)
        yield checkpointed_row()
    yield from compiling_rows()
