"""A tape's own forward sweeps at a repeated eigenvalue. They leave a result on every variable."""

import numpy as np
import pytest

import tapekit as tk
from tapekit.errors import SolveError

DIRECTION = np.random.default_rng(0).normal(size=(3, 3))


def by_tangent(tape, a, results):
    a.block_variable.tlm_value = DIRECTION
    tape.evaluate_tlm()
    return [result.block_variable.tlm_value for result in results]


def by_matrix(tape, a, results):
    tape.evaluate_tlm_matrix(inputs=a)
    return [np.sum(result.block_variable.tlm_matrix[0] * DIRECTION) for result in results]


def swept(model, sweep):
    with tk.push_tape() as tape:
        a = tk.array(np.diag([5.0, 2, 2]))
        results = model(*np.linalg.eigh(a))
    return sweep(tape, a, results)


@pytest.mark.parametrize("sweep", [by_tangent, by_matrix])
class TestWithoutOutputs:
    def test_what_is_not_used_does_no_harm(self, sweep):
        found = swept(lambda values, vectors: [values[0] + values[1]], sweep)
        assert found == pytest.approx([DIRECTION[1, 1] + DIRECTION[2, 2]])
        found = swept(lambda values, vectors: [vectors[0, :2] @ vectors[1, :2]], sweep)
        assert found == pytest.approx([DIRECTION[1, 0] / (2 - 5)])

    def test_a_last_result_without_a_derivative_raises(self, sweep):
        with pytest.raises(SolveError, match="is repeated"):
            swept(lambda values, vectors: [values[0]], sweep)

    def test_values_on_the_way_are_right_or_nan(self, sweep):
        def model(values, vectors):
            member = values[0]
            pair = member + values[1]
            return member, pair, pair**2

        member, *smooth = swept(model, sweep)
        assert np.isnan(member)
        assert smooth == pytest.approx(np.array([1, 8]) * (DIRECTION[1, 1] + DIRECTION[2, 2]))
