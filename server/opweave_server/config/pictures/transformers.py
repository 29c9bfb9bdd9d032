"""Reads the `preprocessor_config.json` and `config.json` of transformers."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from opweave_server.config.pictures.description import (
    IMAGENET_DEVIATION,
    IMAGENET_MEAN,
    Postprocessing,
    Preprocessing,
    UnknownStep,
    labels_of,
    number,
    numbers,
    side,
    size_of,
)
from opweave_server.protocol.errors import shown
from opweave_server.tasks.pictures.geometry import Canvas, Geometry, KeepRatio, ShortSide, Stretch
from opweave_server.tasks.pictures.inputs import Normalization
from opweave_server.tasks.pictures.resampling import PILLOW_FILTERS
from opweave_server.tasks.scores import default_activation

Fields = Mapping[str, Any]

_BASE = {
    "do_resize": True,
    "size": 224,
    "default_to_square": True,
    "resample": 2,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_pad": False,
}
_BICUBIC = {"resample": 3}
_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_DEVIATION}
_CROPPED = {"default_to_square": False, "do_center_crop": True}
_CLIP = {
    **_BICUBIC,
    **_CROPPED,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_DETR = {**_IMAGENET, "size": 800, "max_size": 1333, "default_to_square": False, "do_pad": True}
CLASS_DEFAULTS: Mapping[str, Fields] = {
    "ViT": {},
    "DeiT": {**_BICUBIC, "size": 256, "do_center_crop": True},
    "Beit": _BICUBIC,
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ChineseCLIP": _CLIP,
    "Siglip": {**_BICUBIC, "size": [224, 224], "default_to_square": False},
    "DINOv3ViT": _IMAGENET,
    "ConvNext": {**_BICUBIC, "size": 384, "default_to_square": False, "crop_pct": 224 / 256},
    "Levit": {**_BICUBIC, **_CROPPED, **_IMAGENET},
    "PoolFormer": {**_BICUBIC, **_CROPPED, **_IMAGENET, "crop_pct": 0.9},
    "EfficientNet": {**_BICUBIC, "size": 346, "crop_size": 289, "include_top": True},
    "MobileNetV1": {**_CROPPED, "size": 256},
    "MobileNetV2": {**_CROPPED, "size": 256},
    "MobileViT": {**_BICUBIC, **_CROPPED, "crop_size": 256, "do_flip_channel_order": True},
    "Segformer": {**_IMAGENET, "size": 512},
    "Detr": _DETR,
    "ConditionalDetr": _DETR,
    "DeformableDetr": _DETR,
    "Yolos": _DETR,
    "RTDetr": {**_IMAGENET, "size": [640, 640], "default_to_square": False, "do_normalize": False},
}
"""What each image processor assumes for a field that its file leaves out, by the start of the class's name."""

_CONVNEXT_STRETCHES_FROM = 384
_YOLOS_MULTIPLE = 16
_DETECTORS: Mapping[str, tuple[str, Fields]] = {
    **dict.fromkeys(("Detr", "Yolos", "TableTransformer"), ("detr", {})),
    **dict.fromkeys(("ConditionalDetr", "DeformableDetr", "DabDetr"), ("rt_detr", {"most_boxes": 100})),
    **dict.fromkeys(("RTDetr", "RTDetrV2", "DFine"), ("rt_detr", {})),
}
_FEATURES = {"image_embeds", "pooler_output", "last_hidden_state"}
# The `pooler_output` of these is their first token, so an export without it loses nothing.
_POOLED_BY_FIRST_TOKEN = ("dinov2", "dinov2_with_registers", "dinov3_vit")


