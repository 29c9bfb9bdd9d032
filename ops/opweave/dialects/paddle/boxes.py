"""Priors, anchors and box coding. A box is x1, y1, x2, y2. Priors depend only on sizes, so fixed ones fold at load."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.paddle.schema import Values, operator
from opweave.families import detection, shapes, sizes
from opweave.families.sizes import extent, extents
from opweave.graph.ir import Value


def _cells(x: Value) -> Value:
    """[height, width, 2]: the x and y of each cell of a feature map."""
    height, width = extent(x, 2), extent(x, 3)
    across, down = sizes.count_to(x, width), op.Unsqueeze(sizes.count_to(x, height), [1])
    return cast(shapes.stack([sizes.expand(side, [height, width]) for side in (across, down)], 2), np.float32)


def _area(x: Value) -> Value:
    return cast(sizes.vector(x, [extent(x, 3), extent(x, 2)]), np.float32)


def _around(centres: Value, corners: Any) -> Value:
    return op.Add(op.Unsqueeze(op.Tile(centres, [1, 1, 2]), [2]), corners)


def _centred(sides: Sequence[tuple[float, float]]) -> Any:
    halves = np.array(sides, np.float32) / 2
    return np.hstack([-halves, halves])


def _with_variances(boxes: Value, variances: Sequence[float]) -> Values:
    return boxes, sizes.expand(boxes.builder.constant(np.array(variances, np.float32)), extents(boxes))


def _steps(x: Value, image: Value, step_w: float, step_h: float) -> Value:
    return x.builder.constant(np.array([step_w, step_h], np.float32)) if step_w and step_h else _area(image) / _area(x)


@operator(gives="Boxes Variances")
def prior_box(
    Input: Value,
    Image: Value,
    *,
    min_sizes: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0,
    step_h: float = 0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> Values:
    ratios, sides = [1.0], []
    for ratio in aspect_ratios:
        if all(abs(ratio - seen) >= 1e-6 for seen in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    for index, least in enumerate(min_sizes):
        first, *others = [(least * math.sqrt(ratio), least / math.sqrt(ratio)) for ratio in ratios]
        larger = [(math.sqrt(least * most),) * 2 for most in max_sizes[index : index + 1]]
        sides += [first, *larger, *others] if min_max_aspect_ratios_order else [first, *others, *larger]
    centres = (_cells(Input) + offset) * _steps(Input, Image, step_w, step_h)
    boxes = _around(centres, _centred(sides)) / op.Tile(_area(Image), [2])
    return _with_variances(op.Clip(boxes, 0, 1) if clip else boxes, variances)


@operator(gives="Boxes Variances")
def density_prior_box(
    Input: Value,
    Image: Value,
    *,
    densities: Sequence[int],
    fixed_sizes: Sequence[float],
    fixed_ratios: Sequence[float],
    variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    clip: bool = True,
    flatten_to_2d: bool = False,
    step_w: float = 0,
    step_h: float = 0,
    offset: float = 0.5,
) -> Values:
    priors = [
        (size * math.sqrt(ratio), size / math.sqrt(ratio), density, column + 0.5, row + 0.5)
        for size, density in zip(fixed_sizes, densities, strict=True)
        for ratio in fixed_ratios
        for row, column in np.ndindex(density, density)
    ]
    table, steps = np.array(priors, np.float32), _steps(Input, Image, step_w, step_h)
    step = op.Floor(op.ReduceMean(steps, [0]))
    shifts = op.Floor(step / table[:, 2:3]) * np.tile(table[:, 3:], 2) - step / 2
    boxes = _around((_cells(Input) + offset) * steps, shifts + _centred([prior[:2] for prior in priors]))
    boxes = boxes / op.Tile(_area(Image), [2])
    # Even without `clip`, the low corner is held at 0 and the high one at 1.
    loose = np.float32(0 if clip else np.inf)
    boxes = op.Min(op.Max(boxes, np.array([0, 0, -loose, -loose], "f")), 1 + np.array([loose, loose, 0, 0], "f"))
    return _with_variances(op.Reshape(boxes, [-1, 4]) if flatten_to_2d else boxes, variances)


@operator(gives="Anchors Variances")
def anchor_generator(
    Input: Value,
    *,
    anchor_sizes: Sequence[float],
    aspect_ratios: Sequence[float],
    stride: Sequence[float],
    variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    offset: float = 0.5,
) -> Values:
    sides = []
    for ratio in aspect_ratios:
        width = math.floor(math.sqrt(stride[0] * stride[1] / ratio) + 0.5)
        height = math.floor(float(np.float32(width * ratio)) + 0.5)
        sides += [(size / stride[0] * width - 1, size / stride[1] * height - 1) for size in anchor_sizes]
    steps = np.array(stride, np.float32)
    return _with_variances(_around(_cells(Input) * steps + offset * (steps - 1), _centred(sides)), variances)


def _centre_and_size(boxes: Value, pixel: int) -> tuple[Value, Value]:
    low, high = shapes.split(boxes, [2, 2], boxes.rank - 1)
    size = high - low + pixel
    return low + size * 0.5, size


def _decoded(offsets: Value, priors: Value, pixel: int = 0) -> Value:
    boxes = detection.decode_boxes(offsets, op.Concat(*_centre_and_size(priors, pixel), axis=-1), [1] * 4)
    return boxes - np.array([0, 0, 1, 1], boxes.dtype) if pixel else boxes


@operator(gives="OutputBox", shares="TargetBox")
def box_coder(
    PriorBox: Value,
    TargetBox: Value,
    PriorBoxVar: Value | None = None,
    *,
    code_type: Literal["encode_center_size", "decode_center_size"] = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    variance: Sequence[float] = (),
) -> Value:
    pixel = int(not box_normalized)
    spread = PriorBoxVar or PriorBox.builder.constant(np.array([variance or [1] * 4], PriorBox.dtype))
    if code_type == "decode_center_size":
        return _decoded(TargetBox * op.Unsqueeze(spread, [axis]), op.Unsqueeze(PriorBox, [axis]), pixel)
    (centre, size), (target, sides) = (_centre_and_size(x, pixel) for x in (PriorBox, op.Unsqueeze(TargetBox, [1])))
    return op.Concat((target - pixel / 2 - centre) / size, op.Log(op.Abs(sides / size)), axis=-1) / spread


@operator(gives="Bbox")
def decode_bboxes(
    Loc: Value,
    Prior: Value,
    *,
    code_type: Literal["corner", "center_size", "corner_size"],
    num_priors: int,
    variance_encoded_in_target: bool = False,
) -> Value:
    """Caffe's SSD: `Prior` holds the boxes and then their variances."""
    both = op.Reshape(Prior, [-1, num_priors, 4])
    priors, offsets = op.Gather(both, np.int64(0)), op.Reshape(Loc, [-1, num_priors, 4])
    offsets = offsets if variance_encoded_in_target else offsets * op.Gather(both, np.int64(1))
    if code_type == "corner_size":
        offsets = offsets * op.Tile(_centre_and_size(priors, 0)[1], [1, 2])
    return sizes.reshape(_decoded(offsets, priors) if code_type == "center_size" else priors + offsets, extents(Loc))


