"""The layers that transformer encoders share, as standard ONNX ops on a checkpoint's weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opweave.builder.builder import Builder
from opweave.builder.op import op
from opweave.errors import ModelError
from opweave.formats.safetensors import CONFIG_FILE, widened
from opweave.graph.ir import Value, node_label
from opweave.graph.types import Array, Shape, format_shape

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    **dict.fromkeys(("gelu", "gelu_python"), op.Gelu),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"),
        partial(op.Gelu, approximate="tanh"),
    ),
    **dict.fromkeys(("silu", "swish"), lambda x: x * op.Sigmoid(x)),
    "quick_gelu": lambda x: x * op.Sigmoid(x * 1.702),
    "relu": op.Relu,
    "tanh": op.Tanh,
}


class Checkpoint:
    """A model's config and weights. Each method adds one layer to the graph, and finds its weights by their name."""

    def __init__(self, builder: Builder, config: Mapping[str, Any], tensors: Mapping[str, Array], prefix: str) -> None:
        """A model with a head keeps its encoder's weights under `prefix`. Here they are named without it."""
        self.builder, self.config = builder, config
        self._tensors = {_current_name(name.removeprefix(f"{prefix}.")): array for name, array in tensors.items()}

    def count(self, key: str, default: int, least: int = 1) -> int:
        """A whole number from the config."""
        value = self.config.get(key, default)
        if type(value) is not int or value < least:
            raise ModelError(f"'{key}' in {CONFIG_FILE} is {value!r}, not a whole number of at least {least}")
        return value

    def has(self, name: str) -> bool:
        return name in self._tensors

    def weights(self, name: str, *shape: int | None) -> Array:
        """A tensor as float32. It must have this shape, in which None stands for any size."""
        if (array := self._tensors.get(name)) is None:
            raise ModelError(f"it has no tensor '{name}', which the model in {CONFIG_FILE} needs")
        fits = array.ndim == len(shape) and all(
            want in (None, got) for want, got in zip(shape, array.shape, strict=True)
        )
        if not fits or not array.size:
            raise ModelError(f"its tensor '{name}' is {format_shape(array.shape)}, not {format_shape(shape)}")
        if (array := widened(array)).dtype.kind != "f":
            raise ModelError(f"its tensor '{name}' is {array.dtype}, not floating-point")
        return array.astype(np.float32, copy=False)

    def input(self, name: str, dtype: Any, shape: Shape) -> Value:
        value = self.builder.value(Value(np.dtype(dtype), shape))
        value.name = name
        self.builder.graph.inputs.append(value)
        return value

    def label(self, kind: str, name: str, failure: str = "") -> None:
        """Name the nodes that follow. `failure` replaces onnxruntime's message if one of them rejects a request."""
        self.builder.label = node_label("", kind, name) + (failure and f": {failure}")

    def embedding(self, name: str, indices: Value, width: int | None, failure: str) -> Value:
        """`failure` says what an index outside the table means. It may hold {rows}."""
        table = self.weights(f"{name}.weight", None, width)
        self.label("Embedding", name, failure.format(rows=len(table)))
        rows = op.Gather(table, indices)
        self.label("Embedding", name)
        return rows

    def linear(self, name: str, x: Value, width: int | None = None, biased: bool = True) -> Value:
        weights = self.weights(f"{name}.weight", width, x.size(-1))
        self.label("Linear", name)
        product = op.MatMul(x, weights.T)
        return product + self.weights(f"{name}.bias", len(weights)) if biased else product

    def layer_norm(self, name: str, x: Value, epsilon: float) -> Value:
        scale, bias = (self.weights(f"{name}.{part}", x.size(-1)) for part in ("weight", "bias"))
        self.label("LayerNorm", name)
        return op.LayerNormalization(x, scale, bias, axis=-1, epsilon=epsilon)

    def attention(
        self, names: Sequence[str], x: Value, head_size: int, offsets: Sequence[Value] = (), biased: bool = True
    ) -> Value:
        """Self-attention. `names` are the query, key, value and output layers; `offsets` are added to the scores."""
        query = self.linear(names[0], x, biased=biased)
        width = query.size(-1)
        if width % head_size:
            raise ModelError(f"'{names[0]}' has {width} outputs, which do not divide into heads of {head_size}")
        key, value = (self.linear(name, x, width, biased) for name in names[1:3])
        self.label("Attention", names[0].rpartition(".")[0])

        def by_head(tokens: Value, *order: int) -> Value:
            return op.Transpose(op.Reshape(tokens, [0, 0, width // head_size, head_size]), perm=order)

        scores = op.MatMul(by_head(query, 0, 2, 1, 3), by_head(key, 0, 2, 3, 1)) * head_size**-0.5
        for offset in offsets:
            scores += offset
        context = op.MatMul(op.Softmax(scores, axis=-1), by_head(value, 0, 2, 1, 3))
        return self.linear(names[3], op.Reshape(op.Transpose(context, perm=(0, 2, 1, 3)), [0, 0, width]), x.size(-1))

    def feed_forward(self, widening: str, narrowing: str, x: Value, activation: Callable[[Value], Value]) -> Value:
        return self.linear(narrowing, activation(self.linear(widening, x)), x.size(-1))

    def head_size(self, x: Value, key: str) -> int:
        """`key` is the config's name for the number of heads."""
        width, heads = x.size(-1), self.count(key, 12)
        if width % heads:
            raise ModelError(f"its width of {width} does not divide into the {heads} heads of {CONFIG_FILE}")
        return width // heads


def first_token(x: Value) -> Value:
    return op.Gather(x, np.int64(0), axis=1)


def _current_name(name: str) -> str:
    """Checkpoints that came from TensorFlow call a LayerNorm's weight gamma, and its bias beta."""
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
