"""The page at /ui, in Chromium."""

import json
import os
import re
import shutil
import subprocess
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.server.tasks.text.test_tensors import ENCODER, TABLE, TOKENIZER
from tests.support.browser import chromium
from tests.support.models import save_text
from tests.support.odd_names import BROKEN, MODEL, TENSOR, write_odd_models
from tests.support.pictures import CASES
from tests.support.server import PLUGIN, ROOT, Server, adder, ask, index, parameters, row, unavailable, write_files

THREE = ROOT / "models/digit_picture/three.png"
expect.set_options(timeout=30_000)


def echo(kind):
    return f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    files = {
        "counted.onnx": adder(1),
        "mixed.onnxtxt": "g (float[n, 1] x) => (y) { a = Abs(x)  b = test.negated(a)  y = Abs(b) }",
        "integers.onnx": echo("int64[n, m]"),
        "strings.onnx": echo("string[n]"),
        "planes.onnx": echo("float[n, 3, 16, 24]"),
        "pixels.onnx": echo("uint8[1, h, w, 3]"),
        "frames/1/model.onnx": echo("float[n, 3, 16, 24]"),
        "frames/config.pbtxt": parameters(image_format="bgr"),
        "two/1/model.onnx": adder(10),
        "two/2/model.onnx": adder(20),
        "two/config.pbtxt": "version_policy { all {} }",
        "words/1/tokenizer.json": json.dumps(TOKENIZER),
    }
    root = write_odd_models(write_files(tmp_path_factory.mktemp("models"), files))
    save_text(root / "words/1/model.onnx", ENCODER, table=TABLE)
    (root / "words/config.pbtxt").write_text(parameters(text_pooling="mean"))
    with Server(root, ROOT / "models", CASES / "models/tiny-resnet", *PLUGIN) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser):
    """Opens the page. Whatever a test does, no script fails, the policy is kept, and only the server is called."""
    pages, faults = [], []

    def open_page(server, model=None, **options):
        origin, page = f"http://{server.addresses['http']}/", browser.new_page(**options)
        pages.append(page)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.goto(f"{origin}ui#{urlencode({'model': model}) if model else ''}")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title))


def figure(page, name):
    return page.locator("#figures .card", has_text=name).locator("dd")


def send(page):
    """Presses Send, and gives the reply that the page got."""
    with page.expect_response(re.compile("/infer$")) as waiting:
        page.get_by_role("button", name="Send").click()
    return waiting.value.json()


def run_curl(page, folder, **variables):
    if not shutil.which("curl"):
        unavailable("there is no curl")
    command, env = page.locator(".curl").text_content(), os.environ | variables
    return json.loads(subprocess.run(["sh", "-c", command], cwd=folder, env=env, capture_output=True).stdout)


def test_the_files_come_with_a_strict_policy(site):
    policy = site.get("/ui").headers["content-security-policy"]
    assert policy.startswith("default-src 'none';")
    assert not re.search(r"unsafe|\*|http|data:", policy)
    assert site.get("/ui/").headers["location"] == "../ui"
    for path in "static/none.js", "static/..%2Fviews.py", "static/%00", "api/model?name=none":
        assert site.get(f"/ui/{path}").status == 404


def test_traffic_shows_in_the_figures_and_charts(site, visit):
    page = visit(site, "counted")
    expect(card(page, "Latency")).to_contain_text("Waiting for requests")
    assert [ask(site, "counted", row(*[1] * size)).status for size in (1, 1, 1, 2, 2)] == [200] * 3 + [400] * 2
    expect(figure(page, "Failed")).to_have_text("2")
    expect(figure(page, "Mean batch")).to_have_text("1")
    expect(figure(page, "Median")).to_have_text(re.compile(r"[\d.]+\s[µm]?s"))
    expect(card(page, "Where the time goes")).to_contain_text(re.compile(r"compute [\d.]+"))
    for title, lines in ("Latency", 3), ("Requests per second", 2):
        expect(card(page, title).locator("path.line[d^=M]")).to_have_count(lines)
    card(page, "Latency").locator("svg").hover()
    expect(card(page, "Latency").locator(".cursor")).to_have_count(1)
    page.reload()
    expect(figure(page, "Failed")).to_have_text("2")
    page.get_by_role("link", name="All models").click()
    expect(page.locator("#overview tr", has_text="counted").locator("td").last).to_have_text("2")
    page.get_by_label("Filter models").fill("DIGIT")
    expect(page.locator("#overview a")).to_have_text(["digit_picture", "digits"])


