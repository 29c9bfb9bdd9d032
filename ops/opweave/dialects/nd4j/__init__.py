"""libnd4j's ops. Their attributes are the lists `iargs`, `targs`, `bargs` and `dargs`, and an input overrides them."""

from opweave.dialects.nd4j import detection

__all__ = ["detection"]
