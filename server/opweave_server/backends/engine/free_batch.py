"""Which models that were exported for one row are tried with their first axis free."""

from opweave.batching import joining
from opweave.batching.decision import Candidate
from opweave_server.config.spec import ModelSpec
from opweave_server.config.tensors import has_batch_axis


def is_candidate(config: ModelSpec, candidate: Candidate, asked: bool) -> bool:
    """Whether every input is fixed at one row, and the config leaves room for more."""
    shapes, specs = [spec.shape or () for spec in candidate.inputs], [*candidate.inputs, *candidate.outputs]
    if config.sequences or has_batch_axis(config, specs) is False or joining.has_companions(specs):
        return False
    # A lone number is more often a setting than a row.
    one_row = all(shape[:1] == (1,) for shape in shapes) and (any if asked else all)(len(s) > 1 for s in shapes)
    one_answer = all(spec.shape is None or spec.shape[:1] in ((1,), (None,)) for spec in candidate.outputs)
    return bool(shapes) and one_row and one_answer and all(spec.dtype is not None for spec in specs)