def test_a_model_shows_its_tensors_its_batching_and_its_ops(site, visit):
    page = visit(site, "spots")
    rows = ["imageinputFP32[?, ?]", "boxesoutputINT64[?, 4]", "brightnessoutputFP32[?]"]
    expect(card(page, "Tensors").locator("tbody tr")).to_have_text(rows)
    expect(card(page, "Batching")).to_contain_text("No: nd4j.non_max_suppression_v3 (node 'picked') mixes rows")
    expect(page.get_by_label(re.compile("Ops in (C|NumPy)"))).to_have_text("nd4j.non_max_suppression_v3")
    page.locator("nav").get_by_role("link", name="mixed").click()
    expect(page.get_by_label("Ops in NumPy")).to_have_text("test.negated")
    expect(page.get_by_label("Ops in onnxruntime")).to_have_text("Abs \N{MULTIPLICATION SIGN}2")
    expect(card(page, "Batching")).to_contain_text("Yes: ")


def test_the_form_sends_values_and_its_curl_gets_the_same_answer(site, visit, tmp_path):
    page = visit(site, "digits")
    seven = json.loads(re.search(r'"data": (\[.*?\])', (ROOT / "README.md").read_text(), re.DOTALL)[1])
    page.get_by_label("Values of pixels").fill("1 2 3")
    expect(page.locator(".advice")).to_have_text("pixels has 3 values, and its shape [1, 64] needs 64.")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    page.get_by_label("Values of pixels").fill(" ".join(map(str, seven)))
    assert send(page) == run_curl(page, tmp_path)
    expect(page.locator(".output pre").first).to_have_text("7")
    expect(page.locator(".classes li").first).to_contain_text("seven")
    page.get_by_role("button", name="Copy").click()
    page.context.grant_permissions(["clipboard-read"])
    assert page.evaluate("navigator.clipboard.readText()") == page.locator(".curl").text_content()
    page.get_by_label("Values of pixels").fill("oops")
    send(page)
    expect(page.locator(".answer")).to_contain_text("input 'pixels' has 'oops' at index 0")
    page.get_by_role("button", name="Random").click()
    assert send(page)["outputs"] == run_curl(page, tmp_path)["outputs"]


def test_integers_and_text_arrive_as_they_were_typed(site, visit, tmp_path):
    page = visit(site, "integers")
    page.get_by_label("Values of x").fill(f"[[{2**63 - 1}], [{-(2**53) - 1}]]")
    assert send(page)["outputs"][0]["shape"] == [2, 1]
    assert page.locator(".output pre").text_content() == f"{2**63 - 1}\n{-(2**53) - 1}"
    page.locator("nav").get_by_role("link", name="strings").click()
    expect(card(page, "Tensors")).to_contain_text("BYTES")
    lines = ['it\'s, "grün" \\n', "", "$HOME `id`"]
    page.get_by_label("Values of x").fill("\n".join(lines))
    assert send(page)["outputs"][0]["data"] == lines == run_curl(page, tmp_path)["outputs"][0]["data"]


def test_a_text_model_takes_text_or_tensors_and_a_version_can_be_chosen(site, visit):
    page = visit(site, "words")
    assert [output["name"] for output in send(page)["outputs"]] == ["embedding"]
    page.get_by_role("button", name="Tensors").click()
    assert [output["name"] for output in send(page)["outputs"]] == ["last_hidden_state"]
    page.locator("nav").get_by_role("link", name="two").click()
    expect(page.get_by_role("button", name="Version 2")).to_have_attribute("aria-pressed", "true")
    assert send(page)["outputs"][0]["data"] == [20]
    page.get_by_role("button", name="Version 1").click()
    assert send(page)["outputs"][0]["data"] == [10]


def test_a_picture_goes_as_a_file(site, visit, tmp_path):
    page = visit(site, "digit_picture")
    page.get_by_label("File for pixels").set_input_files(shutil.copy(THREE, tmp_path / "-it's $(a) three.png"))
    assert send(page) == run_curl(page, tmp_path)
    expect(page.locator(".output pre").first).to_have_text("3")
    expect(page.locator(".classes li").first).to_contain_text("class 3")


def test_a_picture_model_shows_its_task_and_takes_a_file(site, visit):
    page = visit(site, "tiny-resnet")
    expect(card(page, "Task")).to_contain_text("image-classification, 8 labels: short side to")
    page.get_by_label("File for picture").set_input_files(CASES / "tall.jpg")
    send(page)
    expect(page.locator(".classes li").first).to_contain_text("harp")


@pytest.mark.parametrize("model", ["planes", "pixels", "frames"])
def test_a_picture_goes_as_pixels(site, visit, tmp_path, model):
    levels = np.random.default_rng(0).integers(0, 256, (1, 16, 24, 3), np.uint8)
    Image.fromarray(levels[0]).save(tmp_path / "noise.png")
    planes = levels.transpose(0, 3, 1, 2)
    page = visit(site, model)
    page.get_by_label("File for x").set_input_files(ROOT / "README.md")
    expect(page.locator(".advice")).to_contain_text("README.md is not a picture")
    page.get_by_label("File for x").set_input_files(tmp_path / "noise.png")
    reply = send(page)
    (output,) = reply["outputs"]
    expected = {"planes": planes / 255, "pixels": levels, "frames": planes}[model]
    np.testing.assert_allclose(np.reshape(output["data"], output["shape"]), expected, atol=1e-5)
    with page.expect_download() as saving:
        page.get_by_role("button", name="Save request.json").click()
    saving.value.save_as(tmp_path / saving.value.suggested_filename)
    assert run_curl(page, tmp_path) == reply


