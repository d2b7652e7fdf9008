import os
import re
import subprocess
import sys
from pathlib import Path

from matplotlib.image import imread

import tapekit


def demo(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(Path(tapekit.__file__).parents[1])}
    command = sys.executable, "-m", "tapekit", "demo", *arguments
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_demo_recovers_the_field(tmp_path):
    run = demo(tmp_path)
    assert run.returncode == 0, run.stderr
    rates = re.search(r"Taylor rates: (\S+) with the gradient, (\S+) with", run.stdout).groups()
    assert [round(float(rate), 1) for rate in rates] == [2, 3]
    assert float(re.search(r"within (\S+)%", run.stdout)[1]) < 10
    assert imread(tmp_path / re.search(r"Picture: (.+)", run.stdout)[1]).std() > 0.05
    log = tmp_path / re.search(r"tensorboard --logdir (.+)", run.stdout)[1]
    assert list(log.rglob("events.out.tfevents*"))


def test_an_output_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "taken").write_text("kept")
    run = demo(tmp_path, "--output", "taken")
    assert run.returncode == 1 and "--output" in run.stderr and "Traceback" not in run.stderr
    assert (tmp_path / "taken").read_text() == "kept"
