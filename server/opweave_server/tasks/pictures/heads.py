"""Turns a model's outputs for one picture into labels, an embedding or masks, in the form of Hugging Face's tasks."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from opweave import Array
from opweave_server.tasks.pictures.geometry import Placement
from opweave_server.tasks.pictures.resampling import OPENCV_LINEAR, interpolate
from opweave_server.tasks.scores import activated, best_first

_LEAST_LOGGED = 1e-16
_MOST_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Options:
    """What a request may choose. An empty one stands for the model's own default."""

    top_k: int | None = None
    function_to_apply: str = ""
    threshold: float | None = None


@dataclass(frozen=True)
class Head:
    """The step after the model. It gets the outputs that it names, as real numbers, for a batch of one picture."""

    task: ClassVar[str]
    outputs: tuple[str, ...]
    labels: tuple[str, ...]

    def __call__(self, outputs: Sequence[Array], placement: Placement, options: Options) -> list[Any]:
        raise NotImplementedError

    def working_bytes(self, outputs: Sequence[Array], placement: Placement) -> int:
        """The temporary memory of a call, where it grows with the picture."""
        return 0

    def label(self, index: int) -> str:
        return self.labels[index] if 0 <= index < len(self.labels) and self.labels[index] else f"LABEL_{index}"

    def __str__(self) -> str:
        return f"{self.task}, {len(self.labels)} labels" if self.labels else self.task


@dataclass(frozen=True)
class Calibration:
    """TFLite's score calibration, which passes each class's score through a sigmoid of its own."""

    curves: tuple[tuple[float, ...], ...]
    """For each class, a scale, a slope, an offset and perhaps the least score that it applies to, or nothing."""
    transform: str
    """What is done to a score first: identity, log or logit."""
    default: float
    """The result where no curve applies."""

    @cached_property
    def _table(self) -> Array:
        """The last row stands for the classes that have no curve, and no score reaches its least one."""
        return np.array([(*curve, -np.inf)[:4] if curve else (0, 0, 0, np.inf) for curve in (*self.curves, ())])

    def __call__(self, scores: Array, classes: Array) -> Array:
        scale, slope, offset, least = self._table[classes.astype(np.intp).clip(-1, len(self.curves))].T
        log, log_of_rest = (np.log(np.maximum(each, _LEAST_LOGGED)) for each in (scores, 1 - scores))
        transformed = {"identity": scores, "log": log, "logit": log - log_of_rest}[self.transform]
        return np.where(scores < least, self.default, scale * activated(slope * transformed + offset, "sigmoid"))


@dataclass(frozen=True)
class Classifier(Head):
    task = "image-classification"
    activation: str
    top_k: int = 5
    calibration: Calibration | None = None

    def __call__(self, outputs: Sequence[Array], placement: Placement, options: Options) -> list[Any]:
        scores = activated(outputs[0].ravel(), options.function_to_apply or self.activation)
        if self.calibration:
            scores = self.calibration(scores, np.arange(len(scores)))
        best = best_first(scores, options.top_k or self.top_k)
        return [{"label": self.label(index), "score": scores[index].item()} for index in best]


@dataclass(frozen=True)
class Embedder(Head):
    task = "image-feature-extraction"
    pooling: str = "none"
    """For an output [1, tokens, features]: `cls` takes the first token, and `mean` their mean."""

    def __call__(self, outputs: Sequence[Array], placement: Placement, options: Options) -> list[Any]:
        features = outputs[0]
        if self.pooling != "none":
            features = features[0, 0] if self.pooling == "cls" else features[0].mean(axis=0)
        return list(features.ravel().tolist())


@dataclass(frozen=True)
class Segmenter(Head):
    task = "image-segmentation"
    channels_last: bool = False

    def working_bytes(self, outputs: Sequence[Array], placement: Placement) -> int:
        # A pixel has a class and a few copies of one mask. A row or column has its cells, and a strip has six copies.
        (width, height), shape = placement.original, outputs[0].shape
        columns, classes = (shape[-2], shape[-1]) if self.channels_last else (shape[-1], shape[-3])
        row = max(width, columns) * classes
        return 8 * width * height + 64 * (width + height) + 24 * min(row * height, max(row, _MOST_SCORES_AT_ONCE))

    def __call__(self, outputs: Sequence[Array], placement: Placement, options: Options) -> list[Any]:
        classes = class_map(outputs[0][0] if self.channels_last else outputs[0][0].transpose(1, 2, 0), placement)
        # Each class starts a run of equal pixels somewhere, and there are far fewer runs than pixels.
        pixels = classes.ravel()
        starts = np.append(pixels[1:][pixels[1:] != pixels[:-1]], pixels[0])
        present = [index for index in np.unique(starts).tolist() if index >= 0]
        return [{"label": self.label(index), "score": None, "mask": _png(classes == index)} for index in present]


def class_map(logits: Array, placement: Placement) -> Array:
    """The best class at each pixel of the original, after a bilinear resize of logits [height, width, classes].

    Pixels outside the part that the model saw are -1.
    """
    # `take` would otherwise copy all the logits for each strip.
    logits, source, visible = np.ascontiguousarray(logits), placement.source, placement.visible
    columns, across = _cells(source.width, visible.left, visible.width, logits.shape[1] / placement.canvas[0])
    rows, down = _cells(source.height, visible.top, visible.height, logits.shape[0] / placement.canvas[1])
    classes = np.full(placement.original[::-1], -1, np.int16 if logits.shape[2] < 1 << 15 else np.int32)
    seen = classes[source.top : source.top + source.height, source.left : source.left + source.width]
    before = np.floor((columns + 0.5) * across - 0.5).astype(np.intp)
    left, right = (np.clip(before + step, 0, logits.shape[1] - 1) for step in (0, 1))
    # A large photo has gigabytes of resized logits, so they are made in strips, and only for classes that can win.
    strip = max(_MOST_SCORES_AT_ONCE // (max(source.width, logits.shape[1]) * logits.shape[2]), 1)
    for start in range(0, source.height, strip):
        scores = interpolate(logits, 0, rows[start : start + strip], down, OPENCV_LINEAR)
        best = scores.argmax(axis=2).astype(classes.dtype)
        seen[start : start + strip] = best[:, left]
        # A class that wins at two neighbouring logits also wins at every pixel between them.
        contested = np.flatnonzero((best[:, left] != best[:, right]).any(axis=0))
        contenders = _contenders(scores)
        scores = interpolate(scores[..., contenders], 1, columns[contested], across, OPENCV_LINEAR)
        seen[start : start + strip, contested] = contenders[scores.argmax(axis=2)]
    return classes


def _cells(count: int, start: int, length: int, density: float) -> tuple[Array, float]:
    """Spreads `count` pixels over a span of the canvas, which has `density` logits to the pixel."""
    return np.arange(count) + start * count / length, length * density / count


def _contenders(scores: Array) -> Array:
    """The classes that may be the best somewhere between two neighbouring columns of [rows, columns, classes]."""
    following = np.concatenate([scores[:, 1:], scores[:, -1:]], axis=1)
    assured = np.minimum(scores, following).max(axis=2, keepdims=True)
    return np.flatnonzero(~(np.maximum(scores, following) < assured).all(axis=(0, 1)))


def _png(mask: Array) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(mask.view(np.uint8) * np.uint8(255)).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
