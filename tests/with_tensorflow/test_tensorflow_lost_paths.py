"""Rules of TensorFlow's that give None for an input: right where that matters, or refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from test_tensorflow_call import assert_same_sweeps, functional

import tapekit as tk
from tapekit.errors import MissingRuleError, UnsupportedError
from tapekit.tensorflow import call


def padded(x, edge):
    return tf.pad(x, [[1, 2]], constant_values=edge) ** 3 * edge


def padded_by_hand(x, edge):
    return np.hstack([edge, x, edge, edge]) ** 3 * edge


def on_a_diagonal(x, rest):
    return tf.linalg.diag(x, padding_value=rest) * rest


def in_a_loop(x, edge):
    def body(i, x, late):  # The value reaches the pad only in the second pass.
        return i + 1, tf.pad(x[1:], [[0, 1]], constant_values=late), edge

    return tf.while_loop(lambda i, *_: i < 2, body, (0, x, tf.zeros_like(edge)))[1]


def test_a_pad_with_a_taped_value():
    assert_same_sweeps(lambda *xs: call(padded, *xs), padded_by_hand, (3,), ())


@pytest.mark.parametrize(
    ("law", "operation"),
    [
        (on_a_diagonal, "MatrixDiagV3"),
        (lambda x, a: tf.math.betainc(a + 1, a + 2, x), "Betainc"),
        (tf.function(padded), "PadV2"),
        (in_a_loop, "PadV2"),
        (lambda x, a: tf.cond(a < 1, lambda: padded(x, a), lambda: tf.tile(x, [2])), "PadV2"),
    ],
)
def test_an_input_that_a_rule_leaves_out_is_refused_in_every_sweep(law, operation):
    point = np.array([0.2, 0.4, 0.7])
    with tk.push_tape():
        x, a = tk.array(point), tk.array(0.0)
        J = np.sum(call(law, x, a))
    f = tk.ReducedFunctional(J, tk.Control(a))
    sweeps = f.derivative, f.jacobian, lambda: f.jacobian(sparse=True)
    for sweep in *sweeps, lambda: f.tlm(1.0), lambda: f.hessian(1.0):
        with pytest.raises(MissingRuleError, match=f"{operation}.*tf.stop_gradient"):
            sweep()
    other = tk.ReducedFunctional(J, tk.Control(x))
    slope = other.tlm(np.ones(3))
    assert slope == pytest.approx((other(point + 1e-6) - other(point - 1e-6)) / 2e-6, abs=1e-8)


def test_inputs_that_do_not_matter_or_were_stopped():
    def law(x, a):
        steps = tf.floor(4 * x) + tf.round(x) + x // a + tf.ones_like(x) + tf.zeros_like(a)
        on_a_diagonal(x, a)
        is_large = tf.reduce_sum(on_a_diagonal(x, a)) > 0
        stopped = tf.linalg.diag(x, padding_value=tf.stop_gradient(a))
        late = tf.stop_gradient(on_a_diagonal(x, a))
        return tf.where(is_large, steps * x**2 * a, x), stopped * x, late * a

    def oracle(x, a):
        steps = np.floor(4 * x) + np.round(x) + np.floor(x / a) + 1
        stopped = np.diag(x) + tk.stop_gradient(a) * (1 - np.eye(3))
        return steps * x**2 * a, stopped * x, tk.stop_gradient(stopped * a) * a

    assert_same_sweeps(lambda *xs: call(law, *xs), oracle, (3,), ())


def test_a_custom_gradient_is_believed_but_not_about_its_closure():
    @tf.custom_gradient
    def spread(x, rest, unused):
        def rule(g):
            return tf.linalg.diag_part(g), tf.reduce_sum(g) - tf.linalg.trace(g), None

        return tf.linalg.diag(x, padding_value=rest) + 0 * unused, rule

    assert_same_sweeps(
        lambda x, a: call(lambda x, a: spread(x, a, a) ** 2, x, a),
        lambda x, a: (np.diag(x) + a * (1 - np.eye(3))) ** 2,
        (3,),
        (),
    )

    def closing(x, k):
        return tf.custom_gradient(lambda x: (k * x, lambda g: k * g))(x)

    assert functional(lambda x: call(closing, x, 3.0), 1.0).derivative() == [3]
    with pytest.raises(MissingRuleError, match="Make that tensor an argument"):
        functional(lambda x, k: call(closing, x, k), 1.0, 3.0).derivative()


def test_the_hessian_of_a_variance():
    def spread(x):
        return tf.nn.moments(x, [0])[1]

    assert_same_sweeps(lambda x: call(spread, x), np.var, (4,))
    layer = keras.layers.LayerNormalization(epsilon=0.5, dtype="float64")
    assert_same_sweeps(
        lambda x: call(layer, x),
        lambda x: (x - np.mean(x)) / np.sqrt(np.var(x) + 0.5),
        (1, 4),
        tolerance=1e-6,
    )
    f = functional(lambda x: call(tf.function(spread), x), [1.0, 3.0])
    assert (list(f.derivative()[0]), f.tlm([[1.0, 0.0]])) == ([-1, 1], [-1])
    with pytest.raises(MissingRuleError, match="moments in a nested function"):
        f.hessian([[1.0, 0.0]])


def test_a_range_of_plain_floats_is_recorded():
    def law(x, start):
        return x * tf.range(start, 3, dtype=tf.float64)

    assert functional(lambda x: call(law, x, 1.0), 1.0).derivative() == [3]
    with pytest.raises(UnsupportedError, match="Range"):
        functional(lambda x: call(law, x, x), 1.0)
