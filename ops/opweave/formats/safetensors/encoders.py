"""The architectures. Each function adds an encoder's inputs and layers, and returns its last hidden state.

Defaults are those of the transformers library, which leaves a setting out of config.json in some versions.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opweave.builder.op import cast, op
from opweave.formats.safetensors.layers import ACTIVATIONS, Checkpoint
from opweave.graph.ir import Value
from opweave.graph.types import Array

BATCH, LENGTH = "batch_size", "sequence_length"
_POSITIONS = "embeddings.position_embeddings"
_TOKEN_TYPES = "embeddings.token_type_embeddings"
# Within a layer: the query, key, value and output of attention, a LayerNorm, the two dense layers, and a LayerNorm.
_BERT_LAYER = (
    *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    *("attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
)
_MPNET_LAYER = (*(f"attention.attn.{part}" for part in "qkvo"), "attention.LayerNorm", *_BERT_LAYER[5:])
_DISTILBERT_LAYER = (
    *(f"attention.{part}_lin" for part in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_VIT_LAYER = (
    *(f"attention.attention.{part}" for part in ("query", "key", "value")),
    *("attention.output.dense", "layernorm_before", "intermediate.dense", "output.dense", "layernorm_after"),
)
# transformers 5 names a ViT's weights so in memory, and on disk if it is told not to keep the original format.
_RENAMED_VIT_LAYER = (
    *(f"attention.{part}_proj" for part in "qkvo"),
    *("layernorm_before", "mlp.fc1", "mlp.fc2", "layernorm_after"),
)
# MPNet fixes these in its code, whatever its config says.
_MPNET_PADDING, _MPNET_BUCKETS, _MPNET_FARTHEST = 1, 32, 128


def bert(model: Checkpoint) -> Value:
    ids, words, mask = _tokens(model)
    type_ids = model.input("token_type_ids", np.int64, (BATCH, LENGTH))
    types = model.embedding(_TOKEN_TYPES, type_ids, words.size(-1), "token_type_ids must be below {rows}")
    return _bert_layers(model, _with_positions(model, words + types, _counting(ids)), [mask], _BERT_LAYER)


def roberta(model: Checkpoint) -> Value:
    ids, words, mask = _tokens(model)
    first_type = model.weights(f"{_TOKEN_TYPES}.weight", None, words.size(-1))[0]
    x = _with_positions_after_padding(model, words + first_type, ids, model.count("pad_token_id", 1, least=0))
    return _bert_layers(model, x, [mask], _BERT_LAYER)


def mpnet(model: Checkpoint) -> Value:
    ids, words, mask = _tokens(model)
    x = _with_positions_after_padding(model, words, ids, _MPNET_PADDING)
    name = "encoder.relative_attention_bias"
    table = model.weights(f"{name}.weight", None, model.count("num_attention_heads", 12))
    model.label("Embedding", name)
    places = _counting(ids)
    distances = op.Clip(op.Unsqueeze(places, [0]) - op.Unsqueeze(places, [1]), -_MPNET_FARTHEST, _MPNET_FARTHEST)
    by_distance = table[_mpnet_buckets(np.arange(-_MPNET_FARTHEST, _MPNET_FARTHEST + 1))].T
    return _bert_layers(model, x, [op.Gather(by_distance, distances + _MPNET_FARTHEST, axis=1), mask], _MPNET_LAYER)


def distilbert(model: Checkpoint) -> Value:
    ids, words, mask = _tokens(model)
    x = _with_positions(model, words, _counting(ids))
    layers = (f"transformer.layer.{index}" for index in range(model.count("n_layers", 6)))
    return _stack(model, x, [mask], layers, _DISTILBERT_LAYER, model.head_size(x, "n_heads"), 1e-12)


def vit(model: Checkpoint) -> Value:
    x, epsilon = _patches(model), _epsilon(model)
    head_size = model.count("head_dim", 1) if "head_dim" in model.config else model.head_size(x, "num_attention_heads")
    renamed = model.has("layers.0.mlp.fc1.weight")
    stack, parts = ("layers", _RENAMED_VIT_LAYER) if renamed else ("encoder.layer", _VIT_LAYER)
    for index in range(model.count("num_hidden_layers", 12)):
        *attention, before, widening, narrowing, after = (f"{stack}.{index}.{part}" for part in parts)
        normalized = model.layer_norm(before, x, epsilon)
        x += model.attention(attention, normalized, head_size, biased=bool(model.config.get("qkv_bias", True)))
        x += model.feed_forward(widening, narrowing, model.layer_norm(after, x, epsilon), _activation(model))
    return model.layer_norm("layernorm", x, epsilon)


def activation_name(config: Mapping[str, Any]) -> str:
    return str(config.get("activation" if config["model_type"] == "distilbert" else "hidden_act", "gelu"))


def _activation(model: Checkpoint) -> Callable[[Value], Value]:
    return ACTIVATIONS[activation_name(model.config)]


def _epsilon(model: Checkpoint) -> float:
    return float(model.config.get("layer_norm_eps", 1e-12))


def _tokens(model: Checkpoint) -> tuple[Value, Value, Value]:
    """The token ids, their embeddings, and the mask as an offset to attention's scores."""
    ids, mask = (model.input(name, np.int64, (BATCH, LENGTH)) for name in ("input_ids", "attention_mask"))
    model.label("Mask", "attention_mask")
    offset = (1 - cast(op.Unsqueeze(mask, [1, 2]), np.float32)) * np.finfo(np.float32).min
    return ids, model.embedding("embeddings.word_embeddings", ids, None, "input_ids must be below {rows}"), offset


