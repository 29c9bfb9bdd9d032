"""Finds the file that describes a model's pictures, and has its library's reader read it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from opweave import ModelError, TensorSpec
from opweave.errors import one_line
from opweave.formats import identify
from opweave_server.config.own_files import OwnFiles
from opweave_server.config.pictures import paddle, tflite, timm, transformers, ultralytics
from opweave_server.config.pictures.description import Description, Postprocessing, Preprocessing
from opweave_server.config.pictures.layout import Layout
from opweave_server.config.source import read_text
from opweave_server.protocol.signature import TensorInfo

Step = TypeVar("Step")

CONFIG, PREPROCESSOR, PROCESSOR = "config.json", "preprocessor_config.json", "processor_config.json"
PICTURE_FILES = (CONFIG, PREPROCESSOR, PROCESSOR, paddle.DETECTION_FILE, paddle.PADDLEX_FILE)
# What a reader raises when a field is missing, or holds the wrong kind of value.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, OSError, ModelError)


def describe(own: OwnFiles, spec: TensorSpec, layout: Layout, outputs: Sequence[TensorInfo]) -> Description:
    """What the model file says of itself, or else what its own files say.

    A file that cannot be used never stops a model from loading, since its tensors can still be served.
    """
    embedded = _attempt(f"the metadata of {own.model.name}", lambda: _embedded(own.model, own.signature, spec, layout))
    if isinstance(embedded, Description):
        return embedded
    beside = _beside(own, layout, outputs)
    return Description("", embedded, beside.after or embedded) if embedded and not beside.before else beside


def _attempt(source: str, read: Callable[[], Step]) -> Step | str:
    try:
        return read()
    except _MALFORMED as error:
        return f"in {source}, " + (f"the field {error} is missing" if isinstance(error, KeyError) else one_line(error))


def _described(source: str, before: Callable[[], Preprocessing], after: Callable[[], Postprocessing]) -> Description:
    return Description(source, _attempt(source, before), _attempt(source, after))


def _embedded(model: Path, signature: str, spec: TensorSpec, layout: Layout) -> Description | None:
    file_format = identify(model)
    embedded, is_tflite = file_format.read_metadata(model, signature), file_format.name in ("tflite", "circle", "task")
    metadata: dict[str, Any] = dict(embedded.properties)
    # Older exports hold a Python literal in the first file of the zip.
    if (content := embedded.attachment("metadata.json")) and content.lstrip().startswith(b"{"):
        metadata = ultralytics.parsed(content.decode())
    if ultralytics.is_ultralytics(metadata):
        return _described(
            "Ultralytics' metadata",
            lambda: ultralytics.preprocessing(metadata, layout.size),
            lambda: ultralytics.postprocessing(metadata, is_tflite, layout.channels_last),
        )
    if image := next((each for each in embedded.inputs() if each.tensor == spec.name), None):
        described = embedded.outputs()
        if image.is_image or image.mean:
            return _described(
                "TFLite metadata",
                lambda: tflite.preprocessing(image, spec, layout.size),
                lambda: tflite.postprocessing(described),
            )
    return None


def _beside(own: OwnFiles, layout: Layout, outputs: Sequence[TensorInfo]) -> Description:
    documents: dict[str, dict[str, Any]] = {}
    for name in PICTURE_FILES:
        if isinstance(document := _attempt(name, partial(_document, own, name)), str):
            return Description(name, document, document)
        if document:
            documents[name] = document
    config = documents.get(CONFIG, {})
    if timm.is_timm(config):
        width = next(((each.shape or (None,))[-1] for each in outputs), None)
        return _described(
            CONFIG, lambda: timm.preprocessing(config, layout.size), lambda: timm.postprocessing(config, width)
        )
    if name := next((name for name in (paddle.DETECTION_FILE, paddle.PADDLEX_FILE) if name in documents), ""):
        return _described(
            name, lambda: paddle.preprocessing(documents[name], name), lambda: paddle.postprocessing(documents[name])
        )
    nested = documents.get(PROCESSOR, {}).get("image_processor")
    source, processor = (PROCESSOR, nested) if nested else (PREPROCESSOR, documents.get(PREPROCESSOR))
    names = [output.name for output in outputs]
    after = _attempt(CONFIG, lambda: transformers.postprocessing(config, names)) if config or processor else None
    if processor is None:
        return Description(after=after)
    return Description(source, _attempt(source, lambda: transformers.preprocessing(processor, config)), after)


def _document(own: OwnFiles, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    if name.endswith(".json") or not (file := own.find(name)):
        return own.json(name)
    # Imported only now, because few models need it.
    import yaml

    try:
        document = yaml.safe_load(read_text(file))
    except yaml.YAMLError as error:
        raise ValueError(one_line(error)) from None
    if not isinstance(document, dict):
        raise ValueError("the top level is not a map")
    return document
