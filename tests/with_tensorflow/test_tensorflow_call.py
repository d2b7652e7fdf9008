"""TensorFlow on the tape, against the same functions in taped NumPy."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from bridge_oracles import assert_same_sweeps, by_hand, functional

import tapekit as tk
from tapekit.errors import BranchError, InputError, MissingRuleError, UnsupportedError
from tapekit.tensorflow import call


def looped(x):
    return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.sin(y) * x), (0, x))[1]


def branching(x):
    if tf.reduce_sum(x) > 0:
        return x**3
    return -x


CASES = {
    "elementwise": (lambda x, a: tf.sin(x) * a, lambda x, a: np.sin(x) * a, [(2, 3), ()]),
    "linear, with an unused input": (lambda x, y: 2 * x, lambda x, y: 2 * x, [(3,), (2,)]),
    "identity": (lambda x: (x, x), lambda x: (x + 0, x + 0), [(3,)]),
    "gather": (lambda x: tf.gather(x, [2, 0, 2]) ** 2, lambda x: x[[2, 0, 2]] ** 2, [(3,)]),
    "mixing": (lambda x: x / tf.reduce_sum(x), lambda x: x / np.sum(x), [(4, 2)]),
    "last axes": (
        lambda g: g * tf.reduce_sum(g**2, 0),
        lambda g: g * np.sum(g**2, 0),
        [(2, 4, 3)],
    ),
    "several outputs": (
        lambda x, y: {"a": tf.reduce_sum(x * y), "b": [tf.exp(y), tf.stop_gradient(x) * x]},
        lambda x, y: {"a": np.sum(x * y), "b": [np.exp(y), tk.stop_gradient(x) * x]},
        [(3,), (3,)],
    ),
    "loop": (looped, lambda x: np.sin(np.sin(np.sin(x) * x) * x) * x, [(3,)]),
    "tf.function": (tf.function(branching), lambda x: x**3, [(3,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_functions_in_every_sweep(name):
    function, oracle, shapes = CASES[name]
    assert_same_sweeps(lambda *xs: call(function, *xs), oracle, *shapes)


def test_complex_values():
    def model(inside):
        return lambda x, y: np.imag((1 + 2j) * inside(x + 1j * y) ** 2)

    def law(z):
        return tf.exp(z) * tf.math.conj(z)

    oracle = model(lambda z: np.exp(z) * np.conj(z))
    assert_same_sweeps(model(lambda z: call(law, z)), oracle, (3,), (3,), tolerance=1e-9)


def test_nested_arguments_settings_and_integer_results():
    def law(pair, options, power, scale):
        return pair[0] ** power * options["by"] * pair[1] * scale, tf.argmax(pair[0])

    def model(x, y):
        z, largest = call(law, [x, y], {"by": np.float32(2), "label": "x"}, 3, [1, 2, 3])
        return z[largest]

    assert_same_sweeps(model, lambda x, y: (2 * x**3 * y * [1, 2, 3])[np.argmax(x)], (3,), (3,))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-4)])
def test_keras_model_in_every_sweep(network, dtype, tolerance):
    model = network(2, 3, 2, dtype)
    shapes = [(5, 2), *(w.shape for w in model.get_weights())]
    assert_same_sweeps(
        lambda x, *w: call(model, x, weights=w), by_hand, *shapes, tolerance=tolerance
    )


@pytest.mark.parametrize(
    ("activation", "oracle"),
    [
        ("silu", lambda x: x / (1 + np.exp(-x))),
        ("softplus", lambda x: np.log1p(np.exp(x))),
        ("elu", lambda x: np.where(x > 0, x, np.expm1(x))),
    ],
)
def test_activations_with_gradients_of_their_own(activation, oracle):
    layer = keras.layers.Activation(activation, dtype="float64")
    assert_same_sweeps(lambda x: call(layer, x - 0.8), lambda x: oracle(x - 0.8), (6,))


def test_convolution_and_normalisation_against_differences():
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((4, 1), dtype="float64"),
        keras.layers.Conv1D(3, 2, activation="tanh", dtype="float64"),
        keras.layers.LayerNormalization(dtype="float64"),
    ]
    model, (x, v) = keras.Sequential(layers), np.random.default_rng(0).normal(size=(2, 2, 4, 1))
    f = functional(lambda x: np.sum(call(model, x) ** 3), 0 * x)
    down, middle, up = (np.sum(model(x + h * v).numpy() ** 3) for h in (-1e-4, 0, 1e-4))
    f([x])
    slopes = [f.tlm([v])[0], np.sum(f.derivative()[0] * v)]
    assert slopes == pytest.approx([(up - down) / 2e-4] * 2, rel=1e-4)
    assert np.sum(f.hessian([v])[0] * v) == pytest.approx((up - 2 * middle + down) / 1e-8, rel=1e-3)


def test_taylor_rates_by_the_weights(network):
    model, rng = network(), np.random.default_rng(0)
    x, start = rng.normal(size=(6, 1)), model.get_weights()
    with tk.push_tape() as tape:
        weights = [tk.array(w) for w in start]
        y = call(model, x, weights=weights)
        assert len(tape.get_blocks()) == 1
        J = np.sum(y**2)
    f = tk.ReducedFunctional(J, [tk.Control(w) for w in weights])
    point, v = [w + 0.1 for w in start], [0.3 * rng.normal(size=w.shape) for w in start]
    assert tk.taylor_test(f, point, v) == pytest.approx(2, abs=0.1)
    curvature = sum(np.sum(h * t) for h, t in zip(f.hessian(v), v))
    assert tk.taylor_test(f, point, v, Hm=curvature) == pytest.approx(3, abs=0.1)
    assert all(map(np.array_equal, model.get_weights(), start))


def test_default_weights_are_those_at_the_call(network):
    model, x = network(), np.ones((2, 1))
    before = model.get_weights()
    first = functional(lambda x: call(model, x), x)
    model.set_weights([2 * w for w in before])
    second = functional(lambda x: call(model, x), x)
    assert np.allclose(first([3 * x])[0], by_hand(3 * x, *before))
    assert np.allclose(second([3 * x])[0], by_hand(3 * x, *model.get_weights()))


def test_unbuilt_layers_with_state_run_in_inference_mode():
    layers = keras.layers
    model = keras.Sequential([layers.Dense(2), layers.BatchNormalization(), layers.Dropout(0.5)])
    x = np.arange(6.0).reshape(2, 3)
    assert np.allclose(np.asarray(call(model, x)), model(x), atol=1e-5)
    for variables in model.weights, model.trainable_weights:
        found = call(model, x, weights=[v.numpy() for v in variables])
        assert np.allclose(np.asarray(found), model(x), atol=1e-5)


def test_an_input_signature_sets_the_type():
    square = tf.function(lambda x: x**2, input_signature=[tf.TensorSpec([None], tf.float32)])
    for function in square, square.get_concrete_function():
        assert_same_sweeps(partial(call, function), lambda x: x**2, (3,), tolerance=1e-5)


@pytest.mark.parametrize("wrap", [np.asarray, tf.constant])
def test_a_closure_is_read_at_each_call(wrap):
    def model(x):
        def law(x):
            return x * factor

        for step in range(3):
            factor = wrap(np.full(200, step + 2.0))
            x = call(law, x)
        return np.sum(x)

    assert np.all(functional(model, np.ones(200)).derivative()[0] == 24)


def test_the_steps_of_a_loop_share_their_graphs(network):
    model = network()
    with tk.push_tape() as tape:
        x = tk.array(np.ones((2, 1)))
        call(model, call(model, x))
    first, second = tape.get_blocks()
    assert first.op._trace is second.op._trace


def test_equal_graphs_keep_their_own_custom_gradients():
    def scaling_the_gradient(factor):
        return tf.custom_gradient(lambda x: (tf.identity(x), lambda g: factor * g))

    f = functional(lambda x: call(scaling_the_gradient(2), call(scaling_the_gradient(3), x)), 1.0)
    assert f.derivative() == [6]


def test_a_captured_variable_must_stay():
    a = tf.Variable(2.0, dtype=tf.float64)
    f = functional(lambda x: call(lambda x: a * x**2, x), 3.0)
    assert f.derivative() == [12] and f.hessian([1.0]) == [4]
    a.assign(5.0)
    assert functional(lambda x: call(lambda x: a * x**2, x), 3.0).derivative() == [30]
    for sweep in f.derivative, lambda: f.tlm([1.0]), lambda: f([1.0]):
        with pytest.raises(UnsupportedError, match="has changed since"):
            sweep()
    a.assign(2.0)
    assert f([1.0]) == [2]


def test_what_a_replay_could_not_repeat_is_refused():
    count = tf.Variable(0.0, dtype=tf.float64)
    noisy = tf.function(lambda x: x + tf.random.normal([], dtype=tf.float64))
    refused = {
        "RandomStandardNormal": lambda x: noisy(x),
        "AssignAddVariableOp": lambda x: x * count.assign_add(1.0),
        "numpy_function": lambda x: x + tf.numpy_function(np.sin, [x], tf.float64),
        "py_function": lambda x: x + tf.py_function(tf.sin, [x], tf.float64),
    }
    for message, law in refused.items():
        with pytest.raises(UnsupportedError, match=message):
            functional(lambda x, law=law: call(law, x), 1.0)
    assert count.numpy() == 0


@pytest.mark.parametrize("value", [2.0, [2.0, 3.0]])
@pytest.mark.parametrize(
    "law", [lambda x, a: x * a, lambda x, a: a * x, lambda x, a: x * tf.constant(a, tf.float64)]
)
def test_a_taped_value_in_the_closure_is_refused(value, law):
    with pytest.raises(UnsupportedError, match="as an argument"):
        functional(lambda x, a: call(lambda x: law(x, a), x), [1.0, 1.0], value)


def test_missing_rules_raise():
    @tf.custom_gradient
    def sine(x):
        def gradient(g):
            return tf.reshape(tf.numpy_function(np.cos, [x], tf.float64), x.shape) * g

        return tf.sin(x), gradient

    f = functional(lambda x: call(sine, x), 1.0)
    assert f.derivative()[0] == pytest.approx(np.cos(1))
    with pytest.raises(MissingRuleError, match="its gradient uses PyFunc"):
        f.hessian([1.0])
    f = functional(lambda x: call(lambda x: tf.raw_ops.PreventGradient(input=x), x), 1.0)
    with pytest.raises(MissingRuleError, match="cannot give the gradient"):
        f.derivative()


def test_what_tensorflow_takes_for_constant_raises():
    for law in (
        lambda x: tf.range(x, 3, dtype=tf.float64),
        tf.function(lambda x: tf.one_hot(1, 3, on_value=2 * x)),
    ):
        with pytest.raises(UnsupportedError, match="takes for a constant"):
            functional(lambda x, law=law: call(law, x), 1.0)
    resized = functional(lambda x: call(tf.image.resize, x, [4, 4]), np.ones((2, 2, 1)))
    assert np.all(resized.derivative()[0] == 4)
    with pytest.raises(MissingRuleError, match="ResizeBilinearGrad"):
        resized.tlm([np.ones((2, 2, 1))])

    def harmless(x):
        return x * tf.range(3, dtype=x.dtype) * tf.one_hot(tf.argmax(x), 3, dtype=x.dtype)

    assert list(functional(lambda x: call(harmless, x), [1.0, 2, 3]).derivative()[0]) == [0, 0, 2]


def test_a_shape_that_changes_raises():
    f = functional(lambda x: call(lambda x: x[x > 0] ** 2, x), [1.0, -1.0])
    assert f([[-1.0, 3.0]])[0] == 9 and list(f.derivative()[0]) == [0, 6]
    with pytest.raises(BranchError, match="returns shapes"):
        f([[1.0, 1.0]])


def test_bad_input(network):
    model, x = network(), np.ones((2, 1))
    for message, attempt in {
        "needs a function": lambda: call(3, x),
        "is for Keras models": lambda: call(tf.sin, x, weights=[x]),
        "has weights of shapes": lambda: call(model, x, weights=model.get_weights()[::-1]),
        "must be a list": lambda: call(model, x, weights=x),
        "has to return dense tensors": lambda: call(lambda x: None, x),
    }.items():
        with pytest.raises(InputError, match=message):
            attempt()


@pytest.mark.parametrize(
    ("law", "shape", "entries"),
    [
        (tf.tanh, (300, 3), 900),
        (tf.nn.softmax, (300, 3), 2700),
        (lambda g: g * tf.reduce_sum(g**2, 0), (2, 100, 3), 1200),
        (lambda x: (tf.sin(x), tf.reduce_prod(x, 1)), (300, 3), 1800),
        (lambda x: x + 1e-9 * tf.roll(x, 1, 0), (120,), 120**2),
    ],
)
def test_pointwise_laws_have_sparse_jacobians(law, shape, entries):
    x = np.random.default_rng(0).normal(size=shape)
    f = functional(lambda x: call(law, x), x)
    blocks = [row[0] for row in f.jacobian(sparse=True)]
    assert sum(block.nnz for block in blocks) == entries
    for block, tangent in zip(blocks, f.tlm([x])):
        np.testing.assert_allclose(block @ x.ravel(), tangent.ravel(), atol=1e-12)


def test_checkpointed_and_compiled_loops(network):
    model = network()

    def run(law, memory=None):
        with tk.push_tape() as tape:
            if memory:
                tape.enable_checkpointing(memory=memory)
            weights, u = [tk.array(w) for w in model.get_weights()], np.ones((500, 1))
            for _ in tape.timestepper(range(12)):
                u = u + 0.1 * law(u, weights)
            return tk.ReducedFunctional(np.sum(u**2), [tk.Control(w) for w in weights])

    def law(u, weights):
        return call(model, u, weights=weights)

    point, oracle = [w + 0.1 for w in model.get_weights()], run(lambda u, w: by_hand(u, *w))
    wanted = [oracle(point), *oracle.derivative(), *oracle.hessian(point)]
    for f in run(law, "80 kB"), run(law).compile():
        assert all(map(np.allclose, [f(point), *f.derivative(), *f.hessian(point)], wanted))
