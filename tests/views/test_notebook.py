import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]


def test_the_tour_runs_and_shows_what_it_says(tmp_path, monkeypatch, program):
    program("dot")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "notebooks" / "tour.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    shown = [output.data for output in outputs if "data" in output]
    solve, loop, zero = (data["image/svg+xml"] for data in shown if "image/svg+xml" in data)
    assert "spsolve" in solve and "× 500" in loop and "only through stop_gradient" in zero
    assert ">laplacian<" in loop and "change = rate * laplacian(v)" in loop
    assert re.search(r"wrong adjoint: block 'cubic' in scope 'material' \(In\[\d+\]:12\)", printed)
    assert "share of time" in printed and "No faults" in printed
    assert list(tmp_path.glob("runs/*/events.out.tfevents.*"))
