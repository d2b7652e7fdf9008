"""Sphinx's settings, for `make docs`.

The sources are read from the repository's root, so a relative link leads to the same page there
and on the site. Neither the build nor the site uses the network.
"""

import re

from docutils.nodes import SkipNode
from docutils.utils.math.latex2mathml import tex2mathml

project = html_title = "tapekit"
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
]
root_doc = "docs/index"
include_patterns = ["docs/**.md", "docs/**.rst", "notebooks/*.ipynb", "CHANGELOG.md"]
exclude_patterns = [".*", "build"]

myst_heading_anchors = 3
myst_enable_extensions = ["dollarmath"]
nb_execution_mode = "off"  # The notebooks hold their outputs, and the tests run them.
nb_merge_streams = True

default_role = "py:obj"
autodoc_mock_imports = ["jax", "keras", "mpi4py", "tensorflow", "torch"]
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
napoleon_use_param = napoleon_use_rtype = False  # So that `A, b:` stays one entry.
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_extra_path = ["index.html"]
html_math_renderer = "mathml"
html_copy_source = html_show_copyright = False
copybutton_exclude = ".linenos, .gp, .go"


def add_navigation(app, name, source):
    """The sidebar lists the pages that begin the rows of these two pages' tables."""
    if name not in (root_doc, "docs/api"):
        return
    for section in source[0].split("\n## "):
        rows = re.findall(r"^\| \[([^]]+)\]\(([^)#]+)\.\w+\)", section, re.MULTILINE)
        pages = [f"{title.replace('`', '')} <{page}>" for title, page in rows]
        caption = [f":caption: {section.splitlines()[0]}"] if name == root_doc else []
        if pages:
            source[0] += "\n".join(["", "```{toctree}", ":hidden:", *caption, *pages, "```", ""])


def keep_summary_of_modules(app, what, name, thing, options, lines):
    """The rest of a module's docstring is for those who read its source."""
    if what == "module" and "" in lines:
        del lines[lines.index("") + 1 :]


def skip_foreign_members(app, what, name, thing, skip, options):
    """What pyadjoint defines is in its own manual."""
    module = getattr(getattr(thing, "fget", thing), "__module__", "")
    return True if str(module).startswith("pyadjoint") else None


def shorten_defaults(app, what, name, thing, options, signature, result):
    return signature and re.sub(r"<function [^>]*>", "...", signature), result


def write_mathml(writer, node):
    """Browsers draw MathML themselves, where MathJax would come from the network."""
    writer.body.append(tex2mathml(node.astext(), as_block=node.tagname == "math_block"))
    raise SkipNode


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", keep_summary_of_modules)
    app.connect("autodoc-skip-member", skip_foreign_members)
    app.connect("autodoc-process-signature", shorten_defaults)
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
