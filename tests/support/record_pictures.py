"""Records the tensors that transformers and timm make of two pictures, for each way of describing the steps.

    python -m tests.support.record_pictures

It needs torchvision, transformers and timm, which the project itself does not install.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

RECORD = Path(__file__).parents[1] / "cases/pictures/steps.npz"
_SMALL = {"size": 20, "crop_size": 17}
_FAMILIES = ["ViT", "DeiT", "Beit", "Bit", "CLIP", "ChineseCLIP", "Levit", "PoolFormer", "EfficientNet"]
_FAMILIES += ["MobileNetV1", "MobileNetV2", "MobileViT", "Segformer", "ConvNext", "DINOv3ViT"]
_SQUARE = {"size": {"height": 20, "width": 24}}
_EDGES = {"size": {"shortest_edge": 34, "longest_edge": 45}}
PROCESSORS = [
    *((family, _SMALL) for family in _FAMILIES),
    *((family, _SQUARE) for family in ("ViT", "Siglip", "RTDetr")),
    *((family, _EDGES) for family in ("Detr", "ConditionalDetr", "DeformableDetr", "Yolos")),
    ("Detr", {"size": 20, "max_size": 25}),
    ("ConvNext", {"size": {"shortest_edge": 20}, "crop_pct": 0.7}),
    ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": {"height": 21, "width": 19}}),
    ("ViT", {**_SQUARE, "resample": 0, "do_normalize": False}),
    ("ViT", {**_SQUARE, "do_rescale": False, "image_mean": [1, 2, 3], "image_std": [50, 60, 70]}),
    ("EfficientNet", {**_SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False}),
    ("RTDetr", {"size": {"max_height": 20, "max_width": 24}, "do_pad": True, "pad_size": {"height": 20, "width": 24}}),
]
TIMM = [
    {"input_size": [3, *size], "interpolation": "bicubic", "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    | {"crop_pct": share, "crop_mode": mode}
    for mode in ("center", "squash", "border")
    for size, share in (((20, 20), 0.875), ((18, 24), 0.95))
]
FILES = [
    ("preprocessor_config.json", {"image_processor_type": f"{name}ImageProcessor", **rest}) for name, rest in PROCESSORS
]
FILES += [("config.json", {"architecture": "resnet18", "pretrained_cfg": each}) for each in TIMM]


def pictures():
    """A wide one and a tall one, each with detail that a resize without antialiasing would show."""
    for height, width in (61, 97), (83, 50):
        y, x, channel = np.mgrid[:height, :width, :3]
        yield Image.fromarray(np.uint8(127 + 80 * np.sin(x / (3 + channel) + y / 5) + 40 * ((x * 7 + y * 3) % 5 > 2)))


def _transform(name, content):
    import timm
    import transformers

    if name == "config.json":
        return timm.data.create_transform(**content["pretrained_cfg"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(json.dumps(content))
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return lambda picture: processor(picture, return_tensors="np")["pixel_values"][0]


if __name__ == "__main__":
    tensors = {
        f"{index}_{place}": np.asarray(transform(picture), np.float16)
        for index, transform in enumerate(_transform(*file) for file in FILES)
        for place, picture in enumerate(pictures())
    }
    np.savez_compressed(RECORD, **tensors)
