"""The notebooks run, draw their plots, and find what their text says."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives a function that reads the number which was printed after some words."""

    def execute(name, plots):
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
        NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        assert sum("image/png" in output.get("data", ()) for output in outputs) == plots
        printed = "".join(output.get("text", "") for output in outputs)
        assert "did not converge" not in printed
        return lambda words: float(re.search(rf"{words}: ([\d.e+-]+)", printed)[1])

    return execute


def test_bayesian_inversion(run):
    printed = run("bayesian-inversion", plots=3)
    assert printed("misfit at the start") > 5 and printed("misfit at the optimum") < 1.2
    assert 88 <= printed("truth within two deviations") <= 99


def test_waveform_inversion(run):
    printed = run("waveform-inversion", plots=2)
    assert printed("relative difference") < 1e-10
    assert printed("misfit") < 0.01 and printed("error of the anomaly") < 25


def test_material_law(run):
    printed = run("material-law", plots=2)
    assert printed("Taylor rate") == pytest.approx(2, abs=0.1)
    assert printed("largest error, then Newton") < 5
