"""Writes the sample in models/spots: a readable graph of standard ops, MIR ops and a C kernel."""

import sys
from pathlib import Path

SPOT = 3
MOST, OVERLAP, LEAST = 10, 0.05, 0.5

GRAPH = f"""\
# Finds bright spots of {SPOT} by {SPOT} pixels in a grey image whose values run from 0 to 1.
# Each box is top, left, bottom, right. The brightest comes first.
<ir_version: 10, opset_import: ["": 21, "mir": 1, "nd4j": 1]>
spots (float[height, width] image) => (int64[found, 4] boxes, float[found] brightness)
<int64[2] batch_and_channel = {{0, 3}}, int64 zero = {{0}}, int64 one = {{1}},
 int64[4] extent = {{0, 0, {SPOT}, {SPOT}}}>
{{
    # MIR ops: the mean brightness of the box at every position.
    nhwc = Unsqueeze(image, batch_and_channel)
    clipped = mir.cappedReLU <cap = 1.0> (nhwc)
    means = mir.avgPool2D <window = [{SPOT}, {SPOT}]> (clipped)
    scores = mir.reshape <shape = [-1]> (means)

    # Standard ops: the corners of each of those boxes.
    count = Size(scores)
    columns = Shape <start = 2, end = 3> (means)
    positions = Range(zero, count, one)
    position = mir.reshape <shape = [-1, 1]> (positions)
    top = Div(position, columns)
    left = Mod(position, columns)
    origins = Concat <axis = 1> (top, left, top, left)
    candidates = Add(origins, extent)
    corners = Cast <to = 1> (candidates)

    # The C kernel: at most {MOST} boxes that hardly overlap, each brighter than {LEAST}.
    picked = nd4j.non_max_suppression_v3 <iargs = [{MOST}], targs = [{OVERLAP}, {LEAST}]> (corners, scores)
    boxes = Gather(candidates, picked)
    brightness = Gather(scores, picked)
}}
"""

if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "models") / "spots/1"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnxtxt").write_text(GRAPH)
