"""Paddle models through the server: how they are found, their LoD companions, and their batches."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opweave
from opweave.runtime.session import Settings
from opweave_server.backends.engine.batching_check import load_and_check
from opweave_server.config.pbtxt import read_spec
from opweave_server.repository.sources.disk import discover, fingerprint
from tests.support.models import assert_same, floats
from tests.support.paddle_models import op, recorded, save, split_lite_file, unpack_cases
from tests.support.server import CLIENTS, Server, ask, tensor

CASES = ["net_tagger-0", "net_tagger-0-arm", "net_crnn-0", "net_decoder-0", "net_ssd-0", "mul-0", "jit_conv-0"]
CASES += ["pir_conv-0", "net_quant-0-arm-2019"]
TAGS = "save_infer_model/scale_0.tmp_0"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = unpack_cases(tmp_path_factory.mktemp("models"), *CASES)
    shutil.copytree(root / "net_tagger-0", root / "versioned/3")
    split_lite_file(root / "net_quant-0-arm-2019/model.nb", root / "two_files/1")
    shutil.copy(root / "net_tagger-0-arm/model.nb", root / "bare.nb")
    for suffix in "pdmodel", "pdiparams":
        shutil.copy(root / f"jit_conv-0/inference.{suffix}", root / f"pair.{suffix}")
    ops = [op("cumsum", "X=x", "Out=m", axis=0), op("elementwise_sub", "X=x Y=m", "Out=y")]
    save(root / "mixing", {"x": ("f4", [-1, 2], 1)}, ops, ["y"])
    return root


@pytest.fixture(scope="module")
def server(root):
    with Server(root) as running:
        yield running


def decision(root, name):
    return load_and_check(read_spec(root / name), root / name, Settings()).decision


def words(*lengths):
    ids = np.random.default_rng(sum(lengths)).integers(0, 9, (sum(lengths), 1))
    return {"words": ids, "words.lod": np.cumsum([0, *lengths])}


def test_discovery(root):
    assert set(discover([root])) == {*CASES, "versioned", "two_files", "bare", "pair", "mixing"}
    for file in "net_tagger-0/__model__", "mul-0/model", "jit_conv-0/inference.pdmodel", "pir_conv-0/inference.json":
        assert list(discover([root / file])) == list(discover([(root / file).parent])) == [file.split("/")[0]]
    assert str(root / "pair.pdiparams") in [state[0] for state in fingerprint(discover([root])["pair"])]


@pytest.mark.parametrize("transport", CLIENTS)
@pytest.mark.parametrize(
    ("name", "case"),
    [
        *zip(CASES, CASES, strict=True),
        *{"versioned": CASES[0], "bare": CASES[1], "pair": "jit_conv-0", "two_files": CASES[-1]}.items(),
    ],
)
def test_answers(server, root, transport, name, case):
    feeds, wanted = recorded(root / case)
    answers = server.infer(transport, name, feeds)
    for key, want in wanted.items():
        assert_same(answers[key], want, 1e-3, 1e-4)


def test_companions_are_listed_and_optional(server):
    metadata = server.get("/v2/models/net_tagger-0").json
    assert {"name": "words.lod", "datatype": "INT64", "shape": [-1]} in metadata["inputs"]
    assert f"{TAGS}.lod" in [port["name"] for port in metadata["outputs"]]
    request = words(40)
    whole, bare = (server.infer("http", "net_tagger-0", feeds) for feeds in (request, {"words": request["words"]}))
    assert_same(bare[TAGS], whole[TAGS])
    assert bare[f"{TAGS}.lod"].tolist() == [0, 40]


@pytest.mark.parametrize(("offsets", "cause"), [([0, 2, 1, 3], "fall"), ([0, 2], "end at 2"), ([0, 4], "end at 4")])
def test_bad_offsets_are_a_400(server, offsets, cause):
    inputs = tensor([1, 2, 3], [3, 1], "INT64", "words"), tensor(offsets, datatype="INT64", name="words.lod")
    reply = ask(server, "net_tagger-0", *inputs)
    assert reply.status == 400
    assert f"'words.lod' {cause}" in reply.json["error"]


@pytest.mark.parametrize("name", CASES[:2])
def test_requests_are_joined_without_padding(root, name):
    model, merger, seen = opweave.load(root / name), decision(root, name).merger, []

    def run(feeds, outputs):
        seen.append(feeds["words.lod"].tolist())
        return model.run_checked(feeds, outputs)

    requests = [words(3, 1), {"words": words(5)["words"]}, words(2, 7, 1)]
    assert len({merger.classify(request)[0] for request in requests}) == 1
    for request, answers in zip(requests, merger.run(run, requests, [s.name for s in model.outputs]), strict=True):
        for key, want in model.run(request).items():
            assert_same(answers[key], want, 1e-4, 1e-5)
    assert seen == [[0, 3, 4, 9, 11, 18, 19]]


def test_faults_do_not_cancel_out_in_a_batch(root):
    requests = [words(3) | {"words.lod": np.array([0, end])} for end in (2, 4)]
    with pytest.raises(ValueError, match="end at 2"):
        decision(root, CASES[0]).merger.run(opweave.load(root / CASES[0]).run_checked, requests, [TAGS])


def test_the_check_at_load(root):
    assert "works across the rows" in decision(root, "mixing").reason
    assert "multiclass_nms" in decision(root, "net_ssd-0").reason
    assert decision(root, "net_crnn-0").merger
    assert opweave.load(root / "mixing").run({"x": floats(3, 2)})["y.lod"].tolist() == [0, 3]


def test_concurrent_requests_share_a_batch(root, tmp_path):
    folder = shutil.copytree(root / CASES[0], tmp_path / "tagger")
    batching = "dynamic_batching { preferred_batch_size: 8 max_queue_delay_microseconds: 30000000 }"
    (folder / "config.pbtxt").write_text(batching)
    requests, model = [words(n, 2) for n in range(1, 5)], opweave.load(folder)
    with Server(folder) as server, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda request: server.infer("grpc", "tagger", request), requests))
        assert int(server.statistics("tagger")["execution_count"]) == 1
    for request, reply in zip(requests, replies, strict=True):
        for key, want in model.run(request).items():
            assert_same(reply[key], want, 1e-4, 1e-5)
