"""The models in models/, and the scripts that build them."""

import re
import subprocess
import sys

import numpy as np

from scripts.build_digits import held_out_split
from tests.support.server import ROOT


def test_digits_has_its_stated_accuracy(server, transport):
    _, pixels, _, digits = held_out_split()
    right = (server.infer(transport, "digits", {"pixels": pixels})["digit"] == digits).sum()
    assert f"{right} of {len(digits)}" in (ROOT / "models/README.md").read_text()


def test_spots_finds_the_spots(server, transport):
    image = np.zeros((20, 30), np.float32)
    image[2:5, 20:23], image[10:13, 4:7], image[16:19, 16:19] = 0.7, 0.9, 0.3
    answers = server.infer(transport, "spots", {"image": image})
    assert answers["boxes"].tolist() == [[10, 4, 13, 7], [2, 20, 5, 23]]
    np.testing.assert_allclose(answers["brightness"], [0.9, 0.7], 1e-6)


def test_the_scripts_rebuild_them(tmp_path):
    printed = [
        subprocess.check_output([sys.executable, ROOT / f"scripts/build_{name}.py", tmp_path], text=True)
        for name in ("digits", "spots")
    ]
    assert int(re.match(r"(\d+) of 360", printed[0])[1]) >= 345
    # Training is not the same to the bit on every CPU, so only the text files are compared.
    for name in "spots/1/model.onnxtxt", "digits/config.pbtxt", "digits/labels.txt":
        assert (tmp_path / name).read_text() == (ROOT / "models" / name).read_text()
