"""Each program of the manual's page runs on its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "bridges.md").read_text()


@pytest.mark.parametrize("title", ["PyTorch", "JAX", "TensorFlow"])
def test_its_program_runs(title, tmp_path, monkeypatch):
    program = re.search(rf"^## {title}\n.*?^```py\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "program.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
