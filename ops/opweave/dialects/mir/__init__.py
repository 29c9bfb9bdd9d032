"""MIR, the graph of the `nnc` compiler in Samsung ONE."""

from opweave.dialects.mir import elementwise, layers, shapes, tensors

__all__ = ["elementwise", "layers", "shapes", "tensors"]
