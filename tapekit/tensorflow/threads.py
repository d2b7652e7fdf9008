"""A graph that calls back into a tape waits, in one of TensorFlow's threads, for its result.

A TensorFlow function on that tape needs another of these threads, and would wait for ever.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tensorflow as tf

from tapekit.errors import UnsupportedError

_IS_HOLDING = ContextVar("is_holding", default=False)


@contextmanager
def holding_a_thread() -> Iterator[None]:
    token = _IS_HOLDING.set(True)
    try:
        yield
    finally:
        _IS_HOLDING.reset(token)


def require_a_thread() -> None:
    if _IS_HOLDING.get() and _pool_size() == 1:
        raise UnsupportedError(
            "tensorflow.call inside as_function inside a tf.function needs two threads. Start the "
            "program with tf.config.threading.set_inter_op_parallelism_threads(2)."
        )


def _pool_size() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    chosen = tf.config.threading.get_inter_op_parallelism_threads()
    return chosen or int(os.environ.get("TF_NUM_INTEROP_THREADS") or 0) or cores or 1
