"""Records a model twice, compiles one of the two, and compares every sweep."""

import numpy as np

import tapekit as tk
import tapekit.numpy as tnp


def functional(model, x0, checkpointing=None, marked=True):
    """`model(x, np, steps)`. Unless `marked`, its time loop is a plain one."""
    with tk.push_tape() as tape:
        if checkpointing is not None:
            tape.enable_checkpointing(**checkpointing)
        x = tk.array(x0)
        control = tk.Control(x)
        y = model(x, tnp, tape.timestepper if marked else iter)
    return tk.ReducedFunctional(y, control)


def assert_close(found, expected, tolerance=1e-10):
    scale = max(np.max(np.abs(expected)), 1e-3)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_same_sweeps(f, reference, x, second_order=True):
    v = np.cos(np.arange(np.size(x))).reshape(np.shape(x))
    assert_close(f(x), reference(x))
    assert_close(f.derivative(), reference.derivative())
    if second_order:
        assert_close(f.hessian(v), reference.hessian(v))
        assert_close(f.tlm(v), reference.tlm(v))
        assert_close(f.derivative(), reference.derivative())


def build(f):
    return f._path.builds.get(f._path)


def executable(f):
    return build(f).executable


def check(model, x0, checkpointing=None, marked=True, second_order=True):
    """The compiled functional, after it has agreed with the interpreter and the plain model."""
    f = functional(model, x0, checkpointing, marked).compile()
    x = x0 + 0.01 * np.sin(1 + np.arange(np.size(x0))).reshape(np.shape(x0))
    assert_same_sweeps(f, functional(model, x0), x, second_order)
    assert executable(f).retries == 0
    assert executable(f).outputs_epoch == f._path.store.epoch, "the interpreter answered"
    assert_close(f(x), model(x.copy(), np, iter))
    return f
