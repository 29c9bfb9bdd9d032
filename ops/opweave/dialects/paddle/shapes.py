"""Ops that reshape, cut, join or pad tensors."""

from collections.abc import Sequence

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.paddle.schema import PACKED, Values, dtype_of, keeps_rank_zero, listed, operator
from opweave.families import generators, shapes, sizes
from opweave.families.calls import call
from opweave.families.sizes import Size, extent, extents
from opweave.families.window import channels_first, channels_last
from opweave.graph.ir import Value
from opweave.kernels.sequential import lod


@operator("reshape", "reshape2", shares="X")
def reshape(X: Value, Shape: Value | None = None, ShapeTensor: Values = (), *, shape: Sequence[int] = ()) -> Value:
    """A size of 0 is that of the input."""
    wanted = listed(shape, ShapeTensor, Shape)
    shown = [extent(X, axis) if size == 0 and X.shape else size for axis, size in enumerate(wanted)]
    y = op.Reshape(X, sizes.vector(X, wanted))
    return y if sizes.known(wanted) is not None and y.shape is not None else sizes.sized(y, shown)


def folded(x: Value, groups: Sequence[Sequence[Size]]) -> Value:
    """Reshaped to one axis for each group of sizes."""
    known = [sizes.known(group) is not None for group in groups]
    totals = [sizes.product(group) for group in groups]
    if known.count(False) == 1 and 0 not in totals:
        totals[known.index(False)] = -1
    return sizes.reshape(x, totals)


def as_matrix(x: Value, axis: int) -> Value:
    shape = extents(x)
    return x if (x.rank, axis) == (2, 1) else folded(x, [shape[:axis], shape[axis:]])


@operator("flatten", "flatten2", shares="X")
def flatten(X: Value, *, axis: int = 1) -> Value:
    return as_matrix(X, axis)


@operator(shares="X")
def flatten_contiguous_range(X: Value, *, start_axis: int = 1, stop_axis: int = 1) -> Value:
    if not X.rank:
        return op.Reshape(X, [1])
    shape, first, end = extents(X), X.axis(start_axis), X.axis(stop_axis) + 1
    return folded(X, [*([n] for n in shape[:first]), shape[first:end], *([n] for n in shape[end:])])


@operator("squeeze", "squeeze2", shares="X")
def squeeze(X: Value, axes_tensor: Values = (), *, axes: Sequence[int] = (), any_rank: bool = False) -> Value:
    """A listed axis whose size is not 1 stays. Where later ops need to know the rank, a free size must be 1."""
    chosen = fixed(listed(axes, axes_tensor))
    if not chosen:
        return shapes.squeeze_all(X)
    dropped = sorted({X.axis(axis) for axis in chosen if not isinstance(n := extent(X, axis), int) or n == 1})
    if any_rank and sizes.known(extent(X, axis) for axis in dropped) is None:
        stays = op.Or(op.Not(op.Equal(op.Shape(X), 1)), ~np.isin(range(X.rank), dropped))
        return op.Reshape(X, op.Compress(op.Shape(X), stays), allowzero=1)
    return op.Squeeze(X, dropped) if dropped else X


def fixed(axes: Sequence[Size]) -> list[int]:
    if (numbers := sizes.known(axes)) is None:
        raise ValueError("it needs its axes to be known at load")
    return numbers


@operator("unsqueeze", "unsqueeze2", shares="X")
def unsqueeze(
    X: Value, AxesTensor: Value | None = None, AxesTensorList: Values = (), *, axes: Sequence[int] = ()
) -> Value:
    """Each axis counts in the tensor as the ones before it left it."""
    for axis in axes or listed((), AxesTensorList, AxesTensor):
        X = op.Unsqueeze(X, sizes.vector(X, [axis])) if isinstance(axis, int) else _unsqueezed(X, axis)
    return X


def _unsqueezed(x: Value, axis: Value) -> Value:
    return sizes.sized(op.Unsqueeze(x, sizes.vector(x, [axis])), [None] * (x.rank + 1))


@operator("transpose", "transpose2")
def transpose(X: Value, *, axis: Sequence[int]) -> Value:
    return op.Transpose(X, perm=[n % len(axis) for n in axis]) if axis else X


@operator(gives="Out lod", levels=lambda given: given["X"])
def concat(X: Values, AxisTensor: Value | None = None, X_lod: Values = (), *, axis: int = 0) -> list[Value | None]:
    """Along the rows, the sequences of all inputs follow each other."""
    chosen = listed([axis], AxisTensor)[0]
    if isinstance(chosen, int):
        joined = op.Concat(*(shapes.at_least_1d(x) if x.shape == () else x for x in X), axis=chosen)
    else:
        free = [sizes.reshape(x, [size + chosen * 0 for size in extents(x)]) for x in X[1:]]
        (joined,) = shapes.for_axis(X[0], chosen, lambda x, axis: [op.Concat(x, *free, axis=axis)])
    if len(X_lod) == len(X) and chosen == 0:
        return [joined, *call(lod.chained, X_lod, PACKED)]
    return [joined, X_lod[0] if X_lod else None]


