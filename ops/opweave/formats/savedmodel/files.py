"""Opens a SavedModel's main file, and lists the other files of its folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from opweave.errors import ModelError, quoted
from opweave.formats.folders import is_plain_relative
from opweave.formats.graphdef.schema import parse_binary, parse_text
from opweave.formats.savedmodel import schema
from opweave.formats.savedmodel.checkpoint import INDEX, Checkpoint


def serving_meta_graph(file: Path) -> Any:
    """The meta graph tagged `serve` that has the fewest other tags, since those name a GPU or a TPU."""
    if file.suffix == ".cpb":
        raise ModelError(f"{file} is a SavedModel in chunks. Save it again without `experimental_image_format`")
    is_text = file.suffix == ".pbtxt"
    message = parse_text(file, schema.SavedModel) if is_text else parse_binary(file, schema.SavedModel, "a SavedModel")
    if not message.meta_graphs:
        raise ModelError("it has no graph, so it is not a SavedModel")
    if serving := [each for each in message.meta_graphs if "serve" in each.meta_info_def.tags]:
        return min(serving, key=lambda each: len(each.meta_info_def.tags))
    tags = quoted([",".join(each.meta_info_def.tags) for each in message.meta_graphs])
    raise ModelError(f"it has no graph with the tag 'serve', only {tags}; export it for serving")


def asset_files(meta_graph: Any) -> dict[str, str]:
    """Each asset's path in the model's folder, by the tensor that stands for it."""
    listed = meta_graph.collection_def["saved_model_assets"].any_list.value
    try:
        assets = meta_graph.asset_file_def or [schema.AssetFile.FromString(item.value) for item in listed]
    except DecodeError as error:
        raise ModelError("its list of assets is damaged") from error
    for asset in assets:
        if not is_plain_relative(asset.filename):
            raise ModelError(f"its asset '{asset.filename}' is outside the model's folder")
    return {asset.tensor_info.name: f"assets/{asset.filename}" for asset in assets}


def companions(file: Path) -> Iterator[str]:
    yield INDEX
    if (file.parent / INDEX).is_file():
        yield from Checkpoint(file).shards()
    yield from asset_files(serving_meta_graph(file)).values()
