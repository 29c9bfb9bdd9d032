"""`opweave run` on pictures and texts."""

import json
import os
import pty
import shutil
import subprocess

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from tests.support.pictures import CASES
from tests.support.server import OPWEAVE, ROOT, opweave, write_files

RESNET = CASES / "models/tiny-resnet"


def lines(done):
    return list(map(json.loads, done.stdout.splitlines()))


def test_a_folder_gives_a_line_for_each_picture_and_goes_on_after_a_bad_one(tmp_path):
    (tmp_path / "more").mkdir()
    names = [f"{number:02}.jpg" for number in range(40)] + ["more/é.JPG"]
    for name in [*names, ".hidden.jpg", "notes.md"]:
        shutil.copy(CASES / "tall.jpg", tmp_path / name)
    (tmp_path / "05.jpg").write_bytes(b"\xff\xd8\xff")
    done = opweave("run", RESNET, ".", "--option", "top_k=1", cwd=tmp_path, status=1)
    answers = lines(done)
    assert [each["input"] for each in answers] == names
    assert "damaged" in answers.pop(5)["error"]
    assert [[best["label"] for best in each["output"]] for each in answers] == [["harp"]] * 40
    assert "1 of the inputs failed" in done.stderr


def test_a_picture_and_a_list_of_paths_with_a_progress_bar(tmp_path):
    (tmp_path / "list.txt").write_bytes(f"\ufeff{CASES / 'tall.jpg'}\r\n\r\n".encode())
    ours, terminal = pty.openpty()
    command = [*OPWEAVE, "run", RESNET, CASES / "tall.jpg", tmp_path / "list.txt"]
    first, second = lines(subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True))
    assert (first["input"], first["output"][0]["label"]) == (second["input"], "harp")
    assert b"2/2" in os.read(ours, 4096)
    os.close(ours)
    os.close(terminal)


def test_mistakes(tmp_path):
    assert "takes pictures and not --text" in opweave("run", RESNET, "--text", "a cat", status=1).stderr
    assert "there are no pictures in" in opweave("run", RESNET, tmp_path, status=1).stderr
    assert "no such file" in opweave("run", RESNET, tmp_path / "none.jpg", status=1).stderr
    assert "only takes tensors" in opweave("run", ROOT / "models/digits", CASES / "tall.jpg", status=1).stderr


def test_texts_from_the_flag_a_file_of_lines_json_lines_and_a_folder(tmp_path):
    tokenizer = Tokenizer(WordLevel({"?": 0, "good": 1, "bad": 2}, "?"))
    tokenizer.pre_tokenizer = Whitespace()
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "glad", "1": "sad"}}
    files = {
        "m/tokenizer.json": tokenizer.to_str(),
        "m/config.json": json.dumps(config | {"max_position_embeddings": 16}),
        "m/model.onnx": """g (int64[n, t] input_ids) => (float[n, 2] logits)
            <float[3, 2] table = {0, 0, 1, 0, 0, 1}, int64[1] axis = {1}>
            { rows = Gather(table, input_ids)  logits = ReduceSum <keepdims = 0> (rows, axis) }""",
        "lines.txt": "\ufeffbad\r\n\r\ngood é\r\n".encode(),
        "lines.jsonl": '"bad bad"\n{\n',
        "folder/a.txt": "bad\ngood good\n",
    }
    arguments = ["m", "--text", "good", "lines.txt", "lines.jsonl", "folder"]
    answers = lines(opweave("run", *arguments, cwd=write_files(tmp_path, files), status=1))
    assert "cannot be read" in answers.pop(4)["error"]
    expected = {"good": "glad", "bad": "sad", "good é": "glad", '"bad bad"': "sad", "folder/a.txt": "glad"}
    assert [(each["input"], each["output"][0]["label"]) for each in answers] == list(expected.items())
