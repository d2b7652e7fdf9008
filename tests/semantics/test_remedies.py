"""Each refusal names the function that the user called, and a remedy that can work."""

import math
import re
import statistics
import warnings
from importlib import import_module

import numpy as np
import pytest
import scipy

import tapekit as tk
import tapekit.numpy as tnp
import tapekit.scipy as tsp
from tapekit.arrays import remedies
from tapekit.errors import UnsupportedError

VECTOR, MATRIX = np.array([1.0, 2, 3, 4.5]), np.array([[2.0, 1], [1, 3]])
ARGUMENTS = [(VECTOR,), (MATRIX,), (VECTOR, VECTOR), (MATRIX, MATRIX)]
MODULES = """numpy numpy.ma numpy.polynomial.chebyshev scipy.fft scipy.fftpack
    scipy.integrate scipy.interpolate scipy.linalg scipy.ndimage scipy.signal scipy.spatial.distance
    scipy.special"""


def refusal(function, arguments):
    """Its message, or None."""
    with tk.push_tape():
        try:
            function(*map(tk.array, arguments))
        except (tk.TapeError, TypeError, AttributeError) as error:
            return str(error) if isinstance(error, UnsupportedError) else None
    return None


def accepted(function):
    """The first arguments that it takes when they are plain."""
    for arguments in ARGUMENTS:
        try:
            function(*map(np.copy, arguments))
        except Exception:
            continue
        return arguments
    return None


@pytest.mark.parametrize("module", MODULES.split())
def test_the_refusals_of_all_public_functions(module):
    own, ours = import_module(module), import_module(f"tapekit.{module}")
    faults, count = [], 0
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for name in own.__all__:
            function = getattr(own, name)
            if re.match("test|info|set|show", name) or not (arguments := accepted(function)):
                continue
            plain, changed = refusal(function, arguments), refusal(getattr(ours, name), arguments)
            for text in filter(None, (plain, changed)):
                count += 1
                is_general = "lose its derivative" in text or "lose the derivative" in text
                names = name, getattr(function, "__name__", name)
                if "Join the list" in text or (is_general and not text.split()[0].endswith(names)):
                    faults.append(text)
            advice = f"Use tapekit.{module}.{getattr(function, '__name__', name)}."
            is_useless = changed and ("no taped version" in changed or "would turn" in changed)
            if advice in (plain or "") and is_useless:
                faults.append(plain)
            if plain and not changed and not re.search(r"(Use|one,) tapekit\.", plain):
                faults.append(plain)
    assert count and not faults


@pytest.mark.parametrize("name", remedies.NEAREST)
def test_what_is_advised_is_recorded(name):
    if name.endswith("vander"):
        function = remedies._found(name)
        assert function(VECTOR, 2).shape == (4, 3)  # Its product with taped coefficients is.
    else:
        assert remedies._recorded_as(name) is not None


CALLS = [
    (lambda x: np.unique_values(x), r"^np\.unique_values has no .*Use np\.unique if"),
    (
        lambda x: tsp.integrate.dblquad(lambda s, t: t * x[0], 0, 1, 0, 1),
        r"^scipy\.integrate\.dblquad .*Use tapekit\.scipy\.integrate\.quad if",
    ),
    (lambda x: tsp.signal.welch(x), r"^scipy\.signal\.welch .*Use tapekit\.scipy\.fft\.rfft if"),
    (lambda x: tsp.stats.skew(x), r"^scipy\.stats\.skew would .* Write it .*tapekit\.primitive"),
    (
        lambda x: scipy.interpolate.CubicSpline(VECTOR, VECTOR)(x),
        r"^scipy\.interpolate\.CubicSpline .*Use tapekit\.scipy\.interpolate\.CubicSpline\.",
    ),
    (lambda x: list(map(scipy.linalg.norm, [x])), r"^scipy\.linalg\.norm .*Use tapekit\.scipy\."),
    (lambda x: np.pad(VECTOR, 1, constant_values=x[0]), r"^np\.pad .*Use tapekit\.numpy\.pad\. To"),
    (lambda x: np.random.normal(x), r"^np\.random\.normal .*Use tapekit\.numpy\.random\.normal"),
    (lambda x: np.random.gamma(x), r"^np\.random\.gamma .* Write it with"),
    (lambda x: np.vectorize(abs)(x), r"^np\.vectorize .*Use tapekit\.numpy\.vectorize"),
    (lambda x: np.r_[x[0], 1], r"^np\.r_ .*Use tapekit\.numpy\.r_\."),
    (lambda x: np.ma.clip(x, 0, 1), r"^np\.ma\.clip .*Use np\.clip if"),
    (lambda x: np.ma.sum(x), r"^np\.ma\.sum .*Use np\.sum if"),
    (lambda x: np.float32(x), r"^np\.float32 .*Use x\.astype\(np\.float32\)"),
    (lambda x: math.erf(x[0]), r"^math\.erf .*Use scipy\.special\.erf\."),
    (lambda x: eval("math.cos(x[0])", {"math": math, "x": x}), r"^math\.cos .*Use np\.cos\."),
    (lambda x: float(x[0]), r"^float\(\) .*Go on with the Array itself"),
    (lambda x: statistics.fmean(x), r"^statistics\.fmean .*primitive, or edit statistics, line"),
    (lambda x: tnp.linalg.norm([x[0], x[1]]), r"^np\.linalg\.norm .* Join the list .*np\.stack"),
    (lambda x: tnp.average([1, 2], weights=[x[0], 1]), r"derivative\. Join the list .*np\.stack"),
    (lambda x: tnp.exp((x[0], 1)), r"^np\.exp .* Join the list .*np\.stack"),
    (lambda x: tnp.roots([x[0], 1]), r"^np\.roots .*Use tapekit\.scipy\.optimize\.brentq if"),
]


@pytest.mark.parametrize(("call", "text"), CALLS, ids=[text[:24] for _, text in CALLS])
def test_a_refusal_names_its_own_cause(call, text):
    with tk.push_tape(), pytest.raises(UnsupportedError, match=text):
        call(tk.array(VECTOR))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tnp.vectorize(lambda t: t * x[0])(VECTOR),
        lambda x: tnp.piecewise(VECTOR, [VECTOR > 0], [lambda t: t * x[0]]),
        lambda x: tnp.apply_along_axis(func1d=lambda t: t * x[0], axis=0, arr=VECTOR),
    ],
)
def test_a_function_that_closes_over_a_taped_value_causes_no_refusal(call, monkeypatch):
    monkeypatch.setattr(UnsupportedError, "__init__", lambda *_: pytest.fail("It was refused."))
    with tk.push_tape():
        x = tk.array([2.0])
        J = np.sum(call(x))
    assert tk.compute_gradient(J, tk.Control(x)) == VECTOR.sum()
