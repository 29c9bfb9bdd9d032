"""Writes a toy object detector, and a camera frame to try it on.

    python examples/colour_detector.py FOLDER

The detector has no trained weights. It puts one box around all that is red and one around all that is blue, and scores
each by its strongest pixel. Its tensors are those of a YOLO model that was exported with NMS.
"""

import argparse
from pathlib import Path

import onnx
from PIL import Image, ImageDraw

GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
colours (float[n, 3, 160, 160] images) => (float[n, 2, 6] boxes)
<float[2, 3, 1, 1] red_and_blue = {8, -4, -4, -4, -4, 8}, float[2] bias = {-3, -3},
 float[1, 2, 1] classes = {0, 1}, float one = {1}, float zero = {0}, int64[1] rows = {2}, int64[1] columns = {3}>
{
    logits = Conv(images, red_and_blue, bias)
    strength = Sigmoid(logits)
    by_column = ReduceMax <keepdims = 0> (strength, rows)
    by_row = ReduceMax <keepdims = 0> (strength, columns)
    scores = ReduceMax(by_row, rows)

    column_hits = Round(by_column)
    row_hits = Round(by_row)
    left = ArgMax <axis = 2> (column_hits)
    top = ArgMax <axis = 2> (row_hits)
    right = ArgMax <axis = 2, select_last_index = 1> (column_hits)
    bottom = ArgMax <axis = 2, select_last_index = 1> (row_hits)
    first = Concat <axis = 2> (left, top)
    last = Concat <axis = 2> (right, bottom)
    starts = Cast <to = 1> (first)
    last_pixels = Cast <to = 1> (last)
    ends = Add(last_pixels, one)

    zeros = Mul(scores, zero)
    labels = Add(zeros, classes)
    boxes = Concat <axis = 2> (starts, ends, scores, labels)
}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes colours.onnx and frame.jpg.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(GRAPH), folder / "colours.onnx")

    frame = Image.new("RGB", (640, 480), "gray")
    draw = ImageDraw.Draw(frame)
    draw.rectangle((80, 240, 279, 399), (230, 30, 30))
    draw.ellipse((400, 80, 519, 199), (60, 70, 210))
    frame.save(folder / "frame.jpg", quality=95)


if __name__ == "__main__":
    main()
