"""A path through TensorFlow stays in its process."""

import copy
import pickle

import pytest
import tensorflow as tf

import tapekit as tk
from tapekit.tensorflow import call


@pytest.mark.parametrize("clone", [pickle.dumps, copy.deepcopy])
def test_the_refusal_names_the_block(clone):
    f = tk.trace(lambda x: call(tf.square, x), 2.0)
    with pytest.raises(tk.TapeError, match=r"block 'square.*runs TensorFlow.*in each worker"):
        clone(f)
    assert (f(3.0), f.derivative()) == (9, 6)
