"""The messages of a SavedModel and of its checkpoint."""

from opweave.descriptors import message_classes

_message = message_classes("opweave.formats.savedmodel", "saved_model.desc", "opweave.savedmodel")
SavedModel, AssetFile = _message("SavedModel"), _message("AssetFile")
BundleHeader, BundleEntry = _message("BundleHeader"), _message("BundleEntry")
