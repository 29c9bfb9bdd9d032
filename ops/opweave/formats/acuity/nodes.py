"""From ovxlib's node structs to Nodes."""

from collections.abc import Iterator, Sequence
from typing import Any

from opweave.errors import COMPILED_FOR_AN_NPU
from opweave.formats.acuity.expressions import MOST_UNSET_ENTRIES, Fields
from opweave.formats.acuity.tokens import Token
from opweave.graph.ir import Node, Value

# Lists whose length is in a field with another name than the usual `LIST_num`.
_COUNTED = {
    "dim_num": ("size", "perm", "shape", "front_size", "back_size", "start", "length"),
    "repeat_len": ("repeat_host",),
    "mean_value_size": ("mean_value",),
}
# Workspaces, and hints on the precision of a layer's inner tensors.
_NO_MEANING = ("local", "lcl_data", "reserve", "nothing", "placeholder", "internal_dtype", "internal_dtype_aux")


def node_of(fields: Fields, version: Sequence[int]) -> Node:
    token: Token = fields["token"]
    name = str(fields["op"]).removeprefix("VSI_NN_OP_")
    if name == "NBG":
        raise token.error(f"the network {COMPILED_FOR_AN_NPU}")
    attributes: dict[str, Any] = {"graph_version": list(version)} if version else {}
    try:
        for struct in (*fields["nn_param"].values(), fields["vx_param"]):
            if name == "SLICE" and "dims" in struct:
                struct["dim_num"] = struct.pop("dims")
            attributes.update(_flattened(struct))
        inputs, outputs = (tensors_of(fields[side]) for side in ("input", "output"))
    except (ValueError, TypeError) as error:
        raise token.error(str(error)) from error
    for port, value in enumerate(outputs):
        if value:
            value.name = f"uid_{fields['uid']}_out_{port}"
    return Node("ovx", name, inputs, outputs, attributes, label=f"ovx.{name} ({token.where})")


def tensors_of(side: Fields) -> list[Value | None]:
    listed = _listed(side["tensors"], None)
    if not all(isinstance(each, Value) or each in (None, "VSI_NN_TENSOR_ID_NA") for each in listed):
        raise ValueError("something other than a tensor is connected")
    return [each if isinstance(each, Value) else None for each in listed]


def _listed(entries: Fields, filler: Any) -> list[Any]:
    if (length := max(entries, default=-1) + 1) > len(entries) + MOST_UNSET_ENTRIES:
        raise ValueError(f"an index leaves more than the limit of {MOST_UNSET_ENTRIES} entries unset")
    return [entries.get(index, filler) for index in range(length)]


def _flattened(struct: Fields, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested fields get dotted names, and each list has the length of its count."""
    counted = _COUNTED | {
        f"{name}_num": (name,) for name in ("axis", "slices", "dimensions", "ratio", "scale", *struct)
    }
    lengths = {name: struct[count] for count, names in counted.items() if count in struct for name in names}
    for name, value in struct.items():
        if name in counted or name in _NO_MEANING:
            continue
        if isinstance(value, Fields) and any(isinstance(key, str) for key in value):
            yield from _flattened(value, f"{prefix}{name}.")
        elif isinstance(value, Fields | list):
            items = _listed(value, 0) if isinstance(value, Fields) else value
            yield prefix + name, list(map(_signed, items[: lengths.get(name)]))
        elif value != 0 or lengths.get(name) != 0:
            yield prefix + name, _signed(value)


def _signed(value: Any) -> Any:
    """Read the largest unsigned number as -1, which is what the C source meant by it."""
    return -1 if isinstance(value, int) and value in (2**32 - 1, 2**64 - 1) else value
