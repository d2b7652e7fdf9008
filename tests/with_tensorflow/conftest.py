import keras
import pytest
import tensorflow as tf

# The fewest with which a callback can run TensorFlow: two callbacks at once would hang.
tf.config.threading.set_inter_op_parallelism_threads(2)
tf.config.threading.set_intra_op_parallelism_threads(1)


@pytest.fixture
def network():
    def build(inputs=1, hidden=4, outputs=1, dtype="float64"):
        keras.utils.set_random_seed(0)
        return keras.Sequential(
            [
                keras.Input((inputs,), dtype=dtype),
                keras.layers.Dense(hidden, "tanh", bias_initializer="random_normal", dtype=dtype),
                keras.layers.Dense(outputs, dtype=dtype),
            ],
            name="law",
        )

    return build