@operator(gives="Boxes Scores")
def yolo_box(
    X: Value,
    ImgSize: Value,
    *,
    anchors: Sequence[int],
    class_num: int,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> Values:
    count, (batch, channels, height, width) = len(anchors) // 2, extents(X)

    def by_anchor(x: Value, fields: int) -> Value:
        return op.Transpose(sizes.reshape(x, [batch, count, fields, height, width]), perm=[0, 1, 3, 4, 2])

    overlaps, x = shapes.split(X, [count, channels - count], 1) if iou_aware else (X, X)
    place, size, presence, classes = shapes.split(by_anchor(x, 5 + class_num), [2, 2, 1, class_num], 4)
    presence = op.Sigmoid(presence)
    if iou_aware:
        presence = op.Pow(presence, 1 - iou_aware_factor) * op.Pow(op.Sigmoid(by_anchor(overlaps, 1)), iou_aware_factor)
    image = op.Reshape(cast(shapes.flip(ImgSize, [1]), X.dtype), [-1, 1, 1, 1, 2])
    grid = cast(_area(X), X.dtype)
    centre = (cast(_cells(X), X.dtype) + op.Sigmoid(place) * scale_x_y - (scale_x_y - 1) / 2) * image / grid
    half = op.Exp(size) * np.array(anchors, X.dtype).reshape(-1, 1, 1, 2) * image / (grid * (2 * downsample_ratio))
    low, high = centre - half, centre + half
    boxes = op.Concat(op.Relu(low), op.Min(high, image - 1), axis=4) if clip_bbox else op.Concat(low, high, axis=4)
    unsure, results = op.Less(presence, conf_thresh), ((boxes, 4), (presence * op.Sigmoid(classes), class_num))
    return [sizes.reshape(op.Where(unsure, 0, y), [batch, count * height * width, n]) for y, n in results]
