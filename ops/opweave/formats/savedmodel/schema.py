"""The messages of a SavedModel and of its checkpoint."""

from typing import Any

from google.protobuf.message_factory import GetMessageClass

from opweave.descriptors import private_pool

_POOL = private_pool("opweave.formats.savedmodel", "saved_model.desc")


def _message(name: str) -> Any:
    return GetMessageClass(_POOL.FindMessageTypeByName(f"opweave.savedmodel.{name}"))


SavedModel, AssetFile = _message("SavedModel"), _message("AssetFile")
BundleHeader, BundleEntry = _message("BundleHeader"), _message("BundleEntry")
