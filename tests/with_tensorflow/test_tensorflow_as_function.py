"""Functionals in TensorFlow, against the same model in TensorFlow's own operations."""

import keras
import numpy as np
import pyadjoint
import pytest
import tensorflow as tf
from bridge_oracles import assert_bad_input_raises

import tapekit as tk
from tapekit.errors import MissingRuleError
from tapekit.scipy import sparse
from tapekit.tensorflow import as_function, call

L = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(3, 3))
M, V = np.array([0.3, -0.2, 0.5]), np.array([1.0, -2.0, 0.5])
modes = pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "graph"])


@pytest.fixture
def solve():
    with tk.push_tape():
        m, load = tk.array(np.zeros(3)), tk.array(1.0)
        u = sparse.linalg.spsolve(L + sparse.diags_array(np.exp(m)), load * np.ones(3))
        outputs = [u, np.sum(u**2)]
    return as_function(tk.ReducedFunctional(outputs, [tk.Control(m), tk.Control(load)]))


def native(m, load):
    A = L.toarray() + tf.linalg.diag(tf.exp(m))
    u = tf.linalg.solve(A, tf.ones_like(m)[..., None])[..., 0] * load[..., None]
    return u, tf.reduce_sum(u**2, -1)


def loss_of(model):
    """Two calls at different points, each with weights that vary."""

    def loss(m, load):
        (u, size), (other, _) = model(m, load), model(2 * m, load**2)
        return tf.reduce_sum(tf.sin(u) * other) + tf.reduce_sum(size**2)

    return loss


def derivatives(loss, m, load):
    with tf.GradientTape() as outer:
        outer.watch([m, load])
        with tf.GradientTape() as inner:
            inner.watch([m, load])
            value = loss(m, load)
        gradient = inner.gradient(value, [m, load])
        slope = tf.reduce_sum(gradient[0] * V)
    return [value, *gradient, *outer.gradient(slope, [m, load])]


def tensors(*values):
    return [tf.constant(value, tf.float64) for value in values]


@pytest.mark.parametrize("m", [M, np.stack([M, -M, 2 * M, V])], ids=["single", "minibatch"])
@pytest.mark.parametrize("graph", ["nothing", "the loss", "all"])
def test_first_and_second_derivatives(solve, m, graph):
    loss = tf.function(loss_of(solve)) if graph == "the loss" else loss_of(solve)
    run = tf.function(derivatives) if graph == "all" else derivatives
    point = tensors(m, 0.7)
    for found, wanted in zip(run(loss, *point), derivatives(loss_of(native), *point)):
        np.testing.assert_allclose(found, wanted, rtol=1e-10)


@modes
def test_taylor_rates(solve, mode):
    run = mode(lambda m: derivatives(loss_of(solve), m, *tensors(0.7)))
    value, gradient, _, action, _ = (x.numpy() for x in run(*tensors(M)))
    steps = 0.01 / 2 ** np.arange(3)
    first = np.array([run(*tensors(M + h * V))[0] - value - h * gradient @ V for h in steps])
    second = first - steps**2 / 2 * (action @ V)
    assert np.log2(first[:-1] / first[1:]) == pytest.approx(2, abs=0.1)
    assert np.log2(second[:-1] / second[1:]) == pytest.approx(3, abs=0.1)


@modes
def test_the_jacobian_of_a_gradient_tape(solve, mode):
    def jacobian(model, m, load):
        with tf.GradientTape() as tape:
            tape.watch(m)
            u = model(m, load)[0]
        return tape.jacobian(u, m)

    point = tensors(M, 0.7)
    np.testing.assert_allclose(mode(jacobian)(solve, *point), jacobian(native, *point))


def forward(loss, m, load):
    with tf.autodiff.ForwardAccumulator(m, tf.constant(V)) as accumulator:
        value = loss(m, load)
    return accumulator.jvp(value)


def test_forward_mode_is_right_or_raises(solve):
    point, loss = tensors(M, 0.7), loss_of(solve)
    wanted = forward(loss_of(native), *point)
    np.testing.assert_allclose(forward(loss, *point), wanted)
    np.testing.assert_allclose(forward(tf.function(loss), *point), wanted)
    with pytest.raises(LookupError, match="nested GradientTapes"):
        tf.function(forward, autograph=False)(loss, *point)


