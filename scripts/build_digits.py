"""Trains the digit classifier in models/digits, and prints its accuracy on held-out pictures.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, 1998, UCI
Machine Learning Repository, CC BY 4.0).
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
digits (float[batch, 64] pixels) => (int64[batch] digit, float[batch, 10] probabilities) {
    hidden = Gemm(pixels, w1, b1)
    active = Relu(hidden)
    scores = Gemm(active, w2, b2)
    probabilities = Softmax(scores)
    digit = ArgMax <axis = 1, keepdims = 0> (scores)
}
"""
CONFIG = """# Optional. It is here only to give the `classification` extension its labels.
output [
  { name: "digit" },
  { name: "probabilities", label_filename: "labels.txt" }
]
"""
LABELS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
DARKEST = 16


def held_out_split() -> list[np.ndarray]:
    pixels, digits = load_digits(return_X_y=True)
    return train_test_split(pixels.astype(np.float32), digits, test_size=0.2, random_state=0, stratify=digits)


def build(folder: Path) -> None:
    train_pixels, test_pixels, train_digits, test_digits = held_out_split()
    net = MLPClassifier([64], alpha=0.01, max_iter=1000, random_state=0).fit(train_pixels / DARKEST, train_digits)
    weights = {"w1": net.coefs_[0] / DARKEST, "b1": net.intercepts_[0], "w2": net.coefs_[1], "b2": net.intercepts_[1]}
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items())

    (folder / "1").mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "1/model.onnx")
    np.savez(folder / "1/io.npz", **{"in:pixels": test_pixels[:1]})
    (folder / "config.pbtxt").write_text(CONFIG)
    (folder / "labels.txt").write_text("\n".join(LABELS) + "\n")

    (answers,) = onnxruntime.InferenceSession(folder / "1/model.onnx").run(["digit"], {"pixels": test_pixels})
    print(f"{(answers == test_digits).sum()} of {len(test_digits)} held-out digits are right")


if __name__ == "__main__":
    build(Path(sys.argv[1] if len(sys.argv) > 1 else "models") / "digits")
