"""Writes models/digit_picture: the classifier in models/digits, behind a config that makes it take a picture.

The example is a digit from the data that `build_digits.py` names, drawn larger.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

DIGITS = Path(__file__).parents[1] / "models/digits"
CONFIG = """# The model takes 8 by 8 levels of ink, from 0 for none to 16. A picture has 255 for white and 0 for black.
parameters { key: "image_format" value { string_value: "picture" } }
parameters { key: "image_size" value { string_value: "8x8" } }
parameters { key: "image_mean" value { string_value: "255" } }
parameters { key: "image_scale" value { string_value: "-16/255" } }
"""


def drawn(pixels: np.ndarray, side: int = 64) -> Image.Image:
    """One of the data's digits, as dark ink on white."""
    levels = np.rint(255 - pixels.reshape(8, 8) * 255 / 16).astype(np.uint8)
    return Image.fromarray(levels).resize((side, side), Image.Resampling.BICUBIC)


def build(folder: Path) -> None:
    (folder / "1").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(DIGITS / "1/model.onnx", folder / "1/model.onnx")
    (folder / "config.pbtxt").write_text(CONFIG)
    pixels, digits = load_digits(return_X_y=True)
    drawn(pixels[digits == 3][0]).save(folder / "three.png")


if __name__ == "__main__":
    build(Path(sys.argv[1] if len(sys.argv) > 1 else "models") / "digit_picture")