@operator(shares="X")
def split(
    X: Value,
    AxisTensor: Value | None = None,
    SectionsTensorList: Values = (),
    *,
    axis: int = 0,
    num: int = 0,
    sections: Sequence[int] = (),
) -> Values:
    given = listed(sections, SectionsTensorList)

    def along(x: Value, axis: int) -> Values:
        whole = extent(x, axis)
        if num and not SectionsTensorList:
            return shapes.split(x, [sizes.quotient(whole, num)] * num, axis)
        rest = whole - sum(given) - 1
        return shapes.split(x, [sizes.choose(sizes.less(n, 0), rest, n) for n in given], axis)

    return shapes.for_axis(X, listed([axis], AxisTensor)[0], along)


@operator(gives="Y", shares="X")
def stack(X: Values, *, axis: int = 0) -> Value:
    return shapes.stack(X, axis)


@operator(gives="Y")
def unstack(X: Value, *, axis: int = 0, num: int = 0) -> Values:
    return [op.Gather(X, np.int64(index), axis=axis) for index in range(num or X.size(axis))]


@operator()
def unbind(X: Value, *, axis: int = 0) -> Values:
    return unstack(X, axis=axis)


def _dropped(y: Value, axes: Sequence[int], saved_by: int) -> Value:
    y = op.Squeeze(y, list(axes)) if axes else y
    return y if y.shape != () or keeps_rank_zero(saved_by) else op.Reshape(y, [1])


@operator("slice", "strided_slice", shares="Input")
def slice_(
    Input: Value,
    StartsTensor: Value | None = None,
    EndsTensor: Value | None = None,
    StridesTensor: Value | None = None,
    StartsTensorList: Values = (),
    EndsTensorList: Values = (),
    StridesTensorList: Values = (),
    *,
    axes: Sequence[int],
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    strides: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
    saved_by: int = 0,
) -> Value:
    first, last = listed(starts, StartsTensor, StartsTensorList), listed(ends, EndsTensor, EndsTensorList)
    steps = listed(strides or [1] * len(axes), StridesTensor, StridesTensorList)
    if Input.container is not None:
        if not decrease_axis:
            raise ValueError("of a tensor array it can only take one element")
        return op.SequenceAt(Input, sizes.scalar(Input, first[0]))
    ranges: dict[int, tuple[Size, Size, Size]] = {}
    for axis, start, end, step in zip(axes, first, last, steps, strict=True):
        if axis in decrease_axis and step == 1:
            # x[-1] is saved as the range from -1 to 0.
            end = sizes.choose(sizes.less(start, -1), start + 1, sizes.choose(sizes.less(start, 0), 2**62, start + 1))
        elif isinstance(step, int) and step < 0 and saved_by < 3000000:
            # Before Paddle 3, only an end of -1 goes back through the first cell.
            from_back = sizes.choose(
                sizes.less(end, -1), sizes.larger(end + extent(Input, axis), 0), shapes.TO_THE_START
            )
            end = sizes.choose(sizes.less(end, 0), from_back, end)
        ranges[Input.axis(axis)] = start, end, step
    return _dropped(shapes.slice_axes(Input, ranges), decrease_axis, saved_by)


@operator("crop", "crop_tensor")
def crop(
    X: Value,
    Y: Value | None = None,
    Offsets: Value | None = None,
    Shape: Value | None = None,
    OffsetsTensor: Values = (),
    ShapeTensor: Values = (),
    *,
    offsets: Sequence[int] = (),
    shape: Sequence[int] = (),
) -> Value:
    lengths = extents(Y) if Y else listed(shape, ShapeTensor, Shape)
    return shapes.slice_by_sizes(X, listed(offsets or [0] * X.rank, OffsetsTensor, Offsets), lengths)


def _tiled(x: Value, times: Sequence[Size]) -> Value:
    x = op.Unsqueeze(x, list(range(len(times) - x.rank))) if len(times) > x.rank else x
    times = [*[1] * (x.rank - len(times)), *times]
    y = generators.tile(x, sizes.vector(x, times))
    return sizes.sized(y, [n * k for n, k in zip(extents(x), times, strict=True)])


@operator(shares="X")
def expand(
    X: Value, ExpandTimes: Value | None = None, expand_times_tensor: Values = (), *, expand_times: Sequence[int] = ()
) -> Value:
    return _tiled(X, listed(expand_times, ExpandTimes, expand_times_tensor))


@operator(shares="X")
def tile(
    X: Value, RepeatTimes: Value | None = None, repeat_times_tensor: Values = (), *, repeat_times: Sequence[int] = ()
) -> Value:
    return _tiled(X, listed(repeat_times, RepeatTimes, repeat_times_tensor))


@operator(shares="X")
def expand_v2(
    X: Value, Shape: Value | None = None, expand_shapes_tensor: Values = (), *, shape: Sequence[int] = ()
) -> Value:
    wanted = listed(shape, Shape, expand_shapes_tensor)
    own = [*[1] * (len(wanted) - X.rank), *extents(X)]
    shape_of_result = [sizes.choose(sizes.less(n, 0), old, n) for n, old in zip(wanted, own, strict=True)]
    return sizes.expand(X, sizes.bounded(shape_of_result))


