"""The dialect's name for each of SameDiff's aliases and legacy ops."""

from opweave.compiler.dataflow import Role

CUSTOM, LOGIC = 21, 119
ROLES: dict[int, Role] = {30: "switch", 60: "merge", 70: "condition", 80: "next", 90: "exit", 100: "enter"}
ALIASES = {
    **{f"tensorarray{verb}v3": f"{verb}_list" for verb in ("read", "write", "split", "size", "gather", "scatter")},
    "tensorarrayv3": "create_list",
    "mmul": "matmul",
    "stridedslice": "strided_slice",
    "bias_add": "biasadd",
    "pow": "Pow",
    "assert": "Assert",
    "linspace": "lin_space",
    "zeros_like": "zeros_as",
    "zeroslike": "zeros_as",
    "ones_like": "ones_as",
    "scatter_update": "scatter_upd",
}
_ARITHMETIC = {0: "add", 1: "subtract", 2: "multiply", 3: "divide", 4: "reversedivide", 5: "reversesubtract"}
_COMPARISONS = {0: "equals", 1: "greater", 2: "less", 4: "greater_equal", 5: "less_equal", 6: "not_equals"}
_COMPARISONS |= {7: "boolean_and", 8: "boolean_or"}
LEGACY: dict[int, dict[int, str]] = {
    0: {1: "sqrt", 3: "rsqrt"},
    1: {
        0: "abs",
        1: "sign",
        3: "neg",
        6: "cube",
        11: "reciprocal",
        12: "square",
        15: "identity",
        17: "ceil",
        18: "floor",
    },
    2: {7: "boolean_not"},
    3: {22: "cos", 23: "exp", 24: "log", 26: "sigmoid", 27: "sin", 28: "softplus", 29: "tanh", 33: "hardtanh"}
    | {34: "softsign", 36: "hardsigmoid", 42: "selu", 43: "swish", 45: "erf", 48: "rint", 49: "logsigmoid"}
    | {50: "erfc", 53: "gelu"},
    5: {0: "reduce_mean", 2: "reduce_norm1", 3: "reduce_norm2", 4: "reduce_norm_max", 7: "reduce_sqnorm"},
    6: {0: "reduce_sum", 1: "reduce_max", 2: "reduce_min", 3: "reduce_prod"},
    8: {0: "any", 1: "all"},
    9: {0: "argmax", 1: "argmin", 2: "argamax", 3: "argamin"},
    10: _ARITHMETIC
    | {6: "maximum", 7: "elu", 13: "minimum", 20: "floordiv", 21: "floormod", 22: "squaredsubtract", 31: "Pow"}
    | {35: "lrelu", 39: "relu", 40: "relu6"},
    11: _COMPARISONS,
    14: {0: "add", 2: "divide", 3: "multiply", 4: "Pow", 5: "reversesubtract", 6: "subtract", 7: "maximum"}
    | {8: "minimum", 11: "reversedivide", 18: "floordiv", 19: "floormod", 20: "squaredsubtract"},
    15: _COMPARISONS,
    20: {4: "lin_space"},
}
"""The names of legacy ops, by their opType and then their opNum."""
REDUCING_TYPES = (5, 6, 8, 9)
SCALAR_TYPES = (10, 11)
ACTIVATIONS = ("elu", "lrelu", "relu", "relu6")
"""The scalar ops whose operand is a setting, and not a second tensor."""
