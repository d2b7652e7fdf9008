"""Imports point down the table of layers in docs/architecture.md, and heavy ones wait."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import tapekit as tk

PACKAGE = Path(tk.__file__).parent
DOCS = PACKAGE.parent / "docs"


def table(page, heading):
    """The names in the first cell of each row, under a heading."""
    section = (DOCS / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`[^|]*)\|", section, re.MULTILINE)
    return [re.findall(r"`(\w+)[^`]*`", cell) for cell in cells]


def imported_rooms(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and "import_module" in ast.unparse(node.func):
            names = [ast.unparse(node.args[0]).strip("f'")]
        else:
            continue
        yield from (name.split(".")[1] for name in names if re.match(r"tapekit\.\w", name))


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
        for other in imported_rooms(path)
        if depth.get(other, depth["__init__"]) < depth[room]
    ]
    assert upwards == []


def test_the_public_names_are_those_of_the_manual():
    listed = {name for row in table("api.md", "`tapekit`") for name in row}
    assert listed == set(tk.__all__)
    assert all(hasattr(tk, name) for name in tk.__all__)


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