@modes
def test_forward_over_reverse_raises(solve, mode):
    def gradient(m, load):
        with tf.GradientTape() as tape:
            tape.watch(m)
            value = solve(m, load)[1]
        return tape.gradient(value, m)

    with pytest.raises(Exception, match="nested GradientTapes"):
        mode(forward)(gradient, *tensors(M, 0.7))


def test_third_order_raises(solve):
    m, load = tensors(M, 0.7)
    with tf.GradientTape() as tape:
        tape.watch(m)
        action = derivatives(loss_of(solve), m, load)[3]
    with pytest.raises(MissingRuleError, match="nested GradientTapes"):
        tape.gradient(action, m)


def test_types_and_static_shapes(solve):
    graph = tf.function(solve).get_concrete_function(tf.TensorSpec([None, 3], tf.float32), 0.7)
    u, size = graph.structured_outputs
    assert (u.shape.as_list(), size.shape.as_list(), u.dtype) == ([None, 3], [None], tf.float32)
    assert graph(tf.zeros([0, 3]))[0].shape == (0, 3)
    wanted = native(*tensors([1.0, 2.0, 3.0], 0.7))[0]
    np.testing.assert_allclose(graph(tf.constant([[1.0, 2.0, 3.0]]))[0][0], wanted, rtol=1e-6)
    for found in solve([1, 2, 3], 0.7), solve([np.arange(1, 4), tf.Variable(0.7, dtype="float64")]):
        np.testing.assert_allclose(found[0], wanted, rtol=1e-14)
    assert solve(np.zeros((2, 1, 3)), np.ones(4))[0].shape == (2, 4, 3)


def test_bad_input(solve):
    assert_bad_input_raises(as_function, solve, M)


@modes
def test_a_failed_replay_raises_and_leaves_the_function_usable(mode):
    with tk.push_tape():
        x = tk.array(1.0)
        f = tk.ReducedFunctional(x**2 if x > 0 else -x, tk.Control(x))
    function = mode(as_function(f))
    with pytest.raises((tk.TapeError, tf.errors.OpError), match=r"branch|path"):
        function(tf.constant(-1.0))
    assert function(tf.constant(3.0)) == 9


@modes
def test_tensorflow_on_a_tape_in_tensorflow(mode):
    with tk.push_tape():
        m, load = tk.array(np.zeros(3)), tk.array(1.0)
        outputs = list(call(native, m, load))
    both = as_function(tk.ReducedFunctional(outputs, [tk.Control(m), tk.Control(load)]))
    point = tensors(M, 0.7)
    found = mode(derivatives)(loss_of(both), *point)
    assert all(map(np.allclose, found, derivatives(loss_of(native), *point)))


def test_a_functional_of_plain_pyadjoint():
    with pyadjoint.set_working_tape(pyadjoint.Tape()):
        pyadjoint.continue_annotation()
        a = pyadjoint.AdjFloat(1.0)
        cube = as_function(pyadjoint.ReducedFunctional(a * a * a, pyadjoint.Control(a)))
    x = tf.Variable([2.0, 3.0])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = cube(x)
        slope = inner.gradient(y, x)
    assert list(slope) == [12, 27] and list(outer.gradient(slope, x)) == [12, 18]


def test_keras_fits_through_a_solve(solve):
    keras.utils.set_random_seed(0)
    state = keras.layers.Lambda(lambda m: solve(m, 1.0)[0], output_shape=(3,))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3), state])
    x = np.array([[-1.0], [1.0]])
    data = native(*tensors(x * M, 1.0))[0].numpy()
    model.compile(keras.optimizers.Adam(0.1), "mse", jit_compile=False)
    model.fit(np.tile(x, (150, 1)), np.tile(data, (150, 1)), batch_size=2, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0][0], M, atol=0.02)


@modes
def test_named_parameters(mode):
    product = mode(as_function(tk.trace(lambda p: p["a"] * p["b"] ** 2, {"a": 1.0, "b": 2.0})))
    named = {"b": tf.Variable(3.0), "a": tf.Variable(2.0)}
    with tf.GradientTape() as tape:
        value = product(named)
    assert value == 18 and tape.gradient(value, named) == {"a": 9, "b": 12}
