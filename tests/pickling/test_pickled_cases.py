"""Every operation survives a pickle."""

import pickle
import warnings

import numpy as np
import pytest
from cases import all_cases
from checker import Model

CASES = all_cases()


@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_a_copy_gives_what_the_original_does(case):
    model = Model(case)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        original = model.record()[0]
        copy = pickle.loads(pickle.dumps(original))
        weights = model.rng.random(original.functional.shape)
        direction = model.rng.random(model.point.shape)
        results = [
            (f(model.point), f.derivative(weights), f.hessian(direction)) for f in (copy, original)
        ]
    for found, expected in zip(*results):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)
