from opweave.graph.types import Array

def non_max_suppression(
    boxes: Array, scores: Array, iou_threshold: float, score_threshold: float, picked: Array, /
) -> int: ...
def resample_frame(
    channels: tuple[Array, ...],
    rows: Array,
    columns: Array,
    blend: bool,
    chroma_shifts: tuple[int, int],
    matrix: Array | None,
    table: Array,
    affine: Array | None,
    out: tuple[Array, ...],
    /,
) -> None: ...
def combine_rows(target: Array, ids: Array, updates: Array, combiner: int, /) -> int: ...
def count_ids(ids: Array, counts: Array, /) -> int: ...
def group_rows(ids: Array, source: Array, starts: Array, grouped: Array, /) -> int: ...
def number_keys(keys: Array, numbers: Array, distinct: Array, /) -> int: ...
