"""The manual's examples run and print what it shows, and its links lead somewhere."""

import re
import subprocess
import sys
from doctest import ELLIPSIS, OutputChecker
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def name(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's `python` blocks are one script, which prints its `output` blocks in their order."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MPLBACKEND", "Agg")
    script = tmp_path / "model.py"
    script.write_text("\n".join(blocks(page, "python")))
    run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    shown = "...".join(["", *blocks(page, "output"), ""])
    assert OutputChecker().check_output(shown, run.stdout, ELLIPSIS), run.stdout


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_front_page_lists_every_page():
    """The site's sidebar is made from its tables."""
    front = ROOT / "docs" / "index.md"
    listed = re.findall(r"^\| \[[^]]+\]\(([^)]+)\)", front.read_text(), re.MULTILINE)
    pages = {*PAGES[1:], *ROOT.glob("notebooks/*.ipynb"), ROOT / "CHANGELOG.md"} - {front}
    assert {(front.parent / path).resolve() for path in listed} == {p.resolve() for p in pages}