@operator()
def expand_as_v2(X: Value, Y: Value | None = None, *, target_shape: Sequence[int] = ()) -> Value:
    return sizes.expand(X, extents(Y)) if Y else expand_v2(X, shape=target_shape)


@operator()
def meshgrid(X: Values) -> Values:
    flat = [op.Reshape(x, [-1]) for x in X]
    shape = [extent(x, 0) for x in flat]
    return [sizes.expand(op.Reshape(x, [-1, *[1] * (len(X) - 1 - axis)]), shape) for axis, x in enumerate(flat)]


def _padded(x: Value, pairs: Sequence[Size], channels_last: bool, mode: str, value: float) -> Value:
    """`pairs` are the amounts before and after each spatial axis, outermost first."""
    before, after = ([0, *side, 0] if channels_last else [0, 0, *side] for side in (pairs[::2], pairs[1::2]))
    if mode == "constant":
        return shapes.pad(x, before, after, np.array(value).astype(x.dtype))
    kind = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    y = op.Pad(x, shapes.pad_widths(x, before, after), mode=kind)
    return sizes.sized(y, [n + a + b for n, a, b in zip(extents(x), before, after, strict=True)])


@operator(shares="X")
def pad2d(
    X: Value,
    Paddings: Value | None = None,
    *,
    paddings: Sequence[int] = (0, 0, 0, 0),
    mode: str = "constant",
    pad_value: float = 0,
    data_format: str = "NCHW",
) -> Value:
    return _padded(X, listed(paddings, Paddings), data_format == "NHWC", mode, pad_value)


@operator(shares="X")
def pad3d(
    X: Value,
    Paddings: Value | None = None,
    *,
    paddings: Sequence[int] = (),
    mode: str = "constant",
    value: float = 0,
    data_format: str = "NCDHW",
) -> Value:
    left, right, top, bottom, front, back = listed(paddings, Paddings)
    return _padded(X, [front, back, top, bottom, left, right], data_format == "NDHWC", mode, value)


@operator(shares="X")
def pad(X: Value, *, paddings: Sequence[int], pad_value: float = 0) -> Value:
    return shapes.pad(X, paddings[::2], paddings[1::2], np.array(pad_value).astype(X.dtype))


@operator()
def flip(X: Value, *, axis: Sequence[int]) -> Value:
    return shapes.flip(X, axis)


@operator()
def roll(X: Value, ShiftsTensor: Values = (), *, shifts: Sequence[int] = (), axis: Sequence[int] = ()) -> Value:
    y = X if axis else op.Reshape(X, [-1])
    for along, shift in zip(axis or [0], listed(shifts, ShiftsTensor), strict=True):
        size = extent(y, along)
        y = op.Gather(y, op.Mod(sizes.count_to(y, size) - shift, sizes.larger(size, 1)), axis=along)
    return y if axis else sizes.reshape(y, extents(X))


@operator(shares="X")
def shuffle_channel(X: Value, *, group: int = 1) -> Value:
    batch, channels, *rest = extents(X)
    grouped = sizes.reshape(X, [batch, group, sizes.quotient(channels, group), *rest])
    return sizes.reshape(op.Transpose(grouped, perm=[0, 2, 1, *range(3, X.rank + 1)]), [batch, channels, *rest])


@operator()
def pixel_shuffle(X: Value, *, upscale_factor: int = 1, data_format: str = "NCHW") -> Value:
    last = data_format == "NHWC"
    y = op.DepthToSpace(channels_first(X, 4) if last else X, blocksize=upscale_factor, mode="CRD")
    return channels_last(y, 4) if last else y


@operator()
def pixel_unshuffle(X: Value, *, downscale_factor: int = 1, data_format: str = "NCHW") -> Value:
    """ONNX's SpaceToDepth puts the place within a block before the channel, and Paddle puts it after."""
    last = data_format == "NHWC"
    y = op.SpaceToDepth(channels_first(X, 4) if last else X, blocksize=downscale_factor)
    y = shuffle_channel(y, group=downscale_factor**2)
    return channels_last(y, 4) if last else y


@operator()
def channel_shuffle(X: Value, *, groups: int, data_format: str = "NCHW") -> Value:
    if data_format == "NHWC":
        return channels_last(shuffle_channel(channels_first(X, 4), group=groups), 4)
    return shuffle_channel(X, group=groups)


@operator("shape")
def shape_(Input: Value, *, out_dtype: int = 2) -> Value:
    return cast(op.Shape(Input), dtype_of(out_dtype))


@operator()
def size(Input: Value, *, saved_by: int = 0) -> Value:
    return _dropped(op.Size(Input), (), saved_by)


@operator()
def is_empty(X: Value, *, saved_by: int = 0) -> Value:
    return _dropped(op.Equal(op.Size(X), 0), (), saved_by)
