from opweave.graph.types import Array

def non_max_suppression(
    boxes: Array, scores: Array, iou_threshold: float, score_threshold: float, picked: Array, /
) -> int: ...