def test_names_and_errors_stay_text(site, visit, tmp_path):
    page = visit(site)
    markup = page.locator("#app :is(img, u, script), #app :is(code, .notice, td) *:is(b, i)")
    expect(page.locator("#overview tr", has_text=BROKEN)).to_contain_text("<script>alert(2)</script>")
    expect(page.locator("#overview tr", has_text="latin\\udce9")).to_contain_text("not UTF-8")
    expect(markup).to_have_count(0)
    page.locator("#overview").get_by_role("link", name=BROKEN).click()
    expect(page.locator("#heading")).to_contain_text(re.compile("failed.*<script>alert"))
    expect(markup).to_have_count(0)
    page.locator("nav").get_by_role("link", name="<img").click()
    assert send(page) == run_curl(page, tmp_path)
    assert page.locator("h1").last.text_content() == MODEL
    assert card(page, "Tensors").locator("code").first.text_content() == TENSOR
    expect(page.locator(".output")).to_contain_text("<i>y</i>")
    expect(markup).to_have_count(0)
    page.locator("textarea").fill("<u>")
    error = send(page)["error"]
    assert page.locator(".answer .notice").text_content() == error
    expect(markup).to_have_count(0)
    assert list(tmp_path.iterdir()) == []


def test_it_fits_a_phone_and_follows_dark_mode(site, visit):
    def brightness(page, part):
        colour = page.evaluate(f"getComputedStyle(document.body).{part}")
        return np.mean(list(map(int, re.findall(r"\d+", colour))))

    for scheme, model in ("light", None), ("dark", MODEL), ("dark", "spots"):
        page = visit(site, model, viewport={"width": 360, "height": 740}, is_mobile=True, color_scheme=scheme)
        expect(page.locator("tbody tr").first).to_be_visible()
        if model:
            assert "outputs" in send(page)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        contrast = brightness(page, "backgroundColor") - brightness(page, "color")
        assert contrast * (1 if scheme == "light" else -1) > 150


def test_looking_neither_loads_a_model_nor_keeps_it_loaded(visit, tmp_path):
    graph = "g (float[n, 1] x) => (float[n, 1] y) { total = ReduceSum(weights)  y = Add(x, total) }"
    for name in "abc":
        save_text(tmp_path / f"{name}.onnx", graph, weights=np.zeros(20_000_000, np.float32))

    def loaded():
        return "".join(name for (name, _), (state, _) in index(server).items() if state == "READY")

    with Server(tmp_path, "--model-control", "lazy", "--memory-budget", "220MB") as server:
        page = visit(server, "a")
        expect(page.locator("#heading .pill")).to_have_text("on demand")
        assert server.get("/ui/api/model?name=a").json == {"versions": []}
        assert loaded() == ""
        page.get_by_role("button", name="Load now").click()
        expect(card(page, "Tensors")).to_be_visible()
        assert ask(server, "b", row(1)).status == 200
        page.reload()
        expect(card(page, "Tensors")).to_be_visible()
        assert (ask(server, "c", row(1)).status, loaded()) == (200, "bc")
        expect(page.locator("#heading .pill")).to_have_text("on demand")
        expect(card(page, "Tensors")).to_have_count(0)
    expect(page.locator("#status")).to_have_text("unreachable")


def test_it_asks_for_a_key_and_keeps_it_to_its_tab(visit, tmp_path):
    write_files(tmp_path, {"m.onnx": adder(1), "keys": "open-sesame infer\n"})
    with Server(tmp_path / "m.onnx", "--api-keys", tmp_path / "keys") as server:
        assert [server.get(f"/ui/api/{path}").status for path in ("live", "model?name=m")] == [401, 401]
        page = visit(server, "m")
        field, refusal = page.get_by_label("API key"), page.get_by_text("does not know that key")
        expect(field).to_be_visible()
        expect(refusal).to_be_hidden()
        field.fill("wrong \N{KEY}")
        field.press("Enter")
        expect(refusal).to_be_visible()
        field.fill(" open-sesame ")
        field.press("Enter")
        expect(field).to_be_hidden()
        page.reload()
        assert send(page)["outputs"] == run_curl(page, tmp_path, OPWEAVE_KEY="open-sesame")["outputs"]
        assert "open-sesame" not in page.content() + page.url + json.dumps(page.context.storage_state())
        page.get_by_role("button", name="Forget key").click()
        expect(field).to_be_visible()
        assert page.evaluate("sessionStorage.length") == 0
