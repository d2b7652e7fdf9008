"""What tapekit prints can be printed in any encoding, with the user's own names in it."""

import io
import sys

import numpy as np
import pytest

import tapekit as tk


@pytest.fixture
def output(encoding, monkeypatch):
    """Makes standard output a strict stream in that encoding, and returns what reads it."""

    def redirect():
        stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        monkeypatch.setattr(sys, "stdout", stream)
        return lambda: stream.buffer.getvalue().decode(encoding)

    return redirect


def Φ(κ):
    with tk.get_working_tape().name_scope("étape"):
        for _ in range(5):
            κ = np.sin(κ) * κ
    return np.sum(np.sqrt(κ - κ))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("ascii", ["\\u03ba", "\\xe9tape", "+- ", " -> "]),
        ("cp1252", ["\\u03ba", "étape", "+- ", " -> "]),
        ("utf-8", ["κ", "étape", "├─ ", " → "]),
    ],
)
def test_tables_reports_reprs_and_errors(output, words, tmp_path):
    read = output()
    with tk.push_tape() as tape:
        κ = tk.array(np.ones(3), name="κ")
        J = Φ(κ)
    f = tk.ReducedFunctional(J, tk.Control(κ))
    print(f.summary(), f.summary(values=True), tape.summary(), repr(tape.summary()))
    print(repr(f.profile()), *f.check(), repr(κ), κ.block_variable, tk.grad(Φ))
    f.visualise(tmp_path / "журнал", values=True)
    with pytest.raises(tk.TapeError, match=r"κ|\\u03ba") as caught:
        f([1.0, 2.0])
    print(caught.value)
    text = read()
    assert [word for word in words if word not in text] == []


@pytest.mark.parametrize("encoding", ["ascii"])
def test_columns_line_up_after_escapes(output):
    output()
    head, *rows = tk.trace(Φ, np.ones(3)).summary().splitlines()
    assert {row.index("test_console.py") for row in rows if ".py" in row} == {head.index("line")}
