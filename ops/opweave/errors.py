"""The errors that opweave raises."""

COMPILED_FOR_AN_NPU = (
    "is a binary that was compiled for one NPU (NBG). Export the network from Acuity as an ovxlib application, without "
    "--pack-nbg-unify, and load its vnn_NAME.c, with vnn_NAME.h and NAME.export.data beside it"
)


class Error(Exception):
    """Any failure of opweave."""


class ModelError(Error):
    """The model cannot be loaded."""


class UnknownTensorError(ModelError):
    """An output was asked for that the model does not have."""

    def __init__(self, name: str, hint: str = "") -> None:
        super().__init__(f"the model has no tensor '{name}'{hint}")
        self.name = name


class InputError(Error):
    """The inputs are wrong, or a node rejected their values."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