def preprocessing(file: Fields, model_config: Fields) -> Preprocessing:
    name = file.get("image_processor_type") or file.get("feature_extractor_type")
    family = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name) if name else None
    if family is None:
        family = {key.lower(): key for key in CLASS_DEFAULTS}.get(model_config.get("model_type", "").replace("_", ""))
    if family is None or family not in CLASS_DEFAULTS:
        raise UnknownStep(f"opweave does not know the image processor {shown(name)}")
    fields = {**_BASE, **CLASS_DEFAULTS[family], **{key: value for key, value in file.items() if value is not None}}
    if type(resample := fields["resample"]) is not int or not 0 <= resample < len(PILLOW_FILTERS):
        raise UnknownStep(f"resample is {shown(resample)}, which is not one of Pillow's filters")
    resize, canvas = _resize(family, fields) if fields["do_resize"] else (None, None)
    if fields["do_center_crop"] and family != "ConvNext":
        canvas = Canvas(_height_and_width(fields["crop_size"]))
    if fields["do_pad"] and fields.get("pad_size"):
        if canvas:
            raise UnknownStep("opweave does not both crop and pad")
        canvas = Canvas(_height_and_width(fields["pad_size"]), centred=False, fill=None)
    channels = "bgr" if family == "MobileViT" and fields["do_flip_channel_order"] else None
    return Preprocessing(Geometry(resize, PILLOW_FILTERS[resample], canvas), _normalization(family, fields), channels)


def _height_and_width(size: Any) -> tuple[int, int]:
    return size_of([size["height"], size["width"]] if isinstance(size, dict) else size)


def _resize(family: str, fields: Fields) -> tuple[Stretch | ShortSide | KeepRatio, Canvas | None]:
    size = fields["size"]
    if not isinstance(size, dict | list) and not fields["default_to_square"]:
        size = {"shortest_edge": size, "longest_edge": fields.get("max_size")}
    given = {key: side(value) for key, value in size.items() if value is not None} if isinstance(size, dict) else {}
    if "max_height" in given:
        return KeepRatio((given["max_width"], given["max_height"]), rounding=int), None
    if "shortest_edge" not in given:
        width, height = _height_and_width(size)
        if family != "PoolFormer":
            return Stretch((width, height)), None
        width, height = (side(int(each / number(fields["crop_pct"]))) for each in (width, height))
        return ShortSide(width) if width == height else Stretch((width, height)), None
    short = given["shortest_edge"]
    if family == "ConvNext" and short >= _CONVNEXT_STRETCHES_FROM:
        return Stretch((short, short)), None
    if family in ("ConvNext", "PoolFormer"):
        enlarged = ShortSide(side(int(short / number(fields["crop_pct"]))))
        return enlarged, Canvas((short, short)) if family == "ConvNext" else None
    if family == "Levit":
        return ShortSide(int(256 / 224 * short)), None
    longest = given.get("longest_edge")
    return ShortSide(short, longest, _YOLOS_MULTIPLE if family == "Yolos" and longest else 1), None


def _normalization(family: str, fields: Fields) -> Normalization:
    rescale = number(fields["rescale_factor"]) if fields["do_rescale"] else 1
    # MobileViT's processor never normalises, whatever its file says.
    normalizes = fields["do_normalize"] and family != "MobileViT"
    mean, deviation = (numbers(fields["image_mean"]), numbers(fields["image_std"])) if normalizes else ((0,), (1,))
    if family == "EfficientNet":
        if fields["do_rescale"] and fields.get("rescale_offset"):
            mean = tuple(each + 1 for each in mean)
        if fields["include_top"]:
            # The original implementation divides by the deviation a second time.
            deviation = tuple(each ** (1 + bool(normalizes)) for each in numbers(fields["image_std"]))
    return Normalization.of(mean, deviation, rescale)


def postprocessing(config: Fields, outputs: Collection[str]) -> Postprocessing:
    architecture = str((config.get("architectures") or [""])[0])
    family, _, task = architecture.rpartition("For")
    labels = labels_of(config.get("id2label") or {})
    if set(outputs) <= _FEATURES:
        by_first_token = set(outputs) == {"last_hidden_state"} and config.get("model_type") in _POOLED_BY_FIRST_TOKEN
        return Postprocessing("cls_embedding" if by_first_token else "embedding")
    if task.startswith("ImageClassification"):
        activation = default_activation(config, len(labels))
        return Postprocessing("scores" if activation == "none" else activation, labels)
    if task == "SemanticSegmentation":
        return Postprocessing("segmentation", labels, {"channels_last": False})
    head, settings = _DETECTORS.get(family, ("", {})) if task == "ObjectDetection" else ("", {})
    if head == "rt_detr" and config.get("use_focal_loss") is False:
        head, settings = "detr", {}
    return Postprocessing(head, labels, settings)
