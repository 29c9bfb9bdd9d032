"""The docs against the product."""

import re
import subprocess
import sys

import pytest

import opweave
from opweave_server.api.table import ROUTES, RPCS
from opweave_server.cli import convert, inspect, ops, run, serve
from opweave_server.config.audit import OUR_PARAMETERS
from opweave_server.config.pictures.parameters import IMAGE_PARAMETERS
from opweave_server.config.text.task import TEXT_PARAMETERS
from tests.support.server import ROOT, Server, data, row, tensor, write_files

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.rglob("*.md"), ROOT / "models/README.md"]
REFERENCE = "\n".join(page.read_text() for page in (DOCS / "reference").rglob("*.md"))


def reference(name):
    return (DOCS / "reference" / name).read_text()


def examples(name, language):
    return re.findall(rf"```{language}\n(.*?)```", reference(name), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Each link's file and anchor."""
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / target).resolve() if target else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


def test_links_lead_somewhere():
    broken = [
        f"{page.relative_to(ROOT)} links to {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_in_an_index():
    listed = {target for index in DOCS.rglob("README.md") for target, _ in links(index)}
    assert set(DOCS.rglob("*.md")) - listed == {DOCS / "README.md"}


def test_the_promises_name_tests_that_exist():
    named = re.findall(r"`((?:\w+/)*test_\w+\.py)(?:::(\w+))?`", (DOCS / "internals/reliability.md").read_text())
    assert named
    for file, test in named:
        assert (f"def {test}(" if test else "def test_") in (ROOT / "tests" / file).read_text(), (file, test)


def test_the_listed_flags_are_those_of_the_commands():
    options = [option for module in (serve, inspect, run, convert, ops) for option in module.command.params]
    flags = {flag for option in options for flag in option.opts if flag.startswith("-")}
    assert set(re.findall(r"`(--?[a-z][a-z-]*)", reference("commands.md"))) == flags


def test_every_route_is_listed():
    def as_listed(path):
        """The reference gives these variants as a rule, and not path by path."""
        path = re.sub(r"/versions/\{version\}|/labels/\{label\}|^/models/\{name:path\}(?=/)", "", path)
        path = path.replace("cudasharedmemory", "systemsharedmemory")
        return re.sub(r"\{(\w+)(:path)?\}", lambda match: match[1].upper(), path)

    # What the page and /docs load for themselves is internal.
    paths = {as_listed(route.path) for route in ROUTES if not route.path.startswith(("/ui/", "/docs/"))}
    assert paths - set(re.findall(r"`(?:GET |POST )?(/[^`\s]*)`", REFERENCE)) == set()


def test_every_rpc_is_listed():
    assert [rpc.path for rpc in RPCS if not re.search(rf"`(\w+\.)?{rpc.method}`", REFERENCE)] == []


@pytest.mark.parametrize(
    ("page", "parameters"),
    [("configuration.md", OUR_PARAMETERS), ("text.md", TEXT_PARAMETERS), ("pictures.md", IMAGE_PARAMETERS)],
)
def test_every_parameter_is_listed(page, parameters):
    first_cells = " ".join(re.findall(r"^\| ([^|]*)", reference(page), re.MULTILINE))
    assert [key for key in parameters if f"`{key}`" not in first_cells] == []


def test_no_page_names_an_unknown_parameter():
    named = {key for page in PAGES for key in re.findall(r"--parameter ([a-z_]+)=", page.read_text())}
    assert named
    assert named <= {*OUR_PARAMETERS, *TEXT_PARAMETERS, *IMAGE_PARAMETERS}


@pytest.fixture(scope="module")
def documented(tmp_path_factory):
    """A server of the samples, and of the reference's own examples of a Python model and an ensemble."""
    root = tmp_path_factory.mktemp("documented")
    files = {
        "double/1/model.py": examples("python-models.md", "python")[0],
        "double/config.pbtxt": examples("python-models.md", "protobuf")[0],
        "pipeline/config.pbtxt": examples("configuration.md", "protobuf")[1],
    }
    write_files(root, files)
    with Server(root, ROOT / "models", "--allow-python") as server:
        yield server


def test_the_python_model_example_works(documented):
    reply = documented.post("/v2/models/double/infer", {"inputs": [tensor([1.5, 2], [2])]})
    assert data(reply) == [3, 4]


def test_the_ensemble_example_works(documented):
    one = row(*[0, 0, 0, 16, 16, 0, 0, 0] * 8, name="pixels")
    assert data(documented.post("/v2/models/pipeline/infer", {"inputs": [one]})) == [1]


def test_the_listed_metrics_are_those_that_are_served(documented):
    page = documented.request("GET", "/metrics", port="metrics").body.decode()
    served = set(re.findall(r"^# TYPE (\w+)", page, re.MULTILINE))
    listed = set(re.findall(r"`((?:opweave|process|nv)_\w+)`", reference("metrics.md")))
    assert served - listed == set()
    # These need a text model, a response cache or a flag.
    conditional = ("opweave_tokens_total", "nv_cache_", "nv_inference_first_response_")
    assert [name for name in listed - served if not name.startswith(conditional)] == []


def test_the_public_names_are_listed():
    assert [name for name in opweave.__all__ if not re.search(rf"\b{name}\b", reference("python.md"))] == []


def test_the_plugin_example_works(tmp_path):
    graph = "g (float[1, 1] x) => (y) { a = acme.hard_tanh <limit = 4> (x)  y = acme.cholesky(a) }"
    (tmp_path / "m.onnxtxt").write_text(f'<ir_version: 10, opset_import: ["": 21, "acme": 1]> {graph}')
    script = examples("python.md", "python")[1]
    script += "import opweave; print(opweave.load('m.onnxtxt').run({'x': [[9]]})['y'])"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[[2.]]\n"
