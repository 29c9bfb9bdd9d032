"""The errors that opweave raises."""


class Error(Exception):
    """Any failure of opweave."""


class ModelError(Error):
    """The model cannot be loaded."""


class InputError(Error):
    """The inputs are wrong, or a node rejected their values."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
