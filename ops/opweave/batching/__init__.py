"""Whether rows may share a run, and how they are joined and split.

The names below are what the server may use. The engine itself imports the modules.
"""

from opweave.batching.decision import Candidate, Decision, agree, decide, has_row_axis, is_fixed_at_one_row, obstacle
from opweave.batching.joining import has_companions
from opweave.batching.merging import Merger, Tensors
from opweave.batching.ragged import BatchInput, BatchOutput, RaggedMerger
from opweave.batching.trial_data import generate_inputs, is_mask

__all__ = [
    "BatchInput",
    "BatchOutput",
    "Candidate",
    "Decision",
    "Merger",
    "RaggedMerger",
    "Tensors",
    "agree",
    "decide",
    "generate_inputs",
    "has_companions",
    "has_row_axis",
    "is_fixed_at_one_row",
    "is_mask",
    "obstacle",
]
