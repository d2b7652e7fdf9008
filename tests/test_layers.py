"""Imports point down the layers of docs/architecture.md, in no long cycle. Heavy ones wait."""

import ast
import re
import subprocess
import sys
from itertools import compress
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

import tapekit as tk

PACKAGE = Path(tk.__file__).parent
DOCS = PACKAGE.parent / "docs"


def table(page, heading):
    """The names in the first cell of each row, under a heading."""
    section = (DOCS / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`[^|]*)\|", section, re.MULTILINE)
    return [re.findall(r"`(\w+)[^`]*`", cell) for cell in cells]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and "import_module" in ast.unparse(node.func):
            names = [ast.unparse(node.args[0]).strip("f'")]
        else:
            continue
        yield from (name for name in names if re.match(r"tapekit\.\w", name))


def test_imports_point_down():
    depth = {room: i for i, row in enumerate(table("architecture.md", "Layers")) for room in row}
    rooms = {
        path: path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for path in PACKAGE.rglob("*.py")
    }
    assert set(rooms.values()) == set(depth)
    upwards = [
        f"{path.relative_to(PACKAGE)} imports {other}"
        for path, room in rooms.items()
        for other in (name.split(".")[1] for name in imported_names(path))
        if depth.get(other, depth["__init__"]) < depth[room]
    ]
    assert upwards == []


def test_importing_loads_nothing_heavy_and_changes_no_state():
    program = (
        "import sys, pyadjoint; before = set(sys.modules); import tapekit;"
        "assert pyadjoint.get_working_tape() is None and not pyadjoint.annotate_tape();"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    run = subprocess.run(
        [sys.executable, "-c", program], cwd=PACKAGE.parent, capture_output=True, check=True
    )
    assert set(run.stdout.decode().split()) - sys.stdlib_module_names <= {
        "tapekit",
        "numpy",
        "pyadjoint",
    }


def large_cycles(package):
    """The sets of more than six files that all import each other, however indirectly."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in sorted(package.rglob("*.py"))
    }
    modules = list(paths)
    imports = np.zeros((len(modules), len(modules)))
    for row, path in zip(imports, paths.values()):
        for name in imported_names(path):
            module = name if name in paths else name.rpartition(".")[0]
            if module in paths:
                row[modules.index(module)] = 1
    count, labels = connected_components(imports, connection="strong")
    cycles = (list(compress(modules, labels == label)) for label in range(count))
    return [cycle for cycle in cycles if len(cycle) > 6]


def test_no_import_cycle_has_more_than_six_files():
    assert large_cycles(PACKAGE) == []


@pytest.mark.parametrize(
    "last",
    [
        "import tapekit.m0",
        "from tapekit import m0",
        "from tapekit.m0 import name",
        "def later():\n    from tapekit.m0 import name",
        "if TYPE_CHECKING:\n    from tapekit.m0 import Name",
        'importlib.import_module("tapekit.m0")',
    ],
)
@pytest.mark.parametrize("size", [6, 7])
def test_a_cycle_of_seven_is_found_however_it_is_closed(tmp_path, last, size):
    package = tmp_path / "tapekit"
    package.mkdir()
    for i in range(size):
        (package / f"m{i}.py").write_text(last if i == size - 1 else f"import tapekit.m{i + 1}")
    assert list(map(len, large_cycles(package))) == ([7] if size == 7 else [])
