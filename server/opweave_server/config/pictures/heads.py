"""Binds the step after the model to the model's outputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from opweave.errors import quoted
from opweave_server.config.pictures.description import Postprocessing, UnknownStep
from opweave_server.protocol.signature import TensorInfo
from opweave_server.tasks.pictures.detection import Detr, EndToEndYolo, PaddleDetector, SigmoidDetr, Ssd, Yolo
from opweave_server.tasks.pictures.heads import Classifier, Embedder, Head, Segmenter

Outputs = Sequence[TensorInfo]
Shape = tuple[int | None, ...]


def _output(outputs: Outputs, what: str, fits: Callable[[Shape], bool], *names: str) -> str:
    """The output of a fitting shape that has the first of `names`, or else the only one that fits."""
    fitting = [each.name for each in outputs if each.datatype != "BYTES" and (each.shape is None or fits(each.shape))]
    if named := [name for name in names if name in fitting]:
        return named[0]
    if len(fitting) > 1:
        raise UnknownStep(f"each of {quoted(fitting)} may hold {what}; list one under `output` in config.pbtxt")
    if not fitting:
        raise UnknownStep(f"no output has the shape of {what}")
    return fitting[0]


def _is_vector(shape: Shape) -> bool:
    return len(shape) in (1, 2) or (len(shape) > 2 and shape[1:].count(1) >= len(shape) - 2)


def _classifier(activation: str, outputs: Outputs) -> Head:
    return Classifier((_output(outputs, "class scores", _is_vector, "logits"),), (), activation)


def _embedder(outputs: Outputs) -> Head:
    if [len(each.shape or ()) for each in outputs] == [3]:
        raise UnknownStep("the model gives a vector for each patch, and no file says how to pool them")
    # Exporters often leave the 1x1 map of a convolutional network's `pooler_output` without sizes.
    pooled = [replace(each, shape=None) if each.name == "pooler_output" else each for each in outputs]
    return Embedder((_output(pooled, "an embedding", _is_vector, "image_embeds", "pooler_output"),), ())


def _pooler(pooling: str, outputs: Outputs) -> Head:
    return Embedder((_output(outputs, "tokens", lambda shape: len(shape) == 3, "last_hidden_state"),), (), pooling)


def _segmenter(outputs: Outputs) -> Head:
    return Segmenter((_output(outputs, "a map of logits", lambda shape: len(shape) == 4, "logits", "out"),), ())


def _detr(kind: type[Detr | SigmoidDetr], outputs: Outputs) -> Head:
    boxes = _output(outputs, "boxes", lambda shape: len(shape) == 3 and shape[2] in (4, None), "pred_boxes")
    others = [each for each in outputs if each.name != boxes]
    return kind((_output(others, "logits", lambda shape: len(shape) == 3, "logits", "pred_logits"), boxes), ())


def _yolo(kind: type[Yolo | EndToEndYolo], outputs: Outputs) -> Head:
    return kind((_output(outputs, "YOLO's predictions", lambda shape: len(shape) == 3, "output0"),), ())


def _ssd(outputs: Outputs) -> Head:
    """TensorFlow 1 exports boxes, classes, scores and count. TensorFlow 2 exports scores, boxes, count and classes."""
    ranks = [len(each.shape or ()) for each in outputs]
    order = (0, 1, 2, 3) if ranks == [3, 2, 2, 1] else (1, 3, 0, 2) if ranks == [2, 3, 1, 2] else ()
    return Ssd(tuple(outputs[at].name for at in order), ())


def _paddle(outputs: Outputs) -> Head:
    # A further column may hold the reading order. Rotated boxes have ten.
    floats = [each for each in outputs if each.datatype.startswith("FP")][:1]
    return PaddleDetector((_output(floats, "boxes", lambda s: len(s) == 2 and s[1] in (6, 7, 8, None)),), ())


HEADS: Mapping[str, Callable[[Outputs], Head]] = {
    "softmax": partial(_classifier, "softmax"),
    "sigmoid": partial(_classifier, "sigmoid"),
    "scores": partial(_classifier, "none"),
    "embedding": _embedder,
    "cls_embedding": partial(_pooler, "cls"),
    "mean_embedding": partial(_pooler, "mean"),
    "segmentation": _segmenter,
    "ssd": _ssd,
    "detr": partial(_detr, Detr),
    "rt_detr": partial(_detr, SigmoidDetr),
    "yolo": partial(_yolo, Yolo),
    "yolo_end2end": partial(_yolo, EndToEndYolo),
    "paddle": _paddle,
}
"""By the value of the parameter `image_head`."""


def bound_head(
    step: Postprocessing, labels: tuple[str, ...], outputs: Outputs, inputs: Collection[str], channels_last: bool
) -> Head:
    """Make the head for these outputs. Its labels are `labels`, else a label file's, else the model's own files'."""
    head, by_name = HEADS[step.head](outputs), {each.name: each for each in outputs}
    if isinstance(head, Segmenter):
        head = replace(head, channels_last=channels_last)
    if isinstance(head, PaddleDetector):
        head = replace(head, takes_scale="scale_factor" in inputs)
    head = replace(head, **step.settings)
    if not head.outputs or not by_name.keys() >= set(head.outputs):
        raise UnknownStep("the outputs are not a detector's boxes, classes, scores and count")
    _check_shapes(head, [by_name[name].shape for name in head.outputs])
    listed = next((by_name[name].listed_labels for name in head.outputs if by_name[name].labels), [])
    return replace(head, labels=labels or tuple(listed) or step.labels)


def _check_shapes(head: Head, shapes: Sequence[Shape | None]) -> None:
    """Outputs that are in another order or form than a file says would give wrong boxes without any error."""
    first = shapes[0] or (None, None, None)
    if isinstance(head, Ssd):
        is_in_order = all(not shape or len(shape) == rank for shape, rank in zip(shapes, (3, 2, 2), strict=False))
        if not is_in_order:
            raise UnknownStep("the outputs are not in the order that the metadata gives")
    if isinstance(head, Yolo):
        _, rows, anchors = first
        # YOLOv5 and end-to-end heads have the anchors first, and then 5 + classes or 6 values for each.
        is_turned = rows and anchors and rows > anchors and (not head.classes or anchors in (6, 5 + head.classes))
        if rows is not None and (not head.fits(rows) or is_turned):
            raise UnknownStep(f"the output {list(first)} is not [batch, 4 + classes, anchors]")
    if isinstance(head, EndToEndYolo) and (first[2] or 6) < 6:
        raise UnknownStep(f"the output {list(first)} is not [batch, boxes, 6]")
