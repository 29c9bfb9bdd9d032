"""Short ways to describe a one-op TFLite model and its seeded inputs."""

import itertools
import zlib
from dataclasses import dataclass, replace

import numpy as np

from tests.support.tflite import Op, Subgraph, Tensor, const, model_bytes

F32, I8, U8, I16, I32, I64 = np.float32, np.int8, np.uint8, np.int16, np.int32, np.int64
VARIANTS = {}


@dataclass
class Variant:
    op: Op
    """An input is an array, which is fed, or a Tensor, which is constant unless it is named `fed`."""
    atol: float
    forms: tuple
    kernels: str

    def build(self, form="fixed"):
        """The file and its feeds. `free` frees the first input's sizes, and `fed` feeds the small integer operands."""
        inputs, feeds = [], {}
        for index, given in enumerate(self.op.inputs):
            tensor = const(given, name="fed") if isinstance(given, np.ndarray) else given
            operand = tensor and tensor.data is not None and tensor.dtype in (I32, I64) and tensor.scale is None
            if tensor and (tensor.name == "fed" or (form == "fed" and operand)):
                free = max(len(tensor.shape) - 1, 1) if form == "free" and not feeds and tensor.shape else 0
                feeds[f"x{index}"] = tensor.data
                tensor = replace(tensor, shape=(-1,) * free + tensor.shape[free:], data=None, name=f"x{index}")
            inputs.append(tensor)
        outputs = [
            replace(t if isinstance(t, Tensor) else Tensor(t), name=f"y{i}") for i, t in enumerate(self.op.outputs)
        ]
        fed = [tensor for tensor in inputs if tensor and tensor.name in feeds]
        return model_bytes(Subgraph(fed, outputs, [replace(self.op, inputs=inputs, outputs=outputs)])), feeds


def add(
    name, inputs, outputs=F32, *, atol=None, forms=("fixed", "free", "fed"), kernels="reference", raw=b"", **options
):
    outputs = outputs if isinstance(outputs, list) else [outputs]
    atol = atol or (1 if isinstance(outputs[0], Tensor) and outputs[0].scale else 2e-5)
    key = next(key for number in itertools.count(1) if (key := f"{name}_{number}") not in VARIANTS)
    VARIANTS[key] = Variant(Op(name, inputs, outputs, options, raw), atol, forms, kernels)


_draws = itertools.count()


def _random(*key):
    return np.random.RandomState(zlib.crc32(repr((key, next(_draws))).encode()))


def f(*shape):
    return _random(shape).standard_normal(shape).astype(F32)


def w(*shape):
    return const(f(*shape) / F32(2))


def n(dtype, *shape, low=-9, high=9):
    return _random(shape).randint(max(low, np.iinfo(dtype).min), high + 1, shape).astype(dtype)


def q(dtype, *shape, scale=0.02, zero_point=None, name="fed", axis=0):
    limits = np.iinfo(dtype)
    zero_point = {I8: -7, U8: 120}.get(dtype, 0) if zero_point is None else zero_point
    data = n(dtype, *shape, low=limits.min + 1, high=limits.max)
    return const(data, scale=scale / (256 if dtype is I16 else 1), zero_point=zero_point, name=name, axis=axis)


def qw(*shape, axis=None, dtype=I8):
    scale = 0.004 if axis is None else np.linspace(0.002, 0.005, shape[axis])
    return q(dtype, *shape, scale=scale, zero_point=131 if dtype is U8 else 0, name="", axis=axis or 0)


def qb(x, weights, count, dtype=I32):
    return const(n(dtype, count, low=-3000, high=3000), scale=F32(x.scale) * F32(weights.scale))


def out(dtype, scale=0.05, zero_point=None):
    zero_point = {I8: 5, U8: 125}.get(dtype, 0) if zero_point is None else zero_point
    return Tensor(dtype, scale=scale / (256 if dtype is I16 else 1), zero_point=zero_point)


def like(x):
    return Tensor(x.dtype, scale=x.scale, zero_point=x.zero_point)


def state(*shape, **more):
    return Tensor(shape=shape, fields={"isVariable": True}, **more)