def _counting(ids: Value) -> Value:
    """0, 1, 2 and so on, up to the length."""
    return op.Range(np.int64(0), op.Gather(op.Shape(ids), np.int64(1)), np.int64(1))


def _with_positions(model: Checkpoint, words: Value, places: Value, reserved: int = 0) -> Value:
    most = len(model.weights(f"{_POSITIONS}.weight", None, None)) - reserved
    failure = f"the model takes at most {most} tokens"
    positions = model.embedding(_POSITIONS, places, words.size(-1), failure)
    # onnxruntime turns a Gather of 0, 1, 2... into a Slice, which stops at the table's end. Then the sum fails instead.
    model.label("Embedding", _POSITIONS, failure)
    return words + positions


def _with_positions_after_padding(model: Checkpoint, words: Value, ids: Value, padding: int) -> Value:
    """As in fairseq, a padding token has its own id as its position, and the other tokens count on from there."""
    counted = cast(op.Not(op.Equal(ids, padding)), np.int64)
    return _with_positions(model, words, op.CumSum(counted, np.int64(1)) * counted + padding, reserved=padding + 1)


def _mpnet_buckets(distances: Array) -> Array:
    """Half of the buckets are for later tokens. Near distances have a bucket each, and far ones share by logarithm."""
    half, exact, steps = _MPNET_BUCKETS // 2, _MPNET_BUCKETS // 4, np.abs(distances)
    # log2 is exact at the powers of two, where buckets begin.
    shared = exact + np.log2(np.maximum(steps, exact) / exact) * (half - exact) / np.log2(_MPNET_FARTHEST / exact)
    buckets = np.where(steps < exact, steps, np.minimum(shared.astype(np.int64), half - 1))
    return np.where(distances > 0, buckets + half, buckets)


def _bert_layers(model: Checkpoint, x: Value, offsets: Sequence[Value], parts: Sequence[str]) -> Value:
    layers = (f"encoder.layer.{index}" for index in range(model.count("num_hidden_layers", 12)))
    return _stack(model, x, offsets, layers, parts, model.head_size(x, "num_attention_heads"), _epsilon(model))


def _stack(
    model: Checkpoint,
    x: Value,
    offsets: Sequence[Value],
    layers: Iterable[str],
    parts: Sequence[str],
    head_size: int,
    epsilon: float,
) -> Value:
    """Layers that normalise after each residual sum, as all of the text encoders do."""
    x = model.layer_norm("embeddings.LayerNorm", x, epsilon)
    for layer in layers:
        *attention, first_norm, widening, narrowing, second_norm = (f"{layer}.{part}" for part in parts)
        x = model.layer_norm(first_norm, model.attention(attention, x, head_size, offsets) + x, epsilon)
        x = model.layer_norm(second_norm, model.feed_forward(widening, narrowing, x, _activation(model)) + x, epsilon)
    return x


def _patches(model: Checkpoint) -> Value:
    """A ViT's tokens: the class token, and then one for each patch of the picture."""
    name = "embeddings.patch_embeddings.projection"
    kernel = model.weights(f"{name}.weight", None, None, None, None)
    width, channels, *patch = kernel.shape
    size = model.config.get("image_size", 224)
    height, breadth = map(operator.index, size if isinstance(size, list) else (size, size))
    count = max(height // patch[0], 0) * max(breadth // patch[1], 0)
    positions = model.weights("embeddings.position_embeddings", 1, 1 + count, width)
    pixels = model.input("pixel_values", np.float32, (BATCH, channels, height, breadth))
    model.label("Conv", name)
    grid = op.Conv(pixels, kernel, model.weights(f"{name}.bias", width), strides=patch)
    patches = op.Transpose(op.Reshape(grid, [0, width, count]), perm=(0, 2, 1))
    # The class token is the same for every picture, so it is added with the positions, to a row of zeros.
    fixed = positions.copy()
    fixed[:, :1] += model.weights("embeddings.cls_token", 1, 1, width)
    return op.Pad(patches, [0, 1, 0, 0, 0, 0]) + fixed
