"""The docs against the product."""

import re
import subprocess
import sys

import opweave
from opweave_server.cli import serve
from tests.support.server import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), ROOT / "models/README.md"]


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text() if anchor else "", re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_promises_name_tests_that_exist():
    named = re.findall(r"`((?:\w+/)?test_\w+\.py)(?:::(\w+))?`", (ROOT / "docs/internals/reliability.md").read_text())
    assert named
    assert [pair for pair in named if f"def {pair[1]}" not in (ROOT / "tests" / pair[0]).read_text()] == []


def test_every_flag_is_listed():
    page = (ROOT / "docs/reference/commands.md").read_text()
    assert [flag for option in serve.command.params[1:] for flag in option.opts if f"`{flag}" not in page] == []


def test_the_public_names_are_listed():
    page = (ROOT / "docs/reference/python.md").read_text()
    assert [name for name in opweave.__all__ if not re.search(rf"\b{name}\b", page)] == []


def test_the_plugin_example_works(tmp_path):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text(), re.DOTALL)[1]
    graph = "g (float[1, 1] x) => (y) { a = acme.hard_tanh <limit = 4> (x)  y = acme.cholesky(a) }"
    (tmp_path / "m.onnxtxt").write_text(f'<ir_version: 10, opset_import: ["": 21, "acme": 1]> {graph}')
    script = example + "import opweave; print(opweave.load('m.onnxtxt').run({'x': [[9]]})['y'])"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[[2.]]\n"
