"""What the TFLite and Circle schemas say: op numbers, tensor types, and the options that bear on an op's meaning."""

from dataclasses import dataclass
from typing import Any

from opweave.formats.flatbuffer import DamageError, Table

_BUILTINS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION
    LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH
    CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE
    EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR
    ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE
    RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND
    COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
    PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE
    HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE
    BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1
    UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR
    RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE
    STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE
    STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL
    STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER
    STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE
    STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
    STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE
    DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT
    STABLEHLO_CASE
"""
_CIRCLE_BUILTINS = "INSTANCE_NORM BCQ_FULLY_CONNECTED BCQ_GATHER GRU RMS_NORM ROPE RUN_MODEL ATTENTION"
OP_NAMES = dict(enumerate(_BUILTINS.split())) | {-2 - i: name for i, name in enumerate(_CIRCLE_BUILTINS.split())}

_TYPES = """
    float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource variant
    uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
"""
TYPE_NAMES = dict(enumerate(_TYPES.split())) | {-1: "uint4"}


@dataclass(frozen=True)
class Option:
    """One field of an op's options table. With `choices` it is an enum, and is read as the choice's name."""

    name: str
    code: str = "i"
    """A `struct` code, or `[` and one for a vector, or `s` for text."""
    default: Any = 0
    choices: tuple[str, ...] = ()

    def read(self, table: Table | None, field: int) -> Any:
        if self.code == "s":
            return table.text(field) if table else ""
        if self.code[0] == "[":
            return table.array(field, self.code[1]).tolist() if table else []
        value = table.number(field, self.code, self.default) if table else self.default
        if self.choices and value >= len(self.choices):
            raise DamageError(f"an op's {self.name} is {value}, which the format does not define")
        return self.choices[value] if self.choices else value


def _enum(name: str, choices: str) -> Option:
    return Option(name, "B", choices=tuple(choices.split()))


def _each(code: str, names: str, default: int = 0) -> list[Option]:
    return [Option(name, code, default) for name in names.split()]


_ACTIVATION = _enum("fused_activation_function", "NONE RELU RELU_N1_TO_1 RELU6 TANH SIGN_BIT")
_PADDING = _enum("padding", "SAME VALID")
_WINDOW = [_PADDING, *_each("i", "stride_w stride_h")]
_DILATIONS = _each("i", "dilation_w_factor dilation_h_factor", default=1)
_LSTM = [_ACTIVATION, *_each("f", "cell_clip proj_clip")]
_TIME_MAJOR, _MERGE = _each("?", "time_major merge_outputs")
_WEIGHTS_FORMAT = Option("weights_format", "B")

# Each list is in field order. None holds the place of a field that the tensors already tell.
_OPTIONS: dict[str, list[Option | None] | list[Option]] = {
    "ADD SUB MUL DIV L2_NORMALIZATION RNN": [_ACTIVATION],
    "CONV_2D": [*_WINDOW, _ACTIVATION, *_DILATIONS],
    "DEPTHWISE_CONV_2D": [*_WINDOW, Option("depth_multiplier"), _ACTIVATION, *_DILATIONS],
    "TRANSPOSE_CONV": [*_WINDOW, _ACTIVATION],
    "CONV_3D CONV_3D_TRANSPOSE": [
        _PADDING,
        *_each("i", "stride_d stride_w stride_h"),
        _ACTIVATION,
        Option("dilation_d_factor", default=1),
        *_DILATIONS,
    ],
    "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": [*_WINDOW, *_each("i", "filter_width filter_height"), _ACTIVATION],
    "FULLY_CONNECTED": [_ACTIVATION, _WEIGHTS_FORMAT, Option("keep_num_dims", "?")],
    "BATCH_MATMUL": _each("?", "adj_x adj_y"),
    "SOFTMAX": [Option("beta", "f")],
    "LEAKY_RELU": [Option("alpha", "f")],
    "GELU": [Option("approximate", "?")],
    "LOCAL_RESPONSE_NORMALIZATION": [Option("radius"), *_each("f", "bias alpha beta")],
    "FAKE_QUANT": [*_each("f", "min max"), Option("num_bits"), Option("narrow_range", "?")],
    "CONCATENATION": [Option("axis"), _ACTIVATION],
    "RESHAPE": [Option("new_shape", "[i")],
    "SQUEEZE": [Option("squeeze_dims", "[i")],
    "PACK UNPACK": [None, Option("axis")],
    "ONE_HOT": [Option("axis")],
    "GATHER": _each("i", "axis batch_dims"),
    "SPLIT SPLIT_V": [Option("num_splits")],
    "SPACE_TO_DEPTH DEPTH_TO_SPACE": [Option("block_size")],
    "STRIDED_SLICE": [
        *_each("i", "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask"),
        Option("offset", "?"),
    ],
    "MIRROR_PAD": [_enum("mode", "REFLECT SYMMETRIC")],
    "REVERSE_SEQUENCE": _each("i", "seq_dim batch_dim"),
    "RESIZE_BILINEAR": [None, None, *_each("?", "align_corners half_pixel_centers")],
    "RESIZE_NEAREST_NEIGHBOR": _each("?", "align_corners half_pixel_centers"),
    "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL": [Option("keep_dims", "?")],
    "REDUCE_WINDOW": [_enum("reduce_function", "UNSUPPORTED ADD MUL MINIMUM MAXIMUM ALL ANY")],
    "CUMSUM": _each("?", "exclusive reverse"),
    "BUCKETIZE": [Option("boundaries", "[f")],
    "EMBEDDING_LOOKUP_SPARSE": [_enum("combiner", "SUM MEAN SQRTN")],
    "LSH_PROJECTION": [_enum("type", "UNKNOWN SPARSE DENSE")],
    "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL": _each("q", "seed seed2"),
    "SVDF": [Option("rank"), _ACTIVATION],
    "UNIDIRECTIONAL_SEQUENCE_RNN": [_TIME_MAJOR, _ACTIVATION],
    "BIDIRECTIONAL_SEQUENCE_RNN": [_TIME_MAJOR, _ACTIVATION, _MERGE],
    "LSTM": [*_LSTM, _enum("kernel_type", "FULL BASIC")],
    "UNIDIRECTIONAL_SEQUENCE_LSTM": [*_LSTM, _TIME_MAJOR],
    "BIDIRECTIONAL_SEQUENCE_LSTM": [*_LSTM, _MERGE, Option("time_major", "?", default=True)],
    "IF": _each("i", "then_subgraph_index else_subgraph_index"),
    "WHILE": _each("i", "cond_subgraph_index body_subgraph_index"),
    "STABLEHLO_COMPOSITE": [None, Option("decomposition_subgraph_index")],
    "CALL_ONCE": [Option("init_subgraph_index")],
    "VAR_HANDLE": _each("s", "container shared_name"),
    "HASHTABLE": [Option("table_id")],
    "INSTANCE_NORM": [Option("epsilon", "f"), _ACTIVATION],
    "GRU": [_ACTIVATION, Option("return_sequences", "?"), _TIME_MAJOR],
    "RMS_NORM": [Option("epsilon", "f")],
    "ROPE": [_enum("mode", "GPT_NEOX GPT_J")],
}
OPTIONS = {name: options for names, options in _OPTIONS.items() for name in names.split()}


def op_name(code: Table) -> str:
    """The name of an OperatorCode: a builtin's, or the custom op's own."""
    old, new = code.number(0, "b"), code.number(3, "i")
    # Old files fill only the one-byte field, and Circle's own ops count down from zero.
    number = min(old, new) if min(old, new) < 0 else max(old, new)
    name = OP_NAMES.get(number, f"BUILTIN_{number}")
    return code.text(1) or name if name == "CUSTOM" else name


def builtin_options(name: str, operator: Table) -> dict[str, Any]:
    table = operator.table(4) or operator.table(12)
    return {option.name: option.read(table, field) for field, option in enumerate(OPTIONS.get(name, ())) if option}
