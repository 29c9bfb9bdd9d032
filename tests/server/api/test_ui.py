"""The page at /ui, in Chromium and in Firefox."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import quote, urlencode

import numpy as np
import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect

from tests.server.tasks.text.test_tensors import ENCODER, TABLE, TOKENIZER
from tests.support.browser import chromium, download, firefox
from tests.support.models import save_text
from tests.support.odd_names import BROKEN, MODEL, TENSOR, write_odd_models
from tests.support.pictures import CASES, noise
from tests.support.server import (
    PLUGIN,
    ROOT,
    Gate,
    Server,
    adder,
    ask,
    index,
    parameters,
    row,
    unavailable,
    write_files,
)
from tests.support.text_models import unpack

FIRST_COLOUR = (79, 91, 213)
THREE = ROOT / "models/digit_picture/three.png"
expect.set_options(timeout=30_000)


def echo(kind):
    return f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    gate, texts = Gate(tmp_path_factory.mktemp("gate")), unpack(tmp_path_factory.mktemp("texts"))
    files = {
        "counted-chromium.onnx": adder(1),
        "counted-firefox.onnx": adder(1),
        "gated.onnxtxt": f"g (float[n, 1] x) => (y) {{ y = {gate.node} (x) }}",
        "halves.onnx": "g (float16[n] x) => (y, i, s) { y = Identity(x)  i = Cast<to=7>(x)  s = Cast<to=8>(x) }",
        "mixed.onnxtxt": "g (float[n, 1] x) => (y) { a = Abs(x)  b = test.reversed_view(a)  y = Abs(b) }",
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
    pictures = [CASES / "models" / name for name in ("tiny-resnet", "tiny-ssd.tflite", "tiny-segformer")]
    paths = [root, ROOT / "models", *pictures, *(texts / name for name in ("entities", "answers", "reranker"))]
    with Server(*paths, *PLUGIN, "--model-control", "explicit", "--load-model", "*") as running:
        running.gate = gate
        yield running


@pytest.fixture(scope="module", params=[chromium, firefox])
def browser(request):
    with request.param() as running:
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


def follow(page, model):
    page.locator("nav").get_by_role("link", name=re.compile(rf"^{model}( |$)")).click()
    expect(page.locator("#name")).to_have_text(model)


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")


def choose_picture(page, file):
    page.locator("input[type=file]").set_input_files(file)
    expect(page.locator(".preview")).to_contain_text(f"{Path(file).name}The model gets this")


def levels_of(page, canvas):
    address = page.locator(canvas).evaluate("canvas => canvas.toDataURL()")
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB"))


def saved_answer(page):
    """Presses Send, and then gives the file that the page saves of the answer."""
    page.get_by_role("button", name="Send").click()
    return download(page, "Save answer")


def send(page):
    return json.loads(saved_answer(page))


def run_curl(page, folder, **variables):
    if not shutil.which("curl"):
        unavailable("there is no curl")
    command, env = page.locator(".curl").text_content(), os.environ | variables
    return json.loads(subprocess.run(["sh", "-c", command], cwd=folder, env=env, capture_output=True).stdout)


def test_a_page_that_has_just_opened_shows_the_last_minute(site, visit, browser):
    name = f"counted-{browser.browser_type.name}"
    assert [ask(site, name, row(*[1] * size)).status for size in (1, 1, 1, 2, 2)] == [200] * 3 + [400] * 2
    page = visit(site, name)
    expect(figure(page, "Failed")).to_have_text("2")
    expect(figure(page, "Mean batch")).to_have_text("1")
    expect(figure(page, "Median")).to_have_text(re.compile(r"[\d.]+\s[µm]?s"))
    expect(card(page, "Latest errors").locator("li")).to_have_text([re.compile(r"400 invalid2 times.*shape \[1, 2\]")])
    expect(card(page, "Where the time goes")).to_contain_text(re.compile(r"compute [\d.]+"))
    for title, lines in ("Latency", 3), ("Requests per second", 2):
        expect(card(page, title).locator("path.line[d^=M]")).to_have_count(lines)
    card(page, "Latency").locator("svg").hover()
    expect(card(page, "Latency").locator(".cursor")).to_have_count(1)
    page.get_by_role("link", name="All models").click()
    expect(page.locator("#overview tr", has_text=name).locator("td").last).to_have_text("2")
    page.get_by_label("Filter models").fill("DIGIT")
    expect(page.locator("#overview a")).to_have_text(["digit_picture", "digits"])


def test_a_model_shows_its_tensors_its_batching_and_its_ops(site, visit):
    page = visit(site, "spots")
    rows = ["imageinputFP32[?, ?]", "boxesoutputINT64[?, 4]", "brightnessoutputFP32[?]"]
    expect(card(page, "Tensors").locator("tbody tr")).to_have_text(rows)
    expect(card(page, "Batching")).to_contain_text("No: mir.avgPool2D (node 'means') works across the rows")
    expect(card(page, "Batching")).to_contain_text("No setting overrides this")
    expect(page.get_by_label(re.compile("Ops in (C|NumPy)"))).to_have_text("nd4j.non_max_suppression_v3")
    page.locator("nav").get_by_role("link", name="mixed").click()
    expect(page.get_by_label("Ops in NumPy")).to_have_text("test.reversed_view")
    expect(page.get_by_label("Ops in onnxruntime")).to_have_text("Abs \N{MULTIPLICATION SIGN}2")
    expect(card(page, "Batching")).to_contain_text(re.compile('No: test.reversed_view.*key: "batching"'))
    follow(page, "digits")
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
    page.get_by_text("As curl").click()
    page.get_by_role("button", name="Copy").click()
    command = page.locator(".curl").text_content()
    page.get_by_label("Values of pixels").fill("")
    page.get_by_label("Values of pixels").press("Control+v")
    expect(page.get_by_label("Values of pixels")).to_have_value(command)
    page.get_by_label("Values of pixels").fill("oops")
    page.get_by_role("button", name="Send").click()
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


def test_typed_input_outlives_a_change_of_version_of_model_and_of_load(site, visit):
    page = visit(site, "two")
    expect(page.get_by_role("button", name="Version 2")).to_have_attribute("aria-pressed", "true")
    page.get_by_label("Values of x").fill("5")
    assert send(page)["outputs"][0]["data"] == [25]
    page.get_by_role("button", name="Version 1").click()
    assert send(page)["outputs"][0]["data"] == [15]
    follow(page, "digits")
    follow(page, "two")
    assert site.post("/v2/repository/models/two/unload").status == 200
    expect(page.locator("#heading")).to_contain_text("It was unloaded.")
    page.get_by_role("button", name="Load", exact=True).click()
    assert send(page)["outputs"][0]["data"] == [15]


def test_a_pasted_list_leaves_no_shape_stuck(site, visit):
    page = visit(site, "integers")
    for text, shape in ("[[1, 2], [3, 4], [5, 6]]", "3, 2"), ("1 2 3 4 5", "1, 5"), ("[7, 8]", "1, 2"):
        page.get_by_label("Values of x").fill(text)
        expect(page.get_by_label("Shape of x")).to_have_value(shape)


def test_an_answer_always_belongs_to_the_input_that_is_shown(site, visit):
    page, values = visit(site, "gated"), "Values of x"
    send(page)
    page.get_by_label(values).fill("1")
    expect(page.locator(".answer")).to_have_text("The answer shows here.")
    site.gate.close()
    page.get_by_role("button", name="Send").click()
    site.gate.wait_until_entered()
    page.get_by_label(values).fill("2")
    site.gate.open()
    assert ask(site, "gated", row(3)).status == 200
    expect(page.locator(".answer")).to_have_text("The answer shows here.")
    assert send(page)["outputs"][0]["data"] == [2]
    expect(page.locator(".output pre")).to_have_text("2")


def test_the_first_try_works(site, visit):
    page = visit(site)
    for model in "digits", "digit_picture", "spots", "planes", "words", "answers", "tiny-ssd":
        follow(page, model)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".answer .pill")).to_have_text("200 OK")


def test_a_binary_reply_shows_as_a_json_one_does(site, visit):
    page = visit(site, "halves")
    page.get_by_text("Parameters").click()
    page.get_by_label("Parameters").fill('{"binary_data_output": true}')
    page.get_by_label("Values of x").fill("1.5 -2 0.25")
    saved = saved_answer(page)
    expect(page.locator(".output pre")).to_have_text(["1.5, -2, 0.25", "1, -2, 0", '"1.5", "-2", "0.25"'])
    assert np.array([1.5, -2, 0.25], np.float16).tobytes() in saved


def test_texts_are_marked_ranked_and_compared(site, visit):
    text = "\N{CAT} <u>Paris</u> is where the cat sleeps"
    page = visit(site, "entities")
    page.get_by_label("Text", exact=True).fill(text)
    entities = send(page)
    assert entities and page.locator(".marked").text_content() == text
    assert page.locator("mark").all_text_contents() == [text[each["start"] : each["end"]] for each in entities]
    follow(page, "answers")
    page.get_by_label("Context").fill(text)
    answer = send(page)
    assert page.locator("mark").text_content() == answer["answer"]
    follow(page, "reranker")
    page.get_by_label("Passages").fill("\n".join(texts := ["the dog runs", "a cat sleeps", text]))
    best_first = [texts[each["index"]] for each in send(page)]
    assert page.locator(".classes li > :first-child").all_text_contents() == best_first
    follow(page, "words")
    expect(card(page, "Task")).to_contain_text(re.compile("feature-extraction.*mean pooling"))
    page.get_by_label("Other texts").fill("the dog runs\nA cat sleeps on the sofa.")
    send(page)
    expect(page.locator(".classes li").first).to_have_text(re.compile(r"1(\.0000)?$"))
    page.get_by_role("button", name="Tensors").click()
    assert [output["name"] for output in send(page)["outputs"]] == ["last_hidden_state"]


def test_a_picture_goes_as_a_file(site, visit, tmp_path):
    page = visit(site, "digit_picture")
    page.get_by_label("File for pixels").set_input_files(shutil.copy(THREE, tmp_path / "-it's $(a) three.png"))
    assert send(page) == run_curl(page, tmp_path)
    expect(page.locator(".output pre").first).to_have_text("3")
    expect(page.locator(".classes li").first).to_contain_text("class 3")


def test_a_picture_model_shows_its_task_and_takes_a_file(site, visit, tmp_path):
    page = visit(site, "tiny-resnet")
    expect(card(page, "Task")).to_contain_text("image-classification, 8 labelsshort side to")
    choose_picture(page, shutil.copy(CASES / "tall.jpg", tmp_path / "-it's; tall.jpg"))
    assert send(page) == run_curl(page, tmp_path)
    expect(page.locator(".classes li").first).to_contain_text("harp")
    choose_picture(page, CASES / "exif.jpg")
    expect(page.locator(".answer")).to_have_text("The answer shows here.")


def test_boxes_and_masks_are_drawn_on_the_upright_photo(site, visit):
    page, photo = visit(site, "tiny-ssd"), ImageOps.exif_transpose(Image.open(CASES / "exif.jpg"))
    page.get_by_text("Parameters").click()
    page.get_by_label("Parameters").fill('{"threshold": 0.01, "top_k": 1}')
    choose_picture(page, CASES / "exif.jpg")
    box, drawn = send(page)[0]["box"], levels_of(page, "figure canvas")
    assert drawn.shape[0] / drawn.shape[1] == pytest.approx(photo.height / photo.width, abs=0.01)
    rows, columns = np.nonzero((drawn == FIRST_COLOUR).all(axis=-1))
    edges = np.array([columns.min(), rows.max()]) * photo.height / len(drawn)
    np.testing.assert_allclose(edges, [box["xmin"], box["ymax"]], atol=3)
    follow(page, "tiny-segformer")
    choose_picture(page, CASES / "exif.jpg")
    segments, drawn = send(page), levels_of(page, "figure canvas")
    inside = np.asarray(Image.open(io.BytesIO(base64.b64decode(segments[0]["mask"]))).resize(drawn.shape[1::-1])) == 255
    tinted = 0.45 * np.asarray(photo.resize(drawn.shape[1::-1])) + 0.55 * np.array(FIRST_COLOUR)
    assert np.abs(drawn - tinted)[inside].mean() < 5 < np.abs(drawn - tinted)[~inside].mean()
    expect(page.locator(".classes li")).to_have_count(len(segments))


def test_the_preview_of_a_grey_input_is_grey(site, visit, tmp_path):
    Image.fromarray(noise(16, 24, 3)).save(tmp_path / "noise.png")
    page = visit(site, "spots")
    page.get_by_role("button", name="Picture").click()
    choose_picture(page, tmp_path / "noise.png")
    grey = Image.open(tmp_path / "noise.png").convert("L").convert("RGB")
    np.testing.assert_allclose(levels_of(page, ".preview canvas"), grey, atol=1)


@pytest.mark.parametrize("model", ["planes", "pixels", "frames"])
def test_a_picture_goes_as_pixels(site, visit, tmp_path, model):
    levels = np.random.default_rng(0).integers(0, 256, (1, 16, 24, 3), np.uint8)
    Image.fromarray(levels[0]).save(tmp_path / "noise.png")
    planes = levels.transpose(0, 3, 1, 2)
    page = visit(site, model)
    page.get_by_role("button", name="Picture").click()
    page.get_by_label("File for x").set_input_files(ROOT / "README.md")
    expect(page.locator(".advice")).to_contain_text("README.md is not a picture")
    page.get_by_label("File for x").set_input_files(tmp_path / "noise.png")
    reply = send(page)
    (output,) = reply["outputs"]
    expected = {"planes": planes / 255, "pixels": levels, "frames": planes}[model]
    np.testing.assert_allclose(np.reshape(output["data"], output["shape"]), expected, atol=1e-5)
    np.testing.assert_array_equal(levels_of(page, "figure canvas"), levels[0])
    page.get_by_text("As curl").click()
    (tmp_path / "request.json").write_bytes(download(page, "Save request.json"))
    assert run_curl(page, tmp_path) == reply


def test_names_and_errors_stay_text(site, visit, tmp_path):
    assert ask(site, quote(BROKEN), row(1)).status == 404
    page = visit(site)
    expect(card(page, "Latest errors")).to_contain_text("<script>alert(2)</script>")
    markup = page.locator("#app :is(img, u, script), #app :is(code, .notice, td, .failures) *:is(b, i)")
    expect(page.locator("#overview tr", has_text=BROKEN)).to_contain_text("<script>alert(2)</script>")
    expect(page.locator("#overview tr", has_text="latin\\udce9")).to_contain_text("not UTF-8")
    expect(markup).to_have_count(0)
    page.locator("#overview").get_by_role("link", name=BROKEN).click()
    expect(page.locator("#heading")).to_contain_text(re.compile("failed.*<script>alert", re.DOTALL))
    expect(markup).to_have_count(0)
    page.locator("nav").get_by_role("link", name="<img").click()
    assert send(page) == run_curl(page, tmp_path)
    assert page.locator("h1").last.text_content() == MODEL
    assert card(page, "Tensors").locator("code").first.text_content() == TENSOR
    expect(page.locator(".output")).to_contain_text("<i>y</i>")
    expect(markup).to_have_count(0)
    page.locator("textarea").fill("<u>")
    page.get_by_role("button", name="Send").click()
    assert page.locator(".answer .notice").text_content() == run_curl(page, tmp_path)["error"]
    expect(markup).to_have_count(0)
    assert list(tmp_path.iterdir()) == []


def test_it_fits_a_phone_and_follows_dark_mode(site, visit, browser):
    def brightness(page, part):
        colour = page.evaluate(f"getComputedStyle(document.body).{part}")
        return np.mean(list(map(int, re.findall(r"\d+", colour))))

    # Firefox cannot be told which scheme its user prefers.
    dark = "dark" if browser.browser_type.name == "chromium" else "light"
    for scheme, model in ("light", None), (dark, MODEL), (dark, "spots"):
        page = visit(site, model, viewport={"width": 360, "height": 740}, color_scheme=scheme)
        expect(page.locator("nav [aria-current]")).to_be_in_viewport()
        if model:
            expect(page.locator("textarea")).to_be_in_viewport()
            assert "outputs" in send(page)
        else:
            expect(page.locator("#overview [data-label=Failed]").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        contrast = brightness(page, "backgroundColor") - brightness(page, "color")
        assert contrast * (1 if scheme == "light" else -1) > 150


def test_the_keyboard_keeps_its_place(site, visit):
    page = visit(site)
    page.locator("#overview").get_by_role("link", name="digits").press("Enter")
    expect(page.get_by_role("heading", name="digits")).to_be_focused()
    page.get_by_role("button", name="Send").press("Enter")
    expect(page.locator(".answer .pill")).to_have_text("200 OK")
    expect(page.get_by_role("button", name="Send")).to_be_focused()
    page.locator("nav").get_by_role("link", name="spots").press("Enter")
    expect(page.locator("nav [aria-current]", has_text="spots")).to_be_focused()


def test_looking_neither_loads_a_model_nor_keeps_it_loaded(visit, tmp_path):
    graph = "g (float[n, 1] x) => (float[n, 1] y) { total = ReduceSum(weights)  y = Add(x, total) }"
    for name in "abc":
        save_text(tmp_path / f"{name}.onnx", graph, weights=np.zeros(20_000_000, np.float32))

    def loaded():
        return "".join(name for (name, _), (state, _) in index(server).items() if state == "READY")

    with Server(tmp_path, "--model-control", "lazy", "--memory-budget", "220MB") as server:
        page = visit(server, "a")
        expect(page.locator("#heading .pill")).to_have_text("on demand")
        assert server.post("/ui/api/model?name=a").json == {"versions": []}
        assert loaded() == ""
        page.get_by_role("button", name="Load", exact=True).click()
        expect(card(page, "Tensors")).to_be_visible()
        assert ask(server, "b", row(1)).status == 200
        page.reload()
        expect(card(page, "Tensors")).to_be_visible()
        assert (ask(server, "c", row(1)).status, loaded()) == (200, "bc")
        expect(page.locator("#heading .pill")).to_have_text("on demand")
        expect(card(page, "Tensors")).to_have_count(0)
    expect(page.locator("#status")).to_have_text("unreachable")


def test_keys_stay_in_their_tab_and_only_an_admin_reads_errors_and_loads(visit, tmp_path):
    write_files(tmp_path, {"all/m.onnx": adder(1), "all/bad.onnx": b"junk", "keys": "open-sesame infer\nboss admin\n"})
    flags = ["--api-keys", tmp_path / "keys", "--model-control", "explicit", "--load-model", "m"]
    with Server(tmp_path / "all", *flags) as server:
        page = visit(server, "m")
        field, refusal = page.get_by_label("API key"), page.get_by_text("does not know that key")
        expect(field).to_be_visible()
        expect(refusal).to_be_hidden()
        assert server.metric("opweave_unrouted_requests_total") == 0
        sign_in(page, "wrong \N{KEY}")
        expect(refusal).to_be_visible()
        sign_in(page, " open-sesame ")
        expect(field).to_be_hidden()
        page.reload()
        assert send(page)["outputs"] == run_curl(page, tmp_path, OPWEAVE_KEY="open-sesame")["outputs"]
        assert "open-sesame" not in page.content() + page.url + page.evaluate("JSON.stringify(localStorage)")
        server.post("/v2/models/m/infer", {"inputs": [row("private")]}, {"Authorization": "Bearer boss"})
        page.get_by_role("link", name="All models").click()
        expect(page.locator(".failures li")).to_have_text([re.compile("400 invalid")])
        follow(page, "bad")
        expect(page.locator("#heading")).to_contain_text("Only an admin can load it.")
        expect(page.locator("#actions button")).to_have_count(0)
        page.get_by_role("button", name="Forget key").click()
        expect(field).to_be_visible()
        assert page.evaluate("sessionStorage.length") == 0

        sign_in(page, "boss")
        page.get_by_role("button", name="Load", exact=True).click()
        expect(page.locator("#heading .pill")).to_have_text("failed")
        write_files(tmp_path, {"all/bad.onnx": adder(2)})
        page.get_by_role("button", name="Try again").click()
        page.get_by_role("button", name="Unload").click()
        expect(page.locator("#heading .pill")).to_have_text("unloaded")
        follow(page, "m")
        expect(card(page, "Latest errors")).to_contain_text("private")
