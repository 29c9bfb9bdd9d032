"""Seeded inputs, and a way to save plain functions as signatures."""

import numpy as np
import tensorflow as tf

RNG = np.random.default_rng(0)
TEXTS = ["The cat, the Hat!", "", "École  well-known\u00a0cat", " a b\tc\nd ", "日本語 dog dog", "x" * 70]


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def chances(*shape):
    return RNG.random(shape, np.float32)


def integers(end, *shape, dtype=np.int64):
    return RNG.integers(0, end, shape).astype(dtype)


def example(**features):
    def feature(values):
        kind = {str: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0])]
        return {kind: {"value": [value.encode() if isinstance(value, str) else value for value in values]}}

    listed = {name: feature(values) for name, values in features.items()}
    return tf.train.Example(features={"feature": listed}).SerializeToString(deterministic=True)


def dense_parts(results):
    flat = tf.nest.flatten(results, expand_composites=True)
    return {f"y{at:02}": tf.convert_to_tensor(part) for at, part in enumerate(flat)}


def signatures(cases, owner=None):
    """Saves each `name: (function, *inputs)` as a signature. The inputs are x0, x1..., with a free first axis."""

    def save(folder):
        concrete, calls = {}, {}
        for name, (function, *inputs) in cases.items():
            calls[name] = {f"x{at}": tf.convert_to_tensor(x) for at, x in enumerate(inputs)}
            specs = [
                tf.TensorSpec([None, *x.shape[1:]] if x.shape.rank else [], x.dtype, key)
                for key, x in calls[name].items()
            ]
            traced = tf.function(lambda *xs, f=function: dense_parts(f(*xs)), autograph=False)
            concrete[name] = traced.get_concrete_function(*specs)
        tf.saved_model.save(owner or tf.Module(), folder, concrete)
        return calls

    return save
