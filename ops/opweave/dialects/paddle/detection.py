"""Suppression, proposals and pooling over regions."""

from functools import partial

import numpy as np

from opweave.dialects.paddle.schema import PACKED, Values, operator
from opweave.families.calls import call, typed
from opweave.graph.ir import Value
from opweave.kernels.detection import regions, selection
from opweave.kernels.extension import HAS_C

_BY_IMAGE = "s, t, s:t -> t"
_COUNTS = typed(np.int32, [None])
_INDICES = typed(np.int32, [None, 1])


@operator(gives="KeepBoxesIdxs", runs="c")
def nms(Boxes: Value, *, iou_threshold: float = 1) -> Values:
    return call(selection.in_order, [Boxes], typed(np.int64, [None]), runs="c" if HAS_C else "numpy", iou=iou_threshold)


def _register(name: str, placeholder: bool) -> None:
    @operator(name, gives="Out Index lod NmsRoisNum", runs="c")
    def multiclass_nms(
        BBoxes: Value,
        Scores: Value,
        RoisNum: Value | None = None,
        BBoxes_lod: Value | None = None,
        Scores_lod: Value | None = None,
        *,
        score_threshold: float,
        nms_top_k: int,
        keep_top_k: int,
        nms_threshold: float = 0.3,
        nms_eta: float = 1,
        background_label: int = 0,
        normalized: bool = True,
    ) -> Values:
        """Where the whole batch has no detection, the first version gives [[-1]], so its images are not apart."""
        return call(
            selection.select,
            [BBoxes, Scores, BBoxes_lod or Scores_lod if Scores.rank == 2 else None, RoisNum],
            *(typed(BBoxes.dtype, [None, None if placeholder else 6]), _INDICES, PACKED, _COUNTS),
            runs="c",
            mixes_rows=placeholder,
            suppress=partial(selection.greedy, iou=nms_threshold, inclusive=not normalized, eta=nms_eta),
            background=background_label,
            least=score_threshold,
            per_class=nms_top_k,
            per_image=keep_top_k,
            placeholder=placeholder,
        )


_register("multiclass_nms", placeholder=True)
_register("multiclass_nms2", placeholder=False)
_register("multiclass_nms3", placeholder=False)


@operator(gives="Out Index lod RoisNum", runs="numpy")
def matrix_nms(
    BBoxes: Value,
    Scores: Value,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2,
    background_label: int = 0,
    normalized: bool = True,
) -> Values:
    sigma = gaussian_sigma if use_gaussian else None
    return call(
        selection.select,
        [BBoxes, Scores, None, None],
        *(typed(BBoxes.dtype, [None, 6]), _INDICES, PACKED, _COUNTS),
        suppress=partial(selection.decayed, least=post_threshold, inclusive=not normalized, sigma=sigma),
        background=background_label,
        least=score_threshold,
        per_class=nms_top_k,
        per_image=keep_top_k,
        by_score=True,
    )


@operator(
    "generate_proposals", "generate_proposals_v2", gives="RpnRois RpnRoiProbs lod RpnRoisNum RpnRoisLod", runs="c"
)
def generate_proposals(
    Scores: Value,
    BboxDeltas: Value,
    Anchors: Value,
    Variances: Value,
    ImInfo: Value | None = None,
    ImShape: Value | None = None,
    *,
    pre_nms_topN: int = 6000,
    post_nms_topN: int = 1000,
    nms_thresh: float = 0.5,
    min_size: float = 0.1,
    eta: float = 1,
    pixel_offset: bool = True,
) -> Values:
    return call(
        selection.proposals,
        [Scores, BboxDeltas, ImInfo or ImShape, Anchors, Variances],
        *(typed(Scores.dtype, [None, 4]), typed(Scores.dtype, [None, 1]), PACKED, _COUNTS, typed(np.int64, [None])),
        runs="c",
        before=pre_nms_topN,
        after=post_nms_topN,
        iou=nms_thresh,
        least_side=min_size,
        eta=eta,
        inclusive=pixel_offset,
    )


@operator(gives="MultiFpnRois MultiLevelRoIsNum RestoreIndex", runs="numpy")
def distribute_fpn_proposals(
    FpnRois: Value,
    RoisNum: Value,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = True,
) -> Values:
    levels, base = range(min_level, max_level + 1), (refer_level, refer_scale)
    results = [*[typed(FpnRois.dtype, [None, 4])] * len(levels), *[_COUNTS] * len(levels), _INDICES]
    return call(selection.distribute, [FpnRois, None, RoisNum], *results, levels=levels, base=base, pixel=pixel_offset)


@operator(gives="Output", shares="Input", runs="numpy")
def box_clip(Input: Value, ImInfo: Value, Input_lod: Value) -> Values:
    return call(selection.clip_to_images, [Input, Input_lod, ImInfo], Input, rows="t, s:t, s -> t")


def _register_pooling(name: str) -> None:
    @operator(name, shares="ROIs", runs="numpy")
    def pool_regions(
        X: Value,
        ROIs: Value,
        ROIs_lod: Value | None = None,
        RoisNum: Value | None = None,
        RoisLod: Value | None = None,
        *,
        pooled_height: int = 1,
        pooled_width: int = 1,
        spatial_scale: float = 1,
        sampling_ratio: int = -1,
        aligned: bool = False,
    ) -> Values:
        # The image of each box says what its LoD does, so the proof of batching takes it for that.
        counted = [ROIs, ROIs_lod, RoisNum, RoisLod]
        rule = None if RoisNum or RoisLod else "t, s:t -> s:t"
        (images,) = call(selection.image_of_each, counted, typed(np.int64, [None]), rows=rule)
        size, boxes = (pooled_height, pooled_width), ROIs * spatial_scale
        inputs, result = (
            [X, boxes - 0.5 if aligned else boxes, images],
            typed(X.dtype, [None, (X.shape or ())[1], *size]),
        )
        if name == "roi_pool":
            return call(regions.roi_max_pool, inputs, result, size=size, rows=_BY_IMAGE)
        least_side = -np.inf if aligned else 1
        samples = [sampling_ratio] * 2
        return call(
            regions.roi_align, inputs, result, size=size, samples=samples, least_side=least_side, rows=_BY_IMAGE
        )


_register_pooling("roi_align")
_register_pooling("roi_pool")
