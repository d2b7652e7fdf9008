"""`python -m benchmarks [topic ...]` prints the table. A topic is a module `bench_<topic>.py`."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.harness import HEADING, print_rows

TOPICS = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)


def measure(topic):
    print_rows(import_module(f"benchmarks.bench_{topic}").rows())


def main(topics):
    if unknown := set(topics) - set(TOPICS):
        sys.exit(f"No such topic: {', '.join(sorted(unknown))}. Choose from {', '.join(TOPICS)}.")
    print(HEADING, flush=True)
    # Each topic has a process of its own, so that none inherits another's heap or threads.
    program = "import sys, benchmarks.__main__ as main; main.measure(sys.argv[1])"
    runs = [subprocess.run([sys.executable, "-c", program, topic]) for topic in topics or TOPICS]
    sys.exit(any(run.returncode for run in runs))


if __name__ == "__main__":
    main(sys.argv[1:])
