"""TensorFlow's ops for sound and speech."""

from collections.abc import Callable

import numpy as np

from opweave.builder.op import op
from opweave.dialects.tf.registration import table, tf
from opweave.dialects.tf.sparse import sparse_types
from opweave.families import sizes
from opweave.families.calls import call, typed
from opweave.graph.ir import Value
from opweave.kernels.audio import features, speech

_LSTM_RESULTS = 7


@tf(runs="numpy")
def DecodeWav(content: Value, *, desired_channels: int = -1, desired_samples: int = -1) -> list[Value]:
    types = typed(np.float32, [desired_samples, desired_channels]), typed(np.int32, [])
    return call(features.decode_wav, [content], *types, channels=desired_channels, samples=desired_samples)


@tf(runs="numpy")
def AudioSpectrogram(x: Value, *, window_size: int, stride: int, magnitude_squared: bool = False) -> list[Value]:
    if window_size < 2 or stride < 1:
        raise ValueError(f"it has a window of {window_size} and a stride of {stride}")
    samples, channels = x.shape or (None, None)
    frames = max((samples - window_size) // stride + 1, 0) if isinstance(samples, int) else None
    result = typed(np.float32, [channels, frames, features.fft_length(window_size) // 2 + 1])
    return call(
        features.spectrogram, [x], result, mixes_rows=True, window=window_size, stride=stride, squared=magnitude_squared
    )


@tf(runs="numpy")
def Mfcc(
    power: Value,
    rate: Value,
    *,
    upper_frequency_limit: float = 4000,
    lower_frequency_limit: float = 20,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> list[Value]:
    if not (
        0 <= lower_frequency_limit < upper_frequency_limit and 0 < dct_coefficient_count <= filterbank_channel_count
    ):
        raise ValueError("its frequencies must rise from 0 or more, and its coefficients number from 1 to its channels")
    return call(
        features.mfcc,
        [power, rate],
        typed(np.float32, [*(power.shape or [None] * 3)[:-1], dct_coefficient_count]),
        rows="n -> n",
        low=lower_frequency_limit,
        high=upper_frequency_limit,
        bands=filterbank_channel_count,
        coefficients=dct_coefficient_count,
    )


def _fourier(transform: str) -> Callable[..., list[Value]]:
    def lowering(x: Value, length: Value | None = None) -> list[Value]:
        count = sizes.extent(x, -1) if length is None else sizes.single(length)
        dtype = np.result_type(x.dtype, np.complex64)
        dtype = np.finfo(dtype).dtype if transform == "irfft" else dtype
        result = typed(
            dtype, x.shape and [*x.shape[:-1], sizes.quotient(count, 2) + 1 if transform == "rfft" else count]
        )
        rows = "n -> n" if len(x.shape or ()) > 1 else None
        return call(features.fourier, [x, length], result, rows=rows, transform=transform, dtype=dtype)

    return lowering


def _block_lstm(gates: str, usual_forget_bias: float, usual_clip: float) -> Callable[..., list[Value]]:
    def lowering(
        steps: Value,
        x: Value,
        cell: Value,
        *others: Value,
        forget_bias: float = usual_forget_bias,
        cell_clip: float = usual_clip,
        use_peephole: bool = False,
    ) -> list[Value]:
        result = typed(x.dtype, [x.shape[0] if x.shape else None, *(cell.shape or [None, None])])
        return call(
            speech.block_lstm,
            [steps, x, cell, *others],
            *[result] * _LSTM_RESULTS,
            gates=gates,
            forget_bias=forget_bias,
            clip=cell_clip,
            peepholes=use_peephole,
        )

    return lowering


_BLOCK_LSTM = _block_lstm("icfo", 1, 3)
table({name.upper(): _fourier(name) for name in ("fft", "ifft", "rfft", "irfft")}, "numpy")
table({"BlockLSTM": _BLOCK_LSTM, "BlockLSTMV2": _block_lstm("ifco", 0, 0)}, "numpy")


@tf(runs="numpy")
def LSTMBlockCell(
    x: Value, *others: Value, forget_bias: float = 1, cell_clip: float = 3, use_peephole: bool = False
) -> list[Value]:
    inputs = x.builder.constant(np.int64(1)), op.Unsqueeze(x, [0]), *others
    steps = _BLOCK_LSTM(*inputs, forget_bias=forget_bias, cell_clip=cell_clip, use_peephole=use_peephole)
    return [op.Squeeze(result, [0]) for result in steps]


@tf(runs="numpy")
def CTCGreedyDecoder(
    logits: Value, lengths: Value, *, merge_repeated: bool = False, blank_index: int = -1
) -> list[Value]:
    types = *sparse_types(np.int64, 2), typed(logits.dtype, [None, 1])
    return call(speech.greedy_ctc, [logits, lengths], *types, merge_repeated=merge_repeated, blank=blank_index)
