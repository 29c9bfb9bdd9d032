"""What each op does to axes. Importing this package fills `effects.RULES`. An op that is in no module has no rule."""

from opweave.analysis.rules import classical, indexing, kernels, layers, movement, pointwise, sequences

__all__ = ["classical", "indexing", "kernels", "layers", "movement", "pointwise", "sequences"]
