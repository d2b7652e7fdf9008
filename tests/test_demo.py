import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from matplotlib.image import imread

import tapekit


def main(folder, *arguments):
    path = str(Path(tapekit.__file__).parents[1])
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONIOENCODING": "ascii"}
    command = sys.executable, "-m", "tapekit", *arguments
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_version_is_that_of_the_installed_package(tmp_path):
    assert tapekit.__version__ == version("tapekit")
    assert main(tmp_path, "--version").stdout == f"tapekit {tapekit.__version__}\n"


def test_the_demo_recovers_the_field(tmp_path):
    run = main(tmp_path, "demo")
    assert run.returncode == 0, run.stderr
    rates = re.search(r"Taylor rates: (\S+) with the gradient, (\S+) with", run.stdout).groups()
    assert [round(float(rate), 1) for rate in rates] == [2, 3]
    assert float(re.search(r"within (\S+)%", run.stdout)[1]) < 10
    assert imread(tmp_path / re.search(r"Picture: (.+)", run.stdout)[1]).std() > 0.05
    log = tmp_path / re.search(r"tensorboard --logdir (.+)", run.stdout)[1]
    assert list(log.rglob("events.out.tfevents*"))


def test_an_output_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "taken").write_text("kept")
    run = main(tmp_path, "demo", "--output", "taken")
    assert run.returncode == 1 and "--output" in run.stderr and "Traceback" not in run.stderr
    assert (tmp_path / "taken").read_text() == "kept"
