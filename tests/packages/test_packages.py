"""`discretize` and `fdtd` through the import hook, against a process without it."""

import json
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapekit as tk

with tk.install_import_hook("package_models", "discretize", "fdtd"):
    import package_models as models

RECORDED, MOVED = [0.3, 0.8, 0.5], [0.5, 0.6, 0.9]


@cache
def plain(name):
    command = [sys.executable, models.__file__, name, json.dumps(MOVED)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.parametrize("name", ["resistivity", "tree", "waveguide"])
def test_with_nothing_taped(name):
    assert getattr(models, name)(np.array(MOVED)) == pytest.approx(plain(name)[0], rel=1e-13)


@pytest.mark.parametrize(
    ("name", "is_compiled"),
    [("resistivity", False), ("tree", False), ("waveguide", False), ("waveguide", True)],
)
def test_to_second_order(name, is_compiled):
    with tk.push_tape():
        m = tk.array(RECORDED)
        f = tk.ReducedFunctional(getattr(models, name)(m), tk.Control(m))
    if is_compiled:
        counts = re.search(r"Compiled: (\d+) of (\d+)", f.compile().summary().replace(",", ""))
        assert int(counts[1]) > 0.9 * int(counts[2])
    value, gradient, action = plain(name)
    assert float(f(MOVED)) == pytest.approx(value, rel=1e-11)
    assert_allclose(f.derivative(), gradient, rtol=1e-6)
    assert_allclose(f.hessian(models.DIRECTION), action, rtol=1e-4)


def test_a_taped_value_that_reaches_cython():
    mesh = models.discretize.TensorMesh([4, 4])
    with pytest.raises(tk.TapeError, match=r"interputils_cython\S* is compiled code.*primitive"):
        tk.grad(lambda x: mesh.get_interpolation_matrix(x).sum())(np.full((1, 2), 0.3))
