"""Finds the nodes that TensorFlow would run for some tensors, and refuses those that are more than arithmetic."""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from opweave.errors import ModelError
from opweave.formats.graphdef.schema import functions_of, tensor_name
from opweave.graph.ir import node_label

_NEVER = {
    r"(Eager)?PyFunc(Stateless)?": "runs Python. Write it with TensorFlow's ops, or serve the model as a Python model",
    r"WriteFile|Save(V2|Slices)?|MergeV2Checkpoints|Write\w*Summary|CreateSummary\w*Writer|DatasetToTFRecord"
    r"|SaveDataset\w*|DebugIdentity\w*": "writes files, which a served model may not",
    r"XlaCallModule": "holds a program compiled by JAX or XLA."
    " Export the model with Keras's TensorFlow backend, or as ONNX",
}
_NOT_WHILE_SERVING = {
    r"MatchingFiles|ImmutableConst|Restore(V2|Slice)?": "reads files, which a request may not",
    r"Assign(Add|Sub)?(VariableOp)?|(Resource)?Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)|(Resource)?(Sparse)?Apply\w+"
    r"|(Resource)?(StridedSliceAssign|CountUpTo)|RngReadAndSkip|RngSkip": "writes to a variable,"
    " and requests share no state. Pick another signature, or make the state an input and an output."
    " A random layer of Keras 3 keeps such state unless it is called with `training=False`",
    r"LookupTable(Insert|Import|Remove)(V2)?|InitializeTable\w*": "writes to a table, and requests share no state",
}


def node_of(name: str) -> str:
    """The node in the name of a tensor or of a control dependency."""
    return name.removeprefix("^").partition(":")[0]


def needed_nodes(nodes: Mapping[str, Any], wanted: Iterable[str], fed: Container[str]) -> list[Any]:
    """The nodes that the wanted tensors or nodes depend on, each after its inputs, unless these form a loop."""
    ordered, seen, stack = [], set(), [(name, False) for name in wanted][::-1]
    while stack:
        name, has_inputs = stack.pop()
        maker = node_of(name)
        if has_inputs:
            ordered.append(nodes[maker])
        elif maker in nodes and maker not in seen and tensor_name(name.removeprefix("^")) not in fed:
            seen.add(maker)
            stack += [(name, True), *((other, False) for other in nodes[maker].input[::-1])]
    return ordered


def refuse_effects(protos: Iterable[Any], function: Callable[[str], Any], serving: bool) -> None:
    """Look through these nodes and every function that they call. The ops of loading may read files and set state."""
    rules = _NEVER | _NOT_WHILE_SERVING if serving else _NEVER
    stack, ops, functions = list(protos), set[str](), set[str]()
    while stack:
        proto = stack.pop()
        for pattern, reason in () if proto.op in ops else rules.items():
            if re.fullmatch(pattern, proto.op):
                raise ModelError(f"{node_label('tf', proto.op, proto.name)} {reason}")
        ops.add(proto.op)
        for name in set(functions_of(proto).values()) - functions:
            functions.add(name)
            stack += function(name).node_def
