"""Keras 2 and Keras 3 models, each saved in the way that its version documents."""

from functools import partial

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from .common import TEXTS, chances, floats, integers

COLOURS, NUMBERS = [["red"], ["teal"], [""], ["blue"]], np.int64([[7], [-1], [2**40], [3]])


def adapted(layer, data):
    layer.adapt(data)
    return layer


def text(L, x):
    def vectorizer(**options):
        return adapted(L.TextVectorization(**options), TEXTS[:5])(x)

    tokens = L.Embedding(20, 3, mask_zero=True)(vectorizer(output_sequence_length=5))
    return [
        L.Dense(2)(L.GlobalAveragePooling1D()(tokens)),
        vectorizer(split="character", standardize="lower"),
        vectorizer(ngrams=2, output_mode="tf_idf"),
        vectorizer(output_mode="multi_hot", max_tokens=8, pad_to_max_tokens=True),
    ]


def tabular(L, colour, number, size):
    known = ["red", "green", "blue"]
    indices = L.StringLookup(vocabulary=known, num_oov_indices=2, mask_token="")(colour)
    return [
        L.StringLookup(vocabulary=known, num_oov_indices=2, mask_token="", invert=True)(indices),
        L.StringLookup(vocabulary=known, output_mode="one_hot")(colour),
        L.IntegerLookup(vocabulary=[3, 2**40], num_oov_indices=3, output_mode="count")(number),
        L.Hashing(9, salt=5)(colour),
        L.Hashing(9, mask_value=7)(number),
        L.HashedCrossing(11, output_mode="one_hot")((colour, number)),
        L.CategoryEncoding(6, output_mode="multi_hot")(indices),
        L.Discretization([-0.5, 0.0, 0.5])(size),
        adapted(L.Normalization(), floats(9, 1))(size),
    ]


def encoders(L, colours, steps):
    counts = L.StringLookup(vocabulary=["red", "blue"], output_mode="count")(colours)
    return [counts, L.GlobalAveragePooling1D()(steps)]


def pictures(L, x):
    for layer in L.Resizing(10, 10, crop_to_aspect_ratio=True), L.CenterCrop(8, 8), L.Rescaling(2, -1):
        x = layer(x)
    x = L.RandomRotation(0.1)(L.RandomFlip()(x, training=False), training=False)
    x = L.BatchNormalization()(L.Conv2D(4, 3, padding="same", activation="swish")(x))
    x = L.GroupNormalization(2)(L.SeparableConv2D(4, 3, dilation_rate=2, padding="same")(L.Dropout(0.5)(x)))
    x = L.Conv2DTranspose(2, 3, 2)(L.AveragePooling2D(2)(L.ZeroPadding2D()(L.PReLU()(x))))
    return [L.GlobalMaxPooling2D()(L.UpSampling2D(interpolation="bilinear")(x)), L.Dense(3, "softmax")(L.Flatten()(x))]


def recurrent(L, tokens):
    x = L.Embedding(9, 3, mask_zero=True)(tokens)
    steps = L.Bidirectional(L.LSTM(2, return_sequences=True))(x)
    return [steps, L.GRU(2)(x), L.SimpleRNN(2, go_backwards=True)(L.TimeDistributed(L.Dense(2))(x))]


def attention(L, x):
    y = L.LayerNormalization()(x + L.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True))
    return [L.Conv1D(2, 2, padding="causal", activation="gelu")(y), L.AdditiveAttention()([x, y])]


def save(library, build, feeds, folder):
    library.utils.set_random_seed(0)
    tensors = {name: tf.convert_to_tensor(value) for name, value in feeds.items()}
    shapes = {name: (None, x.shape[2]) if name == "steps" else tuple(x.shape[1:]) for name, x in tensors.items()}
    inputs = [library.Input(shapes[name], dtype=x.dtype.name, name=name) for name, x in tensors.items()]
    model = library.Model(inputs, build(library.layers, *inputs))
    if library is keras:
        model.export(folder, verbose=False)
    else:
        model.save(folder)
    return {"serving_default": tensors}


FEEDS = {
    text: {"text": [[each] for each in TEXTS]},
    tabular: {"colour": COLOURS, "number": NUMBERS, "size": floats(4, 1)},
    encoders: {"colours": COLOURS, "steps": floats(4, 3, 2)},
    pictures: {"pixels": chances(2, 12, 14, 3)},
    recurrent: {"tokens": integers(9, 3, 5, dtype=np.int32) * np.int32(np.arange(5) < [[5], [2], [3]])},
    attention: {"steps": floats(2, 5, 4)},
}
MODELS = {
    f"keras{version}_{build.__name__}": partial(save, library, build, feeds)
    for version, library in ((2, tf_keras), (3, keras))
    for build, feeds in FEEDS.items()
}
