"""The outputs of TensorFlow's ops. A file does not list them, and a function's nodes refer to them by name."""

from collections.abc import Mapping
from typing import Any

_SPARSE = "output_indices output_values output_shape"
_SPARSE_FEATURES = "sparse_indices*{0} sparse_values*{0} sparse_shapes*{0} dense_values*Tdense"
# `name*attribute` is a list of tensors: as many as the attribute says, or has entries. Any other op has one output.
_BY_OPS = {
    "Assert NoOp PrintV2 TensorArrayCloseV3 AssignVariableOp": "",
    "InitializeTable InitializeTableV2 InitializeTableFromTextFile InitializeTableFromTextFileV2": "",
    "LookupTableImport LookupTableImportV2 LookupTableInsert LookupTableInsertV2": "",
    "BatchFunction": "out_tensors*Tout",
    "BlockLSTM BlockLSTMV2 LSTMBlockCell": "i cs f o ci co h",
    "Case StatelessCase If StatelessIf PartitionedCall StatefulPartitionedCall": "output*Tout",
    "CombinedNonMaxSuppression": "nmsed_boxes nmsed_scores nmsed_classes valid_detections",
    "CTCGreedyDecoder": "decoded_indices decoded_values decoded_shape log_probability",
    "DecodeCSV": "output*OUT_TYPE",
    "DecodeWav": "audio sample_rate",
    "DynamicPartition": "outputs*num_partitions",
    "IdentityN While StatelessWhile": "output*T",
    "ListDiff": "out idx",
    "LogMatrixDeterminant": "sign log_abs_determinant",
    "LookupTableExportV2": "keys values",
    "Lu": "lu p",
    "NonMaxSuppressionV4": "selected_indices valid_outputs",
    "NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
    "ParseExample": _SPARSE_FEATURES.format("sparse_types"),
    "ParseExampleV2": _SPARSE_FEATURES.format("sparse_types")
    + " ragged_values*ragged_value_types ragged_row_splits*ragged_value_types",
    "ParseSingleExample": _SPARSE_FEATURES.format("sparse_types"),
    "Qr": "q r",
    "QuantizeV2": "output output_min output_max",
    "RaggedCross": "output_values output_row_splits",
    "RaggedGather": "output_nested_splits*OUTPUT_RAGGED_RANK output_dense_values",
    "RaggedRange": "rt_nested_splits rt_dense_values",
    "RaggedTensorToSparse": "sparse_indices sparse_values sparse_dense_shape",
    "RestoreV2": "tensors*dtypes",
    "ShapeN": "output*N",
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits": "loss backprop",
    "SparseConcat SparseCross SparseCrossHashed SparseCrossV2 SparseSlice": _SPARSE,
    "SparseFillEmptyRows": "output_indices output_values empty_row_indicator reverse_index_map",
    "SparseReorder": "output_indices output_values",
    "SparseReshape": "output_indices output_shape",
    "Split SplitV": "output*num_split",
    "StringNGrams": "ngrams ngrams_splits",
    "StringSplit StringSplitV2": "indices values shape",
    "Switch RefSwitch": "output_false output_true",
    "TensorArrayConcatV3": "value lengths",
    "TensorArrayV3": "handle flow",
    "TensorListConcatV2": "tensor lengths",
    "TensorListPopBack": "output_handle tensor",
    "TopK TopKV2": "values indices",
    "UnicodeDecode": "row_splits char_values",
    "UnicodeDecodeWithOffsets": "row_splits char_values char_to_byte_starts",
    "Unique": "y idx",
    "UniqueWithCounts": "y idx count",
    "Unpack": "output*num",
}
_OUTPUTS = {name: outputs.split() for names, outputs in _BY_OPS.items() for name in names.split()}

OPTIONAL_OUTPUTS = {
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), ("y", "batch_mean", "batch_variance")),
    "Merge": ("output", "value_index"),
}
"""Ops whose outputs after the first exist here only if something reads them."""


def _counts(op: str, attributes: Mapping[str, Any]) -> dict[str, int]:
    counts = {}
    for output in _OUTPUTS.get(op) or OPTIONAL_OUTPUTS.get(op, ()):
        name, _, attribute = output.partition("*")
        count = attributes.get(attribute, ()) if attribute else 1
        counts[name] = count if isinstance(count, int) else len(count)
        if counts[name] < 0:
            raise ValueError(f"it has {count} outputs")
    return counts


def output_count(op: str, attributes: Mapping[str, Any]) -> int:
    return sum(_counts(op, attributes).values()) if op in _OUTPUTS else 1


def output_index(op: str, attributes: Mapping[str, Any], path: list[str]) -> int | None:
    """The output that the parts after a node's name stand for: nothing, `1`, or in a function `output_name:1`."""
    if path and not path[-1].isdecimal():
        return None
    index, counts = int(path[-1][:9]) if path else 0, _counts(op, attributes)
    if len(path) != 2 or not counts:
        return index
    if path[0] not in counts:
        return None
    return index + sum(list(counts.values())[: list(counts).index(path[0])])
